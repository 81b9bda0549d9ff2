"""The lemmas and theorems on SGD with independent draws. A bound is a guarantee if its constants are certified."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxopt2.core import arrays, checks
from jaxopt2.schedules import Power
from jaxopt2.theory.smoothness import Constants


def step_numbers(steps: Any) -> np.ndarray:
    numbers = np.asarray(steps)
    if numbers.dtype.kind not in "iuf" or numbers.size == 0:
        raise TypeError(f"steps must be a number or an array of step numbers, got {steps!r}")
    arrays.require(
        "steps", numbers, lambda t: (t >= 0) & (t < 2**62) & (t == np.round(t)), "whole and non-negative"
    )
    return numbers.astype(np.int64)


def _decay(fraction: float, steps: Any) -> Any:
    """(1 − fraction)ᵗ, also for a fraction below rounding."""
    t = step_numbers(steps)
    return np.exp(t * math.log1p(-fraction)) if fraction < 1 else 0.0**t


def lemma1(constants: Constants, learning_rate: float, squared_gradient: float, mean_square: float) -> float:
    """One step changes E g by at most −α‖∇g‖² + α²(L/2)·E‖∇g_R‖², given those two at the present point.

    >>> jo.theory.lemma1(jo.theory.Constants(L=2), 0.5, squared_gradient=4, mean_square=6)
    -0.5
    """
    (L,), rate = constants.need("L"), checks.positive("learning_rate", learning_rate)
    return -rate * squared_gradient + rate**2 * L / 2 * mean_square


def lemma2(constants: Constants, learning_rate: float, squared_gradient: float) -> float:
    """Lemma 1 with E‖∇g_R‖² replaced by its bound s + w‖∇g‖².

    >>> jo.theory.lemma2(jo.theory.Constants(L=2, s=2, w=1), 0.5, squared_gradient=4)
    -0.5
    """
    s, w = constants.need("s", "w")
    return lemma1(constants, learning_rate, squared_gradient, s + w * squared_gradient)


def distance_bound(
    constants: Constants, learning_rate: float, steps: Any, initial_error: float, *, loose: bool = False
) -> Any:
    """Theorem 2: E‖x_t − x*‖² ≤ αs*/(mρ) + (1 − 2αmρ)ᵗ·ε₀, with ρ = 1 − αL_max, for convex rows.

    `loose` drops the 2 from the rate, as Miller's notes print it.

    >>> constants = jo.theory.Constants(m=2, L_max=2, s_star=0.5)
    >>> round(float(jo.theory.distance_bound(constants, 0.0006, 1000, 1.0)), 5)
    0.09087
    """
    m, L_max, s_star = constants.need("m", "L_max", "s_star")
    rate, start = (
        checks.positive("learning_rate", learning_rate),
        checks.number("initial_error", initial_error, 0),
    )
    if rate * L_max >= 1:
        raise ValueError(f"Theorem 2 needs learning_rate < 1/L_max = {1 / L_max:.6g}, got {rate:.6g}")
    room = 1 - rate * L_max
    return rate * s_star / (m * room) + _decay((1 if loose else 2) * rate * m * room, steps) * start


def gap_bound(constants: Constants, learning_rate: Any, steps: Any, initial_gap: float) -> Any:
    """A bound on E g(x_t) − g*: Theorem 1 for a constant rate, Theorem 3 for `jo.schedules.harmonic(β, γ)`.

    Theorem 1 gives F + (1 − αm)ᵗ(Δ₀ − F) with F = αLs/2m. Theorem 3 gives v/(γ + t) with
    v = max{β²Ls/2(βm − 1), (γ + 1)Δ₀}.

    >>> constants = jo.theory.Constants(m=1, L=2, s=1, w=1)
    >>> float(jo.theory.gap_bound(constants, jo.schedules.harmonic(2, 4), 6, initial_gap=1.0))
    0.5
    """
    m, L, s, w = constants.need("m", "L", "s", "w")
    gap, longest = checks.number("initial_gap", initial_gap, 0), 1 / (L * max(w, 1))
    limit = f"1/(L·max(w, 1)) = {longest:.6g}"
    if not callable(learning_rate):
        rate = checks.positive("learning_rate", learning_rate)
        if rate > longest:
            raise ValueError(f"Theorem 1 needs learning_rate ≤ {limit}, got {rate:.6g}")
        floor = rate * L * s / (2 * m)
        return floor + _decay(rate * m, steps) * (gap - floor)
    if not isinstance(learning_rate, Power) or learning_rate.exponent not in (None, 1):
        raise ValueError(
            "learning_rate must be a number or jo.schedules.harmonic: no theorem here covers others"
        )
    beta, gamma = float(learning_rate.a), float(learning_rate.b)
    if beta * m <= 1:
        raise ValueError(
            f"Theorem 3 needs learning_rate = harmonic(a, b) with a > 1/m = {1 / m:.6g}, got {beta:.6g}"
        )
    if beta / gamma > longest:
        raise ValueError(
            f"Theorem 3 needs a first learning_rate a/b ≤ {limit}: raise b to {beta / longest:.6g} or more"
        )
    return max(beta**2 * L * s / (2 * (beta * m - 1)), (gamma + 1) * gap) / (gamma + step_numbers(steps))


class Plan(NamedTuple):
    learning_rate: float
    steps: int
    certified: bool


def plan(constants: Constants, epsilon: float, initial_error: float) -> Plan:
    """A constant rate and a number of steps after which Theorem 2 gives E‖x_t − x*‖² ≤ `epsilon`.

    >>> jo.theory.plan(jo.theory.Constants(m=2, L_max=2, s_star=0.5), 1e-5, initial_error=1.0).steps
    305177
    """
    m, L_max, s_star = constants.need("m", "L_max", "s_star")
    epsilon, start = checks.positive("epsilon", epsilon), checks.number("initial_error", initial_error, 0)
    steps = (
        0
        if epsilon >= 2 * start
        else 2 * math.log(2 * start / epsilon) * (L_max / m + s_star / (m**2 * epsilon))
    )
    return Plan(m * epsilon / (2 * m * epsilon * L_max + 2 * s_star), math.ceil(steps), constants.certified)


def robbins_monro(learning_rate: Any) -> bool:
    """Whether Σα_t = ∞ and Σα_t² < ∞, for a number or a schedule from `jo.schedules`.

    >>> [jo.theory.robbins_monro(jo.schedules.power(1, 1, exponent)) for exponent in (0.5, 0.75)]
    [False, True]
    """
    if isinstance(learning_rate, Power):
        return learning_rate.exponent is None or bool(0.5 < learning_rate.exponent <= 1)
    if callable(learning_rate):
        raise TypeError(
            "learning_rate must be a number or from jo.schedules: the sums of others cannot be decided"
        )
    checks.number("learning_rate", learning_rate, 0)
    return False

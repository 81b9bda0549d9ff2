"""Step rules: how far to go along a direction.

A rule is a state machine with no loop of its own. It sees one trial per call, as the value φ(η) and the
slope φ′(η) along the line, and accepts it or names the next. A NaN or infinite trial is rejected.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxopt2.core import checks, tree
from jaxopt2.core.node import Node, static
from jaxopt2.core.tree import Array

__all__ = ["exact", "fixed", "halving", "wolfe"]

SEARCHING, ACCEPTED, FAILED = 0, 1, 2
MAX_TRIALS = 100
STRONG_TRIALS = 4  # after these the weak conditions will do, since at a kink no slope is small


class Trial(NamedTuple):
    step: Array
    value: Array
    slope: Array


class Search(NamedTuple):
    step: Array  # to try next, or the one accepted
    verdict: Array
    trials: Array
    origin: Trial
    low: Trial  # the longest step known to be too short
    high: Trial  # the shortest known to be too long
    limit: Array  # the longest feasible step
    settling: Array  # the bracket is spent, so `low` is tried again and taken

    def accepted(self) -> "Search":
        return self._replace(verdict=jnp.int32(ACCEPTED), trials=self.trials + 1)


class StepRule(Node):
    monotone = True

    def first(self, suggested: Array) -> Array:
        """The first trial, given the step that the direction's scale suggests."""
        raise NotImplementedError

    def accepts(self, search: Search, trial: Trial, noise: Array, eps: float) -> Array:
        """Whether a trial will do. Values within `noise` of each other cannot be told apart."""
        raise NotImplementedError

    def observe(self, search: Search, trial: Trial, noise: Array, eps: float) -> Search:
        """Accept a trial, name the next, or give up."""
        raise NotImplementedError

    def start(self, value: Array, slope: Array, suggested: Array, limit: Array) -> Search:
        number = lambda a: jnp.asarray(a, jnp.result_type(value, slope))
        origin = Trial(number(0), number(value), number(slope))
        step = number(jnp.minimum(self.first(suggested), limit))
        verdict = jnp.where((slope < 0) & (step > 0) & jnp.isfinite(slope * step), SEARCHING, FAILED)
        high = origin._replace(step=number(jnp.inf))
        return Search(
            step, jnp.int32(verdict), jnp.int32(0), origin, origin, high, number(limit), jnp.bool_(False)
        )


def _decreased(origin: Trial, trial: Trial, c1: Array, noise: Array) -> Array:
    """Sufficient decrease. Where rounding hides it, the slopes decide, as they would for a parabola."""
    change = trial.value - origin.value
    by_slopes = trial.slope <= (2 * c1 - 1) * origin.slope
    by_values = change <= c1 * trial.step * origin.slope
    return jnp.isfinite(change + trial.slope) & jnp.where(jnp.abs(change) <= noise, by_slopes, by_values)


def _concluded(search: Search, accept: Array, give_up: Array, next_step: Array) -> Search:
    give_up |= search.trials + 1 >= MAX_TRIALS
    verdict = jnp.where(accept, ACCEPTED, jnp.where(give_up, FAILED, SEARCHING))
    step = jnp.where(accept, search.step, next_step).astype(search.step.dtype)
    return search._replace(step=step, verdict=jnp.int32(verdict), trials=search.trials + 1)


class Halving(StepRule):
    initial_step: Array
    c1: Array | None  # None accepts any finite trial

    @property
    def monotone(self) -> bool:  # type: ignore[override]
        return self.c1 is not None

    def first(self, suggested: Array) -> Array:
        return self.initial_step

    def accepts(self, search: Search, trial: Trial, noise: Array, eps: float) -> Array:
        finite = jnp.isfinite(trial.value + trial.slope)
        return finite if self.c1 is None else _decreased(search.origin, trial, self.c1, noise)

    def observe(self, search: Search, trial: Trial, noise: Array, eps: float) -> Search:
        return _concluded(search, self.accepts(search, trial, noise, eps), jnp.bool_(False), trial.step / 2)


class Wolfe(StepRule):
    c1: Array
    c2: Array
    initial_step: Array | None
    strong: bool = static()
    interpolate: bool = static()

    def first(self, suggested: Array) -> Array:
        return suggested if self.initial_step is None else self.initial_step

    def judge(self, search: Search, trial: Trial, noise: Array, eps: float) -> tuple[Array, Array]:
        """Whether the trial is too short, and whether it is too long."""
        flat = -jnp.maximum(self.c2, min(100 * eps, 1e-4)) * search.origin.slope
        too_long = ~_decreased(search.origin, trial, self.c1, noise)
        if self.interpolate:  # a rise since `low` means that a minimum was passed
            too_long |= trial.value > search.low.value + noise
        if self.strong:
            # `exact`, whose c1 is 0, stays strong.
            is_relaxed = self.interpolate & (self.c1 > 0) & (search.trials >= STRONG_TRIALS)
            too_long |= (trial.slope > flat) & ~is_relaxed
        return ~too_long & (trial.slope < -flat) & (trial.step < search.limit), too_long

    def accepts(self, search: Search, trial: Trial, noise: Array, eps: float) -> Array:
        return search.settling | ~jnp.logical_or(*self.judge(search, trial, noise, eps))

    def observe(self, search: Search, trial: Trial, noise: Array, eps: float) -> Search:
        too_short, too_long = self.judge(search, trial, noise, eps)
        accept = search.settling | ~(too_short | too_long)
        low, high = tree.select(too_short, trial, search.low), tree.select(too_long, trial, search.high)
        if self.interpolate:
            inside, beyond = _interpolated(low, high, too_long, noise), _extrapolated(search.low, low)
        else:
            inside, beyond = (low.step + high.step) / 2, 2 * low.step
        step = jnp.where(jnp.isinf(high.step), jnp.minimum(beyond, search.limit), inside)

        spent = (high.step - low.step <= eps**0.75 * low.step) | (search.trials + 2 >= MAX_TRIALS)
        spent |= too_short & (search.trials >= MAX_TRIALS // 3) & jnp.isinf(high.step)
        search = search._replace(low=low, high=high, settling=spent)
        return _concluded(search, accept, spent & (low.step == 0), jnp.where(spent, low.step, step))


def _interpolated(low: Trial, high: Trial, shrinking: Array, noise: Array) -> Array:
    """The minimum of a cubic through both ends, kept away from them."""
    # Every quantity stays finite even where it goes unused, or unrolled derivatives would be NaN.
    known = jnp.isfinite(high.step + high.value + high.slope)
    width = jnp.where(jnp.isinf(high.step), 1, high.step - low.step)
    change = jnp.where(known, high.value - low.value, 0)
    # In units where the width is 1 and the slope at `low` is −1.
    slope = _ratio(jnp.where(known, high.slope, 0), -low.slope)
    rise = jnp.where(jnp.abs(change) <= noise, (slope - 1) / 2, _ratio(change, -low.slope * width))
    parabola = _ratio(0.5, rise + 1)
    square, cube = 3 * rise + 2 - slope, slope - 1 - 2 * rise
    cubic = _ratio(1, square + tree.root(jnp.maximum(square * square + 3 * cube, 0)))
    cubic = jnp.where(cubic > 0, cubic, parabola)
    # After a steep rise the cubic is too timid, so it is drawn towards the parabola.
    drawn = jnp.where(rise > 100, tree.root(cubic * parabola), (cubic + parabola) / 2)
    fraction = jnp.where((rise > 0) & (parabola < cubic), drawn, cubic)
    nearest = jnp.where(shrinking & (low.step == 0), 1e-3, 0.1)
    blind = jnp.where(low.step == 0, 0.1, 0.5)
    return low.step + width * jnp.where(known & (fraction > 0), jnp.clip(fraction, nearest, 0.9), blind)


def _extrapolated(before: Trial, low: Trial) -> Array:
    """Where the slope would reach zero if it kept changing at its present rate."""
    zero = low.step + _ratio(-low.slope, low.slope - before.slope) * (low.step - before.step)
    return jnp.where(low.slope > before.slope, jnp.clip(zero, 1.1 * low.step, 10 * low.step), 10 * low.step)


def _ratio(a: Array, b: Array) -> Array:
    """a / b for a positive b, else 0."""
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


def fixed(step: float = 1.0) -> StepRule:
    """Always take `step`, halving it only while the trial is NaN or infinite.

    >>> method = jo.newton(line_search=jo.line_search.fixed(1.0))
    >>> int(jo.minimize(lambda x: (x - 3) ** 2, 0.0, method, tol=1e-5).steps)
    1
    """
    return Halving(checks.positive("step", step), None)


def halving(initial_step: float = 1.0, c1: float = 0.0) -> StepRule:
    """Try η = `initial_step`, then half of it, and so on, until φ(η) ≤ φ(0) + c1·η·φ′(0).

    With c1 = 0 any decrease will do, which does not guarantee convergence; 1e-4 does.

    >>> method = jo.gradient_descent(line_search=jo.line_search.halving(c1=1e-4))
    >>> float(jo.minimize(lambda x: 2 * x**2, 1.0, method, history=True).history.step_size[1])
    0.25
    """
    return Halving(checks.positive("initial_step", initial_step), checks.number("c1", c1, 0, 1))


def wolfe(
    c1: float = 1e-4,
    c2: float = 0.9,
    *,
    strong: bool = True,
    interpolate: bool = True,
    initial_step: float | None = None,
) -> StepRule:
    """Bracket a step with φ(η) ≤ φ(0) + c1·η·φ′(0) and φ′(η) ≥ c2·φ′(0), or |φ′(η)| ≤ c2·|φ′(0)| if `strong`.

    Trials come from cubic interpolation, or else from doubling and bisection. The first is `initial_step`,
    by default one that suits the scale of the problem. After four interpolated trials the weak conditions will do.

    >>> textbook = jo.line_search.wolfe(0.1, 0.9, strong=False, interpolate=False, initial_step=1.0)
    >>> f = lambda x: -x + 100 * jnp.maximum(x - 0.8, 0) ** 2
    >>> float(jo.minimize(f, 0.0, jo.gradient_descent(line_search=textbook), max_steps=1).x)
    0.875
    """
    c1, c2 = checks.number("c1", c1, 0, 1), checks.number("c2", c2, 0, 1, ends="()")
    if isinstance(c1, float) and isinstance(c2, float) and c1 >= c2:
        raise ValueError(f"c1 must be below c2, or no step may exist: got {c1} and {c2}")
    first = None if initial_step is None else checks.positive("initial_step", initial_step)
    return Wolfe(c1, c2, first, bool(strong), bool(interpolate))


def exact(tol: float = 1e-10) -> StepRule:
    """Minimise along the line: go to the first minimum met, until |φ′(η)| ≤ tol·|φ′(0)| or rounding.

    >>> method = jo.gradient_descent(line_search=jo.line_search.exact())
    >>> f = lambda x: (x[0] ** 2 + 10 * x[1] ** 2) / 2
    >>> round(11 * float(jo.minimize(f, [10, 1], method, max_steps=1).x[0]), 3)
    90.0
    """
    return wolfe(0.0, checks.number("tol", tol, 0, 1, ends="()"))

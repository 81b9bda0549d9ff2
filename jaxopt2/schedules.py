"""Learning rates that change with the update count, which starts at 0."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxopt2.core import checks
from jaxopt2.core.node import Node
from jaxopt2.core.tracing import foreign, trace
from jaxopt2.core.tree import Array

Schedule: TypeAlias = Callable[[Array], Array]
Rate: TypeAlias = Array | Schedule

__all__ = ["harmonic", "power"]


class Power(Node):
    a: Array
    b: Array
    exponent: Array | None  # None is 1, without the cost of a power

    def __call__(self, count: Array) -> Array:
        t = self.b + jnp.asarray(count, float)
        return self.a / (t if self.exponent is None else t**self.exponent)


def harmonic(a: float, b: float = 1) -> Power:
    """The rate a / (b + t).

    >>> float(jo.schedules.harmonic(1.0, 3)(1))
    0.25
    """
    return Power(checks.positive("a", a), checks.positive("b", b), None)


def power(a: float, b: float, exponent: float) -> Power:
    """The rate a / (b + t)^exponent. It meets the Robbins–Monro conditions for ½ < exponent ≤ 1.

    >>> float(jo.schedules.power(1.0, 1, 0.5)(3))
    0.5
    """
    return harmonic(a, b).replace(exponent=checks.number("exponent", exponent, 0))


def as_rate(name: str, value: Rate, high: float = float("inf")) -> Any:
    """Check a hyper-parameter that is a non-negative number or a schedule."""
    return foreign(value) if callable(value) else checks.number(name, value, 0, high)


def traced_rate(rate: Rate) -> Rate:
    """The rate, free of foreign code."""
    return trace(rate, jax.ShapeDtypeStruct((), "int32")) if callable(rate) else rate


def rate_at(rate: Rate, count: Array) -> Array:
    return rate(count) if callable(rate) else rate

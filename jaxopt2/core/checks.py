"""Checks of scalar arguments. Each names the argument, and checks of values skip tracers."""

import math
import operator
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import tree

COUNT_LIMIT = 2**31  # steps, runs and rows are counted in 32 bits


def count(name: str, value: Any, minimum: int = 1) -> int:
    """A whole number from `minimum` to 2³¹ − 1. A whole float such as 1e5 is one too."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} fixes the shape of the work, so it cannot be traced: make it static")
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if not minimum <= operator.index(value) < COUNT_LIMIT:
        raise ValueError(f"{name} must be at least {minimum} and below 2**31, got {value}")
    return operator.index(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, ends: str = "[)") -> Any:
    """A finite real scalar in the interval from `low` to `high`, whose `ends` are open or closed."""
    traced = isinstance(value, jax.core.Tracer)
    if not traced and not isinstance(value, jax.Array) and np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if np.ndim(value):
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}")
    if traced:
        return value
    x = float(value)
    above = x >= low if ends[0] == "[" else x > low
    below = x <= high if ends[1] == "]" else x < high
    if not (above and below and math.isfinite(x)):
        raise ValueError(f"{name} must be finite and in {ends[0]}{low}, {high}{ends[1]}, got {x}")
    return x


def positive(name: str, value: Any) -> Any:
    return number(name, value, 0, ends="()")


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be callable, got {type(value).__name__}")
    return value


def real_scalar_output(name: str, output: Any) -> None:
    """Check the traced result of a loss."""
    if getattr(output, "shape", None) != ():
        raise ValueError(f"{name} must return a scalar, but returns shape {tree.shapes(output)}")
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(f"{name} must return a real floating-point scalar, but returns {output.dtype}")


def same_shape(name: str, value: Any, other_name: str, other: Any) -> None:
    describe = lambda a: (jax.tree.structure(a), [jnp.shape(leaf) for leaf in jax.tree.leaves(a)])
    if describe(value) != describe(other):
        raise ValueError(
            f"{name} must be shaped like {other_name}, {tree.shapes(other)}, but is {tree.shapes(value)}"
        )


@contextmanager
def evaluating(name: str, x0: Any) -> Iterator[None]:
    """Add the function's name and the start's shape to a failure while it is traced."""
    try:
        yield
    except (TypeError, ValueError, IndexError, KeyError, OverflowError) as error:
        kind = TypeError if isinstance(error, jax.errors.JAXTypeError) else ValueError
        cause = str(error).partition("\n")[0]
        if isinstance(error, jax.errors.JAXTypeError):
            cause += ". Write it with jax.numpy in place of numpy, and jnp.where in place of if"
        if isinstance(error, OverflowError):
            cause += " An int in args or in a closure must fit in 32 bits: convert it to float, or enable x64"
        raise kind(f"{name} cannot be evaluated on x0 of shape {tree.shapes(x0)}: {cause}") from error


def real(name: str, params: Any) -> None:
    if any(jnp.issubdtype(leaf.dtype, jnp.complexfloating) for leaf in jax.tree.leaves(params)):
        raise TypeError(
            f"{name} is complex, which is not supported: pass its real and imaginary parts as a pair"
        )

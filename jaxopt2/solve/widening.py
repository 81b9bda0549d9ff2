"""Solve in float64 where float32 cannot tell the minimum from the rest of a long flat valley."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core.tracing import is_tracing
from jaxopt2.core.tree import PyTree
from jaxopt2.problems.regressions import Regression
from jaxopt2.solve.result import Result


def is_needed(fun: Any, x0: PyTree) -> bool:
    """Only for our own losses: under x64 a user's function may draw other random numbers, or fail to trace."""
    narrow = getattr(x0, "dtype", None) == np.float32
    return narrow and isinstance(fun, Regression) and not is_tracing() and fun.is_collinear()


def in_float64(solve: Callable[[PyTree], Result], x0: PyTree) -> Result:
    """`solve(x0)`, rounded to float32 at the end."""
    with jax.enable_x64():
        result = jax.device_get(solve(jax.device_put(np.asarray(x0, float))))
    with np.errstate(over="ignore"):
        return jax.tree.map(lambda a: jnp.asarray(a.astype(np.float32) if a.dtype == float else a), result)

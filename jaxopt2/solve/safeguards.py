"""Two ways in which a regression's gradient vanishes short of a minimum, and what is done about each."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxopt2.core.status import Status
from jaxopt2.core.tree import PyTree
from jaxopt2.descent.method import LineSearchMethod
from jaxopt2.problems import diagnosis
from jaxopt2.solve.result import Result


def guarded(
    solve: Callable[[PyTree], Result],
    fun: Any,
    x0: PyTree,
    method: Any,
    options: dict[str, Any],
    weights: Any = None,
) -> Result:
    """`solve(x0)`, which minimises `fun` with these options, once or many times."""
    if not (diagnosis.can_be_examined(fun) and hasattr(x0, "dtype")):
        return solve(x0)
    result = _in_float64(solve, x0) if x0.dtype == np.float32 and diagnosis.is_collinear(fun) else solve(x0)
    is_free = method is None or (isinstance(method.update, LineSearchMethod) and method.update.box is None)
    if (
        not is_free
        or options.get("maximizing")
        or any(options.get(k) is not None for k in ("lower", "upper", "tol"))
    ):
        return result
    status = np.asarray(result.status)
    separated = diagnosis.is_separated(fun, np.atleast_2d(result.x), weights).reshape(status.shape)
    unbounded = separated & np.isin(status, (Status.CONVERGED, Status.STALLED))
    if not unbounded.any():
        return result
    return result.replace(status=jax.device_put(np.where(unbounded, np.int32(Status.UNBOUNDED), status)))


def _in_float64(solve: Callable[[PyTree], Result], x0: PyTree) -> Result:
    """Only for our own losses: under x64 a user's function may draw other random numbers, or fail to trace."""
    with jax.enable_x64():
        result = jax.device_get(solve(jax.device_put(np.asarray(x0, float))))
    with np.errstate(over="ignore"):
        return jax.device_put(jax.tree.map(lambda a: a.astype(np.float32) if a.dtype == float else a, result))

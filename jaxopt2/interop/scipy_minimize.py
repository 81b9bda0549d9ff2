"""The custom-method protocol of `scipy.optimize.minimize`."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import checks
from jaxopt2.core.rule import Optimizer, as_rule
from jaxopt2.core.status import Status
from jaxopt2.solve.minimize import minimize
from jaxopt2.solve.result import Result

STOPPED_BY_CALLBACK = 99  # scipy's status for it


def scipy_method(optimizer: Optimizer | None = None) -> Callable[..., Any]:
    """`optimizer` as a `method` for `scipy.optimize.minimize`, whose `fun` must be a JAX function.

    It takes scipy's bounds, both kinds of callback, `tol`, and the options `maxiter`, `maxfun`, `gtol`, `norm`,
    `disp` and `return_all`. Derivatives come from autodiff, so `jac`, `hess` and `hessp` are not called. Like scipy,
    it computes in float64. Without an `optimizer`, `jo.minimize` picks one.

    >>> from scipy.optimize import minimize
    >>> fit = minimize(jo.problems.rosenbrock, [-1.2, 1.0], method=jo.interop.scipy_method(jo.lbfgs()))
    >>> fit.success, fit.x.round(6).tolist()
    (True, [1.0, 1.0])
    """
    if isinstance(optimizer, str):
        raise TypeError(f"optimizer must be one of ours, such as jo.bfgs() or jo.lbfgsb(), got {optimizer!r}")
    if optimizer is not None:
        as_rule("optimizer", optimizer)
    return functools.partial(_minimize, optimizer)


def _minimize(
    optimizer: Optimizer | None,
    fun: Any,
    x0: np.ndarray,
    args: tuple = (),
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Any = None,
    tol: float | None = None,
    gtol: float | None = None,
    norm: float = math.inf,
    maxiter: int | None = None,
    maxfun: Any = None,
    disp: bool = False,
    return_all: bool = False,
    **unknown: Any,
) -> Any:
    from scipy.optimize import OptimizeWarning

    if constraints:
        raise ValueError("constraints are not supported: give bounds, or use jo.proximal_gradient")
    if unknown:
        warnings.warn(f"Unknown solver options: {', '.join(unknown)}", OptimizeWarning, stacklevel=3)
    # For jac=True scipy wraps fun in a cache, which cannot be traced.
    value = (lambda *inputs: fun.fun(*inputs)[0]) if type(fun).__name__ == "MemoizeJac" else fun
    notify = None if callback is None else _adapted(callback)
    is_limited = maxfun is not None and checks.number("maxfun", min(maxfun, 2**31), 0) < 2**31 - 1
    with jax.enable_x64():
        fit = minimize(
            lambda *inputs: jnp.squeeze(jnp.asarray(value(*inputs))),
            np.asarray(x0, np.promote_types(x0.dtype, float)),
            optimizer,
            args=args,
            **_limits(bounds, len(x0)),
            tol=tol if gtol is None else gtol,
            norm=norm,
            max_steps=None if maxiter is None else checks.count("maxiter", maxiter, minimum=0),
            max_evaluations=max(math.ceil(maxfun), 1) if is_limited else None,
            history=return_all,
            callback=notify,
        )
    if disp:
        print(fit)
    return _converted(fit)


def _limits(bounds: Any, size: int) -> dict[str, Any]:
    """From a `Bounds` or a list of pairs, in which None stands for no bound."""
    if bounds is None:
        return {}
    try:
        ends = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else zip(*bounds, strict=True)
        fill = lambda end, blank: np.array([blank if v is None else np.asarray(v).item() for v in end], float)
        lower, upper = (
            np.broadcast_to(fill(*pair), size) for pair in zip(ends, (-np.inf, np.inf), strict=True)
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"bounds must be a Bounds, or a (low, high) pair for each of the {size} variables"
        ) from error
    return {} if np.all(np.isneginf(lower) & np.isposinf(upper)) else {"lower": lower, "upper": upper}


def _adapted(callback: Callable[..., Any]) -> Callable[[Result], None]:
    """scipy tells the two kinds apart by the name of the parameter, and ignores what they return."""
    wants_result = set(inspect.signature(checks.function("callback", callback)).parameters) == {
        "intermediate_result"
    }

    def notify(fit: Result) -> None:
        if wants_result:
            callback(intermediate_result=_converted(fit))
        else:
            callback(np.array(fit.x))

    return notify


def _converted(fit: Result) -> Any:
    from scipy.optimize import OptimizeResult

    fit = jax.tree.map(np.array, fit)
    return OptimizeResult(
        x=fit.x,
        fun=float(fit.value),
        jac=fit.grad,
        success=bool(fit.success),
        status=STOPPED_BY_CALLBACK if fit.status == Status.STOPPED else int(fit.status),
        message=fit.message.replace("max_steps or max_evaluations", "maxiter or maxfun"),
        nit=int(fit.steps),
        nfev=int(fit.evaluations),
        njev=int(fit.evaluations),
        **({} if fit.history is None else {"allvecs": list(fit.history.x)}),
    )

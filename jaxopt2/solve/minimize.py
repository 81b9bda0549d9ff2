"""`minimize` and `maximize`."""

import math
from collections.abc import Callable
from typing import Any

from jaxopt2.core import arrays, checks
from jaxopt2.core.rule import Optimizer
from jaxopt2.core.tracing import is_tracing
from jaxopt2.core.tree import PyTree
from jaxopt2.solve import safeguards, single
from jaxopt2.solve.result import Result
from jaxopt2.solve.task import Task


def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    method: Optimizer | None = None,
    *,
    args: Any = (),
    lower: Any = None,
    upper: Any = None,
    tol: float | None = None,
    norm: float = math.inf,
    max_steps: int | None = None,
    max_evaluations: int | None = None,
    has_aux: bool = False,
    history: bool = False,
    callback: Callable[[Result], Any] | None = None,
    derivative: str = "implicit",
    progress: bool | None = None,
    maximizing: bool = False,
) -> Result:
    """Find a local minimum of `fun(x, *args)`, starting from the pytree `x0`.

    Args:
        fun: A JAX function that returns a scalar, or a `FiniteSum`.
        x0: The start. The answer has its structure and dtypes.
        method: Any optimiser, ours or optax's. By default BFGS, L-BFGS or L-BFGS-B, by the size and bounds.
        args: More arguments of `fun`.
        lower: Lower bounds: a scalar, or a pytree like `x0`.
        upper: Upper bounds, likewise.
        tol: The `norm` of the projected gradient to accept. By default the solve goes on to nearly the
            precision of the dtype, by a test that ignores the scale and offset of `fun`.
        norm: The order of that norm.
        max_steps: The budget of iterations, by default 10,000.
        max_evaluations: A budget of evaluations. The iteration that spends it is the last.
        has_aux: Whether `fun` returns `(value, aux)`. The result then has `.aux`.
        history: Whether to keep every iterate, in `.history`.
        callback: Called with the `Result` so far after each iteration. Outside `jit`, it may stop the solve
            by returning True or raising StopIteration.
        derivative: "implicit" differentiates the optimality condition, "unrolled" the iterations.
        progress: Whether to show a bar. By default a long solve does, in a terminal or notebook.
        maximizing: Look for a maximum, as `jo.maximize` does.

    >>> fit = jo.minimize(jo.problems.rosenbrock, [-1.2, 1.0])
    >>> bool(fit.success), fit.x.round(3).tolist()
    (True, [1.0, 1.0])
    >>> round(float(jax.grad(lambda a: jo.minimize(lambda x: jnp.exp(x) - a * x, 0.0).x)(4.0)), 3)
    0.25
    """
    checks.choice("derivative", derivative, ("implicit", "unrolled"))
    if callback is not None:
        checks.function("callback", callback)
    x0 = arrays.as_params("x0", x0)
    options: dict[str, Any] = dict(
        args=args, lower=lower, upper=upper, tol=tol, norm=norm, max_steps=max_steps
    )
    options |= dict(max_evaluations=max_evaluations, has_aux=has_aux, maximizing=bool(maximizing))

    def solve(x0: PyTree) -> Result:
        task = Task.of(fun, x0, None, method, **options).replace(is_unrolled=derivative == "unrolled")
        if not is_tracing():
            return single.eager(task, x0, history, callback, progress)
        watching = dict(history=bool(history), callback=callback)
        return single.traceable(task, x0, max_steps=int(task.max_steps), derivative=derivative, **watching)

    return safeguards.guarded(solve, fun, x0, method, options)


def maximize(fun: Callable[..., Any], x0: PyTree, method: Optimizer | None = None, **options: Any) -> Result:
    """Find a local maximum. The options are `minimize`'s, and the value and gradient are those of `fun` itself.

    >>> round(float(jo.maximize(lambda x: 3 - (x - 1) ** 2, 0.0).value), 4)
    3.0
    """
    return minimize(fun, x0, method, maximizing=True, **options)

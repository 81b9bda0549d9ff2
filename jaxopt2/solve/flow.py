"""Gradient flow."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import arrays, checks, extras, tree
from jaxopt2.core.cache import Jitted
from jaxopt2.core.flat import Layout
from jaxopt2.core.modes import modes_of
from jaxopt2.core.status import Status
from jaxopt2.core.tracing import Traced, is_traced, trace_loss
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.optimizers.first_order import sgd
from jaxopt2.optimizers.proximal_point import proximal_point

EULER = {"forward_euler": sgd, "backward_euler": proximal_point}
# Solvers and their most steps: for an ordinary flow, a stiff one, and one that crawls along a kink.
ATTEMPTS = ("Tsit5", 4096), ("Kvaerno5", 4096), ("Tsit5", 10**6)
IMPLICIT_UP_TO = 2000  # variables, since it forms the Hessian


def gradient_flow(
    fun: Callable[..., Array],
    x0: PyTree,
    times: Any,
    method: str = "adaptive",
    *,
    args: Any = (),
    substeps: int = 1,
) -> PyTree:
    """The path of dx/dt = −∇f(x) from x(0) = `x0`, with a leading axis for `times`.

    "adaptive" is accurate, and needs diffrax (the extra `flow`). "forward_euler" is gradient descent and
    "backward_euler" the proximal point method; each takes `substeps` equal steps from one time to the next.
    From where the path cannot be followed, it is not finite.

    >>> jo.gradient_flow(lambda x: x**2 / 2, 8.0, [0, 1, 2], "backward_euler").round(3).tolist()
    [8.0, 4.0, 2.0]
    """
    checks.choice("method", method, ("adaptive", *EULER))
    x0, times = arrays.as_params("x0", x0), arrays.as_vector("times", times)
    checks.real("x0", x0)
    arrays.row_count({"times": times})
    arrays.require("times", times, lambda t: np.diff(t, prepend=0) >= 0, "non-negative and ascending")
    extra = arrays.as_arguments(args)
    traced = trace_loss("fun", lambda x: fun(x, *extra), x0)
    if method == "adaptive":
        return _adaptive(traced, x0, times)
    return _euler(traced, x0, times, method=method, substeps=checks.count("substeps", substeps))


@Jitted
def _euler(fun: Traced, x0: PyTree, times: Array, *, method: str, substeps: int) -> PyTree:
    def interval(x: PyTree, span: Array) -> tuple[PyTree, PyTree]:
        optimizer = EULER[method](span / substeps)

        def step(_: int, x: PyTree) -> PyTree:
            updates, state = optimizer.update(_gradient(fun, x), optimizer.init(x), x, value_fn=fun)
            solved = getattr(state, "status", Status.CONVERGED) == Status.CONVERGED
            return tree.scale(jnp.where(solved, 1, jnp.nan), tree.add(x, updates))

        x = jax.lax.fori_loop(0, substeps, step, x)
        return x, x

    return jax.lax.scan(interval, x0, jnp.diff(times, prepend=0))[1]


def _adaptive(fun: Traced, x0: PyTree, times: Array) -> PyTree:
    """The path from the first attempt that gets to the end. If that is known, the later ones are not compiled."""
    path, is_done = None, np.bool_(False)
    has_hessian = tree.size(x0) <= IMPLICIT_UP_TO and modes_of(fun, len(jax.tree.leaves(x0))).second
    for solver, limit in ATTEMPTS if has_hessian else ATTEMPTS[-1:]:
        path, is_done = _attempt(fun, x0, times, path, is_done, solver=solver, limit=limit)
        if not is_traced(is_done) and is_done:
            break
    return path


@Jitted
def _attempt(
    fun: Traced, x0: PyTree, times: Array, earlier: PyTree, is_done: Array, *, solver: str, limit: int
) -> tuple[PyTree, Array]:
    diffrax = extras.optional("diffrax", "flow")
    tolerance = Layout.of(x0).eps ** 0.75
    size = jax.lax.stop_gradient(jnp.sqrt(tree.squared_norm(x0)))
    least = tolerance * jnp.where(size > 0, jnp.minimum(size, 1), 1)
    term = diffrax.ODETerm(lambda t, x, _: tree.scale(-1, _gradient(fun, x)))
    options: dict[str, Any] = dict(max_steps=limit, throw=False, adjoint=diffrax.DirectAdjoint())
    options["stepsize_controller"] = diffrax.PIDController(rtol=tolerance, atol=least)
    options["saveat"] = diffrax.SaveAt(ts=(times := jnp.where(is_done, 0, times)))
    found = diffrax.diffeqsolve(term, getattr(diffrax, solver)(), 0, times[-1], None, x0, **options)
    path = found.ys if earlier is None else tree.select(is_done, earlier, found.ys)
    return path, is_done | diffrax.is_successful(found.result)


def _gradient(fun: Traced, x: PyTree) -> PyTree:
    return (jax.grad if modes_of(fun, len(jax.tree.leaves(x))).reverse else jax.jacfwd)(fun)(x)

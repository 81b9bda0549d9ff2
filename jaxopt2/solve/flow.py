"""Gradient flow."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import arrays, checks, extras, tree
from jaxopt2.core.cache import Jitted
from jaxopt2.core.status import Status
from jaxopt2.core.tracing import Traced, trace_loss
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.optimizers.first_order import sgd
from jaxopt2.optimizers.proximal_point import proximal_point

EULER = {"forward_euler": sgd, "backward_euler": proximal_point}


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
            updates, state = optimizer.update(jax.grad(fun)(x), optimizer.init(x), x, value_fn=fun)
            solved = getattr(state, "status", Status.CONVERGED) == Status.CONVERGED
            return tree.scale(jnp.where(solved, 1, jnp.nan), tree.add(x, updates))

        x = jax.lax.fori_loop(0, substeps, step, x)
        return x, x

    return jax.lax.scan(interval, x0, jnp.diff(times, prepend=0))[1]


@Jitted
def _adaptive(fun: Traced, x0: PyTree, times: Array) -> PyTree:
    diffrax = extras.optional("diffrax", "flow")
    tolerance = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(x0)) ** 0.75
    size = jax.lax.stop_gradient(jnp.sqrt(tree.squared_norm(x0)))
    controller = diffrax.PIDController(
        rtol=tolerance, atol=tolerance * jnp.where(size > 0, jnp.minimum(size, 1), 1)
    )
    term, at = diffrax.ODETerm(lambda t, x, _: tree.scale(-1, jax.grad(fun)(x))), diffrax.SaveAt(ts=times)
    options: dict[str, Any] = dict(saveat=at, stepsize_controller=controller, max_steps=10**6, throw=False)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, times[-1], None, x0, **options).ys

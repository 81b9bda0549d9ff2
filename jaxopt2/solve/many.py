"""Many solves in one call."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2 import parallel
from jaxopt2.core import arrays, checks, tree
from jaxopt2.core.cache import Jitted
from jaxopt2.core.frozen import Frozen
from jaxopt2.core.rule import Optimizer
from jaxopt2.core.tracing import is_tracing
from jaxopt2.core.tree import PyTree
from jaxopt2.descent.loop import Solve
from jaxopt2.parallel import format1
from jaxopt2.parallel.host import to_host
from jaxopt2.solve import safeguards, single
from jaxopt2.solve.kernel import Lane, Solves
from jaxopt2.solve.result import Result
from jaxopt2.solve.task import Task

LEAST_STRIDE = 4


@parallel.on_its_own_mesh
def minimize_many(
    fun: Callable[..., Any],
    starts: PyTree,
    method: Optimizer | None = None,
    *,
    each: PyTree = None,
    history: bool = False,
    callback: Callable[[Result], Any] | None = None,
    derivative: str = "implicit",
    progress: bool | None = None,
    mesh: jax.sharding.Mesh | None = None,
    checkpoint: str | os.PathLike[str] | parallel.Checkpoint | None = None,
    **options: Any,
) -> Result:
    """`minimize` from each start along the leading axis of `starts`, on every core and device.

    With `each`, a pytree with the same leading axis, solve i minimises `fun(x, each[i], *args)`; a single
    start with a leading axis of 1 then serves all. `mesh` and `checkpoint` are as in `simulate`. The other
    options are `minimize`'s, and are shared. Every field of the result has a leading axis, and `.best` is the
    lowest successful solve.

    >>> wells = lambda x: (x**2 - 1) ** 2 + 0.1 * x
    >>> fits = jo.minimize_many(wells, [-2.0, 2.0])
    >>> fits.x.round(1).tolist(), round(float(fits.best.x), 1)
    ([-1.0, 1.0], -1.0)
    """
    checks.choice("derivative", derivative, ("implicit", "unrolled"))
    lanes = _lanes(starts, each)
    running = history, callback, derivative, progress, mesh, checkpoint
    solve = lambda x0: _solve(fun, Lane(x0, lanes.each), method, options, *running)
    return safeguards.guarded(solve, fun, lanes.x0, method, options)


def _solve(
    fun: Any,
    lanes: Lane,
    method: Any,
    options: dict[str, Any],
    history: bool,
    callback: Any,
    derivative: str,
    progress: bool | None,
    mesh: Any,
    checkpoint: Any,
) -> Result:
    count = len(jax.tree.leaves(lanes)[0])
    like = tree.element_like(lanes)
    task = Task.of(fun, like.x0, like.each, method, **options)
    footprint = tree.size(_begin.eval_shape(task, like.x0)) + task.cost.function.code.widest
    task = task.of_lane(None).replace(is_unrolled=derivative == "unrolled")
    if history or callback is not None or (derivative == "unrolled" and is_tracing()):
        if mesh is not None or checkpoint is not None:
            raise ValueError(
                'mesh and checkpoint cannot be combined with history, callback or derivative="unrolled"'
            )
        max_steps = int(task.max_steps)
        parallel.require_memory(
            history * count * max_steps * tree.nbytes(like.x0), "the history", "lower max_steps"
        )
        static = dict(max_steps=max_steps, history=bool(history), callback=callback, derivative=derivative)
        return jax.vmap(lambda x0, each: single.traceable(task.of_lane(each), x0, **static))(*lanes)

    plan, tile = parallel.plan_uneven(parallel.Devices.of(mesh), count, footprint, task.work())
    stride = max(int(parallel.FIRST_CALL_WORK / (task.work() * plan.bundle)), LEAST_STRIDE)
    if is_tracing():  # there are no threads to share the lanes between, and no calls to keep short
        plan, stride = plan._replace(tile=math.ceil(count / len(plan.devices))), checks.COUNT_LIMIT - 1
    result = parallel.run(
        Solves(task, np.int32(stride), plan.bundle, tile, plan.block),
        lanes,
        plan,
        work=plan.bundle,
        label="minimize_many",
        progress=progress,
        checkpoint=checkpoint,
        identity=functools.partial(_identity, task, lanes),
    )
    return jax.device_put(result)


def _identity(task: Task, lanes: Lane) -> parallel.Identity:
    arguments = {
        "fun": (task.cost, task.cost.maximizing),
        "starts": lanes.x0,
        "each": lanes.each,
        "method": task.method,
        "tol": (task.tol, task.norm),
        "max_steps": task.max_steps
        if task.max_evaluations is None
        else (task.max_steps, task.max_evaluations),
    }
    is_one_start = all(np.all(a == a[0]) for a in jax.tree.leaves(to_host(lanes.x0)))
    rounded = ("starts",) if is_one_start else ()
    if not isinstance(task.method, Frozen):
        return parallel.Identity(arguments, (), rounded, 0)
    state = jax.eval_shape(task.method.init, {}, tree.element_like(lanes.x0))
    return parallel.Identity(arguments, ("method",), rounded, int(format1.ran_wrongly(task.method, state)))


@Jitted
def _begin(task: Task, x0: PyTree) -> Solve:
    return task.begin(x0)


def _lanes(starts: Any, each: Any) -> Lane:
    starts, each = arrays.as_params("starts", starts), None if each is None else arrays.as_rows("each", each)
    count = arrays.row_count(arrays.named_leaves("starts", starts))
    if each is not None:
        if count == 1:
            rows = len(jax.tree.leaves(each)[0])
            starts = jax.tree.map(lambda a: jnp.broadcast_to(a, (rows, *a.shape[1:])), starts)
        arrays.row_count(arrays.named_leaves("starts", starts) | arrays.named_leaves("each", each))
    return Lane(starts, each)

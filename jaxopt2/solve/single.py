"""Run one solve: eagerly in short compiled calls, or inline when the caller is tracing."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2 import parallel
from jaxopt2.core import loops, settings, tree
from jaxopt2.core.cache import Jitted
from jaxopt2.core.status import Status
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.descent.loop import Solve
from jaxopt2.solve import derivatives
from jaxopt2.solve.result import History, Result
from jaxopt2.solve.task import Task

Callback = Callable[[Result], Any]


def _advance(task: Task, state: Solve, budget: Array) -> tuple[Solve, Result]:
    state = task.solver().advance(state, budget)
    return state, task.report(state)


def _first(task: Task, x0: PyTree, budget: Array) -> tuple[Solve, Result]:
    return _advance(task, task.begin(x0), budget)


def _stopped(task: Task, state: Solve) -> Result:
    return task.report(state._replace(status=jnp.int32(Status.STOPPED)))


def _call(function: Callable[..., Any], *args: PyTree) -> Any:
    return parallel.compiled(function, *args, options=parallel.single_options())(*args)


def eager(task: Task, x0: PyTree, history: bool, callback: Callback | None, progress: bool | None) -> Result:
    stepwise, pacer = history or callback is not None, parallel.Pacer()
    if stepwise:
        task = jax.device_put(task)
        state, result = _call(Task.begin, task, x0), None
    else:  # most solves end within their first call, and so need one program only
        pacer.budget = max(int(parallel.FIRST_CALL_WORK / task.work()), 1)
        state, result = _call(_first, task, x0, np.int32(pacer.budget))
        if not _is_running(result):
            return result
        task = jax.device_put(task)
    entries, steps = [jax.device_get(_call(Task.entry, task, state))] if history else [], 0
    advance = parallel.compiled(
        _advance, task, state, np.int32(0), options=parallel.single_options(), donate=1
    )
    with parallel.Progress(progress, "minimize", None, " steps") as bar:
        while result is None or _is_running(result):
            began = time.perf_counter()
            state, result = advance(task, state, np.int32(pacer.budget))
            before, steps = steps, int(np.asarray(result.steps))
            if not stepwise:
                pacer.observe(pacer.budget, time.perf_counter() - began)
            bar.update(steps)
            if history and steps > before:
                entries.append(jax.device_get(_call(Task.entry, task, state)))
            if (
                callback is not None
                and steps > before
                and _asks_to_stop(callback, result)
                and _is_running(result)
            ):
                result = _call(_stopped, task, state)
    return (
        result.replace(history=jax.device_put(jax.tree.map(lambda *a: np.stack(a), *entries)))
        if history
        else result
    )


def _is_running(result: Result) -> bool:
    return int(np.asarray(result.status)) == Status.RUNNING


def _asks_to_stop(callback: Callback, result: Result) -> bool:
    try:
        answer = callback(result)
    except StopIteration:
        return True
    return getattr(answer, "dtype", type(answer)) in (bool, np.dtype(bool)) and bool(answer)


def watched(
    task: Task, state: Solve, length: int | None, callback: Callback | None
) -> tuple[Solve, History | None]:
    """Finish a solve one iteration at a time, in traceable code. `length` is the room in the history."""
    solver, path = task.solver(), None
    write = lambda path, s: jax.tree.map(lambda p, e: p.at[s.steps].set(e), path, task.entry(s))
    if length is not None:
        first = task.entry(state)
        parallel.require_memory(length * tree.nbytes(first), "the history", "lower max_steps")
        path = write(jax.tree.map(lambda e: jnp.full((length, *e.shape), jnp.nan, e.dtype), first), state)

    def notify(moved: Array, result: Result) -> None:
        if callback is not None and moved:
            callback(result)

    def turn(carry: tuple[Solve, Any]) -> tuple[Solve, Any]:
        state = solver.advance(carry[0], jnp.int32(1))
        if callback is not None:
            jax.debug.callback(notify, state.steps > carry[0].steps, task.report(state))
        return state, None if path is None else write(carry[1], state)

    return jax.lax.while_loop(lambda carry: ~solver.is_finished(carry[0]), turn, (state, path))


def inline(
    task: Task, x0: PyTree, *, max_steps: int, history: bool, callback: Callback | None, derivative: str
) -> Result:
    def finish(task: Task, x0: PyTree) -> tuple[Solve, History | None]:
        if history or callback:
            return watched(task, task.begin(x0), max_steps + 1 if history else None, callback)
        return task.solver().advance(task.begin(x0), task.max_steps), None

    def plain(inputs: tuple[Task, PyTree]) -> Result:
        state, path = finish(*inputs)
        return inputs[0].report(state).replace(history=path)

    def differentiable(inputs: tuple[Task, PyTree]) -> Result:
        state, path = finish(*jax.lax.stop_gradient(inputs))
        result = (
            derivatives.implicit(inputs[0], state)
            if derivative == "implicit"
            else derivatives.unrolled(*inputs, max_steps)
        )
        return result.replace(history=path)

    return loops.differentiated_as(plain, differentiable)((task, x0))


_cached_inline = Jitted(inline)


def traceable(task: Task, x0: PyTree, **options: Any) -> Result:
    """`inline`, jitted where possible so that a repeated `grad` or `vmap` outside `jit` compiles once."""
    with settings.own():
        return (_cached_inline if options["callback"] is None else inline)(task, x0, **options)

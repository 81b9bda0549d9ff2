"""Run a kernel over all its lanes: in waves on threads and devices, or inline when the caller is tracing."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from typing import Any

from jaxopt2.core.tracing import is_tracing
from jaxopt2.core.tree import PyTree
from jaxopt2.parallel.identity import Identity, describe
from jaxopt2.parallel.job import Condense, Job
from jaxopt2.parallel.kernel import Kernel
from jaxopt2.parallel.machine import Plan
from jaxopt2.parallel.progress import Progress, held_ctrl_c
from jaxopt2.parallel.recovery import recover
from jaxopt2.parallel.store import Checkpoint, Store
from jaxopt2.parallel.waves import Waves


def run(
    kernel: Kernel,
    lanes: PyTree,
    plan: Plan,
    *,
    work: int,
    label: str,
    progress: bool | None,
    checkpoint: Any,
    identity: Callable[[], Identity],
    condense: Condense = lambda first, results: results,
) -> PyTree:
    """The results of every lane, on every host.

    `work` is what `kernel.advance` has left at the start. `identity()` gives the user's arguments, which a
    checkpoint must share. `condense(first lane, results)` turns a wave's results into the rows to keep.
    """
    if is_tracing():
        if checkpoint is not None:
            raise TypeError("checkpoint cannot be used under jit, grad or vmap")
        return condense(0, Waves.complete(Waves(kernel, plan.devices, plan.tile), lanes))
    identity = functools.cache(identity)
    if plan.devices.span_processes:
        plan.devices.require_same(identity().arguments)
    with contextlib.ExitStack() as stack:
        store = (
            None
            if checkpoint is None
            else stack.enter_context(Store(Checkpoint.of(checkpoint), plan.devices))
        )
        job = Job(kernel, lanes, plan, work, condense)
        if store is not None:
            description = describe(identity(), kernel, lanes)
            recover(job, store, identity(), description)
        bar, pressed = stack.enter_context(Progress(progress, label, 1)), stack.enter_context(held_ctrl_c())
        while not job.is_finished:
            due = math.inf if store is None else store.due()
            job.work_until(lambda due=due: pressed.is_set() or time.monotonic() > due, bar.update)  # type: ignore[misc]
            if store is not None:
                store.save(description, job.pieces)
            if plan.devices.least(not pressed.is_set()) == [0]:
                raise KeyboardInterrupt
    return job.results()

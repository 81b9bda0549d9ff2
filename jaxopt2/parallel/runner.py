"""Run a kernel over all its lanes: tile by tile on threads, or inline when the caller is tracing."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core.node import Node, static
from jaxopt2.core.tracing import is_tracing
from jaxopt2.core.tree import PyTree
from jaxopt2.parallel.kernel import Kernel
from jaxopt2.parallel.machine import Plan
from jaxopt2.parallel.programs import compiled
from jaxopt2.parallel.progress import CALL_SECONDS, Progress


def run(kernel: Kernel, lanes: PyTree, plan: Plan, *, work: int, progress: bool | None, label: str) -> PyTree:
    """The results of every lane. `work` is what `kernel.advance` has left at the start of a tile."""
    if is_tracing():
        return _inline(kernel, lanes, plan.tile)
    job = _Job(kernel, jax.tree.map(_to_host, lanes), plan, work)
    with (
        Progress(progress, label, job.bundles * work) as bar,
        futures.ThreadPoolExecutor(plan.threads) as pool,
    ):
        try:
            pending = {pool.submit(job.serve, worker) for worker in range(job.threads)}
            while pending:
                finished, pending = futures.wait(pending, CALL_SECONDS, futures.FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                bar.update(sum(job.done))
        finally:
            job.stop.set()
    return jax.tree.map(_from_host, job.results, job.like)


@jax.jit(static_argnums=2)
def _inline(kernel: Kernel, lanes: PyTree, tile: int) -> PyTree:
    count = len(jax.tree.leaves(lanes)[0])
    index = jnp.minimum(jnp.arange(count + -count % tile), count - 1)
    states = _by_tile(kernel.complete, tile, jax.tree.map(lambda a: a[index], lanes))
    return jax.tree.map(lambda a: a[:count], states)


def _by_tile(function: Callable[..., PyTree], tile: int, *args: PyTree) -> PyTree:
    """Apply `function` to each tile of lanes in turn, and join the results along their leading axes."""
    tiles = len(jax.tree.leaves(args)[0]) // tile
    if tiles == 1:
        return function(*args)
    split = jax.tree.map(lambda a: a.reshape(tiles, tile, *a.shape[1:]), args)
    results = jax.lax.map(lambda part: function(*part), split)
    return jax.tree.map(lambda a: a.reshape(tiles * a.shape[1], *a.shape[2:]), results)


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _to_host(array: Any) -> Any:
    return array if _is_key(array) else np.asarray(array)


def _from_host(array: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(array, dtype=like.dtype) if _is_key(like) else array


class _Tiled(Node):
    kernel: Kernel
    tile: int = static()

    def init(self, lanes: PyTree) -> PyTree:
        return _by_tile(self.kernel.init, self.tile, lanes)

    def advance(self, lanes: PyTree, state: PyTree, budget: Any) -> PyTree:
        def advance(lanes: PyTree, state: PyTree) -> PyTree:
            state, left = self.kernel.advance(lanes, state, budget)
            return state, left[None]

        state, left = _by_tile(advance, self.tile, lanes, state)
        return state, left.max()


class _Job:
    """Compiled on the calling thread, whose JAX settings are thread-local. Workers only execute."""

    def __init__(self, kernel: Kernel, lanes: PyTree, plan: Plan, work: int):
        self.kernel = jax.device_put(_Tiled(kernel, plan.tile))
        self.lanes, self.bundle, self.work = lanes, plan.bundle, work
        self.count = len(jax.tree.leaves(lanes)[0])
        self.bundles = -(-self.count // self.bundle)
        self.x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        first, options = self.lanes_from(0), plan.compiler_options
        self.init = compiled(_Tiled.init, self.kernel, first, options=options)
        state = self.init.output
        self.advance = compiled(
            _Tiled.advance, self.kernel, first, state, np.int32(0), options=options, donate=2
        )
        self.threads = plan.threads if self.init.can_share_cores and self.advance.can_share_cores else 1
        self.like = kernel.results(state)
        self.results = jax.tree.map(self.allocate, self.like)

        self.queue, self.lock = iter(range(0, self.count, self.bundle)), threading.Lock()
        self.pacer, self.stop, self.done = self.advance.pacer, threading.Event(), [0] * plan.threads

    def allocate(self, like: Any) -> np.ndarray:
        data = jax.eval_shape(jax.random.key_data, like) if _is_key(like) else like
        return np.empty((self.count, *data.shape[1:]), data.dtype)

    def lanes_from(self, first: int) -> PyTree:
        if first + self.bundle <= self.count:
            return jax.tree.map(lambda a: a[first : first + self.bundle], self.lanes)
        index = np.minimum(np.arange(first, first + self.bundle), self.count - 1)  # pad with the last lane
        return jax.tree.map(lambda a: a[index], self.lanes)

    def fetch(self, state: PyTree) -> PyTree:
        return jax.tree.map(
            lambda a: np.asarray(jax.random.key_data(a) if _is_key(a) else a),
            self.kernel.kernel.results(state),
        )

    def serve(self, worker: int) -> None:
        with jax.enable_x64(self.x64):
            while not self.stop.is_set():
                with self.lock:
                    first = next(self.queue, None)
                if first is None:
                    return
                self.run_bundle(worker, first)

    def run_bundle(self, worker: int, first: int) -> None:
        lanes, left = self.lanes_from(first), self.work
        state = self.init(self.kernel, lanes)
        while left and not self.stop.is_set():
            budget, before, began = self.pacer.budget, left, time.perf_counter()
            state, remaining = self.advance(self.kernel, lanes, state, np.int32(budget))
            left = int(remaining)
            self.done[worker] += before - left
            if left:
                self.pacer.observe(budget, time.perf_counter() - began)
        for result, part in zip(jax.tree.leaves(self.results), jax.tree.leaves(self.fetch(state))):
            result[first : first + self.bundle] = part[: self.count - first]

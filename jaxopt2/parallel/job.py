"""A kernel compiled for a plan, and the workers that take its waves in turn."""

import collections
import threading
import time
from collections.abc import Callable
from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core.tree import PyTree, is_key
from jaxopt2.parallel.host import to_host, with_keys, without_keys
from jaxopt2.parallel.kernel import Kernel
from jaxopt2.parallel.machine import Plan
from jaxopt2.parallel.pieces import Piece, Shelf, padded
from jaxopt2.parallel.programs import Program, compiled
from jaxopt2.parallel.progress import CALL_SECONDS
from jaxopt2.parallel.waves import Waves

Condense = Callable[[int, PyTree], PyTree]


class Job:
    """Compiled on the calling thread, whose JAX settings are thread-local. Workers only execute."""

    init: Program
    advance: Program
    conclude: Program | None = None
    state: PyTree  # shapes and dtypes

    def __init__(self, kernel: Kernel, lanes: PyTree, plan: Plan, work: int, condense: Condense):
        self.kernel, self.work, self.condense = kernel, work, condense
        self.lanes, self.host_lanes = lanes, jax.tree.leaves(to_host(lanes))
        self.count = len(jax.tree.leaves(lanes)[0])
        self.x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        self._compile(plan)
        if not (self.init.can_share_cores and self.advance.can_share_cores):
            self._compile(plan._replace(devices=plan.devices.one_per_process()))
            self.threads = 1
        self.kept = condense(0, jax.tree.map(_two_lanes, kernel.results(self.state)))
        self.shelf = Shelf(jax.tree.leaves(to_host(self.kept)), self.count)
        self.pieces = [Piece(0, self.count, work, [])]
        self.pause_wanted = self.paused = False  # processes agree before any is `paused`
        self.conclusion_wanted = False
        self.done, self.lock = 0, threading.Lock()

    def _compile(self, plan: Plan) -> None:
        self.plan, self.devices, self.threads = plan, plan.devices, plan.threads
        self.waves = self.devices.replicate(Waves(self.kernel, plan.devices, plan.tile))
        split, options = self.devices.sharding(split=True), plan.compiler_options
        like = lambda a: jax.ShapeDtypeStruct((plan.wave, *a.shape[1:]), a.dtype, sharding=split)
        self.wave = wave = jax.tree.map(like, self.lanes)
        self.init = compiled(Waves.init, self.waves, wave, options=options)
        self.state = self.init.output
        self.advance = compiled(
            Waves.advance, self.waves, wave, self.state, np.int32(0), options=options, donate=2
        )

    def take_up(self, pieces: list[Piece]) -> None:
        self.pieces = list(map(self.shelf.put, pieces))

    def unflatten(self, piece: Piece) -> PyTree:
        """The state or the results in a piece, with raw keys. None if its arrays do not fit this job."""
        like = jax.eval_shape(without_keys, self.state) if piece.left else to_host(self.kept)
        kinds = lambda arrays: [(a.shape[1:], a.dtype) for a in arrays]
        fits = kinds(piece.arrays) == kinds(jax.tree.leaves(like))
        return jax.tree.unflatten(jax.tree.structure(like), piece.arrays) if fits else None

    @property
    def is_finished(self) -> bool:
        return not any(piece.left for piece in self.pieces)

    def results(self) -> PyTree:
        """Of a finished job."""
        return with_keys(jax.tree.unflatten(jax.tree.structure(self.kept), self.pieces[0].arrays), self.kept)

    def work_until(self, pause: Callable[[], bool], report: Callable[[float], None]) -> None:
        """Advance `pieces` until the end or a `pause`, and `report` the part that is done."""
        if self.conclusion_wanted and self.conclude is None:
            options = self.plan.compiler_options
            self.conclude = compiled(
                Waves.conclude, self.waves, self.wave, self.state, options=options, donate=2
            )
        waiting = collections.deque(part for p in self.pieces if p.left for part in p.cut(self.plan.wave))
        self.done = sum((p.stop - p.first) * (self.work - p.left) for p in self.pieces)
        self.pause_wanted = self.paused = False
        served = [piece for piece in self.pieces if not piece.left]
        with futures.ThreadPoolExecutor(self.threads) as pool:
            workers: list[futures.Future] = []
            try:
                workers += (pool.submit(self._serve, waiting, served) for _ in range(self.threads))
                while True:
                    ended, running = futures.wait(workers, CALL_SECONDS, futures.FIRST_EXCEPTION)
                    report(self.done / (self.count * self.work))
                    if not running or any(worker.exception() for worker in ended):
                        break
                    self.pause_wanted = pause()
            finally:
                self.pause_wanted = True
        for worker in workers:
            worker.result()
        self.pieces = self.shelf.merged([*served, *waiting])

    def _serve(self, waiting: collections.deque[Piece], served: list[Piece]) -> None:
        with jax.enable_x64(self.x64):
            while not self.paused:
                with self.lock:
                    if not waiting:
                        return
                    piece = waiting.popleft()
                served.append(self.shelf.put(self._advanced(piece)))

    def _advanced(self, piece: Piece) -> Piece:
        """A piece of at most one wave, taken to its end or to the next pause."""
        size, left, pacer = piece.stop - piece.first, piece.left, self.advance.pacer
        lanes = self._upload([a[piece.first : piece.stop] for a in self.host_lanes], self.lanes)
        state = self._upload(piece.arrays, self.state) if piece.arrays else self.init(self.waves, lanes)
        while left and not self.paused:
            budget, going = self.devices.least(pacer.budget, not self.pause_wanted)
            before, began = left, time.perf_counter()
            state, remaining = self.advance(self.waves, lanes, state, np.int32(budget))
            left = int(to_host(remaining).max())
            if left:
                pacer.observe(budget, time.perf_counter() - began)
            with self.lock:
                self.done, self.paused = self.done + size * (before - left), self.paused or not going
        if not left and np.any(to_host(self.kernel.unconcluded(state))):
            if self.conclude is None:  # only the calling thread can compile it
                left, self.conclusion_wanted, self.paused = 1, True, True
            else:
                state = self.conclude(self.waves, lanes, state)
        value = jax.tree.map(lambda a: a[:size], to_host(state if left else self.kernel.results(state)))
        return piece._replace(
            left=left, arrays=jax.tree.leaves(value if left else self.condense(piece.first, value))
        )

    def _upload(self, arrays: list[np.ndarray], like: PyTree) -> PyTree:
        wave = self.devices.scatter([padded(a, self.plan.wave) for a in arrays])
        return with_keys(jax.tree.unflatten(jax.tree.structure(like), wave), like)


def _two_lanes(like: jax.ShapeDtypeStruct) -> PyTree:
    return (jnp if is_key(like) else np).zeros((2, *like.shape[1:]), like.dtype)

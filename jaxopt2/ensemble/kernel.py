"""The compiled heart of `simulate`: advance a tile of runs, and record them on the way."""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import loops, tree
from jaxopt2.core.cache import Jitted
from jaxopt2.core.frozen import Frozen
from jaxopt2.core.node import static
from jaxopt2.core.tracing import Traced
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.ensemble import divergence, noise
from jaxopt2.ensemble.metrics import Metrics
from jaxopt2.ensemble.moments import Groups
from jaxopt2.parallel.kernel import Kernel, outliers, spread_over, varying_axes
from jaxopt2.problems.base import Problem, Ticket
from jaxopt2.sampling.bits import U32, Words, as_key
from jaxopt2.sampling.draws import Draws, Purpose, personalised, stream
from jaxopt2.sampling.schemes import Scheme

SETTLE_EVERY = 16
# jax 0.10 is slow over the short rows of many matrices.
SHORT_ROW = 8 if jax.__version_info__ < (0, 11) else 0


class Run(NamedTuple):
    """One run between steps.

    Below float64, small updates would vanish when added to the parameters. They are summed in `drift`
    instead, and settled into `anchor` every few steps with the rounding error left behind.
    """

    anchor: PyTree
    drift: PyTree
    optimizer: PyTree

    @property
    def params(self) -> PyTree:
        return self.anchor if self.drift is None else tree.add(self.anchor, self.drift)

    def moved(self, updates: PyTree, optimizer: PyTree) -> "Run":
        if self.drift is None:
            return Run(tree.add(self.anchor, updates), None, optimizer)
        return Run(self.anchor, tree.add(self.drift, updates), optimizer)

    def settled(self) -> "Run":
        return self if self.drift is None else Run(*tree.two_sum(self.anchor, self.drift), self.optimizer)


class Lane(NamedTuple):
    number: Array
    setting: PyTree
    resumed: Run | None


class Tile(NamedTuple):
    step: Array
    recorded: Array
    run: Run
    records: tuple[Array, ...]
    point: PyTree  # to report
    diverged: Array


class Outcome(NamedTuple):
    run: Run | None
    records: tuple[PyTree, ...]
    point: PyTree
    diverged: Array


def _overflowed(points: PyTree) -> Array:
    return ~jnp.isfinite(jax.vmap(tree.squared_norm)(points))


class Simulation(Kernel):
    problem: Problem
    scheme: Scheme
    method: Frozen
    metrics: Metrics
    extremes: divergence.Extremes
    start: PyTree  # x0, or a `Traced` function of a key
    key: Words
    record_at: Array  # ascending, then padded with a step that never comes
    first: Array
    last: Array
    batch_size: int = static()
    block: int = static()  # steps drawn at once; blocks start at its multiples, so chunking changes nothing
    fused: int = static()  # see `Plan`
    keep_final: bool = static()
    noisy: tuple[int, ...] = static()  # the leaves of the optimiser's state that are PRNG keys
    span: int | None = static(default=None)  # the number of steps, which only derivatives need fixed

    def x0(self, lane: Lane) -> PyTree:
        is_drawn = isinstance(self.start, Traced)
        return self.start(as_key(stream(self.key, lane.number, Purpose.START))) if is_drawn else self.start

    def begin(self, lane: Lane) -> Run:
        return self.begin_at(lane, self.x0(lane))

    def begin_at(self, lane: Lane, x0: PyTree) -> Run:
        own = lambda keys: personalised(keys, self.key, lane.number)
        leaves, structure = jax.tree.flatten(noise.first_state(self.method, lane.setting, x0, own))
        leaves = [own(a) if i in self.noisy else a for i, a in enumerate(leaves)]
        narrow = any(jnp.finfo(leaf.dtype).bits < 64 for leaf in jax.tree.leaves(x0))
        drift = jax.tree.map(lambda x: jnp.zeros_like(x, tree.working_dtype(x)), x0)
        return Run(x0, drift if narrow else None, jax.tree.unflatten(structure, leaves))

    def step(self, setting: PyTree, run: Run, ticket: Ticket) -> Run:
        batch, params = self.problem.batch(self.scheme, ticket), run.params
        value, grads = jax.value_and_grad(batch)(params)
        run = run.moved(*self.method.update(setting, grads, run.optimizer, params, value, batch))
        return run.settled() if self.block > SETTLE_EVERY else run

    def ticket(self, block: Ticket, offset: Array) -> Ticket:
        """One step of a block, with axes (run, slot)."""

        def pick(a: Array) -> Array:
            step = jax.lax.dynamic_index_in_dim(a, offset, keepdims=False)
            return step.reshape(len(step) // self.batch_size, self.batch_size, *step.shape[1:])

        return jax.tree.map(pick, block)

    def init(self, lanes: Lane) -> Tile:
        run = jax.vmap(self.begin)(lanes) if lanes.resumed is None else lanes.resumed
        count = len(lanes.number)
        measured = jax.eval_shape(self.metrics, run.anchor, self.first)
        records = tuple(jnp.zeros((count, len(self.record_at) - 1, *m.shape[1:]), m.dtype) for m in measured)
        return self.tile(self.first, jnp.int32(0), run, records, run.anchor)

    def tile(self, step: Array, recorded: Array, run: Run, records: tuple, points: PyTree) -> Tile:
        diverged = _overflowed(points)
        step, recorded = jnp.full(len(diverged), step), jnp.full(len(diverged), recorded)
        return Tile(step, recorded, run, records, points if self.keep_final else None, diverged)

    def run_axes(self, lanes: Lane, draws: Draws, run: Run) -> Run:
        """Where the lanes lie while stepping: first, last where rows are short, or nowhere in what all share."""
        place = lambda a: a.ndim - 1 if a.ndim > 2 and a.shape[-1] < SHORT_ROW else 0
        axes = Run(jax.tree.map(place, run.anchor), jax.tree.map(place, run.drift), 0)
        if not jax.tree.leaves(run.optimizer):
            return axes

        def some_steps(inputs: tuple[Lane, Ticket, PyTree]) -> Run:
            lane, ticket, anchor = inputs  # the points count as differing even if the loss ignores its row
            first = self.begin_at(lane, anchor)
            return jax.lax.fori_loop(0, 2, lambda _, run: self.step(lane.setting, run, ticket), first)

        tickets = jax.eval_shape(lambda: self.ticket(self.problem.draw(self.scheme, draws), 0))
        return axes._replace(optimizer=varying_axes(some_steps, (lanes, tickets, run.anchor)).optimizer)

    def advance(self, lanes: Lane, state: Tile, budget: Array) -> tuple[Tile, Array]:
        count, draws = len(lanes.number), Draws.of(self.key, lanes.number, self.batch_size)
        axes: Any = self.run_axes(lanes, draws, state.run)
        step_runs = jax.vmap(self.step, (0, axes, 0), axes)
        report = jax.vmap(
            lambda run: self.method.iterate(run.optimizer, run.params), (axes,), axis_size=count
        )
        stop = state.step[0] + budget.astype(U32)
        if self.fused:  # fused steps may round differently, so a call never ends inside a block
            stop = jnp.minimum(stop, self.last) + U32(self.block - 1) & ~U32(self.block - 1)
        stop = jnp.minimum(stop, self.last)
        limit = lambda trips: None if self.span is None else trips

        def record(s: Tile) -> Tile:
            values = self.metrics(report(s.run), s.step)
            write = lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, s.recorded, 1)
            return s._replace(recorded=s.recorded + 1, records=jax.tree.map(write, s.records, values))

        def segment(s: Tile) -> Tile:
            """Go on to the next record or the end of the block, whichever comes first."""
            base = s.step - s.step % self.block
            end = jnp.minimum(jnp.minimum(stop, self.record_at[s.recorded]), base + self.block)
            block = self.problem.draw(self.scheme, draws.at(base + jnp.arange(self.block, dtype=U32)))

            def one_step(carry: tuple[Array, Run]) -> tuple[Array, Run]:
                ticket = self.ticket(block, carry[0])
                return carry[0] + 1, step_runs(lanes.setting, carry[1], ticket)

            start, length = (s.step - base, s.run), end - base
            some = lambda: loops.while_loop(lambda c: c[0] < length, one_step, start, limit(self.block))
            whole = lambda: loops.repeat(one_step, start, self.block, self.fused)
            is_whole = end - s.step == self.block
            _, run = jax.lax.cond(is_whole, whole, some) if self.fused and self.span is None else some()
            if self.block <= SETTLE_EVERY:
                run = tree.select(length == self.block, run.settled(), run)
            return loops.while_loop(is_due, record, s._replace(step=end, run=run), limit(1))

        is_due = lambda s: self.record_at[s.recorded] == s.step
        placed = lambda axis, part: jax.tree.map(
            lambda a: a[0] if axis is None else jnp.moveaxis(a, 0, axis), part
        )
        run = jax.tree.map(placed, axes, state.run, is_leaf=lambda axis: axis is None)
        s = Tile(state.step[0], state.recorded[0], run, state.records, None, None)
        segments = (self.span or 0) // self.block + len(self.record_at) + 1
        s = loops.while_loop(lambda s: s.step < stop, segment, s, limit(segments))
        run = jax.vmap(lambda run: run, (axes,), axis_size=count)(s.run)
        tile = self.tile(s.step, s.recorded, run, s.records, report(s.run))
        return tile._replace(diverged=tile.diverged | self.suspects(lanes, run)), self.last - s.step

    def suspects(self, lanes: Lane, run: Run) -> Array:
        return divergence.suspects(self.journeys(lanes, run))

    def journeys(self, lanes: Lane, run: Run) -> divergence.Journeys:
        starts = jax.vmap(self.x0)(lanes)
        return divergence.Journeys(self.problem, self.extremes, starts, run.params, self.last)

    def unconcluded(self, state: Tile) -> Array:
        return state.diverged

    def conclude(self, lanes: Lane, state: Any) -> Any:
        """Of a `Tile` or an `Outcome`, in which the suspects are flagged along with the runs that overflowed."""
        run, draws = state.run, Draws.of(self.key, lanes.number, self.batch_size)
        overflowed = _overflowed(jax.vmap(self.method.iterate)(run.optimizer, run.params))
        suspect = state.diverged & ~overflowed
        blown_up = divergence.blown_up(self.journeys(lanes, run), self.scheme, draws, suspect)
        return state._replace(diverged=overflowed | blown_up)

    def results(self, state: Tile) -> Outcome:
        return Outcome(state.run if self.keep_final else None, state.records, state.point, state.diverged)

    def complete(self, lanes: Lane) -> Outcome:
        fast = lambda inputs: inputs[0].replace(span=None).finish(inputs[1])
        return self.results(
            loops.differentiated_as(fast, lambda inputs: Kernel.finish(*inputs))((self, lanes))
        )

    def unplanned(self) -> "Simulation":
        return self.replace(block=SETTLE_EVERY, fused=0)

    def for_replay(self, state: Tile | None) -> "Simulation":
        return self if state is None else self.replace(last=state.step[0], keep_final=True)

    def witnesses(self, stored: Tile | Outcome, count: int) -> list[np.ndarray]:
        """A change that touches few runs, such as clipping, shows in those that went farthest.

        Moments can only be checked against the whole of a group, so that is done for one of each setting.
        """
        if not (stored.records and isinstance(groups := stored.records[0], Groups)):
            return [np.union1d(spread_over(count), outliers(self.evidence(stored, np.arange(count))))]
        _, firsts = np.unique(groups.setting, return_index=True)
        return [groups.runs[:i].sum() + np.arange(groups.runs[i]) for i in firsts[spread_over(len(firsts))]]

    def evidence(self, stored: Tile | Outcome, lanes: np.ndarray) -> dict[str, PyTree]:
        pick = lambda part: jax.tree.map(lambda a: np.asarray(a)[lanes], part)
        records = [r.mean_over(lanes) if isinstance(r, Groups) else pick(r) for r in stored.records]
        found: dict[str, PyTree] = {"records": records}
        if stored.run is not None:
            found["params"] = tree.as_matrix(pick(stored.run._replace(optimizer=None)).params)
        return found if stored.point is None else found | {"point": tree.as_matrix(pick(stored.point))}

    def reviewed(self, lanes: Lane, results: Outcome, chunk: int) -> Outcome:
        if results.run is None:
            return results
        flags, count = np.empty_like(results.diverged), len(results.diverged)
        for first in range(0, count, chunk):
            index = np.arange(first, first + min(chunk, count)).clip(max=count - 1)
            flags[index] = _diverged(self, *jax.tree.map(itemgetter(index), (lanes, results.run)))
        return results._replace(diverged=flags)


@Jitted
def _diverged(kernel: Simulation, lanes: Lane, run: Run) -> Array:
    return kernel.conclude(lanes, Outcome(run, (), None, kernel.suspects(lanes, run))).diverged

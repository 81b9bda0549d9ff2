"""Runs that have blown up while still finite.

Size alone cannot tell, since a minimiser may lie far away. The loss can, in any units. It is compared with the
start's: first on the data's most extreme rows, for suspects on every row that they drew, and then on all.
"""

import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import sharding, tree
from jaxopt2.core.cache import Jitted
from jaxopt2.core.tracing import is_traced
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.base import Batch, Problem
from jaxopt2.problems.finite_sum import CHUNK_ROWS, FiniteSum
from jaxopt2.sampling.bits import U32, Words
from jaxopt2.sampling.draws import Draws
from jaxopt2.sampling.schemes import Cyclic, Scheme

GROWTH, SUSPECT_GROWTH = 1e10, 10.0  # of the loss
MOVED, FAR = 1e2, 1e4  # multiples of the start's norm, and of one more than that
REACH = 1e2  # multiples of the distance at which the start's slope would bring the loss to 0
LEAST_ROWS, LEAST_STEPS = 4, 16
EPOCH_SHARE = 128  # a run of under one such part of an epoch costs too much less than a pass over the data


class Extremes(Scheme):
    """The rows that hold each array's least and greatest entry, on which a step is most likely to be unstable."""

    rows: Array

    @classmethod
    def of(cls, problem: Problem) -> "Extremes":
        if not isinstance(problem, FiniteSum):
            return cls(np.zeros(LEAST_ROWS, U32))  # a stream draws this many afresh
        if is_traced((problem.data, problem.weights)):
            return cls(_extreme_rows(jax.lax.stop_gradient(problem.replace(loss=None))))
        if problem not in _known:
            with jax.core.eval_context():
                rows = _extreme_rows(jax.tree.map(sharding.automatic, problem.replace(loss=None)))
            _known[problem] = cls(np.asarray(rows))
        return _known[problem]

    def indices(self, draws: Draws, n: int) -> Array:
        return self.rows


# A short ensemble may cost less than one pass over the data.
_known: weakref.WeakKeyDictionary[Problem, Extremes] = weakref.WeakKeyDictionary()


@Jitted
def _extreme_rows(problem: FiniteSum) -> Array:
    columns = jax.tree.leaves((problem.without_unused().data, problem.weights))
    tables = [jnp.real(a).reshape(problem.n, -1) for a in columns if a.size and not tree.is_key(a)]
    rows = [row for a in tables for row in (a.min(axis=1).argmin(), a.max(axis=1).argmax())]
    rows += list(np.linspace(0, problem.n - 1, max(LEAST_ROWS - len(rows), 0)).astype(int))
    return jnp.stack(rows).astype(U32)


class Seen(Scheme):
    """The rows that runs drew, or else all in turn if there are fewer of those."""

    scheme: Scheme
    is_all: Array

    def indices(self, draws: Draws, n: int) -> Array:
        return jnp.where(self.is_all, Cyclic().indices(draws, n), self.scheme.indices(draws, n))


class Journeys(NamedTuple):
    """Runs along the leading axis of `starts` and `ends`, after this many `steps`."""

    problem: Problem
    extremes: Extremes
    starts: PyTree
    ends: PyTree
    steps: Array

    def distance(self) -> Array:
        return _norms(tree.subtract(self.ends, self.starts))

    def is_far(self) -> Array:
        return self.distance() > FAR * (1 + _norms(self.starts))

    def extreme_batch(self) -> Batch:
        draws = Draws.of(Words(U32(0), U32(0)), jnp.zeros(1, U32), len(self.extremes.rows))
        return _batch(self.problem, self.extremes, draws, self.steps - 1)


def suspects(runs: Journeys) -> Array:
    runs = jax.lax.stop_gradient(runs)
    start, change = jax.vmap(_sums, (None, 0))(runs.extreme_batch(), _stacked(runs.starts, runs.ends)).T
    return runs.is_far() | ~(jnp.abs(change) / SUSPECT_GROWTH <= start)


class Trial(NamedTuple):
    step: Array
    sums: Array  # of `_sums`, per run
    in_doubt: Array


def blown_up(runs: Journeys, scheme: Scheme, draws: Draws, suspect: Array) -> Array:
    """Which of the `suspect` runs have."""
    runs, scheme = jax.lax.stop_gradient((runs, scheme))
    problem, size, far, extreme = runs.problem, draws.batch_size, runs.is_far(), runs.extreme_batch()
    epoch = U32(-(-problem.n // size) if isinstance(problem, FiniteSum) else 2**32 - 1)
    seen, steps = Seen(scheme, runs.steps >= epoch), jnp.minimum(runs.steps, epoch)
    beyond = jax.tree.map(lambda start, end: 2 * end - start, runs.starts, runs.ends)
    points = _stacked(runs.starts, runs.ends, beyond, tree.scale(0.5, runs.starts))
    is_near = runs.distance() <= MOVED * _norms(runs.starts)

    def has_grown(sums: Array, growth: float) -> Array:
        start, change, further, halved = sums.T
        start += jnp.where(is_near, jnp.abs(halved), 0)  # a start at the minimum has no loss to compare with
        settling = (change <= 0) & (further >= 3 * change)  # falling, and not ever faster
        return jnp.isfinite(start) & ~settling & ~(jnp.abs(change) / growth <= start) & ((start > 0) | far)

    def look_again(trial: Trial) -> Trial:
        drawn = problem.draw(seen, draws.at(trial.step[None]))
        tickets = jax.tree.map(lambda a: a[0].reshape(len(suspect), size, *a.shape[2:]), drawn)
        more = jax.vmap(lambda ticket, points: _sums(problem.batch(seen, ticket), points))(tickets, points)
        sums = jnp.where(trial.in_doubt[:, None], trial.sums + more, trial.sums)
        is_plain = has_grown(sums, GROWTH**1.5) & (sums[:, 0] > 0) & (trial.step >= LEAST_STEPS)
        return Trial(trial.step + 1, sums, trial.in_doubt & ~is_plain)

    # A run is cleared if its loss has fallen, and it went about as far as the start's slope called for.
    sums = jax.vmap(_sums, (None, 0))(extreme, points)
    slope = _norms(jax.vmap(jax.grad(lambda x: extreme.losses(x).sum()))(runs.starts))
    is_explained = (sums[:, 1] < 0) & (slope > 0) & (runs.distance() * slope < REACH * sums[:, 0])
    first = Trial(jnp.uint32(0), sums, suspect & ~is_explained)
    last = jax.lax.while_loop(lambda trial: trial.in_doubt.any() & (trial.step < steps), look_again, first)
    if not isinstance(problem, FiniteSum):
        return suspect & has_grown(last.sums, GROWTH)
    is_affordable = (runs.steps < epoch) & (runs.steps >= epoch // EPOCH_SHARE)
    is_growing = last.in_doubt & has_grown(last.sums, SUSPECT_GROWTH) & is_affordable
    return suspect & has_grown(_on_all_rows(problem, points, is_growing, last.sums), GROWTH)


def _on_all_rows(problem: FiniteSum, points: PyTree, wanted: Array, sums: Array) -> Array:
    """`sums`, with those of the `wanted` runs taken again over the whole data."""
    draws = Draws.of(Words(U32(0), U32(0)), jnp.zeros(1, U32), min(problem.n, CHUNK_ROWS))

    def of_one_run(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        wanted, sums = carry
        own = jax.tree.map(lambda a: a[jnp.argmax(wanted)], points)
        add = lambda turn, total: total + _sums(_batch(problem, Cyclic(), draws, turn), own)
        total = jax.lax.fori_loop(U32(0), U32(-(-problem.n // CHUNK_ROWS)), add, jnp.zeros_like(sums[0]))
        return wanted.at[jnp.argmax(wanted)].set(False), sums.at[jnp.argmax(wanted)].set(total)

    return jax.lax.while_loop(lambda carry: carry[0].any(), of_one_run, (wanted, sums))[1]


def _batch(problem: Problem, scheme: Scheme, draws: Draws, step: Array) -> Batch:
    ticket = problem.draw(scheme, draws.at(jnp.reshape(step, 1)))
    return problem.batch(scheme, jax.tree.map(lambda a: a[0], ticket))


def _norms(points: PyTree) -> Array:
    return jnp.sqrt(jax.vmap(tree.squared_norm)(points))


def _stacked(*points: PyTree) -> PyTree:
    return jax.tree.map(lambda *a: jnp.stack(a, axis=1), *points)


def _sums(batch: Batch, points: PyTree) -> Array:
    """Over the rows: the size of the loss at the first point, and its change from there to each other."""
    losses = jax.vmap(batch.losses)(points)
    losses = losses.astype(tree.working_dtype(losses))
    is_first = np.arange(len(losses))[:, None] == 0
    return jnp.where(is_first, jnp.abs(losses), losses - losses[:1]).sum(axis=1)

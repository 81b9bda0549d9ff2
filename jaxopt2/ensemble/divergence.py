"""Runs that have blown up while still finite.

Size alone cannot tell, since a minimiser may lie far away. The loss can, in any units. It is compared with the
start's on rows that all runs share: a few for a first look, and more for the runs that are suspect.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import tree
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.base import Problem
from jaxopt2.sampling.bits import U32, Words
from jaxopt2.sampling.draws import Draws
from jaxopt2.sampling.schemes import Independent, Scheme

GROWTH, SUSPECT_GROWTH = 1e10, 1e2  # of the loss
MOVED, FAR = 1e2, 1e4  # multiples of the start's norm, and of one more than that
ROWS, LEAST_TURNS, MOST_TURNS = 4, 4, 256


class Spaced(Scheme):
    """Evenly spaced rows, which cost nothing to compile."""

    def indices(self, draws: Draws, n: int) -> Array:
        return np.linspace(0, n - 1, ROWS).astype(U32)


def suspects(problem: Problem, starts: PyTree, ends: PyTree, steps: Array) -> Array:
    """Among runs along the leading axis, which have taken this many `steps`."""
    problem, starts, ends = jax.lax.stop_gradient((problem, starts, ends))
    moved, far = _travel(starts, ends)
    start, change = _losses(problem, Spaced(), jnp.uint32(0), steps, starts, ends).T
    return moved & (far | ~(jnp.abs(change) / SUSPECT_GROWTH <= start))


class Trial(NamedTuple):
    turns: Array
    sums: Array  # of `_losses`, per run
    in_doubt: Array
    blown_up: Array


def blown_up(
    problem: Problem, starts: PyTree, ends: PyTree, steps: Array, batch_size: int, suspect: Array
) -> Array:
    """Which of the `suspect` runs have. This costs at most about what their steps did."""
    problem, starts, ends = jax.lax.stop_gradient((problem, starts, ends))
    _, far = _travel(starts, ends)
    beyond = jax.tree.map(lambda start, end: 2 * end - start, starts, ends)
    losses = lambda turn: _losses(problem, Independent(), turn, steps, starts, ends, beyond)
    affordable = jnp.clip(steps // ROWS * float(batch_size), LEAST_TURNS, MOST_TURNS)

    def turn(trial: Trial) -> Trial:
        start, change, further = (sums := trial.sums + losses(trial.turns)).T
        exceeds = lambda growth: ~(jnp.abs(change) / growth <= start)
        settling = (change <= 0) & (further >= 3 * change)  # falling, and not ever faster
        grown = jnp.isfinite(start) & ~settling & exceeds(GROWTH) & ((start > 0) | far)
        is_plain = grown & exceeds(GROWTH**1.5) & (start > 0) & (trial.turns >= LEAST_TURNS)
        enough = is_plain | (trial.turns + 1 >= jnp.where(start > 0, affordable, MOST_TURNS))
        return Trial(
            trial.turns + 1, sums, trial.in_doubt & ~enough, jnp.where(trial.in_doubt, grown, trial.blown_up)
        )

    zeros = tree.zeros_like(jax.eval_shape(losses, jnp.uint32(0)))
    first = Trial(jnp.uint32(0), zeros, suspect, jnp.zeros_like(suspect))
    return jax.lax.while_loop(lambda trial: trial.in_doubt.any(), turn, first).blown_up


def _travel(starts: PyTree, ends: PyTree) -> tuple[Array, Array]:
    """Whether each run has `MOVED`, and whether `FAR`."""
    size, distance = (jnp.sqrt(jax.vmap(tree.squared_norm)(a)) for a in (starts, tree.subtract(ends, starts)))
    return distance > MOVED * size, distance > FAR * (1 + size)


def _losses(problem: Problem, scheme: Scheme, turn: Array, steps: Array, *points: PyTree) -> Array:
    """Per run, summed over one batch: the size of the loss at the first point, and its change to each other."""
    draws = Draws.of(Words(U32(0), U32(0)), turn[None], ROWS).at(steps[None] - 1)
    batch = problem.batch(scheme, jax.tree.map(lambda a: a[0], problem.draw(scheme, draws)))
    losses = jax.vmap(jax.vmap(batch.losses))(jax.tree.map(lambda *a: jnp.stack(a, axis=1), *points))
    losses = losses.astype(tree.working_dtype(losses))
    is_first = np.arange(len(points))[:, None] == 0
    return jnp.where(is_first, jnp.abs(losses), losses - losses[:, :1]).sum(axis=2)

"""Runs that have blown up while still finite.

Size alone cannot tell, since a minimiser may lie far away. The loss can, in any units. It is compared with the
start's on rows that all runs share, and on more of them while a run is in doubt.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import tree
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.base import Problem
from jaxopt2.sampling.bits import U32, Words
from jaxopt2.sampling.draws import Draws
from jaxopt2.sampling.schemes import Independent

GROWTH = 1e10  # of the loss
MOVED, FAR = 1e2, 1e4  # multiples of the start's norm, and of one more than that
ROWS, LEAST_TURNS, MOST_TURNS = 4, 4, 256


class Trial(NamedTuple):
    turns: Array
    sums: Array  # per run: the size of the loss at the start, and its changes to the last point and twice as far
    in_doubt: Array
    guilty: Array


def blown_up(
    problem: Problem, starts: PyTree, ends: PyTree, steps: Array, batch_size: int, asked: Array
) -> Array:
    """For the runs that are `asked` about, along the leading axis, after this many `steps`."""
    problem, starts, ends = jax.lax.stop_gradient((problem, starts, ends))
    norm = lambda points: jnp.sqrt(jax.vmap(tree.squared_norm)(points))
    size, distance = norm(starts), norm(tree.subtract(ends, starts))
    far = distance > FAR * (1 + size)
    points = jax.tree.map(lambda a, b: jnp.stack([a, b, 2 * b - a], axis=1), starts, ends)
    affordable = jnp.clip(steps // (12 * ROWS) * float(batch_size), LEAST_TURNS, MOST_TURNS)

    def turn(trial: Trial) -> Trial:
        draws = Draws.of(Words(U32(0), U32(0)), trial.turns[None], ROWS).at(steps[None] - 1)
        ticket = jax.tree.map(lambda a: a[0], problem.draw(Independent(), draws))
        losses = jax.vmap(jax.vmap(problem.batch(Independent(), ticket).losses))(points).astype(size.dtype)
        terms = jnp.concatenate([jnp.abs(losses[:, :1]), losses[:, 1:] - losses[:, :1]], axis=1)
        sums = trial.sums + terms.sum(axis=2)
        start, change, further = sums.T
        # A loss that falls is on its way to a minimum, unless it falls ever faster.
        settling = (change <= 0) & (further >= 3 * change)
        grown = jnp.isfinite(start) & ~settling & ~(jnp.abs(change) / GROWTH <= start)
        guilty = jnp.where(trial.in_doubt, grown & ((start > 0) | far), trial.guilty)
        enough = trial.turns + 1 >= jnp.where(start > 0, affordable, MOST_TURNS)
        return Trial(trial.turns + 1, sums, trial.in_doubt & (guilty | far) & ~enough, guilty)

    in_doubt = asked & (distance > MOVED * size)
    first = Trial(jnp.uint32(0), jnp.zeros((len(size), 3), size.dtype), in_doubt, jnp.zeros_like(in_doubt))
    return jax.lax.while_loop(lambda trial: trial.in_doubt.any(), turn, first).guilty

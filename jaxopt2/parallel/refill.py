"""Advance lanes that finish at different times, without paying for the finished ones."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxopt2.core.tree import Array, PyTree

STRAGGLERS = 8  # a tile this many times emptier than full is cheaper to finish lane by lane


def drain(
    active: Callable[[PyTree, PyTree], Array],
    together: Callable[[PyTree, PyTree, Array, Array], PyTree],
    alone: Callable[[PyTree, PyTree], PyTree],
    lanes: PyTree,
    state: PyTree,
    tile: int,
) -> PyTree:
    """Go on until `active(lanes, state)` holds for no lane.

    `together(lanes, state, real, floor)` advances a tile until at most `floor` of its `real` lanes are active;
    the others are padding. The tile is then refilled. `alone(lane, state)` finishes one lane, without a
    leading axis.
    """
    take = lambda index, tree: jax.tree.map(lambda a: a.at[index].get(mode="clip"), tree)
    put = lambda index, part, whole: jax.tree.map(lambda p, w: w.at[index].set(p, mode="drop"), part, whole)
    count, few = len(jax.tree.leaves(state)[0]), tile // STRAGGLERS

    def fill_and_advance(state: PyTree) -> PyTree:
        waiting = active(lanes, state)
        (index,) = jnp.nonzero(waiting, size=tile, fill_value=count)
        floor = jnp.where(waiting.sum() > tile, tile // 4, few)
        return put(index, together(take(index, lanes), take(index, state), index < count, floor), state)

    if tile > 1:
        state = jax.lax.while_loop(lambda s: active(lanes, s).sum() > few, fill_and_advance, state)
    waiting = active(lanes, state)
    (index,) = jnp.nonzero(waiting, size=count if tile == 1 else max(few, 1))

    def finish(k: Array, state: PyTree) -> PyTree:
        row = lambda tree: jax.tree.map(
            lambda a: jax.lax.dynamic_index_in_dim(a, index[k], keepdims=False), tree
        )
        write = lambda part, whole: jax.lax.dynamic_update_index_in_dim(whole, part, index[k], 0)
        return jax.tree.map(write, alone(row(lanes), row(state)), state)

    return jax.lax.fori_loop(0, waiting.sum(), finish, state)

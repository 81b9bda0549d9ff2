"""Loops that are fast when only evaluated and lean when differentiated."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxopt2.core import settings
from jaxopt2.core.tree import Array, PyTree

T = TypeVar("T")


def while_loop(
    running: Callable[[T], Array], body: Callable[[T], T], state: T, limit: int | None = None
) -> T:
    """`lax.while_loop`. Given a `limit` on the trips, it has reverse derivatives in O(√limit) memory."""
    if limit is None:
        return jax.lax.while_loop(running, body, state)

    def repeated(function: Callable[[T], T], times: int) -> Callable[[T], T]:
        trip = jax.checkpoint(lambda s: jax.lax.cond(running(s), function, lambda s: s, s), prevent_cse=False)
        return lambda s: jax.lax.scan(lambda s, _: (trip(s), None), s, length=times)[0]

    if limit <= 32:
        return repeated(body, limit)(state)
    side = math.isqrt(limit - 1) + 1
    return repeated(repeated(body, side), side)(state)


def repeat(body: Callable[[T], T], state: T, times: int, unroll: int = 1) -> T:
    """A loop of known length, which an accelerator runs without asking the host whether to go on."""
    return (
        body(state) if times == 1 else jax.lax.fori_loop(0, times, lambda _, s: body(s), state, unroll=unroll)
    )


def linearised(
    function: Callable[[PyTree], PyTree], primal: PyTree, tangent: PyTree
) -> tuple[PyTree, PyTree]:
    """`jax.jvp` along only those leaves whose tangent is not a symbolic zero."""
    structure: Any
    leaves, structure = jax.tree.flatten(primal)
    moving = {i: t for i, t in enumerate(structure.flatten_up_to(tangent)) if not isinstance(t, SymbolicZero)}

    def of_moving(values: dict[int, Any]) -> PyTree:
        return function(jax.tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(leaves)]))

    with settings.own():
        return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


def differentiated_as(
    fast: Callable[[PyTree], PyTree], reversible: Callable[[PyTree], PyTree]
) -> Callable[[PyTree], PyTree]:
    """A function that evaluates `fast` and takes its derivatives from `reversible`, which must equal it."""
    function = jax.custom_jvp(fast)
    function.defjvp(lambda x, dx: linearised(reversible, x[0], dx[0]), symbolic_zeros=True)
    return function


def rarely(needed: Array, change: Callable[[T, PyTree], T], state: T, inputs: PyTree) -> T:
    """`change(state, inputs)` if `needed`, else `state`.

    `cond` would copy a large state, and under `vmap` always evaluate the change. A loop of at most one turn works
    in place, and only when some lane needs it.
    """

    def once(given: tuple[Array, T, PyTree]) -> T:
        tied = lambda flag: jax.lax.optimization_barrier((flag, given[2]))[1]  # or XLA hoists the work out
        return jax.lax.while_loop(lambda c: c[0], lambda c: (False, change(c[1], tied(c[0]))), given[:2])[1]

    branching = lambda a: jax.lax.cond(a[0], change, lambda state, _: state, *a[1:])
    return differentiated_as(once, branching)((needed, state, inputs))


def after(first: PyTree, then: PyTree) -> PyTree:
    """`then`, made to wait for `first`, so that XLA can overwrite what `first` reads and need not copy it."""
    corners = [a[(0,) * a.ndim] for a in jax.tree.leaves(first) if a.size]
    zero = 0 * sum((jnp.isnan(corner).astype("float32") for corner in corners), jnp.float32(0))
    return jax.tree.map(lambda a: a + zero.astype(jnp.result_type(a)), then)


def map_in_chunks(function: Callable[[PyTree], PyTree], xs: PyTree, chunk: int) -> PyTree:
    """`vmap`, over at most `chunk` entries at a time."""
    if len(jax.tree.leaves(xs)[0]) <= chunk:
        return jax.vmap(function)(xs)
    return jax.lax.map(function, xs, batch_size=chunk if chunk > 1 else None)

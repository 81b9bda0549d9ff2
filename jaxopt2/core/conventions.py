"""How optax says that its transformations are to be called, and which point each stands for.

An optimiser is a pair of closures, so it is recognised by its state, however deep in a chain it is.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from jaxopt2.core import settings, tree
from jaxopt2.core.flat import Layout
from jaxopt2.core.tree import Array, PyTree


def parts(state: PyTree, kind: type) -> list[Any]:
    """The outermost parts of a possibly wrapped or chained state that are of this `kind`."""
    is_one = lambda node: isinstance(node, kind)
    return list(filter(is_one, jax.tree.leaves(state, is_leaf=is_one)))


def reporters(state: PyTree) -> list[Any]:
    """The outermost parts of a state that have a say in the point to report."""
    known = contrib.ScheduleFreeState | contrib.SAMState | optax.LookaheadState
    has_say = lambda node: hasattr(node, "iterate") or isinstance(node, known)
    found = filter(has_say, jax.tree.leaves(state, is_leaf=has_say))
    outer = lambda part: reporters(part.opt_state) if isinstance(part, contrib.SAMState) else [part]
    return [reporter for part in found for reporter in outer(part)]


@settings.own()
def iterate(state: PyTree, params: PyTree) -> PyTree:
    """The point to report: the average, the point behind a look-ahead, or else `params` itself.

    Gradients are always taken at `params`. A state says what to report through a method
    `iterate(params)`, which is found inside `optax.chain` and other wrappers too. For optax's schedule-free
    methods it is their evaluation point, and for `optax.lookahead` the slow weights.

    >>> optimizer = jo.averaged(jo.sgd(0.5))
    >>> x = jnp.array(4.0)
    >>> state = optimizer.init(x)
    >>> for _ in range(2):
    ...     updates, state = optimizer.update(x, state, x)
    ...     x = x + updates
    >>> float(x), float(jo.iterate(state, x))
    (1.0, 1.5)
    """
    point = given = params
    for part in reporters(state):
        before, point = point, _reported(part, point)
        if isinstance(part, optax.LookaheadState):  # whose pair of weights has become one
            given = point
        elif any(a is not b is not c for a, b, c in zip(*map(jax.tree.leaves, (given, before, point)))):
            raise ValueError(
                "two links of the optimiser report a point for the same parameters: "
                "wrap one around the other, as in jo.averaged(optax.chain(...))"
            )
    return point


def _reported(part: Any, params: PyTree) -> PyTree:
    if isinstance(part, optax.LookaheadState):
        return getattr(params, "slow", params)
    if isinstance(part, contrib.ScheduleFreeState):
        return map_tracked(
            lambda y, z: contrib.schedule_free_eval_params(part._replace(z=z), y), params, part.z
        )
    return part.iterate(params)


def map_tracked(function: Any, params: PyTree, *held: PyTree) -> PyTree:
    """`tree.map` over the parameters that a state `held` entries for, in their dtypes. The others are kept.

    `optax.masked` hides some from a state, and `optax.flatten` shows it all as one vector.
    """
    if hasattr(held[0], "shape") and getattr(params, "shape", None) != held[0].shape:
        if (layout := Layout.of(params)).size != held[0].size:
            raise ValueError(
                "the point to report is unknown if optax.flatten holds only some of the parameters"
            )
        return layout.unravel(function(layout.ravel(params), *held))

    def apply(x: Array, first: Any, *rest: Array) -> Array:
        is_hidden = first is None or isinstance(first, optax.MaskedNode)
        return x if is_hidden else function(x, first, *rest).astype(jnp.result_type(x))

    return jax.tree.map(apply, params, *held)


class SlowWeights(NamedTuple):
    """The state of `optax.lookahead`, with the half of its parameters at which no gradient is taken."""

    inner: PyTree
    slow: PyTree

    def iterate(self, params: PyTree) -> PyTree:
        return iterate(self.inner, optax.LookaheadParams(params, self.slow))


def takes_row_gradients(state: PyTree) -> bool:
    return bool(parts(state, contrib.DifferentiallyPrivateAggregateState))


def init(optimizer: Any, params: PyTree) -> PyTree:
    if isinstance(params, optax.LookaheadParams):
        raise ValueError("x0 must be the plain parameters, of which lookahead's two sets are made for you")
    with _without_lookaheads_warning():
        state = optimizer.init(params)
    return SlowWeights(state, params) if parts(state, optax.LookaheadState) else state


def update(
    optimizer: Any, grads: PyTree, state: PyTree, params: PyTree, value: Array, value_fn: Any
) -> tuple[PyTree, PyTree]:
    """The updates and the new state, from whichever inputs this optimiser needs."""
    extra = dict(value=value, grad=grads, value_fn=value_fn)
    if parts(state, contrib.SAMState):  # which takes no others
        extra = dict(grad_fn=lambda params, _: jax.grad(value_fn)(params))
    elif parts(state, contrib.SophiaState) or parts(state, contrib.HutchinsonState):
        extra |= dict(obj_fn=value_fn)
    if takes_row_gradients(state):
        if not hasattr(value_fn, "row_gradients"):
            raise ValueError("DP-SGD (dpsgd) needs a gradient for each row of a batch: use jo.simulate")
        grads = value_fn.row_gradients(params)
    if not isinstance(state, SlowWeights):
        return optimizer.update(grads, state, params, **extra)
    updates, inner = optimizer.update(grads, state.inner, optax.LookaheadParams(params, state.slow), **extra)
    return updates.fast, SlowWeights(inner, tree.add(state.slow, updates.slow))


@contextlib.contextmanager
def _without_lookaheads_warning() -> Iterator[None]:
    """It warns when `init` gets the fast weights alone, which is how it is found out."""
    is_other = lambda record: record.module != "lookahead"
    logging.getLogger("absl").addFilter(is_other)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_other)

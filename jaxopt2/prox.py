"""Proximal operators on pytrees: prox(v, step) is the u that minimises step·h(u) + ½‖u − v‖².

Each has `.penalty(x)`, which is h(x). That of a constraint is 0, since its points are always feasible.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import arrays, checks, settings, tree
from jaxopt2.core.box import Box, per_leaf
from jaxopt2.core.flat import Layout, length
from jaxopt2.core.node import Node, static
from jaxopt2.core.tracing import foreign, trace
from jaxopt2.core.tree import Array, PyTree

__all__ = ["box", "custom", "elastic_net", "group_lasso", "l1", "l2_ball", "nonnegative", "simplex"]


class Prox(Node):
    """Subclasses work on the parameters as one vector."""

    @settings.own()
    def __call__(self, v: PyTree, step: Array = 1.0) -> PyTree:
        layout = Layout.of(v := arrays.stack_lists("v", v))
        return layout.unravel(self.apply(layout.ravel(v), jnp.asarray(step, layout.dtype), layout))

    @settings.own()
    def penalty(self, x: PyTree) -> Array:
        layout = Layout.of(x := arrays.stack_lists("x", x))
        return self.measure(layout.ravel(x), layout)

    def apply(self, v: Array, step: Array, layout: Layout) -> Array:
        raise NotImplementedError

    def measure(self, x: Array, layout: Layout) -> Array:
        return jnp.zeros((), x.dtype)

    def traced(self, params: PyTree) -> "Prox":
        """This operator without foreign code."""
        return self

    def within(self, box: Box, params: PyTree) -> "Prox":
        raise ValueError(
            "this method cannot honour lower and upper bounds unless its prox is l1, elastic_net, box or "
            "nonnegative: put them into a custom prox"
        )


def _spread(name: str, weight: PyTree, layout: Layout) -> Array:
    """A scalar, or one entry per parameter."""
    if getattr(weight, "shape", None) == ():
        return weight.astype(layout.dtype)
    leaves = per_leaf(name, weight, layout.unravel(jnp.zeros(layout.size)), missing=0.0)
    return layout.ravel([jnp.broadcast_to(w, shape) for w, shape in zip(leaves, layout.shapes)])


def _weights(name: str, value: Any) -> PyTree:
    weights = arrays.as_params(name, value)
    for leaf in jax.tree.leaves(weights):
        arrays.require(name, leaf, lambda w: w >= 0, "non-negative")
    return weights


class ElasticNet(Prox):
    l1: PyTree
    l2: PyTree  # None for the lasso

    def within(self, box: Box, params: PyTree) -> Prox:
        box.check(params)
        return Bounded(self, box)

    def apply(self, v: Array, step: Array, layout: Layout) -> Array:
        threshold = step * _spread("l1 weight", self.l1, layout)
        shrunk = jnp.where((jnp.abs(v) <= threshold) & (threshold > 0), 0, v - jnp.sign(v) * threshold)
        return shrunk if self.l2 is None else shrunk / (1 + step * _spread("l2 weight", self.l2, layout))

    def measure(self, x: Array, layout: Layout) -> Array:
        ridge = 0 if self.l2 is None else _spread("l2 weight", self.l2, layout) * x * x / 2
        return jnp.sum(_spread("l1 weight", self.l1, layout) * jnp.abs(x) + ridge)


class GroupLasso(Prox):
    weight: Array
    groups: Array | None
    count: int = static()

    def norms(self, x: Array, layout: Layout) -> tuple[Array, Array]:
        """The norm of each group, and the group of each entry."""
        groups, count = self.groups, self.count
        if groups is None:
            widths = np.concatenate([np.full(shape[:-1], (1, *shape)[-1]).ravel() for shape in layout.shapes])
            groups, count = np.repeat(np.arange(len(widths)), widths), len(widths)
        if len(groups) != len(x):
            raise ValueError(
                f"groups must have one label for each of the {len(x)} parameters, got {len(groups)}"
            )
        if self.weight.shape not in ((), (count,)):
            raise ValueError(f"weight must be a scalar or have one entry for each of the {count} groups")
        return tree.root(jax.ops.segment_sum(x * x, groups, count)), groups

    def apply(self, v: Array, step: Array, layout: Layout) -> Array:
        (norms, groups), threshold = self.norms(v, layout), step * self.weight.astype(v.dtype)
        kept = norms > threshold
        return v * jnp.where(kept, 1 - threshold / jnp.where(kept, norms, 1), threshold == 0)[groups]

    def measure(self, x: Array, layout: Layout) -> Array:
        return jnp.sum(self.weight.astype(x.dtype) * self.norms(x, layout)[0])


class Clip(Prox):
    bounds: Box

    def within(self, box: Box, params: PyTree) -> Prox:
        (box := self.bounds.narrowed(box, params)).check(params)
        return Clip(box)

    def apply(self, v: Array, step: Array, layout: Layout) -> Array:
        return jnp.where(jnp.isnan(v), v, self.bounds.flat(layout).project(v))


class Bounded(Prox):
    """A penalty on each entry alone, within bounds."""

    inner: ElasticNet
    bounds: Box

    def apply(self, v: Array, step: Array, layout: Layout) -> Array:
        return Clip(self.bounds).apply(self.inner.apply(v, step, layout), step, layout)

    def measure(self, x: Array, layout: Layout) -> Array:
        return self.inner.measure(x, layout)


class Simplex(Prox):
    total: Array

    def apply(self, v: Array, step: Array, layout: Layout) -> Array:
        v = v - jax.lax.stop_gradient(jnp.max(v))  # or a large v would swallow the total
        ranked = -jnp.sort(-jax.lax.stop_gradient(v))
        levels = (jnp.cumsum(ranked) - self.total) / jnp.arange(1, len(v) + 1, dtype=v.dtype)
        kept = v > jnp.max(levels)
        return jnp.where(
            kept,
            v - (jnp.sum(jnp.where(kept, v, 0)) - self.total) / jnp.sum(kept),
            jnp.where(jnp.isnan(v), v, 0),
        ).astype(v.dtype)


class Ball(Prox):
    radius: Array

    def apply(self, v: Array, step: Array, layout: Layout) -> Array:
        return (v * (self.radius / jnp.maximum(length(v), self.radius))).astype(v.dtype)


class Custom(Prox):
    operator: Any
    value: Any

    def apply(self, v: Array, step: Array, layout: Layout) -> Array:
        step = jnp.where(step == 0, layout.eps**2, step)  # it may divide by the step
        return layout.ravel(self.operator(layout.unravel(v), step))

    def measure(self, x: Array, layout: Layout) -> Array:
        return jnp.asarray(0 if self.value is None else self.value(layout.unravel(x)), x.dtype)

    def traced(self, params: PyTree) -> "Prox":
        with checks.evaluating("prox", params):
            operator = trace(self.operator, params, jax.ShapeDtypeStruct((), Layout.of(params).dtype))
        checks.same_shape("the result of prox", operator.code.output, "x0", params)
        return Custom(operator, self.value and trace(self.value, params))


def l1(weight: Any) -> Prox:
    """h = Σ weight·|x|: soft thresholding. `weight` is a scalar, or a pytree with None or 0 for no penalty.

    >>> jo.prox.l1(1.0)(jnp.array([3.0, -0.5]), 1.0).tolist()
    [2.0, 0.0]
    """
    return ElasticNet(_weights("weight", weight), None)


def elastic_net(l1: Any, l2: Any) -> Prox:
    """h = Σ l1·|x| + (l2/2)·x².

    >>> jo.prox.elastic_net(1.0, 3.0)(jnp.array([3.0, -0.5]), 1.0).tolist()
    [0.5, 0.0]
    """
    return ElasticNet(_weights("l1", l1), _weights("l2", l2))


def group_lasso(weight: Any, groups: Any = None) -> Prox:
    """h = Σ weight·‖x_group‖₂, which zeroes whole groups.

    `groups` labels each entry of the flattened parameters. By default a group is a row (the last axis) of a
    leaf. `weight` is a scalar, or one per group in the order of the sorted labels.

    >>> jo.prox.group_lasso(2.5, [0, 0, 1])(jnp.array([3.0, 4.0, 1.0]), 1.0).tolist()
    [1.5, 2.0, 0.0]
    """
    weight = _weights("weight", arrays.as_array("weight", weight, inexact=True))
    if groups is None:
        return GroupLasso(weight, None, 0)
    labels, numbers = np.unique(np.ravel(groups), return_inverse=True)
    return GroupLasso(weight, numbers.astype(np.int32), len(labels))


def box(lower: Any = None, upper: Any = None) -> Prox:
    """The constraint lower ≤ x ≤ upper.

    >>> jo.prox.box(0, 1)(jnp.array([-1.0, 0.5, 2.0])).tolist()
    [0.0, 0.5, 1.0]
    """
    return Clip(Box.of(lower, upper))


def nonnegative() -> Prox:
    """The constraint x ≥ 0.

    >>> jo.prox.nonnegative()(jnp.array([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """
    return box(lower=0)


def simplex(total: float = 1.0) -> Prox:
    """The constraint x ≥ 0, Σx = `total`, over all the parameters.

    >>> jo.prox.simplex()(jnp.array([1.0, 0.5, -3.0])).tolist()
    [0.75, 0.25, 0.0]
    """
    return Simplex(checks.positive("total", total))


def l2_ball(radius: float = 1.0) -> Prox:
    """The constraint ‖x‖₂ ≤ `radius`, over all the parameters.

    >>> jo.prox.l2_ball(2.5)(jnp.array([3.0, 4.0])).tolist()
    [1.5, 2.0]
    """
    return Ball(checks.positive("radius", radius))


def custom(prox: Callable[[PyTree, Array], PyTree], penalty: Callable[[PyTree], Array] | None = None) -> Prox:
    """Your own `prox(v, step)`, with its h as `penalty(x)`. Without one, h counts as 0 in reported values.

    >>> ridge = jo.prox.custom(lambda v, step: v / (1 + step), lambda x: jnp.sum(x**2) / 2)
    >>> float(ridge(4.0, 1.0)), float(ridge.penalty(4.0))
    (2.0, 8.0)
    """
    if any(prox is factory for factory in (l1, elastic_net, group_lasso, box, nonnegative, simplex, l2_ball)):
        raise TypeError(
            f"prox must be an operator: call the factory first, as in jo.prox.{prox.__name__}(...)"
        )
    return Custom(
        foreign(checks.function("prox", prox)), penalty and foreign(checks.function("penalty", penalty))
    )


def as_prox(value: Any) -> Prox:
    return value if isinstance(value, Prox) else custom(value)

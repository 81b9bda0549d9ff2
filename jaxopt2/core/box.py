"""Lower and upper bounds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import arrays, tree
from jaxopt2.core.flat import Layout, Point, largest
from jaxopt2.core.node import Node
from jaxopt2.core.tracing import is_traced
from jaxopt2.core.tree import Array, PyTree


class Box(Node):
    """As given, each side is None, a scalar or a pytree like the parameters. `flat` makes both vectors."""

    lower: PyTree
    upper: PyTree

    @classmethod
    def of(cls, lower: Any, upper: Any) -> "Box":
        """None leaves a side open."""
        box = cls(_side("lower", lower, np.inf), _side("upper", upper, -np.inf))
        fuller, other = sorted(
            (box.lower, box.upper), key=lambda side: (-len(_paths(side)), -tree.size(side))
        )
        # Sides that name different leaves can be compared only once the parameters are known.
        is_covered = all(
            any(path[: len(start)] == start for path in _paths(fuller)) for start in _paths(other)
        )
        if lower is not None and upper is not None and is_covered:
            box.check(fuller)
        return box

    def narrowed(self, other: "Box", params: PyTree) -> "Box":
        """The part that both boxes share."""

        def side(name: str, tighter: Any, *bounds: PyTree) -> PyTree:
            given = [bound for bound in bounds if bound is not None]
            if len(given) < 2:
                return given[0] if given else None
            leaves = map(tighter, *(per_leaf(name, bound, params) for bound in given))
            return jax.tree.unflatten(jax.tree.structure(params), list(leaves))

        return Box(
            side("lower", jnp.maximum, self.lower, other.lower),
            side("upper", jnp.minimum, self.upper, other.upper),
        )

    def check(self, params: PyTree) -> None:
        """Raise unless the bounds fit `params` and are in order."""
        sides = per_leaf("lower", self.lower, params), per_leaf("upper", self.upper, params)
        for low, high in [] if is_traced(self) else zip(*sides):
            low, high = (np.ravel(a) for a in np.broadcast_arrays(np.asarray(low), np.asarray(high)))
            arrays.require("lower", low, lambda a, high=high: a <= high, "at most upper")

    def flat(self, layout: Layout) -> "Box":
        like = layout.unravel(jnp.zeros(layout.size))

        def side(name: str, bound: PyTree, inward: float | None) -> Array:
            parts = zip(per_leaf(name, bound, like), jax.tree.leaves(like))
            return layout.ravel([jnp.broadcast_to(_rounded(b, x.dtype, inward), x.shape) for b, x in parts])

        lower, upper = side("lower", self.lower, np.inf), side("upper", self.upper, -np.inf)
        # Rounding inwards crosses equal bounds. Bounds that were traced may really be crossed: no start is feasible.
        nearest = side("lower", self.lower, None)
        pinned = jnp.where(nearest > side("upper", self.upper, None), jnp.nan, nearest)
        return Box(jnp.where(lower > upper, pinned, lower), jnp.where(lower > upper, pinned, upper))

    def project(self, x: Array) -> Array:
        return jnp.where(x > self.lower, jnp.where(x < self.upper, x, self.upper), self.lower)

    def blocked(self, x: Array, grad: Array) -> Array:
        """Which entries are on a bound that the descent direction pushes against."""
        return ((x <= self.lower) & (grad > 0)) | ((x >= self.upper) & (grad < 0))

    def reach(self, x: Array, direction: Array) -> Array:
        """Per entry, the step along `direction` at which it meets a bound."""
        gap = jnp.where(direction > 0, self.upper, self.lower) - x
        open_ended = (direction == 0) | jnp.isinf(gap)
        return jnp.where(
            open_ended, jnp.inf, jnp.where(open_ended, 0, gap) / jnp.where(open_ended, 1, direction)
        )

    def move(self, x: Array, step: Array) -> Array:
        """x + step, exactly on any bound that it reaches to within rounding."""
        far = step * (1 + 4 * jnp.finfo(x.dtype).eps)
        inside = jnp.where(far >= self.upper - x, self.upper, x + step)
        return self.project(jnp.where(far <= self.lower - x, self.lower, inside))

    def tame(self, point: Point) -> Point:
        """An infinite slope against a bound, like √x's at 0, is no fault: make it merely the largest."""
        steep = jnp.isinf(point.grad) & self.blocked(point.x, point.grad)
        size = largest(jnp.where(steep, 0, point.grad))
        return point._replace(
            grad=jnp.where(steep, jnp.sign(point.grad) * jnp.where(size > 0, size, 1), point.grad)
        )


def _paths(side: PyTree) -> list[tuple[Any, ...]]:
    return [path for path, _ in jax.tree.leaves_with_path(side)]


def _side(name: str, bound: Any, impossible: float) -> PyTree:
    bound = None if bound is None else arrays.as_params(name, bound, finite=False)
    for leaf in jax.tree.leaves(bound):
        arrays.require(name, leaf, lambda a: a != impossible, f"other than {impossible}")
    return bound


def per_leaf(name: str, bound: PyTree, params: PyTree, missing: float | None = None) -> list[Array]:
    """One array per leaf of `params`. A scalar, None or a missing key stands for all the leaves below its place."""
    unbounded = np.array({"lower": -np.inf, "upper": np.inf}.get(name, missing), np.float32)
    spread = lambda b, part: [unbounded if b is None else b] * len(jax.tree.leaves(part))
    try:
        leaves = jax.tree.leaves(
            jax.tree.map(spread, _completed(bound, params), params, is_leaf=lambda b: b is None)
        )
        fits = all(
            np.broadcast_shapes(b.shape, x.shape) == x.shape for b, x in zip(leaves, jax.tree.leaves(params))
        )
    except ValueError:
        fits = False
    if not fits:
        raise ValueError(
            f"{name} must be a scalar or shaped like {tree.shapes(params)}, got {tree.shapes(bound)}"
        )
    return leaves


def _completed(bound: PyTree, params: PyTree) -> PyTree:
    is_dict = lambda node: type(node) is dict
    complete = lambda b, part: (
        {key: _completed(b.get(key), part.get(key)) for key in part | b}
        if is_dict(b) and is_dict(part)
        else b
    )
    return jax.tree.map(complete, bound, params, is_leaf=lambda b: b is None or is_dict(b))


def _rounded(bound: Array, dtype: Any, inward: float | None) -> Array:
    """The bound in the parameters' dtype, rounded into the box."""
    rounded = bound.astype(dtype)
    if inward is None or jnp.finfo(dtype).bits >= jnp.finfo(bound.dtype).bits:
        return rounded
    fixed = jax.lax.stop_gradient(rounded)
    outside = rounded < bound if inward > 0 else rounded > bound
    return rounded + jnp.where(outside, jnp.nextafter(fixed, jnp.asarray(inward, dtype)) - fixed, 0)

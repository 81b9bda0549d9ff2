"""Bounds and penalties, as Newton's method sees them: near a point, f + h is smooth along a face."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core.box import Box
from jaxopt2.core.flat import Layout, Point
from jaxopt2.core.linear import Linear
from jaxopt2.core.node import Node, static
from jaxopt2.core.tree import Array
from jaxopt2.prox import Prox


class Face(NamedTuple):
    """A step d along it changes f + h by about slope·d + ½ d·curvature(d)."""

    slope: Array
    curvature: Linear
    room: Box | None = None  # the limits of d
    keep: Linear = lambda v: v  # takes away what does not lie along it
    doubt: Array = 0.0  # the slope's own rounding error, in units of eps


class Region(Node):
    """No bounds and no penalty."""

    def face(self, point: Point, hessian: Linear) -> Face:
        return Face(point.grad, hessian)

    def move(self, point: Point, step: Array) -> tuple[Array, Array]:
        """Where a step along the face leads, and the slope of h there."""
        return point.x + step, jnp.zeros((), step.dtype)

    def penalty(self, x: Array) -> Array:
        return jnp.zeros((), x.dtype)

    def rise(self, point: Point, x: Array, slope: Array) -> Array:
        """How h has changed from the point to the end of a `move`."""
        return self.penalty(x) - self.penalty(point.x)


class Separable(Region):
    """A box, with h = Σ l1·|x| + (l2/2)·x². A face keeps each penalised entry on one side of zero."""

    box: Box
    l1: Array = 0.0
    l2: Array = 0.0

    def _side(self, point: Point) -> tuple[Box, Array]:
        """The face's bounds, and the slope of the l1 term within them."""
        sign = jnp.where(point.x == 0, jnp.where(point.grad > 0, -1, 1), jnp.sign(point.x))
        lower = jnp.where((self.l1 > 0) & (sign > 0), jnp.maximum(self.box.lower, 0), self.box.lower)
        upper = jnp.where((self.l1 > 0) & (sign < 0), jnp.minimum(self.box.upper, 0), self.box.upper)
        return Box(lower, upper), self.l1 * sign

    def face(self, point: Point, hessian: Linear) -> Face:
        box, pull = self._side(point)
        slope = point.grad + pull + self.l2 * point.x
        held = box.blocked(point.x, slope) | (box.lower == box.upper)
        keep = lambda v: jnp.where(held, 0, v)
        room = Box(keep(box.lower - point.x), keep(box.upper - point.x))
        return Face(keep(slope), lambda v: keep(hessian(keep(v)) + self.l2 * v), room, keep, self.l1)

    def move(self, point: Point, step: Array) -> tuple[Array, Array]:
        box, pull = self._side(point)
        # Not `Box.move`, whose allowance for rounding would be float32's.
        x = jnp.where(step >= box.upper - point.x, box.upper, point.x + step)
        x = box.project(jnp.where(step <= box.lower - point.x, box.lower, x))
        return x, pull + self.l2 * x

    def penalty(self, x: Array) -> Array:
        return jnp.sum(self.l1 * jnp.abs(x) + self.l2 * x * x / 2)


class Proximal(Region):
    """Any h that has a prox. Steps are taken in the prox's input, from that of a short proximal gradient step."""

    prox: Prox
    rate: Array
    layout: Layout = static()

    def _prox(self, v: Array) -> Array:
        return self.prox.apply(v, self.rate, self.layout)

    def face(self, point: Point, hessian: Linear) -> Face:
        x, keep = jax.linearize(self._prox, point.x - self.rate * point.grad)
        slope = keep((point.x - x) / self.rate + hessian(x - point.x))

        def curvature(v: Array) -> Array:
            kept = keep(v)
            return keep(hessian(kept) + (v - kept) / self.rate)

        return Face(slope, curvature, None, keep, jnp.abs(point.x) / self.rate)

    def move(self, point: Point, step: Array) -> tuple[Array, Array]:
        x = self._prox(v := point.x - self.rate * point.grad + step)
        return x, (v - x) / self.rate

    def penalty(self, x: Array) -> Array:
        return self.prox.measure(x, self.layout)

    def rise(self, point: Point, x: Array, slope: Array) -> Any:
        if self.prox.has_penalty:
            return super().rise(point, x, slope)
        return jnp.sum((self.move(point, 0 * x)[1] + slope) / 2 * (x - point.x))

"""When a method has done what it can, so that the point is due for a review."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxopt2.core.flat import Point, largest, length
from jaxopt2.core.node import Node, static
from jaxopt2.core.tree import Array


class Watch(NamedTuple):
    x0: Array
    value0: Array
    reviewed_value: Array  # at the last review, or the start
    lowest_value: Array
    lowest_norm: Array
    idle: Array  # iterations without a new low
    reviews: Array  # in a row that found nothing
    reviewed_at: Array  # the step
    products: Array  # with the Hessian, in all reviews
    paused: Array
    doubted: Array  # a glance has not settled the pause, so it needs a review


class Stopping(Node):
    tol: Array | None
    norm: float = static()
    eps: float = static()
    patience: int = static(default=1)  # idle iterations

    def size(self, residual: Array) -> Array:
        if self.norm == 2:
            return length(residual)
        unit = jnp.maximum(largest(residual), jnp.finfo(residual.dtype).tiny)
        return (
            largest(residual) if self.norm == jnp.inf else unit * jnp.linalg.norm(residual / unit, self.norm)
        )

    def is_met(self, residual: Array, saddle: Array) -> Array:
        return jnp.bool_(False) if self.tol is None else (self.size(residual) <= self.tol) & ~saddle

    def begin(self, point: Point) -> Watch:
        zero, unseen = jnp.int32(0), jnp.full((), jnp.inf, point.x.dtype)
        no = jnp.bool_(False)
        return Watch(point.x, point.value, point.value, point.value, unseen, zero, zero, zero, zero, no, no)

    def observe(self, watch: Watch, point: Point, residual: Array, is_due: Array) -> Watch:
        """A fall counts unless it is lost beside the fall so far. With a `tol`, so does a smaller gradient."""
        margin = self.eps * jnp.abs(watch.reviewed_value - point.value) if self.tol is None else 0
        is_lower = point.value < watch.lowest_value - margin
        norm = watch.lowest_norm if self.tol is None else largest(residual)
        idle = jnp.where(is_lower | (norm < watch.lowest_norm), 0, watch.idle + 1)
        patience = max(self.patience, 1 if self.tol is None else 10) << jnp.minimum(watch.reviews, 16)
        return watch._replace(
            lowest_value=jnp.where(is_lower, point.value, watch.lowest_value),
            lowest_norm=jnp.minimum(norm, watch.lowest_norm),
            idle=idle,
            paused=is_due | (idle >= patience),
        )

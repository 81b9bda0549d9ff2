"""What it means to be optimal for f + h, where h is known through its proximal operator."""

import jax
import jax.numpy as jnp

from jaxopt2.core.flat import Layout, Point
from jaxopt2.core.tree import Array
from jaxopt2.descent.stepper import Optimality
from jaxopt2.prox import Prox


def proximal_residual(prox: Prox, layout: Layout, point: Point, rate: Array) -> Array:
    """(x − prox(x − rate·∇f)) / rate, which is zero at a solution for any rate.

    It is also taken at a far larger rate, because a step too small to change x would give a false zero.
    """

    def at(rate: Array) -> Array:
        change = point.x - prox.apply(point.x - rate * point.grad, rate, layout)
        rounding = 2 * layout.eps * (jnp.abs(point.x) + rate * jnp.abs(point.grad))
        return jnp.where(jnp.abs(change) <= rounding, 0, change / rate)

    near, far = at(rate), at(rate / layout.eps)
    return jnp.where(near == 0, far, near)


def proximal_optimality(prox: Prox, layout: Layout, point: Point, rate: Array) -> Optimality:
    apply = lambda v: prox.apply(v, rate, layout)
    keep = lambda v: jax.jvp(apply, (point.x - rate * point.grad,), (v,))[1]
    return Optimality(lambda x, grad: x - apply(x - rate * grad), keep, rate)

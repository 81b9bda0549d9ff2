"""Newton's method, made safe on indefinite Hessians."""

from typing import Any

import jax.numpy as jnp

from jaxopt2.core import loops
from jaxopt2.core.box import Box
from jaxopt2.core.flat import Objective, Point, combine, dot, largest, solve_definite
from jaxopt2.core.rule import Optimizer
from jaxopt2.core.tree import Array
from jaxopt2.descent.line_search import StepRule
from jaxopt2.descent.method import Direction, Proposal, line_search_method


class Newton(Direction):
    """Its memory is just the units, for where the Hessian says nothing."""

    cheap = False
    finds_saddles = True

    def init(self, x: Array) -> Array:
        return jnp.ones_like(x)

    def effort(self, size: int) -> float:
        return size * (1 + size / 100)

    def reset(self, memory: Array, units: Array, mask: Array) -> Array:
        return jnp.where(mask, units, memory)

    def propose(self, memory: Array, objective: Objective, point: Point, box: Box | None) -> Proposal:
        hessian = objective.hessian(point.x)
        hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)
        plain = -solve_definite(hessian, point.grad)
        definite = Proposal(plain, jnp.ones((), plain.dtype), jnp.zeros((), plain.dtype))
        modified = lambda _, inputs: _modified(*inputs)
        return loops.rarely(~jnp.isfinite(jnp.sum(plain)), modified, definite, (hessian, point, memory))


def _modified(hessian: Array, point: Point, fallback: Array) -> Proposal:
    """Use the absolute curvatures, and make sure to move along the most negative one."""
    eps, diagonal = jnp.finfo(hessian.dtype).eps, jnp.abs(jnp.diagonal(hessian))
    units = jnp.where(diagonal > eps * jnp.max(jnp.abs(hessian), axis=1), diagonal**-0.5, fallback)
    curvatures, axes = jnp.linalg.eigh(hessian * units * units[:, None])
    top = jnp.where(largest(curvatures) > 0, largest(curvatures), 1 / eps**0.5)
    slopes = combine(point.grad * units, axes)
    steps = -slopes / jnp.maximum(jnp.abs(curvatures), eps**0.5 * top)
    # At a saddle the slopes vanish, so the step along that axis is at least a small part of x.
    saddle = curvatures[0] < -(eps**0.5) * top
    least = 1e-3 / largest(axes[:, 0] * units / jnp.where(point.x == 0, 1, point.x))
    escape = jnp.where(slopes[0] > 0, -1, 1) * jnp.maximum(jnp.abs(steps[0]), least)
    steps = steps.at[0].set(jnp.where(saddle, escape, steps[0]))
    bend = jnp.where(saddle, curvatures[0] * steps[0] ** 2 / 2, 0)
    return Proposal(units * dot(axes, steps), jnp.ones_like(bend), bend)


def newton(*, line_search: StepRule | None = None, value_fn: Any = None) -> Optimizer:
    """Newton's method: x ← x − η ∇²g(x)⁻¹ ∇g(x), with the whole Hessian from autodiff.

    A positive definite Hessian is used as it is. Otherwise its eigenvalues are made positive and the step
    follows the most negative curvature, so the method leaves saddles.

    >>> saddle = lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2
    >>> abs(jo.minimize(saddle, [0.0, 0.0], jo.newton()).x).round(3).tolist()
    [0.0, 1.0]
    """
    return line_search_method(Newton(), line_search, value_fn)

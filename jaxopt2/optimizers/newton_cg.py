"""Truncated Newton: conjugate gradients on Hessian-vector products."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import checks, tree
from jaxopt2.core.box import Box
from jaxopt2.core.flat import Objective, Point, dot
from jaxopt2.core.node import static
from jaxopt2.core.rule import Optimizer
from jaxopt2.core.tree import Array
from jaxopt2.descent.line_search import StepRule
from jaxopt2.descent.method import Direction, Proposal, line_search_method


class Forcing(NamedTuple):
    units: Array
    tolerance: Array  # on the relative residual of the linear solve


class Conjugate(NamedTuple):
    step: Array
    residual: Array
    search: Array
    squares: Array
    count: Array


class NewtonCG(Direction):
    max_products: int | None = static()
    cheap = False

    def init(self, x: Array) -> Forcing:
        return Forcing(jnp.ones_like(x), jnp.asarray(0.1, x.dtype))

    def effort(self, size: int) -> float:
        return min(size, 100)

    def reset(self, memory: Forcing, units: Array, mask: Array) -> Forcing:
        return tree.select(mask, self.init(units)._replace(units=units), memory)

    def learn(self, memory: Forcing, s: Array, y: Array, grad: Array, mask: Array) -> Forcing:
        """Solve more finely as the gradient falls faster (Eisenstat and Walker), and after a setback."""
        new, old = jax.lax.stop_gradient((grad * memory.units, (grad - y) * memory.units))
        ratio = dot(new, new) / dot(old, old)
        tolerance = jnp.clip(
            jnp.where(ratio < 0.25, ratio, memory.tolerance / 10), jnp.finfo(s.dtype).eps ** 0.5, 0.1
        )
        return memory._replace(tolerance=jnp.where(mask, tolerance, memory.tolerance))

    def propose(self, memory: Forcing, objective: Objective, point: Point, box: Box | None) -> Proposal:
        units, hessian = memory.units, objective.hessian_times(point.x)
        downhill = -point.grad * units
        limit, first = self.max_products or 2 * len(units) + 10, dot(downhill, downhill)

        def iterate(c: Conjugate) -> Conjugate:
            product = units * hessian(units * c.search)
            product = jnp.where(jnp.isfinite(product), product, 0)
            curvature = dot(c.search, product)
            # Negative curvature ends the solve, after a step along it that its size suggests.
            length = c.squares / jnp.abs(curvature)
            length = jnp.where(jnp.isfinite(length), length, c.count == 0)
            residual = c.residual - length * product
            squares = dot(residual, residual)
            search = residual + squares / c.squares * c.search
            return Conjugate(
                c.step + length * c.search,
                residual,
                search,
                squares,
                jnp.where(curvature > 0, c.count + 1, limit),
            )

        running = lambda c: (c.count < limit) & (c.squares > memory.tolerance**2 * first)
        start = Conjugate(jnp.zeros_like(units), downhill, downhill, first, jnp.int32(0))
        return Proposal(units * jax.lax.while_loop(running, iterate, start).step)


def newton_cg(
    *, max_products: int | None = None, line_search: StepRule | None = None, value_fn: Any = None
) -> Optimizer:
    """Newton's method with the step solved roughly by conjugate gradients. No Hessian is ever formed.

    A step takes at most `max_products` Hessian-vector products, by default twice the size plus ten.

    >>> jo.minimize(jo.problems.rosenbrock, [-1.2, 1.0], jo.newton_cg()).x.round(3).tolist()
    [1.0, 1.0]
    """
    limit = None if max_products is None else checks.count("max_products", max_products)
    return line_search_method(NewtonCG(limit), line_search, value_fn)

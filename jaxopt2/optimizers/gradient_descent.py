"""Steepest descent with a line search."""

from typing import Any

import jax.numpy as jnp

from jaxopt2.core.box import Box
from jaxopt2.core.flat import Objective, Point, dot
from jaxopt2.core.rule import Optimizer
from jaxopt2.core.tree import Array
from jaxopt2.descent.line_search import StepRule
from jaxopt2.descent.method import Direction, Proposal, line_search_method


class Steepest(Direction):
    """Its memory is the step to suggest next."""

    def init(self, x: Array) -> Array:
        return jnp.ones((), x.dtype)

    def reset(self, memory: Array, units: Array, mask: Array) -> Array:
        return jnp.where(mask, jnp.max(units) ** 2, memory)

    def learn(self, memory: Array, s: Array, y: Array, grad: Array, mask: Array) -> Array:
        usable = mask & (dot(s, y) > 0) & (dot(y, y) > 0)
        return jnp.where(usable, dot(s, y) / jnp.where(usable, dot(y, y), 1), memory)

    def propose(self, memory: Array, objective: Objective, point: Point, box: Box | None) -> Proposal:
        return Proposal(-point.grad, memory)


def gradient_descent(*, line_search: StepRule | None = None, value_fn: Any = None) -> Optimizer:
    """Steepest descent: x ← x − η∇g(x). The default Wolfe search first tries Barzilai and Borwein's step.

    >>> fit = jo.minimize(lambda x: jnp.sum((x - 2) ** 2), [0.0, 1.0], jo.gradient_descent())
    >>> fit.x.round(4).tolist()
    [2.0, 2.0]
    """
    return line_search_method(Steepest(), line_search, value_fn)

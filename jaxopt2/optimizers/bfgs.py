"""BFGS with a dense matrix."""

from typing import Any

import jax.numpy as jnp

from jaxopt2.core import checks
from jaxopt2.core.box import Box
from jaxopt2.core.flat import Objective, Point, dot, solve_definite
from jaxopt2.core.node import static
from jaxopt2.core.rule import Optimizer
from jaxopt2.core.tree import Array
from jaxopt2.descent.line_search import StepRule
from jaxopt2.descent.method import Direction, Proposal, line_search_method


class InverseBFGS(Direction):
    """Its memory is W."""

    rescale: bool = static()

    def init(self, x: Array) -> Array:
        return jnp.eye(len(x), dtype=x.dtype)

    def effort(self, size: int) -> float:
        return 1 + size / 10 * (1 if self.cheap else 1 + size / 100)

    def sizes(self, x: Array) -> Array:
        return jnp.maximum(jnp.abs(x), 1)  # a whole matrix can unlearn a wrong guess; limited memory cannot

    def reset(self, memory: Array, units: Array, mask: Array) -> Array:
        diagonal = self.diagonal(units) if self.rescale else jnp.ones_like(units)
        return jnp.where(mask, jnp.diag(diagonal), memory)

    def diagonal(self, units: Array) -> Array:
        return units**2

    def learn(self, memory: Array, s: Array, y: Array, grad: Array, mask: Array) -> Array:
        wy, sy = dot(memory, y), dot(s, y)
        usable = mask & (sy > 0) & (dot(y, wy) > 0)
        sy, ywy = jnp.where(usable, sy, 1), jnp.where(usable, dot(y, wy), 1)
        factor = self.factor(sy / ywy)
        # W⁺ = τW + s vᵀ + v sᵀ
        v = jnp.where(usable, (1 + factor * ywy / sy) / 2 * (s / sy) - factor * (wy / sy), 0)
        return factor * memory + (s[:, None] * v + v[:, None] * s)

    def factor(self, ratio: Array) -> Array:
        """BFGS soon shrinks a W that is too large, but is slow to grow one that is too small (Al-Baali)."""
        return jnp.maximum(ratio, 1) if self.rescale else 1

    def propose(self, memory: Array, objective: Objective, point: Point, box: Box | None) -> Proposal:
        return Proposal(-dot(memory, point.grad))


class DirectBFGS(InverseBFGS):
    """Its memory is M."""

    cheap = False

    def diagonal(self, units: Array) -> Array:
        return units**-2

    def learn(self, memory: Array, s: Array, y: Array, grad: Array, mask: Array) -> Array:
        ms, sy = dot(memory, s), dot(s, y)
        usable = mask & (sy > 0) & (dot(s, ms) > 0)
        sy, sms = jnp.where(usable, sy, 1), jnp.where(usable, dot(s, ms), 1)
        lost, gained = jnp.where(usable, ms / jnp.sqrt(sms), 0), jnp.where(usable, y / jnp.sqrt(sy), 0)
        kept = (memory - lost[:, None] * lost) / self.factor(sms / sy)
        return kept + gained[:, None] * gained

    def propose(self, memory: Array, objective: Objective, point: Point, box: Box | None) -> Proposal:
        return Proposal(-solve_definite(memory, point.grad))


def bfgs(
    *, form: str = "inverse", rescale: bool = True, line_search: StepRule | None = None, value_fn: Any = None
) -> Optimizer:
    """BFGS: x ← x − ηW∇g(x), with W ← (I − r s yᵀ) W (I − r y sᵀ) + r s sᵀ and r = 1/yᵀs.

    s is the step and y the change in the gradient. A pair with yᵀs ≤ 0 is skipped. The "direct" `form`
    updates M = W⁻¹ and solves with it. `rescale` fits W to the scale of the problem; without it W starts
    as the identity, as in the textbook. Memory and time per step grow as the square of the size.

    >>> jo.minimize(jo.problems.rosenbrock, [-1.2, 1.0], jo.bfgs()).x.round(3).tolist()
    [1.0, 1.0]
    """
    kind = {"inverse": InverseBFGS, "direct": DirectBFGS}[checks.choice("form", form, ("inverse", "direct"))]
    return line_search_method(kind(bool(rescale)), line_search, value_fn)

"""L-BFGS in the compact form of Byrd, Nocedal and Schnabel: two passes over the pairs per iteration."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import checks
from jaxopt2.core.box import Box
from jaxopt2.core.flat import Objective, Point, combine, dot
from jaxopt2.core.node import static
from jaxopt2.core.rule import Optimizer
from jaxopt2.core.tree import Array
from jaxopt2.descent.line_search import StepRule
from jaxopt2.descent.method import Direction, Proposal, line_search_method


class Pairs(NamedTuple):
    """The last steps s and gradient changes y, in a ring, with x measured in `units`."""

    units: Array
    rows: Array  # s, y, s, y, …
    count: Array
    gamma: Array  # W₀ = γI

    @classmethod
    def empty(cls, x: Array, size: int) -> "Pairs":
        return cls(
            jnp.ones_like(x), jnp.zeros((2 * size, len(x)), x.dtype), jnp.int32(0), jnp.ones((), x.dtype)
        )

    def reset(self, units: Array, mask: Array) -> "Pairs":
        return Pairs(
            jnp.where(mask, units, self.units),
            self.rows,
            jnp.where(mask, 0, self.count),
            jnp.where(mask, 1, self.gamma),
        )

    def push(self, s: Array, y: Array, mask: Array) -> tuple["Pairs", Array, Array, Array]:
        """Overwrite the oldest pair. Also returns its slot as a one-hot mask, and sᵀy and yᵀy."""
        s, y, size = s / self.units, y * self.units, len(self.rows) // 2
        sy, yy = dot(s, y), dot(y, y)
        usable, slot = mask & (sy > 0) & (yy > 0) & jnp.isfinite(sy / yy + yy), self.count % size
        sy, yy, here = jnp.where(usable, sy, 1), jnp.where(usable, yy, 1), usable & (jnp.arange(size) == slot)
        if self.rows.size <= 1024:  # under `vmap`, writing to one slot would be a slow scatter
            ring = self.rows.reshape(size, 2, -1)
            rows = jnp.where(here[:, None, None], jnp.stack([s, y]), ring).reshape(self.rows.shape)
        else:
            old = jax.lax.dynamic_slice_in_dim(self.rows, 2 * slot, 2)
            rows = jax.lax.dynamic_update_slice_in_dim(
                self.rows, jnp.where(usable, jnp.stack([s, y]), old), 2 * slot, 0
            )
        return (
            Pairs(self.units, rows, self.count + usable, jnp.where(usable, sy / yy, self.gamma)),
            here,
            sy,
            yy,
        )


class Compact(NamedTuple):
    pairs: Pairs
    r_inverse: Array  # R holds s_iᵀy_j where pair i is not newer than pair j; empty slots are 0
    yy: Array
    sy: Array  # the diagonal of R
    along: Array  # each row times the gradient


class LBFGS(Direction):
    size: int = static()

    def init(self, x: Array) -> Compact:
        zeros = lambda *shape: jnp.zeros(shape, x.dtype)
        m = self.size
        return Compact(Pairs.empty(x, m), zeros(m, m), zeros(m, m), zeros(m), zeros(2 * m))

    def reset(self, memory: Compact, units: Array, mask: Array) -> Compact:
        return memory._replace(
            pairs=memory.pairs.reset(units, mask), r_inverse=jnp.where(mask, 0, memory.r_inverse)
        )

    def aim(self, memory: Compact, grad: Array) -> Compact:
        return memory._replace(along=dot(memory.pairs.rows, grad * memory.pairs.units))

    def learn(self, memory: Compact, s: Array, y: Array, grad: Array, mask: Array) -> Compact:
        pairs, here, sy, yy = memory.pairs.push(s, y, mask)
        new = self.aim(memory._replace(pairs=pairs), grad)
        with_y = new.along - memory.along  # the older rows times y, without another pass over them
        # Dropping the oldest pair drops a row and a column of R⁻¹; the newest adds a column.
        kept = jnp.where(here[:, None] | here, 0, memory.r_inverse)
        column = jnp.where(here, 1, -dot(kept, with_y[0::2])) / sy
        products = jnp.where(here, yy, with_y[1::2])
        return new._replace(
            r_inverse=jnp.where(here, column[:, None], kept),
            yy=jnp.where(here, products[:, None], jnp.where(here[:, None], products, memory.yy)),
            sy=jnp.where(here, sy, memory.sy),
        )

    def propose(self, memory: Compact, objective: Objective, point: Point, box: Box | None) -> Proposal:
        units, gamma = memory.pairs.units, memory.pairs.gamma
        q = dot(memory.r_inverse, memory.along[0::2])
        p = combine(memory.sy * q + gamma * (dot(memory.yy, q) - memory.along[1::2]), memory.r_inverse)
        correction = combine(jnp.stack([p, -gamma * q], axis=1).ravel(), memory.pairs.rows)
        return Proposal(-units * (gamma * units * point.grad + correction))


def lbfgs(memory: int = 10, *, line_search: StepRule | None = None, value_fn: Any = None) -> Optimizer:
    """Limited-memory BFGS: BFGS from the last `memory` pairs, in time and space linear in the size.

    >>> fit = jo.minimize(jo.problems.rosenbrock, jnp.zeros(20), jo.lbfgs())
    >>> bool(fit.success), round(float(fit.x[-1]), 2)
    (True, 1.0)
    """
    return line_search_method(LBFGS(checks.count("memory", memory)), line_search, value_fn)

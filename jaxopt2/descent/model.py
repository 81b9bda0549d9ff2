"""The quadratic model at a point, in units that give every variable a curvature near 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import loops
from jaxopt2.core.box import Box
from jaxopt2.core.flat import Point, dot, irregular
from jaxopt2.core.linear import Linear, Residual, conjugate_residual
from jaxopt2.core.tree import Array
from jaxopt2.descent.region import Face

MATRIX_UP_TO = 64  # variables; above it the Hessian is never formed
PROBES, SCALINGS = 4, 20  # products in each round of finding the units, and the most rounds
UNEVENNESS = 32.0  # the factor by which a curvature may be off before its units are changed
DIAGONAL_UP_TO = 4096  # variables, for which the whole diagonal is worth a product each
MOST_HOLDS = 50  # bounds met in one step
ROUNDINGS = 4.0  # that a computed number may be off by
FINEST = 1e-13  # the least relative change in x that is pursued


class Model(NamedTuple):
    """The Newton step d solves curvature(d) = −slope, and x changes by units·d."""

    units: Array
    is_straight: Array  # the variables with no curvature, whose units are a guess
    slope: Array
    curvature: Linear
    room: Box | None
    terms: Array  # the size of what cancels in each entry of the slope
    is_final: Array  # whether the units are the best that can be had
    products: Array  # spent so far

    @classmethod
    def of(
        cls, face: Face, sizes: Array, guess: Array, units: Array, is_hard: Array, at_once: int
    ) -> "Model":
        """`sizes` are those of x. `units` are the last model's, and `guess` is for where the Hessian says nothing."""
        n, times = len(sizes), lambda v: _finite(face.curvature(v))
        if n <= MATRIX_UP_TO:
            matrix = loops.map_in_chunks(times, jnp.eye(n, dtype=sizes.dtype), at_once)
            diagonal = jnp.abs(jnp.diagonal(matrix))
            units = jnp.where(is_straight := diagonal == 0, guess, jax.lax.rsqrt(diagonal))
            terms, matrix = dot(jnp.abs(matrix), sizes), matrix * units * units[:, None]
            curvature, is_final, products = lambda v: dot(matrix, v), jnp.bool_(True), jnp.int32(n)
        else:
            units, is_straight, products = _equilibrated(times, units, is_hard)
            is_final = is_hard
            units = jnp.where(is_straight, guess, units)
            terms = jnp.abs(times(sizes * irregular(n, 0, sizes.dtype))) + jnp.where(
                is_straight, 0, sizes / units / units
            )
            curvature = lambda v: units * times(units * v)
        room = face.room and Box(face.room.lower / units, face.room.upper / units)
        return cls(
            units,
            is_straight,
            units * face.slope,
            curvature,
            room,
            units * (terms + face.doubt),
            is_final,
            products,
        )

    def solve(self, b: Array, free: Array, goal: Array, flat: Array, limit: Array) -> Residual:
        """For the `free` variables. `limit` and the products are counted in those of the objective."""
        keep = lambda v: jnp.where(free, v, 0)
        if len(b) > MATRIX_UP_TO:
            return conjugate_residual(lambda v: keep(self.curvature(v)), keep(b), goal, flat, limit)
        # Rounding delays an ill-conditioned solve far past n.
        most = jnp.where(limit > 0, 10 * len(b) ** 2, 0)
        found = conjugate_residual(lambda v: keep(self.curvature(v)), keep(b), goal, flat, most)
        return found._replace(products=jnp.int32(0))

    def step(self, goal: Array, flat: Array, limit: Array) -> tuple[Residual, Array]:
        """The Newton step, and which variables are free. One that meets its bound is held, and the rest go on."""
        if (room := self.room) is None:
            return self.solve(-self.slope, True, goal, flat, limit), jnp.bool_(True)

        def go_on(carry: tuple[Residual, Array, Array]) -> tuple[Residual, Array, Array]:
            so_far, free, holds = carry
            found = self.solve(so_far.residual, free, goal, flat, limit - so_far.products)
            reach = room.reach(so_far.x, found.x)
            share = jnp.minimum(jnp.min(reach), 1)
            # Just past the bound, so that rounding leaves it there.
            x = jnp.where(
                met := reach <= share,
                jnp.where(found.x > 0, room.upper, room.lower) * 1.001,
                so_far.x + share * found.x,
            )
            residual = jnp.where(met, 0, (1 - share) * so_far.residual + share * found.residual)
            found = found._replace(x=x, residual=residual, products=so_far.products + found.products)
            return found, free & ~met, jnp.where(met.any(), holds + 1, MOST_HOLDS)

        start = Residual(
            0 * self.slope, -self.slope, jnp.int32(0), jnp.bool_(False), jnp.ones((), self.slope.dtype)
        )
        carry = start, room.lower < room.upper, jnp.int32(0)
        return jax.lax.while_loop(lambda carry: carry[2] < MOST_HOLDS, go_on, carry)[:2]


def _finite(v: Array) -> Array:
    return jnp.where(jnp.isfinite(v), v, 0)


def _equilibrated(times: Linear, units: Array, is_hard: Array) -> tuple[Array, Array, Array]:
    """Ruiz's scaling, with each row's size estimated from a few products. Rows that are alike are left alike.

    A hard problem gets its exact diagonal, or else a closer fit.
    """
    n, is_exact = len(units), is_hard & (len(units) <= DIAGONAL_UP_TO)
    count, unevenness = jnp.where(is_exact, n, PROBES), jnp.where(is_hard, UNEVENNESS**0.5, UNEVENNESS)

    def rescale(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        units, _, rounds, _ = carry

        def larger(k: Array, rows: Array) -> Array:
            probe = jnp.where(is_exact, jnp.arange(n) == k, irregular(n, 2 * k, units.dtype))
            return jnp.maximum(rows, jnp.abs(probe * units * times(units * probe)))

        rows = jax.lax.fori_loop(0, count, larger, jnp.zeros_like(units))
        mean = jnp.sum(rows) / jnp.sum(rows > 0)
        is_off = (rows > 0) & ((rows * unevenness < mean) | (rows > unevenness * mean))
        units = jnp.where(rows > 0, units * jax.lax.rsqrt(jnp.where(is_off | is_exact, rows, mean)), units)
        return units, rows == 0, rounds + 1, is_off.any() & ~is_exact

    start = units, jnp.zeros(n, bool), jnp.int32(0), jnp.bool_(True)
    units, is_straight, rounds, _ = jax.lax.while_loop(lambda c: c[3] & (c[2] < SCALINGS), rescale, start)
    return units, is_straight, count * rounds


class Grain(NamedTuple):
    """The least changes that mean anything, in a model's units."""

    eps: float  # the user's rounding error
    level: Array  # the size of the value
    x: Array  # that the user's dtype can show
    last_step: Array  # after which Newton's method would be that close
    slope: Array  # that is more than rounding
    noise: Array  # likewise, in the value
    plain: Array  # a change in the value that no rounding excuses, however far x has run
    curvature: Array  # as for the slope. Rounded data alone give some eps²
    reach: Array  # not a least change, but a length that spans the solve

    @classmethod
    def of(
        cls, model: Model, point: Point, journey: Array, value0: Array, eps: float, precision: Array
    ) -> "Grain":
        """`precision` is the rounding error of this arithmetic."""
        level, fall = (jnp.abs(a).astype(point.x.dtype) for a in (point.value, value0 - point.value))
        travel, extent = (norm(jnp.where(model.is_straight, 0, a / model.units)) for a in (journey, point.x))
        typical = jnp.minimum(travel / len(journey) ** 0.5, level**0.5)  # stands in for an entry near 0
        cancelled = level**0.5 * extent + jnp.minimum(fall, extent**2)  # the size of terms within the value
        plain = (level + fall) / 100
        known = jnp.minimum(jnp.abs(point.x), jnp.abs(journey)) / model.units
        reach = 4 * jnp.maximum(norm(journey / model.units), level**0.5)
        return cls(
            eps,
            level,
            max(eps / 2, FINEST) * jnp.maximum(jnp.abs(point.x) / model.units, typical),
            eps**0.5 * jnp.clip(typical, known, 10 * jnp.abs(journey) / model.units + known),
            jnp.minimum(ROUNDINGS * precision * (model.terms + typical), (eps * (level + fall)) ** 0.5),
            jnp.minimum(precision**0.75 * level + ROUNDINGS * precision * cancelled, plain),
            plain,
            ROUNDINGS * jnp.maximum(ROUNDINGS**2 * precision, eps**2),
            jnp.where(reach > 0, reach, 1),
        )

    def visible(self, length: Array) -> Array:
        """The least change in the value that the user can see, over a step of this length."""
        rounded = ROUNDINGS * self.eps * (self.level + self.level**0.5 * length) + self.curvature * length**2
        return jnp.minimum(self.noise + rounded, self.plain)


def norm(v: Array) -> Array:
    return jnp.sqrt(jnp.sum(v * v, axis=-1))


def unit(v: Array) -> Array:
    return v / jnp.where(norm(v) > 0, norm(v), 1)

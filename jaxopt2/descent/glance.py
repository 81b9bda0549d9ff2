"""The verdict where it is easy: at a well-conditioned minimum, the user's own dtype can decide.

Newton's step is taken, and the next one must be negligible. That is believed only if the Hessian is far from singular,
and predicts the gradient nearby, which it does not on a plateau, at a kink or amid rounding. All else is left to
`verdict`. Lengths are in units that give the variables a curvature near 1.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import loops, tree
from jaxopt2.core.flat import Objective, Point, dot, eliminated, irregular, largest, product
from jaxopt2.core.linear import Linear, conjugate_gradient
from jaxopt2.core.tree import Array
from jaxopt2.descent.model import ROUNDINGS, norm
from jaxopt2.descent.region import Face, Region

MATRIX_UP_TO = 32  # variables
MOST_STEPS, MOST_PRODUCTS = 3, 300
SOFTEST, TRUSTED = 1e6, 1e-3  # the largest condition number, and the most that it may magnify rounding to
UNSEEN = 1e-3  # the residual left of a vector with entries near 1, in which a soft direction could hide
NEGLIGIBLE = 0.7  # a step of eps to this power
# The probe's length and the longest Newton step, in units of the least step that the value can show.
NEARBY, SHORT = 10.0, 300.0
AGREEMENT = 0.1  # of a prediction with what was found


class Glance(NamedTuple):
    point: Point
    is_solution: Array
    is_converging: Array
    evaluations: Array


class Inverse(NamedTuple):
    """Of a face's curvature, scaled by `units`."""

    units: Array
    softness: Array  # about its norm; NaN unless the curvature is positive
    times: Callable[[Array, Array], Array]  # a vector, to within some error in each entry
    bound: Linear  # cheaper, and about as large


def glance(
    objective: Objective, region: Region, start: Point, x0: Array, active: Array, at_once: int
) -> Glance:
    """The values of `start` and of the result include the region's penalty."""
    eps, n = objective.eps, len(x0)
    typical = lambda v: norm(v) / n**0.5
    # A matrix is scaled, which hides a curvature that has faded. One side of a slope's foot may agree by chance.
    sides = jnp.array([[1], [-1]] if n <= MATRIX_UP_TO else [[1]], x0.dtype)

    def step(last: Glance) -> Glance:
        point, hessian = objective.curved_at(last.point.x)
        face, x, level = region.face(point, hessian), point.x, jnp.abs(point.value).astype(x0.dtype)
        units, softness, times, bound = (
            _by_matrix(face, x, at_once) if n <= MATRIX_UP_TO else _by_products(face, x)
        )
        sizes, journey = jnp.abs(x) / units, jnp.abs(x - x0)
        # The others' rounding spreads to an entry, but excuses at most half of its digits.
        spread = jnp.minimum(eps * typical(sizes), eps**0.5 * (sizes + journey / units) / ROUNDINGS)
        rounding = ROUNDINGS * jnp.maximum(eps * sizes, spread)
        rounding += eps**1.5 * typical(jnp.minimum(journey, 1) / units)  # a minimiser at 0 needs some scale
        negligible = eps**NEGLIGIBLE * jnp.minimum(level**0.5, typical(sizes + journey / units))
        visible = jnp.maximum(jnp.sqrt(eps * level / n), ROUNDINGS * largest(rounding))
        is_firm = softness <= min(SOFTEST, TRUSTED / eps)
        d = times(jnp.where(is_firm, -units * face.slope, 0), negligible + typical(rounding))

        moves = jnp.vstack([d, NEARBY * visible * sides * irregular(n, 0, x.dtype)])
        visit = lambda move: objective.at(region.move(point, face.keep(units * move))[0])
        ends = jax.lax.map(visit, moves)
        new, probes = (jax.tree.map(itemgetter(part), ends) for part in (0, slice(1, None)))
        surprise = lambda probe: bound(units * face.keep(probe.grad - point.grad - hessian(probe.x - x)))
        is_sound = (
            is_firm & new.is_finite & (largest(jax.lax.map(surprise, probes)) <= AGREEMENT * NEARBY * visible)
        )
        left = jnp.abs(bound(units * region.face(new, hessian).slope))
        is_short = is_sound & (typical(d) <= SHORT * visible)
        new = new._replace(value=new.value + region.penalty(new.x).astype(new.value.dtype))
        is_solution = is_short & jnp.all(left <= negligible + rounding)
        is_converging = is_short | is_sound & (new.value < last.point.value)
        is_converging &= norm(left) < AGREEMENT * norm(d)
        return tree.cast_like(
            Glance(new, is_solution, is_converging, last.evaluations + 2 + len(sides)), last
        )

    going = lambda g: g.is_converging & ~g.is_solution & (g.evaluations < (2 + len(sides)) * MOST_STEPS)
    return jax.lax.while_loop(going, step, Glance(start, jnp.bool_(False), active, jnp.int32(0)))


def _by_matrix(face: Face, x: Array, at_once: int) -> Inverse:
    """What does not lie along the face is given a curvature too."""
    eye = jnp.eye(len(x), dtype=x.dtype)
    matrix, across = loops.map_in_chunks(lambda v: (face.curvature(v), v - face.keep(v)), eye, at_once)
    matrix += product(across, across) * jnp.where(matrix.any(), largest(jnp.diagonal(matrix)), 1)
    units = jax.lax.rsqrt(jnp.diagonal(matrix))
    inverse = eliminated(jnp.hstack([matrix * units * units[:, None], eye]))
    return Inverse(units, jnp.trace(inverse), lambda v, _: dot(inverse, v), lambda v: dot(inverse, v))


def _by_products(face: Face, x: Array) -> Inverse:
    """A direction of little curvature may hide in a small slope, but not from a generic vector."""
    probe = face.keep(irregular(len(x), 0, x.dtype))
    seen = conjugate_gradient(face.curvature, probe, UNSEEN, MOST_PRODUCTS)
    softness, units = (
        jnp.where(seen.is_solved, seen.stiffest / seen.softest, jnp.nan),
        jax.lax.rsqrt(seen.stiffest),
    )

    def times(v: Array, error: Array) -> Array:
        goal = AGREEMENT * error * len(x) ** 0.5 / softness
        return conjugate_gradient(face.curvature, v, goal, MOST_PRODUCTS).x * seen.stiffest

    return Inverse(units, softness, times, lambda v: softness * v)

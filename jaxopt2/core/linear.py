"""Linear systems: those behind an implicit derivative, which are NaN if singular, and Newton steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core.flat import combine, dot, irregular, largest, length
from jaxopt2.core.loops import map_in_chunks
from jaxopt2.core.tree import Array

Linear = Callable[[Array], Array]


def by_matrix(jacobian: Linear, x: Array, at_once: int) -> tuple[Linear, Linear]:
    """Solvers for a small system and for its transpose, by forming the matrix."""
    basis = jnp.eye(len(x), dtype=x.dtype)
    matrix = map_in_chunks(jacobian, basis, at_once).T
    units = jnp.abs(jnp.diagonal(matrix)) ** -0.5  # so that the variables' units do not look like singularity
    scaled = matrix * units * units[:, None]
    scaled = scaled / (rows := jnp.sum(jnp.abs(scaled), axis=1))[:, None]
    inverse = jnp.linalg.inv(scaled)
    regular = jnp.max(jnp.sum(jnp.abs(inverse), axis=1)) * jnp.finfo(x.dtype).eps < 0.05
    inverse = jnp.where(regular, inverse * (units / rows) * units[:, None], jnp.nan)
    return lambda b: dot(inverse, b), lambda b: combine(b, inverse)


def matrix_free(keep: Linear, hessian: Linear, x: Array) -> tuple[Linear, Linear]:
    """Solvers for J = I − D + DH and for its transpose, where D is `keep`, the Jacobian of a proximal map.

    J is not symmetric, but with dx = Du + (I − D)b the system becomes (D − D² + DHD)u = c, which is
    symmetric and positive definite on the range of D.
    """
    drop = lambda v: v - keep(v)
    operator = lambda u: keep(drop(u) + hessian(keep(u)))
    # A singular system can still be solved for some right-hand sides, but not for a generic one.
    regular = jnp.isfinite(jnp.sum(solve_to_digits(operator, keep(irregular(len(x), 0, x.dtype)), 0.5)))
    solve = lambda c: jnp.where(regular, keep(solve_to_digits(operator, keep(c), 0.85)), jnp.nan)

    def transposed(c: Array) -> Array:
        v = solve(c)
        return v + drop(v - hessian(v) + c)

    return lambda b: solve(b + drop(b) - hessian(drop(b))) + drop(b), transposed


def solve_to_digits(operator: Linear, b: Array, digits: float) -> Array:
    """Solve to a relative residual of eps^digits, or give NaN."""
    goal = jnp.finfo(b.dtype).eps ** digits * length(b)
    found = conjugate_gradient(operator, b, goal, min(100 * len(b), 10**5))
    return jnp.where(found.is_solved, found.x, jnp.nan)


class Conjugate(NamedTuple):
    x: Array
    is_solved: Array
    softest: Array  # of the curvatures along its search directions
    stiffest: Array


def conjugate_gradient(operator: Linear, b: Array, goal: Array, limit: int) -> Conjugate:
    """Solve to a residual norm of `goal` in `limit` products. It fails at a curvature that rounding could give."""
    eps, size = jnp.finfo(b.dtype).eps, largest(b)
    b, goal = (a / jnp.where(size > 0, size, 1) for a in (b, goal))

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, residual, search, squares, softest, stiffest = carry
        product = operator(search)
        bend, norm = dot(search, product), dot(search, search)
        softest, stiffest = jnp.minimum(softest, bend / norm), jnp.maximum(stiffest, bend / norm)
        step = jnp.where(softest > eps * stiffest, squares / bend, jnp.nan)
        residual = residual - step * product
        new = dot(residual, residual)
        return (
            count + 1,
            x + step * search,
            residual,
            residual + new / squares * search,
            new,
            softest,
            stiffest,
        )

    running = lambda carry: (carry[4] > goal**2) & (carry[0] < limit)
    zero = jnp.zeros((), b.dtype)
    start = (0, jnp.zeros_like(b), b, b, dot(b, b), zero + jnp.inf, zero)
    _, x, _, _, squares, softest, stiffest = jax.lax.while_loop(running, iterate, start)
    return Conjugate(x * size, squares <= goal**2, softest, stiffest)


class Residual(NamedTuple):
    x: Array
    residual: Array
    products: Array
    is_flat: Array  # the residual is a direction of no curvature, or of negative curvature
    curvature: Array  # along the last residual but one; along the last if `is_flat`


def conjugate_residual(operator: Linear, b: Array, goal: Array, flat: Array, limit: Array) -> Residual:
    """Solve a symmetric system to a residual norm of `goal`, or until the curvature along that is below `flat`.

    The residual only ever shrinks. So where there is no solution it ends as the part of b that the operator cannot
    reach, and x stays bounded (Liu and Roosta).
    """

    def iterate(
        carry: tuple[Residual, Array, Array, Array, Array],
    ) -> tuple[Residual, Array, Array, Array, Array]:
        (x, residual, products, *_), search, image, before, squares = carry
        product = operator(residual)
        bend = dot(residual, product)
        search, image = residual + bend / before * search, product + bend / before * image
        is_flat = ~(bend > flat * squares)
        step = jnp.where(is_flat, 0, bend / dot(image, image))
        x, residual = x + step * search, residual - step * image
        return (
            Residual(x, residual, products + 1, is_flat, bend / squares),
            search,
            image,
            bend,
            dot(residual, residual),
        )

    running = lambda carry: (carry[4] > goal**2) & ~carry[0].is_flat & (carry[0].products < limit)
    zeros, one = jnp.zeros_like(b), jnp.ones((), b.dtype)
    start = Residual(zeros, b, jnp.int32(0), jnp.bool_(False), one), zeros, zeros, one, dot(b, b)
    return jax.lax.while_loop(running, iterate, start)[0]

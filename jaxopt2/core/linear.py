"""The linear system behind an implicit derivative. A singular one gives NaN."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxopt2.core.flat import combine, dot, irregular, largest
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
    regular = jnp.isfinite(jnp.sum(conjugate_gradient(operator, keep(irregular(len(x), 0, x.dtype)), 0.5)))
    solve = lambda c: jnp.where(regular, keep(conjugate_gradient(operator, keep(c), 0.85)), jnp.nan)

    def transposed(c: Array) -> Array:
        v = solve(c)
        return v + drop(v - hessian(v) + c)

    return lambda b: solve(b + drop(b) - hessian(drop(b))) + drop(b), transposed


def conjugate_gradient(operator: Linear, b: Array, digits: float) -> Array:
    """Solve to a relative residual of eps^digits. NaN if that fails or a curvature is at rounding level."""
    eps, size = jnp.finfo(b.dtype).eps, largest(b)
    b = b / jnp.where(size > 0, size, 1)
    goal = eps ** (2 * digits) * dot(b, b)

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, residual, search, squares, stiffest = carry
        product = operator(search)
        curvature, norm = dot(search, product), dot(search, search)
        stiffest = jnp.maximum(stiffest, curvature / norm)
        length = jnp.where(curvature > eps * stiffest * norm, squares / curvature, jnp.nan)
        residual = residual - length * product
        new = dot(residual, residual)
        return count + 1, x + length * search, residual, residual + new / squares * search, new, stiffest

    running = lambda carry: (carry[4] > goal) & (carry[0] < min(100 * len(b), 10**5))
    start = (0, jnp.zeros_like(b), b, b, dot(b, b), jnp.zeros((), b.dtype))
    _, x, _, _, squares, _ = jax.lax.while_loop(running, iterate, start)
    return jnp.where(squares <= goal, x * size, jnp.nan)

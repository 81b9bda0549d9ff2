"""Functions of a pytree, seen as functions of one vector."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import backend
from jaxopt2.core.node import Node, static
from jaxopt2.core.tree import Array, PyTree, root, working_dtype


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf lies in the vector. Unlike `ravel_pytree`'s closure, it can key a cache."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[Any, ...]

    @classmethod
    def of(cls, params: PyTree) -> "Layout":
        leaves, structure = jax.tree.flatten(params)
        kinds = list(map(jax.typeof, leaves))
        return cls(structure, tuple(a.shape for a in kinds), tuple(a.dtype for a in kinds))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def dtype(self) -> Any:
        """The vector's dtype, float32 at least."""
        return np.result_type("float32", *map(working_dtype, set(self.dtypes)))

    @property
    def eps(self) -> float:
        return max(float(jnp.finfo(dtype).eps) for dtype in self.dtypes)

    def ravel(self, tree: PyTree) -> Array:
        return jnp.concatenate([jnp.ravel(jnp.asarray(leaf, self.dtype)) for leaf in jax.tree.leaves(tree)])

    def unravel(self, vector: Array) -> PyTree:
        """The tree for a JAX or NumPy vector. Leading axes are kept."""
        ends = itertools.pairwise(itertools.accumulate(map(math.prod, self.shapes), initial=0))
        leaves = [
            vector[..., first:last].reshape(vector.shape[:-1] + shape).astype(dtype)
            for (first, last), shape, dtype in zip(ends, self.shapes, self.dtypes)
        ]
        return jax.tree.unflatten(self.structure, leaves)


class Point(NamedTuple):
    x: Array
    value: Array
    grad: Array

    @property
    def is_finite(self) -> Array:
        return jnp.isfinite(self.value + jnp.sum(0 * self.grad))


class Modes(NamedTuple):
    """Which derivatives JAX can take of a function."""

    reverse: bool = True
    second: bool = True  # forward mode over the gradient


class Objective(Node):
    function: Any  # of the pytree
    layout: Layout = static()
    dtype: Any = static()  # of the value
    modes: Modes = static(default=Modes())

    @property
    def eps(self) -> float:
        return max(self.layout.eps, float(jnp.finfo(self.dtype).eps))

    def __call__(self, x: Array) -> Array:
        return self.function(self.layout.unravel(x))

    def at(self, x: Array) -> Point:
        if self.modes.reverse:
            return Point(x, *jax.value_and_grad(self)(x))
        grad, value = jax.jacfwd(lambda x: (self(x),) * 2, has_aux=True)(x)
        return Point(x, value, grad.astype(x.dtype))

    def hessian(self, x: Array) -> Array:
        return jax.vmap(self.hessian_times(x))(jnp.eye(len(x), dtype=x.dtype))

    def hessian_times(self, x: Array) -> Callable[[Array], Array]:
        """Products with the Hessian at x: if need be, by central differences."""
        gradient, eps = lambda x: self.at(x).grad, self.eps
        if self.modes.second and self.modes.reverse:
            return jax.linearize(gradient, x)[1]
        if self.modes.second:  # a loop cannot be split into its linear part and the rest
            return lambda v: jax.jvp(gradient, (x,), (v,))[1]

        def differenced(v: Array) -> Array:
            size = jnp.max(jnp.abs(v) / jnp.where(x == 0, 1, jnp.maximum(jnp.abs(x), eps ** (1 / 6))))
            step = eps ** (1 / 3) / jnp.where(size > 0, size, 1)
            ahead, behind = jax.lax.map(lambda h: gradient(x + h * v), jnp.stack([step, -step]))
            return (ahead - behind) / (2 * step)

        return differenced


def dot(a: Array, b: Array) -> Array:
    """A product over the last axis of `a`. Tiny ones multiply and sum, which fuses with their neighbours."""
    return jnp.sum(a * b, axis=-1) if a.size <= 256 else product(a, b)


def combine(coefficients: Array, rows: Array) -> Array:
    """Σ coefficients[i] · rows[i]."""
    if rows.size <= 256:
        return jnp.sum(coefficients[:, None] * rows, axis=0)
    return product(coefficients, rows)


@jax.custom_jvp
def largest(vector: Array) -> Array:
    """The largest absolute entry, or NaN if there is one."""
    return _extreme(jnp.max, vector)


@jax.custom_jvp
def smallest(vector: Array) -> Array:
    """The smallest absolute entry."""
    return _extreme(jnp.min, vector)


def _extreme(reduce: Any, vector: Array) -> Array:
    """Non-negative floats are ordered like their bits, and XLA reduces integers ten times faster."""
    bits = jax.lax.bitcast_convert_type(jnp.abs(vector), f"int{8 * vector.dtype.itemsize}")
    return jax.lax.bitcast_convert_type(reduce(bits), vector.dtype)


largest.defjvp(lambda x, dx: jax.jvp(lambda v: jnp.max(jnp.abs(v)), x, dx))
smallest.defjvp(lambda x, dx: jax.jvp(lambda v: jnp.min(jnp.abs(v)), x, dx))


def length(vector: Array) -> Array:
    """The Euclidean norm, safe from overflow and underflow."""
    unit = jax.lax.stop_gradient(jnp.maximum(largest(vector), jnp.finfo(vector.dtype).tiny))
    return unit * root(jnp.sum((vector / unit) ** 2))


def irregular(n: int, seed: Array, dtype: Any) -> Array:
    """A fixed vector with scattered signs and sizes from ½ to 1, to probe a function with."""
    bits = (jnp.arange(1, n + 1, dtype="uint32") + 7919 * jnp.uint32(seed >> 1)) * jnp.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 15)) * jnp.uint32(0x85EBCA6B)
    sign = jnp.where(((bits >> 13) + jnp.uint32(seed)) & 1, 1, -1)  # an odd seed flips the one before it
    return (sign * (0.5 + (bits >> 16) / 2**17)).astype(dtype)


def product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=backend.precision())


def solve_definite(matrix: Array, vector: Array) -> Array:
    """Solve a symmetric system. The answer is NaN unless the matrix is positive definite."""
    n = len(vector)
    if n > 12:
        return jax.scipy.linalg.cho_solve(
            (jax.lax.linalg.cholesky(matrix, symmetrize_input=False), True), vector
        )

    def eliminate(k: Array, system: Array) -> Array:  # Gauss–Jordan: at this size a library call costs more
        row = system[k] / jnp.where(system[k, k] > 0, system[k, k], jnp.nan)
        return jnp.where(jnp.arange(n)[:, None] == k, row, system - system[:, k, None] * row)

    return jax.lax.fori_loop(0, n, eliminate, jnp.column_stack([matrix, vector]))[:, n]

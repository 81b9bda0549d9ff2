"""Pytree arithmetic."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

PyTree: TypeAlias = Any
Array: TypeAlias = Any  # a JAX array, a NumPy array or a Python number


def add(a: PyTree, b: PyTree) -> PyTree:
    """a + b, in the dtypes of a."""
    return cast_like(jax.tree.map(jnp.add, a, b), a)


def subtract(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(jnp.subtract, a, b)


def scale(factor: Array, tree: PyTree) -> PyTree:
    """factor * tree, in the dtypes of the tree."""
    return cast_like(jax.tree.map(lambda leaf: factor * leaf, tree), tree)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    def cast(leaf: Array, model: Array) -> Array:
        dtype = jax.typeof(model).dtype
        return leaf if jax.typeof(leaf).dtype == dtype else jnp.asarray(leaf).astype(dtype)

    return jax.tree.map(cast, tree, like)


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, tree)


def select(condition: Array, a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(condition, x, y), a, b)


def working_dtype(like: Any) -> np.dtype:
    """The dtype to compute in: that of an array or dtype, but float32 at least."""
    dtype = like if isinstance(like, np.dtype) else jnp.result_type(like)
    return dtype if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 4 else np.dtype("float32")


def squared_norm(tree: PyTree) -> Array:
    """The sum of squares, in float32 at least."""
    wide = [jnp.asarray(a, working_dtype(a)) for a in jax.tree.leaves(tree)]
    return sum(jnp.sum((a * a.conj()).real) for a in wide)


def two_sum(a: PyTree, b: PyTree) -> tuple[PyTree, PyTree]:
    """The rounded a + b and what the rounding lost, as in Kahan's summation."""
    total = add(a, b)
    return total, subtract(b, subtract(total, a))


def as_matrix(tree: PyTree) -> np.ndarray:
    """On the host, with a row for each entry of the leading axis, in the coarsest of the dtypes."""
    leaves = [np.asarray(leaf).reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)]
    coarsest = max((leaf.dtype for leaf in leaves), key=lambda dtype: float(jnp.finfo(dtype).eps))
    return np.concatenate([leaf.astype(coarsest) for leaf in leaves], axis=1)


def is_key(array: Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def size(tree: PyTree) -> int:
    return sum(math.prod(jnp.shape(leaf)) for leaf in jax.tree.leaves(tree))


def nbytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def shapes(tree: PyTree) -> PyTree:
    """The tree with each leaf's shape in its place, for messages."""
    return jax.tree.map(jnp.shape, tree)


def element_like(tree: PyTree) -> PyTree:
    """The shapes and dtypes of one entry along the leading axis."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), tree)


def strengthen(tree: PyTree) -> PyTree:
    """The tree without Python numbers or weak types, whose dtypes would drift in a loop."""
    return jax.tree.map(lambda a: jnp.asarray(a, jax.typeof(a).dtype) if jax.typeof(a).weak_type else a, tree)


def like(tree: PyTree) -> PyTree:
    """The shapes and dtypes alone."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)


@jax.custom_jvp
def root(x: Array) -> Array:
    """√x with derivative 0 at 0, for where it stands for a norm."""
    return jnp.sqrt(x)


root.defjvps(lambda dx, y, _: dx * jnp.where(y > 0, 0.5 / jnp.where(y > 0, y, 1), 0))

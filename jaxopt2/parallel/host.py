"""Arrays on the host, where NumPy has no typed keys and no shards."""

import hashlib
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxopt2.core.tree import PyTree, is_key


def without_keys(tree: PyTree) -> PyTree:
    """The tree with the bits of each typed key, which NumPy can hold, in its place."""
    return jax.tree.map(lambda a: jax.random.key_data(a) if is_key(a) else a, tree)


def with_keys(tree: PyTree, like: PyTree) -> PyTree:
    wrap = lambda a, model: jax.random.wrap_key_data(a, dtype=model.dtype) if is_key(model) else a
    return jax.tree.map(wrap, tree, like)


def to_host(tree: PyTree) -> PyTree:
    """NumPy arrays, whole on every host."""

    def fetch(array: Any) -> np.ndarray:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            array = jax.device_put(array, array.sharding.update(spec=PartitionSpec()))  # type: ignore[attr-defined]
        return np.asarray(array)

    return jax.tree.map(fetch, without_keys(tree))


def hash_of(leaves: list[Any]) -> str:
    digest = hashlib.sha256()
    for leaf in leaves:
        array = to_host(leaf) if isinstance(leaf, jax.Array) else np.asarray(leaf)
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()

"""Descriptions of a job's arguments that another process, or another release, can compare with its own."""

import functools
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt2.core.flat import irregular
from jaxopt2.core.tracing import Traced
from jaxopt2.core.tree import PyTree, is_key
from jaxopt2.parallel.host import hash_of


@functools.cache
def versions() -> dict[str, str]:
    """Of the libraries that decide how a function is traced. Ours is a hash, since every commit is a release."""
    source = [path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py"))]
    return {"jaxopt2": hash_of(source), "jax": jax.__version__, "optax": optax.__version__}


def describe(value: PyTree) -> dict[str, Any]:
    """A hash of the `values`, a hash of the `code`, and a `probe` of what that code computes."""
    leaves, structure = jax.tree.flatten(value, is_leaf=lambda node: isinstance(node, Traced))
    functions = [leaf for leaf in leaves if isinstance(leaf, Traced)]
    code = repr((structure, [function.code.key for function in functions]))
    return {
        "values": hash_of([leaf for leaf in leaves if not isinstance(leaf, Traced)]),
        "code": hash_of([re.sub(r" at 0x[0-9a-f]+", "", code), *jax.tree.leaves(functions)]),
        "probe": [number for function in functions for number in _probe(function).tolist()],
    }


def agree(stored: dict[str, Any], ours: dict[str, Any], same_versions: bool) -> bool:
    """Other versions may trace one function to other operations, so there its outputs are compared."""
    if stored["values"] != ours["values"] or len(stored["probe"]) != len(ours["probe"]):
        return False
    if stored["code"] == ours["code"] or same_versions:
        return stored["code"] == ours["code"]
    return np.allclose(stored["probe"], ours["probe"], rtol=1e-4, atol=0, equal_nan=True)


@jax.jit
def _probe(function: Traced) -> jax.Array:
    """The size of each output at fixed inputs."""

    def fixed(seed: int, like: Any) -> jax.Array:
        if is_key(like):
            bits = jax.eval_shape(jax.random.key_data, like)
            return jax.random.wrap_key_data(jnp.ones(bits.shape, bits.dtype), dtype=like.dtype)
        if not jnp.issubdtype(like.dtype, jnp.floating):
            return jnp.ones(like.shape, like.dtype)
        return jnp.abs(irregular(like.size, 2 * seed, like.dtype)).reshape(like.shape)

    inputs = [variable.aval for variable in function.code.jaxpr.invars[len(function.constants) :]]
    outputs = jax.tree.leaves(function([fixed(*pair) for pair in enumerate(inputs)]))
    return jnp.array([jnp.abs(a.astype("float32")).sum() for a in outputs if not is_key(a)])

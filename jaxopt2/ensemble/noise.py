"""An optimiser's own random numbers, which must differ from run to run."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt2.core.dataflow import Flow
from jaxopt2.core.frozen import Frozen
from jaxopt2.core.tracing import Code, Traced, trace
from jaxopt2.core.tree import PyTree, is_key


def keys_in_state(method: Frozen, setting: PyTree, params: PyTree, batch: Any, runs: int) -> tuple[int, ...]:
    """Which leaves of the state are PRNG keys. A raw key is two integers, known only by its use."""
    if not isinstance(method.update, Traced):
        return ()  # our own optimisers draw nothing
    leaves, draws = jax.tree.leaves(method.init.code.output), _draws(method.update.code)
    gradient = len(method.update.constants) + len(jax.tree.leaves(setting))  # positions among the inputs
    state = gradient + len(jax.tree.leaves(params))
    is_raw = lambda i, leaf: (
        leaf.dtype == jnp.uint32 and leaf.ndim and any(state + i in draw for draw in draws)
    )
    keys = tuple(i for i, leaf in enumerate(leaves) if is_key(leaf) or is_raw(i, leaf))

    fixed = {*range(gradient), *(state + i for i in range(len(leaves)) if i not in keys)}
    if runs > 1 and any(draw <= fixed for draw in draws) and not _has_fixed_seed(batch, params):
        raise ValueError(
            "optimizer draws random numbers from a key that is not in its state, so every run would get the same "
            "noise: keep the key in the state, or draw what the runs should share outside update"
        )
    return keys


def _has_fixed_seed(batch: Any, params: PyTree) -> bool:
    """Then the draws may be the loss's, which a line search evaluates."""
    return not all(_draws(trace(lambda batch, params: batch(params), batch, params).code))


@functools.lru_cache(maxsize=32)
def _draws(code: Code) -> list[frozenset[int]]:
    return Flow(code.jaxpr).draws

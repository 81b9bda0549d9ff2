"""An optimiser's own random numbers, which must differ from run to run."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxopt2.core.dataflow import Flow, is_random
from jaxopt2.core.frozen import Frozen
from jaxopt2.core.tracing import Code, Traced, trace
from jaxopt2.core.tree import Array, PyTree, is_key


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

    counters = {state + i for i in range(len(leaves)) if i not in keys}
    shared = [draw for draw in draws if draw <= {*range(gradient), *counters}]
    if any("rbg" in str(leaves[i].dtype) for i in keys):
        raise ValueError(
            'optimizer has an "rbg" key, whose draws in a batch depend on the other runs: '
            'give it jax.random.key(seed, impl="threefry2x32")'
        )
    if (
        runs > 1
        and shared
        and (any(map(counters.intersection, shared)) or not _has_fixed_seed(batch, params))
    ):
        raise ValueError(
            "optimizer draws random numbers from a key that is not in its state, so every run would get the same "
            "noise: keep the key in the state, or draw what the runs should share outside update"
        )
    return keys


def draws_in_init(method: Frozen) -> bool:
    return isinstance(method.init, Traced) and bool(_draws(method.init.code))


def first_state(method: Frozen, setting: PyTree, params: PyTree, own: Callable[[Array], Array]) -> PyTree:
    """`method.init`, with every key that it draws from made the run's `own`."""
    if not draws_in_init(method):
        return method.init(setting, params)
    code, inputs = method.init.code, (*method.init.constants, *jax.tree.leaves((setting, params)))
    return jax.tree.unflatten(jax.tree.structure(code.output), _rekeyed(code.jaxpr, (), inputs, own))


def _rekeyed(jaxpr: Any, constants: Any, inputs: Any, own: Callable[[Array], Array]) -> list[Array]:
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs)))
    read = lambda atom: atom.val if isinstance(atom, core.Literal) else known[atom]
    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if is_random(eqn):
            if any(is_key(var.aval) for var in eqn.invars):
                operands = [own(a) if is_key(var.aval) else a for a, var in zip(operands, eqn.invars)]
            elif eqn.primitive is core.primitives.jit_p:
                inner = eqn.params["jaxpr"]
                known |= zip(eqn.outvars, _rekeyed(inner.jaxpr, inner.consts, operands, own))
                continue
            else:
                raise ValueError(
                    "optimizer's init makes a key inside a loop or branch, so every run would get the same draws: "
                    "make it outside, with jax.random.key"
                )
        outputs = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
        known |= zip(eqn.outvars, outputs if eqn.primitive.multiple_results else [outputs])
    return list(map(read, jaxpr.outvars))


def _has_fixed_seed(batch: Any, params: PyTree) -> bool:
    """Then the draws may be the loss's, which a line search evaluates."""
    return not all(_draws(trace(lambda batch, params: batch(params), batch, params).code))


@functools.lru_cache(maxsize=32)
def _draws(code: Code) -> list[frozenset[int]]:
    return Flow(code.jaxpr).draws

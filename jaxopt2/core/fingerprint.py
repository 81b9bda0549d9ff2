"""Keys that are equal when two jaxprs compute the same thing."""

import hashlib
import math
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxopt2.core.tree import is_key

CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
OPEN_ENDED = ("while", "callback", "ffi")
JAXPRS = (core.Jaxpr, core.ClosedJaxpr)


class Fingerprint(NamedTuple):
    key: Hashable
    widest: int  # elements in the largest intermediate array
    work: float  # a rough count of operations; infinite for a loop or callback of unknown length
    has_custom_derivative: bool  # such a rule is not in the key: only a trace of the derivative shows it


# `jit` hands out the same inner jaxpr on every trace, so each is walked once.
_inner: weakref.WeakKeyDictionary[Any, Fingerprint] = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: Any) -> Fingerprint:
    """Describe the operations, shapes and literals of a jaxpr, but not the values of its constants."""
    numbers: dict[Any, int] = {}
    widest, work, custom = 0, 0.0, False

    def define(var: Any) -> Hashable:
        numbers[var] = len(numbers)
        return var.aval

    def use(atom: Any) -> Hashable:
        return (atom.aval, digest(atom.val)) if isinstance(atom, core.Literal) else numbers[atom]

    def parameter(value: Any) -> Hashable:
        nonlocal widest, work, custom
        if isinstance(value, JAXPRS):
            if value not in _inner:
                found = fingerprint(getattr(value, "jaxpr", value))
                _inner[value] = found._replace(key=(found.key, *map(digest, getattr(value, "consts", ()))))
            widest, work = (
                max(widest, _inner[value].widest),
                work + params.get("length", 1) * _inner[value].work,
            )
            custom |= _inner[value].has_custom_derivative and not is_jit
            return _inner[value].key
        if isinstance(value, tuple | list):
            return tuple(map(parameter, value))
        if isinstance(value, np.ndarray | jax.Array):
            return digest(value)
        return value if isinstance(value, Hashable) else object()  # an unknown kind never matches

    key = [define(var) for var in (*jaxpr.constvars, *jaxpr.invars)]
    for eqn in jaxpr.eqns:
        params = eqn.params
        is_jit = eqn.primitive is core.primitives.jit_p  # JAX itself fixes the rules inside a `jit`
        if eqn.primitive.name in CUSTOM_DERIVATIVES:
            params, custom = {"primal": params["call_jaxpr"]}, True
        inputs = tuple(map(use, eqn.invars))
        key.append((eqn.primitive, inputs, tuple(map(define, eqn.outvars)), parameter(tuple(params.items()))))
        sizes = [getattr(var.aval, "size", 0) for var in (*eqn.invars, *eqn.outvars)]
        widest = max([widest, *sizes[len(inputs) :]])
        work += math.inf if any(word in eqn.primitive.name for word in OPEN_ENDED) else sum(sizes)
    return Fingerprint((*key, *map(use, jaxpr.outvars)), widest, work, custom)


def digest(value: Any) -> Hashable:
    """A short stand-in for the contents of an array."""
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and is_key(value):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    raw = np.asarray(value).tobytes()
    return raw if len(raw) <= 32 else hashlib.blake2b(raw).digest()

"""Keys that are equal when two jaxprs compute the same thing, and have the same derivatives."""

import hashlib
import itertools
import math
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxopt2.core.tree import is_key

CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
OPEN_ENDED = ("while", "callback", "ffi")
JAXPRS = (core.Jaxpr, core.ClosedJaxpr)
HIGHEST_ORDER = 3
MOST_ARGUMENTS = 3  # of a rule that is traced for every subset of them


class Fingerprint(NamedTuple):
    key: Hashable
    widest: int  # elements in the largest intermediate array
    work: float  # a rough count of operations; infinite for a loop or callback of unknown length
    rules: tuple[Any, ...]  # what `key` leaves out: see `rules_key`


# `jit` hands out the same inner jaxpr on every trace, so each is walked once.
_inner: weakref.WeakKeyDictionary[Any, tuple[Fingerprint, object]] = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: Any) -> Fingerprint:
    """Describe the operations, shapes and literals of a jaxpr, but not the values of its constants."""
    numbers: dict[Any, int] = {}
    widest, work, rules = 0, 0.0, list[Any]()

    def define(var: Any) -> Hashable:
        numbers[var] = len(numbers)
        return var.aval

    def use(atom: Any) -> Hashable:
        return (atom.aval, digest(atom.val)) if isinstance(atom, core.Literal) else numbers[atom]

    def parameter(value: Any) -> Hashable:
        nonlocal widest, work
        if isinstance(value, JAXPRS):
            if value not in _inner:
                _inner[value] = with_constants(value), object()
            found, identity = _inner[value]
            widest, work = max(widest, found.widest), work + params.get("length", 1) * found.work
            if found.rules and not is_custom:
                rules.extend([identity] if eqn.primitive is core.primitives.jit_p else found.rules)
            return found.key
        if isinstance(value, tuple | list):
            return tuple(map(parameter, value))
        if isinstance(value, np.ndarray | jax.Array):
            return digest(value)
        return value if isinstance(value, Hashable) else object()  # an unknown kind never matches

    key = [define(var) for var in (*jaxpr.constvars, *jaxpr.invars)]
    for eqn in jaxpr.eqns:
        params, is_custom = eqn.params, eqn.primitive.name in CUSTOM_DERIVATIVES
        if is_custom:
            params = {"primal": params["call_jaxpr"]}
            rules.append(eqn)
        inputs, outputs = tuple(map(use, eqn.invars)), tuple(map(define, eqn.outvars))
        key.append((eqn.primitive, eqn.ctx, inputs, outputs, parameter(tuple(params.items()))))
        sizes = [getattr(var.aval, "size", 0) for var in (*eqn.invars, *eqn.outvars)]
        widest = max([widest, *sizes[len(inputs) :]])
        work += math.inf if any(word in eqn.primitive.name for word in OPEN_ENDED) else sum(sizes)
    return Fingerprint((*key, *map(use, jaxpr.outvars)), widest, work, tuple(rules))


def with_constants(closed: Any) -> Fingerprint:
    found = fingerprint(getattr(closed, "jaxpr", closed))
    return found._replace(key=(found.key, *map(digest, getattr(closed, "consts", ()))))


def rules_key(found: Fingerprint, any_order: bool, path: tuple[Hashable, ...] = ()) -> Hashable:
    """Describe the custom derivative rules, which are Python functions, by the programs that they trace to.

    Those have rules of their own, which are followed until they repeat. If they never do, a caller that may
    take derivatives of `any_order` gets a key that matches nothing. A `jit` with rules inside stands for
    itself, as it does in JAX's own caches.
    """

    def expanded(rule: Any) -> Hashable:
        if not isinstance(rule, core.JaxprEqn):
            return rule
        try:
            programs = [with_constants(_derivative(rule, moving)) for moving in _movable(rule)]
        except Exception:  # it may still serve for fewer of its arguments, or never be called
            return object()
        if (key := tuple(program.key for program in programs)) in path:
            return path.index(key)
        if len(path) < HIGHEST_ORDER:
            return key, *(rules_key(program, any_order, (*path, key)) for program in programs)
        return object() if any_order else key

    return tuple(map(expanded, found.rules))


def _is_float(var: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.inexact)


def _movable(eqn: Any) -> list[tuple[int, ...]]:
    """The sets of differentiated arguments that a rule can tell apart."""
    floats = tuple(i for i, var in enumerate(eqn.invars) if i >= eqn.params["num_consts"] and _is_float(var))
    if not eqn.params["symbolic_zeros"]:
        return [floats]
    if len(floats) > MOST_ARGUMENTS:
        raise OverflowError("too many to trace")
    return [subset for size in range(len(floats)) for subset in itertools.combinations(floats, size + 1)]


def _derivative(eqn: Any, moving: tuple[int, ...]) -> Any:
    """The jaxpr of a custom rule, for these arguments."""

    def derivative(inputs: list[Any], tangents: list[Any], cotangents: list[Any]) -> Any:
        def call(values: list[Any]) -> list[Any]:
            given = (dict(enumerate(inputs)) | dict(zip(moving, values))).values()
            outputs = eqn.primitive.bind(*given, **eqn.primitive.get_bind_params(eqn.params))
            return [output for output, var in zip(outputs, eqn.outvars) if _is_float(var)]

        point = [inputs[i] for i in moving]
        if eqn.primitive.name == "custom_jvp_call":
            return jax.jvp(call, (point,), (tangents,))
        outputs, pull_back = jax.vjp(call, point)
        return outputs, pull_back(cotangents)

    inputs, outputs = [var.aval for var in eqn.invars], [var.aval for var in eqn.outvars if _is_float(var)]
    return jax.make_jaxpr(derivative)(inputs, [inputs[i] for i in moving], outputs)


def digest(value: Any) -> Hashable:
    """A short stand-in for the contents of an array."""
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and is_key(value):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    raw = np.asarray(value).tobytes()
    return raw if len(raw) <= 32 else hashlib.blake2b(raw).digest()

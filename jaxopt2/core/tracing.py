"""Turn users' functions into pytrees that are safe to key compiled code on.

A cache keyed on a function's identity returns the old answer once a value that the function closes
over changes, and keeps its arrays alive. So a user's function is traced afresh on every call. Its
constants become leaves, and its operations become a static `Code` that equal traces share.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend import core

from jaxopt2.core import backend, checks, settings, sharding
from jaxopt2.core.fingerprint import fingerprint, rules_key
from jaxopt2.core.node import Node, static
from jaxopt2.core.tree import PyTree

with jax.core.eval_context():
    _UNTRACED = core.get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `grad`, `vmap` or another transformation."""
    return bool(core.get_opaque_trace_state() != _UNTRACED)


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_numeric(tree: PyTree) -> bool:
    """Whether the tree can be an argument of compiled code."""
    return all(isinstance(leaf, jax.Array) or core.valid_jaxtype(leaf) for leaf in jax.tree.leaves(tree))


class Foreign(Node):
    """A user's callable inside one of our pytrees. If it is itself a pytree of arrays, they stay leaves."""

    arrays: Any
    function: Any = static()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.arrays if self.function is None else self.function)(*args, **kwargs)


def foreign(value: Any) -> Any:
    """Wrap a callable so that it can be a field of a `Node`. Anything else is returned as it is."""
    if not callable(value) or isinstance(value, Node):
        return value
    if is_numeric(value):
        return Foreign(value, None)
    return Foreign(None, value)


def _is_foreign(node: Any) -> bool:
    subclassed = isinstance(node, Node) and not type(node).__module__.startswith("jaxopt2.")
    return subclassed or isinstance(node, Foreign)


class Code:
    """The operations of a traced function. Equal traces share one instance."""

    key: Hashable = None
    jaxpr: Any = None  # takes the constants, then the arguments
    output: PyTree = None  # shapes and dtypes
    widest: int = 0
    work: float = 0


@functools.lru_cache(maxsize=256)
def _code(key: Hashable) -> Code:
    return Code()


class Traced(Node):
    """A function fixed at given argument shapes, with everything that it closed over as leaves."""

    constants: list[Any]
    code: Code = static()

    def __call__(self, *args: PyTree) -> PyTree:
        flat = jax.core.eval_jaxpr(self.code.jaxpr, (), *self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.code.output), flat)


def trace(function: Callable[..., PyTree], *args: PyTree) -> Traced:
    """Trace `function` now, on arguments shaped like `args`."""
    held, structure = jax.tree.flatten(foreign(function))
    held = list(map(sharding.automatic, held))

    def call(held: list[Any], *args: PyTree) -> PyTree:  # new each time, because `make_jaxpr` caches too
        return jax.tree.unflatten(structure, held)(*args)

    with jax.default_matmul_precision(backend.precision()):
        closed, output = jax.make_jaxpr(call, return_shape=True)(held, *args)
        if (mesh := sharding.explicit_mesh((closed.consts, held))) is not None:
            placed = lambda held, *args: call(held, *sharding.replicated(args, mesh))
            closed, output = jax.make_jaxpr(placed, return_shape=True)(held, *args)
    constants = [*closed.consts, *held]

    def evaluate(constants: list[Any], *args: PyTree) -> list[Any]:
        n = len(closed.consts)
        return jax.core.eval_jaxpr(closed.jaxpr, constants[:n], *constants[n:], *jax.tree.leaves(args))

    found = fingerprint(closed.jaxpr)
    with settings.own():
        rules = rules_key(found, any_order=is_tracing())
        key = found.key, rules, jax.tree.structure((args, output))
        code = _code((key, settings.key()))
        # Traced once more, to a jaxpr that holds no arrays. An old one's rules may have changed since.
        if code.jaxpr is None or any(isinstance(rule, core.JaxprEqn) for rule in found.rules):
            code.key, code.output, code.widest, code.work = key, output, found.widest, found.work
            code.jaxpr = jax.make_jaxpr(evaluate)(constants, *args).jaxpr
    return Traced(constants, code)


def trace_loss(name: str, function: Any, params: PyTree, *inputs: PyTree) -> Traced:
    """Trace the argument `name`, which must be a real scalar function of `params` and `inputs`."""
    checks.function(name, function)
    with checks.evaluating(name, params):
        traced = trace(function, params, *inputs)
    checks.real_scalar_output(name, traced.code.output)
    return traced


def optional_function(name: str, value: Any) -> Any:
    return None if value is None else foreign(checks.function(name, value))


def holds_foreign_code(tree: PyTree) -> bool:
    return any(map(_is_foreign, jax.tree.leaves(tree, is_leaf=_is_foreign)))

"""Which derivatives JAX can take: a `while_loop` has no reverse one, and a `custom_vjp` no forward one."""

import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxopt2.core.dataflow import equations
from jaxopt2.core.flat import Modes
from jaxopt2.core.tracing import Code, Traced

RESTRICTING = ("while", "custom_vjp", "callback", "ffi")

_known: weakref.WeakKeyDictionary[Code, Modes] = weakref.WeakKeyDictionary()


def modes_of(function: Traced, leaves: int) -> Modes:
    """Of its first output, in the first `leaves` of its arguments."""
    if function.code not in _known:
        _known[function.code] = _tried(function.code.jaxpr, len(function.constants), leaves)
    return _known[function.code]


def _tried(jaxpr: Any, first: int, leaves: int) -> Modes:
    if not any(word in eqn.primitive.name for eqn in equations(jaxpr) for word in RESTRICTING):
        return Modes()

    def works(derivative: Callable[[Any, Any], Any]) -> bool:
        def call(*inputs: Any) -> Any:
            value = lambda x: jax.core.eval_jaxpr(jaxpr, (), *inputs[:first], *x, *inputs[first + leaves :])[
                0
            ]
            return derivative(value, inputs[first : first + leaves])

        try:
            traced = jax.make_jaxpr(call)(*(var.aval for var in jaxpr.invars))
        except (TypeError, ValueError, NotImplementedError):
            return False
        # A custom_vjp in forward mode leaves this, which fails only when run.
        return all(eqn.primitive.name != "custom_lin" for eqn in equations(traced))

    if works(lambda f, x: jax.jvp(jax.grad(f), (x,), (x,))):
        return Modes()
    reverse = works(lambda f, x: jax.grad(f)(x)) or not works(lambda f, x: jax.jvp(f, (x,), (x,)))
    return Modes(reverse, not reverse and works(lambda f, x: jax.jvp(jax.jacfwd(f), (x,), (x,))))

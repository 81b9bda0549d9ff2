"""Run a function in float64 from its float32 trace, under any transformation and without enabling x64.

The trace holds every random draw, loop carry and derivative rule as the user's own dtypes made them. It is widened
only when it is lowered, since JAX's batching and lowering rules cut float64 back to float32 unless x64 is on.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir

from jaxopt2.core.dataflow import equations
from jaxopt2.core.fingerprint import CUSTOM_DERIVATIVES, JAXPRS
from jaxopt2.core.tree import PyTree

CALLS = (*CUSTOM_DERIVATIVES, "jit", "closed_call", "checkpoint", "remat2", "widely")
FOREIGN = ("callback", "ffi", "custom_call", "pallas")  # code that is fixed at its dtypes
ON_BITS = ("bitcast_convert_type", "nextafter", "random_gamma")  # in float64 these would mean something else
DOUBLE_EPS = float(np.finfo(np.float64).eps)


def widely(function: Callable[..., PyTree], eps: float, *args: PyTree) -> PyTree:
    """`function(precision, *args)`, computed in float64 and rounded to the dtypes that it would have had.

    `precision` is float64's eps, or the given `eps` if some part cannot be widened. There are no derivatives.
    """
    if eps <= DOUBLE_EPS:
        return function(np.float32(eps), *args)
    closed, output = jax.make_jaxpr(function, return_shape=True)(np.float32(eps), *args)
    consts, jaxpr = _opened(closed)
    is_whole = not any(_is_foreign(eqn) and eqn.outvars for eqn in equations(jaxpr))
    best = np.float32(DOUBLE_EPS if is_whole else eps)
    precision = jax.lax.platform_dependent(
        cpu=lambda: best, cuda=lambda: best, default=lambda: np.float32(eps)
    )
    found = _widely.bind(*consts, precision, *jax.tree.leaves(args), jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(output), found)


def _opened(closed: Any) -> tuple[list[Any], Any]:
    """Its constants, and a jaxpr of basic operations that takes them first."""
    jaxpr, consts = closed.jaxpr, closed.consts
    if jaxpr.is_high:
        basic = jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr)).trace(consts, *closed.in_avals).lojax
        more, jaxpr = _opened(basic.jaxpr)
        return [*more, *consts], jaxpr
    return consts, jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])


def _narrow(*inputs: Any, jaxpr: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, (), *inputs)


def _batched(inputs: Any, axes: Any, *, jaxpr: Any) -> tuple[list[Any], list[int]]:
    closed = jax.make_jaxpr(jax.vmap(functools.partial(_narrow, jaxpr=jaxpr), tuple(axes)))(*inputs)
    consts, batched = _opened(closed)
    return _widely.bind(*consts, *inputs, jaxpr=batched), [0] * len(jaxpr.outvars)


def _lowered(context: Any, *inputs: Any, jaxpr: Any) -> Any:
    def run(*inputs: Any) -> list[Any]:
        return [a.astype(var.aval.dtype) for a, var in zip(_evaluate(jaxpr, (), *inputs), jaxpr.outvars)]

    with jax.enable_x64():
        return mlir.lower_fun(run)(context, *inputs)


_widely = core.Primitive("widely")
_widely.multiple_results = True
_widely.def_impl(lambda *inputs, jaxpr: jax.jit(functools.partial(_widely.bind, jaxpr=jaxpr))(*inputs))
_widely.def_effectful_abstract_eval(lambda *_, jaxpr: ([var.aval for var in jaxpr.outvars], jaxpr.effects))
batching.primitive_batchers[_widely] = _batched
mlir.register_lowering(_widely, mlir.lower_fun(_narrow))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_widely, _lowered, _platform)


def _is_foreign(eqn: Any) -> bool:
    return any(word in eqn.primitive.name for word in FOREIGN)


def _wide_dtype(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _wide(value: Any, var: Any) -> Any:
    dtype = getattr(var.aval, "dtype", None)
    return (
        value
        if dtype is None or not jnp.issubdtype(dtype, jnp.inexact)
        else jnp.asarray(value, _wide_dtype(dtype))
    )


def _wide_parameter(value: Any) -> Any:
    if isinstance(value, JAXPRS):
        jaxpr, consts = getattr(value, "jaxpr", value), getattr(value, "consts", ())
        narrow: list[Any] = [var.aval for var in jaxpr.invars]
        avals = [aval.update(dtype=_wide_dtype(aval.dtype)) for aval in narrow]
        closed = jax.make_jaxpr(lambda *inputs: _evaluate(jaxpr, consts, *inputs))(*avals)
        return closed if isinstance(value, core.ClosedJaxpr) else closed.jaxpr
    if isinstance(value, tuple) and any(isinstance(part, JAXPRS) for part in value):
        parts = list(map(_wide_parameter, value))
        return tuple(parts) if type(value) is tuple else type(value)(*parts)
    return _wide_dtype(value) if isinstance(value, np.dtype) else value


def _evaluate(jaxpr: Any, consts: Any, *inputs: Any) -> list[Any]:
    variables = (*jaxpr.constvars, *jaxpr.invars)
    known = {var: _wide(value, var) for var, value in zip(variables, (*consts, *inputs))}

    def read(atom: Any) -> Any:
        if not isinstance(atom, core.Literal):
            return known[atom]
        aval: Any = atom.aval
        return np.asarray(atom.val, aval.dtype).astype(_wide_dtype(aval.dtype))

    for eqn in jaxpr.eqns:
        primitive, operands, params = eqn.primitive, list(map(read, eqn.invars)), eqn.params
        if primitive.name in CALLS:
            inner = params.get("call_jaxpr") or params["jaxpr"]
            outputs = _evaluate(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), *operands)
        else:
            if _is_foreign(eqn) or primitive.name in ON_BITS:
                operands = [a.astype(var.aval.dtype) for a, var in zip(operands, eqn.invars)]
            else:
                params = {name: _wide_parameter(value) for name, value in params.items()}
            with eqn.ctx.manager:
                outputs = primitive.bind(*operands, **primitive.get_bind_params(params))
            outputs = outputs if primitive.multiple_results else [outputs]
        known.update((var, _wide(value, var)) for var, value in zip(eqn.outvars, outputs))
    return list(map(read, jaxpr.outvars))

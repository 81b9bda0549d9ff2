"""Minimise a function of one variable, by finding a zero of its derivative h.

All three take `args`, `tol` (on |h|; by default they go on to rounding), `max_steps` and `history`, and
return a `Result`. They work under `jit`, `vmap` and `grad`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import arrays, checks, loops
from jaxopt2.core.cache import Jitted
from jaxopt2.core.status import Status
from jaxopt2.core.tracing import Traced, is_tracing, trace_loss
from jaxopt2.core.tree import Array
from jaxopt2.solve.result import History, Result

__all__ = ["bisection", "newton", "secant"]


class Search(NamedTuple):
    x: Array
    slope: Array  # h(x)
    other: Array  # the far end of the bracket, or the point before
    other_slope: Array


def _bisect(h: Callable, s: Search) -> Search:
    middle = s.x / 2 + s.other / 2
    slope = h(middle)
    same_side = (slope > 0) == (s.slope > 0)
    return Search(
        middle, slope, jnp.where(same_side, s.other, s.x), jnp.where(same_side, s.other_slope, s.slope)
    )


def _secant(h: Callable, s: Search) -> Search:
    x = s.x - s.slope * ((s.x - s.other) / (s.slope - s.other_slope))
    return Search(x, h(x), s.x, s.slope)


def _newton(h: Callable, s: Search) -> Search:
    x = s.x - s.slope / jax.jvp(h, (s.x,), (jnp.ones_like(s.x),))[1]
    return Search(x, h(x), s.x, s.slope)


# The relative step at which each has reached rounding level is eps to this power.
LAST_STEP = {_bisect: 1.0, _secant: 2 / 3, _newton: 1 / 2}


def _verdict(h: Callable, end: Search, nearby: Array, tol: Any, going: Array) -> Array:
    """The slopes just beside the last point say whether it is a minimum."""
    left, right, size = h(end.x - nearby), h(end.x + nearby), jnp.abs(end.slope)
    is_met = size <= (0 if tol is None else tol)
    located = (left < right) & ((left <= 0) & (right >= 0) if tol is None else is_met)
    stationary = (
        is_met | ((left >= 0) & (right <= 0)) | (size <= jnp.minimum(jnp.abs(left), jnp.abs(right)) / 10)
    )
    return jnp.select(
        [located, going, stationary],
        [Status.CONVERGED, Status.MAX_STEPS, Status.NOT_A_MINIMUM],
        Status.STALLED,
    )


def _implicit(inputs: tuple[Traced, Array, Array]) -> Array:
    """The solution, with the derivatives that h = 0 implies."""
    fun, x, status = inputs

    def divide(linear: Callable, b: Array) -> Array:
        curvature = linear(jnp.ones_like(b))
        return b * jnp.where((status == Status.CONVERGED) & (curvature > 0), 1 / curvature, jnp.nan)

    return jax.lax.custom_root(jax.grad(fun), x, lambda _, x: x, divide)


@Jitted
def _solve(
    fun: Traced, x: Array, other: Array, tol: Any, *, step: Callable, max_steps: int, history: bool
) -> Result:
    fixed, (x, other, tol) = jax.lax.stop_gradient(fun), jax.lax.stop_gradient((x, other, tol))
    h, eps = jax.grad(fixed), float(jnp.finfo(x.dtype).eps)
    reach = jnp.maximum(jnp.abs(x), jnp.abs(other))
    scale = lambda x: jnp.maximum(jnp.abs(x), eps ** (1 / 3) * jnp.where(reach > 0, jnp.minimum(reach, 1), 1))
    is_met = lambda s: jnp.abs(s.slope) <= (0 if tol is None else tol)

    first = start = Search(x, h(x), other, h(other))
    usable = (
        jnp.isfinite(x)
        if step is not _bisect
        else (start.slope * jnp.sign(x - other) >= 0) & (start.other_slope * jnp.sign(x - other) <= 0)
    )
    if step is _bisect:  # an end where h is 0 may be a maximum, so it counts as lying on its own side
        first = start._replace(slope=jnp.where(start.slope == 0, jnp.sign(x - other) * jnp.inf, start.slope))
    path: Any = jnp.full(max_steps + 2, jnp.nan, x.dtype) if history else None
    offset = int(step is _secant)  # its history begins with both starts
    path = path if path is None else path.at[0].set(other).at[offset].set(x)

    def turn(carry: tuple[Search, Array, Array, Any]) -> tuple[Search, Array, Array, Any]:
        s, steps, _, path = carry
        new = step(h, s)
        moved = jnp.isfinite(new.x) & ~jnp.isnan(new.slope)
        going = moved & ~is_met(new) & (jnp.abs(new.x - s.x) > eps ** LAST_STEP[step] * scale(new.x))
        path = path if path is None else path.at[steps + 1 + offset].set(jnp.where(moved, new.x, jnp.nan))
        return jax.tree.map(lambda a, b: jnp.where(moved, a, b), new, s), steps + moved, going, path

    carry = (first, jnp.int32(0), usable & ~is_met(first), path)
    end, steps, going, path = jax.lax.while_loop(lambda c: c[2] & (c[1] < max_steps), turn, carry)

    verdict = _verdict(h, end, 30 * eps**0.5 * scale(end.x), tol, going)
    if step is _bisect:  # a slope that grew as the bracket shrank is a pole's
        steepest = jnp.maximum(jnp.abs(start.slope), jnp.abs(start.other_slope))
        beside = jnp.abs(h(end.x + 30 * eps**0.5 * scale(end.x)))
        verdict = jnp.where(
            jnp.abs(end.slope) > jnp.maximum(1e3 * steepest, 10 * beside), Status.UNBOUNDED, verdict
        )
    verdict = jnp.where(jnp.isfinite(fixed(end.x) + end.slope), verdict, Status.NON_FINITE)
    status = jnp.int32(
        jnp.where(usable | jnp.isnan(start.slope + start.other_slope), verdict, Status.BAD_BRACKET)
    )

    x = loops.differentiated_as(lambda inputs: inputs[1], _implicit)((fun, end.x, status))
    if path is not None:
        values, slopes = jax.vmap(jax.value_and_grad(fixed))(path := path[: max_steps + 1 + offset])
        path = History(path, values, jnp.abs(slopes), jnp.abs(jnp.diff(path, prepend=path[0])))
    return Result(x, *jax.value_and_grad(fun)(x), status, steps, steps + 5, None, path)


def _minimize(
    step: Callable,
    fun: Any,
    points: dict[str, Any],
    *,
    args: Any = (),
    tol: Any = None,
    max_steps: int = 200,
    history: bool = False,
) -> Result:
    ends = [arrays.as_array(name, value, inexact=True) for name, value in points.items()]
    for name, end in zip(points, ends):
        checks.real(name, end)
        if end.ndim:
            raise ValueError(f"{name} must be a scalar, got shape {end.shape}: use jax.vmap for many solves")
    typed = [end.dtype for value, end in zip(points.values(), ends) if not isinstance(value, int | float)]
    dtype = max(typed or [ends[0].dtype], key=lambda dtype: dtype.itemsize)
    other, x, extra = ends[0].astype(dtype), ends[-1].astype(dtype), arrays.as_arguments(args)
    checks.function("fun", fun)
    traced = trace_loss("fun", lambda x: fun(x, *extra), x)
    tol = None if tol is None else checks.number("tol", tol, 0)
    max_steps = checks.count("max_steps", max_steps, minimum=0)
    result = _solve(traced, x, other, tol, step=step, max_steps=max_steps, history=bool(history))
    if history and not is_tracing():
        entries = int(result.steps) + 1 + (step is _secant)
        return result.replace(history=jax.tree.map(lambda a: a[:entries], result.history))
    return result


def bisection(fun: Callable[..., Array], a: Any, b: Any, **options: Any) -> Result:
    """Halve the interval from a to b, across which the derivative must change from negative to positive.

    >>> round(float(jo.scalar.bisection(lambda x: jnp.exp(x) - 2 * x, 0, 1).x), 5)
    0.69315
    """
    return _minimize(_bisect, fun, {"a": a, "b": b}, **options)


def secant(fun: Callable[..., Array], x0: Any, x1: Any, **options: Any) -> Result:
    """x ← x − h(x)(x − x′)/(h(x) − h(x′)), where x′ is the point before. Its order is 1.618.

    >>> round(float(jo.scalar.secant(lambda x: jnp.exp(x) - 2 * x, 0, 1).x), 5)
    0.69315
    """
    return _minimize(_secant, fun, {"x0": x0, "x1": x1}, **options)


def newton(fun: Callable[..., Array], x0: Any, **options: Any) -> Result:
    """x ← x − h(x)/h′(x). Its order is 2. It finds any stationary point, and says if that is no minimum.

    >>> jo.Status(int(jo.scalar.newton(jnp.cos, 0.1).status)).name
    'NOT_A_MINIMUM'
    """
    return _minimize(_newton, fun, {"x0": x0}, **options)

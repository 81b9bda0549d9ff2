"""Proximal gradient: ISTA, and FISTA with adaptive restart."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import loops, tree
from jaxopt2.core.box import Box
from jaxopt2.core.cache import Jitted
from jaxopt2.core.conventions import map_tracked
from jaxopt2.core.flat import Layout, Objective, Point, dot, largest
from jaxopt2.core.node import static
from jaxopt2.core.rule import Optimizer, need_params
from jaxopt2.core.tracing import optional_function
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.descent.method import first_units, run_update
from jaxopt2.descent.proximal import proximal_optimality, proximal_residual
from jaxopt2.descent.stepper import Mode, Move, Optimality, Solvable, Stepper
from jaxopt2.prox import Prox, as_prox
from jaxopt2.schedules import Rate, as_rate, rate_at, traced_rate

MAX_BACKTRACKS = 60


class Pace(NamedTuple):
    rate: Array  # 0 until the first step finds a scale
    inertia: Array  # FISTA's t
    updates: Array


class ProximalGradientState(NamedTuple):
    """If the params are not where the last update `aimed`, a later link of a chain has moved the point too."""

    point: PyTree  # the last output of prox, exact zeros and all; params are the look-ahead
    pace: Pace
    aimed: PyTree
    rounding: Array  # how far they may miss without that
    share: Array  # the point's part of a miss

    def iterate(self, params: PyTree) -> PyTree:
        def moved(y: Array, point: Array, aimed: Array) -> Array:
            return jnp.where(jnp.abs(y - aimed) > self.rounding, point + self.share * (y - aimed), point)

        return map_tracked(moved, params, self.point, self.aimed)


class ProximalGradient(Solvable):
    prox: Prox
    learning_rate: Rate | None
    value_fn: Any
    accelerate: bool = static()

    def first_pace(self, dtype: Any) -> Pace:
        return Pace(jnp.zeros((), dtype), jnp.ones((), dtype), jnp.int32(0))

    def rate(self, pace: Pace, at: Point) -> Array:
        if self.learning_rate is not None:
            return jnp.asarray(rate_at(self.learning_rate, pace.updates), at.x.dtype)
        guess = lambda: 100 * first_units(at.x, at.grad, jnp.ones_like(at.x))[0] ** 2
        return jax.lax.cond(pace.rate > 0, lambda: pace.rate, guess)

    def backtrack(
        self, objective: Objective, at: Point, rate: Array, limit: int | None
    ) -> tuple[Point, Array, Array, Array]:
        """Shrink the rate until the curvature along the step is at most 1/rate.

        Returns the new point, the rate to try next, the number of trials, and whether one was accepted.
        """

        def attempt(carry: tuple[Point, Array, Array, Array]) -> tuple[Point, Array, Array, Array]:
            _, rate, trials, _ = carry
            new = objective.at(self.prox.apply(at.x - rate * at.grad, rate, objective.layout))
            step = new.x - at.x
            excess = (new.value - at.value - dot(at.grad, step)).astype(step.dtype)
            readable = excess > objective.eps**0.5 * jnp.abs(at.value)  # else the gradients show it better
            bend = jnp.where(
                readable,
                jnp.minimum(2 * excess, jnp.maximum(dot(new.grad - at.grad, step), excess)),
                dot(new.grad - at.grad, step),
            )
            squares = dot(step, step)
            load = rate * bend / jnp.where(squares > 0, squares, 1)  # the rate times the curvature
            accepted = load <= 1
            accepted &= jnp.isfinite(new.value + load)
            grown = jnp.where(squares == 0, 1, jnp.where(load < 0.01, 2, jnp.where(load < 0.8, 1.1, 1)))
            shrunk = jnp.where(
                jnp.isfinite(new.value + load), jnp.clip(0.8 / jnp.maximum(load, 1), 0.01, 0.7), 0.1
            )
            return new, rate * jnp.where(accepted, grown, shrunk).astype(rate.dtype), trials + 1, accepted

        trying = lambda carry: ~carry[3] & (carry[2] < MAX_BACKTRACKS)
        return loops.while_loop(trying, attempt, (at, rate, jnp.int32(0), jnp.bool_(False)), limit)

    def look_ahead(
        self, pace: Pace, old: Array, at: Array, new: Array, rate: Array
    ) -> tuple[Array, Pace, Array]:
        """Where to take the next gradient, the pace, and the momentum, which restarts when it opposes the step."""
        if not self.accelerate:
            return new, Pace(rate, pace.inertia, pace.updates + 1), 0
        before = jnp.where(dot(at - new, new - old) > 0, 1, pace.inertia)  # O'Donoghue and Candès
        inertia = (1 + jnp.sqrt(1 + 4 * before**2)) / 2
        momentum = (before - 1) / inertia
        return new + momentum * (new - old), Pace(rate, inertia, pace.updates + 1), momentum

    def init(self, params: PyTree) -> ProximalGradientState:
        point, pace = self.prox(params, 0.0), self.first_pace(Layout.of(params).dtype)
        return ProximalGradientState(
            point, pace, tree.zeros_like(point), *tree.zeros_like((pace.rate, pace.rate))
        )

    def update(
        self, grads: PyTree, state: Any, params: PyTree, *, value: Any = None, value_fn: Any = None, **_: Any
    ) -> Any:
        need_params(params, "proximal_gradient")
        if self.learning_rate is not None:
            return _moved(self, None, grads, state, params, None)
        function = self.value_fn if value_fn is None else value_fn
        return run_update(_update, self.replace(value_fn=None), function, grads, state, params, value)

    def for_solving(self, params: PyTree, box: Box | None) -> "ProximalGradient":
        prox = self.prox if box is None else self.prox.within(box, params)
        rate = traced_rate(self.learning_rate)
        return self.replace(prox=prox.traced(params), learning_rate=rate, value_fn=None)

    def stepper(self, layout: Layout, mode: Mode = Mode.SINGLE) -> Stepper:
        return ProximalSteps(mode, self, layout)


def _moved(
    rule: ProximalGradient, objective: Any, grads: PyTree, state: Any, params: PyTree, value: Any
) -> Any:
    layout = Layout.of(params)
    x, old = layout.ravel(params), layout.ravel(state.iterate(params))
    at = Point(x, None, layout.ravel(grads))
    if objective is None:
        rate = rule.rate(state.pace, at)
        new = rule.prox.apply(x - rate * at.grad, rate, layout)
    else:
        at = at._replace(value=objective(x) if value is None else jnp.asarray(value, objective.dtype))
        found, rate, _, accepted = rule.backtrack(objective, at, rule.rate(state.pace, at), None)
        new, rate = jnp.where(accepted, found.x, old), jnp.where(accepted, rate, 0)
    ahead, pace, momentum = rule.look_ahead(state.pace, old, x, new, rate)
    # `simulate` adds updates to a point some steps old, so an earlier size is forgotten only slowly.
    rounding = jnp.maximum(0.9 * state.rounding, 4 * layout.eps * (largest(x) + largest(ahead)))
    share = jnp.asarray(1 / (1 + momentum), x.dtype)
    state = ProximalGradientState(layout.unravel(new), pace, layout.unravel(ahead), rounding, share)
    return layout.unravel(ahead - x), state


_update = Jitted(_moved)


class Ahead(NamedTuple):
    x: Array
    pace: Pace


class ProximalSteps(Stepper):
    """Its points have the penalised value and the gradient of the smooth part."""

    rule: ProximalGradient
    layout: Layout = static()

    def feasible(self, x: Array) -> Array:
        return self.rule.prox.apply(x, jnp.zeros((), x.dtype), self.layout)

    def penalised(self, point: Point) -> Point:
        return point._replace(
            value=point.value + self.rule.prox.measure(point.x, self.layout).astype(point.value.dtype)
        )

    def evaluate(self, objective: Objective, x: Array) -> Point:
        return self.penalised(objective.at(x))

    def start(self, objective: Objective, point: Point) -> Ahead:
        pace = self.rule.first_pace(point.x.dtype)
        return Ahead(point.x, pace._replace(rate=self.rule.rate(pace, point)))

    def restart(self, point: Point, state: Ahead, units: Array, mask: Array) -> Ahead:
        return tree.select(
            mask, Ahead(point.x, state.pace._replace(inertia=jnp.ones_like(state.pace.inertia))), state
        )

    def trip(self, objective: Objective, point: Point, state: Ahead, active: Array, lockstep: bool) -> Move:
        rule, smooth = (
            self.rule,
            point._replace(value=point.value - self.penalised(point._replace(value=0 * point.value)).value),
        )
        at = objective.at(state.x) if rule.accelerate else smooth
        at = tree.select(at.is_finite, at, smooth)  # the look-ahead may have left the function's domain
        if rule.learning_rate is None:
            limit = MAX_BACKTRACKS if self.mode is Mode.REVERSIBLE else None
            new, rate, trials, accepted = rule.backtrack(objective, at, state.pace.rate, limit)
        else:
            rate, trials, accepted = rule.rate(state.pace, at), 1, jnp.bool_(True)
            new = objective.at(rule.prox.apply(at.x - rate * at.grad, rate, self.layout))
        moved = self.penalised(new), Ahead(*rule.look_ahead(state.pace, point.x, at.x, new.x, rate)[:2])
        new, ahead = tree.select(active & accepted, moved, (point, state))
        return Move(
            new,
            ahead,
            active & accepted,
            active & ~accepted,
            active * (trials + rule.accelerate),
            state.pace.rate,
        )

    def residual(self, point: Point, state: Ahead) -> Array:
        return proximal_residual(self.rule.prox, self.layout, point, state.pace.rate)

    def optimality(self, point: Point, state: Ahead) -> Optimality:
        return proximal_optimality(self.rule.prox, self.layout, point, state.pace.rate)


def proximal_gradient(
    prox: Any, accelerate: bool = True, *, learning_rate: Rate | None = None, value_fn: Any = None
) -> Optimizer:
    """Minimise f + h by x ← prox(x − α∇f(x), α), where `prox` is the proximal operator of h.

    α comes from backtracking, unless a `learning_rate` is given, which also suits stochastic gradients.
    `accelerate` adds FISTA's momentum, with restarts: `params` then look ahead, and `jo.iterate` gives x.
    `minimize` reports f + h as the value, and the gradient of f.

    >>> lasso = jo.proximal_gradient(jo.prox.l1(1.0))
    >>> jo.minimize(lambda x: jnp.sum((x - jnp.array([2.0, 0.2])) ** 2), [1, 1], lasso).x.round(4).tolist()
    [1.5, 0.0]
    """
    rate = None if learning_rate is None else as_rate("learning_rate", learning_rate)
    function = optional_function("value_fn", value_fn)
    return ProximalGradient(as_prox(prox), rate, function, bool(accelerate)).optimizer()

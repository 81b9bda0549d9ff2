"""The proximal point method, or backward Euler, and its stochastic form, implicit SGD."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import checks, tree
from jaxopt2.core.box import Box
from jaxopt2.core.cache import Jitted
from jaxopt2.core.flat import Layout, Objective, Point, largest
from jaxopt2.core.linear import conjugate_gradient
from jaxopt2.core.node import static
from jaxopt2.core.rule import Optimizer, need_params
from jaxopt2.core.status import Status
from jaxopt2.core.tracing import foreign, optional_function
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.descent.line_search import wolfe
from jaxopt2.descent.loop import Solver
from jaxopt2.descent.method import LineSearch, run_update
from jaxopt2.descent.proximal import proximal_optimality, proximal_residual
from jaxopt2.descent.stepper import Mode, Move, Optimality, Solvable, Stepper
from jaxopt2.descent.stopping import Stopping
from jaxopt2.distances import Distance, Entropy
from jaxopt2.optimizers.bfgs import InverseBFGS
from jaxopt2.optimizers.lbfgs import LBFGS
from jaxopt2.prox import Prox, Simplex, as_prox
from jaxopt2.schedules import Rate, as_rate, rate_at, traced_rate

INNER_STEPS = 1000


class ProximalPointState(NamedTuple):
    updates: Array
    status: Array  # of the last inner solve


def _argmin(objective: Objective, start: Array) -> tuple[Array, Array, Array]:
    """The minimiser, with implicit derivatives; the status; and the evaluations."""

    def solve(_: Any, start: Array) -> tuple[Array, tuple[Array, Array]]:
        direction = InverseBFGS(True) if len(start) <= 32 else LBFGS(10)
        stepper, stopping = (
            LineSearch(Mode.SINGLE, direction, wolfe(), None),
            Stopping(None, jnp.inf, objective.eps),
        )
        solver = Solver(objective, stepper, stopping, INNER_STEPS)
        state = solver.advance(solver.init(start), INNER_STEPS)
        point, status = solver.outcome(state)
        return point.x, (status.astype("float32"), state.evaluations.astype("float32"))

    divide = lambda hessian, b: conjugate_gradient(hessian, b, 0.85)
    tangent_solve = lambda hessian, b: jax.lax.custom_linear_solve(hessian, b, divide, symmetric=True)
    x, counts = jax.lax.custom_root(lambda x: objective.at(x).grad, start, solve, tangent_solve, has_aux=True)
    return x, counts[0].astype("int32"), counts[1].astype("int32")


class ProximalPoint(Solvable):
    learning_rate: Rate
    distance: Distance
    prox: Prox | None
    value_fn: Any

    def step(self, objective: Objective, x: Array, grad: Array, rate: Array) -> tuple[Array, Array, Array]:
        """The next point, the inner status and the evaluations. Without an inner minimum, x stays."""

        def inner(w: Array) -> Array:
            u, distance = self.distance.locate(w, x, objective.layout)
            return jnp.asarray(rate * objective(u) + distance / 2, dtype)

        dtype = jnp.promote_types(objective.dtype, x.dtype)
        w, status, evaluations = _argmin(
            Objective(inner, Layout.of(x), dtype, objective.modes), self.distance.guess(x, -rate * grad)
        )
        new = jnp.where(_is_fatal(status), x, self.distance.locate(w, x, objective.layout)[0])
        if isinstance(self.distance, Entropy):  # the simplex is bounded: w only drifts where x is nearly 0
            status = jnp.where(status == Status.UNBOUNDED, Status.STALLED, status)
        return new, status, evaluations

    def init(self, params: PyTree) -> ProximalPointState:
        return ProximalPointState(jnp.int32(0), jnp.int32(Status.CONVERGED))

    def update(self, grads: PyTree, state: Any, params: PyTree, *, value_fn: Any = None, **_: Any) -> Any:
        need_params(params, "a proximal step")
        function, rate = (
            self.value_fn if value_fn is None else value_fn,
            rate_at(self.learning_rate, state.updates),
        )
        if self.prox is not None:
            new = self.prox(params, rate)
        elif (
            type(self.distance) is Distance
            and self.distance.function is None
            and getattr(function, "has_prox", False)
        ):
            new = function.prox(params, rate)
        else:
            return run_update(_update, self.replace(value_fn=None), function, grads, state, params, None)
        return tree.cast_like(tree.subtract(new, params), params), state._replace(updates=state.updates + 1)

    def for_solving(self, params: PyTree, box: Box | None) -> "ProximalPoint":
        self.refuse(box)
        rate = traced_rate(self.learning_rate)
        return ProximalPoint(rate, self.distance.traced(params), self.prox and self.prox.traced(params), None)

    def effort(self, size: int) -> float:
        return 50

    def stepper(self, layout: Layout, mode: Mode = Mode.SINGLE) -> Stepper:
        return (SimplexSteps if isinstance(self.distance, Entropy) else ProximalPointSteps)(
            mode, self, layout
        )


def _is_fatal(status: Array) -> Array:
    return (status == Status.UNBOUNDED) | (status == Status.NON_FINITE)


@Jitted
def _update(
    rule: ProximalPoint, objective: Objective, grads: PyTree, state: Any, params: PyTree, _: Any
) -> Any:
    layout = objective.layout
    x, rate = layout.ravel(params), jnp.asarray(rate_at(rule.learning_rate, state.updates), layout.dtype)
    new, status, _ = rule.step(objective, x, layout.ravel(grads), rate)
    return layout.unravel(new - x), ProximalPointState(state.updates + 1, status)


class ProximalPointSteps(Stepper):
    """With a given prox, the gradient of its points is that of Moreau's envelope, which always exists."""

    rule: ProximalPoint
    layout: Layout = static()

    def rate(self, updates: Array) -> Array:
        return jnp.asarray(rate_at(self.rule.learning_rate, updates), self.layout.dtype)

    def evaluate(self, objective: Objective, x: Array) -> Point:
        if self.rule.prox is None:
            return objective.at(x)
        rate = self.rate(jnp.int32(0))
        return Point(x, objective(x), (x - self.rule.prox.apply(x, rate, self.layout)) / rate)

    def start(self, objective: Objective, point: Point) -> ProximalPointState:
        return self.rule.init(None)

    def trip(self, objective: Objective, point: Point, state: Any, active: Array, lockstep: bool) -> Move:
        rate, status, evaluations = self.rate(state.updates), state.status, jnp.int32(0)
        if self.rule.prox is None:
            x, status, evaluations = self.rule.step(objective, point.x, point.grad, rate)
        else:
            x = self.rule.prox.apply(point.x, rate, self.layout)
        moved = self.evaluate(objective, x), ProximalPointState(state.updates + 1, status)
        new, state = tree.select(active, moved, (point, state))
        return Move(new, state, active, jnp.bool_(False), active * (evaluations + 1), rate)

    def fault(self, state: ProximalPointState) -> Array:
        unbounded = jnp.where(state.status == Status.UNBOUNDED, Status.INNER_UNBOUNDED, state.status)
        return jnp.where(_is_fatal(state.status), unbounded, Status.RUNNING)


class SimplexSteps(ProximalPointSteps):
    def feasible(self, x: Array) -> Array:
        x = jnp.where(x < 0, jnp.nan, x)
        return x / jnp.sum(x)

    def projection(self, point: Point) -> tuple[Prox, Layout, Point, Array]:
        size = largest(point.grad)
        return Simplex(1.0), self.layout, point, 1 / jnp.where(size > 0, size, 1)

    def residual(self, point: Point, state: Any) -> Array:
        return proximal_residual(*self.projection(point))

    def optimality(self, point: Point, state: Any) -> Optimality:
        return proximal_optimality(*self.projection(point))


def proximal_point(
    learning_rate: Rate, distance: Any = None, prox: Any = None, *, value_fn: Any = None
) -> Optimizer:
    """x ← the u that minimises f(u) + d(u, x) / 2η: a backward Euler step, stable for every η on convex f.

    The inner problem is solved by BFGS, and the state's `status` says how that ended. If f has a proximal
    operator, give it as `prox(x, η)`: f then needs no gradient. `distance` is d(u, x), by default ‖u − x‖²;
    see `jo.distances`.

    >>> float(jo.minimize(jnp.abs, 2.5, jo.proximal_point(1.0, prox=jo.prox.l1(1.0))).x)
    0.0
    """
    if prox is not None and distance is not None:
        raise ValueError("give distance or prox, not both: a prox has its own distance")
    if not isinstance(distance, Distance):
        distance = Distance(None if distance is None else foreign(checks.function("distance", distance)))
    function = optional_function("value_fn", value_fn)
    rate = as_rate("learning_rate", learning_rate)
    return ProximalPoint(rate, distance, None if prox is None else as_prox(prox), function).optimizer()


def implicit_sgd(learning_rate: Rate, *, value_fn: Any = None) -> Optimizer:
    """x⁺ = x − α∇g_i(x⁺): the proximal step on each minibatch, stable at any rate for a convex loss.

    On one row of a built-in regression the step is a one-dimensional equation, and nearly as cheap as SGD's.

    >>> problem = jo.problems.least_squares([[1.0], [1.0]], [0.0, 2.0])
    >>> bool(jo.simulate(problem, jo.implicit_sgd(1000.0), [0.0], steps=100, runs=10).diverged.any())
    False
    """
    return proximal_point(learning_rate, value_fn=value_fn)

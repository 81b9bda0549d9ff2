"""A line-search method: a direction rule and a step rule."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import checks, loops, tree
from jaxopt2.core.box import Box
from jaxopt2.core.cache import Jitted
from jaxopt2.core.flat import Layout, Objective, Point, dot, largest, length, smallest
from jaxopt2.core.modes import modes_of
from jaxopt2.core.node import Node
from jaxopt2.core.rule import Optimizer, need_params
from jaxopt2.core.tracing import optional_function, trace_loss
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.descent.line_search import (
    ACCEPTED,
    FAILED,
    MAX_TRIALS,
    SEARCHING,
    Search,
    StepRule,
    Trial,
    wolfe,
)
from jaxopt2.descent.stepper import Mode, Move, Solvable, Stepper

LABOURED = 40  # trials; a search that needs more has met a kink or noise


class Proposal(NamedTuple):
    direction: Array
    step: Array = 1.0  # the step that its scale suggests
    bend: Array = 0.0  # ½ dᵀHd where the Hessian is known to be indefinite, else 0


class Direction(Node):
    """A direction rule. Its memory holds what it has learnt about the curvature."""

    cheap = True  # to work out again after a rejected trial
    finds_saddles = False

    def init(self, x: Array) -> PyTree:
        raise NotImplementedError

    def effort(self, size: int) -> float:
        """Roughly how many gradients a direction costs."""
        return 1

    def sizes(self, x: Array) -> Array:
        """A guess at the variables' relative units, from the start."""
        return jnp.ones_like(x)

    def reset(self, memory: PyTree, units: Array, mask: Array) -> PyTree:
        """Where `mask` holds, start again from the inverse Hessian diag(units²)."""
        raise NotImplementedError

    def learn(self, memory: PyTree, s: Array, y: Array, grad: Array, mask: Array) -> PyTree:
        """Where `mask` holds, take in a step `s` that changed the gradient by `y`, to `grad`."""
        return memory

    def aim(self, memory: PyTree, grad: Array) -> PyTree:
        """Prepare for a gradient other than the one that `learn` last saw."""
        return memory

    def propose(self, memory: PyTree, objective: Objective, point: Point, box: Box | None) -> Proposal:
        raise NotImplementedError


class Line(NamedTuple):
    memory: PyTree
    first_value: Array
    saddle: Array  # the last direction met negative curvature
    search: Search | None  # kept between trips only in lockstep


def first_units(x: Array, grad: Array, sizes: Array) -> Array:
    """A multiple of `sizes`: the units in which a unit gradient step changes x by a hundredth.

    The first step is short because a long one may land on a plateau, and the search can always extend it.
    """
    or_one = lambda a: jnp.where(a > 0, a, 1)
    return sizes * jnp.sqrt(or_one(length(x / sizes)) / 100) / jnp.sqrt(or_one(length(grad * sizes)))


class LineSearch(Stepper):
    direction: Direction
    step_rule: StepRule
    box: Box | None

    stays_finite = True

    @property
    def monotone(self) -> bool:  # type: ignore[override]
        return self.step_rule.monotone

    def bounds(self) -> Box | None:
        return self.box

    def evaluate(self, objective: Objective, x: Array) -> Point:
        return objective.at(x) if self.box is None else self.box.tame(objective.at(x))

    def sees_saddle(self, state: Line) -> Array:
        return state.saddle

    def fresh(self, point: Point, memory: PyTree, mask: Array) -> PyTree:
        free = jnp.bool_(True) if self.box is None else ~self.box.blocked(point.x, point.grad)
        units = first_units(point.x, jnp.where(free, point.grad, 0), self.direction.sizes(point.x))
        return self.direction.reset(memory, units, mask)

    def start(self, objective: Objective, point: Point) -> Line:
        memory = self.fresh(point, self.direction.init(point.x), jnp.bool_(True))
        return Line(memory, point.value, jnp.bool_(self.direction.finds_saddles), None)

    def enter_lockstep(self, point: Point, state: Line) -> Line:
        idle = self.step_rule.start(point.value, jnp.zeros((), point.x.dtype), 1.0, jnp.inf)
        return state._replace(search=tree.strengthen(idle)) if self.direction.cheap else state

    def leave_lockstep(self, state: Line) -> Line:
        return state._replace(search=None)

    def restart(self, point: Point, state: Line, units: Array, mask: Array) -> Line:
        return state._replace(memory=self.direction.reset(state.memory, units, mask))

    def open(self, objective: Objective, point: Point, memory: PyTree) -> tuple[Array, Array, Search]:
        """The direction, whether it leaves a saddle, and the start of the search along it."""
        d, suggested, bend = self.direction.propose(memory, objective, point, self.box)
        limit = jnp.inf if self.box is None else smallest(self.box.reach(point.x, d))
        return (
            d,
            jnp.bool_(bend < 0),
            self.step_rule.start(point.value, dot(point.grad, d) + bend, suggested, limit),
        )

    def attempt(
        self, objective: Objective, point: Point, d: Array, first_value: Array, search: Search
    ) -> tuple[Point, Search]:
        """Evaluate the next trial, and let the step rule judge it."""
        eta, eps = search.step.astype(point.x.dtype), objective.eps
        x = point.x + eta * d if self.box is None else self.box.move(point.x, eta * d)
        measure = lambda x, d: (new := self.evaluate(objective, x), dot(new.grad, d))
        new, slope = measure(x, d)
        if self.mode is Mode.REVERSIBLE:  # a rejected NaN must not reach a derivative
            fixed = jax.lax.stop_gradient((new, slope))
            new, slope = jax.lax.cond(fixed[0].is_finite, lambda: measure(x, d), lambda: fixed)
        trial = tree.cast_like(Trial(search.step, new.value, slope), search.origin)
        noise = eps**0.75 * jnp.abs(point.value)

        def reconsider() -> Search:
            # A value that nearly cancels has the rounding error of its terms, which its fall so far suggests.
            stride = largest(jnp.where(d == 0, 0, eta * d / point.x))
            hidden = jnp.where(stride <= 30 * eps**0.5, eps**0.75 * jnp.abs(first_value - point.value), 0)
            judged = self.step_rule.observe(search, trial, noise + hidden, eps)
            # x cannot register the step.
            lost = (stride < objective.layout.eps / 4) & ~(judged.step > search.step)
            return judged._replace(verdict=jnp.where(lost, FAILED, judged.verdict))

        plain = self.step_rule.accepts(search, trial, noise, eps) & (
            (slope != search.origin.slope) | (new.value != point.value)
        )
        return new, jax.lax.cond(plain, search.accepted, reconsider)

    def search(
        self, objective: Objective, point: Point, d: Array, first_value: Array, search: Search
    ) -> tuple[Point, Search]:
        searching = lambda carry: carry[1].verdict == SEARCHING
        attempt = lambda carry: self.attempt(objective, point, d, first_value, carry[1])
        return loops.while_loop(
            searching, attempt, (point, search), MAX_TRIALS if self.mode is Mode.REVERSIBLE else None
        )

    def learn(self, memory: PyTree, old: Point, new: Point, accepted: Array) -> tuple[Point, PyTree]:
        new = tree.select(accepted, new, old)
        return new, self.direction.learn(memory, new.x - old.x, new.grad - old.grad, new.grad, accepted)

    def trip(self, objective: Objective, point: Point, state: Line, active: Array, lockstep: bool) -> Move:
        d, saddle, search = self.open(objective, point, state.memory)
        if state.search is not None:  # after a rejected trial, the unchanged memory gave the same direction
            search = tree.select(state.search.verdict == SEARCHING, state.search, search)
        search = search._replace(verdict=jnp.where(active, search.verdict, FAILED))
        if lockstep and state.search is not None:
            new, judged = self.attempt(objective, point, d, state.first_value, search)
            judged = tree.select(search.verdict == SEARCHING, judged, search)
        else:
            new, judged = self.search(objective, point, d, state.first_value, search)
        accepted = judged.verdict == ACCEPTED
        new, memory = self.learn(state.memory, point, new, accepted)
        failed = active & (judged.verdict == FAILED) | accepted & (judged.trials > LABOURED)
        line = Line(
            memory, state.first_value, jnp.where(active, saddle, state.saddle), state.search and judged
        )
        return Move(new, line, accepted, failed, judged.trials - search.trials, judged.step)


class LineSearchState(NamedTuple):
    memory: PyTree
    first_value: Array
    value: Array  # after the last update
    step_size: Array  # of the last update; 0 before the first, and after a search that found no step


class LineSearchMethod(Solvable):
    direction: Direction
    step_rule: StepRule
    box: Box | None
    value_fn: Any

    def for_solving(self, params: PyTree, box: Box | None) -> "LineSearchMethod":
        if self.box is None:
            self.refuse(box)
            return self.replace(value_fn=None)
        box = self.box if box is None else self.box.narrowed(box, params)
        box.check(params)
        return self.replace(value_fn=None, box=box)

    def effort(self, size: int) -> float:
        return self.direction.effort(size)

    def stepper(self, layout: Layout, mode: Mode = Mode.SINGLE) -> LineSearch:
        return LineSearch(mode, self.direction, self.step_rule, self.box and self.box.flat(layout))

    def init(self, params: PyTree) -> LineSearchState:
        checks.real("params", params)
        x = Layout.of(params).ravel(params)
        return LineSearchState(self.direction.init(x), *(jnp.zeros((), x.dtype) for _ in range(3)))

    def update(
        self,
        grads: PyTree,
        state: LineSearchState,
        params: PyTree,
        *,
        value: Any = None,
        value_fn: Any = None,
        **_: Any,
    ) -> tuple[PyTree, LineSearchState]:
        need_params(params, "a line-search method")
        function = self.value_fn if value_fn is None else value_fn
        return run_update(_update, self.replace(value_fn=None), function, grads, state, params, value)


def run_update(
    update: Any, rule: Any, function: Any, grads: PyTree, state: PyTree, params: PyTree, value: Any
) -> Any:
    """Call a jitted `update` with the objective traced, so that an eager loop compiles just once."""
    if function is None:
        raise ValueError("this method needs value_fn: give it to update or to the factory")
    traced = trace_loss("value_fn", function, params)
    layout = Layout.of(params)
    objective = Objective(traced, layout, traced.code.output.dtype, modes_of(traced, len(layout.shapes)))
    return update(rule, objective, grads, state, params, value)


@Jitted
def _update(
    method: LineSearchMethod,
    objective: Objective,
    grads: PyTree,
    state: LineSearchState,
    params: PyTree,
    value: Any,
) -> tuple[PyTree, LineSearchState]:
    layout = objective.layout
    stepper, given = method.stepper(layout), layout.ravel(params)
    box = stepper.box
    x = given if box is None else box.project(given)
    value = objective(x) if value is None else jnp.asarray(value, objective.dtype)
    point = Point(x, value, layout.ravel(grads))
    if box is not None:  # what the caller measured outside the box is of no use
        point = jax.lax.cond(
            jnp.all(x == given), lambda: box.tame(point), lambda: stepper.evaluate(objective, x)
        )

    anew = state.step_size == 0
    first_value = jnp.where(anew, point.value, state.first_value).astype(point.value.dtype)
    memory = method.direction.aim(stepper.fresh(point, state.memory, anew), point.grad)
    d, _, search = stepper.open(objective, point, memory)
    new, search = stepper.search(objective, point, d, first_value, search)
    accepted = search.verdict == ACCEPTED
    new, memory = stepper.learn(memory, point, new, accepted)
    moved = tree.cast_like(
        LineSearchState(memory, first_value, new.value, jnp.where(accepted, search.step, 0)), state
    )
    if box is None:
        return layout.unravel(new.x - given), moved
    parts = (layout.unravel(v) for v in (new.x, box.lower, box.upper))
    return jax.tree.map(update_within, params, *parts), moved


def update_within(x: Array, target: Array, lower: Array, upper: Array) -> Array:
    """target − x, nudged so that the rounded x + update is not outside the bounds."""
    update = target - x
    landed = jax.lax.optimization_barrier(x + update)
    inward = jnp.where(landed < lower, jnp.inf, jnp.where(landed > upper, -jnp.inf, update))
    return jnp.nextafter(update, inward.astype(update.dtype))


def line_search_method(
    direction: Direction, line_search: StepRule | None, value_fn: Any, box: Box | None = None
) -> Optimizer:
    rule = wolfe() if line_search is None else line_search
    if not isinstance(rule, StepRule):
        raise TypeError(f"line_search must be a rule such as jo.line_search.wolfe(), got {line_search!r}")
    function = optional_function("value_fn", value_fn)
    return LineSearchMethod(direction, rule, box, function).optimizer()

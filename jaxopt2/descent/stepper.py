"""What the iteration loop asks of a method."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import tree
from jaxopt2.core.box import Box
from jaxopt2.core.conventions import reporters
from jaxopt2.core.flat import Layout, Objective, Point
from jaxopt2.core.frozen import Frozen
from jaxopt2.core.node import Node, static
from jaxopt2.core.rule import Rule
from jaxopt2.core.status import Status
from jaxopt2.core.tree import Array, PyTree


class Mode(enum.Enum):
    SINGLE = enum.auto()
    REVERSIBLE = enum.auto()  # loops have reverse derivatives


class Move(NamedTuple):
    """The outcome of one trip. A trip that neither moved nor failed is in the middle of a line search."""

    point: Point
    state: PyTree
    moved: Array
    failed: Array
    evaluations: Array
    step_size: Array


class Optimality(NamedTuple):
    """The fixed point x = P(x − rate·∇f(x)) at a solution, where P is a projection or a proximal map."""

    residual: Callable[[Array, Array], Array]  # of (x, gradient)
    keep: Callable[[Array], Array]  # the Jacobian of P there
    rate: Array = 1.0


class Stepper(Node):
    """A method on flat vectors. Calls whose mask is false must leave the state as it is."""

    mode: Mode = static()

    monotone = False
    stays_finite = False

    def start(self, objective: Objective, point: Point) -> PyTree:
        raise NotImplementedError

    def trip(self, objective: Objective, point: Point, state: PyTree, active: Array, lockstep: bool) -> Move:
        """One iteration. In `lockstep` with other solves, a method may do just one evaluation of it."""
        raise NotImplementedError

    def enter_lockstep(self, point: Point, state: PyTree) -> PyTree:
        """The state with room for an iteration that is under way."""
        return state

    def leave_lockstep(self, state: PyTree) -> PyTree:
        return state

    def restart(self, point: Point, state: PyTree, units: Array, mask: Array) -> PyTree:
        """Forget what was learnt. `units` estimates the inverse root of the Hessian's diagonal."""
        return state

    def bounds(self) -> Box | None:
        return None

    def feasible(self, x: Array) -> Array:
        """A point near x that meets the constraints other than `bounds`."""
        return x

    def fault(self, state: PyTree) -> Array:
        """The status with which the method has given up, else `RUNNING`."""
        return Status.RUNNING

    def evaluate(self, objective: Objective, x: Array) -> Point:
        return objective.at(x)

    def residual(self, point: Point, state: PyTree) -> Array:
        """What is zero at a solution: the gradient, less what the constraints absorb."""
        box = self.bounds()
        return point.grad if box is None else jnp.where(box.blocked(point.x, point.grad), 0, point.grad)

    def optimality(self, point: Point, state: PyTree) -> Optimality:
        box = self.bounds()
        if box is None:
            return Optimality(lambda x, grad: grad, lambda v: v)
        held = box.blocked(point.x, point.grad) | (box.lower == box.upper)
        bound = jnp.where(held, jnp.where(point.grad < 0, box.upper, box.lower), 0)
        return Optimality(lambda x, grad: jnp.where(held, x - bound, grad), lambda v: jnp.where(held, 0, v))

    def sees_saddle(self, state: PyTree) -> Array:
        return jnp.bool_(False)


class Solvable(Rule):
    """A rule that gives `minimize` a stepper of its own, to share evaluations and to state its constraints."""

    def for_solving(self, params: PyTree, box: Box | None) -> "Solvable":
        """This rule within `box`, checked against `params` and free of foreign code."""
        raise NotImplementedError

    def stepper(self, layout: Layout, mode: Mode = Mode.SINGLE) -> Stepper:
        raise NotImplementedError

    def effort(self, size: int) -> float:
        """Roughly how many gradients an iteration costs."""
        return 1

    @staticmethod
    def refuse(box: Box | None) -> None:
        if box is not None:
            raise ValueError(
                "this method cannot honour lower and upper bounds: use jo.lbfgsb(), jo.proximal_gradient() or none"
            )


class UpdateState(NamedTuple):
    optimizer: PyTree
    params: Point | None  # where the gradient is taken, if that is not the point to report


class Updates(Stepper):
    """Any optimiser, driven through its `update`."""

    rule: Frozen
    box: Box | None

    def bounds(self) -> Box | None:
        return self.box

    def start(self, objective: Objective, point: Point) -> UpdateState:
        params = objective.layout.unravel(point.x)
        state = self.rule.init({}, params)
        return UpdateState(state, point if reporters(state) else None)

    def trip(
        self, objective: Objective, point: Point, state: UpdateState, active: Array, lockstep: bool
    ) -> Move:
        layout, at = objective.layout, point if state.params is None else state.params
        params, grads = layout.unravel(at.x), layout.unravel(at.grad)
        updates, optimizer = self.rule.update(
            {}, grads, state.optimizer, params, at.value, objective.function
        )
        params = tree.add(params, updates)
        new = at = objective.at(layout.ravel(params))
        if state.params is not None:
            new = objective.at(layout.ravel(self.rule.iterate(optimizer, params)))
        moved = UpdateState(optimizer, None if state.params is None else at)
        new, moved = tree.select(active, (new, moved), (point, state)) if lockstep else (new, moved)
        distance = jnp.linalg.norm(jax.lax.stop_gradient(new.x - point.x))
        return Move(new, moved, active, jnp.bool_(False), active * (1 + (state.params is not None)), distance)

"""The iteration loop of a solve: iterate until a pause, glance at the point, and review it if that leaves doubt."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import loops, tree
from jaxopt2.core.flat import Objective, Point
from jaxopt2.core.node import Node, static
from jaxopt2.core.status import Status
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.descent.glance import glance
from jaxopt2.descent.model import ROUNDINGS
from jaxopt2.descent.stepper import Mode, Stepper
from jaxopt2.descent.stopping import Stopping, Watch
from jaxopt2.descent.verdict import Verdict

TURNS = 200  # evaluations in one review
RESTARTS = 2  # in a row without progress
FIRST_PRODUCTS = 4000  # the first review's budget
PRODUCTS_PER_STEP = 20  # that of all reviews, for each of `max_steps`


class Solve(NamedTuple):
    point: Point
    best: Point | None  # kept only for a method that can go uphill
    method: PyTree
    watch: Watch
    status: Array
    steps: Array
    evaluations: Array
    step_size: Array


class Solver(Node):
    objective: Objective
    stepper: Stepper
    stopping: Stopping
    max_steps: Array
    max_evaluations: Array | None = None
    hand_over: Array | None = None  # the steps after which a slow method gives way to Newton's
    reports_last: bool = static(default=False)  # iterate, and not the best, when the budget runs out
    at_once: int = static(default=64)  # Hessian-vector products

    def first_point(self, x0: Array) -> tuple[Point, Array]:
        box = self.stepper.bounds()
        if box is None:
            return self.stepper.evaluate(self.objective, self.stepper.feasible(x0)), jnp.int32(1)
        # If the function is not finite on the bounds themselves, start just inside them.
        x = box.project(x0)
        margin = 1e-3 * jnp.minimum(box.upper - box.lower, 1 + jnp.abs(x))
        inside = jnp.where(x <= box.lower, x + margin, jnp.where(x >= box.upper, x - margin, x))
        evaluate = lambda c: (
            self.stepper.evaluate(self.objective, jnp.where(c[1] == 0, x, inside)),
            c[1] + 1,
        )
        blank = Point(x, jnp.full((), jnp.nan, self.objective.dtype), x)
        limit = 2 if self.stepper.mode is Mode.REVERSIBLE else None
        return loops.while_loop(
            lambda c: ~c[0].is_finite & (c[1] < 2), evaluate, (blank, jnp.int32(0)), limit
        )

    def init(self, x0: Array) -> Solve:
        point, evaluations = self.first_point(x0)
        method = self.stepper.start(self.objective, point)
        watch, status = (
            self.stopping.begin(point),
            jnp.where(self.is_met(point, method), Status.CONVERGED, Status.RUNNING),
        )
        status = jnp.int32(jnp.where(point.is_finite, status, Status.NON_FINITE))
        best = None if self.stepper.monotone else point
        return tree.strengthen(
            Solve(point, best, method, watch, status, jnp.int32(0), evaluations, jnp.zeros((), x0.dtype))
        )

    def is_met(self, point: Point, method: PyTree) -> Array:
        return self.stopping.is_met(self.stepper.residual(point, method), self.stepper.sees_saddle(method))

    def has_budget(self, s: Solve, stop: Array) -> Array:
        return (s.steps < stop) & (self.max_evaluations is None or s.evaluations < self.max_evaluations)

    def is_stepping(self, s: Solve, stop: Array) -> Array:
        return (s.status == Status.RUNNING) & ~s.watch.paused & self.has_budget(s, stop)

    def is_paused(self, s: Solve, stop: Array) -> Array:
        return (s.status == Status.RUNNING) & s.watch.paused & ~s.watch.doubted & self.has_budget(s, stop)

    def is_doubted(self, s: Solve) -> Array:
        return (s.status == Status.RUNNING) & s.watch.doubted & self.has_budget(s, self.max_steps)

    def trip(self, s: Solve, active: Array, lockstep: bool) -> Solve:
        move = self.stepper.trip(self.objective, s.point, s.method, active, lockstep)
        point, steps = move.point, s.steps + move.moved
        is_slow = (
            False
            if self.hand_over is None
            else steps - s.watch.reviewed_at >= jnp.maximum(self.hand_over, s.watch.reviewed_at)
        )
        residual = self.stepper.residual(point, move.state)
        watch = self.stopping.observe(
            *jax.lax.stop_gradient((s.watch, point, residual)), move.failed | is_slow
        )
        status = jnp.where(self.is_met(point, move.state), Status.CONVERGED, self.stepper.fault(move.state))
        if not self.stepper.stays_finite:
            status = jnp.where(point.is_finite, status, Status.NON_FINITE)
        if lockstep:
            unchanged = s.watch._replace(x0=None), s.status
            watch, status = tree.select(
                move.moved | move.failed, (watch._replace(x0=None), status), unchanged
            )
        best = s.best and tree.select(point.is_finite & (point.value < s.best.value), point, s.best)
        step_size = jnp.where(move.moved, move.step_size, s.step_size)
        watch, evaluations = watch._replace(x0=s.watch.x0), s.evaluations + move.evaluations
        return tree.cast_like(Solve(point, best, move.state, watch, status, steps, evaluations, step_size), s)

    def candidate(self, s: Solve) -> Point:
        """The last point, unless the best is clearly lower."""
        if s.best is None:
            return s.point
        margin = self.objective.eps**0.5 * jnp.abs(s.point.value)
        return tree.select(s.best.value < s.point.value - margin, s.best, s.point)

    def finished(self, point: Point, s: Solve) -> tuple[Point, Array]:
        """A point from Newton's method as the stepper would give it, and whether it meets any `tol`."""
        if self.stopping.tol is not None or self.stepper.has_own_gradient:
            point = self.stepper.evaluate(self.objective, point.x)
        return point, self.stopping.is_met(self.stepper.residual(point, s.method), jnp.bool_(False))

    def is_polish(self, gain: Array, s: Solve, start: Point) -> Array:
        """A foreign optimiser's point is only polished, or a rate that cannot converge would seem to."""
        is_near = gain <= self.objective.eps**0.5 * (s.watch.value0 - start.value)
        return is_near | (not self.stepper.is_foreign)

    def moved_to(self, point: Point, s: Solve, status: Array, evaluations: Array) -> Solve:
        """A whole glance or review counts as one step."""
        moved = jnp.any(point.x != s.point.x)
        new = s._replace(
            point=point,
            best=s.best and tree.select(point.value < s.best.value, point, s.best),
            status=status,
            steps=s.steps + moved,
            evaluations=s.evaluations + evaluations,
            step_size=jnp.where(moved, 1, s.step_size),
        )
        return tree.cast_like(new, s)

    def glance(self, s: Solve, active: Array) -> Solve:
        start = self.candidate(s)
        problem = self.stepper.smooth_part(self.objective, start, s.method)
        found = glance(*problem, start, s.watch.x0, active, self.at_once)
        point, is_met = self.finished(found.point, s)
        gain = start.value - point.value - ROUNDINGS * self.objective.eps * jnp.abs(start.value)
        is_done = found.is_solution & (is_met | (self.stopping.tol is None)) & self.is_polish(gain, s, start)
        s = s._replace(watch=s.watch._replace(doubted=s.watch.doubted | active & ~is_done))
        status = jnp.where(is_done, Status.CONVERGED, s.status)
        return self.moved_to(tree.select(is_done, point, s.point), s, status, found.evaluations)

    def review(self, s: Solve, active: Array) -> Solve:
        """Newton's method gives a verdict, or a better point to restart from."""
        stepper, watch, start = self.stepper, s.watch, self.candidate(s)
        problem = stepper.smooth_part(self.objective, start, s.method)
        budget = jnp.where(active, jnp.maximum(FIRST_PRODUCTS, watch.products), 0)
        turns = (
            TURNS
            if self.max_evaluations is None
            else jnp.clip(self.max_evaluations - s.evaluations, 0, TURNS)
        )
        found = Verdict(*problem, watch.x0, watch.value0, self.at_once).review(start.x, budget, turns)
        (point, is_met), status = self.finished(found.point, s), found.status
        if self.stopping.tol is not None:
            is_short = (status == Status.CONVERGED) | (status == Status.UNVERIFIED)
            status = jnp.where(is_met, Status.CONVERGED, jnp.where(is_short, Status.STALLED, status))

        fall = watch.reviewed_value - start.value
        has_progressed = (found.gain > 0) | (fall > self.objective.eps**0.75 * jnp.abs(start.value))
        reviews = jnp.where(has_progressed & (not stepper.is_foreign), 0, watch.reviews) + 1
        is_polish, products = self.is_polish(found.gain, s, start), watch.products + found.products
        goes_on = (~is_polish & (status != Status.UNBOUNDED)) | (status == Status.STALLED) & (
            reviews <= RESTARTS
        )
        status = jnp.where(goes_on, Status.RUNNING, status)
        is_taken = (
            active & point.is_finite & is_polish & ((status != Status.RUNNING) | (not stepper.is_foreign))
        )
        is_spent = (products - FIRST_PRODUCTS) // PRODUCTS_PER_STEP > self.max_steps
        is_stuck = (reviews > RESTARTS + 1) & (not stepper.is_foreign)
        ending = jnp.where(is_spent, Status.MAX_STEPS, jnp.where(is_stuck, Status.STALLED, Status.RUNNING))
        status = jnp.where(status == Status.RUNNING, ending, status)

        point = tree.select(is_taken, point, s.point)
        again = self.stopping.begin(point)._replace(
            x0=watch.x0, value0=watch.value0, reviews=reviews, reviewed_at=s.steps, products=products
        )
        watch, status = tree.select(active, (again, status), (watch, s.status))
        method = stepper.restart(point, s.method, found.units, active & (status == Status.RUNNING))
        return self.moved_to(
            point, s._replace(method=method, watch=tree.cast_like(watch, s.watch)), status, found.evaluations
        )

    def advance(self, s: Solve, stop: Array) -> Solve:
        """Go on to the step `stop`, or until there is doubt. A review is slow to compile, so it is kept apart."""
        return alternate(
            lambda s: self.is_stepping(s, stop),
            lambda s: self.trip(s, jnp.bool_(True), lockstep=False),
            lambda s: self.is_paused(s, stop),
            lambda s: self.glance(s, jnp.bool_(True)),
            s,
        )

    def reviewed(self, s: Solve) -> Solve:
        return jax.lax.while_loop(self.is_doubted, lambda s: self.review(s, self.is_doubted(s)), s)

    def run(self, s: Solve, stop: Array) -> Solve:
        """Go on to the step `stop`, with any reviews."""
        going = lambda s: (s.status == Status.RUNNING) & self.has_budget(s, stop)
        return jax.lax.while_loop(going, lambda s: self.reviewed(self.advance(s, stop)), s)

    def budget_end(self, s: Solve, budget: Array) -> Array:
        return s.steps + jnp.minimum(budget, self.max_steps - s.steps)

    def is_finished(self, s: Solve) -> Array:
        return (s.status != Status.RUNNING) | ~self.has_budget(s, self.max_steps)

    def outcome(self, s: Solve) -> tuple[Point, Array]:
        """The point to return, which after a failure is the best one seen, and the status."""
        status = jnp.where((s.status == Status.RUNNING) & self.is_finished(s), Status.MAX_STEPS, s.status)
        failed = (status != Status.CONVERGED) & (status != Status.RUNNING)
        failed &= (status != Status.MAX_STEPS) | (not self.reports_last)
        return s.point if s.best is None else tree.select(failed, s.best, s.point), status


def alternate(stepping: Callable, trip: Callable, paused: Callable, glance: Callable, s: Solve) -> Solve:
    """Take trips while `stepping`, and then glance while `paused`."""
    # A loop of at most one turn updates a large memory in place, where `cond` would copy it.
    return jax.lax.while_loop(paused, glance, jax.lax.while_loop(stepping, trip, s))

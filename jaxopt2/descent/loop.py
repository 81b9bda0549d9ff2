"""The iteration loop of a solve: iterate until a pause, review the point, and stop or go on."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import loops, tree
from jaxopt2.core.flat import Objective, Point
from jaxopt2.core.node import Node, static
from jaxopt2.core.status import Status
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.descent.stepper import Mode, Stepper
from jaxopt2.descent.stopping import Stopping, Watch
from jaxopt2.descent.verdict import Verdict

TURNS = 200  # evaluations in one review
RESTARTS = 2  # in a row without progress
FIRST_PRODUCTS, PRODUCTS_PER_STEP = (
    4000,
    20,
)  # the first review's budget, and that of all for each of `max_steps`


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
        return (s.status == Status.RUNNING) & s.watch.paused & self.has_budget(s, stop)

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

    def review(self, s: Solve, active: Array) -> Solve:
        """Newton's method gives a verdict, or a better point to restart from. All of it counts as one step."""
        stepper, watch = self.stepper, s.watch
        start = (
            s.point
            if s.best is None
            else tree.select(
                s.best.value < s.point.value - self.objective.eps**0.5 * jnp.abs(s.point.value),
                s.best,
                s.point,
            )
        )
        verdict = Verdict(
            *stepper.smooth_part(self.objective, start, s.method), watch.x0, watch.value0, self.at_once
        )
        found = verdict.review(
            start.x,
            jnp.where(active, jnp.maximum(FIRST_PRODUCTS, watch.products), 0),
            TURNS
            if self.max_evaluations is None
            else jnp.minimum(TURNS, self.max_evaluations - s.evaluations),
        )
        point, status, fall = found.point, found.status, watch.reviewed_value - start.value
        if self.stopping.tol is not None or stepper.has_own_gradient:
            point = stepper.evaluate(self.objective, point.x)
        if self.stopping.tol is not None:
            status = jnp.where(
                (status == Status.CONVERGED) | (status == Status.UNVERIFIED), Status.STALLED, status
            )
            status = jnp.where(
                self.stopping.is_met(stepper.residual(point, s.method), jnp.bool_(False)),
                Status.CONVERGED,
                status,
            )

        has_progressed = (found.gain > 0) | (fall > self.objective.eps**0.75 * jnp.abs(start.value))
        reviews, products = jnp.where(has_progressed, 0, watch.reviews) + 1, watch.products + found.products
        is_taken = active & point.is_finite
        if stepper.is_foreign:  # it is only polished, or a rate that cannot converge would seem to
            is_near = found.gain <= self.objective.eps**0.5 * (watch.value0 - start.value)
            is_taken &= is_near & (status != Status.RUNNING)
            status, reviews = (
                jnp.where(is_near | (status == Status.UNBOUNDED), status, Status.RUNNING),
                watch.reviews + 1,
            )
        status = jnp.where((status == Status.STALLED) & (reviews <= RESTARTS), Status.RUNNING, status)
        is_spent = (products - FIRST_PRODUCTS) // PRODUCTS_PER_STEP > self.max_steps
        status = jnp.where((status == Status.RUNNING) & is_spent, Status.MAX_STEPS, status)
        status = jnp.where(
            (status == Status.RUNNING) & (reviews > RESTARTS + 1) & (not stepper.is_foreign),
            Status.STALLED,
            status,
        )
        is_taken &= (status != Status.RUNNING) | (not stepper.is_foreign)

        point = tree.select(is_taken, point, s.point)
        moved = jnp.any(point.x != s.point.x)
        again = self.stopping.begin(point)._replace(
            x0=watch.x0, value0=watch.value0, reviews=reviews, reviewed_at=s.steps, products=products
        )
        watch, status = tree.select(active, (again, status), (watch, s.status))
        new = Solve(
            point,
            s.best and tree.select(point.value < s.best.value, point, s.best),
            stepper.restart(point, s.method, found.units, active & (status == Status.RUNNING)),
            watch,
            status,
            s.steps + moved,
            s.evaluations + found.evaluations,
            jnp.where(moved, 1, s.step_size),
        )
        return tree.cast_like(new, s)

    def advance(self, s: Solve, budget: Array) -> Solve:
        """Go on for at most `budget` iterations."""
        stop = self.budget_end(s, budget)
        trip = lambda s: self.trip(s, jnp.bool_(True), lockstep=False)
        review = lambda s: self.review(s, self.is_paused(s, stop))
        return alternate(
            lambda s: self.is_stepping(s, stop), trip, lambda s: self.is_paused(s, stop), review, s
        )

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


def alternate(stepping: Callable, trip: Callable, paused: Callable, review: Callable, s: Solve) -> Solve:
    """Take trips while `stepping`, and review while `paused`, until neither holds."""

    def phase(s: Solve) -> Solve:
        # A loop of at most one turn updates a large memory in place, where `cond` would copy it.
        return jax.lax.while_loop(paused, review, jax.lax.while_loop(stepping, trip, s))

    return jax.lax.while_loop(lambda s: stepping(s) | paused(s), phase, s)

"""The iteration loop of a solve: iterate until a pause, probe, and stop, restart or go on."""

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
    reports_last: bool = static(default=False)  # iterate, and not the best, when the budget runs out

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
        watch, status = self.stopping.begin(
            point, self.stepper.residual(point, method), self.stepper.sees_saddle(method)
        )
        best = None if self.stepper.monotone else point
        return tree.strengthen(
            Solve(point, best, method, watch, status, jnp.int32(0), evaluations, jnp.zeros((), x0.dtype))
        )

    def has_budget(self, s: Solve, stop: Array) -> Array:
        return (s.steps < stop) & (self.max_evaluations is None or s.evaluations < self.max_evaluations)

    def is_stepping(self, s: Solve, stop: Array) -> Array:
        return (s.status == Status.RUNNING) & ~s.watch.pulse.paused & self.has_budget(s, stop)

    def is_paused(self, s: Solve) -> Array:
        return (s.status == Status.RUNNING) & s.watch.pulse.paused

    def trip(self, s: Solve, active: Array, lockstep: bool) -> Solve:
        move = self.stepper.trip(self.objective, s.point, s.method, active, lockstep)
        point, residual = move.point, self.stepper.residual(move.point, move.state)
        due = (s.steps % 16 == 0) | (move.evaluations > 8)
        pulse, runaway = self.stopping.observe(
            *jax.lax.stop_gradient((s.watch, s.point, point, residual)), move.failed, due
        )
        met = self.stopping.is_met(residual, self.stepper.sees_saddle(move.state))
        status = jnp.where(
            met, Status.CONVERGED, jnp.where(runaway, Status.UNBOUNDED, self.stepper.fault(move.state))
        )
        if not self.stepper.stays_finite:
            status = jnp.where(point.is_finite, status, Status.NON_FINITE)
        if lockstep:
            pulse, status = tree.select(move.moved | move.failed, (pulse, status), (s.watch.pulse, s.status))
        watch = s.watch._replace(pulse=pulse)
        best = (
            None
            if s.best is None
            else tree.select(point.is_finite & (point.value < s.best.value), point, s.best)
        )
        step_size = jnp.where(move.moved, move.step_size, s.step_size)
        new = Solve(
            point,
            best,
            move.state,
            watch,
            status,
            s.steps + move.moved,
            s.evaluations + move.evaluations,
            step_size,
        )
        return tree.cast_like(new, s)

    def review(self, s: Solve) -> Solve:
        stepper, active = self.stepper, self.is_paused(s)
        probe = stepper.evaluate(
            self.objective, stepper.feasible(self.stopping.probe(s.watch, s.point, stepper.bounds()))
        )
        residual = stepper.residual(s.point, s.method)
        found = self.stopping.review(s.watch, s.point, residual, probe, stepper.sees_saddle(s.method))
        found = jax.lax.stop_gradient(found)
        point = tree.select(active & found.escape, probe, s.point)
        method = stepper.restart(point, s.method, found.units, active & found.restart)
        watch, status = tree.select(active, (found.watch, found.status), (s.watch, s.status))
        new = s._replace(
            point=point, method=method, watch=watch, status=status, evaluations=s.evaluations + active
        )
        return tree.cast_like(new, s)

    def advance(self, s: Solve, budget: Array) -> Solve:
        """Go on for at most `budget` iterations."""
        stop = self.budget_end(s, budget)
        trip = lambda s: self.trip(s, jnp.bool_(True), lockstep=False)
        return alternate(lambda s: self.is_stepping(s, stop), trip, self.is_paused, self.review, s)

    def budget_end(self, s: Solve, budget: Array) -> Array:
        return s.steps + jnp.minimum(budget, self.max_steps - s.steps)

    def is_finished(self, s: Solve) -> Array:
        return (s.status != Status.RUNNING) | ~(self.has_budget(s, self.max_steps) | s.watch.pulse.paused)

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

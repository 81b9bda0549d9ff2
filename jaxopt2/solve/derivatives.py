"""Derivatives of a solve: implicit, from its fixed point, or unrolled, through its iterations."""

import jax
import jax.numpy as jnp

from jaxopt2.core import linear, loops, tree
from jaxopt2.core.flat import largest
from jaxopt2.core.status import Status
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.descent.loop import Solve
from jaxopt2.descent.stepper import Mode
from jaxopt2.solve.result import Result
from jaxopt2.solve.task import Task

MATRIX_UP_TO = 64  # variables; above it the Hessian is never formed
NUMBERS_AT_ONCE = 2**24


def implicit(task: Task, state: Solve) -> Result:
    """The result of a finished solve, with the derivatives that its optimality condition implies."""
    solver, state = task.solver(), jax.lax.stop_gradient(state)
    fixed = jax.lax.stop_gradient(solver)
    point, status = fixed.outcome(state)
    condition = solver.stepper.optimality(point, state.method)
    gradient = lambda x: solver.stepper.evaluate(solver.objective, x).grad

    def tangent_solve(jacobian: linear.Linear, b: Array) -> Array:
        def solvers() -> tuple[linear.Linear, linear.Linear]:
            still = fixed.stepper.optimality(point, state.method)
            slope = lambda x: fixed.stepper.evaluate(fixed.objective, x).grad
            if len(b) <= MATRIX_UP_TO:
                at_once = max(NUMBERS_AT_ONCE // max(task.cost.function.code.widest, 1), 1)
                return linear.by_matrix(
                    jax.linearize(lambda x: still.residual(x, slope(x)), point.x)[1], point.x, at_once
                )
            _, hessian = jax.linearize(slope, point.x)
            return linear.matrix_free(still.keep, lambda v: still.rate * hessian(v), point.x)

        trusted = lambda v: jnp.where(status == Status.CONVERGED, v, jnp.nan)
        forward = lambda _, b: trusted(solvers()[0](b))
        # A solve whose result goes unused, as after `where(success, ...)`, adds nothing to a gradient.
        backward = lambda _, b: jnp.where(jnp.all(b == 0), 0, trusted(solvers()[1](b)))
        return jax.lax.custom_linear_solve(jacobian, b, forward, backward)

    x = jax.lax.custom_root(
        lambda x: condition.residual(x, gradient(x)), point.x, lambda _, x: x, tangent_solve
    )
    return task.report(state, solver.stepper.evaluate(solver.objective, x))


def unrolled(task: Task, x0: PyTree, state: Solve, max_steps: int) -> Result:
    """The result of a finished solve, with the derivatives of its method's iterations, in reversible loops."""
    task = task.replace(mode=Mode.REVERSIBLE, hands_over=False)
    solver = task.solver()
    # The derivatives settle later than the value, so the method goes on for as long as the gradient falls.
    solver = solver.replace(stopping=solver.stopping.replace(tol=0.0 if task.tol is None else task.tol))
    trip = lambda s: solver.trip(s, jnp.bool_(True), lockstep=False)
    last = loops.while_loop(lambda s: solver.is_stepping(s, task.max_steps), trip, task.begin(x0), max_steps)
    point, _ = jax.lax.stop_gradient(solver.outcome(state))
    moving = (
        last.point
        if last.best is None
        else tree.select(jnp.all(state.point.x == point.x), last.point, last.best)
    )
    gap, scale = largest(moving.x - point.x), largest(point.x - state.watch.x0) + largest(point.x)
    # Where the method alone ends elsewhere, its derivatives are not the answer's.
    trust = jnp.where(gap <= solver.objective.eps**0.25 * scale, 1, jnp.nan)
    return task.report(state, jax.tree.map(lambda a, b: loops.moving_as(a, b, trust), point, moving))

"""Derivatives of a solve: implicit, from its fixed point, or unrolled, through its iterations."""

import jax
import jax.numpy as jnp

from jaxopt2.core import linear, loops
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


def unrolled(task: Task, x0: PyTree, max_steps: int) -> Result:
    """The solve again, in loops that have reverse derivatives."""
    task = task.replace(mode=Mode.REVERSIBLE)
    solver = task.solver()
    trip = lambda s: solver.trip(s, jnp.bool_(True), lockstep=False)
    turn = lambda s: jax.lax.cond(solver.is_paused(s), solver.review, trip, s)
    turns = 2 * max_steps + 16  # a probe may follow each step
    return task.report(loops.while_loop(lambda s: ~solver.is_finished(s), turn, task.begin(x0), turns))

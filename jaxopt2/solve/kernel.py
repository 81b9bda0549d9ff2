"""The compiled heart of `minimize_many`: advance a bundle of solves."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2 import parallel
from jaxopt2.core import loops, tree
from jaxopt2.core.cache import Jitted
from jaxopt2.core.node import static
from jaxopt2.core.status import Status
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.descent.loop import Solve, alternate
from jaxopt2.solve import derivatives
from jaxopt2.solve.result import Result
from jaxopt2.solve.task import Task


class Lane(NamedTuple):
    x0: PyTree
    each: PyTree


class Solves(parallel.Kernel):
    """Its state is a pair: the solves, and their results so far.

    Its unit of work is a round. Rounds, and not the length of a call, decide which lanes are computed together.
    """

    task: Task
    stride: Array  # iterations in a round
    bundle: int = static()  # lanes that fit in memory at once
    tile: int = static()
    block: int = static()  # trips between tests for the end. Above 1, all the lanes stay together

    def over_lanes(self, function: Callable[..., PyTree], each: PyTree, *args: PyTree) -> PyTree:
        """`function(task, *args)` for every lane."""
        call = lambda lane: function(self.task.of_lane(lane[0]), *lane[1])
        return loops.map_in_chunks(call, (each, args), self.bundle if self.tile > 1 else 1)

    def init(self, lanes: Lane) -> tuple[Solve, Result]:
        solves = self.over_lanes(Task.begin, lanes.each, lanes.x0)
        results = jax.eval_shape(lambda solves: self.over_lanes(Task.report, lanes.each, solves), solves)
        return solves, tree.zeros_like(results)

    def advance(self, lanes: Lane, state: tuple[Solve, Result], budget: Array) -> tuple[PyTree, Array]:
        shared = self.task.solver()  # enough for what does not evaluate the function
        active = lambda lanes, s: shared.is_stepping(s, lanes[1]) | shared.is_paused(s)
        together = functools.partial(_together, self.task, self.block)
        alone = functools.partial(_alone, self.task)

        def one_round(carry: tuple[Array, Solve]) -> tuple[Array, Solve]:
            inputs, solves = (lanes.each, shared.budget_end(carry[1], self.stride)), carry[1]
            if self.block > 1:
                return carry[0] + 1, together(inputs, solves, True, 0)
            return carry[0] + 1, parallel.drain(active, together, alone, inputs, solves, self.tile)

        solves, left = state[0], lambda solves: jnp.sum(~shared.is_finished(solves))
        if self.tile > 1 or self.block > 1:
            solves = solves._replace(
                method=jax.vmap(shared.stepper.enter_lockstep)(solves.point, solves.method)
            )
        running = lambda carry: (carry[0] < budget) & (left(carry[1]) > 0)
        _, solves = jax.lax.while_loop(running, one_round, (jnp.int32(0), solves))
        solves = solves._replace(method=shared.stepper.leave_lockstep(solves.method))
        return (solves, self.over_lanes(Task.report, lanes.each, solves)), left(solves)

    def results(self, state: tuple[Solve, Result]) -> Result:
        return state[1]

    def complete(self, lanes: Lane) -> Result:
        def differentiable(inputs: tuple[Solves, Lane]) -> Result:
            solves, _ = Solves.finish(*jax.lax.stop_gradient(inputs))
            # One `vmap`: jax 0.10 cannot transpose this inside the loop of `over_lanes`.
            attach = lambda each, solve: derivatives.implicit(inputs[0].task.of_lane(each), solve)
            return jax.vmap(attach)(inputs[1].each, solves)

        return loops.differentiated_as(lambda inputs: Solves.finish(*inputs)[1], differentiable)(
            (self, lanes)
        )

    def unplanned(self) -> "Solves":
        return self.replace(stride=np.int32(1), bundle=1, tile=1, block=1)

    def for_replay(self, state: tuple[Solve, Result] | None) -> "Solves":
        """Every round gives the solves that are still running the same number of steps."""
        task = self.task if state is None else self.task.replace(max_steps=state[0].steps.max())
        return self.unplanned().replace(task=task, stride=self.stride)

    def evidence(self, stored: tuple[Solve, Result] | Result, lanes: np.ndarray) -> dict[str, PyTree]:
        """A solve that is cut short reports its best point."""
        solves, result = (None, stored) if isinstance(stored, Result) else stored
        x, value = tree.as_matrix(result.x), np.asarray(result.value)
        if solves is not None and solves.best is not None:
            is_running = result.status == Status.RUNNING
            x = np.where(is_running[:, None], solves.best.x.astype(x.dtype), x)
            value = np.where(is_running, self.task.cost.signed(solves.best.value), value)
        # The 1 gives a scale, since a minimum of 0 is all rounding.
        found = {"params": x[lanes], "value": np.column_stack([value, np.ones_like(value)])[lanes]}
        if solves is not None:
            return found
        aux = [np.asarray(a, np.result_type(a, np.float32))[lanes] for a in jax.tree.leaves(result.aux)]
        return found | {"aux": aux, "counts": np.asarray(result.steps)[lanes]}

    def is_consistent(self, lanes: Lane, stored: tuple[Solve, Result] | Result) -> bool:
        """Whether the function has the stored value at every stored point."""
        result = stored if isinstance(stored, Result) else stored[1]
        return not np.any(_is_off(self, lanes, result.x, result.value))


@Jitted
def _is_off(kernel: Solves, lanes: Lane, xs: PyTree, values: Array) -> Array:
    def is_off(task: Task, x0: PyTree, x: PyTree, stored: Array) -> Array:
        solver, x = task.solver(), task.layout.ravel(x)
        eps, at = solver.objective.eps, lambda x: solver.stepper.evaluate(solver.objective, x).value
        value, nearby, first = jax.lax.map(at, jnp.stack([x, x * (1 + eps**0.5), task.layout.ravel(x0)]))
        rounding = jnp.nansum(jnp.abs(jnp.stack([eps**0.6 * value, eps**0.8 * first, nearby - value])))
        return jnp.abs(task.cost.signed(stored) - value) > rounding

    return kernel.over_lanes(is_off, lanes.each, lanes.x0, xs, values)


def _together(
    task: Task, block: int, lanes: tuple[PyTree, Array], s: Solve, real: Array, floor: Array
) -> Solve:
    """One evaluation per trip, so that no solve waits for another's line search."""
    (each, stop), shared = lanes, task.solver()
    trip = jax.vmap(lambda each, s, on: task.of_lane(each).solver().trip(s, on, lockstep=True))
    review = jax.vmap(lambda each, s: task.of_lane(each).solver().review(s))
    return alternate(
        lambda s: jnp.sum(shared.is_stepping(s, stop) & real) > floor,
        lambda s: loops.repeat(lambda s: trip(each, s, shared.is_stepping(s, stop)), s, block),
        lambda s: jnp.any(shared.is_paused(s)),
        lambda s: review(each, s),
        s,
    )


def _alone(task: Task, lane: tuple[PyTree, Array], s: Solve) -> Solve:
    each, stop = lane
    return task.of_lane(each).solver().advance(s, stop - s.steps)

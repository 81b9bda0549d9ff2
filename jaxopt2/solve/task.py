"""A checked and traced solve, as a pytree of everything that it depends on."""

from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxopt2 import parallel
from jaxopt2.core import arrays, checks, tree
from jaxopt2.core.box import Box
from jaxopt2.core.flat import Layout, Objective, Point
from jaxopt2.core.frozen import Frozen
from jaxopt2.core.modes import modes_of
from jaxopt2.core.node import Node, static
from jaxopt2.core.rule import as_rule, started
from jaxopt2.core.tracing import Traced, foreign, trace
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.descent.loop import Solve, Solver
from jaxopt2.descent.stepper import Mode, Solvable, Updates
from jaxopt2.descent.stopping import Stopping
from jaxopt2.optimizers.bfgs import bfgs
from jaxopt2.optimizers.lbfgs import lbfgs
from jaxopt2.optimizers.lbfgsb import lbfgsb
from jaxopt2.solve.result import History, Result

DEFAULT_MAX_STEPS = 10_000
DENSE_UP_TO = 32  # variables, for the default method


class Cost(Node):
    """The user's function, as a scalar to minimise."""

    function: Traced  # of (x, each)
    each: PyTree
    has_aux: bool = static()
    maximizing: bool = static()

    def __call__(self, x: PyTree) -> Array:
        output = self.function(x, self.each)
        return self.signed(output[0] if self.has_aux else output)

    def signed(self, value: Array) -> Array:
        return -value if self.maximizing else value

    def aux(self, x: PyTree) -> PyTree:
        return self.function(x, self.each)[1] if self.has_aux else None


class Task(Node):
    cost: Cost
    method: Solvable | Frozen
    box: Box | None  # of one of our methods, inside a frozen one
    tol: Array | None
    max_steps: Array
    max_evaluations: Array | None
    norm: float = static()
    layout: Layout = static()
    is_unrolled: bool = static(default=False)  # in its derivatives
    mode: Mode = static(default=Mode.SINGLE)

    @classmethod
    def of(
        cls,
        fun: Any,
        x0: PyTree,
        each: PyTree,
        method: Any,
        *,
        args: Any = (),
        lower: Any = None,
        upper: Any = None,
        tol: Any = None,
        norm: float = np.inf,
        max_steps: int | None = None,
        max_evaluations: int | None = None,
        has_aux: bool = False,
        maximizing: bool = False,
    ) -> "Task":
        """`x0` and `each` only give shapes. `each` is None for a single solve."""
        checks.real("x0", x0)
        layout = Layout.of(x0)
        cost = Cost(_traced(fun, x0, each, args, has_aux), each, bool(has_aux), maximizing)
        if not (isinstance(norm, int | float) and norm >= 1):
            raise ValueError(f"norm must be a number from 1 to inf, got {norm!r}")
        with started() as links:
            rule = _method(method, lower, upper, x0, cost)
        boxes = [link.box for link, x in links if hasattr(link, "box") and Layout.of(x) == layout]
        return cls(
            cost,
            rule,
            boxes[-1] if boxes else None,
            None if tol is None else checks.number("tol", tol, 0),
            np.int32(
                DEFAULT_MAX_STEPS if max_steps is None else checks.count("max_steps", max_steps, minimum=0)
            ),
            None if max_evaluations is None else np.int32(checks.count("max_evaluations", max_evaluations)),
            float(norm),
            layout,
        )

    def work(self) -> float:
        """Roughly the operations of one iteration."""
        n = self.layout.size
        return (4 * self.cost.function.code.work + 50 * n + 1000) * (
            1 if isinstance(self.method, Frozen) else self.method.effort(n)
        )

    def of_lane(self, each: PyTree) -> "Task":
        return self.replace(cost=self.cost.replace(each=each))

    def solver(self) -> Solver:
        value = jax.tree.leaves(self.cost.function.code.output)[0]
        method, modes = self.method, modes_of(self.cost.function, len(self.layout.shapes))
        objective = Objective(self.cost, self.layout, value.dtype, modes)
        stepper = (
            Updates(self.mode, method, self.box and self.box.flat(self.layout))
            if isinstance(method, Frozen)
            else method.stepper(self.layout, self.mode)
        )
        stopping = Stopping(self.tol, self.norm, objective.eps, stepper.monotone)
        return Solver(objective, stepper, stopping, self.max_steps, self.max_evaluations, self.is_unrolled)

    def begin(self, x0: PyTree) -> Solve:
        state = self.solver().init(self.layout.ravel(x0))
        parallel.require_memory(tree.nbytes(state), "the method's state", "use jo.lbfgs() or jo.newton_cg()")
        return state

    def report(self, state: Solve, point: Point | None = None) -> Result:
        """The result so far. `point` stands in for the state's, to carry derivatives."""
        reached, status = self.solver().outcome(state)
        x, value, grad = reached if point is None else point
        x, grad = self.layout.unravel(x), self.layout.unravel(self.cost.signed(grad))
        counts = state.steps, state.evaluations
        return Result(
            x, self.cost.signed(value), grad, status, *counts, self.cost.aux(x), None, self.cost.maximizing
        )

    def entry(self, state: Solve) -> History:
        solver, point = self.solver(), state.point
        norm = solver.stopping.size(solver.stepper.residual(point, state.method))
        return History(self.layout.unravel(point.x), self.cost.signed(point.value), norm, state.step_size)


def _traced(fun: Any, x0: PyTree, each: PyTree, args: Any, has_aux: bool) -> Traced:
    extra = arrays.as_arguments(args)
    call = lambda fun, x, each: fun(x, *extra) if each is None else fun(x, each, *extra)
    checks.function("fun", fun)
    with checks.evaluating("fun", x0):
        traced = trace(Partial(call, foreign(fun)), x0, each)
    output = traced.code.output
    if has_aux != (isinstance(output, tuple | list) and len(output) == 2):
        raise ValueError("fun must return a pair (value, aux) if has_aux is set, and a scalar otherwise")
    checks.real_scalar_output("fun", output[0] if has_aux else output)
    return traced


def _method(method: Any, lower: Any, upper: Any, x0: PyTree, cost: Cost) -> Solvable | Frozen:
    box = None if lower is None and upper is None else Box.of(lower, upper)
    if method is None:
        method = _DEFAULTS[box is not None, tree.size(x0) <= DENSE_UP_TO]
    rule = as_rule("method", method)
    if isinstance(rule, Solvable):
        return rule.for_solving(x0, box)
    Solvable.refuse(box)
    return Frozen.of("method", rule, {}, x0, cost)


_DEFAULTS = {  # by (bounded, small)
    (False, True): bfgs(),
    (False, False): lbfgs(),
    (True, True): lbfgsb(memory=None),
    (True, False): lbfgsb(),
}

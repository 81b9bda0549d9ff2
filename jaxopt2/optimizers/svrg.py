"""Stochastic variance-reduced gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import checks, tree
from jaxopt2.core.rule import Optimizer, Rule, need_params
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.finite_sum import FiniteSum
from jaxopt2.schedules import Rate, as_rate, rate_at


class SVRGState(NamedTuple):
    updates: Array
    anchor: PyTree
    full_gradient: PyTree  # at the anchor


class SVRG(Rule):
    problem: FiniteSum
    learning_rate: Rate
    epoch: Array

    def init(self, params: PyTree) -> SVRGState:
        return SVRGState(jnp.int32(0), tree.zeros_like(params), tree.zeros_like(params))

    def update(
        self, grads: PyTree, state: SVRGState, params: PyTree, *, value_fn: Any = None, **_: Any
    ) -> Any:
        need_params(params, "svrg")
        if value_fn is None:
            raise ValueError("svrg needs value_fn, the loss of the minibatch that grads came from")
        is_due = state.updates % self.epoch == 0
        refresh = lambda: tree.cast_like((params, self.problem.gradient(params)), state[1:])
        anchor, full = jax.lax.cond(is_due, refresh, lambda: state[1:])
        corrected = tree.add(tree.subtract(grads, jax.grad(value_fn)(anchor)), full)
        updates = tree.scale(-rate_at(self.learning_rate, state.updates), corrected)
        return updates, SVRGState(state.updates + 1, anchor, full)


def svrg(problem: FiniteSum, learning_rate: Rate, epoch: int | None = None) -> Optimizer:
    """SVRG: x ← x − α(∇g_i(x) − ∇g_i(a) + ∇g(a)), which converges linearly with a constant rate.

    The anchor a moves to x, at the cost of a full gradient, every `epoch` steps: by default twice the
    number of rows. `update` needs the minibatch's loss as `value_fn`, which `simulate` passes.

    >>> problem = jo.problems.least_squares([[1.0], [1.0]], [0.0, 2.0])
    >>> jo.simulate(problem, jo.svrg(problem, 0.1), [0.0], steps=100, runs=2).final.round(4).tolist()
    [[1.0], [1.0]]
    """
    if not isinstance(problem, FiniteSum) or problem.stochastic:
        raise TypeError("problem must be a jo.FiniteSum whose loss is not stochastic")
    if not isinstance(epoch, jax.core.Tracer):
        epoch = min(2 * problem.n, 2**31 - 1) if epoch is None else checks.count("epoch", epoch)
    return SVRG(problem, as_rate("learning_rate", learning_rate), epoch).optimizer()

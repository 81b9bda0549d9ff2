"""Polyak–Ruppert averaging."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt2.core import checks, loops, tree
from jaxopt2.core.conventions import iterate, map_tracked
from jaxopt2.core.rule import Optimizer, Rule, as_rule, need_params
from jaxopt2.core.tree import Array, PyTree

SETTLE_EVERY = 64


class AveragedState(NamedTuple):
    """The last point joins the mean at the next update, since later links of a chain may yet move it."""

    inner: PyTree
    updates: Array
    mean: PyTree
    lost: PyTree  # not yet added to `mean`, in which float32 would round it away after about 1e7 steps
    share: Array  # the last point's weight

    def iterate(self, params: PyTree) -> PyTree:
        total = lambda x, mean, lost: jnp.where(
            self.share == 1, x, mean + (lost + self.share * (x - mean - lost))
        )
        return map_tracked(total, iterate(self.inner, params), self.mean, self.lost)


class Averaged(Rule):
    inner: Rule
    start: Array

    @property
    def reads_extras(self) -> bool:
        return self.inner.reads_extras

    def unchained(self) -> Rule:
        return self.replace(inner=self.inner.unchained())

    def init(self, params: PyTree) -> AveragedState:
        mean = jax.tree.map(lambda x: jnp.array(x, tree.working_dtype(x)), params)
        count, share = jnp.zeros((), jnp.int32), jnp.zeros((), float)
        return AveragedState(self.inner.init(params), count, mean, tree.zeros_like(mean), share)

    def update(
        self, grads: PyTree, state: AveragedState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        need_params(params, "averaged")
        point = tree.cast_like(iterate(state.inner, params), state.mean)
        is_first = state.share == 1
        joined = lambda x, mean, lost: jnp.where(is_first, x, lost + state.share * (x - mean - lost))
        lost = tree.cast_like(jax.tree.map(joined, point, state.mean, state.lost), state.lost)
        is_due = (state.updates % SETTLE_EVERY == 0) | is_first
        mean, lost = _settled_if(is_due, (state.mean, lost), is_first)
        grads = loops.after(lost, grads)
        updates, inner = self.inner.update(grads, state.inner, params, **extra)
        k = optax.safe_increment(state.updates)
        share = 1 / jnp.maximum(k - self.start, 1).astype(state.share.dtype)
        return updates, AveragedState(inner, k, mean, lost, share)


def _settled(parts: tuple[PyTree, PyTree], is_first: Array) -> tuple[PyTree, PyTree]:
    mean, lost = parts
    return tree.two_sum(tree.select(is_first, tree.zeros_like(mean), mean), lost)


@jax.jit  # so that its derivative rule is traced once
def _settled_if(is_due: Array, parts: tuple[PyTree, PyTree], is_first: Array) -> tuple[PyTree, PyTree]:
    return loops.rarely(is_due, _settled, parts, is_first)


def averaged(optimizer: Optimizer, start: int = 0) -> Optimizer:
    """Run `optimizer` unchanged, and report the mean of x_{start+1}, …, x_t through `jo.iterate`.

    Up to step `start` the current point is reported.

    >>> problem = jo.problems.least_squares([[1.0], [1.0]], [0.0, 2.0])
    >>> runs = jo.simulate(problem, jo.averaged(jo.sgd(0.25), start=10), [0.0], steps=2000, runs=8)
    >>> bool(abs(runs.final - 1).max() < 0.1)
    True
    """
    start = start if isinstance(start, jax.core.Tracer) else checks.count("start", start, minimum=0)
    return Averaged(as_rule("optimizer", optimizer), start).optimizer()

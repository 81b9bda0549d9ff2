"""What is measured on each run, and when."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import arrays, checks, loops, tree
from jaxopt2.core.node import Node, static
from jaxopt2.core.tracing import Traced, trace
from jaxopt2.core.tree import Array, PyTree

NUMBERS_AT_ONCE = 2**22  # a metric over a large data set sees only a few runs at a time


class Metrics(Node):
    functions: tuple[Traced, ...]
    target: PyTree  # x*, or a `Traced` function of the step, or None
    names: tuple[str, ...] = static()

    @classmethod
    def of(cls, metrics: Any, x_star: Any, params: PyTree) -> "Metrics":
        metrics = {} if metrics is None else metrics
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a dict of name: function, got {type(metrics).__name__}")
        if x_star is not None and "error" in metrics:
            raise ValueError("metrics cannot have the name 'error' when x_star is given, which adds its own")
        functions = tuple(_traced_metric(f"metrics[{name!r}]", f, params) for name, f in metrics.items())
        target = None if x_star is None else _target(x_star, params)
        return cls(functions, target, ("error",) * (x_star is not None) + tuple(metrics))

    def nbytes(self, params: PyTree) -> int:
        """An upper bound on one record of one run."""
        widest = max(4, *(leaf.dtype.itemsize for leaf in jax.tree.leaves((params, self.target))))
        own = sum(f.code.output.size * max(4, f.code.output.dtype.itemsize) for f in self.functions)
        return own + widest * (self.target is not None)

    def __call__(self, points: PyTree, step: Array) -> tuple[Array, ...]:
        """Each metric of each point along the leading axis."""
        values = [_over_runs(f, points) for f in self.functions]
        if self.target is not None:
            target = self.target(step.astype(jnp.int32)) if isinstance(self.target, Traced) else self.target
            values.insert(0, jax.vmap(lambda x: tree.squared_norm(tree.subtract(x, target)))(points))
        return tuple(v.astype(tree.working_dtype(v)) for v in values)


def _over_runs(function: Traced, points: PyTree) -> Array:
    return loops.map_in_chunks(function, points, NUMBERS_AT_ONCE // max(function.code.widest, 1))


def _traced_metric(name: str, function: Any, params: PyTree) -> Traced:
    checks.function(name, function)
    with checks.evaluating(name, params):
        traced = trace(function, params)
    if not hasattr(traced.code.output, "shape"):
        raise TypeError(f"{name} must return a scalar or an array, got {tree.shapes(traced.code.output)}")
    return traced


def _target(x_star: Any, params: PyTree) -> PyTree:
    # A model can be both a pytree like the parameters and callable.
    if callable(x_star) and not all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(x_star) or [None]):
        path = trace(
            lambda step: arrays.stack_lists("x_star(step)", x_star(step)), jax.ShapeDtypeStruct((), jnp.int32)
        )
        checks.same_shape("x_star(step)", path.code.output, "x0", params)
        return path
    point = arrays.as_params("x_star", x_star)
    checks.same_shape("x_star", point, "x0", params)
    return point


def record_capacity(record: Any, steps: int) -> int:
    """Room for the records. It ignores `steps` where it can, so that a new step count reuses the program."""
    if np.ndim(record) == 0 if not isinstance(record, range) else False:
        return min(max(checks.count("record", record, minimum=0), 2), max(steps + 1, 64))
    return len(record) + 2


def record_steps(record: Any, first: int, last: int) -> np.ndarray:
    """The sorted steps to record from `first` to `last`, which are both in."""
    if np.ndim(record) == 0:
        return np.unique(
            np.linspace(first, last, record_capacity(record, last - first)).round().astype(np.int64)
        )
    steps = np.asarray(record)
    if steps.ndim != 1 or steps.dtype.kind not in "iuf":
        raise TypeError("record must be a count or a one-dimensional list of steps")
    within = lambda t: (t >= 0) & (t <= last) & (t == np.round(t))
    arrays.require("record", steps, within, f"whole numbers from 0 to {last}")
    return np.unique(np.concatenate([[first, last], steps[steps >= first]]).astype(np.int64))

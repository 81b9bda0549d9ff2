"""Where the runs start."""

import inspect
from collections.abc import Callable
from typing import Any

from jaxopt2.core import arrays, checks, tree
from jaxopt2.core.node import Node, static
from jaxopt2.core.tracing import Traced, trace
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.base import key_like


class PerRun(Node):
    """A start that each run draws for itself, as `draw(key)`.

    >>> problem = jo.problems.least_squares([[1.0]], [0.0])
    >>> start = jo.PerRun(lambda key: jax.random.normal(key, (1,)))
    >>> len(set(jo.simulate(problem, jo.sgd(0.1), start, steps=1, runs=4).final.ravel().tolist()))
    4
    """

    draw: Callable[[Array], PyTree] = static()


def as_start(x0: Any) -> tuple[PyTree | Traced, PyTree]:
    """What the kernel starts from, and the shapes of the parameters."""
    if inspect.isfunction(x0):
        raise TypeError("x0 is a function: for a start that each run draws, give jo.PerRun(function)")
    if isinstance(x0, PerRun):
        draw = checks.function("PerRun's argument", x0.draw)
        traced = trace(lambda key: arrays.as_params("x0", draw(key)), key_like())
        start, params = traced, traced.code.output
    else:
        start = arrays.as_params("x0", x0)
        params = tree.like(start)
    checks.real("x0", params)
    return start, params

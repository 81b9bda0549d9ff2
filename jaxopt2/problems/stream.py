"""A loss on fresh rows: population risk, or a target that drifts."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxopt2.core import checks
from jaxopt2.core.tracing import foreign, trace, trace_loss
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.base import Batch, Problem, Ticket, key_like
from jaxopt2.sampling.draws import Draws
from jaxopt2.sampling.schemes import Independent, Scheme


class Stream(Problem):
    """`loss(params, row)` on rows that `draw(key, step)` makes afresh, one per slot of each batch.

    >>> noisy = jo.Stream(lambda x, y: (x - y) ** 2, lambda key, step: 3 + jax.random.normal(key))
    >>> runs = jo.simulate(noisy, jo.sgd(0.01), 0.0, steps=1000, runs=100)
    >>> round(float(runs.final.mean()), 1)
    3.0
    """

    source: Any

    def __init__(self, loss: Callable[[PyTree, PyTree], Array], draw: Callable[[Array, Array], PyTree]):
        vars(self).update(
            loss=foreign(checks.function("loss", loss)), source=foreign(checks.function("draw", draw))
        )

    def row_like(self) -> PyTree:
        return self.source.code.output

    def traced(self, params: PyTree) -> Self:
        source = trace(self.source, key_like(), jax.ShapeDtypeStruct((), jnp.int32))
        if not jax.tree.leaves(source.code.output):
            raise ValueError("draw must return a row of at least one array")
        return self.replace(source=source, loss=trace_loss("loss", self.loss, params, source.code.output))

    def scheme(self, sampling: Any, batch_size: int) -> Scheme:
        if not (isinstance(sampling, str) and sampling == "iid"):
            raise ValueError("sampling must be 'iid' for a Stream, which has no rows to choose among")
        return Independent()

    def draw(self, scheme: Scheme, draws: Draws) -> Ticket:
        steps = draws.step.ravel().astype(jnp.int32)
        return Ticket(jax.vmap(jax.vmap(self.source, (0, None)))(draws.keys(), steps))

    def batch(self, scheme: Scheme, ticket: Ticket) -> Batch:
        return Batch(self.loss, ticket.drawn)

"""The mean of a loss over the rows of a data set."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxopt2.core import arrays, checks, tree
from jaxopt2.core.cache import Jitted
from jaxopt2.core.node import static
from jaxopt2.core.tracing import foreign, holds_foreign_code, is_traced, trace, trace_loss
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.base import Batch, Problem, Ticket, key_like
from jaxopt2.problems.chunks import mean_in_chunks
from jaxopt2.sampling.bits import U32, Words, as_key, as_words, threefry
from jaxopt2.sampling.draws import Draws
from jaxopt2.sampling.schemes import Scheme, as_scheme, gather

CHUNK_ROWS = 1024
WHOLE_NUMBERS, CHUNK_NUMBERS = 2**25, 2**20  # in the largest intermediate array


class FiniteSum(Problem):
    """g(params) = Σ w_i g_i / Σ w_i, where g_i is `loss(params, row i of data)`.

    `data` is a pytree of arrays, lists or frames with one leading axis. A `stochastic` loss is
    `loss(params, row, key)`. The problem is a pytree, so its data are arguments of compiled code.

    >>> problem = jo.FiniteSum(lambda x, row: (x - row) ** 2, [1.0, 3.0], weights=[3, 1])
    >>> float(problem(0.0))
    3.0
    """

    data: PyTree
    weights: Array | None
    stochastic: bool = static()
    has_unused_rows: bool = static()  # as far as was known when it was made

    def __init__(
        self, loss: Callable[..., Array], data: PyTree, *, weights: Any = None, stochastic: bool = False
    ):
        _check_arguments(checks.function("loss", loss), stochastic)
        self._fill(foreign(loss), arrays.as_rows("data", data), weights, stochastic)

    def _fill(self, loss: Any, data: PyTree, weights: Any, stochastic: bool) -> None:
        has_unused_rows = False
        if weights is not None:
            weights = arrays.as_vector("weights", weights)
            arrays.row_count({"the data": jax.tree.leaves(data)[0], "weights": weights})
            arrays.require("weights", weights, lambda w: w >= 0, "non-negative")
            with jax.ensure_compile_time_eval():
                if not is_traced(weights) and not weights.any():
                    raise ValueError("weights must not all be zero")
                has_unused_rows = not is_traced(weights) and not weights.all()
        vars(self).update(
            loss=loss,
            data=data,
            weights=weights,
            stochastic=bool(stochastic),
            has_unused_rows=has_unused_rows,
        )

    @property
    def n(self) -> int:
        """The number of rows."""
        return len(jax.tree.leaves(self.data)[0])

    def __call__(self, params: PyTree, key: Any = 0) -> Array:
        """The mean loss. A stochastic loss gets one key per row, derived from `key`."""
        problem, params = self.normalised(), arrays.stack_lists("params", params)
        if holds_foreign_code(self.loss):  # unchecked, since the mean of a bool makes a fine metric
            problem = problem.replace(loss=trace(self.loss, params, *self._inputs_like()))
        return _mean_loss(problem, params, as_words(key) if self.stochastic else None)

    def gradient(self, params: PyTree) -> PyTree:
        """∇g, a chunk of rows at a time, so that many runs can take it at once."""
        whole = Batch(self.loss, self.data, self.normalised().weights)
        return mean_in_chunks(lambda batch: jax.grad(batch)(params), whole, CHUNK_ROWS)

    def normalised(self) -> Self:
        """The same problem with weights of mean 1."""
        if self.weights is None:
            return self
        weights = self.weights / self.weights.max()  # or their sum may overflow
        return self.replace(weights=weights / weights.mean())

    def without_unused(self, rows: Array | bool = True) -> Self:
        """0 times an infinite loss is NaN. So those of these `rows` with no weight become copies of another."""
        may_be_differentiated = rows is True and is_traced(self.weights)
        if not self.has_unused_rows or may_be_differentiated:
            return self
        index = jnp.where(rows & (self.weights == 0), jnp.argmax(self.weights), jnp.arange(self.n))  # type: ignore[arg-type]
        return self.replace(data=jax.tree.map(lambda a: jnp.asarray(a)[index], self.data))

    def row_like(self) -> PyTree:
        return tree.element_like(self.data)

    def _inputs_like(self) -> tuple[PyTree, ...]:
        return (self.row_like(), key_like()) if self.stochastic else (self.row_like(),)

    def traced(self, params: PyTree) -> Self:
        loss = trace_loss("loss", self.loss, params, *self._inputs_like())
        return self.replace(loss=loss).without_unused().normalised()

    def scheme(self, sampling: Any, batch_size: int) -> Scheme:
        return as_scheme(sampling, self.n, batch_size)

    def draw(self, scheme: Scheme, draws: Draws) -> Ticket:
        index = jnp.broadcast_to(scheme.indices(draws, self.n), draws.shape).astype(jnp.int32)
        return Ticket(index, draws.keys() if self.stochastic else None)

    def batch(self, scheme: Scheme, ticket: Ticket) -> Batch:
        rows, weights = jax.tree.map(lambda a: gather(a, ticket.drawn), (self.data, self.weights))
        if (factor := scheme.weight(ticket.drawn)) is not None:
            weights = factor if weights is None else weights * factor
        return Batch(self.loss, rows, weights, ticket.keys)


def _check_arguments(loss: Any, stochastic: bool) -> None:
    try:
        inspect.signature(loss, follow_wrapped=False).bind(*[None] * (3 if stochastic else 2))
    except TypeError as error:
        raise TypeError(
            f"loss must take (params, row), or with stochastic=True (params, row, key): {error}"
        ) from error
    except ValueError:  # a built-in without a signature
        pass


@Jitted
def _mean_loss(problem: FiniteSum, params: PyTree, key: Words | None) -> Array:
    """Jitted, so that all but the loss of one row is traced just once."""
    keys = None if key is None else as_key(threefry(key, jnp.arange(problem.n), U32(0)))
    whole = Batch(problem.loss, problem.data, problem.weights, keys)
    widest = trace(whole, params).code.widest if problem.n > CHUNK_ROWS else 0
    if problem.has_unused_rows and widest <= WHOLE_NUMBERS:
        # A row with a finite loss stays, for the derivative in its weight.
        is_bad = ~jnp.isfinite(Batch.losses(*jax.lax.stop_gradient((whole, params))))
        whole = whole.replace(rows=problem.without_unused(is_bad).data)
    if widest <= WHOLE_NUMBERS:
        return whole(params)
    return mean_in_chunks(lambda batch: batch(params), whole, problem.n * CHUNK_NUMBERS // widest)

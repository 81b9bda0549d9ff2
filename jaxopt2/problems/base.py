"""What a stochastic driver needs from a problem."""

from operator import itemgetter
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxopt2.core import tree
from jaxopt2.core.node import Node
from jaxopt2.core.tracing import Traced
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.sampling.draws import Draws
from jaxopt2.sampling.schemes import Scheme

# A tiny batch of a tiny model is summed row by row. In jax 0.10 each small matrix product has a fixed cost
# several times its arithmetic.
UNROLLED_ROWS = 16 if jax.__version_info__ < (0, 11) else 1


class Batch(Node):
    """The weighted mean of a loss over some rows, as a function of the parameters."""

    loss: Any
    rows: PyTree
    weights: Array | None = None
    keys: Array | None = None

    def __call__(self, params: PyTree) -> Array:
        count = len(jax.tree.leaves(self.rows)[0])
        if count == 1 or (count <= UNROLLED_ROWS and tree.size(params) <= 16):
            return (
                sum(self._of_row(params, *jax.tree.map(itemgetter(i), self._columns)) for i in range(count))
                / count
            )
        return jnp.mean(self.losses(params))

    @property
    def _columns(self) -> tuple[PyTree, Array | None, Array | None]:
        return self.rows, self.weights, self.keys

    def _of_row(self, params: PyTree, row: PyTree, weight: Array | None, key: Array | None) -> Array:
        loss = self.loss(params, row) if key is None else self.loss(params, row, key)
        return loss if weight is None else weight * loss

    def losses(self, params: PyTree) -> Array:
        """Each row's weighted loss."""
        return jax.vmap(self._of_row, (None, 0, 0, 0))(params, *self._columns)

    def row_gradients(self, params: PyTree) -> PyTree:
        """Their gradients, along a leading axis."""
        return jax.vmap(jax.grad(self._of_row), (None, 0, 0, 0))(params, *self._columns)

    @property
    def has_prox(self) -> bool:
        return hasattr(self.loss, "prox") and len(jax.tree.leaves(self.rows)[0]) == 1

    def prox(self, params: PyTree, rate: Array) -> PyTree:
        """The proximal step, where the loss of a single row knows its own."""
        weight = 1 if self.weights is None else self.weights[0]
        return self.loss.prox(params, jax.tree.map(lambda a: a[0], self.rows), weight * rate)


class Ticket(NamedTuple):
    """What is drawn ahead of a step: row numbers or the rows themselves, and keys for the loss."""

    drawn: PyTree
    keys: Array | None = None


class Problem(Node):
    loss: Any

    def row_like(self) -> PyTree:
        """The shapes and dtypes of one row."""
        raise NotImplementedError

    def traced(self, params: PyTree) -> Self:
        """This problem with the user's functions checked and traced for parameters like `params`."""
        raise NotImplementedError

    def scheme(self, sampling: Any, batch_size: int) -> Scheme:
        raise NotImplementedError

    def draw(self, scheme: Scheme, draws: Draws) -> Ticket:
        """Tickets whose leading axes are `draws.shape`."""
        raise NotImplementedError

    def batch(self, scheme: Scheme, ticket: Ticket) -> Batch:
        """The minibatch loss for the ticket of one step of one run."""
        raise NotImplementedError

    def row_width(self) -> int:
        """Roughly how many numbers the loss of one row keeps in flight."""
        return max(tree.size(self.row_like()), self.loss.code.widest if isinstance(self.loss, Traced) else 0)


def key_like() -> Any:
    return jax.eval_shape(_key)


def _key() -> Array:
    return jax.random.key(0, impl="threefry2x32")

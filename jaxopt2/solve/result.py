"""The result of a solve."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core.node import Node, static
from jaxopt2.core.status import Status
from jaxopt2.core.tracing import is_traced
from jaxopt2.core.tree import Array, PyTree


class History(NamedTuple):
    """One entry per iterate, from the start on. Under `jit` or `vmap`, NaN pads it to `max_steps` + 1."""

    x: PyTree
    value: Array
    grad_norm: Array
    step_size: Array  # of the step that led here: the line search's η, or else the distance moved


class Result(Node):
    """Where a solve ended and why. After a failure, `x` is the best finite point that was seen.

    >>> fit = jo.minimize(lambda x: -x, 0.0)
    >>> bool(fit.success), jo.Status(int(fit.status)).name
    (False, 'UNBOUNDED')
    """

    x: PyTree
    value: Array
    grad: PyTree
    status: Array
    steps: Array
    evaluations: Array  # of the value and gradient together
    aux: PyTree = None
    history: History | None = None
    maximizing: bool = static(default=False)

    @property
    def success(self) -> Array:
        return self.status == Status.CONVERGED

    @property
    def message(self) -> Any:
        """The status in words, or an array of them for many solves."""
        if np.ndim(self.status) == 0:
            return Status(int(self.status)).message
        return np.vectorize(lambda status: Status(status).message, otypes=[object])(np.asarray(self.status))

    @property
    def best(self) -> "Result":
        """Of many solves, the successful one with the best value. If none succeeded, the best failure."""
        if np.ndim(self.status) != 1:
            raise ValueError("best needs the result of minimize_many, with one leading axis")
        cost = jnp.nan_to_num(-self.value if self.maximizing else self.value, nan=jnp.inf, posinf=jnp.inf)
        index = jnp.lexsort((cost, ~self.success))[0]
        return jax.tree.map(lambda a: a[index], self)

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.status, np.ndarray | np.generic | jax.Array):
            return f"Result(x={self.x}, value={self.value}, status={self.status})"
        if np.ndim(self.status):
            codes, counts = np.unique(np.asarray(self.status), return_counts=True)
            tally = ", ".join(f"{n:,} {Status(code).name}" for code, n in zip(codes, counts))
            return f"Result of {np.size(self.status):,} solves: {tally}"
        with np.printoptions(threshold=20):
            x = jax.tree.map(np.asarray, self.x)
            work = f"{self.steps} steps, {self.evaluations} evaluations"
            return f"Result: {self.message}\n  value: {self.value} after {work}\n  x: {x}"

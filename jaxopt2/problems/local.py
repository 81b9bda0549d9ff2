"""The derivatives of each row's loss at one point, in float64 and a chunk of rows at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import arrays, settings
from jaxopt2.core.flat import Layout
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.finite_sum import FiniteSum

NUMBERS_AT_ONCE = 2**21


def widened(array: Array) -> np.ndarray:
    return np.asarray(array, float if jnp.issubdtype(array.dtype, jnp.floating) else None)


class Local:
    """A finite sum near `point`, with the parameters as one vector. Row derivatives are without weights."""

    def __init__(self, problem: Any, point: PyTree, name: str):
        if not isinstance(problem, FiniteSum) or problem.stochastic:
            raise TypeError("problem must be a jo.FiniteSum whose loss is not stochastic")
        if hasattr(point, "success"):
            raise TypeError(f"{name} must be a point, not a Result: give its .x")
        self.params = arrays.as_params(name, point)
        try:
            self.width = problem.traced(self.params).row_width()
        except ValueError as error:
            raise ValueError(str(error).replace("x0", name)) from error
        self.problem, self.n = problem.without_unused(), problem.n
        self.eps = max(Layout.of(self.params).eps, float(np.finfo(float).eps))
        self.given_weights = (
            np.ones(self.n) if problem.weights is None else np.asarray(problem.weights, float)
        )
        self.weights = self.given_weights / self.given_weights.mean()
        with jax.enable_x64():
            wide = arrays.as_params(name, point)
            self.x = np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(wide)])
            self.layout = Layout.of(jax.tree.map(lambda a: np.asarray(a, float), wide))
        self.size = len(self.x)

    def loss(self, x: Array, row: PyTree) -> Array:
        return self.problem.loss(self.layout.unravel(x), row)

    def hessian_times(self, x: Array, row: PyTree, v: Array) -> Array:
        return jax.jvp(lambda x: jax.grad(self.loss)(x, row), (x,), (v,))[1]

    def over_rows(
        self, function: Callable[..., Array], numbers: int
    ) -> Callable[..., Iterator[tuple[slice, Any]]]:
        """A generator of (rows, `function(x, row, *args)` for each), where a row needs `numbers` of memory."""
        chunk = min(max(NUMBERS_AT_ONCE // max(numbers, self.width), 1), self.n)
        compiled = jax.jit(lambda x, rows, *args: jax.vmap(lambda row: function(x, row, *args))(rows))
        data = jax.tree.map(np.asarray, self.problem.data)

        def chunks(*args: Any) -> Iterator[tuple[slice, Any]]:
            for first in range(0, self.n, chunk):
                start = min(first, self.n - chunk)  # the last chunk overlaps, to keep one shape
                with jax.enable_x64(), settings.own():
                    values = compiled(
                        self.x, jax.tree.map(lambda a, i=start: widened(a[i : i + chunk]), data), *args
                    )
                yield slice(first, first + chunk), np.asarray(values)[first - start :]

        return chunks

    @functools.cached_property
    def gradients(self) -> Callable[[], Iterator[tuple[slice, np.ndarray]]]:
        return self.over_rows(jax.grad(self.loss), self.size)

    @functools.cached_property
    def hessians(self) -> Callable[[], Iterator[tuple[slice, np.ndarray]]]:
        return self.over_rows(jax.hessian(self.loss), self.size * max(self.size, self.width))

    def hessian(self) -> np.ndarray:
        """Of the weighted mean."""
        return sum(np.tensordot(self.weights[rows], h, 1) for rows, h in self.hessians()) / self.n  # type: ignore[return-value]

    def scatter(self, factors: np.ndarray) -> np.ndarray:
        """Σ factors_i c_i c_iᵀ, where c_i is row i's gradient."""
        return sum((c.T * factors[rows]) @ c for rows, c in self.gradients())  # type: ignore[return-value]

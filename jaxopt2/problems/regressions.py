"""Linear, logistic and Poisson regression."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxopt2.core import arrays, checks, tree
from jaxopt2.core.flat import product
from jaxopt2.core.node import Node
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.finite_sum import FiniteSum


class LinearLoss(Node):
    """A loss that sees the coefficients b only through z = x·b + offset, plus (l2/2)‖b‖²."""

    l2: Array | None

    @staticmethod
    def of_prediction(z: Array, y: Array) -> Array:
        raise NotImplementedError

    def __call__(self, params: Array, row: tuple[Array, ...]) -> Array:
        x, y, *offset = row
        b = jnp.asarray(params)
        if b.shape != x.shape:
            raise ValueError(f"params must have one entry per column of X, {x.shape}, got shape {b.shape}")
        loss = self.of_prediction(sum(offset, product(x, b)), y)
        return loss if self.l2 is None else loss + self.l2 / 2 * jnp.sum(b * b)

    def prox(self, params: Array, row: tuple[Array, ...], rate: Array) -> Array:
        """Solve b⁺ = b − rate·∇g_i(b⁺). The step is along x, so only z⁺ = z − k·ℓ′(z⁺) is unknown."""
        x, y, *offset = row
        shrink = 1 if self.l2 is None else 1 / (1 + rate * self.l2)
        start, k = sum(offset, shrink * product(x, params)), shrink * rate * product(x, x)
        z = self.implicit_prediction(*jax.lax.stop_gradient((start, y, k)))
        slope, curvature = self.derivatives(z, y)
        # One more Newton step carries the derivatives, and is accurate for k both small and large.
        return shrink * (params - rate * (slope + curvature * (start - z)) / (1 + k * curvature) * x)

    def derivatives(self, z: Array, y: Array) -> tuple[Array, Array]:
        return jax.jvp(jax.grad(lambda z: self.of_prediction(z, y)), (z,), (jnp.ones_like(z),))

    def implicit_prediction(self, start: Array, y: Array, k: Array) -> Array:
        """Newton's method, which bisects (on a log scale when far out) unless its steps are shrinking fast."""
        info = jnp.finfo(start.dtype)
        explicit = jnp.nan_to_num(start - k * self.derivatives(start, y)[0]).clip(-info.max / 8, info.max / 8)

        def refine(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            z, low, high, last, turns = carry
            slope, curvature = self.derivatives(z, y)
            excess = z - start + k * slope
            low, high = jnp.where(excess < 0, z, low), jnp.where(excess > 0, z, high)
            newton = z - excess / (1 + k * curvature)
            trusted = (low <= newton) & (newton <= high) & (2 * jnp.abs(newton - z) <= last)
            new = jnp.where(trusted, newton, jnp.sinh((jnp.arcsinh(low) + jnp.arcsinh(high)) / 2))
            return new, low, high, jnp.abs(new - z), turns + 1

        unsettled = lambda c: (c[3] > info.eps**0.5 * (1 + jnp.abs(c[0]))) & (c[4] < 100)
        ends = jnp.minimum(start, explicit), jnp.maximum(start, explicit)
        return jax.lax.while_loop(unsettled, refine, (start, *ends, jnp.full_like(start, jnp.inf), 0))[0]


class SquaredLoss(LinearLoss):
    @staticmethod
    def of_prediction(z: Array, y: Array) -> Array:
        return (z - y) ** 2

    def implicit_prediction(self, start: Array, y: Array, k: Array) -> Array:
        return y  # the last Newton step is exact from anywhere


@jax.custom_jvp
def _softplus(z: Array) -> Array:
    return jax.nn.softplus(z)


_softplus.defjvps(lambda dz, _, z: dz * jax.nn.sigmoid(z))  # one exponential, where autodiff needs three


class LogisticLoss(LinearLoss):
    @staticmethod
    def of_prediction(z: Array, y: Array) -> Array:
        return _softplus((1 - 2 * y) * z)  # softplus(z) − yz, without its cancellation


class PoissonLoss(LinearLoss):
    @staticmethod
    def of_prediction(z: Array, y: Array) -> Array:
        return jnp.exp(z) - y * z


class Regression(FiniteSum):
    """A finite sum whose data are (X, y) or (X, y, offset) and whose loss is a `LinearLoss`."""

    def __init__(self, loss: type[LinearLoss], X: Any, y: Any, l2: Any, weights: Any, offset: Any):
        X = arrays.as_array("X", X, inexact=True)
        if X.ndim != 2 or X.shape[1] == 0:
            raise ValueError(f"X must be a matrix with one row per observation, got shape {X.shape}")
        columns = {"X": X, "y": arrays.as_vector("y", y)}
        if offset is not None:
            columns["offset"] = arrays.as_vector("offset", offset)
        arrays.row_count(columns)
        l2 = checks.number("l2", l2, 0)
        self._fill(
            loss(None if isinstance(l2, float) and l2 == 0 else l2), tuple(columns.values()), weights, False
        )

    def traced(self, params: PyTree) -> Self:
        if not isinstance(self.loss, LinearLoss) or not hasattr(params, "shape"):
            return super().traced(params)
        if params.shape != (shape := self.data[0].shape[1:]):
            raise ValueError(
                f"x0 must have one entry per column of X, {shape}, got shape {tree.shapes(params)}"
            )
        return self.without_unused().normalised()  # our own loss closes over nothing, so it needs no trace


def least_squares(X: Any, y: Any, l2: float = 0, *, weights: Any = None, offset: Any = None) -> Regression:
    """g_i(b) = (x_i·b + offset_i − y_i)² + (l2/2)‖b‖². There is no factor ½ and no intercept is added.

    >>> float(jo.problems.least_squares([[1, 0], [1, 1]], [1, 3])(jnp.zeros(2)))
    5.0
    """
    return Regression(SquaredLoss, X, y, l2, weights, offset)


def logistic(X: Any, y: Any, l2: float = 0, *, weights: Any = None, offset: Any = None) -> Regression:
    """g_i(b) = ln(1 + exp z_i) − y_i z_i + (l2/2)‖b‖², with z_i = x_i·b + offset_i and y_i in {0, 1}.

    >>> round(float(jo.problems.logistic([[1.0], [2.0]], [False, True])(jnp.zeros(1))), 3)
    0.693
    """
    problem = Regression(LogisticLoss, X, y, l2, weights, offset)
    arrays.require("y", problem.data[1], lambda y: (y == 0) | (y == 1), "0 or 1")
    return problem


def poisson(X: Any, y: Any, l2: float = 0, *, weights: Any = None, offset: Any = None) -> Regression:
    """g_i(b) = exp z_i − y_i z_i + (l2/2)‖b‖², with z_i = x_i·b + offset_i: the log link, without ln y_i!.

    >>> float(jo.problems.poisson([[1.0], [2.0]], [0, 4])(jnp.zeros(1)))
    1.0
    """
    problem = Regression(PoissonLoss, X, y, l2, weights, offset)
    arrays.require("y", problem.data[1], lambda y: y >= 0, "non-negative")
    return problem

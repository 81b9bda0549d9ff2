"""The mean and covariance of SGD, linearised at x*. For least squares that is SGD itself.

With z = (x − x*, 1), a step on row i is z ← (I − αJ_i)z, where J_i = [[H_i, c_i], [0, 0]]. So Z = E zzᵀ obeys
Z ← AZAᵀ + α²V(Z), with A = I − α·mean(J_i) and V linear.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import checks
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.local import Local
from jaxopt2.problems.regressions import SquaredLoss
from jaxopt2.schedules import Rate, as_rate, rate_at
from jaxopt2.theory.bounds import step_numbers
from jaxopt2.theory.noise import noise_factors

EXACT_UP_TO = 64  # parameters; V has (p + 1)⁴ entries


class Prediction(NamedTuple):
    """Each field has the leading axes of `steps`. The parameters are one vector."""

    error: Any  # E‖x_t − x*‖²
    mean: Any  # E x_t
    covariance: Any
    gap: Any  # E g(x_t) − g*, to second order
    exact: bool


class Chain(NamedTuple):
    drift: np.ndarray  # mean(J_i)
    noise: np.ndarray  # V as a matrix on flattened Z, or else its constant value

    @classmethod
    def exact(cls, local: Local, batch_size: int, sampling: Any) -> "Chain":
        if (p := local.size) > EXACT_UP_TO:
            raise ValueError(f"exact moments are limited to {EXACT_UP_TO} parameters, but x_star has {p}")
        delta, factors = noise_factors(sampling, local.n, batch_size)

        def jacobian(x: Array, row: PyTree) -> Array:
            top = jnp.column_stack([jax.hessian(local.loss)(x, row), jax.grad(local.loss)(x, row)])
            return jnp.pad(top, ((0, 1), (0, 0))).ravel()

        size, w = (p + 1) ** 2, local.weights
        mean, square = np.zeros(size), np.zeros((size, size))
        for rows, J in local.over_rows(jacobian, p * max(p, local.width))():
            mean += w[rows] @ J / local.n
            square += (J.T * (factors[rows] * w[rows] ** 2)) @ J / local.n
        covariance = delta * (square - np.outer(mean, mean)).reshape((p + 1,) * 4)
        return cls(mean.reshape(p + 1, p + 1), covariance.swapaxes(1, 2).reshape(size, size))

    @classmethod
    def lyapunov(cls, local: Local, batch_size: int, sampling: Any) -> "Chain":
        """With the noise frozen at its value at x*."""
        delta, factors = noise_factors(sampling, local.n, batch_size)
        noise = delta * local.scatter(factors * local.weights**2) / local.n
        return cls(np.pad(local.hessian(), (0, 1)), np.pad(noise, (0, 1)))

    def moments(self, error: np.ndarray, rate: Rate, steps: np.ndarray) -> np.ndarray:
        """Z at each of the ascending `steps`."""
        Z, gaps = np.outer(z := np.append(error, 1), z), np.diff(steps, prepend=0)
        if not callable(rate) and self.noise.shape == Z.shape:
            return self._by_eigenvectors(Z, float(rate), steps)
        if not callable(rate) and steps[-1] > Z.size:
            return self._by_squaring(Z, float(rate), gaps)
        with jax.enable_x64():

            def step(t: Array, Z: Array) -> Array:
                alpha = rate_at(rate, t)
                A = jnp.eye(len(Z)) - alpha * self.drift
                V = self.noise if self.noise.shape == Z.shape else (self.noise @ Z.ravel()).reshape(Z.shape)
                return A @ Z @ A.T + alpha**2 * V

            leg = lambda Z, ends: (jax.lax.fori_loop(ends[0], ends[1], step, Z),) * 2
            return np.asarray(jax.lax.scan(leg, Z, (steps - gaps, steps))[1])

    def _by_eigenvectors(self, Z: np.ndarray, rate: float, steps: np.ndarray) -> np.ndarray:
        curvatures, U = np.linalg.eigh(self.drift)
        ratio, t = np.outer(1 - rate * curvatures, 1 - rate * curvatures), steps[:, None, None]
        series = np.where(ratio == 1, t, (1 - ratio**t) / np.where(ratio == 1, 1, 1 - ratio))
        return U @ (ratio**t * (U.T @ Z @ U) + rate**2 * series * (U.T @ self.noise @ U)) @ U.T

    def _by_squaring(self, Z: np.ndarray, rate: float, gaps: np.ndarray) -> np.ndarray:
        A, steps = np.eye(len(Z)) - rate * self.drift, np.cumsum(gaps)
        power, columns = np.kron(A, A) + rate**2 * self.noise, np.tile(Z.ravel(), (len(steps), 1))
        for bit in range(int(steps[-1]).bit_length()):
            power = power @ power if bit else power
            chosen = (steps >> bit) & 1 == 1
            columns[chosen] = columns[chosen] @ power.T
        return columns.reshape(-1, *Z.shape)

    def predict(self, local: Local, x0: PyTree, learning_rate: Rate, steps: Any, exact: bool) -> Prediction:
        start = Local(local.problem, x0, "x0")
        checks.same_shape("x0", start.params, "x_star", local.params)
        t = step_numbers(steps)
        ascending, back = np.unique(t, return_inverse=True)
        with np.errstate(over="ignore", invalid="ignore"):
            Z = self.moments(start.x - local.x, as_rate("learning_rate", learning_rate), ascending)[
                back.reshape(t.shape)
            ]
            S, mean = Z[..., :-1, :-1], Z[..., :-1, -1]
            error, gap = (
                np.nan_to_num(np.einsum("...ij,ij", S, M), nan=np.inf, posinf=np.inf)
                for M in (np.eye(local.size), self.drift[:-1, :-1] / 2)
            )
            return Prediction(error, local.x + mean, S - mean[..., None] * mean[..., None, :], gap, exact)


def predict(
    problem: Any,
    x_star: PyTree,
    x0: PyTree,
    learning_rate: Rate,
    steps: Any,
    batch_size: int = 1,
    sampling: Any = "iid",
) -> Prediction:
    """The error, mean and covariance of SGD after `steps`: exact for least squares, else linearised at `x_star`.

    A constant rate costs O(log t); a schedule costs O(t).

    >>> problem = jo.problems.least_squares([[1, -1], [1, 0], [1, 1], [1, 2]], [0, 1, 1, 3])
    >>> jo.theory.predict(problem, [0.8, 0.9], [0, 0], 0.05, [1, 10, 10**9]).error.round(5).tolist()
    [1.055, 0.08855, 0.01715]
    """
    local = Local(problem, x_star, "x_star")
    exact = isinstance(problem.loss, SquaredLoss)
    chain = (Chain.exact if exact else Chain.lyapunov)(local, batch_size, sampling)
    return chain.predict(local, x0, learning_rate, steps, exact)


def stable_step(problem: Any, x_star: PyTree, batch_size: int = 1, sampling: Any = "iid") -> float:
    """The constant rate above which SGD's second moment diverges: exact for least squares, else near `x_star`.

    >>> problem = jo.problems.least_squares([[1, -1], [1, 0], [1, 1], [1, 2]], [0, 1, 1, 3])
    >>> round(jo.theory.stable_step(problem, [0.8, 0.9]), 6)
    0.253261
    """
    from scipy.linalg import eigh

    local = Local(problem, x_star, "x_star")
    chain, p = Chain.exact(local, batch_size, sampling), local.size
    H, V = chain.drift[:p, :p], chain.noise.reshape((p + 1,) * 4)[:p, :p, :p, :p].reshape(p * p, p * p)
    if (spectrum := np.linalg.eigvalsh(H))[0] <= 1e-13 * spectrum[-1]:
        raise ValueError("the Hessian at x_star must be positive definite")
    # Stable while α(HS + SH) outweighs α²(HSH + V(S)).
    return float(
        1 / eigh(np.kron(H, H) + V, np.kron(H, np.eye(p)) + np.kron(np.eye(p), H), eigvals_only=True)[-1]
    )

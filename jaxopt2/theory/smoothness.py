"""The constants that the theorems are stated in."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import checks
from jaxopt2.core.flat import irregular, length
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.local import Local
from jaxopt2.problems.regressions import LinearLoss, LogisticLoss, SquaredLoss
from jaxopt2.theory.noise import noise_factors

DENSE_UP_TO = 50  # parameters; above it no Hessian is formed
POWER_ITERATIONS = 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Constants:
    """Any subset of the constants. A bound that needs a missing one says so.

    g is `m`-strongly convex and `L`-smooth. Row i is `L_i`-smooth, and a sampled gradient `L_max`-smooth.
    Its mean square is `s_star` at the minimiser, and at most `s` + `w`·‖∇g‖² everywhere. Unless `certified`,
    these are not known to hold globally, and bounds from them are estimates, not guarantees.

    >>> jo.theory.Constants(m=2, L_max=2, s_star=0.5)
    Constants(m=2, L_max=2, s_star=0.5; not certified)
    """

    m: Any = None
    L: Any = None
    L_max: Any = None
    s_star: Any = None
    s: Any = None
    w: Any = None
    L_i: Any = None
    certified: bool = False

    def given(self) -> dict[str, float]:
        return {
            name: value
            for name in ("m", "L", "L_max", "s_star", "s", "w")
            if (value := vars(self)[name]) is not None
        }

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            checks.number(name, value, 0)

    def need(self, *names: str) -> list[float]:
        if missing := [name for name in names if name not in self.given()]:
            raise ValueError(f"constants lacks {' and '.join(missing)}, which this result needs")
        if "m" in names and self.m == 0:
            raise ValueError(
                "this result needs strong convexity, m > 0: add an l2 penalty or drop collinear columns"
            )
        return [float(vars(self)[name]) for name in names]

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value:.6g}" for name, value in self.given().items())
        return f"Constants({values}; {'certified' if self.certified else 'not certified'})"


class Curvature(NamedTuple):
    m: float
    L: float
    L_i: np.ndarray  # with the weights, as are the squares
    squares: np.ndarray  # ‖c_i‖²
    gradient: np.ndarray
    is_global: bool = False
    growth: float | None = None  # w₀, for least squares


def _of_regression(local: Local, factors: np.ndarray) -> Curvature:
    loss, (X, y, *offset) = local.problem.loss, (np.asarray(a, float) for a in local.problem.data)
    l2, w, b, eye = 0.0 if loss.l2 is None else float(loss.l2), local.weights, local.x, np.eye(local.size)
    with jax.enable_x64():
        slope, bend = map(np.asarray, jax.vmap(loss.derivatives)(sum(offset, X @ b), y))
    gram = lambda scales: (X.T * scales) @ X / local.n
    norms, H = np.einsum("ij,ij->i", X, X), gram(w * bend) + l2 * eye
    squares = w**2 * np.maximum(slope**2 * norms + 2 * l2 * slope * (X @ b) + l2**2 * (b @ b), 0)
    spectrum = np.linalg.eigvalsh(H)
    m = spectrum[0] if spectrum[0] > 1e-13 * spectrum[-1] else 0.0
    found = Curvature(m, spectrum[-1], w * (bend * norms + l2), squares, (w * slope) @ X / local.n + l2 * b)
    if isinstance(loss, LogisticLoss):  # without a penalty there is no global m
        L = np.linalg.eigvalsh(gram(w / 4))[-1] + l2
        return found._replace(m=l2 or m, L=L, L_i=w * (norms / 4 + l2), is_global=l2 > 0)
    if isinstance(loss, SquaredLoss) and m > 0:
        Q = gram(factors * w**2 * 4 * (norms + l2)) + np.mean(factors * w**2) * l2**2 * eye
        return found._replace(
            is_global=True, growth=np.linalg.eigvalsh(np.linalg.solve(H, np.linalg.solve(H, Q).T))[-1]
        )
    return found


def _of_any_loss(local: Local) -> Curvature:
    w, p = local.weights, local.size
    squares, L_i, gradient = np.empty(local.n), np.empty(local.n), np.zeros(p)
    for rows, c in local.gradients():
        squares[rows], gradient = w[rows] ** 2 * np.einsum("ij,ij->i", c, c), gradient + w[rows] @ c / local.n

    def spectral_norm(x: Array, row: PyTree) -> Array:
        _, times = jax.linearize(lambda x: jax.grad(local.loss)(x, row), x)
        power = lambda _, v: times(v / jnp.maximum(length(v), 1e-300))
        return length(jax.lax.fori_loop(0, POWER_ITERATIONS, power, irregular(p, 0, x.dtype)))

    for rows, norms in local.over_rows(spectral_norm, 32 * p)():
        L_i[rows] = w[rows] * norms
    if p <= DENSE_UP_TO:
        low, high = np.linalg.eigvalsh(local.hessian())[[0, -1]]
    else:
        from scipy.sparse.linalg import LinearOperator, eigsh

        products = local.over_rows(local.hessian_times, p)
        times = lambda v: sum(w[rows] @ h for rows, h in products(v.ravel())) / local.n
        top = lambda f: eigsh(
            LinearOperator((p, p), f, dtype=float), 1, which="LA", tol=1e-8, v0=np.cos(np.arange(p))
        )[0][0]
        high = top(times)
        low = 2 * high - top(lambda v: 2 * high * v.ravel() - times(v))
    return Curvature(low if low > 1e-13 * high else 0.0, max(high, -low), L_i, squares, gradient)


def constants(problem: Any, x_star: PyTree, batch_size: int = 1, sampling: Any = "iid") -> Constants:
    """The constants of a finite sum whose minimiser is `x_star`, for SGD with this batch size and sampling.

    They are certified for least squares of full rank and for penalised logistic regression, if `x_star` is
    indeed stationary. Otherwise some or all are local: measured at `x_star`, by Hessian-vector products.

    >>> problem = jo.problems.least_squares([[1, -1], [1, 0], [1, 1], [1, 2]], [0, 1, 1, 3])
    >>> jo.theory.constants(problem, [0.8, 0.9])
    Constants(m=1.38197, L=3.61803, L_max=10, s_star=1.84, s=3.68, w=5.6; certified)
    """
    local = Local(problem, x_star, "x_star")
    delta, factors = noise_factors(sampling, local.n, batch_size)
    found = _of_regression(local, factors) if isinstance(problem.loss, LinearLoss) else _of_any_loss(local)
    L_max, s_star = np.max(found.L_i * factors), np.mean(found.squares * factors)
    w = None if found.m == 0 else 2 * (found.growth or L_max / found.m)
    slack = 1e-3 * np.sqrt(s_star) + 10 * local.eps * found.L * np.linalg.norm(local.x)
    return Constants(
        m=float(found.m),
        L=float(found.L),
        L_max=float(delta * L_max + (1 - delta) * found.L),
        s_star=float(delta * s_star),
        s=float(2 * delta * s_star),
        w=w and float(1 + delta * (w - 1)),
        L_i=found.L_i,
        certified=bool(found.is_global and np.linalg.norm(found.gradient) <= slack),
    )


def importance_weights(constants: Constants) -> np.ndarray:
    """p_i = 1/2n + L_i/2ΣL_j, for `jo.sampling.importance`. L_max is then at most 2·mean(L_i), and s* at most doubles.

    >>> jo.theory.importance_weights(jo.theory.Constants(L_i=[1.0, 3.0])).tolist()
    [0.375, 0.625]
    """
    if constants.L_i is None:
        raise ValueError("constants lacks L_i, which importance weights need")
    L_i = np.asarray(constants.L_i, float)
    return (1 / len(L_i) + L_i / L_i.sum()) / 2

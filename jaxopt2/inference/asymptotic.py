"""Large-sample covariances, computed in float64."""

import statistics
from typing import Any

import jax
import numpy as np

from jaxopt2.core import checks, settings
from jaxopt2.core.tree import PyTree
from jaxopt2.inference.likelihood import has_penalty, is_squared_residual, require_likelihood
from jaxopt2.problems.local import Local
from jaxopt2.problems.regressions import LinearLoss, SquaredLoss


def _inverse_hessian(local: Local) -> np.ndarray:
    """Of the weighted sum. The variables are scaled first, so their units do not look like singularity."""
    H = local.hessian() * local.given_weights.sum()
    if np.all(np.isfinite(H)) and np.all(np.diag(H) > 0):
        units = np.outer(np.diag(H) ** -0.5, np.diag(H) ** -0.5)
        curvatures, U = np.linalg.eigh(H * units)
        if curvatures[0] > max(1e-14, (10 * local.eps) ** 2) * curvatures[-1]:
            return (U / curvatures) @ U.T * units
    flat = np.flatnonzero(np.diag(H) <= 0).tolist()
    raise ValueError(
        f"the Hessian at x_hat is singular or indefinite{f' in entries {flat}' if flat else ''}: "
        "look for collinear columns, a level with only one outcome, a loss with kinks, or a failed fit"
    )


@settings.own()
def _covariance(local: Local, kind: str, frequency: bool = False, likelihood: bool = False) -> np.ndarray:
    checks.choice("kind", kind, ("sandwich", "fisher"))
    inverse, w = _inverse_hessian(local), local.given_weights
    if kind == "sandwich":
        return inverse @ local.scatter(w if frequency else w**2) @ inverse
    loss = local.problem.loss
    is_built_in = isinstance(loss, LinearLoss)
    if bool(loss.l2) if is_built_in else not likelihood and has_penalty(local):
        raise ValueError('kind "fisher" does not hold for a loss with a penalty, such as l2: use "sandwich"')
    if isinstance(loss, SquaredLoss) or not (is_built_in or likelihood) and is_squared_residual(local):
        return _dispersion(local, frequency) * inverse
    if not (frequency or likelihood or np.all((w == 0) | (w == 1))):
        raise ValueError(
            'kind "fisher" does not hold with sampling weights: use "sandwich", '
            "or frequency=True if the weights count identical rows"
        )
    if not (is_built_in or likelihood):
        require_likelihood(local, inverse)
    return inverse


def _dispersion(local: Local, frequency: bool) -> float:
    w = local.given_weights
    freedom = (w.sum() if frequency else np.count_nonzero(w)) - local.size
    if freedom <= 0:
        raise ValueError("problem must have more rows than coefficients to estimate the dispersion")
    return 2 * sum(w[rows] @ values for rows, values in local.over_rows(local.loss, local.size)()) / freedom


def covariance(
    problem: Any, x_hat: PyTree, kind: str = "sandwich", *, frequency: bool = False, likelihood: bool = False
) -> np.ndarray:
    """The covariance of the minimiser `x_hat`, with the parameters as one vector.

    "sandwich" is H⁻¹CH⁻¹/n (HC0), and holds even if the model is wrong. "fisher" is H⁻¹/n for a negative
    log-likelihood, and has the dispersion estimated for squared residuals. It is refused where it does not hold,
    unless `likelihood` vouches for the loss. Weights are taken as precisions or sampling weights, or with
    `frequency` as counts of identical rows.

    >>> problem = jo.problems.least_squares([[1, -1], [1, 0], [1, 1], [1, 2]], [0, 1, 1, 3])
    >>> (4 * jo.inference.covariance(problem, [0.8, 0.9])).round(4).tolist()
    [[0.1056, 0.0488], [0.0488, 0.0824]]
    """
    return _covariance(Local(problem, x_hat, "x_hat"), kind, frequency, likelihood)


def standard_errors(
    problem: Any, x_hat: PyTree, kind: str = "sandwich", *, frequency: bool = False, likelihood: bool = False
) -> PyTree:
    """The roots of the diagonal of `covariance`, shaped like `x_hat`.

    >>> jo.inference.standard_errors(jo.problems.least_squares([[1], [1]], [0, 2]), [1.0], "fisher").round(6).tolist()
    [1.0]
    """
    local = Local(problem, x_hat, "x_hat")
    return local.layout.unravel(np.sqrt(np.diag(_covariance(local, kind, frequency, likelihood))))


def averaged_interval(
    problem: Any,
    x_bar: PyTree,
    steps: int,
    level: float = 0.95,
    *,
    batch_size: int = 1,
    population: bool = False,
) -> tuple[PyTree, PyTree]:
    """The ends of an interval around `x_bar`, the mean of `steps` iterates of SGD with independent draws.

    The rate must decay as t^−ν with ½ < ν < 1. The interval is for this data set's minimiser, with variance
    Σ/(steps·batch_size), where Σ = H⁻¹CH⁻¹. For the `population`'s, the data's own Σ/n is added.

    >>> problem = jo.problems.least_squares([[1.0], [1.0]], [0.0, 2.0])
    >>> [round(float(end[0]), 3) for end in jo.inference.averaged_interval(problem, [1.0], 10_000)]
    [0.98, 1.02]
    """
    local = Local(problem, x_bar, "x_bar")
    draws = checks.count("steps", steps) * checks.count("batch_size", batch_size)
    z = statistics.NormalDist().inv_cdf((1 + checks.number("level", level, 0, 1, ends="()")) / 2)
    half = z * np.sqrt(np.diag(_covariance(local, "sandwich")) * (local.n / draws + bool(population)))
    return jax.tree.map(
        np.asarray, (local.layout.unravel(local.x - half), local.layout.unravel(local.x + half))
    )

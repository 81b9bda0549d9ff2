"""What the data of a built-in regression say about its minimum. These run on the host, so not under `jit`."""

import functools
from typing import Any

import numpy as np

from jaxopt2.core.tracing import is_tracing
from jaxopt2.problems.regressions import LinearLoss, LogisticLoss, Regression, SquaredLoss

MAX_COLUMNS = 256
SAMPLE_ROWS = 2048
SATURATED = 7.0  # a prediction this far out leaves its row a thousandth of the usual weight


def can_be_examined(problem: Any) -> bool:
    if is_tracing() or not (isinstance(problem, Regression) and isinstance(problem.loss, LinearLoss)):
        return False
    X = problem.data[0]
    return (isinstance(X, np.ndarray) or len(X.devices()) == 1) and X.shape[1] <= MAX_COLUMNS


def _spectrum(rows: np.ndarray, ridge: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """Of the Gram matrix with its columns scaled alike: the eigenvalues, and the directions in the columns' units."""
    rows = rows.astype(float)
    gram = rows.T @ rows / max(len(rows), 1) + ridge * np.eye(rows.shape[1])
    sizes = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1))
    values, directions = np.linalg.eigh(gram / sizes / sizes[:, None])
    return values, directions / sizes[:, None]


def is_collinear(problem: Regression) -> bool:
    """Whether a sample of the rows has columns so nearly dependent that float32 may miss the minimum."""
    X, l2 = np.asarray(problem.data[0]), problem.loss.l2
    values, _ = _spectrum(X[:: 1 + len(X) // SAMPLE_ROWS], 0.0 if l2 is None else float(l2))
    return bool(values[0] < 1e-4 * values[-1])


def is_separated(problem: Regression, fits: np.ndarray, weights: Any = None) -> np.ndarray:
    """For each row of `fits` (and of `weights`): whether the loss falls for ever along some direction.

    Such a direction improves only rows that the fit already predicts with near certainty, and leaves the rest alone.
    """
    if isinstance(problem.loss, SquaredLoss) or problem.loss.l2 is not None:
        return np.zeros(len(fits), bool)
    X, y, *offset = map(np.asarray, problem.data)
    # The side that lowers it.
    gain = 2 * y - 1 if isinstance(problem.loss, LogisticLoss) else np.where(y == 0, -1, 0)
    weights = problem.weights if weights is None else weights
    used = np.broadcast_to(True if weights is None else np.asarray(weights) > 0, (len(fits), len(X)))

    @functools.cache
    def falls(pattern: bytes) -> bool:
        saturated, others = np.frombuffer(pattern, bool).reshape(2, -1)
        return _has_free_descent(gain[saturated, None] * X[saturated], X[others])

    found = np.zeros(len(fits), bool)
    with np.errstate(all="ignore"):
        for i, (fit, rows) in enumerate(zip(fits, used)):
            saturated = rows & (gain * sum(offset, X @ fit) > SATURATED)
            found[i] = saturated.any() and falls(np.stack([saturated, rows & ~saturated]).tobytes())
    return found


def _has_free_descent(gains: np.ndarray, fixed: np.ndarray) -> bool:
    """Whether some d has fixed·d = 0 and gains·d ≥ 0, not all zero."""
    for rows in (fixed[:: 1 + len(fixed) // SAMPLE_ROWS], fixed):
        values, directions = _spectrum(rows)
        if values[0] > 1e-14:
            return False
    from scipy.optimize import linprog

    free = directions[:, values <= 1e-14]
    slopes = gains @ free
    # The rest is rounding.
    slopes = np.where(np.abs(slopes) > 1e-6 * (np.abs(gains) @ np.abs(free)), slopes, 0)
    slopes = np.unique(slopes / np.maximum(np.abs(slopes).max(axis=1, keepdims=True), 1e-300), axis=0)
    best = linprog(-slopes.sum(axis=0), -slopes, np.zeros(len(slopes)), bounds=(-1, 1))
    return bool(best.success and best.fun < -1e-6)

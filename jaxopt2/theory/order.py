"""The order of convergence, from a sequence of errors."""

from typing import Any, NamedTuple

import numpy as np


class Order(NamedTuple):
    order: float
    rate: float


def convergence_order(errors: Any) -> Order:
    """Fit err_{t+1} = rate · err_t^order to the later half of the errors that are above rounding level.

    >>> [round(value, 2) for value in jo.theory.convergence_order([0.1, 5e-3, 1.25e-5, 7.8e-11, 1e-17, 1e-17])]
    [2.0, 0.5]
    """
    given = np.asarray(errors)
    if given.ndim != 1 or given.dtype.kind not in "iuf" or np.any(given < 0):
        raise ValueError("errors must be a one-dimensional sequence of non-negative numbers")
    eps, e = np.finfo(given.dtype if given.dtype.kind == "f" else float).eps, given.astype(float)
    top = np.max(e, initial=0, where=np.isfinite(e))
    # Rounding level is where the errors are tiny beside the largest, or small and never fall again.
    lowest_from_here = np.fmin.accumulate(e[::-1])[::-1]
    spent = ~(e > 100 * eps * top) | (
        (e < eps**0.5 * top) & (e < 2 * lowest_from_here) & (np.append(np.diff(e), -1) >= 0)
    )
    logs = np.log(e[: np.argmax(spent) if spent.any() else len(e)])
    logs = logs[max(min(len(logs) // 2, len(logs) - 4), 0) :]
    if len(logs) < 3 or np.ptp(logs[:-1]) == 0:
        raise ValueError("errors must have at least three different values above rounding level")
    order = float(np.polyfit(logs[:-1], logs[1:], 1)[0])
    exponent = round(order) if abs(order - round(order)) < 0.1 else order  # a small slip would swamp the rate
    return Order(order, float(np.exp(np.mean(logs[1:] - exponent * logs[:-1]))))

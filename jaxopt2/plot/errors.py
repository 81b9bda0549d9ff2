"""Expected error against the step."""

from typing import Any

import numpy as np

from jaxopt2.ensemble.estimate import Estimate
from jaxopt2.ensemble.result import Ensemble
from jaxopt2.plot import canvas


def expected_error(ensembles: Any, ax: Any = None, *, metric: str = "error", level: float = 0.95) -> Any:
    """Draw the mean of `metric` with its confidence band, on log axes.

    `ensembles` is an `Ensemble` or an `Estimate`, a list of them, or a dict from label to one. The step axis
    leaves out step 0. A metric that is not positive gets a linear axis. The legend counts diverged runs.

    >>> problem = jo.problems.least_squares([[1.0], [1.0]], [0.0, 2.0])
    >>> runs = jo.simulate(problem, jo.sgd(0.01), [0.0], steps=1000, runs=64, x_star=[1.0])
    >>> jo.plot.expected_error({"α = 0.01": runs}).get_yscale()
    'log'
    """
    curves = [(label, item, _estimate(item, metric)) for label, item in canvas.labelled(ensembles)]
    ax = canvas.axes(ax)
    named, means = [], []
    for label, item, estimate in curves:
        shown = estimate.steps > 0
        steps, (low, high) = estimate.steps[shown], estimate.interval(level)
        diverged = np.count_nonzero(item.diverged) if isinstance(item, Ensemble) else 0
        notes = [label] if label is not None else []
        notes += [f"({diverged:,} of {estimate.runs:,} runs diverged)"] if diverged else []
        means.append(_drawable(estimate.mean[shown]))
        (line,) = ax.plot(
            steps, means[-1], label=" ".join(notes) or None, marker="o" if len(steps) == 1 else ""
        )
        band = _drawable(low[shown]), _drawable(high[shown])
        ax.fill_between(steps, *band, color=line.get_color(), alpha=0.25, linewidth=0)
        named += [line] if notes else []
    values = np.concatenate(means)
    logarithmic = np.any(values > 0) and not np.any(values < 0)
    ax.set(xscale="log", yscale="log" if logarithmic else "linear", xlabel="step")
    names = dict.fromkeys("‖x − x*‖²" if e.name == "error" else canvas.plain(e.name) for *_, e in curves)
    ax.set_ylabel(f"mean {', '.join(names)}")
    canvas.legend(ax, *named)
    return ax


def _drawable(values: np.ndarray) -> np.ndarray:
    """Leave a gap where a diverging mean would overflow the axis's own arithmetic."""
    return np.where(np.abs(values) < 1e100, values, np.nan)


def _estimate(item: Any, metric: str) -> Estimate:
    if not isinstance(item, Ensemble | Estimate):
        raise TypeError(f"ensembles must hold results of jo.simulate, got {type(item).__name__}")
    estimate = item[metric] if isinstance(item, Ensemble) else item
    if estimate.run_axis:
        raise ValueError(
            "ensembles holds a whole sweep: pick one setting with .at(...), or use jo.plot.sweep"
        )
    if estimate.mean.ndim != 1:
        raise ValueError(
            f"metric {metric!r} must be one scalar per run and step, but its mean has shape {estimate.mean.shape}"
        )
    return estimate

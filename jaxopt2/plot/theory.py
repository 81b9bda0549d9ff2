"""Bounds and predictions against the step, and errors against a hyper-parameter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxopt2.ensemble.result import Ensemble
from jaxopt2.ensemble.sweep import Sweep
from jaxopt2.plot import canvas
from jaxopt2.plot.errors import expected_error
from jaxopt2.theory import Constants, constants, distance_bound, predict


def _bound_name(known: Constants) -> str:
    return "Theorem 2" if known.certified else "Theorem 2, uncertified constants"


def against_theory(
    runs: Ensemble, problem: Any, x_star: Any, x0: Any, learning_rate: float, ax: Any = None, **sampling: Any
) -> Any:
    """SGD's simulated error, with Theorem 2's bound and `theory.predict`. Give `batch_size` and `sampling` as run.

    >>> problem = jo.problems.least_squares([[1.0], [1.0]], [0.0, 2.0])
    >>> runs = jo.simulate(problem, jo.sgd(0.01), [0.0], steps=1000, runs=64, x_star=[1.0])
    >>> len(jo.plot.against_theory(runs, problem, [1.0], [0.0], 0.01).lines)
    3
    """
    known, predicted = (
        constants(problem, x_star, **sampling),
        predict(problem, x_star, x0, learning_rate, runs.steps, **sampling),
    )
    bound = distance_bound(known, learning_rate, runs.steps, predicted.error[0])
    ax = expected_error({f"mean of {runs.runs:,} runs": runs}, ax)
    ax.plot(
        runs.steps[1:],
        predicted.error[1:],
        "k:",
        label="exact" if predicted.exact else "linearised prediction",
    )
    ax.plot(runs.steps[1:], bound[1:], "--", color="0.4", label=_bound_name(known))
    canvas.legend(ax)
    return ax


def bounds(
    constants: Constants, learning_rates: Sequence[float], steps: int, initial_error: float, ax: Any = None
) -> Any:
    """Theorem 2's bound up to `steps`, for each learning rate.

    >>> len(jo.plot.bounds(jo.theory.Constants(m=2, L_max=2, s_star=0.5), [0.002, 0.006], 3000, 1.0).lines)
    2
    """
    t = np.unique(np.linspace(0, steps, 400).round())
    curves = {rate: distance_bound(constants, rate, t, initial_error) for rate in learning_rates}
    ax = canvas.axes(ax)
    for rate, curve in curves.items():
        ax.plot(t, curve, label=f"step size {rate:g}")
    ax.set(yscale="log", xlabel="step", ylabel="bound on E‖x − x*‖²", title=_bound_name(constants))
    canvas.legend(ax)
    return ax


def sweep(runs: Sweep, ax: Any = None, *, metric: str = "error", level: float = 0.95) -> Any:
    """The last mean of `metric` against the grid's first keyword, with a line for each setting of the others.

    A cross at the top marks a setting where some run diverged.

    >>> problem = jo.problems.least_squares([[1.0], [1.0]], [0.0, 2.0])
    >>> runs = jo.sweep(problem, jo.sgd, {"learning_rate": [0.01, 0.1, 9]}, [0.0], steps=99, runs=9, x_star=[1.0])
    >>> jo.plot.sweep(runs).get_xlabel()
    'learning_rate'
    """
    if not isinstance(runs, Sweep):
        raise TypeError(f"runs must be the result of jo.sweep, got {type(runs).__name__}")
    (name, values), *others = runs.grid.items()
    mean, low, high = (a[..., -1] for a in (runs[metric].mean, *runs[metric].interval(level)))
    diverged, order, ax = np.any(runs.diverged, axis=-1), np.argsort(values), canvas.axes(ax)
    for index in np.ndindex(mean.shape[1:]):
        at = (order, *index)
        label = ", ".join(
            f"{canvas.plain(keyword)} = {grid[i]:g}" for (keyword, grid), i in zip(others, index)
        )
        shown = lambda a, at=at: np.where(diverged[at], np.nan, a[at])
        (line,) = ax.plot(values[order], shown(mean), "o-", markersize=3, label=label or None)
        known = (low[at] > 0) | (mean[at] <= 0)  # a log axis cannot show a band that reaches below zero
        ax.fill_between(
            values[order], shown(low), shown(high), known, color=line.get_color(), alpha=0.25, linewidth=0
        )
        lost = values[order][diverged[at]]
        ax.plot(
            lost, np.full(len(lost), 0.97), "x", color=line.get_color(), transform=ax.get_xaxis_transform()
        )
    if diverged.any():
        ax.plot([], [], "kx", label="diverged")
    scale = lambda a: "log" if a.size and a.min() > 0 and a.max() > 10 * a.min() else "linear"
    ax.set(xscale=scale(values), yscale=scale(mean[~diverged]), xlabel=canvas.plain(name))
    if ax.get_yscale() == "log" and mean[~diverged].max() > 1e6 * (best := mean[~diverged].min()):
        ax.set_ylim(best / 2, 1e6 * best)  # unstable settings would flatten the rest
    ax.set_ylabel(f"mean {canvas.plain(metric)} at step {runs.steps[-1]:,}")
    canvas.legend(ax)
    return ax

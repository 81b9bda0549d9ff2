"""A metric against a hyper-parameter."""

from typing import Any

import numpy as np

from jaxopt2.ensemble.sweep import Sweep
from jaxopt2.plot import canvas


def sweep(runs: Any, ax: Any = None, *, metric: str = "error", level: float = 0.95) -> Any:
    """The last mean of `metric` against the grid's first keyword, with a line for each setting of the others.

    `runs` is a sweep, a list of them, or a dict from label to one. A cross at the top marks a setting
    where some run diverged.

    >>> problem = jo.problems.least_squares([[1.0], [1.0]], [0.0, 2.0])
    >>> runs = jo.sweep(problem, jo.sgd, {"learning_rate": [0.01, 0.1, 9]}, [0.0], steps=99, runs=9, x_star=[1.0])
    >>> jo.plot.sweep(runs).get_xlabel()
    'learning_rate'
    """
    sweeps = canvas.labelled(runs)
    for _, item in sweeps:
        if not isinstance(item, Sweep):
            raise TypeError(f"runs must hold results of jo.sweep, got {type(item).__name__}")
        if item[metric].mean.ndim != len(item.keywords) + 1:
            raise ValueError(f"metric {metric!r} must be one scalar per run and step")
    ax = canvas.axes(ax)
    lines = [line for label, item in sweeps for line in _draw(ax, label, item, metric, level)]
    if any(item.diverged.any() for _, item in sweeps):
        ax.plot([], [], "kx", label="diverged")

    values, means = (np.concatenate(axis) for axis in zip(*(line.get_data() for line in lines)))
    means = means[np.isfinite(means)]
    scale = lambda a: "log" if a.size and a.min() > 0 and a.max() > 10 * a.min() else "linear"
    ax.set(xscale=scale(values), yscale=scale(means))
    if ax.get_yscale() == "log" and means.max() > 1e6 * means.min():
        ax.set_ylim(means.min() / 2, 1e6 * means.min())  # unstable settings would flatten the rest
    listed = lambda words: ", ".join(dict.fromkeys(words))
    ax.set_xlabel(listed(canvas.plain(item.keywords[0]) for _, item in sweeps))
    ax.set_ylabel(
        f"mean {canvas.plain(metric)} at step " + listed(f"{item.steps[-1]:,}" for _, item in sweeps)
    )
    canvas.legend(ax, *(lines if sweeps[0][0] is not None else ()))
    return ax


def _draw(ax: Any, label: str | None, runs: Sweep, metric: str, level: float) -> list[Any]:
    (_, values), *others = runs.grid.items()
    mean, low, high = (a[..., -1] for a in (runs[metric].mean, *runs[metric].interval(level)))
    diverged, order, lines = np.any(runs.diverged, axis=-1), np.argsort(values), []
    for index in np.ndindex(mean.shape[1:]):
        at = (order, *index)
        words = [f"{canvas.plain(keyword)} = {grid[i]:g}" for (keyword, grid), i in zip(others, index)]
        shown = lambda a, at=at: np.where(diverged[at], np.nan, a[at])
        text = ", ".join(words if label is None else [label, *words])
        lines += ax.plot(values[order], shown(mean), "o-", markersize=3, label=text or None)
        known = (low[at] > 0) | (mean[at] <= 0)  # a log axis cannot show a band that reaches below zero
        color, lost = lines[-1].get_color(), values[order][diverged[at]]
        ax.fill_between(values[order], shown(low), shown(high), known, color=color, alpha=0.25, linewidth=0)
        ax.plot(lost, np.full(len(lost), 0.97), "x", color=color, transform=ax.get_xaxis_transform())
    return lines

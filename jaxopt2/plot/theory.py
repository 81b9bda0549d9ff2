"""Bounds and predictions against the step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxopt2.ensemble.result import Ensemble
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

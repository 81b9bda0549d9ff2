"""Differentiable optimisers on JAX, and thousands of runs of them at once."""

from jaxopt2 import plot, problems, sampling, schedules
from jaxopt2.core.rule import iterate
from jaxopt2.ensemble.estimate import Estimate
from jaxopt2.ensemble.result import Ensemble
from jaxopt2.ensemble.simulate import PerRun, simulate
from jaxopt2.optimizers.averaged import averaged
from jaxopt2.optimizers.first_order import (
    adagrad,
    adam,
    adaptive,
    heavy_ball,
    momentum,
    nesterov,
    rmsprop,
    sgd,
)
from jaxopt2.problems import FiniteSum, Stream

__all__ = [
    "Ensemble",
    "Estimate",
    "FiniteSum",
    "PerRun",
    "Stream",
    "adagrad",
    "adam",
    "adaptive",
    "averaged",
    "heavy_ball",
    "iterate",
    "momentum",
    "nesterov",
    "plot",
    "problems",
    "rmsprop",
    "sampling",
    "schedules",
    "sgd",
    "simulate",
]

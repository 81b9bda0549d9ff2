"""Differentiable optimisers on JAX, and thousands of runs of them at once."""

from jaxopt2 import distances, inference, interop, plot, problems, prox, sampling, schedules, theory
from jaxopt2.core.conventions import iterate
from jaxopt2.core.status import Status
from jaxopt2.descent import line_search
from jaxopt2.ensemble.estimate import Estimate
from jaxopt2.ensemble.result import Ensemble
from jaxopt2.ensemble.simulate import simulate
from jaxopt2.ensemble.start import PerRun
from jaxopt2.ensemble.sweep import Sweep, sweep
from jaxopt2.ensemble.tune import Tuned, tune
from jaxopt2.optimizers.averaged import averaged
from jaxopt2.optimizers.bfgs import bfgs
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
from jaxopt2.optimizers.gradient_descent import gradient_descent
from jaxopt2.optimizers.lbfgs import lbfgs
from jaxopt2.optimizers.lbfgsb import lbfgsb
from jaxopt2.optimizers.newton import newton
from jaxopt2.optimizers.newton_cg import newton_cg
from jaxopt2.optimizers.proximal_gradient import proximal_gradient
from jaxopt2.optimizers.proximal_point import implicit_sgd, proximal_point
from jaxopt2.optimizers.svrg import svrg
from jaxopt2.parallel import Checkpoint
from jaxopt2.problems import FiniteSum, Stream
from jaxopt2.solve import scalar
from jaxopt2.solve.flow import gradient_flow
from jaxopt2.solve.many import minimize_many
from jaxopt2.solve.minimize import maximize, minimize
from jaxopt2.solve.result import Result

__version__ = "0.3.0"

__all__ = [
    "Checkpoint",
    "Ensemble",
    "Estimate",
    "FiniteSum",
    "PerRun",
    "Result",
    "Status",
    "Stream",
    "Sweep",
    "Tuned",
    "adagrad",
    "adam",
    "adaptive",
    "averaged",
    "bfgs",
    "distances",
    "gradient_descent",
    "gradient_flow",
    "heavy_ball",
    "implicit_sgd",
    "inference",
    "interop",
    "iterate",
    "lbfgs",
    "lbfgsb",
    "line_search",
    "maximize",
    "minimize",
    "minimize_many",
    "momentum",
    "nesterov",
    "newton",
    "newton_cg",
    "plot",
    "problems",
    "prox",
    "proximal_gradient",
    "proximal_point",
    "rmsprop",
    "sampling",
    "scalar",
    "schedules",
    "sgd",
    "simulate",
    "svrg",
    "sweep",
    "theory",
    "tune",
]

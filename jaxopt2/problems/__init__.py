"""Things to minimise."""

from jaxopt2.problems.finite_sum import FiniteSum
from jaxopt2.problems.functions import rosenbrock
from jaxopt2.problems.regressions import least_squares, logistic, poisson
from jaxopt2.problems.stream import Stream

__all__ = ["FiniteSum", "Stream", "least_squares", "logistic", "poisson", "rosenbrock"]

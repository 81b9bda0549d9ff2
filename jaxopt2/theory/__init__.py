"""What to expect of SGD before running it: constants, bounds, plans and predictions."""

from jaxopt2.theory.bounds import Plan, distance_bound, gap_bound, lemma1, lemma2, plan, robbins_monro
from jaxopt2.theory.control_variate import expected_error
from jaxopt2.theory.moments import Prediction, predict, stable_step
from jaxopt2.theory.order import Order, convergence_order
from jaxopt2.theory.smoothness import Constants, constants, importance_weights

__all__ = [
    "Constants",
    "Order",
    "Plan",
    "Prediction",
    "constants",
    "convergence_order",
    "distance_bound",
    "expected_error",
    "gap_bound",
    "importance_weights",
    "lemma1",
    "lemma2",
    "plan",
    "predict",
    "robbins_monro",
    "stable_step",
]

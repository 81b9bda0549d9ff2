"""Resamples that leave a direction of the parameters undetermined. A solver stops anywhere along it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import linear, loops
from jaxopt2.core.cache import Jitted
from jaxopt2.core.flat import Layout, irregular
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.finite_sum import FiniteSum
from jaxopt2.problems.local import Local, widened

MATRIX_UP_TO = 256  # parameters
NUMBERS_AT_ONCE = 2**22
ROUNDING, COLLAPSE = (
    1e-14,
    1e-5,
)  # a least curvature this small is none: by itself, and beside the whole data's


class Identification:
    """It compares Hessians in float64, with the variables scaled alike."""

    def __init__(self, local: Local):
        self.local, self.units = local, np.ones(local.size)
        with jax.enable_x64():
            problem = local.problem.replace(data=jax.tree.map(widened, local.problem.data), weights=None)
            self.problem = problem.traced(local.layout.unravel(local.x))
        if local.size > MATRIX_UP_TO:
            spread = np.sqrt(sum(local.weights[rows] @ c**2 for rows, c in local.gradients()))
            self.units = 1 / np.where(spread > 1e-8 * spread.max(), spread, np.median(spread) or 1)

    def is_lost(self, fits: np.ndarray, weights: np.ndarray, held: np.ndarray) -> np.ndarray:
        """For each row of flat `fits` and its `weights`. Entries that a constraint has `held` need no curvature."""
        local = self.local
        fits, weights = np.vstack([local.x, fits]), np.vstack([local.weights, weights])
        held = np.vstack([np.mean(held, axis=0) > 0.5, held])
        width = min(local.size, MATRIX_UP_TO) * max(local.n, local.size) * (1 + local.width // local.size)
        static = dict(layout=local.layout, at_once=max(NUMBERS_AT_ONCE // width, 1))
        with jax.enable_x64():
            whole, *least = np.asarray(
                _least_curvatures(self.problem, self.units, fits, weights, held, **static)
            )
        return ~(np.array(least) > np.fmax(ROUNDING, COLLAPSE * whole))


@Jitted
def _least_curvatures(problem: FiniteSum, units: Array, *lanes: Array, layout: Layout, at_once: int) -> Any:
    def least(lane: PyTree) -> Array:
        x, weights, held = lane
        gradient = jax.grad(lambda x: problem.replace(weights=weights)(layout.unravel(x)))
        if len(x) > MATRIX_UP_TO:  # estimated by one solve, and relative to a typical curvature
            _, times = jax.linearize(gradient, x)
            free, probe = units * ~held, irregular(len(x), 0, x.dtype) * ~held
            operator = lambda v: free * times(free * v)
            return (
                (probe @ probe) ** 2
                / (probe @ linear.conjugate_gradient(operator, probe, 0.4))
                / (probe @ operator(probe))
            )
        hessian = jnp.where(held | held[:, None], jnp.eye(len(x)), jax.jacfwd(gradient)(x))
        sizes = jnp.sqrt(jnp.abs(jnp.diagonal(hessian)))
        return jnp.linalg.eigvalsh(jnp.nan_to_num(hessian / sizes / sizes[:, None]))[0]

    return loops.map_in_chunks(least, lanes, at_once)

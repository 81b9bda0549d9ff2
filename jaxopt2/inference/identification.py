"""Resamples that leave a direction of the parameters undetermined. A solver stops anywhere along it."""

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
ROUNDING = 1e-14  # a least curvature this small is none
COLLAPSE = 1e-5  # and so is one this small beside the whole data's


class Identification:
    """It compares Hessians in float64. The variables are scaled by a resample's curvatures at the first fit, so a
    curvature that fades along an asymptote counts as lost too."""

    def __init__(self, local: Local, maximizing: bool):
        self.local, self.maximizing, self.units = local, maximizing, np.ones(local.size)
        with jax.enable_x64():
            problem = local.problem.replace(data=jax.tree.map(widened, local.problem.data), weights=None)
            self.problem = problem.traced(local.layout.unravel(local.x))
        if local.size > MATRIX_UP_TO:
            spread = np.sqrt(sum(local.weights[rows] @ c**2 for rows, c in local.gradients()))
            self.units = 1 / np.where(spread > 1e-8 * spread.max(), spread, np.median(spread) or 1)

    def is_lost(self, fits: np.ndarray, weights: np.ndarray, held: np.ndarray) -> np.ndarray:
        """For each row of flat `fits` and its `weights`. Entries that a constraint has `held` need no curvature."""
        local = self.local
        whole = local.x, local.weights, np.mean(held, axis=0) > 0.5
        lanes = tuple(map(np.vstack, zip(whole, (fits, weights, held))))
        width = min(local.size, MATRIX_UP_TO) * max(local.n, local.size) * (1 + local.width // local.size)
        static = dict(
            layout=local.layout, sign=1 - 2 * self.maximizing, at_once=max(NUMBERS_AT_ONCE // width, 1)
        )
        with jax.enable_x64():
            least = np.asarray(_least_curvatures(self.problem, self.units, local.x, lanes, **static))
        return ~(least[1:] > np.fmax(ROUNDING, COLLAPSE * least[0]))


@Jitted
def _least_curvatures(
    problem: FiniteSum, units: Array, x_hat: Array, lanes: PyTree, *, layout: Layout, sign: int, at_once: int
) -> Array:
    def least(lane: PyTree) -> Array:
        x, weights, held = lane
        gradient = jax.grad(lambda x: sign * problem.replace(weights=weights)(layout.unravel(x)))
        if len(x) > MATRIX_UP_TO:  # estimated by one solve, and relative to a typical curvature
            _, times = jax.linearize(gradient, x)
            free, probe = units * ~held, irregular(len(x), 0, x.dtype) * ~held
            operator = lambda v: free * times(free * v)
            solved = linear.conjugate_gradient(operator, probe, 0.4)
            return (probe @ probe) ** 2 / (probe @ solved) / (probe @ operator(probe))
        sizes = jnp.sqrt(jnp.abs(jnp.diagonal(jax.jacfwd(gradient)(x_hat))))
        scaled = jnp.nan_to_num(jax.jacfwd(gradient)(x) / sizes / sizes[:, None])
        return jnp.linalg.eigvalsh(jnp.where(held | held[:, None], jnp.eye(len(x)), scaled))[0]

    return loops.map_in_chunks(least, lanes, at_once)

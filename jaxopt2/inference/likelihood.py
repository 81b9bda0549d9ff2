"""What kind of loss this is. The inverse Hessian is a covariance only for a negative log-likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxopt2.core.dataflow import Flow
from jaxopt2.core.flat import irregular
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.inference.density import is_density
from jaxopt2.problems.local import Local, widened

SAMPLE_ROWS = 32
SHIFTS = 10.0 ** np.arange(-6, 11, 2)
OUTLIER_NOISE = 0.25  # the most that a few large gradients may excuse
# A ratio of variances contradicts a likelihood if it is this far from 1, in standard errors and as a factor.
SIGMAS, HARMLESS, HARMLESS_IF_DENSITY = 3.5, 1.2, 1.5
# It confirms one if it rules out the commonest slip, a factor of 2, by this many standard errors.
SLIP, CONFIRMING_SIGMAS = 2.0, 2.5


def is_squared_residual(local: Local) -> bool:
    """Whether each row's loss is r², with r linear in some parameter or datum: both near the fit and far from it."""

    def along(x: Array, row: PyTree, axis: Array) -> Array:
        """Whether this row's is, and whether its r depends on that axis."""
        leaves, structure = jax.tree.flatten(row)
        floats = {i: a for i, a in enumerate(leaves) if jnp.issubdtype(a.dtype, jnp.floating)}
        point, unravel = ravel_pytree((x, floats))

        def loss(shift: Array) -> Array:
            x, moved = unravel(point.at[axis].add(shift))
            return local.loss(
                x, jax.tree.unflatten(structure, [moved.get(i, a) for i, a in enumerate(leaves)])
            )

        unit = jnp.maximum(jnp.abs(point[axis]), 1)
        middle, ahead, behind = jax.vmap(jax.vmap(loss))(unit * np.outer([0, 1, -1], SHIFTS))
        shifts = jnp.where(jnp.isfinite(ahead + behind), unit * SHIFTS, 0)  # an overflow shows nothing
        far, size = jnp.argmax(shifts), jnp.sqrt(middle[0])
        slope = jnp.sqrt((ahead[far] + behind[far]) / 2 - middle[0]) / shifts[far]
        roots = jnp.sqrt(jnp.stack([jnp.maximum(ahead, behind), jnp.minimum(ahead, behind)]))
        error = jnp.abs(jnp.abs(size + np.array([[1], [-1]]) * slope * shifts) - roots)
        fits = jnp.all((shifts == 0) | (error <= 1e-6 * (size + roots) + 1e-11 * slope * unit))
        is_factor = jnp.abs(slope * jnp.abs(point[axis]) - size) <= 1e-9 * size  # as a weight is
        return jnp.stack([fits, (slope * shifts[far] > size) & ~is_factor])

    index = np.linspace(0, local.n - 1, min(local.n, SAMPLE_ROWS)).astype(int)
    sample = jax.tree.map(lambda a: widened(np.asarray(a)[index]), local.problem.data)
    count = local.size + sum(a[0].size for a in jax.tree.leaves(sample) if a.dtype == float)
    with jax.enable_x64():
        on_sample = lambda axis: jax.vmap(along, (None, 0, None))(local.x, sample, axis)
        found = np.asarray(jax.lax.map(on_sample, np.arange(count)))
    share = found[..., 0].all(axis=1) * found[..., 1].mean(axis=1)
    on_all = local.over_rows(along, 3 * len(SHIFTS) * max(count, local.width))
    return bool(share.any()) and all(fits[:, 0].all() for _, fits in on_all(share.argmax()))


def has_penalty(local: Local) -> bool:
    """Whether a term of the loss ignores the row, and is a quadratic in the parameters, or a norm of them."""
    row = jax.tree.map(lambda a: widened(np.asarray(a[:1]))[0], local.problem.data)
    with jax.enable_x64():
        with jax.disable_jit():  # to see the terms inside a `jit`
            closed = jax.make_jaxpr(local.loss)(local.x, row)
        flow = Flow(closed.jaxpr)
        jaxpr = closed.jaxpr.replace(outvars=[var for var in flow.terms(0) if flow.sources(var) == {0}])
        if not jaxpr.outvars:
            return False
        terms = jax.jit(
            jax.vmap(lambda x: jax.core.eval_jaxpr(jaxpr, closed.consts, x, *jax.tree.leaves(row)))
        )
        found = jax.device_get(terms(np.outer([0, 1, -1, 2, -2], irregular(local.size, 0, float))))

    def is_penalty(term: Array) -> bool:
        zero, up, down, far_up, far_down = term
        bend, is_norm = up + down - 2 * zero, not zero.any() and np.array_equal(up, down)
        is_quadratic = np.allclose(far_up + far_down - 2 * zero, 4 * bend, rtol=1e-7, atol=0)
        return bool(np.any(abs(bend) > 1e-9 * abs(up)) and (is_norm or is_quadratic))

    return any(is_penalty(term) for term in found if np.isfinite(term).all())


def require_likelihood(local: Local, inverse: np.ndarray) -> None:
    """Refuse a loss unless its form or the data show it to be a negative log-likelihood, and the data do not deny it.

    `inverse` is that of the summed Hessian.
    """
    ratio, noise = _information_ratio(local, inverse)
    misfit = abs(np.log(max(ratio, 1e-300)))
    is_denied = lambda harmless: misfit > max(SIGMAS * noise, np.log(harmless))
    if not is_denied(HARMLESS) and misfit + CONFIRMING_SIGMAS * noise < np.log(SLIP):
        return
    if not is_denied(HARMLESS_IF_DENSITY) and is_density(local, inverse):
        return
    cause = (
        f"the gradients of the rows give errors {ratio**0.5:.3g} times as large, so it may be scaled or the model wrong"
        if is_denied(HARMLESS)
        else "neither its form nor so few rows can show that it is one, and not a multiple of one"
    )
    raise ValueError(
        f'kind "fisher" needs a loss that is a negative log-likelihood, but {cause}: use "sandwich", or pass '
        "likelihood=True to take the model on trust"
    )


def _information_ratio(local: Local, inverse: np.ndarray) -> tuple[float, float]:
    """The scatter of the rows' gradients over what their Hessians say, and the standard error of its logarithm.

    It is 1 for a log-likelihood. Weights count as repeats of a row.
    """
    w = local.given_weights
    seen = np.concatenate([np.sum(c @ inverse * c, axis=1) for _, c in local.gradients()])
    leverage = np.concatenate([np.tensordot(h, inverse, 2) for _, h in local.hessians()])
    expected = leverage * np.clip(1 - leverage, 0, 1)  # the fit absorbs the rest
    if w @ expected <= 0:
        return 1.0, np.inf
    with np.errstate(invalid="ignore"):
        observed = np.fmin(w @ seen**2 / (w @ seen) ** 2 - 1 / w.sum(), OUTLIER_NOISE**2)
    return w @ seen / (w @ expected), max(observed, 2 * w @ expected**2 / (w @ expected) ** 2) ** 0.5

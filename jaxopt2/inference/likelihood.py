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
OUTLIER_NOISE = 0.25  # the most that a few large gradients may excuse
# A ratio of variances contradicts a likelihood if it is this far from 1, in standard errors and as a factor.
SIGMAS, HARMLESS, HARMLESS_IF_DENSITY = 3.5, 1.2, 1.5
# It confirms one if it rules out the commonest slip, a factor of 2, by this many standard errors.
SLIP, CONFIRMING_SIGMAS = 2.0, 2.5


def is_squared_residual(local: Local) -> bool:
    """Whether each row's loss is c·r², with r linear in some parameter or datum. Along that, ℓ′² = 2ℓℓ″."""
    index = np.unique(np.linspace(0, local.n - 1, SAMPLE_ROWS).astype(int))
    leaves, structure = jax.tree.flatten(jax.tree.map(lambda a: np.asarray(a)[index], local.problem.data))
    floats = {i: a.astype(float) for i, a in enumerate(leaves) if jnp.issubdtype(a.dtype, jnp.floating)}

    def misfits(row: list[Array], moving: dict[int, Array]) -> tuple[Array, Array]:
        point, unravel = ravel_pytree((local.x, moving))

        def loss(point: Array) -> Array:
            x, moving = unravel(point)
            return local.loss(x, jax.tree.unflatten(structure, [moving.get(i, a) for i, a in enumerate(row)]))

        def along(i: Array) -> PyTree:
            axis = (jnp.arange(len(point)) == i).astype(point.dtype)
            (value, slope), (_, bend) = jax.jvp(jax.value_and_grad(loss), (point,), (axis,))
            return slope[i] ** 2, 2 * value * bend[i]

        return jax.lax.map(along, jnp.arange(len(point)))

    for moving in (floats, {}):
        try:
            with jax.enable_x64():
                squares, products = map(np.asarray, jax.jit(jax.vmap(misfits))(leaves, moving))
        except (TypeError, ValueError, NotImplementedError):  # the loss has no derivative in its data
            continue
        return bool(np.any(np.abs(squares - products).sum(axis=0) < 1e-6 * squares.sum(axis=0)))
    return False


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

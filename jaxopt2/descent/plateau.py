"""Where the curvature says nothing, values have to: a line may be a level valley, a slope, or an asymptote."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core.flat import dot
from jaxopt2.core.linear import Residual
from jaxopt2.core.tree import Array
from jaxopt2.descent.model import Grain, Model, norm, unit

FADED = (
    0.6  # a variable has faded if all its journey is worth under eps to this power, as a share of the value
)
FAINT = 1e-7  # a curvature that may be fading
RUNGS = 28  # steps of ±1, ±1/4, ±1/16 and so on along a line
HALVINGS = 50
LEVELS = (10.0, 100.0, 1000.0)  # of the rise at the foot of a slope, in units of what is level
# They are evenly spaced along an exponential tail. At the end of a hinge to the fourth power the ratio is 0.56.
TAIL_SPACING = 0.75


class View(NamedTuple):
    step: Array  # to a lower point, or zeros
    is_asymptote: Array
    evaluations: Array


def look(
    rise: Callable[[Array], Array], model: Model, grain: Grain, journey: Array, flat: Residual, wanted: Array
) -> View:
    """Along the variables whose own curvature has faded, and along the flattest direction that a solve has met."""
    length = grain.reach
    soft = length * unit(jnp.where(flat.is_flat, flat.residual, flat.x * (FAINT * norm(flat.x) > 1)))
    is_moving = jnp.abs(model.slope) > FAINT**0.5 * jnp.abs(journey)
    worth = grain.level * jnp.where(is_moving, grain.eps**FADED, FAINT**1.4)
    lines = jnp.stack([jnp.where(journey**2 <= worth, 2 * journey, 0), soft])
    bends = jnp.stack([0, jnp.minimum(flat.curvature * flat.is_flat, 0) * length**2])

    def along(carry: tuple[Array, View]) -> tuple[Array, View]:
        k, view = carry
        line, hope = lines[k], jnp.abs(dot(model.slope, lines[k])) - bends[k]
        share, side, count = _follow(
            lambda t: rise(t * line), hope, lambda t: grain.visible(abs(t) * norm(line)), grain.noise
        )
        is_open = model.room is None or jnp.isinf(
            model.room.reach(0 * line, side * line)[jnp.argmax(jnp.abs(line))]
        )
        found = View(share * line, view.is_asymptote | (side != 0) & is_open, view.evaluations + count)
        return jnp.where(soft.any() & (share == 0), k + 1, 2), found

    first = jnp.where(wanted, jnp.where(lines[0].any(), 0, jnp.where(soft.any(), 1, 2)), 2)
    nothing = View(jnp.zeros_like(soft), jnp.bool_(False), jnp.int32(0))
    return jax.lax.while_loop(lambda carry: carry[0] < 2, along, (jnp.int32(first), nothing))[1]


def _follow(
    rise: Callable[[Array], Array], hope: Array, visible_at: Callable[[Array], Array], noise: Array
) -> tuple[Array, Array, Array]:
    """A t at which `rise(t)` is visibly negative, or 0; ±1 for an asymptote that way, or 0; and the evaluations.

    The model lets the value fall by at most `hope`·|t|.
    """
    visible = visible_at(1.0)
    rung = lambda k: (1 - 2 * (k % 2)) * 0.25 ** (k // 2).astype(visible.dtype)
    has_dropped = lambda k, rises: rises[k] < -visible_at(rung(k))

    def descend(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        k, rises = carry
        return k + 1, rises.at[k].set(rise(rung(k)).astype(rises.dtype))

    def may_fall(carry: tuple[Array, Array]) -> Array:
        k, rises = carry
        return (
            (k < RUNGS) & ~has_dropped(k - 1, rises) & ((k < 2) | (hope * jnp.abs(rung(k)) > visible_at(0.0)))
        )

    count, rises = jax.lax.while_loop(may_fall, descend, (jnp.int32(0), jnp.zeros(RUNGS, visible.dtype)))
    has_fallen, ends = has_dropped(count - 1, rises), jnp.where(jnp.isnan(rises[:2]), jnp.inf, rises[:2])
    side, ahead, behind = 1 - 2 * jnp.argmin(ends), jnp.min(ends), jnp.max(ends)
    levels = jnp.array(LEVELS, visible.dtype) * jnp.maximum(
        jnp.abs(ahead) + noise, 1e-24 * jnp.minimum(behind, 1)
    )
    # A line that is a little off a fading direction rises ahead too, but far less than behind.
    is_plateau = ~has_fallen & (ahead <= 10 * visible) & (behind > levels[-1])

    def bisect(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, edges, _ = carry
        level, halving = jnp.divmod(k, HALVINGS)
        change = rise(t := -side * edges[level])
        shift = jnp.where(jnp.abs(change) <= levels[level], 0.25, -0.25) * 0.5 ** halving.astype(edges.dtype)
        return k + 1, edges.at[level].add(shift), jnp.where(change < -visible, t, 0)

    searching = lambda carry: is_plateau & (carry[0] < len(LEVELS) * HALVINGS) & (carry[2] == 0)
    start = jnp.int32(0), jnp.full_like(levels, 0.5), jnp.where(has_fallen, rung(count - 1), 0)
    more, (near, middle, far), lower = jax.lax.while_loop(searching, bisect, start)
    is_blurred = (jnp.abs(ahead) > 100 * noise) & (behind > 100 * visible)  # the foot cannot be seen
    is_asymptote = is_plateau & (lower == 0) & (is_blurred | (middle - near > TAIL_SPACING * (far - middle)))
    return lower, side * is_asymptote, count + more

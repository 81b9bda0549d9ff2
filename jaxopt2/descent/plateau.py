"""Where the curvature says nothing, values have to: a line may be a level valley, a slope, or an asymptote."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core.flat import dot, irregular
from jaxopt2.core.linear import Residual
from jaxopt2.core.tree import Array
from jaxopt2.descent.model import Grain, Model, norm, unit

FADED = 0.6  # a variable has faded if its journey is worth under eps to this power of the value
FAINT = 1e-7  # a curvature that may be fading
RUNGS = 28  # steps of ±1, ±1/4, ±1/16 and so on along a line
HALVINGS = 50
LEVELS = (10.0, 100.0, 1000.0)  # of the rise at the foot of a slope, in units of what is level
# They are evenly spaced along an exponential tail. At the end of a hinge to the fourth power the ratio is 0.56.
TAIL_SPACING = 0.75
FOOT = 1e-12  # of a slope's height; below that, terms that cancel may make a tail look like a wall
NEIGHBOURS, ROUGH = 3, 100.0  # points to compare, and the multiple of the expected rounding that is a jump
HIDDEN = 1e5  # a journey that is worth under this many jumps may have ended by chance


class View(NamedTuple):
    step: Array  # to a lower point, or zeros
    is_asymptote: Array
    evaluations: Array


def look(
    rise: Callable[[Array], Array],
    model: Model,
    grain: Grain,
    journey: Array,
    flat: Residual,
    is_ending: Array,
) -> View:
    """Along the variables whose own curvature has faded, along the journey if all has, and along the flattest
    direction that a solve has met."""
    length = grain.reach
    soft = length * unit(jnp.where(flat.is_flat, flat.residual, flat.x * (FAINT * norm(flat.x) > 1)))
    is_moving = jnp.abs(model.slope) > FAINT**0.5 * jnp.abs(journey)
    has_faded = journey**2 <= grain.level * jnp.where(is_moving, grain.eps**FADED, FAINT**1.4)
    has_all_faded = norm(jnp.where(model.is_straight, 0, journey)) ** 2 <= FAINT * grain.plain
    # Newton's method would take for ever to end on a tail that falls to 0, so that one is not left to the end.
    is_wanted = jnp.stack(
        [is_ending, has_all_faded & (is_ending | (grain.level <= FAINT * grain.plain)), is_ending]
    )
    lines = jnp.where(is_wanted[:, None], jnp.stack([2 * journey * has_faded, 2 * journey, soft]), 0)
    bends = jnp.stack([0, 0, jnp.minimum(flat.curvature * flat.is_flat, 0) * length**2])
    following = lambda k: jnp.min(jnp.where(lines.any(axis=1) & (jnp.arange(3) >= k), jnp.arange(3), 3))

    def along(carry: tuple[Array, View]) -> tuple[Array, View]:
        k, view = carry
        line, hope = lines[k], jnp.abs(dot(model.slope, lines[k])) - bends[k]
        share, side, count = _follow(lambda t: rise(t * line), hope, norm(line), grain)
        is_open = model.room is None or jnp.isinf(
            model.room.reach(0 * line, side * line)[jnp.argmax(jnp.abs(line))]
        )
        is_asymptote = view.is_asymptote | (side != 0) & is_open
        found = View(share * line, is_asymptote, view.evaluations + count)
        return following(jnp.where(share == 0, k + 1, 3)), found

    nothing = View(jnp.zeros_like(soft), jnp.bool_(False), jnp.int32(0))
    return jax.lax.while_loop(lambda carry: carry[0] < 3, along, (following(0), nothing))[1]


def is_rough(
    rise: Callable[[Array], Array], grain: Grain, nudge: Array, journey: Array, wanted: Array
) -> tuple[Array, Array]:
    """Whether a `nudge` makes the value jump by enough to mislead, as where its terms cancel; and the evaluations.

    That is by far more than the user's rounding, or enough to hide the tail of a slope that some variables came down.
    """

    def compare(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, jump, _ = carry
        back = jnp.where(journey**2 <= jnp.minimum(HIDDEN * jump, grain.plain / 10), -2 * journey, 0)
        change = rise(jnp.where(k < NEIGHBOURS, nudge * irregular(len(nudge), k, nudge.dtype), back))
        is_tail = change > 100 * (norm(back) ** 2 + grain.visible(norm(back)) + jump)
        return (
            k + 1,
            jnp.where(k < NEIGHBOURS, jnp.fmax(jump, jnp.abs(change)), jump),
            is_tail & (k == NEIGHBOURS),
        )

    smooth = ROUGH * (grain.noise + len(nudge) * norm(nudge) ** 2)
    going = lambda carry: wanted & (carry[0] < NEIGHBOURS + (carry[1] > smooth))
    count, jump, is_tail = jax.lax.while_loop(going, compare, (jnp.int32(0), 0 * smooth, jnp.bool_(False)))
    return is_tail | (jump > smooth + ROUGH * grain.visible(0.0) + grain.level / HIDDEN), count


def _follow(rise: Callable[[Array], Array], hope: Array, length: Array, grain: Grain) -> tuple[Array, ...]:
    """A t at which `rise(t)` is visibly negative, or 0; ±1 for an asymptote that way, or 0; and the evaluations.

    The model lets the value fall by at most `hope`·|t|.
    """
    visible_at, noise = lambda t: grain.visible(abs(t) * length), grain.noise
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
    floor = jnp.maximum(jnp.abs(ahead) + noise, FOOT * jnp.minimum(behind, grain.plain))
    levels = jnp.array(LEVELS, visible.dtype) * floor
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

"""L-BFGS-B: a Cauchy point along the projected gradient path, then a step in the free variables."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import checks, loops, tree
from jaxopt2.core.box import Box
from jaxopt2.core.flat import Objective, Point, combine, dot, largest, product, smallest, solve_definite
from jaxopt2.core.node import static
from jaxopt2.core.rule import Optimizer
from jaxopt2.core.tree import Array
from jaxopt2.descent.line_search import StepRule
from jaxopt2.descent.method import Direction, Proposal, line_search_method
from jaxopt2.optimizers.bfgs import DirectBFGS
from jaxopt2.optimizers.lbfgs import Pairs

CAUCHY_TRIES = 12


class Model(NamedTuple):
    """The matrix B of the quadratic model gᵀz + ½ zᵀBz."""

    gram: Callable[[Array, Array], tuple[Array, Array, Array]]  # (u, v) → uᵀBu, uᵀBv, vᵀBv
    minimum: Callable[[Array, Array, Array], Array]  # (g, z, free) → the best z with the other entries held


class Stretch(NamedTuple):
    """A straight piece of the projected gradient path."""

    t: Array  # the lowest point found on it
    value: Array
    aim: Array  # where its parabola is lowest, on the piece or not
    start: Array
    end: Array


def cauchy_time(model: Model, grad: Array, reach: Array) -> Array:
    """A t at which the model is lowest along z(t) = −min(t, reach)·grad.

    Sorting the breakpoints would dominate an iteration. This is Newton's method along the path, which
    crosses many at once, and only ever moves to a piece whose minimum is lower.
    """

    def lowest_near(t: Array) -> Stretch:
        moving = reach > t
        z, d = jnp.where(moving, 0, -reach * grad), jnp.where(moving, -grad, 0)
        zz, zd, dd = model.gram(z, d)
        slope = dot(grad, d) + zd
        start, end = largest(jnp.where(moving, 0, reach)), smallest(jnp.where(moving, reach, jnp.inf))
        aim = jnp.where(dd > 0, -slope / dd, start)
        t = jnp.clip(aim, start, end)
        return Stretch(t, dot(grad, z) + zz / 2 + t * (slope + t * dd / 2), aim, start, end)

    def attempt(carry: tuple[Array, Stretch, Array]) -> tuple[Array, Stretch, Array]:
        tries, best, t = carry
        found = lowest_near(t)
        lower = (found.value < best.value) | (tries == 0)
        best = tree.select(lower, found, best)
        retreat = (best.t + jnp.clip(best.t, found.start, found.end)) / 2
        at_corner = ~lower & (found.start <= best.t) & (best.t <= found.end)
        done = at_corner | (best.aim == best.t)
        return (
            jnp.where(done, CAUCHY_TRIES, tries + 1),
            best,
            jnp.where(lower, jnp.maximum(best.aim, 0), retreat),
        )

    zero = jnp.zeros((), grad.dtype)
    start = (jnp.int32(0), Stretch(*[zero] * 5), zero)
    return loops.while_loop(lambda carry: carry[0] < CAUCHY_TRIES, attempt, start)[1].t


def bounded_step(model: Model, grad: Array, room: Box) -> Array:
    """A step within `room`, the box as seen from x, that lowers the model at least as far as the Cauchy point."""
    origin = jnp.zeros_like(grad)
    reach = room.reach(origin, -grad)
    t = cauchy_time(
        jax.tree.map(lambda f: lambda *a: jax.lax.stop_gradient(f(*a)), model),
        *jax.lax.stop_gradient((grad, reach)),
    )
    free = (reach > t) & (room.lower < room.upper)
    cauchy = jnp.where(free, -t * grad, jnp.where(grad > 0, room.lower, room.upper))
    best = jnp.where(free, model.minimum(grad, cauchy, free), cauchy)
    # Projecting can free or fix many entries at once (Morales and Nocedal). Stopping at the first bound is safe.
    projected = room.project(best)
    truncated = room.move(
        cauchy, jnp.minimum(1, smallest(room.reach(cauchy, best - cauchy))) * (best - cauchy)
    )
    pp, _, tt = model.gram(projected, truncated)
    step = jnp.where(dot(grad, projected) + pp / 2 <= dot(grad, truncated) + tt / 2, projected, truncated)
    # No step, and so a restart, if B has become singular.
    return jnp.where(jnp.isfinite(jnp.sum(best)), step, 0)


def _proposal(model: Model, units: Array, point: Point, box: Box | None) -> Proposal:
    assert box is not None
    room = Box(box.lower - point.x, box.upper - point.x)
    scaled = Box(room.lower / units, room.upper / units)
    step = bounded_step(model, point.grad * units, scaled)
    return Proposal(
        jnp.where(step <= scaled.lower, room.lower, jnp.where(step >= scaled.upper, room.upper, step * units))
    )


class BoundedBFGS(DirectBFGS):
    """The same step from the whole matrix: cheaper and sharper for a few variables."""

    def propose(self, memory: Array, objective: Objective, point: Point, box: Box | None) -> Proposal:
        units = jnp.diagonal(memory) ** -0.5
        matrix = memory * units * units[:, None]

        def gram(u: Array, v: Array) -> tuple[Array, Array, Array]:
            bv = dot(matrix, v)
            return dot(u, dot(matrix, u)), dot(u, bv), dot(v, bv)

        def minimum(grad: Array, z: Array, free: Array) -> Array:
            reduced = jnp.where(free & free[:, None], matrix, jnp.eye(len(z), dtype=z.dtype))
            return -solve_definite(reduced, jnp.where(free, grad + dot(matrix, jnp.where(free, 0, z)), 0))

        return _proposal(Model(gram, minimum), units, point, box)


class Limited(NamedTuple):
    pairs: Pairs
    products: Array  # of every row with every other


class LBFGSB(Direction):
    size: int = static()
    cheap = False

    def init(self, x: Array) -> Limited:
        return Limited(Pairs.empty(x, self.size), jnp.zeros((2 * self.size, 2 * self.size), x.dtype))

    def reset(self, memory: Limited, units: Array, mask: Array) -> Limited:
        return memory._replace(pairs=memory.pairs.reset(units, mask))

    def learn(self, memory: Limited, s: Array, y: Array, grad: Array, mask: Array) -> Limited:
        pairs, here, _, _ = memory.pairs.push(s, y, mask)
        fresh = jnp.stack([dot(pairs.rows, s / pairs.units), dot(pairs.rows, y * pairs.units)])
        fresh, here = jnp.tile(fresh, (self.size, 1)), jnp.repeat(here, 2)
        return Limited(pairs, jnp.where(here[:, None], fresh, jnp.where(here, fresh.T, memory.products)))

    def propose(self, memory: Limited, objective: Objective, point: Point, box: Box | None) -> Proposal:
        # B = (I − Wᵀ K⁻¹ W) / γ, where W has the rows s and γy, scaled so that K is well balanced.
        pairs, gamma = memory.pairs, memory.pairs.gamma
        slot, is_s = jnp.arange(2 * self.size) // 2, jnp.arange(2 * self.size) % 2 == 0
        filled, age = slot < pairs.count, (pairs.count - 1 - slot) % self.size
        sy = jnp.repeat(jnp.diagonal(memory.products, 1)[::2], 2)
        squares = jnp.where(is_s, jnp.diagonal(memory.products), sy / gamma)
        weight = jnp.where(filled, jnp.where(filled, squares, 1) ** -0.5, 0)
        s_newer_than_y = is_s[:, None] & ~is_s & (age[:, None] < age)
        kept = (is_s[:, None] & is_s) | s_newer_than_y | s_newer_than_y.T
        outer = weight * weight[:, None]
        middle = jnp.where(kept, memory.products * outer, 0) + jnp.diag(jnp.where(is_s, ~filled, -1))
        inverse = jnp.linalg.inv(middle) * outer

        def gram(u: Array, v: Array) -> tuple[Array, Array, Array]:
            wu, wv = dot(pairs.rows, u), dot(pairs.rows, v)
            form = lambda a, b, wa, wb: (dot(a, b) - dot(wa, dot(inverse, wb))) / gamma
            return form(u, u, wu, wu), form(u, v, wu, wv), form(v, v, wv, wv)

        def minimum(grad: Array, z: Array, free: Array) -> Array:
            # Woodbury's identity on the free entries.
            reduced = middle - product(jnp.where(free, pairs.rows, 0), pairs.rows.T) * outer
            pull = weight * dot(pairs.rows, jnp.where(free, -gamma * grad, z))
            return combine(weight * jnp.linalg.solve(reduced, pull), pairs.rows) - gamma * grad

        return _proposal(Model(gram, minimum), pairs.units, point, box)


def lbfgsb(
    lower: Any = None,
    upper: Any = None,
    memory: int | None = 10,
    *,
    line_search: StepRule | None = None,
    value_fn: Any = None,
) -> Optimizer:
    """L-BFGS-B: minimise within lower ≤ x ≤ upper, never evaluating outside.

    A bound is a scalar or a pytree like the parameters; None or ±inf leaves it open. `memory=None` keeps
    the whole BFGS matrix, which is better for a few dozen variables or fewer.

    >>> jo.minimize(jo.problems.rosenbrock, [-1.2, 1.0], jo.lbfgsb(-2, 0.5)).x.round(3).tolist()
    [0.5, 0.25]
    """
    direction = BoundedBFGS(True) if memory is None else LBFGSB(checks.count("memory", memory))
    return line_search_method(direction, line_search, value_fn, Box.of(lower, upper))

"""Whether a point is a solution: it is if a Newton step would change nothing that its dtype can show.

Where the step does help, it is taken. This runs in float64, whatever the dtype: `eps` is the user's rounding error
and `precision` is that of this arithmetic. Lengths are in the model's units, where ½d² is a change in the value.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import tree
from jaxopt2.core.flat import Objective, Point, dot, irregular
from jaxopt2.core.linear import Linear
from jaxopt2.core.node import Node, static
from jaxopt2.core.status import Status
from jaxopt2.core.tree import Array
from jaxopt2.core.widen import widely
from jaxopt2.descent import plateau
from jaxopt2.descent.line_search import Trial, decreased
from jaxopt2.descent.model import FINEST, MATRIX_UP_TO, ROUNDINGS, Grain, Model, norm, unit
from jaxopt2.descent.region import Face, Region

FORCING = 1e-4  # the error of a matrix-free Newton step
TRUSTED = 1e-3  # the most that float32's rounding may be magnified to, where it has to decide
SHORTEST = 1e-9  # share of a Newton step
PATIENCE = 3  # steps that lower neither the value nor the model's promise
PROGRESS = 0.7  # the most that a step may leave of the promise; along an asymptote it is 1/e
# The residual left of a vector with entries near 1: cheaply, and where it matters or is free.
PROBED = 0.01, 1e-6
SOFT = 1e4  # past this condition number, rough units will not do
CREEP = 1e-3  # share of the line that was looked along


class Review(NamedTuple):
    point: Point
    status: Array  # RUNNING if the budget ran out first
    gain: Array  # the fall in the value, if the user can see it
    units: Array  # the inverse roots of the curvatures
    evaluations: Array
    products: Array


class Walk(NamedTuple):
    """The state of Newton's method. The next trial is `share` of `step` from the review's point."""

    review: Review
    step: Array
    share: Array
    slope: Array  # along `step`
    noise: Array  # in the value
    visible: Array
    promise: Array  # the least fall that a Newton step has offered
    is_close: Array  # so if no step works, rounding is to blame
    if_stuck: Array  # the status
    softness: Array  # the inverse of the least curvature seen
    has_crept: Array  # along a flat direction, by a step that the values cut short
    idle: Array


def has_run_away(point: Point, x0: Array, eps: float) -> Array:
    far = jnp.max(jnp.abs(point.x)) > min(max(eps**-2, 1e13), 1e30) * (1 + jnp.max(jnp.abs(x0)))
    return far | (point.value < -(1 - eps**0.25) * float(jnp.finfo(point.value.dtype).max))


class Verdict(Node):
    objective: Objective
    region: Region
    x0: Array
    value0: Array
    at_once: int = static()  # Hessian-vector products

    def review(self, x: Array, budget: Array, turns: Array) -> Review:
        """Newton's method from x, for at most about `budget` products and `turns` evaluations."""
        return widely(lambda precision: self._review(x, budget, turns, precision), self.objective.eps)

    def _review(self, x: Array, budget: Array, turns: Array, precision: Array) -> Review:
        zero, count = jnp.zeros((), x.dtype), jnp.int32(0)
        point = Point(x, jnp.full((), jnp.nan, self.objective.dtype), x)
        review = Review(point, jnp.int32(Status.RUNNING), zero, jnp.ones_like(x), count, count)
        no = jnp.bool_(False)
        start = Walk(
            review,
            0 * x,
            zero,
            zero,
            zero,
            zero,
            zero + jnp.inf,
            no,
            count + Status.STALLED,
            zero + 1,
            no,
            count,
        )
        running = lambda r: (r.status == Status.RUNNING) & (r.evaluations < turns) & (r.products < budget)
        turn = lambda walk: tree.cast_like(self._turn(walk, budget, precision.astype(x.dtype)), walk)
        end = jax.lax.while_loop(lambda walk: running(walk.review), turn, start)
        point = end.review.point
        point = point._replace(value=point.value + self.region.penalty(point.x).astype(point.value.dtype))
        return end.review._replace(
            point=point, gain=jnp.where(end.review.gain > end.visible, end.review.gain, 0)
        )

    def _turn(self, walk: Walk, budget: Array, precision: Array) -> Walk:
        """Evaluate a trial. If it is lower, plan the next step from there, and otherwise shorten this one."""
        review, old = walk.review, walk.review.point
        is_first = review.evaluations == 0
        x, pull = self.region.move(old, walk.share * walk.step)
        point, hessian = self.objective.curved_at(jnp.where(is_first, old.x, x), precision)
        face = self.region.face(point, hessian)
        rise = (point.value - old.value + self.region.rise(old, x, pull)).astype(x.dtype)
        moved = jnp.where(x == old.x, 0, (point.grad + pull) * (x - old.x))
        trial = Trial(walk.share, rise, jnp.sum(moved) / walk.share)
        is_lower = decreased(Trial(0, 0, walk.slope), trial, 1e-4, walk.noise) | (rise < -walk.noise)
        is_finite = jnp.isfinite(point.value + jnp.sum(0 * face.slope))
        accepted = is_finite & (is_first | is_lower & _fits(point))

        ahead = review._replace(point=point, gain=review.gain - jnp.where(is_first, 0, rise))
        limit = jnp.where(accepted, budget - review.products, 0)
        planned = self._plan(walk._replace(review=ahead), face, hessian, -rise > walk.noise, limit, precision)
        parabola = walk.slope * walk.share / (2 * (walk.slope * walk.share - rise))
        share = walk.share * jnp.clip(jnp.nan_to_num(parabola), 0.1, 0.5)
        new = tree.select(accepted, planned, walk._replace(share=share))

        # A step that fails near the end is dropped, so that the next turn looks around the same point.
        is_dropped = (new.share < SHORTEST) & new.is_close & (new.idle < PATIENCE)
        new = tree.select(is_dropped, new._replace(step=0 * x, share=1.0, slope=0.0, idle=new.idle + 1), new)
        is_stuck = (new.review.status == Status.RUNNING) & ((new.share < SHORTEST) | (new.idle >= PATIENCE))
        status = jnp.where(is_stuck, new.if_stuck, new.review.status)
        is_doubtful = (precision > FINEST) & (new.softness * precision * ROUNDINGS > TRUSTED)
        status = jnp.where(is_doubtful & (status == Status.CONVERGED), Status.UNVERIFIED, status)
        status = jnp.where(
            has_run_away(new.review.point, self.x0, self.objective.eps), Status.UNBOUNDED, status
        )
        return new._replace(review=new.review._replace(status=status, evaluations=new.review.evaluations + 1))

    def _plan(
        self, walk: Walk, face: Face, hessian: Linear, has_fallen: Array, limit: Array, precision: Array
    ) -> Walk:
        """The Newton step at a new point, and the status if that step is too small to matter."""
        review, point = walk.review, walk.review.point
        x, journey = point.x, point.x - self.x0
        sizes = jnp.abs(x) + jnp.minimum(jnp.abs(journey), 1)  # a minimiser at 0 needs some scale
        guess = _or_one(_or(jnp.abs(journey), jnp.abs(x))) * jax.lax.rsqrt(_or_one(jnp.abs(point.value)))
        model = Model.of(face, sizes, guess.astype(x.dtype), review.units, walk.softness > SOFT, self.at_once)
        u, grain = model.units, Grain.of(model, point, journey, self.value0, self.objective.eps, precision)

        forcing = precision if len(x) <= MATRIX_UP_TO else FORCING / walk.softness
        enough = jnp.maximum(jnp.min(grain.x) / walk.softness, jnp.min(grain.slope)) / 4
        newton, free = model.step(jnp.maximum(forcing * norm(model.slope), enough), grain.curvature, limit)
        d, left, promise = newton.x, norm(newton.residual), -dot(model.slope, newton.x)
        is_sloping = newton.is_flat & ((left - norm(grain.slope)) * grain.reach > grain.visible(grain.reach))
        is_slight = promise <= grain.eps * grain.level
        is_small = jnp.all(jnp.abs(d) <= jnp.maximum(grain.x, is_slight * grain.last_step))
        is_rounding = jnp.all(jnp.abs(model.slope) <= grain.slope)
        # Where steps stop helping, a looser test has to do.
        is_close = jnp.all(jnp.abs(d * u) <= precision**0.5 * jnp.minimum(jnp.abs(x), jnp.abs(journey)))
        is_close |= is_slight
        is_close &= newton.is_flat & ~is_sloping | (
            left <= jnp.maximum(norm(model.slope) / 100, norm(grain.slope))
        )
        is_close &= jnp.isfinite(left + 2 * point.value)  # no overflow has hidden the step
        is_idle = (~has_fallen | newton.is_flat & is_close) & ~(promise < PROGRESS * walk.promise)
        is_spent = is_rounding | is_close & is_idle
        is_ending = (limit > 0) & (is_small | is_spent | is_sloping & is_idle)

        # A direction of little curvature may hide in a small slope, but not from a generic vector.
        probe = face.keep(irregular(len(x), 0, x.dtype) + 4 * len(x) ** 0.5 * unit(journey / u))
        goal = jnp.where(model.is_final, PROBED[1], PROBED[0])
        seen = model.solve(probe, free, goal, grain.curvature, jnp.where(is_ending, limit, 0))
        softness = jnp.maximum(jnp.maximum(norm(seen.x), norm(d) / _or_one(norm(model.slope))), 1)
        softness = jnp.where(seen.is_flat | newton.is_flat, 1 / grain.curvature, softness)
        is_sharp = (seen.is_flat | (norm(seen.residual) <= goal)) & (left * softness <= jnp.min(grain.x))
        is_cut = seen.products >= limit  # by the budget, so the next review has to finish it
        is_ending &= (model.is_final | (softness <= SOFT)) & ~is_cut

        def rise(step: Array) -> Array:
            x, pull = self.region.move(point, u * step)
            return self.objective(x) - point.value + self.region.rise(point, x, pull)

        view = plateau.look(
            rise, model, grain, journey / u * free, tree.select(is_sloping, newton, seen), is_ending
        )
        has_ended = is_ending & (is_sharp | is_spent | newton.is_flat) & ~is_sloping & ~view.step.any()
        nudge, may_end = jnp.maximum(ROUNDINGS * precision, 10 * FINEST) * x / u * free, has_ended | is_close
        is_rough, checks = plateau.is_rough(rise, grain, nudge, journey / u * free, (limit > 0) & may_end)
        status = jnp.where(is_rough, Status.UNVERIFIED, Status.CONVERGED)
        status = jnp.where(view.is_asymptote, Status.UNBOUNDED, status)
        # A curved valley may fall for ever.
        status = jnp.where(walk.has_crept & seen.is_flat, Status.UNVERIFIED, status)
        away = jnp.where(newton.curvature < -grain.curvature, -newton.residual / newton.curvature, 0)
        step = u * jnp.where(view.step.any(), view.step, d + away)
        last = self.region.move(point, u * d)[0]
        change = hessian(last - x)
        last = Point(last, point.value + dot(point.grad + change / 2, last - x), point.grad + change)
        review = Review(
            tree.select(has_ended & is_small & last.is_finite, last, point),
            jnp.where(has_ended, status, Status.RUNNING),
            review.gain,
            u,
            review.evaluations + view.evaluations + checks,
            review.products + model.products + newton.products + seen.products,
        )
        is_creeping = view.step.any() & (norm(view.step) < CREEP * grain.reach)
        is_creeping &= (seen.curvature > -plateau.FAINT) & ~is_sloping
        return Walk(
            review,
            step,
            1.0,
            jnp.minimum(dot(face.slope, step), 0),
            grain.noise,
            grain.visible(0.0),
            jnp.where(is_small, walk.promise, jnp.minimum(promise, walk.promise)),
            is_close,
            jnp.where(is_close & is_ending & ~view.step.any() | view.is_asymptote, status, Status.STALLED),
            jnp.maximum(softness, walk.softness),
            walk.has_crept | is_creeping,
            jnp.where(is_idle & ~view.step.any(), walk.idle + 1, 0),
        )


def _fits(point: Point) -> Array:
    """Into the user's dtypes."""
    return (jnp.max(jnp.abs(point.x)) <= float(jnp.finfo(point.x.dtype).max)) & (
        jnp.abs(point.value) <= float(jnp.finfo(point.value.dtype).max)
    )


def _or(a: Array, b: Array) -> Array:
    return jnp.where(a > 0, a, b)


def _or_one(a: Array) -> Array:
    return _or(a, 1)

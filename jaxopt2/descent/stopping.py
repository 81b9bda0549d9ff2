"""When to stop, without a threshold that depends on the scale or offset of the function.

A point is a solution when its gradient is no larger than what a relative change δ in x would cause.
One extra gradient, at a nearby probe, measures that sensitivity for each entry. δ is near rounding
while steps still make progress, and √eps once they cannot, even after a restart.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt2.core import tree
from jaxopt2.core.box import Box
from jaxopt2.core.flat import Point, irregular, largest, length
from jaxopt2.core.node import Node, static
from jaxopt2.core.status import Status
from jaxopt2.core.tree import Array

RESTARTS = 3  # in a row without progress


class Pulse(NamedTuple):
    """What changes at every iteration."""

    lowest_value: Array
    lowest_norm: Array
    idle: Array
    stuck: Array
    paused: Array  # for a probe


class Watch(NamedTuple):
    x0: Array
    value0: Array
    size0: Array  # the largest entry of x0
    restart_x: Array
    restart_value: Array
    restarts: Array
    leeway: Array  # 1 / sensitivity at the last probe
    pulse: Pulse


class Review(NamedTuple):
    watch: Watch
    status: Array
    restart: Array
    escape: Array  # the probe found negative curvature, so go on from there
    units: Array


class Stopping(Node):
    tol: Array | None
    norm: float = static()
    eps: float = static()
    monotone: bool = static(default=True)

    @property
    def patience(self) -> int:
        """Tiny steps without a new lowest value or gradient, before x counts as stuck. A larger one counts a tenth."""
        return 5 if self.monotone else 100  # momentum swings past the best point for many steps

    @property
    def probe_size(self) -> float:
        return min(30 * self.eps**0.5, 0.25)

    def tight(self, size: int) -> float:
        """Small problems go further: there it is cheap, and narrow valleys need it."""
        return max(4 * self.eps, 1e-14 if size <= 32 else 1e-12)

    def size(self, residual: Array) -> Array:
        if self.norm == 2:
            return length(residual)
        unit = jnp.maximum(largest(residual), jnp.finfo(residual.dtype).tiny)
        return (
            largest(residual) if self.norm == jnp.inf else unit * jnp.linalg.norm(residual / unit, self.norm)
        )

    def scale(self, watch: Watch, x: Array, level: Array = 0) -> Array:
        """The size of each entry. One near zero is given a floor, which fruitless restarts raise."""
        x0 = jnp.abs(watch.x0)
        size = jnp.where(x0 > 0, x0, jnp.maximum(largest(x), watch.size0))
        floor = self.eps ** (1 / 3) * jnp.where(size > 0, jnp.minimum(size, 1), 1)
        raised = jnp.where(level >= RESTARTS, jnp.maximum(1, self.eps ** (1 / 3) * x0), self.eps ** (1 / 6))
        return jnp.maximum(jnp.abs(x), jnp.where(level >= RESTARTS - 1, raised, floor))

    def begin(self, point: Point, residual: Array, saddle: Array) -> tuple[Watch, Array]:
        no, zero = jnp.bool_(False), jnp.zeros((), point.x.dtype)
        origin = point.x, point.value
        watch = Watch(
            *origin,
            largest(point.x),
            *origin,
            jnp.int32(0),
            jnp.zeros_like(point.x),
            Pulse(point.value, zero + jnp.inf, zero, no, no),
        )
        status = jnp.where(self.is_met(residual, saddle), Status.CONVERGED, Status.RUNNING)
        return watch, jnp.int32(jnp.where(point.is_finite, status, Status.NON_FINITE))

    def is_met(self, residual: Array, saddle: Array) -> Array:
        return jnp.bool_(False) if self.tol is None else (self.size(residual) <= self.tol) & ~saddle

    def observe(
        self, watch: Watch, old: Point, new: Point, residual: Array, failed: Array, due: Array
    ) -> tuple[Pulse, Array]:
        """Take note of an iteration: whether to pause for a probe, and whether x has run away.

        A clear fall in the value says that all is well. Only without one, or when `due`, is x looked at.
        """
        pulse = watch.pulse

        def look() -> tuple[Pulse, Array]:
            norm, tiny = (
                largest(residual),
                largest((new.x - old.x) / self.scale(watch, new.x)) <= self.eps**0.5,
            )
            improved = (new.value < pulse.lowest_value) | (norm < pulse.lowest_norm)
            idle = jnp.where(improved, 0, pulse.idle + jnp.where(tiny, 1, 0.1))
            paused = stuck = failed | (idle >= self.patience)
            if self.tol is None:
                paused |= tiny & (_mean_product(residual, watch.leeway) <= self.tight(len(residual)) / 2)
            far = largest(new.x) > max(self.eps**-2, 1e13) * (1 + watch.size0)
            # On an asymptote the gradient fades until it underflows, while x keeps moving.
            faded = ~tiny & (norm == 0) & (largest(old.grad) < jnp.finfo(norm.dtype).tiny / self.eps)
            runaway = (far | faded) & (new.value < watch.value0) | (
                new.value < -(1 - self.eps**0.25) * jnp.finfo(new.value.dtype).max
            )
            return Pulse(
                jnp.minimum(new.value, pulse.lowest_value),
                jnp.minimum(norm, pulse.lowest_norm),
                idle,
                stuck,
                paused,
            ), runaway

        carry_on = lambda: (pulse._replace(lowest_value=new.value, idle=0 * pulse.idle), jnp.bool_(False))
        margin = 100 * self.eps * (jnp.abs(new.value) + jnp.abs(watch.value0 - new.value))
        return jax.lax.cond((new.value < pulse.lowest_value - margin) & ~failed & ~due, carry_on, look)

    def level(self, watch: Watch, point: Point) -> Array:
        """How many restarts in a row have been fruitless."""
        gained = point.value < watch.restart_value - self.eps**0.75 * jnp.abs(point.value)
        travel = largest((point.x - watch.restart_x) / self.scale(watch, point.x))
        return jnp.where(gained & (travel > self.probe_size), 0, watch.restarts)

    def probe(self, watch: Watch, point: Point, box: Box | None) -> Array:
        level, x = self.level(watch, point), point.x
        step = self.probe_size * self.scale(watch, x, level) * irregular(len(x), level, x.dtype)
        if box is None:
            return x + step
        cramped = box.reach(x, step) < jnp.minimum(1, box.reach(x, -step))
        step = jnp.where(cramped, -step, step)
        return box.project(x + step * jnp.minimum(1, box.reach(x, step) / 2))

    def review(self, watch: Watch, point: Point, residual: Array, probe: Point, saddle: Array) -> Review:
        level = self.level(watch, point)
        scale, change = self.scale(watch, point.x, level), probe.grad - point.grad
        sensitivity = jnp.where(jnp.isfinite(probe.value + change), jnp.abs(change), 0) / self.probe_size
        leeway = 1 / sensitivity
        # The mean forgives the few entries whose sensitivity happened to cancel; the maximum keeps it honest.
        weighted = largest(residual * scale)
        worst = jnp.where(weighted > 0, weighted / largest(sensitivity * scale), 0)
        error = jnp.maximum(_mean_product(residual, leeway), worst / 10)
        passes = error <= jnp.where(watch.pulse.stuck & (level > 0), self.eps**0.5, self.tight(len(residual)))

        # Far along an endless valley, x is so large that any gradient passes. The slope back home does not.
        journey, home = point.x - watch.x0, 1 + watch.size0
        sloping = jnp.sum(jnp.abs(residual * journey)) > 0.01 * jnp.abs(watch.value0 - point.value)
        runaway = sloping & (largest(journey) > 100 * home)
        step = jnp.where(residual == point.grad, probe.x - point.x, 0)
        bend = jnp.sum(step * change)
        concave = (bend < -0.1 * jnp.sum(jnp.abs(step * change))) & (
            jnp.abs(jnp.sum(step * point.grad)) < -bend / 10
        )
        escape = (
            concave & (probe.value <= point.value) & probe.is_finite & (level < RESTARTS) & (self.tol is None)
        )

        solved = passes & ~runaway & ~escape & (watch.pulse.stuck | ~saddle)
        if self.tol is not None:
            solved = self.size(residual) <= self.tol
        failure = jnp.where(
            runaway & (largest(journey) > home / self.eps**0.5), Status.UNBOUNDED, Status.STALLED
        )
        status = jnp.where(
            solved,
            Status.CONVERGED,
            jnp.where(watch.pulse.stuck & (level >= RESTARTS), failure, Status.RUNNING),
        )
        restart = (watch.pulse.stuck | escape) & (status == Status.RUNNING)

        stiffness = sensitivity + jnp.abs(residual)
        units = jnp.sqrt(scale) / jnp.sqrt(jnp.where(stiffness > 0, stiffness, largest(stiffness)))
        pulse = watch.pulse._replace(stuck=jnp.bool_(False), paused=jnp.bool_(False))
        watch = watch._replace(leeway=leeway, pulse=pulse)
        anew = watch._replace(restart_x=point.x, restart_value=point.value, restarts=level + 1)
        watch = tree.select(restart, anew._replace(pulse=pulse._replace(lowest_norm=jnp.inf, idle=0)), watch)
        return Review(watch, jnp.int32(status), restart, escape, jnp.where(jnp.isfinite(units), units, 1))


def _mean_product(residual: Array, leeway: Array) -> Array:
    return jnp.mean(jnp.where(residual == 0, 0, jnp.abs(residual) * leeway))

"""A Monte Carlo estimate of a metric at each recorded step."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import checks
from jaxopt2.core.node import Node, static
from jaxopt2.core.tracing import is_traced
from jaxopt2.core.tree import Array
from jaxopt2.ensemble.moments import Moments

NUMBERS_AT_ONCE = 2**22  # so that the float64 copy of a million runs is never whole


class Estimate(Node):
    """`samples` has axes (runs, steps, …), after any axes of a sweep. Statistics are taken over the runs.

    They are computed in float64 unless traced. No run is ever left out: one that diverged makes
    the mean huge, infinite or NaN.

    >>> problem = jo.problems.least_squares([[1.0], [1.0]], [0.0, 2.0])
    >>> error = jo.simulate(problem, jo.sgd(0.1), [0.0], steps=50, runs=4000, x_star=[1.0])["error"]
    >>> low, high = error.interval(0.999)
    >>> bool(low[-1] < 1 / 9 < high[-1])
    True
    """

    values: Array | Moments
    recorded: tuple[int, ...] = static()
    run_axis: int = static(default=0)
    name: str = static(default="error")

    @property
    def samples(self) -> Array:
        if isinstance(self.values, Moments):
            raise ValueError("this needs each run's samples, which keep_samples=False has dropped")
        return self.values

    @property
    def steps(self) -> np.ndarray:
        return np.array(self.recorded)

    @property
    def runs(self) -> int:
        return self.values.runs if isinstance(self.values, Moments) else self.values.shape[self.run_axis]

    @property
    def mean(self) -> Array:
        if isinstance(self.values, Moments):
            return self.values.mean
        return self._reduce(lambda xp, samples, dtype: samples.mean(self.run_axis, dtype=dtype))

    @property
    def stderr(self) -> Array:
        """The standard error of the mean. It is NaN for a single run."""
        if self.runs == 1:
            return self.mean * np.nan
        if isinstance(self.values, Moments):
            return (self.values.squares / (self.runs - 1) / self.runs) ** 0.5
        spread = self._reduce(lambda xp, samples, dtype: samples.std(self.run_axis, dtype=dtype, ddof=1))
        return spread / self.runs**0.5

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of Student's confidence interval for the mean."""
        from scipy.special import stdtrit

        level = checks.number("level", level, 0, 1, ends="()")
        mean, half = self.mean, float(stdtrit(self.runs - 1, (1 + level) / 2)) * self.stderr
        with np.errstate(invalid="ignore"):
            return mean - half, mean + half

    def quantile(self, q: Any) -> Array:
        """Quantiles over the runs. A NaN counts as +∞, so a few diverged runs leave the median finite."""
        if not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
            raise ValueError(f"q must be from 0 to 1, got {q}")

        def quantile(xp: Any, samples: Array, dtype: Any) -> Array:
            values = xp.where(xp.isnan(samples), xp.inf, samples).astype(dtype)
            between, nearest = (
                xp.quantile(values, xp.asarray(q), self.run_axis, method=m) for m in ("linear", "higher")
            )
            return xp.where(xp.isnan(between), nearest, between)  # interpolating towards ∞ gives NaN

        return self._reduce(quantile)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The difference, paired run by run. With one key, the runs' shared noise cancels."""
        if not isinstance(other, Estimate):
            return NotImplemented
        if self.recorded != other.recorded:
            raise ValueError("estimates must be recorded at the same steps to be paired")
        ours, theirs = self.samples.shape[self.run_axis :], other.samples.shape[other.run_axis :]
        if ours != theirs:
            raise ValueError(
                f"estimates must have the same runs and shape to be paired, got {ours} and {theirs}"
            )
        with np.errstate(invalid="ignore", over="ignore"):
            difference = self.samples - other.samples
        name = f"difference in {self.name}" if self.name == other.name else f"{self.name} − {other.name}"
        return Estimate(difference, self.recorded, max(self.run_axis, other.run_axis), name)

    def shifted(self, offset: Array) -> "Estimate":
        """With `offset`, one number for each step, added to every run."""
        if isinstance(self.values, Moments):
            return self.replace(values=self.values.replace(mean=self.mean + offset))
        with np.errstate(invalid="ignore"):
            return self.replace(values=self.values + offset)

    def _reduce(self, statistic: Callable[[Any, Array, Any], Any]) -> Any:
        if isinstance(self.samples, jax.core.Tracer):
            return statistic(jnp, self.samples, self.samples.dtype)
        samples, steps_axis = np.asarray(self.samples), self.run_axis + 1 - self.samples.ndim
        count = min(math.ceil(samples.size / NUMBERS_AT_ONCE) or 1, len(self.recorded))
        dtype, parts = np.promote_types(samples.dtype, np.float64), np.array_split(samples, count, steps_axis)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.concatenate([statistic(np, part, dtype) for part in parts], steps_axis)

    def __repr__(self) -> str:
        head = f"Estimate from {self.runs:,} runs at {len(self.recorded)} steps"
        return head if is_traced(self.values) else f"{head}; at the last: {self.summary()}"

    def summary(self) -> str:
        """The mean and its standard error at the last step."""
        mean, stderr = (np.take(a, -1, self.run_axis) for a in (self.mean, self.stderr))
        if mean.ndim == 0:
            return f"{mean:.4g} ± {stderr:.2g}"
        return f"means from {np.min(mean):.4g} to {np.max(mean):.4g}, shape {mean.shape}"

"""The result of `simulate`."""

from typing import Any

import jax
import numpy as np

from jaxopt2.core.node import Node, static
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.ensemble.estimate import Estimate
from jaxopt2.ensemble.kernel import Run
from jaxopt2.ensemble.moments import Moments
from jaxopt2.sampling.bits import Words
from jaxopt2.sampling.schemes import Scheme


class Continuation(Node):
    """What `resume` needs."""

    runs: Run | None
    key: Words
    scheme: Scheme
    batch_size: int = static()


class Ensemble(Node):
    """Many runs of one optimiser. `ensemble[name]` is the `Estimate` of a metric.

    `final` is each run's last point, along a leading axis, if it was kept. `diverged` flags the runs whose last point
    is not finite, or has blown up: its loss is 10¹⁰ times the start's.

    >>> problem = jo.problems.least_squares([[1.0]], [2.0])
    >>> jo.simulate(problem, jo.sgd(0.25), [0.0], steps=2, runs=3, x_star=[2.0])
    Ensemble of 3 runs, 2 steps, none diverged
      error: 0.25 ± 0
    """

    final: PyTree
    diverged: Array
    samples: tuple[Array | Moments, ...]
    continuation: Continuation
    names: tuple[str, ...] = static()
    recorded: tuple[int, ...] = static()

    @property
    def steps(self) -> np.ndarray:
        """The steps at which the metrics were recorded."""
        return np.array(self.recorded)

    @property
    def runs(self) -> int:
        return self.diverged.shape[-1]

    def __getitem__(self, name: str) -> Estimate:
        if name not in self.names:
            hint = ", and x_star would add 'error'" if name == "error" else ""
            raise KeyError(f"no metric {name!r} was recorded: the metrics are {list(self.names)}{hint}")
        return Estimate(self.samples[self.names.index(name)], self.recorded, self.diverged.ndim - 1, name)

    def __contains__(self, name: Any) -> bool:
        return name in self.names

    def __repr__(self) -> str:
        if not isinstance(self.diverged, np.ndarray | jax.Array) or isinstance(
            self.diverged, jax.core.Tracer
        ):
            return f"Ensemble of {self.recorded[-1]:,} steps, with metrics {list(self.names)}"
        size = " × ".join(f"{n:,}" for n in self.diverged.shape)
        diverged = f"{np.count_nonzero(self.diverged):,}" if np.any(self.diverged) else "none"
        head = f"Ensemble of {size} runs, {self.recorded[-1]:,} steps, {diverged} diverged"
        return "\n".join([head, *(f"  {name}: {self[name].summary()}" for name in self.names)])

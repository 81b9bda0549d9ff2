"""Going on from an earlier ensemble."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core.cache import Jitted
from jaxopt2.core.tracing import is_traced
from jaxopt2.ensemble.kernel import Lane, Run, Simulation
from jaxopt2.ensemble.metrics import Metrics
from jaxopt2.ensemble.moments import Moments
from jaxopt2.ensemble.result import Ensemble
from jaxopt2.sampling.bits import as_words
from jaxopt2.sampling.schemes import Scheme


def resumed_step(
    resume: Any, shape: tuple, metrics: Metrics, scheme: Scheme, batch_size: int, key: Any, keep_samples: bool
) -> int:
    """The step to go on from, once the call is known to describe the same runs."""
    if not isinstance(resume, Ensemble):
        raise TypeError(f"resume must be an Ensemble, got {type(resume).__name__}")
    before = resume.continuation
    if before.runs is None:
        raise ValueError("resume needs the runs' last states, which keep_final=False has dropped")
    pairs: dict[str, tuple] = {
        "runs": (resume.diverged.shape, shape),
        "batch_size": (before.batch_size, batch_size),
        "sampling": (type(before.scheme).__name__, type(scheme).__name__),
        "metrics and x_star": (resume.names, metrics.names),
    }
    if resume.samples:
        pairs["keep_samples"] = not isinstance(resume.samples[0], Moments), bool(keep_samples)
    words, is_default = as_words(key), isinstance(key, int) and key == 0
    if not is_default and not is_traced((words, before.key)):
        pairs["key"] = tuple(map(int, before.key)), tuple(map(int, words))
    for name, (old, new) in pairs.items():
        if old != new:
            raise ValueError(f"{name} must be as in the ensemble to resume, {old}, got {new}")
    return resume.recorded[-1]


@Jitted
def _begin(kernel: Simulation, lanes: Lane) -> Run:
    return jax.vmap(kernel.begin)(lanes)


def resumed_runs(resume: Ensemble, kernel: Simulation, lanes: Lane) -> Run | None:
    runs = resume.continuation.runs
    describe = lambda run: (jax.tree.structure(run), [(a.shape, a.dtype) for a in jax.tree.leaves(run)])
    if describe(runs) != describe(_begin.eval_shape(kernel, lanes)):
        raise ValueError("resume comes from another kind of optimizer, or an x0 of another shape or dtype")
    return runs


def joined(old: Ensemble, new: Ensemble) -> Ensemble:
    """`new`, with the earlier records before its own."""
    xp = jnp if is_traced((old.samples, new.samples)) else np

    def join(before: Any, after: Any) -> Any:
        axis = new.diverged.ndim - isinstance(after, Moments)
        return jax.tree.map(lambda a, b: xp.concatenate([xp.delete(a, -1, axis), b], axis), before, after)

    return new.replace(
        samples=tuple(map(join, old.samples, new.samples)), recorded=old.recorded[:-1] + new.recorded
    )

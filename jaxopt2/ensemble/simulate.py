"""Many runs of a stochastic optimiser in one call."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxopt2 import parallel
from jaxopt2.core.rule import Optimizer, as_rule
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.ensemble.launch import launch
from jaxopt2.ensemble.result import Ensemble
from jaxopt2.problems.base import Problem


def simulate(
    problem: Problem,
    optimizer: Optimizer,
    x0: PyTree,
    *,
    steps: int,
    runs: int,
    key: Any = 0,
    batch_size: int = 1,
    sampling: Any = "iid",
    record: Any = 50,
    x_star: Any = None,
    metrics: Mapping[str, Callable[[PyTree], Array]] | None = None,
    progress: bool | None = None,
    resume: Ensemble | None = None,
    keep_final: bool = True,
    keep_samples: bool = True,
    mesh: jax.sharding.Mesh | None = None,
    checkpoint: str | os.PathLike[str] | parallel.Checkpoint | None = None,
) -> Ensemble:
    """Run `optimizer` on `problem` `runs` times, each with its own random rows.

    Args:
        problem: A `FiniteSum` or a `Stream`.
        optimizer: One of ours, or any optax transformation.
        x0: The start, or a `PerRun`.
        steps: Updates per run.
        runs: Independent runs. Run r's randomness depends on `(key, r)` alone.
        key: An int or a JAX key.
        batch_size: Rows per update.
        sampling: "iid", "subset" (distinct rows in a batch), "shuffle" (a new order each epoch),
            "cyclic", or `jo.sampling.importance(weights)`.
        record: How many evenly spaced steps to record, or the steps themselves. Step 0 and the last are
            always in.
        x_star: A point, or a function of the step. Adds the metric "error", ‖x − x*‖².
        metrics: `{name: function(params)}`, scalar or array valued.
        progress: Whether to show a bar. By default a long job does, in a terminal or notebook.
        resume: An ensemble to continue for `steps` more, exactly as one longer call would have.
        keep_final: Whether to keep each run's last point, and the state that `resume` needs.
        keep_samples: Whether to keep each run's records, or only their mean and variance.
        mesh: The devices to spread the runs over. By default all, or under `jit` one.
        checkpoint: A directory to save the work in from time to time. The same call goes on from there.

    >>> problem = jo.problems.least_squares([[1, -1], [1, 0], [1, 1], [1, 2]], [0, 1, 1, 3])
    >>> runs = jo.simulate(problem, jo.sgd(0.05), [0, 0], steps=50, runs=10_000, x_star=[0.8, 0.9])
    >>> round(float(runs["error"].mean[-1]), 3)
    0.017
    """
    options = dict(steps=steps, runs=runs, key=key, batch_size=batch_size, sampling=sampling, record=record)
    options |= dict(x_star=x_star, metrics=metrics, progress=progress, resume=resume, mesh=mesh)
    options |= dict(keep_final=keep_final, keep_samples=keep_samples, checkpoint=checkpoint)
    return launch(problem, as_rule("optimizer", optimizer), {}, x0, **options)

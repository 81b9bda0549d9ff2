"""Many runs of a stochastic optimiser in one call."""

import functools
import inspect
import math
import os
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2 import parallel
from jaxopt2.core import arrays, checks, sharding, tree
from jaxopt2.core.frozen import Frozen
from jaxopt2.core.node import Node, static
from jaxopt2.core.rule import Optimizer, as_rule
from jaxopt2.core.tracing import Traced, is_tracing, trace
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.ensemble.kernel import Lane, Outcome, Simulation
from jaxopt2.ensemble.metrics import Metrics, record_capacity, record_steps
from jaxopt2.ensemble.moments import Groups
from jaxopt2.ensemble.result import Continuation, Ensemble
from jaxopt2.ensemble.resume import joined, resumed_runs, resumed_step
from jaxopt2.problems.base import Batch, Problem, Ticket, key_like
from jaxopt2.sampling.bits import U32, Words, as_words
from jaxopt2.sampling.draws import Draws
from jaxopt2.sampling.schemes import Scheme


class PerRun(Node):
    """A start that each run draws for itself, as `draw(key)`.

    >>> problem = jo.problems.least_squares([[1.0]], [0.0])
    >>> start = jo.PerRun(lambda key: jax.random.normal(key, (1,)))
    >>> len(set(jo.simulate(problem, jo.sgd(0.1), start, steps=1, runs=4).final.ravel().tolist()))
    4
    """

    draw: Callable[[Array], PyTree] = static()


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
    return run_ensemble(problem, as_rule("optimizer", optimizer), {}, x0, **options)


@parallel.on_its_own_mesh
def run_ensemble(
    problem: Problem, source: Any, settings: dict[str, Array], x0: PyTree, **options: Any
) -> Ensemble:
    """`simulate` for a rule, or for a factory and the grid of `settings` that it takes as keywords."""
    call = _SIGNATURE.bind(problem, source, x0, **options)
    call.apply_defaults()
    given = types.SimpleNamespace(**call.arguments)
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jo.FiniteSum or a jo.Stream, got {type(problem).__name__}")
    steps, runs = checks.count("steps", given.steps), checks.count("runs", given.runs)
    batch_size, resume = checks.count("batch_size", given.batch_size), given.resume
    start, params = _start(x0)
    problem = jax.tree.map(sharding.automatic, problem.traced(params))
    scheme, metrics = (
        problem.scheme(given.sampling, batch_size),
        Metrics.of(given.metrics, given.x_star, params),
    )
    shape = (*(len(values) for values in settings.values()), runs)
    count = checks.count("runs times the size of the grid", math.prod(shape))

    footprint = batch_size * problem.row_width() + 2 * tree.size(params)
    parallel.require_memory(64 * footprint, "one run's batches", "lower batch_size")
    batch, drawn = _batch_like.eval_shape(problem, scheme, batch_size)
    setting = tree.element_like(settings)
    method = Frozen.of(source, setting, params, batch)
    capacity = record_capacity(given.record, steps)
    state_bytes = 3 * tree.nbytes(params) + tree.nbytes(_state_like.eval_shape(method, setting, params))
    record_bytes = capacity * metrics.nbytes(params)
    parallel.require_memory(
        count * (given.keep_final * state_bytes + 16),
        "the runs' parameters",
        "lower runs, or pass keep_final=False",
    )
    parallel.require_memory(
        (count if given.keep_samples else 4 * count / runs) * record_bytes + 64 * capacity,
        "the records",
        "lower record or runs, or pass keep_samples=False",
    )
    plan = parallel.plan(
        parallel.Devices.of(given.mesh), count, footprint, state_bytes + record_bytes, tree.nbytes(drawn)
    )

    first = (
        0
        if resume is None
        else resumed_step(resume, shape, metrics, scheme, batch_size, given.key, given.keep_samples)
    )
    last = checks.count("steps, with those already taken,", first + steps)
    key = as_words(given.key) if resume is None else resume.continuation.key
    recorded = record_steps(given.record, first, last)
    record_at = np.pad(recorded, (0, capacity + 1 - len(recorded)), constant_values=2**32 - 1).astype(U32)
    kernel = Simulation(
        problem,
        scheme,
        method,
        metrics,
        start,
        key,
        record_at,
        U32(first),
        U32(last),
        batch_size,
        plan.block,
        plan.fused,
        bool(given.keep_final),
        span=steps if is_tracing() else None,
    )
    index = np.indices(shape, U32).reshape(len(shape), -1)
    lanes = Lane(index[-1], {name: values[i] for (name, values), i in zip(settings.items(), index)}, None)
    if resume is not None:
        lanes = lanes._replace(resumed=resumed_runs(resume, kernel, lanes))

    identity = dict(problem=problem, optimizer=method, grid=settings, x0=start, resume=lanes.resumed, key=key)
    identity |= dict(steps=(first, last), runs=runs, batch_size=batch_size, record=record_at, metrics=metrics)
    identity |= dict(sampling=(type(scheme).__name__, scheme), keep_final=kernel.keep_final)
    identity |= dict(keep_samples=bool(given.keep_samples))
    end = parallel.run(
        kernel,
        lanes,
        plan,
        work=steps,
        label="simulate",
        progress=given.progress,
        checkpoint=given.checkpoint,
        identity=identity,
        condense=functools.partial(_condensed, len(recorded), None if given.keep_samples else runs),
    )

    unfold = lambda part, shape=shape: jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), part)
    samples = tuple(
        unfold(r) if given.keep_samples else unfold(r.moments(runs), shape[:-1]) for r in end.records
    )
    ensemble = Ensemble(
        final=jax.device_put(unfold(end.point)),
        diverged=unfold(end.diverged),
        samples=samples,
        continuation=Continuation(end.run, key, scheme, batch_size),
        names=metrics.names,
        recorded=tuple(recorded.tolist()),
    )
    return ensemble if resume is None else joined(resume, ensemble)


_SIGNATURE = inspect.signature(simulate)


def _condensed(records: int, runs: int | None, first: int, end: Outcome) -> Outcome:
    """Without the spare room for records. Given the `runs` of a setting, with moments for the samples."""
    samples = tuple(a[:, :records] for a in end.records)
    return end._replace(
        records=samples if runs is None else tuple(Groups.of(a, first, runs) for a in samples)
    )


def _start(x0: Any) -> tuple[PyTree | Traced, PyTree]:
    """What the kernel starts from, and the shapes of the parameters."""
    if isinstance(x0, PerRun):
        draw = checks.function("PerRun's argument", x0.draw)
        traced = trace(lambda key: arrays.as_params("x0", draw(key)), key_like())
        start, params = traced, traced.code.output
    else:
        start = arrays.as_params("x0", x0)
        params = tree.like(start)
    checks.real("x0", params)
    return start, params


@jax.jit(static_argnums=2)
def _batch_like(problem: Problem, scheme: Scheme, batch_size: int) -> tuple[Batch, Ticket]:
    tickets = problem.draw(scheme, Draws.of(Words(U32(0), U32(0)), jnp.zeros(1, U32), batch_size))
    return problem.batch(scheme, jax.tree.map(lambda a: a[0], tickets)), tickets


@jax.jit
def _state_like(method: Frozen, setting: PyTree, params: PyTree) -> PyTree:
    return method.init(setting, params)

"""Many runs of a stochastic optimiser in one call."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2 import parallel
from jaxopt2.core import arrays, checks, tree
from jaxopt2.core.frozen import Frozen
from jaxopt2.core.node import Node, static
from jaxopt2.core.rule import Optimizer, as_rule
from jaxopt2.core.tracing import Traced, is_traced, is_tracing, trace
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.ensemble.kernel import Lane, Run, Simulation
from jaxopt2.ensemble.metrics import Metrics, record_capacity, record_steps
from jaxopt2.ensemble.result import Continuation, Ensemble
from jaxopt2.problems.base import Batch, Problem, key_like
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

    >>> problem = jo.problems.least_squares([[1, -1], [1, 0], [1, 1], [1, 2]], [0, 1, 1, 3])
    >>> runs = jo.simulate(problem, jo.sgd(0.05), [0, 0], steps=50, runs=10_000, x_star=[0.8, 0.9])
    >>> round(float(runs["error"].mean[-1]), 3)
    0.017
    """
    return run_ensemble(
        problem,
        as_rule("optimizer", optimizer),
        {},
        x0,
        steps=steps,
        runs=runs,
        key=key,
        batch_size=batch_size,
        sampling=sampling,
        record=record,
        x_star=x_star,
        metrics=metrics,
        progress=progress,
        resume=resume,
    )


def run_ensemble(
    problem: Problem,
    source: Any,
    settings: dict[str, Array],
    x0: PyTree,
    *,
    steps: int,
    runs: int,
    key: Any = 0,
    batch_size: int = 1,
    sampling: Any = "iid",
    record: Any = 50,
    x_star: Any = None,
    metrics: Any = None,
    progress: bool | None = None,
    resume: Ensemble | None = None,
) -> Ensemble:
    """`simulate` for a rule, or for a factory and the grid of `settings` that it takes as keywords."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jo.FiniteSum or a jo.Stream, got {type(problem).__name__}")
    steps, runs = checks.count("steps", steps), checks.count("runs", runs)
    batch_size = checks.count("batch_size", batch_size)
    start, params = _start(x0)
    problem = problem.traced(params)
    scheme, measured = problem.scheme(sampling, batch_size), Metrics.of(metrics, x_star, params)
    shape = (*(len(values) for values in settings.values()), runs)
    count = checks.count("runs times the size of the grid", int(np.prod(shape, dtype=object)))

    footprint = batch_size * problem.row_width() + 2 * tree.size(params)
    plan, capacity = parallel.plan(count, footprint), record_capacity(record, steps)
    parallel.require_memory(4 * plan.block * footprint, "one run's batches", "lower batch_size")
    parallel.require_memory(count * (3 * tree.nbytes(params) + 16), "the runs' parameters", "lower runs")
    parallel.require_memory(
        capacity * (count * measured.nbytes(params) + 64), "the records", "lower record or runs"
    )

    batch = _batch_like.eval_shape(problem, scheme, batch_size)
    method = Frozen.of(source, tree.element_like(settings), params, batch)
    first = 0 if resume is None else _resumed_step(resume, shape, measured, scheme, batch_size, key)
    last = checks.count("steps, with those already taken,", first + steps)
    words = as_words(key) if resume is None else resume.continuation.key
    recorded = record_steps(record, first, last)
    record_at = np.pad(recorded, (0, capacity + 1 - len(recorded)), constant_values=2**32 - 1).astype(U32)
    kernel = Simulation(
        problem,
        scheme,
        method,
        measured,
        start,
        words,
        record_at,
        U32(first),
        U32(last),
        batch_size,
        plan.block,
    )

    index = np.indices(shape, U32).reshape(len(shape), -1)
    lanes = Lane(index[-1], {name: values[i] for (name, values), i in zip(settings.items(), index)}, None)
    if resume is not None:
        lanes = lanes._replace(resumed=_resumed_runs(resume, kernel, lanes))
    kernel = kernel.replace(span=steps if is_tracing() else None)
    end = parallel.run(kernel, lanes, plan, work=steps, progress=progress, label="simulate")

    unfold = functools.partial(jax.tree.map, lambda a: a.reshape(*shape, *a.shape[1:]))
    samples = unfold(tuple(a[:, : len(recorded)] for a in end.records))
    if resume is not None:
        xp = jnp if is_traced(samples) else np
        join = lambda old, new: xp.concatenate([xp.delete(old, -1, len(shape)), new], len(shape))
        samples, recorded = tuple(map(join, resume.samples, samples)), np.append(resume.steps[:-1], recorded)
    return Ensemble(
        final=jax.device_put(unfold(end.point)),
        diverged=unfold(_diverged(end.point)),
        samples=samples,
        continuation=Continuation(end.run, words, scheme, batch_size),
        names=measured.names,
        recorded=tuple(recorded.tolist()),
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
def _batch_like(problem: Problem, scheme: Scheme, batch_size: int) -> Batch:
    tickets = problem.draw(scheme, Draws.of(Words(U32(0), U32(0)), jnp.zeros(1, U32), batch_size))
    return problem.batch(scheme, jax.tree.map(lambda a: a[0], tickets))


def _diverged(points: PyTree) -> Array:
    xp = jnp if is_traced(points) else np
    wide = (
        a.reshape(len(a), -1).astype(jnp.promote_types(a.dtype, jnp.float32)) for a in jax.tree.leaves(points)
    )
    with np.errstate(over="ignore", invalid="ignore"):
        return ~xp.isfinite(sum(xp.einsum("ri,ri->r", a, a) for a in wide))


def _resumed_step(
    resume: Any, shape: tuple, metrics: Metrics, scheme: Scheme, batch_size: int, key: Any
) -> int:
    """The step to go on from, once the call is known to describe the same runs."""
    if not isinstance(resume, Ensemble):
        raise TypeError(f"resume must be an Ensemble, got {type(resume).__name__}")
    before = resume.continuation
    pairs = {
        "runs": (resume.diverged.shape, shape),
        "batch_size": (before.batch_size, batch_size),
        "sampling": (type(before.scheme).__name__, type(scheme).__name__),
        "metrics and x_star": (resume.names, metrics.names),
    }
    words, is_default = as_words(key), isinstance(key, int) and key == 0
    if not is_default and not is_traced((words, before.key)):
        pairs["key"] = tuple(map(int, before.key)), tuple(map(int, words))
    for name, (old, new) in pairs.items():
        if old != new:
            raise ValueError(f"{name} must be as in the ensemble to resume, {old}, got {new}")
    return resume.recorded[-1]


@jax.jit
def _begin(kernel: Simulation, lanes: Lane) -> Run:
    return jax.vmap(kernel.begin)(lanes)


def _resumed_runs(resume: Ensemble, kernel: Simulation, lanes: Lane) -> Run:
    runs = resume.continuation.runs
    describe = lambda run: (jax.tree.structure(run), [(a.shape, a.dtype) for a in jax.tree.leaves(run)])
    if describe(runs) != describe(_begin.eval_shape(kernel, lanes)):
        raise ValueError("resume comes from another kind of optimizer, or an x0 of another shape or dtype")
    return runs

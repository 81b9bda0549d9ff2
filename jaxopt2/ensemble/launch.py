"""Check the arguments of an ensemble, fit it to the machine, and run it."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2 import parallel
from jaxopt2.core import checks, sharding, tree
from jaxopt2.core.cache import Jitted
from jaxopt2.core.frozen import Frozen
from jaxopt2.core.tracing import is_tracing
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.ensemble.divergence import Extremes
from jaxopt2.ensemble.kernel import Lane, Outcome, Simulation
from jaxopt2.ensemble.metrics import Metrics, record_capacity, record_steps
from jaxopt2.ensemble.moments import Groups
from jaxopt2.ensemble.noise import draws_in_init, keys_in_state
from jaxopt2.ensemble.result import Continuation, Ensemble
from jaxopt2.ensemble.resume import joined, resumed_runs, resumed_step
from jaxopt2.ensemble.start import as_start
from jaxopt2.parallel import format1
from jaxopt2.problems.base import Batch, Problem, Ticket
from jaxopt2.sampling.bits import U32, Words, as_words
from jaxopt2.sampling.draws import Draws
from jaxopt2.sampling.schemes import Importance, Scheme


class Options(NamedTuple):
    """The keywords of `simulate`."""

    steps: int
    runs: int
    key: Any
    batch_size: int
    sampling: Any
    record: Any
    x_star: Any
    metrics: Any
    progress: bool | None
    resume: Ensemble | None
    keep_final: bool
    keep_samples: bool
    mesh: Any
    checkpoint: Any


@parallel.on_its_own_mesh
def launch(problem: Problem, source: Any, settings: dict[str, Array], x0: PyTree, **options: Any) -> Ensemble:
    """`simulate` for a rule, or for a factory and the grid of `settings` that it takes as keywords."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jo.FiniteSum or a jo.Stream, got {type(problem).__name__}")
    options |= {name: checks.count(name, options[name]) for name in ("steps", "runs", "batch_size")}
    options |= {name: bool(options[name]) for name in ("keep_final", "keep_samples")}
    given = Options(**options)
    shape, resume = (*map(len, settings.values()), given.runs), given.resume
    count = checks.count("runs times the size of the grid", math.prod(shape))

    start, params = as_start(x0)
    extremes = Extremes.of(problem)
    problem = jax.tree.map(sharding.automatic, problem.traced(params))
    scheme = problem.scheme(given.sampling, given.batch_size)
    metrics = Metrics.of(given.metrics, given.x_star, params)
    footprint = given.batch_size * problem.row_width() + 2 * tree.size(params)
    parallel.require_memory(64 * footprint, "one run's batches", "lower batch_size")
    batch, drawn = _batch_like.eval_shape(problem, scheme, batch_size=given.batch_size)
    setting = tree.element_like(settings)
    method = Frozen.of("optimizer", source, setting, params, batch)
    noisy = keys_in_state(method, setting, params, batch, given.runs)
    capacity = record_capacity(given.record, given.steps)
    state_bytes = 3 * tree.nbytes(params) + tree.nbytes(_state_like.eval_shape(method, setting, params))
    record_bytes = capacity * metrics.nbytes(params)
    _require_room(given, count, state_bytes, record_bytes, capacity)
    devices = parallel.Devices.of(given.mesh)
    plan = parallel.plan(devices, count, footprint, state_bytes + record_bytes, tree.nbytes(drawn))

    first, key = 0, as_words(given.key)
    if resume is not None:
        first = resumed_step(resume, shape, metrics, scheme, given.batch_size, given.key, given.keep_samples)
        key = resume.continuation.key
    last = checks.count("steps, with those already taken,", first + given.steps)
    recorded = record_steps(given.record, first, last)
    record_at = np.pad(recorded, (0, capacity + 1 - len(recorded)), constant_values=2**32 - 1).astype(U32)
    parts = problem, scheme, method, metrics, extremes, start, key, record_at, U32(first), U32(last)
    span = given.steps if is_tracing() else None
    kernel = Simulation(*parts, given.batch_size, plan.block, plan.fused, given.keep_final, noisy, span)
    index = np.indices(shape, U32).reshape(len(shape), -1)
    lanes = Lane(index[-1], {name: values[i] for (name, values), i in zip(settings.items(), index)}, None)
    if resume is not None:
        lanes = lanes._replace(resumed=resumed_runs(resume, kernel, lanes))

    def identity() -> parallel.Identity:
        plain = ("steps", "runs", "batch_size", "keep_final", "keep_samples")
        arguments = {name: getattr(given, name) for name in plain} | dict(grid=settings, x0=start, key=key)
        arguments |= dict(
            problem=problem, optimizer=method, record=recorded, metrics=metrics, resume=lanes.resumed
        )
        arguments["sampling"] = type(scheme).__name__, scheme
        weighted = {
            "problem": getattr(problem, "weights", None) is not None,
            "sampling": isinstance(scheme, Importance),
        }
        rounded = ("x0", "metrics", *filter(weighted.get, weighted))
        was_wrong = bool(noisy) or format1.ran_wrongly(
            method, _state_like.eval_shape(method, setting, params)
        )
        amended = 2 if draws_in_init(method) else int(was_wrong)
        return parallel.Identity(arguments, ("optimizer", "resume"), rounded, amended)

    condense = functools.partial(_condensed, len(recorded), None if given.keep_samples else given.runs)
    watching: dict[str, Any] = dict(label="simulate", progress=given.progress, checkpoint=given.checkpoint)
    end = parallel.run(
        kernel, lanes, plan, work=given.steps, identity=identity, condense=condense, **watching
    )

    unfold = lambda part, shape=shape: jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), part)
    samples = [
        unfold(r) if given.keep_samples else unfold(r.moments(given.runs), shape[:-1]) for r in end.records
    ]
    ensemble = Ensemble(
        final=jax.device_put(unfold(end.point)),
        diverged=unfold(end.diverged),
        samples=tuple(samples),
        continuation=Continuation(end.run, key, scheme, given.batch_size),
        names=metrics.names,
        recorded=tuple(recorded.tolist()),
    )
    return ensemble if resume is None else joined(resume, ensemble)


def _require_room(given: Options, count: int, state_bytes: int, record_bytes: int, capacity: int) -> None:
    finals = count * (given.keep_final * state_bytes + 16)
    parallel.require_memory(finals, "the runs' parameters", "lower runs, or pass keep_final=False")
    records = (count if given.keep_samples else 4 * count / given.runs) * record_bytes + 64 * capacity
    parallel.require_memory(records, "the records", "lower record or runs, or pass keep_samples=False")


def _condensed(records: int, runs: int | None, first: int, end: Outcome) -> Outcome:
    """Without the spare room for records. Given the `runs` of a setting, with moments for the samples."""
    samples = tuple(a[:, :records] for a in end.records)
    return end._replace(
        records=samples if runs is None else tuple(Groups.of(a, first, runs) for a in samples)
    )


@Jitted
def _batch_like(problem: Problem, scheme: Scheme, *, batch_size: int) -> tuple[Batch, Ticket]:
    tickets = problem.draw(scheme, Draws.of(Words(U32(0), U32(0)), jnp.zeros(1, U32), batch_size))
    return problem.batch(scheme, jax.tree.map(lambda a: a[0], tickets)), tickets


@Jitted
def _state_like(method: Frozen, setting: PyTree, params: PyTree) -> PyTree:
    return method.init(setting, params)

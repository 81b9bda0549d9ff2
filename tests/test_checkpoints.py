"""Jobs that are killed, interrupted or changed, and checkpoints that earlier releases stored."""

import json
import pickle
import shutil
import signal
import subprocess
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt2 as jo
from jaxopt2.parallel import identity, job, machine, programs, progress, recovery, runner, store
from tests import jobs
from tests.references import TINY_X, TINY_Y, tiny

STORED = Path(__file__).parent / "stored"


def assert_identical(ours, expected):
    jax.tree.map(np.testing.assert_array_equal, ours, expected)


@pytest.mark.slow
def test_twenty_kills_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    jobs.finish(jobs.start("killed_again_and_again", tmp_path))
    codes, while_saving = zip(*pickle.loads((tmp_path / "kills").read_bytes()))
    assert codes == (-signal.SIGKILL,) * 20 and any(while_saving)
    assert_identical(pickle.loads((tmp_path / "result").read_bytes()), jobs.long_job())


def test_ctrl_c_keeps_the_work(tmp_path, monkeypatch):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores Ctrl-C
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        presses = iter([signal.SIGINT])
        patch.setattr(progress.Progress, "update", lambda *_: [*map(signal.raise_signal, presses)])
        jobs.long_job(steps=20_000, checkpoint=tmp_path)
    signal.signal(signal.SIGINT, before)
    index = json.loads(next(tmp_path.glob("*/index/metadata")).read_text())
    assert any(left < 20_000 for _, _, left, _ in index["pieces"])
    assert_identical(jobs.long_job(steps=20_000, checkpoint=tmp_path), jobs.long_job(steps=20_000))


def noisy_loss(x, row, key):
    return (row[0] @ (x * jax.random.bernoulli(key, 0.9)) - row[1]) ** 2


def swept(**options):
    """With a typed key in the optimiser's state."""
    make = lambda rate: optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(0)), jo.averaged(jo.adam(rate)))
    problem = jo.FiniteSum(noisy_loss, (TINY_X, TINY_Y), stochastic=True)
    runs = jo.sweep(problem, make, {"rate": [0.01, 0.1]}, [0, 0], steps=300, runs=5, x_star=[1, 1], **options)
    return runs.final, runs.diverged, runs["error"].mean, runs["error"].stderr


def summarised(**options):
    options |= dict(steps=300, runs=9, x_star=[1, 1], keep_final=False, keep_samples=False)
    runs = jo.simulate(tiny(), jo.nesterov(0.01, 0.5), [0, 0], **options)
    return runs.diverged, runs["error"].mean, runs["error"].stderr


def solved(**options):
    fits = jo.minimize_many(jo.problems.rosenbrock, np.linspace(-2, 2, 72).reshape(36, 2), **options)
    return fits.x, fits.status


def weighted(**options):
    """jax 0.10 and 0.12 round the normalised weights differently."""
    rng = np.random.default_rng(1)
    problem = jo.problems.logistic(
        rng.normal(size=(999, 2)), rng.random(999) < 0.5, weights=rng.exponential(size=999)
    )
    options |= dict(steps=300, runs=9, sampling=jo.sampling.importance(rng.uniform(1, 3, 999)))
    return jo.simulate(problem, jo.averaged(jo.nesterov(0.05, 0.5), 20), [0, 0], **options).final


def scheduled(later=0.01, **options):
    method = optax.sgd(lambda t: jnp.where(t < 100, 0.05, later))
    return jo.simulate(tiny(), method, [0, 0], steps=300, runs=9, **options).final


def exploded(**options):
    runs = jo.simulate(
        jo.FiniteSum(lambda x, y: (x - y) ** 2, [1.0, 2.0]), jo.sgd(1.04), 0.0, steps=300, runs=9, **options
    )
    return runs.diverged, runs.final


def drawn(**options):
    init = lambda x: 1 + jax.random.uniform(jax.random.key(0))
    method = optax.GradientTransformation(init, lambda g, scale, params=None: (-0.001 * scale * g, scale))
    return jo.simulate(tiny(), method, [0, 0], steps=300, runs=9, **options).final


def run_halfway(run, directory, monkeypatch):
    """Leave a checkpoint with lanes that are finished, under way and waiting."""

    def save_then_stop(self, description, pieces, save=store.Store.save):
        save(self, description, pieces)
        if not pieces[0].left and pieces[1].arrays:
            raise KeyboardInterrupt

    def one_call(self, pause, report, work=job.Job.work_until):
        self.advance.pacer.budget = 1 if run is solved else 110
        work(self, pause, report)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store.Store, "save", save_then_stop)
        patch.setattr(job.Job, "work_until", one_call)
        patch.setattr(job.Job, "pause_wanted", property(lambda _: True, lambda *_: None), raising=False)
        patch.setattr(machine, "_even_bundle", lambda share, *_: share // 3)
        patch.setattr(machine, "cores", lambda: 1)
        patch.setattr(jo.parallel, "FIRST_CALL_WORK", 0)
        run(checkpoint=directory)
    programs._program.cache_clear()


def unpacked(name, folder):
    shutil.unpack_archive(STORED / f"{name}.zip", folder / name)
    return folder / name


def assert_close(ours, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-6), ours, expected)


@pytest.fixture
def lanes_run(monkeypatch):
    """How many lanes each call has to begin, replays aside."""
    counts = []

    def recover(job, *arguments, recover=runner.recover):
        recover(job, *arguments)
        counts.append(sum(piece.stop - piece.first for piece in job.pieces if not piece.arrays))

    monkeypatch.setattr(runner, "recover", recover)
    return counts


@pytest.mark.filterwarnings("error:checkpoint")
@pytest.mark.parametrize("run", [swept, summarised, solved, weighted])
def test_another_plan_takes_up_a_checkpoint(run, tmp_path, monkeypatch, lanes_run):
    run_halfway(run, tmp_path, monkeypatch)
    monkeypatch.setattr(recovery, "audit", None)  # the program is shown to be the same
    resumed = run(checkpoint=tmp_path)
    assert_close(resumed, run())
    assert_identical(run(checkpoint=tmp_path), resumed)
    assert lanes_run[0] > 2 * lanes_run[1] > lanes_run[2] == 0


@pytest.mark.parametrize("name", sorted(path.stem for path in STORED.glob("format-*.zip")))
def test_every_later_release_takes_up_a_checkpoint(name, tmp_path, lanes_run):
    """Each was left with a third of its lanes waiting, unless it is finished. Where all runs shared their
    optimiser's random numbers, the work is done again."""
    run, directory = globals()[name.split("-")[2]], unpacked(name, tmp_path / "with [brackets]")
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "checkpoint")
        resumed = run(checkpoint=directory)
    assert_close(resumed, run())
    assert_identical(run(checkpoint=directory), resumed)
    is_redone = name in ("format-1-swept", "format-2-drawn-finished")
    count = len(np.ravel(resumed[1])) if run in (swept, solved) else 9
    assert (
        any("done again" in str(w.message) for w in caught) == any(directory.glob("*.replaced")) == is_redone
    )
    assert lanes_run[0] == count if is_redone else lanes_run[0] <= ("finished" not in name) * 0.4 * count


@pytest.mark.parametrize("name", ["format-1-scheduled", "format-1-scheduled-finished", "format-2-scheduled"])
def test_a_schedule_that_changes_late_is_another_job_after_an_upgrade(name, tmp_path):
    with pytest.raises(ValueError, match="another job, which differs in .*optimizer"):
        scheduled(0.011, checkpoint=(directory := unpacked(name, tmp_path)))
    assert_close(scheduled(checkpoint=directory), scheduled())


def test_work_that_cannot_be_told_from_another_jobs_is_done_again(tmp_path, monkeypatch):
    """x ← r·x(1 − x) is chaotic."""

    def run(loss, **options):
        return jo.simulate(jo.FiniteSum(loss, [3.9]), jo.sgd(1.0), 0.3, steps=200, runs=2, **options).final

    run(lambda x, r: x**2 / 2 - r * (x**2 / 2 - x**3 / 3), checkpoint=tmp_path)
    monkeypatch.setattr(identity, "versions", lambda: {"jax": "the next"})
    other = lambda x, r: x**2 / 2 - r * (x**2 / 2 - x**3 / 2.99)
    with pytest.warns(UserWarning, match="done again"):
        assert_identical(run(other, checkpoint=tmp_path), run(other))
    assert (tmp_path / "jaxopt2_1.replaced/arrays.npz").exists()


def fetching(target):
    fetch = lambda row: jax.pure_callback(
        lambda r: r + np.float32(target), row, row, vmap_method="expand_dims"
    )
    return lambda x, row: (x - fetch(row)) ** 2


def with_rule(target):
    loss = jax.custom_jvp(lambda x, row: (x - row) ** 2)
    loss.defjvps(lambda dx, _, x, row: 2 * (x - row - target) * dx, None)
    return jax.jit(loss)


def with_table(target):
    table = jnp.zeros(5000).at[4321].set(target)
    return jax.jit(lambda x, row: (x - row - table.sum()) ** 2)


@pytest.mark.parametrize("make", [fetching, with_rule, with_table])
@pytest.mark.parametrize("driver", ["simulate", "minimize_many"])
def test_losses_that_look_alike_are_told_apart(make, driver, tmp_path):
    def answer(target):
        if driver == "simulate":
            problem = jo.FiniteSum(make(target), [0.0])
            return jo.simulate(problem, jo.sgd(0.5), 0.0, steps=5, runs=1, checkpoint=tmp_path).final[0]
        return jo.minimize_many(make(target), [0.0], jo.sgd(0.5), each=[0.0], tol=0, checkpoint=tmp_path).x[0]

    assert answer(1.0) == 1
    with pytest.raises(ValueError, match="checkpoint .* another job"):
        answer(7.0)
    assert answer(1.0) == 1


def test_a_table_inside_a_jit_is_part_of_the_program(tmp_path, monkeypatch):
    run = lambda target: jo.simulate(
        jo.FiniteSum(with_table(target), [0.0]), jo.sgd(0.5), 0.0, steps=1, runs=1, checkpoint=tmp_path
    )
    run(1.0)
    monkeypatch.setattr(identity, "versions", lambda: {"jax": "the next"})
    with pytest.raises(ValueError, match="another job"):
        run(2.0)


@pytest.fixture
def upgrade(monkeypatch):
    return lambda: monkeypatch.setattr(identity, "versions", lambda: {"jax": "the next"})


def test_one_changed_entry_of_a_closed_over_table_is_another_job(tmp_path, upgrade):
    def run():
        problem = jo.FiniteSum(lambda x, i: (x - jnp.asarray(table)[i]) ** 2, np.arange(1000))
        return jo.simulate(problem, jo.sgd(0.5), 0.0, steps=1, runs=5000, checkpoint=tmp_path)

    table = np.arange(1000.0)
    run()
    table[3] = 4
    upgrade()
    with pytest.raises(ValueError, match="another job, which differs in problem"):
        run()


def test_a_change_that_touches_few_runs_is_not_missed(tmp_path, upgrade):
    def run(limit, **options):
        problem = jo.Stream(lambda x, y: x * y.clip(-limit, limit), lambda key, _: jax.random.cauchy(key))
        return jo.simulate(problem, jo.sgd(0.1), 0.0, steps=5, runs=3000, **options).final

    assert 0 < np.sum(run(3e3) != run(1e9, checkpoint=tmp_path)) < 10
    upgrade()
    with pytest.warns(UserWarning, match="done again"):
        assert_identical(run(3e3, checkpoint=tmp_path), run(3e3))


def test_one_solve_of_a_changed_callback_is_not_missed(tmp_path):
    fetch = lambda i: jax.pure_callback(lambda i: table[i], jnp.float32(0), i, vmap_method="expand_dims")
    run = lambda: (
        jo.minimize_many(lambda x, i: (x - fetch(i)) ** 2, [0.0], each=np.arange(100), checkpoint=tmp_path).x
    )
    table = np.arange(100, dtype="float32")
    assert_identical(run(), run())
    table[3] = 50
    with pytest.warns(UserWarning, match="done again"):
        assert_close(run(), table)


def test_solves_by_another_method_are_not_taken_up(tmp_path, upgrade):
    run = lambda rate, **options: (
        jo.minimize_many(lambda x: (x - 0.5) ** 2, [1.0, 2.0], optax.sgd(rate), tol=1e-6, **options).steps
    )
    run(0.4, checkpoint=tmp_path)
    upgrade()
    with pytest.warns(UserWarning, match="done again"):
        assert_identical(run(0.05, checkpoint=tmp_path), run(0.05))


def test_every_setting_of_a_summarised_sweep_is_replayed(tmp_path, upgrade):
    def run(cap):
        make = lambda rate: optax.sgd(jnp.minimum(rate, cap))
        options = dict(
            steps=20, runs=8, x_star=[1, 1], keep_final=False, keep_samples=False, checkpoint=tmp_path
        )
        return jo.sweep(tiny(), make, {"rate": [0.01, 0.02, 0.1]}, [0, 0], **options)["error"].mean

    first = run(1.0)
    upgrade()
    with pytest.raises(ValueError, match="another job"):
        run(0.05)
    assert_identical(run(1.0), first)


def test_inputs_that_another_version_rounds_differently_are_the_same_job(tmp_path, upgrade, lanes_run):
    def run(rounding):
        problem, fit = jo.problems.least_squares(TINY_X * rounding, TINY_Y), np.array([0.8, 0.9]) * rounding
        return jo.simulate(
            problem, jo.sgd(0.1), fit / 2, steps=9, runs=3, x_star=fit, checkpoint=tmp_path
        ).final

    first = run(1.0)
    upgrade()
    assert_identical(run(1 + 3e-7), first)
    assert lanes_run == [3, 0]


def test_a_printing_loss_needs_no_replay_and_a_damaged_lock_stops_nothing(tmp_path, monkeypatch):
    problem = jo.FiniteSum(lambda x, row: jax.debug.callback(lambda _: None, x) or (x - row) ** 2, [1.0])
    run = lambda: jo.simulate(problem, jo.sgd(0.1), 0.0, steps=3, runs=2, checkpoint=tmp_path).final
    first = run()
    monkeypatch.setattr(recovery, "audit", None)
    (tmp_path / "jaxopt2.lock").write_text("rubbish" * 99)
    with pytest.warns(UserWarning, match="cannot be locked"):
        assert_identical(run(), first)


def test_format_1_refuses_another_rate_of_our_own_optimiser(tmp_path):
    options = dict(steps=300, runs=9, x_star=[1, 1], keep_final=False, keep_samples=False)
    with pytest.raises(ValueError, match="another job"):
        jo.simulate(
            tiny(),
            jo.nesterov(0.02, 0.5),
            [0, 0],
            checkpoint=unpacked("format-1-summarised", tmp_path),
            **options,
        )


def call(directory, power=2, scale=1.0, optimizer=None, x0=0.0, **options):
    problem = jo.FiniteSum(lambda x, row: (x - row) ** power, [scale, 2.0])
    options = dict(steps=5, runs=3, checkpoint=directory) | options
    return jo.simulate(problem, optimizer or optax.sgd(0.1), x0, **options).final


@pytest.mark.parametrize("upgraded", [False, True])
def test_another_job_is_refused_and_nothing_is_lost(tmp_path, upgraded, monkeypatch):
    first = call(tmp_path)
    if upgraded:
        monkeypatch.setattr(identity, "versions", lambda: {"jax": "the next"})
    changes = [
        ("problem", dict(power=4)),
        ("problem", dict(scale=1.001)),
        ("optimizer", dict(optimizer=optax.sgd(0.11))),
        ("optimizer", dict(optimizer=jo.adam(0.1))),
        ("key", dict(key=1)),
        ("x0", dict(x0=1.0)),
        ("steps", dict(steps=6)),
        ("runs", dict(runs=4)),
        ("sampling", dict(sampling="shuffle")),
        ("metrics", dict(metrics={"x": jnp.abs})),
    ]
    for name, change in changes:
        with pytest.raises(ValueError, match=f"another job, which differs in .*{name}"):
            call(tmp_path, **change)
    assert_identical(call(tmp_path), first)


def test_bad_checkpoints_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for bad in (
        tmp_path / "file",
        tmp_path / "file/below",
        True,
        "",
        "gs://bucket/runs",
        "zip::s3://b/x",
        Path("s3://bucket"),
    ):
        with pytest.raises((TypeError, ValueError), match="checkpoint"):
            call(bad)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
    with pytest.raises(TypeError, match="checkpoint"):
        jax.jit(lambda: call(tmp_path))()
    call(tmp_path)
    monkeypatch.setattr(store, "FORMAT", 1)
    with pytest.raises(ValueError, match="upgrade"):
        call(tmp_path)


def test_odd_paths_and_other_files(tmp_path, monkeypatch, lanes_run):
    directory = tmp_path / "rates=[0.1] *?{é}#%20"
    others = [directory / name / "weights" for name in ("model_5.orbax-checkpoint-tmp", "7", "jaxopt2_notes")]
    for other in others:
        other.parent.mkdir(parents=True)
        other.write_text("another program's")
    run_halfway(summarised, directory, monkeypatch)
    assert_close(summarised(checkpoint=directory), summarised())
    assert lanes_run == [9, 3] and all(other.exists() for other in others)
    assert len(list(directory.glob("jaxopt2_[0-9]*"))) == 2


def test_another_process_needs_no_replay(tmp_path, monkeypatch):
    jobs.finish(
        jobs.python("-c", f"from tests.test_checkpoints import *; swept(checkpoint={str(tmp_path)!r})")
    )
    monkeypatch.setattr(recovery, "audit", None)
    assert_identical(swept(checkpoint=tmp_path), swept())


def test_a_busy_directory_is_refused(tmp_path, monkeypatch):
    def intrude(*_):
        monkeypatch.undo()
        with pytest.raises(ValueError, match="checkpoint .* in use"):
            call(tmp_path)
        code = f"from tests.test_checkpoints import *; call({str(tmp_path)!r})"
        refusals.append(jobs.python("-c", code, stderr=subprocess.PIPE).communicate()[1])

    refusals = []
    monkeypatch.setattr(progress.Progress, "update", intrude)
    assert_identical(call(tmp_path), call(tmp_path))
    assert b"in use" in refusals[0]


DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "flipped": lambda path: path.write_bytes(
        bytes(b ^ 1 if i % 99 == 98 else b for i, b in enumerate(path.read_bytes()))
    ),
    "lost": Path.unlink,
}


@pytest.mark.parametrize("file", ["arrays.npz", "index/metadata"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_save_falls_back_to_the_one_before(file, damage, tmp_path, monkeypatch):
    run_halfway(summarised, tmp_path, monkeypatch)
    expected = summarised(checkpoint=tmp_path)
    DAMAGE[damage](tmp_path / f"jaxopt2_{jobs.saves(tmp_path)}" / file)
    with pytest.warns(UserWarning, match="damaged"):
        assert_identical(summarised(checkpoint=tmp_path), expected)
    for path in tmp_path.glob("*/arrays.npz"):
        path.write_text("")
    with pytest.raises(ValueError, match="checkpoint .* damaged"):
        summarised(checkpoint=tmp_path)


def test_a_damaged_save_of_format_1_is_named(tmp_path):
    directory = unpacked("format-1-scheduled", tmp_path)
    for path in directory.glob("*/arrays/**/d/*"):
        DAMAGE["cut short"](path)
    with pytest.raises(ValueError, match="checkpoint .* damaged"):
        scheduled(checkpoint=directory)


def test_half_precision_is_stored_whole(tmp_path):
    run = lambda: call(tmp_path, x0=jnp.zeros((), jnp.bfloat16))
    assert_identical(first := run(), run())
    assert first.dtype == jnp.bfloat16

"""Jobs that are killed, interrupted or changed, and checkpoints that earlier releases stored."""

import json
import pickle
import shutil
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt2 as jo
from jaxopt2.parallel import checkpoint, identity, job, machine, programs, progress
from tests import jobs
from tests.references import TINY_X, TINY_Y, tiny

STORED = Path(__file__).parent / "stored"


def assert_identical(ours, expected):
    jax.tree.map(np.testing.assert_array_equal, ours, expected)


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


def run_halfway(run, directory, monkeypatch):
    """Leave a checkpoint with lanes that are finished, under way and waiting."""

    def save_then_stop(self, pieces, save=checkpoint.Store.save):
        save(self, pieces)
        if not pieces[0].left and pieces[1].arrays:
            raise KeyboardInterrupt

    def one_call(self, pause, report, work=job.Job.work_until):
        self.advance.pacer.budget = 1 if run is solved else 110
        work(self, pause, report)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint.Store, "save", save_then_stop)
        patch.setattr(job.Job, "work_until", one_call)
        patch.setattr(job.Job, "pause_wanted", property(lambda _: True, lambda *_: None), raising=False)
        patch.setattr(machine, "_even_bundle", lambda share, *_: share // 3)
        patch.setattr(machine, "cores", lambda: 1)
        patch.setattr(jo.parallel, "FIRST_CALL_WORK", 0)
        run(checkpoint=directory)
    programs._program.cache_clear()


@pytest.mark.parametrize("run", [swept, summarised, solved])
def test_another_plan_and_every_later_release_take_up_a_checkpoint(run, tmp_path, monkeypatch, unoptimised):
    expected = run()
    run_halfway(run, tmp_path / "now", monkeypatch)
    for archive in STORED.glob(f"format-*-{run.__name__}.zip"):
        shutil.unpack_archive(archive, tmp_path / archive.stem)
    assert len(directories := list(tmp_path.iterdir())) == 1 + checkpoint.FORMAT
    for directory in directories:
        serial = jobs.saves(directory)
        resumed = run(checkpoint=directory)
        assert jobs.saves(directory) > serial > 0
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-6), resumed, expected)
        assert_identical(run(checkpoint=directory), resumed)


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
    (tmp_path / "file").touch()
    for bad in (tmp_path / "file", True, ""):
        with pytest.raises((TypeError, ValueError), match="checkpoint"):
            call(bad)
    with pytest.raises(TypeError, match="checkpoint"):
        jax.jit(lambda: call(tmp_path))()
    call(tmp_path)
    monkeypatch.setattr(checkpoint, "FORMAT", 0)
    with pytest.raises(ValueError, match="upgrade"):
        call(tmp_path)
    assert (tmp_path / "file").exists()

"""Compilation, caching, threads and interruption."""

import _thread
import gc
import signal
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt2 as jo
from jaxopt2.parallel import machine
from tests.references import TINY_X, TINY_Y, tiny


def final(loss, optimizer=None, steps=1, **options):
    problem = jo.FiniteSum(loss, [0.0])
    return float(jo.simulate(problem, optimizer or jo.sgd(1.0), 0.0, steps=steps, runs=2, **options).final[0])


def test_new_rates_keys_steps_data_and_lambdas_do_not_recompile(compilations):
    def run(rate, key, steps):
        problem = jo.FiniteSum(lambda b, row: jax.nn.relu(row[0] @ b - row[1]) ** 2, (TINY_X * rate, TINY_Y))
        options = dict(steps=steps, runs=10, key=key, metrics={"sum": lambda b: b.sum()})
        jo.simulate(problem, jo.adam(jo.schedules.harmonic(rate)), [0, 0], **options)
        jo.simulate(problem, optax.adam(0.1), [0, 0], **options)

    run(0.1, 0, 1000)
    assert compilations
    compilations.clear()
    run(0.2, 1, 7)
    run(np.float32(1), 2**40, 12345)
    assert not compilations


@pytest.mark.parametrize(
    "box", [float, np.array, jnp.array, lambda v: np.full(20, v), lambda v: jnp.full(20, v)]
)
def test_a_changed_closure_is_seen(box):
    loss = lambda x, _: -x * jnp.mean(slope)
    optimizer = jo.sgd(lambda _: jnp.mean(slope))
    for value in (2.0, 3.0):
        slope = box(value)
        assert final(loss) == pytest.approx(value)
        assert final(lambda x, _: -x, optimizer) == pytest.approx(value)


def test_an_array_changed_in_place_is_seen():
    slope = np.ones(3, np.float32)
    loss = lambda x, _: -(x * slope).sum()
    assert final(loss) == 3
    slope[:] = 2
    assert final(loss) == 6


@pytest.mark.parametrize("box", [float, jnp.array])
def test_a_change_in_a_custom_derivative_alone_is_seen(box):
    for value in (2.0, 3.0):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g, factor=box(value): (factor * g,))  # noqa: B008
        assert final(lambda x, _, identity=identity: -identity(x)) == value


def test_the_cache_keeps_no_closed_over_array_alive():
    def run():
        big = jnp.arange(12_345.0)
        final(lambda x, _: x * (big * 1.25).max())
        return weakref.ref(big)

    reference = run()
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("cores", [1, 3, 8])
def test_results_do_not_depend_on_the_threads(cores, monkeypatch, x64):
    run = lambda: jo.simulate(tiny(), jo.sgd(0.05), [0, 0], steps=33, runs=9001).final
    expected = run()
    monkeypatch.setattr(machine, "cores", lambda: cores)
    np.testing.assert_allclose(run(), expected, rtol=1e-12)


def test_ctrl_c_ends_a_job_that_would_take_hours():
    run = lambda steps: jo.simulate(tiny(), jo.sgd(0.05), [0, 0], steps=steps, runs=10_000)
    run(1)
    timer = threading.Timer(0.5, _thread.interrupt_main)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores Ctrl-C
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        run(2**31 - 1)
    signal.signal(signal.SIGINT, before)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ThreadPool")]


def test_the_progress_bar_is_shown_on_request_only(capsys):
    final(jnp.add)
    assert capsys.readouterr().err == ""
    final(jnp.add, progress=True)
    assert "100%" in capsys.readouterr().err

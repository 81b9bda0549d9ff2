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
from jaxopt2.core import cache
from jaxopt2.parallel import machine, resources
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


MODES = {
    "disable_jit": jax.disable_jit,
    "strict dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "strict ranks": lambda: jax.numpy_rank_promotion("raise"),
}


@pytest.mark.parametrize("mode", MODES)
def test_jax_debugging_modes(mode):
    def results():
        problem, lasso = (
            jo.problems.least_squares(TINY_X, TINY_Y, weights=[1, 2, 1, 1]),
            jo.prox.group_lasso(0.1),
        )
        options = dict(steps=5, runs=2, batch_size=3, sampling="shuffle", x_star=[1, 1])
        ensemble = lambda rate: jo.simulate(problem, jo.averaged(jo.nesterov(rate, 0.5)), [0, 0], **options)
        method, x = jo.lbfgs(value_fn=problem), jnp.zeros(2)
        return [
            jo.minimize(problem, [0, 0]).x,
            jo.minimize_many(problem, np.eye(2), jo.proximal_gradient(lasso)).x,
            jax.grad(lambda a: jo.minimize(lambda x: (x - a) ** 2, 0.0, upper=5).x)(1.0),
            jo.scalar.bisection(jnp.cos, 1, 4).x,
            jo.simulate(problem, optax.adam(0.1), [0, 0], **options).final,
            jax.grad(lambda rate: ensemble(rate)["error"].mean[-1])(0.01),
            method.update(jax.grad(problem)(x), method.init(x), x)[0],
            jo.inference.standard_errors(problem, [1, 1], "fisher"),
            jo.sampling.indices(0, 1, 4, 5, 3, "shuffle"),
            lasso(x + 1),
        ]

    with MODES[mode]():
        found = results()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), found, results())


def test_a_users_function_is_held_to_the_mode_that_was_asked_for():
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="fun cannot be evaluated"):
        jo.minimize(lambda x: jnp.sum((x - jnp.ones((2, 2))) ** 2), [0, 0])


def test_an_xla_option_that_jaxlib_lacks_is_left_out(monkeypatch):
    for options in (machine.CPU_OPTIONS, machine.BUSY_CPU_OPTIONS):
        monkeypatch.setitem(options, "xla_cpu_dropped_since", True)
        monkeypatch.setitem(options, "xla_cpu_prefer_vector_width", "now a word")
    assert final(lambda x, _: -x) == 1 and jo.minimize(lambda x: (x - 2) ** 2, 0.0).x == pytest.approx(2)


def test_the_programs_of_old_constants_are_freed(monkeypatch):
    monkeypatch.setattr(cache, "KEPT", 3)
    monkeypatch.setattr(jo.scalar, "_solve", cache.Jitted(jo.scalar._solve.function))
    client, counts = jax.devices()[0].client, []
    for a in np.linspace(2, 3, 10).tolist():
        assert jo.scalar.newton(lambda x, a=a: jnp.exp(x) - a * x, 1.0).x == pytest.approx(np.log(a))
        gc.collect()
        counts.append(len(client.live_executables()))
    assert counts[2] > counts[1] and counts[-1] <= counts[3]


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "50000 100000", "memory.max": "1000000000"}, 1),
        (
            "0::/pod/job",
            {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "250000 100000", "pod/memory.max": "1000000000"},
            3,
        ),
        (
            "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "400000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000000000",
            },
            4,
        ),
        (
            "1:cpu:/\n0::/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000", "memory.max": "1000000000"},
            64,
        ),
    ],
)
def test_a_containers_limits(membership, files, cores, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "GROUPS", tmp_path)
    monkeypatch.setattr(resources, "_limits", resources._limits.__wrapped__)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert (resources.cores(), resources.host_memory()) == (cores, 10**9)
    with pytest.raises(ValueError, match="1.0 GB of memory"):
        jo.simulate(tiny(), jo.sgd(0.1), [0, 0], steps=99, runs=10**7, x_star=[0, 0])

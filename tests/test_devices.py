"""Several devices, several processes, and the path that accelerators take."""

import pickle
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt2 as jo
from jaxopt2.core import backend
from jaxopt2.parallel import machine, programs, progress
from tests import jobs
from tests.references import tiny


@pytest.fixture(scope="module")
def on_one_device():
    X, y, w = jobs.regression_data()
    fit = jo.minimize(jo.problems.poisson(X, y, weights=w), np.zeros(3)).x
    return (
        jobs.ensembles() | jobs.solves() | {"fit": fit, "chunked fit": fit, "gathers": False, "whole": False}
    )


def assert_agrees(results, expected):
    indices = [jo.sampling.indices(0, run, 50, 20)[:, 0] for run in range(7)]
    np.testing.assert_array_equal(results["indices"], indices)
    for name, value in results.items():
        np.testing.assert_allclose(value, expected[name], rtol=2e-5, atol=2e-6, err_msg=name)


@pytest.mark.slow
def test_three_and_eight_devices_agree_with_one(tmp_path, on_one_device):
    jobs.finish(jobs.start("on_virtual_devices", tmp_path))
    assert_agrees(on_one_device, on_one_device)
    for devices in ("3", "8", "explicit"):
        assert_agrees(pickle.loads((tmp_path / devices).read_bytes()), on_one_device)
    traced = pickle.loads((tmp_path / "traced").read_bytes())
    np.testing.assert_allclose(traced, jax.jit(jax.value_and_grad(jobs.mean_error))(0.05), rtol=1e-4)


@pytest.mark.slow
def test_two_processes_agree_with_one_and_resume_after_ctrl_c(tmp_path, on_one_device):
    port = jobs.free_port()
    jobs.finish(*[jobs.start("in_a_cluster", tmp_path, port, process) for process in "01"])
    first, second = (pickle.loads((tmp_path / process).read_bytes()) for process in "01")
    jax.tree.map(np.testing.assert_array_equal, first, second)
    assert first.pop("refusal").startswith("key must be the same in every process")
    assert_agrees(first, on_one_device | {"resumed": jobs.long_job(runs=4001)["final"]})
    alone = jobs.long_job(runs=4001, checkpoint=tmp_path / "saved")  # one process reads what two saved
    np.testing.assert_array_equal(alone["final"], first["resumed"])


@pytest.fixture
def accelerator(monkeypatch):
    """Call it to have the CPU taken for an accelerator."""

    def pretend():
        monkeypatch.setattr(backend, "is_cpu", lambda device: False)
        jax.clear_caches()
        programs._program.cache_clear()

    yield pretend
    jax.clear_caches()
    programs._program.cache_clear()


def network():
    loss = lambda p, row: (jnp.tanh(row[:3] @ p["w"]) @ p["v"] - row[3]) ** 2
    rows = np.random.default_rng(0).normal(size=(40, 4))
    return jo.FiniteSum(loss, rows), {"w": jnp.eye(3, 5), "v": jnp.ones(5)}


def test_the_accelerator_path_agrees_with_the_cpu_path(accelerator, on_one_device, monkeypatch):
    problem, x0 = network()
    train = lambda: jo.simulate(
        problem, optax.adam(0.01), x0, steps=300, runs=70, batch_size=2, record=3
    ).final["w"]
    bounded = lambda: jo.minimize_many(jo.problems.rosenbrock, np.eye(4) / 3, upper=0.5).x
    expected = on_one_device | {"network": train(), "bounded": bounded()}
    accelerator()
    plan = machine.plan(jo.parallel.Devices.of(None), 5000, 10, 100, 4)
    assert (plan.tile, plan.wave, plan.threads, plan.compiler_options) == (5000, 5000, 1, {})
    fused = train()
    assert_agrees(jobs.ensembles() | jobs.solves() | {"network": fused, "bounded": bounded()}, expected)

    monkeypatch.setattr(progress, "CALL_SECONDS", 0)  # the shortest calls
    programs._program.cache_clear()
    np.testing.assert_array_equal(train(), fused)
    monkeypatch.setattr(jo.parallel.Devices, "free_memory", lambda _: 2**17)  # several waves
    np.testing.assert_allclose(train(), fused, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize(
    "job",
    [
        lambda: (
            jo.simulate(*network()[:1], jo.adam(0.1), network()[1], steps=500, runs=64, batch_size=32).final
        ),
        lambda: jo.sweep(tiny(), jo.sgd, {"learning_rate": [0.1, 0.2]}, [0, 0], steps=500, runs=8).final,
        lambda: jo.minimize_many(lambda x: jnp.sum(jnp.cosh(jnp.eye(300, 40) @ x)), jnp.ones((8, 40))).x,
        lambda: (
            jo.minimize_many(
                jo.problems.logistic(np.eye(20), np.ones(20), 1.0), jnp.ones((8, 20)), jo.newton()
            ).x
        ),
    ],
    ids=["simulate", "sweep", "lbfgs", "newton"],
)
def test_lowers_for_cuda_at_full_precision_without_callbacks(job, accelerator):
    accelerator()
    text = jax.export.export(jax.jit(job), platforms=["cuda"])().mlir_module()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products and all("HIGHEST" in product for product in products)
    assert not re.search(r"custom_call @\w*callback", text)


def test_mesh_must_be_a_mesh():
    with pytest.raises(TypeError, match="mesh"):
        jo.simulate(tiny(), jo.sgd(0.1), [0, 0], steps=1, runs=1, mesh=jax.devices())


def test_custom_rules_get_full_precision_too(accelerator):
    accelerator()
    matrix = np.random.default_rng(0).normal(size=(20, 20)).astype("float32")
    forward, backward = jax.custom_jvp(lambda x: x @ matrix), jax.custom_vjp(lambda x: x @ matrix)
    forward.defjvps(lambda dx, *_: dx @ matrix)
    backward.defvjp(lambda x: (x @ matrix, None), lambda _, g: (matrix @ g,))
    loss = lambda f: lambda x, row=1.0: jnp.sum(jnp.cosh(f(x) - row))
    for job in (
        lambda x: jo.simulate(jo.FiniteSum(loss(backward), [1.0]), jo.sgd(0.1), x, steps=2, runs=2).final,
        lambda x: jo.minimize(loss(backward), x).x,
        lambda x: jo.lbfgs().update(x, jo.lbfgs().init(x), x, value_fn=loss(backward))[0],
        jax.grad(lambda x: jo.minimize(loss(forward), x, args=(x,)).x[0]),
    ):
        products = re.findall(r"stablehlo.dot_general.*", jax.jit(job).lower(jnp.zeros(20)).as_text())
        assert products and all("HIGHEST" in product for product in products)


def test_memory_that_is_in_use_is_not_planned_with():
    def lanes(in_use):
        card = mock.Mock(platform="gpu", process_index=0)
        card.memory_stats.return_value = {"bytes_limit": 2**33, "bytes_in_use": in_use}
        return machine.plan(jo.parallel.Devices((card,), (1,)), 2**30, 1, 2**20, 4).wave

    assert lanes(0) == pytest.approx(8 * lanes(7 * 2**30), rel=0.01) and lanes(2**20) == lanes(2**21)
    assert lanes(2**33) == 1

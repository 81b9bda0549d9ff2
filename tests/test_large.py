"""Jobs that do not fit at once."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt2 as jo
from jaxopt2.parallel import machine
from jaxopt2.problems import finite_sum
from tests import jobs
from tests.references import tiny


def layer(n, **options):
    rng = np.random.default_rng(0)
    loss = lambda w, row, *key: jnp.sum(jnp.tanh(row @ w) ** 2) * (jax.random.uniform(*key) if key else 1)
    return jo.FiniteSum(loss, rng.normal(size=(n, 2)), weights=rng.uniform(size=n), **options)


def derivatives(problem, w):
    return problem(w), *jax.jvp(jax.grad(problem), (w,), (w + 1,))


@pytest.mark.parametrize("stochastic", [False, True])
def test_chunks_give_the_same_value_gradient_and_hessian_product(stochastic, monkeypatch, x64):
    problem, w = layer(2003, stochastic=stochastic), jnp.linspace(-1, 1, 10).reshape(2, 5)
    whole = jax.jit(lambda *args: derivatives(*args))(problem, w)
    monkeypatch.setattr(finite_sum, "WHOLE_NUMBERS", 1000)
    monkeypatch.setattr(finite_sum, "CHUNK_NUMBERS", 1000)
    jax.clear_caches()
    chex.assert_trees_all_close(jax.jit(lambda *args: derivatives(*args))(problem, w), whole, rtol=1e-11)


def test_a_wide_model_on_many_rows_needs_little_memory():
    program = jax.jit(derivatives).lower(layer(1_000_000), jnp.ones((2, 2000))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100e6  # one array of activations is 8 GB


def test_moments_equal_those_of_the_samples_over_many_waves(monkeypatch):
    options = dict(steps=30, runs=50, x_star=[0.8, 0.9], metrics={"x": lambda x: x})
    run = lambda **more: jo.sweep(
        tiny(), jo.sgd, {"learning_rate": [0.01, 0.1, 90]}, [0, 0], **options | more
    )
    whole = run()
    monkeypatch.setattr(machine, "BUNDLE_BYTES", 10_000)
    lean = run(keep_samples=False, keep_final=False)
    resumed = run(keep_samples=False, steps=10, resume=run(keep_samples=False, steps=20))
    traced = jax.jit(lambda: run(keep_samples=False))()
    assert lean.final is None and lean.best() == whole.best() and "diverged" in repr(lean)
    np.testing.assert_array_equal(lean.diverged, whole.diverged)
    assert not np.isfinite(lean["error"].mean[2, -1])
    for other in (lean, resumed, traced):
        for name in ("error", "x"):
            np.testing.assert_allclose(other[name].mean[:2], whole[name].mean[:2], rtol=1e-5)
            np.testing.assert_allclose(other[name].stderr[:2], whole[name].stderr[:2], rtol=1e-4, atol=1e-7)
    with pytest.raises(ValueError, match="keep_samples"):
        lean["error"].quantile(0.5)
    with pytest.raises(ValueError, match="keep_final"):
        run(resume=lean)


def test_memory_fits_a_million_runs_and_does_not_grow_with_steps(tmp_path):
    jobs.finish(jobs.start("peak_memory", tmp_path))
    short, long, million = pickle.loads((tmp_path / "peaks").read_bytes())
    assert long < short + 5e6 and million < 1e9

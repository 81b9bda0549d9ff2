"""`minimize_many`, `sweep` and `tune`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import jaxopt2 as jo
from jaxopt2.parallel import machine
from tests.references import TINY_STAR, TINY_X, TINY_Y, exact_errors, tiny


def wells(x):
    return jnp.sum(x**2 / 10 - jnp.cos(3 * x)) + (x[0] - x[1]) ** 2 / 10


@pytest.mark.parametrize("tiled", [True, False])
@pytest.mark.parametrize(
    "method", [None, jo.lbfgs(), jo.newton(), jo.lbfgsb(-1, 1.5), jo.nesterov(0.05, 0.5)]
)
def test_many_returns_what_separate_solves_return(method, tiled, monkeypatch, x64):
    monkeypatch.setattr(machine, "COMPILES_SMALL_LOOPS", not tiled)
    starts = np.random.default_rng(0).uniform(-3, 3, (601, 2))
    fits = jo.minimize_many(wells, starts, method, tol=1e-7)
    assert fits.success.all()
    for i in (0, 17, 300, 600):
        fit = jo.minimize(wells, starts[i], method, tol=1e-7)
        np.testing.assert_allclose(fits.x[i], fit.x, atol=1e-7)
        assert (fits.steps[i], fits.evaluations[i]) == (fit.steps, fit.evaluations)
    np.testing.assert_allclose(fits.best.x, 0, atol=1e-6)


def test_each_solve_has_its_own_data_and_status(x64):
    fun = lambda p, row, shift: (jnp.exp(p["x"]) - row["a"] * (p["x"] - shift), 2 * p["x"])
    a = np.resize([2.0, 3.0, -1.0, 50.0], 203)
    solve = lambda a: jo.minimize_many(fun, {"x": [0.0]}, each={"a": a}, args=(1.0,), has_aux=True)
    for fits in (solve(a), jax.jit(solve)(a)):
        np.testing.assert_array_equal(fits.success, a > 0)
        np.testing.assert_allclose(fits.aux[a > 0], 2 * np.log(a[a > 0]))
        np.testing.assert_allclose(fits.best.x["x"], np.log(50))
        assert fits.message[2] == jo.Status.UNBOUNDED.message


def test_many_with_history(x64):
    fits = jo.minimize_many(wells, np.ones((3, 2)), history=True, max_steps=50)
    assert fits.history.x.shape == (3, 51, 2)
    np.testing.assert_array_equal(fits.history.x[1, fits.steps[1]], fits.x[1])


def test_batched_linear_algebra_does_not_deadlock_the_threads(x64):
    matrices = jnp.tile(jnp.eye(24), (64, 1, 1))
    fun = lambda x: jnp.sum((jnp.linalg.cholesky(matrices * jnp.exp(x)) - 2 * matrices) ** 2)
    np.testing.assert_allclose(jo.minimize_many(fun, np.linspace(0, 1, 16)).x, np.log(4))


@pytest.mark.parametrize(("starts", "each"), [(1.0, None), (np.zeros((3, 2)), np.zeros(4))])
def test_many_names_mismatched_axes(starts, each):
    with pytest.raises(ValueError, match="starts"):
        jo.minimize_many(wells, starts, each=each)


@pytest.mark.parametrize("make", [jo.heavy_ball, optax.sgd])
def test_a_sweep_is_the_simulations_on_its_grid(make, compilations):
    options = dict(steps=100, runs=37, x_star=TINY_STAR, key=2)
    grid = {"momentum": [0.0, 0.5], "learning_rate": [0.001, 0.02, 5.0]}
    runs = jo.sweep(tiny(), make, grid, [0, 0], **options)
    one = jo.simulate(tiny(), make(learning_rate=0.02, momentum=0.5), [0, 0], **options)
    np.testing.assert_allclose(runs["error"].samples[1, 1], one["error"].samples, atol=1e-5)
    np.testing.assert_array_equal(runs.diverged.any(-1), [[False, False, True]] * 2)
    assert runs.best("error") == {"momentum": 0.0, "learning_rate": 0.02}
    assert (runs["error"] - one["error"]).stderr.shape == (2, 3, 50)
    compilations.clear()
    jo.sweep(tiny(), make, grid | {"momentum": [0.1, 0.2]}, [0, 0], **options)
    assert not compilations


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "grid"),
        ({"rate": [1]}, "grid"),
        ({"learning_rate": []}, "grid"),
        ({"learning_rate": [-1]}, "learning_rate"),
    ],
)
def test_bad_grids_are_named(grid, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jo.sweep(tiny(), jo.sgd, grid, [0, 0], steps=1, runs=1)


@pytest.mark.parametrize("initial", [1e-4, 0.1, 30.0])
def test_tune_finds_the_best_exact_step_size(initial):
    exact = lambda rate: exact_errors(TINY_X, TINY_Y, np.zeros(2), rate, 50)[-1]
    best = scipy.optimize.minimize_scalar(exact, bounds=(0.001, 0.2)).x
    tuned = jo.tune(tiny(), jo.sgd, {"learning_rate": initial}, [0, 0], steps=50, runs=4000, x_star=TINY_STAR)
    assert tuned.converged and tuned.values["learning_rate"] == pytest.approx(best, rel=0.1)
    assert abs(tuned.error - exact(tuned.values["learning_rate"])) < 4 * tuned.stderr


def test_tune_two_values_of_an_optax_optimizer():
    options = dict(steps=50, runs=1000, x_star=TINY_STAR)
    tuned = jo.tune(tiny(), optax.sgd, {"learning_rate": 0.05, "momentum": 0.9}, [0, 0], **options)
    grid = {"learning_rate": np.geomspace(1e-3, 0.1, 15), "momentum": np.linspace(0, 0.9, 10)}
    assert (
        tuned.error < 1.2 * jo.sweep(tiny(), optax.sgd, grid, [0, 0], **options)["error"].mean[..., -1].min()
    )


def test_a_sweep_ranks_scores_gives_one_setting_and_prints_briefly():
    options = dict(steps=20, runs=5, x_star=[0.8, 0.9], metrics={"score": lambda x: -tiny()(x)})
    runs = jo.sweep(
        tiny(), jo.heavy_ball, {"learning_rate": [1e-4, 0.05, 1e3], "momentum": [0, 0.3]}, [0, 0], **options
    )
    best = runs.best("score", maximize=True)
    assert best["learning_rate"] == 0.05 and runs.best("score")["learning_rate"] == 1e-4
    more = jo.simulate(tiny(), jo.heavy_ball(**best), [0, 0], resume=runs.at(**best), **options)
    whole = jo.simulate(tiny(), jo.heavy_ball(**best), [0, 0], **options | {"steps": 40})
    np.testing.assert_allclose(more["error"].samples, whole["error"].samples, rtol=1e-3)
    with pytest.raises(ValueError, match="momentum"):
        runs.at(learning_rate=0.05, momentum=0.2)
    assert len(repr(runs).splitlines()) == 3
    legend = jo.plot.sweep({"_a": runs, "$b": runs}, metric="score").get_legend()
    assert {"_a, momentum = 0.3", r"\$b, momentum = 0"} <= {text.get_text() for text in legend.get_texts()}
    assert jo.plot.expected_error(more["score"] - whole["score"]).get_ylabel() == "mean difference in score"


def test_tune_maximises_and_refuses_a_flat_objective():
    metrics = {
        "score": lambda x: -jnp.sum((x - jnp.array([0.8, 0.9])) ** 2),
        "flat": lambda x: 1.0 * (x[0] > 0),
    }
    tune = lambda **more: jo.tune(
        tiny(), jo.sgd, {"learning_rate": 0.001}, [0, 0], steps=50, runs=2000, metrics=metrics, **more
    )
    assert tune(objective="score", maximize=True).values["learning_rate"] == pytest.approx(0.02, abs=0.005)
    with pytest.raises(ValueError, match="exactly 0"):
        tune(objective="flat")


def test_newcomers_slips_are_named():
    with pytest.raises(TypeError, match="stochastic=True"):
        jo.FiniteSum(lambda x, row, key: x, [1.0])
    with pytest.raises(TypeError, match="PerRun"):
        jo.simulate(tiny(), jo.sgd(0.1), lambda key: jnp.zeros(2), steps=1, runs=1)

"""`simulate` against exact answers and plain loops."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm

import jaxopt2 as jo
from tests import references as ref
from tests.references import TINY_STAR, TINY_X, TINY_Y, exact_errors, tiny

SMOOTHNESS = np.array([4.0, 2, 4, 10])


@pytest.mark.parametrize(
    ("rate", "options", "oracle", "at_50"),
    [
        (0.05, {}, {}, 0.0172843067),
        (0.05, dict(batch_size=2), dict(delta=1 / 2), 0.00812486144),
        (0.05, dict(batch_size=2, sampling="subset"), dict(delta=1 / 3), 0.00531922443),
        (
            0.05,
            dict(sampling=jo.sampling.importance(SMOOTHNESS)),
            dict(probabilities=SMOOTHNESS / 20),
            0.0163384501,
        ),
        (jo.schedules.harmonic(1, 40), {}, {}, 0.0139489554),
    ],
)
def test_errors_follow_the_exact_recursion(rate, options, oracle, at_50):
    exact = exact_errors(TINY_X, TINY_Y, np.zeros(2), rate, 50, **oracle)
    assert exact[50] == pytest.approx(at_50, rel=1e-6)
    runs = jo.simulate(
        tiny(), jo.sgd(rate), [0, 0], steps=50, runs=40_000, record=[1, 3, 10], x_star=TINY_STAR, **options
    )
    assert runs.steps.tolist() == [0, 1, 3, 10, 50]
    assert np.all(abs(runs["error"].mean - exact[runs.steps]) < 4 * runs["error"].stderr + 1e-6)


@pytest.mark.parametrize(("rate", "predicted"), [(0.0006, 0.002176), (0.002, 0.002164), (0.006, 0.006491)])
def test_logistic_errors_match_the_linearised_prediction(rate, predicted):
    problem = jo.problems.logistic(ref.LOGISTIC_X, ref.LOGISTIC_Y)
    runs = jo.simulate(
        problem, jo.sgd(rate), ref.LOGISTIC_START, steps=1e5, runs=2048, x_star=ref.LOGISTIC_STAR
    )
    assert runs["error"].mean[-1] == pytest.approx(predicted, rel=0.1)


@pytest.mark.parametrize("sampling", ["iid", "shuffle", "cyclic", "subset"])
@pytest.mark.parametrize("optimizer", [jo.nesterov(0.02, 0.8), optax.adam(0.05)], ids=["ours", "optax"])
def test_one_run_replays_in_a_plain_loop(sampling, optimizer, x64):
    weights = np.array([1.0, 2, 3, 2])
    problem = jo.problems.least_squares(TINY_X, TINY_Y, weights=weights)
    runs = jo.simulate(problem, optimizer, [0, 0], steps=37, runs=131, key=9, batch_size=3, sampling=sampling)
    x = np.zeros(2)
    state = optimizer.init(x)
    for rows in np.asarray(jo.sampling.indices(9, 130, 4, 37, 3, sampling)):
        grad = 2 * (weights[rows] / 2 * (TINY_X[rows] @ x - TINY_Y[rows])) @ TINY_X[rows] / 3
        updates, state = optimizer.update(grad, state, x)
        x = x + updates
    np.testing.assert_allclose(runs.final[130], jo.iterate(state, x), rtol=1e-10)


def test_stochastic_losses_and_starts_replay(x64):
    loss = lambda x, row, key: (x - row * jax.random.normal(key)) ** 2
    problem, data = jo.FiniteSum(loss, [1.0, 2.0, 3.0], stochastic=True), np.array([1.0, 2, 3])
    runs = jo.simulate(
        problem, jo.sgd(0.1), jo.PerRun(jax.random.normal), steps=5, runs=3, batch_size=2, key=4
    )
    x = jax.random.normal(jo.sampling.start_key(4, 2))
    for rows, keys in zip(jo.sampling.indices(4, 2, 3, 5, 2), jo.sampling.keys(4, 2, 5, 2)):
        x -= 0.1 * 2 * (x - np.mean(data[rows] * jax.vmap(jax.random.normal)(keys)))
    np.testing.assert_allclose(runs.final[2], x, rtol=1e-12)


def test_a_stream_tracks_a_drifting_target():
    stream = jo.Stream(lambda x, y: (x - y) ** 2 / 2, lambda key, t: 0.01 * t + jax.random.normal(key))
    error = jo.simulate(stream, jo.sgd(0.1), 0.0, steps=200, runs=10_000, x_star=lambda t: 0.01 * t)["error"]
    assert abs(error.mean[-1] - (0.1**2 + 0.1 / 1.9)) < 4 * error.stderr[-1]


def test_a_run_depends_on_neither_the_other_runs_nor_the_records():
    run = lambda **options: jo.simulate(tiny(), jo.adam(0.05), [0, 0], steps=70, **options).final
    many = run(runs=5000)
    np.testing.assert_array_equal(run(runs=5000, record=[3, 17]), many)
    for runs in (1, 7, 300):
        np.testing.assert_allclose(run(runs=runs), many[:runs], atol=1e-5)


@pytest.mark.parametrize(
    "optimizer", [jo.averaged(jo.adam(jo.schedules.harmonic(1, 9))), optax.noisy_sgd(0.02, key=0)]
)
def test_resume_is_exact(optimizer):
    options = dict(runs=200, sampling="shuffle", batch_size=3, x_star=TINY_STAR, key=3, record=[10, 21])
    whole = jo.simulate(tiny(), optimizer, [0, 0], steps=60, **options)
    part = jo.simulate(tiny(), optimizer, [0, 0], steps=21, **options)
    for _ in range(2):  # resuming leaves the first part as it was
        rest = jo.simulate(tiny(), optimizer, [0, 0], steps=39, resume=part, **options)
        np.testing.assert_array_equal(rest.final, whole.final)
        np.testing.assert_array_equal(rest["error"].samples, whole["error"].samples)
        np.testing.assert_array_equal(rest.steps, whole.steps)
    for name, value in dict(runs=3, key=4, batch_size=1, sampling="iid", x_star=None).items():
        with pytest.raises(ValueError, match=name):
            jo.simulate(tiny(), optimizer, [0, 0], steps=39, resume=part, **options | {name: value})
    with pytest.raises(ValueError, match="another kind of optimizer"):
        jo.simulate(tiny(), jo.sgd(0.1), [0, 0], steps=39, resume=part, **options)


def test_inline_under_jit_and_vmap():
    def run(rate, key):
        return jo.simulate(tiny(), jo.adam(rate), [0, 0], steps=40, runs=700, key=key, x_star=TINY_STAR)

    eager, jitted = run(0.05, 1), jax.jit(run)(0.05, 1)
    np.testing.assert_allclose(jitted.final, eager.final, atol=1e-5)
    np.testing.assert_allclose(jitted["error"].stderr, eager["error"].stderr, atol=1e-6)
    np.testing.assert_allclose(jax.jit(lambda: run(0.05, 1).final)(), eager.final, atol=1e-5)
    means = jax.vmap(lambda *a: run(*a)["error"].mean)(jnp.array([0.01, 0.05]), jnp.array([0, 1]))
    np.testing.assert_allclose(means[1], eager["error"].mean, rtol=1e-4)


def test_pytrees_and_metrics():
    loss = lambda p, row: (p["slope"] * row["u"] + p["base"][0] - row["y"]) ** 2
    problem = jo.FiniteSum(loss, {"u": TINY_X[:, 1], "y": TINY_Y})
    metrics = {"loss": problem, "base": lambda p: p["base"], "steep": lambda p: p["slope"] > 0.9}
    x0 = {"slope": 0, "base": [0], "unused": None}
    runs = jo.simulate(problem, jo.sgd(0.05), x0, steps=10, runs=20_000, record=3, metrics=metrics)
    assert runs["base"].samples.shape == (20_000, 3, 1)
    assert runs["base"].mean[-1] == pytest.approx(0.629021815, abs=0.01)
    assert runs["steep"].mean[-1] == pytest.approx(np.mean(runs.final["slope"] > 0.9))
    np.testing.assert_allclose(runs["loss"].samples[:, -1], jax.vmap(problem)(runs.final), rtol=1e-5)


def test_a_metric_over_many_rows_sees_few_runs_at_a_time():
    problem = jo.problems.least_squares(np.tile(TINY_X, (50_000, 1)), np.tile(TINY_Y, 50_000))
    runs = jo.simulate(problem, jo.sgd(0.05), [0, 0], steps=5, runs=101, record=2, metrics={"loss": problem})
    np.testing.assert_allclose(runs["loss"].samples[:, -1], jax.vmap(tiny())(runs.final), rtol=1e-3)


def test_optax_line_searches_get_the_minibatch_loss():
    runs = jo.simulate(tiny(), optax.lbfgs(), [0, 0], steps=8, runs=2, batch_size=4, sampling="cyclic")
    np.testing.assert_allclose(runs.final[1], TINY_STAR, atol=1e-4)


def test_diverged_runs_are_flagged_and_kept():
    start = jo.PerRun(lambda key: jnp.where(jax.random.uniform(key) < 0.2, 10.0, 0.5))
    runs = jo.simulate(
        jo.FiniteSum(lambda x, _: x**4, [0.0]), jo.sgd(0.1), start, steps=20, runs=100, x_star=0.0
    )
    np.testing.assert_array_equal(runs.diverged, runs["error"].samples[:, 0] == 100)
    assert not np.isfinite(runs["error"].mean[-1])
    assert np.isfinite(runs["error"].quantile(0.5)[-1])
    assert runs["error"].quantile(0.99)[-1] == np.inf
    assert f"{runs.diverged.sum()} diverged" in repr(runs)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1), (1e5, 1e-5), (1e-6, 1)])
@pytest.mark.parametrize("keep_final", [True, False])
def test_a_finite_blow_up_is_divergence_in_any_units(x_unit, y_unit, keep_final, x64):
    problem, best = jo.problems.least_squares(TINY_X * x_unit, TINY_Y * y_unit), TINY_STAR * y_unit / x_unit
    runs = jo.simulate(
        problem, jo.sgd(0.7 / x_unit**2), [0, 0], steps=40, runs=1000, x_star=best, keep_final=keep_final
    )
    growth = runs["error"].samples[:, -1] / (best @ best)
    assert np.all(runs.diverged[growth > 1e12]) and not np.any(runs.diverged[growth < 1e8])
    assert np.sum(growth > 1e12) > 10 and np.sum(growth < 1e8) > 10


@pytest.mark.parametrize("steps", [400, 3000], ids=["under an epoch", "over"])
def test_a_blow_up_on_rare_rows_is_divergence(steps):
    """One column is 0 but in three rows, each visit to which multiplies its coefficient's error by −1249.

    None of the three holds an extreme entry of the data.
    """
    X = np.c_[np.ones(2000), np.zeros((2000, 2))]
    X[[11, 700, 1500], 1], X[[5, 6], 2] = 250, (300, -300)
    loss = lambda b, row: (row[0][:2] @ b - row[1]) ** 2
    problem = jo.FiniteSum(loss, (X, np.ones(2000)))
    runs = jo.simulate(problem, jo.sgd(0.01), [0, 0], steps=steps, runs=500)
    with np.errstate(invalid="ignore"):
        growth = np.mean((np.asarray(runs.final, float) @ X[:, :2].T - 1) ** 2, axis=1)
    assert np.all(runs.diverged[~(growth < 1e11)]) and not np.any(runs.diverged[growth < 1e8])
    assert np.sum((growth > 1e11) & (growth < 1e30)) > 0 and np.sum(growth < 1e8) > 0


def test_a_loss_that_explodes_on_one_row_is_divergence_even_if_no_run_draws_it():
    X = np.where(np.arange(20_000) == 7, 60.0, 1.0)[:, None]
    run = lambda problem: jo.simulate(problem, jo.sgd(0.05), [0.0], steps=200, runs=8).diverged
    problem = jo.problems.poisson(X, np.full(20_000, 2))
    assert run(problem).all() and jax.jit(run)(problem).all()
    assert not run(jo.problems.poisson(X, np.full(20_000, 2), weights=X[:, 0] == 1)).any()


def test_a_poisson_fit_that_blows_up_on_rows_that_it_has_not_drawn():
    data = sm.datasets.randhie.load_pandas().data
    X, y = sm.add_constant(data[["lncoins", "idp", "physlm", "disea", "hlthp"]]).values, data.mdvis.values
    runs = jo.simulate(jo.problems.poisson(X, y), jo.adam(1.0), np.eye(6)[0], steps=300, runs=128)
    z = np.asarray(runs.final, float) @ X.T
    growth = np.mean(np.exp(z) - y * z, axis=1) / np.mean(abs(np.e - y))
    assert np.all(runs.diverged[growth > 1e11]) and not np.any(runs.diverged[growth < 1e9])
    assert np.sum(growth > 1e11) > 20 and np.sum(growth < 1e9) > 20


RARE = np.where(np.arange(1000) % 50, 0, 1e9)


@pytest.mark.parametrize(
    ("problem", "optimizer", "x0", "diverged"),
    [
        (jo.FiniteSum(lambda x, y: (x - y) ** 2, [3e12, 5e12]), jo.sgd(0.1), 0.0, False),
        (jo.FiniteSum(lambda x, y: (x - y) ** 2, RARE), jo.sgd(0.01), 0.0, False),
        (jo.FiniteSum(lambda x, y: x * x / 2 - x * y, [3e12, 5e12]), jo.sgd(0.001), 0.0, False),
        (jo.FiniteSum(lambda x, y: (x - y) ** 2, [0.1]), jo.adam(0.1), 0.10000001, False),
        (jo.Stream(lambda x, y: (x - y) ** 2, lambda key, t: 1e8 * t.astype(float)), jo.sgd(0.3), 0.0, False),
        (jo.FiniteSum(lambda x, y: -((x - y) ** 2), [1.0, 2.0]), jo.sgd(0.15), 0.0, True),
        (jo.FiniteSum(lambda x, y: abs(x - y), [1.0, 2.0]), optax.sgd(0.1, 1.4), 0.0, True),
        (jo.FiniteSum(lambda x, y: (x - y) ** 2, [1.0]), jo.sgd(1.15), jo.PerRun(jax.random.normal), True),
        (jo.FiniteSum(lambda x, y: jnp.cosh(x - y), [1.0]), optax.sign_sgd(-1.0), 2.0, True),
        (jo.FiniteSum(lambda x, y: jnp.cosh(x - y), [1.0]), optax.sign_sgd(-0.4), 2.0, True),
    ],
    ids=[
        "far",
        "rare rows",
        "from zero loss",
        "from the optimum",
        "drift",
        "wrong sign",
        "momentum",
        "own starts",
        "overflow nearby",
        "nearby",
    ],
)
def test_distance_alone_is_not_divergence(problem, optimizer, x0, diverged):
    run = lambda: jo.simulate(problem, optimizer, x0, steps=100, runs=20)
    for runs in (run(), jax.jit(run)()):
        assert np.all(abs(runs.final) < 1e18) and np.all(runs.diverged == diverged)


@pytest.mark.parametrize("runs", [1, 200])
def test_float32_steps_below_the_rounding_of_x_still_count(runs):
    problem = jo.FiniteSum(lambda x, y: (x - y) ** 2 / 2, [101.0])
    final = jo.simulate(problem, jo.sgd(1e-6), 100.0, steps=200_000, runs=runs).final
    np.testing.assert_allclose(final, 101 - np.exp(-0.2), atol=2e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64])
def test_parameters_keep_their_dtype_on_worker_threads(dtype, x64):
    runs = jo.simulate(tiny(), jo.adam(0.01), jnp.zeros(2, dtype), steps=1000, runs=64)
    chex.assert_type(runs.final, dtype)
    np.testing.assert_allclose(np.mean(np.asarray(runs.final, float), axis=0), TINY_STAR, atol=0.05)


def test_estimates():
    samples = np.random.default_rng(0).normal(100, 1, (1_000_000, 2)).astype(np.float32)
    exact, estimate = samples.astype(float), jo.Estimate(samples, (0, 1))
    np.testing.assert_allclose(estimate.mean, exact.mean(0), rtol=1e-12)
    np.testing.assert_allclose(estimate.stderr, exact.std(0, ddof=1) / 1000, rtol=1e-10)
    np.testing.assert_allclose(estimate.quantile([0.1, 0.5]), np.quantile(exact, [0.1, 0.5], axis=0))
    pair = jo.Estimate(np.array([[0.0], [2.0]]), (0,))
    np.testing.assert_allclose(pair.interval(0.95), [[1 - 12.7062], [1 + 12.7062]], rtol=1e-5)
    with pytest.raises(ValueError, match="same steps"):
        estimate - pair


def test_paired_differences_cancel_shared_noise():
    a, b = (
        jo.simulate(tiny(), jo.sgd(r), [0, 0], steps=50, runs=2000, x_star=TINY_STAR)["error"]
        for r in (0.05, 0.051)
    )
    np.testing.assert_allclose((a - b).mean, a.mean - b.mean, atol=1e-7)
    assert (a - b).stderr[-1] < a.stderr[-1] / 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(problem=jo.problems.rosenbrock), "problem must be"),
        (dict(problem=jo.FiniteSum(jnp.multiply, TINY_X)), "loss must return a scalar"),
        (dict(problem=jo.FiniteSum(jnp.dot, TINY_X), x0=[0, 0, 0]), r"x0 of shape \(3,\)"),
        (dict(problem=jo.Stream(jnp.dot, lambda k, t: jnp.ones(2)), sampling="cyclic"), "sampling"),
        (dict(optimizer=jo.sgd), "optimizer"),
        (dict(x0=[0, 0, 0]), "x0"),
        (dict(x0=[0, np.nan]), "x0"),
        (dict(x0=[0, 1j]), "x0 is complex"),
        (dict(x_star=[1.0]), "x_star"),
        (dict(x_star=lambda t: t), "x_star"),
        (dict(steps=0), "steps"),
        (dict(steps=2**31), "steps"),
        (dict(steps=1.5), "steps"),
        (dict(runs=-1), "runs"),
        (dict(batch_size=0), "batch_size"),
        (dict(batch_size=5, sampling="subset"), "batch_size"),
        (dict(sampling="random"), "sampling"),
        (dict(sampling=jo.sampling.importance([1, 2])), "sampling"),
        (dict(key=0.5), "key"),
        (dict(record=[11]), "record"),
        (dict(record=[-1]), "record"),
        (dict(steps=10**9, record=10**9, runs=10**5, x_star=TINY_STAR), "lower record"),
        (dict(steps=10**9, record=range(10**9), runs=10**5, x_star=TINY_STAR), "lower record"),
        (dict(metrics={"size": 3}), "size"),
        (dict(metrics={"error": jnp.sum}, x_star=TINY_STAR), "error"),
    ],
)
def test_bad_input_is_named_before_any_work(change, message):
    arguments = dict(problem=tiny(), optimizer=jo.sgd(0.1), x0=[0, 0], steps=10, runs=2) | change
    with pytest.raises((ValueError, TypeError), match=message):
        jo.simulate(**arguments)

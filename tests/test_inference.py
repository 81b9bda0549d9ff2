import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from scipy.optimize import curve_fit

import jaxopt2 as jo
from jaxopt2 import inference
from tests import references as ref

pytestmark = pytest.mark.usefixtures("x64")
MODELS = {
    "longley": (jo.problems.least_squares, sm.families.Gaussian()),
    "stackloss": (jo.problems.least_squares, sm.families.Gaussian()),
    "spector": (jo.problems.logistic, sm.families.Binomial()),
    "cpunish": (jo.problems.poisson, sm.families.Poisson()),
    "randhie": (jo.problems.poisson, sm.families.Poisson()),
}


def load(name):
    data = getattr(sm.datasets, name).load_pandas()
    return sm.add_constant(data.exog), data.endog


@pytest.mark.parametrize("name", MODELS)
def test_fits_and_standard_errors_match_statsmodels(name):
    (X, y), (make, family) = load(name), MODELS[name]
    problem, model = make(X, y), sm.GLM(y, X, family)
    fit = jo.minimize(problem, np.zeros(X.shape[1]))
    assert fit.success
    for kind, cov_type in (("fisher", "nonrobust"), ("sandwich", "HC0")):
        linear = make is jo.problems.least_squares
        expected = sm.OLS(y, X).fit(cov_type=cov_type) if linear else model.fit(cov_type=cov_type, tol=1e-13)
        np.testing.assert_allclose(fit.x, expected.params, rtol=1e-5)
        np.testing.assert_allclose(inference.standard_errors(problem, fit.x, kind), expected.bse, rtol=1e-5)


@pytest.mark.parametrize(("kind", "cov_type"), [("fisher", "nonrobust"), ("sandwich", "HC0")])
def test_weights_as_precisions_and_as_frequencies(kind, cov_type):
    X, y = map(np.asarray, load("stackloss"))
    w = 1 + np.arange(len(y)) % 3
    problem = jo.problems.least_squares(X, y, weights=w)
    for frequency, model in ((False, sm.WLS(y, X, w)), (True, sm.OLS(y.repeat(w), X.repeat(w, axis=0)))):
        expected = model.fit(cov_type=cov_type)
        found = inference.covariance(problem, expected.params, kind, frequency=frequency)
        np.testing.assert_allclose(found, expected.cov_params(), rtol=1e-8)


def test_the_sandwich_of_the_logistic_example():
    found = 10 * inference.covariance(jo.problems.logistic(ref.LOGISTIC_X, ref.LOGISTIC_Y), ref.LOGISTIC_STAR)
    np.testing.assert_allclose(found, [[7.345425, -11.110039], [-11.110039, 40.700768]], rtol=1e-6)


def test_a_singular_hessian_is_an_error():
    with pytest.raises(ValueError, match="singular"):
        inference.covariance(jo.problems.least_squares([[1, 3], [2, 6], [0.1, 0.3]], [1, 2, 3]), [1, 0])


def test_monte_carlo_intervals_cover():
    samples = jo.simulate(
        ref.tiny(), jo.sgd(0.05), [0, 0], steps=10, runs=10**6, record=2, x_star=ref.TINY_STAR
    )["error"].samples
    low, high = jo.Estimate(samples.reshape(2000, 500, 2), (0, 10), run_axis=1).interval(0.95)
    assert 0.93 < np.mean((low[:, 1] < 0.0885516992) & (high[:, 1] > 0.0885516992)) < 0.97


def test_averaged_sgd_intervals_cover():
    method = jo.averaged(jo.sgd(jo.schedules.power(0.3, 10, 0.6)), start=2000)
    means = np.asarray(jo.simulate(ref.tiny(), method, [0, 0], steps=102_000, runs=2000).final)
    low, high = inference.averaged_interval(ref.tiny(), means[0], 100_000)
    covered = np.mean(abs(means - ref.TINY_STAR) < (high - low) / 2, axis=0)
    assert np.all((covered > 0.93) & (covered < 0.97))


def test_the_bootstrap_agrees_with_the_sandwich_however_it_is_chunked(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 3))
    problem = jo.problems.logistic(X, X @ [1, -1, 0] + rng.logistic(size=1000) > 0)
    x = jo.minimize(problem, np.zeros(3)).x
    whole = inference.bootstrap(problem, x, 1000, key=jax.random.key(1))
    assert not whole.failed.any()
    np.testing.assert_allclose(whole.stderr, inference.standard_errors(problem, x), rtol=0.1)
    monkeypatch.setattr("jaxopt2.inference.resampling.WEIGHTS_AT_ONCE", 7000)
    np.testing.assert_allclose(
        inference.bootstrap(problem, x, 20, key=1).samples, whole.samples[:20], atol=1e-9
    )


def test_resamples_without_a_minimum_are_reported():
    problem = jo.problems.logistic(np.ones((4, 1)), [0, 1, 1, 1])
    with pytest.warns(UserWarning, match="fits failed"):
        found = inference.bootstrap(problem, [np.log(3)], 200)
    np.testing.assert_array_equal(found.failed, abs(found.samples[:, 0]) > 2)
    assert 0.2 < found.failed.mean() < 0.45


@pytest.mark.parametrize("method", [None, jo.lbfgs(), jo.newton()], ids=["default", "lbfgs", "newton"])
@jax.enable_x64(False)
def test_collinear_regressions_reach_their_minimum_in_float32(method):
    year, noise = 2000 + np.arange(30.0), np.random.default_rng(0).normal(size=30)
    for X, y in [load("longley"), (year[:, None] ** [0, 1, 2], 0.1 * (year - 2014.5) ** 2 + noise)]:
        X, y = np.asarray(X), np.asarray(y)
        fit = jo.minimize(jo.problems.least_squares(X, y), np.zeros(X.shape[1]), method)
        assert fit.success and fit.x.dtype == fit.value.dtype == np.float32
        assert np.mean((X @ np.asarray(fit.x, float) - y) ** 2) < 1.01 * np.mean(
            sm.OLS(y, X).fit().resid ** 2
        )


def test_a_collinear_bootstrap_in_float32_is_that_in_float64():
    run = lambda: jo.inference.bootstrap(jo.problems.least_squares(X, y), x, 50).stderr
    year = 2000 + np.arange(30.0)
    X, y = year[:, None] ** [0, 1, 2], np.random.default_rng(0).normal(size=30)
    x = sm.OLS(y, X).fit().params
    expected = run()
    with jax.enable_x64(False):
        np.testing.assert_allclose(run(), expected, rtol=1e-2)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("make", [jo.problems.poisson, jo.problems.logistic])
def test_a_level_with_one_outcome_has_no_optimum(make, wide):
    rng = np.random.default_rng(0)
    level, u, y = np.arange(200) % 4, rng.normal(size=200), rng.random(200) < 0.5
    X = np.column_stack([np.ones(200), u, level[:, None] == [1, 2, 3]])
    with jax.enable_x64(wide):
        status = lambda y, X=X, **options: jo.minimize(make(X, y, **options), np.zeros(5)).status
        assert status(y & (level != 3)) == status(y & (level != 0)) == jo.Status.UNBOUNDED
        assert status(y) == jo.Status.CONVERGED
        # Rows predicted with near certainty, which pull one coefficient both ways.
        X[:, 4] = np.where(level == 3, np.sign(u), 0)
        assert status(y & (level != 3), offset=-9.0 * (level == 3)) == jo.Status.CONVERGED


def test_bootstrap_intervals():
    y = np.random.default_rng(0).normal(size=200)
    fits = jo.inference.bootstrap(jo.problems.least_squares(np.ones((200, 1)), y), [y.mean()], 4000)
    np.testing.assert_allclose(
        np.ravel(fits.interval()), y.mean() + np.array([-1.96, 1.96]) * y.std() / 200**0.5, atol=0.01
    )
    low, high = fits._replace(failed=np.arange(4000) < 200).interval()
    assert (low[0], high[0]) == (-np.inf, np.inf)


@pytest.mark.parametrize("noise", [0.01, 0.8, 10])
@pytest.mark.parametrize(
    "square",
    [
        lambda m, y: (m - y) ** 2,
        lambda m, y: 3 * jnp.square(y - m),
        lambda m, y: (jnp.log(m) - jnp.log(y)) ** 2,
    ],
    ids=["plain", "scaled", "logarithms"],
)
@jax.enable_x64(False)
def test_fisher_errors_of_a_users_squared_residuals(square, noise):
    t = np.linspace(0, 200, 100)
    y = 1000 * np.exp(-0.01 * t) + noise * np.random.default_rng(0).normal(size=100)
    link = np.log if square(2.0, 1.0) < 1 else np.asarray
    x, covariance = curve_fit(lambda t, a, k: link(a * np.exp(-k * t)), t, link(y), [900, 0.02])
    problem = jo.FiniteSum(lambda p, row: square(p[0] * jnp.exp(-p[1] * row[0]), row[1]), (t, y))
    np.testing.assert_allclose(
        inference.standard_errors(problem, x, "fisher"), np.diag(covariance) ** 0.5, rtol=0.02
    )


def logistic_sample():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2))
    y = (X @ [1, -0.5] + rng.logistic(size=200) > 0).astype(float)
    return X, y, sm.Logit(y, X).fit(disp=0)


def bernoulli(b, row):
    return jax.nn.softplus(row[0] @ b) - row[1] * row[0] @ b


def test_fisher_errors_of_a_users_likelihood():
    X, y, expected = logistic_sample()
    np.testing.assert_allclose(
        inference.standard_errors(jo.FiniteSum(bernoulli, (X, y)), expected.params, "fisher"), expected.bse
    )

    X, y = map(np.asarray, load("stackloss"))
    fit, n = sm.OLS(y, X).fit(), len(y)
    normal = lambda p, row: -jax.scipy.stats.norm.logpdf(row[1], row[0] @ p["b"], p["sigma"])
    best = {"b": fit.params, "sigma": (fit.ssr / n) ** 0.5}
    errors = inference.standard_errors(jo.FiniteSum(normal, (X, y)), best, "fisher")
    np.testing.assert_allclose(errors["b"], fit.bse * ((n - 4) / n) ** 0.5)
    np.testing.assert_allclose(errors["sigma"], best["sigma"] / (2 * n) ** 0.5)


@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda *data: jo.problems.logistic(*data, weights=np.full(200, 1000.0)), "weights"),
        (lambda *data: jo.FiniteSum(bernoulli, data, weights=np.linspace(0.5, 1.5, 200)), "weights"),
        (lambda *data: jo.problems.logistic(*data, l2=0.01), "penalty"),
        (lambda *data: jo.problems.least_squares(*data, l2=0.01), "penalty"),
        (lambda *data: jo.FiniteSum(lambda b, row: bernoulli(b, row) + 1e-3 * b @ b, data), "penalty"),
        (
            lambda *data: jo.FiniteSum(
                jax.jit(lambda b, row: (bernoulli(b, row) + abs(b[1]) / 99) / 2), data
            ),
            "penalty",
        ),
        (
            lambda *data: jo.FiniteSum(lambda b, row: bernoulli(b, row) + 1e-3 * (b[0] - 1) ** 2, data),
            "penalty",
        ),
        (lambda *data: jo.FiniteSum(lambda b, row: 2 * bernoulli(b, row), data), "log-likelihood"),
        (
            lambda *data: jo.FiniteSum(lambda b, row: jnp.log(jnp.cosh((row[0] @ b - row[1]) / 9)), data),
            "log-likelihood",
        ),
    ],
)
def test_fisher_errors_are_refused_where_they_do_not_hold(make, word):
    problem = make(*logistic_sample()[:2])
    with pytest.raises(ValueError, match=f"{word}.*sandwich"):
        inference.standard_errors(problem, jo.minimize(problem, [0.5, -0.5]).x, "fisher")


def few_rows(name):
    """A negative log-likelihood as users write it, with constants dropped, and its data."""
    if name == "logit":
        return bernoulli, tuple(map(np.asarray, load("spector")))
    rng, stats = np.random.default_rng(0), jax.scipy.stats
    X, trials = np.c_[np.ones(25), rng.normal(size=25)], rng.integers(5, 60, 25)
    mean, line = np.exp(X @ [0.3, 0.6]), lambda p, row: row[0] @ p[:2]
    loss, *outcome = {
        "poisson": (lambda p, r: jnp.exp(line(p, r)) - r[1] * line(p, r), rng.poisson(mean)),
        "binomial": (
            lambda p, r: r[2] * jax.nn.softplus(line(p, r)) - r[1] * line(p, r),
            rng.binomial(trials, mean / (1 + mean)),
            trials,
        ),
        "one-hot": (
            lambda p, r: -jax.nn.log_softmax(jnp.array([0, line(p, r), p[2]])) @ r[1],
            np.eye(3)[rng.integers(3, size=25)],
        ),
        "student": (
            lambda p, r: -stats.t.logpdf(r[1], 4, line(p, r), jnp.exp(p[2])),
            np.log(mean) + rng.standard_t(4, 25) / 100,
        ),
        "lognormal": (
            lambda p, r: p[2] + (jnp.log(r[1]) - line(p, r)) ** 2 / 2 / jnp.exp(2 * p[2]),
            mean * rng.lognormal(size=25),
        ),
    }[name]
    return loss, (X, *outcome)


@pytest.mark.parametrize(
    ("name", "size"),
    [("logit", 4), ("poisson", 2), ("binomial", 2), ("one-hot", 3), ("student", 3), ("lognormal", 3)],
)
def test_on_few_rows_a_likelihood_is_told_from_a_multiple_of_it(name, size):
    loss, data = few_rows(name)
    problem = jo.FiniteSum(loss, data)
    x = jo.minimize(problem, np.zeros(size)).x
    expected = np.linalg.inv(problem.n * jax.jit(jax.hessian(problem))(x))
    np.testing.assert_allclose(inference.covariance(problem, x, "fisher"), expected, 1e-6, 1e-15)
    for factor in (2, 0.8):
        with pytest.raises(ValueError, match="log-likelihood.*sandwich"):
            inference.covariance(jo.FiniteSum(lambda *a, c=factor: c * loss(*a), data), x, "fisher")


@pytest.mark.parametrize(
    "loss",
    [
        lambda r: jnp.maximum(abs(r) - 1, 0) ** 2,
        lambda r: jnp.where(r > 0, 0.95, 0.05) * r**2,
        lambda r: 9 * optax.huber_loss(r, delta=20.0),
    ],
    ids=["insensitive", "expectile", "huber"],
)
def test_a_loss_that_is_quadratic_in_pieces_is_no_squared_residual(loss):
    y = np.r_[0, 99, np.random.default_rng(0).normal(size=300)]
    problem = jo.FiniteSum(lambda m, y: loss(y - m), y)
    with pytest.raises(ValueError, match="log-likelihood"):
        inference.covariance(problem, jo.minimize(problem, 0.0).x, "fisher")


def test_a_robust_loss_with_no_scale_is_no_likelihood_for_being_a_density():
    rng = np.random.default_rng(1)
    problem = jo.FiniteSum(lambda m, y: jnp.log(jnp.cosh(y - m)), rng.normal(size=12))
    with pytest.raises(ValueError, match="few rows"):
        inference.covariance(problem, jo.minimize(problem, 0.0).x, "fisher")


def test_fisher_errors_of_counted_rows_and_of_a_model_taken_on_trust():
    X, y, _ = logistic_sample()
    counts = 1 + np.arange(200) % 3
    expected = sm.GLM(y, X, sm.families.Binomial(), freq_weights=counts).fit()
    for problem in (
        jo.problems.logistic(X, y, weights=counts),
        jo.FiniteSum(bernoulli, (X, y), weights=counts),
    ):
        found = inference.standard_errors(problem, expected.params, "fisher", frequency=True)
        np.testing.assert_allclose(found, expected.bse, rtol=1e-5)
    X, y = map(np.asarray, load("randhie"))  # overdispersed
    expected = sm.GLM(y, X, sm.families.Poisson()).fit(tol=1e-13)
    own = jo.FiniteSum(lambda b, row: jnp.exp(row[0] @ b) - row[1] * row[0] @ b, (X, y))
    with pytest.raises(ValueError, match="likelihood=True"):
        inference.standard_errors(own, expected.params, "fisher")
    np.testing.assert_allclose(
        inference.standard_errors(own, expected.params, "fisher", likelihood=True), expected.bse, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("column", "options", "matrix_up_to"),
    [
        ("rare", {}, 256),
        ("common", {}, 256),
        ("common", {}, 1),
        ("rare", dict(lower=-99), 256),
        ("own", {}, 256),
    ],
)
@jax.enable_x64(False)
def test_the_bootstrap_flags_resamples_that_cannot_identify_a_coefficient(
    column, options, matrix_up_to, monkeypatch
):
    """Two rows of 30 are treated. Without them the column is 0, or else equal to the intercept."""
    monkeypatch.setattr(jo.inference.identification, "MATRIX_UP_TO", matrix_up_to)
    jax.clear_caches()
    y = 0.01 * np.random.default_rng(6).normal(size=30) + np.r_[4.0, 6.0, np.zeros(28)]
    X = np.c_[np.ones(30), 1e3 * ((np.arange(30) < 2) == (column == "rare"))]
    own = jo.FiniteSum(lambda b, row: jnp.logaddexp(row[0] @ b - row[1], row[1] - row[0] @ b), (X, y))
    problem = own if column == "own" else jo.problems.least_squares(X, y)
    with warnings.catch_warnings(action="ignore"):
        failed = inference.bootstrap(problem, jo.minimize(problem, [0, 0]).x, 500, **options).failed
    missed = [np.random.default_rng([0, 0, r]).integers(30, size=30).min() >= 2 for r in range(500)]
    assert np.mean(missed) == pytest.approx((28 / 30) ** 30, abs=0.04)
    np.testing.assert_array_equal(failed, missed)


def test_an_outlier_does_not_excuse_a_missing_dispersion():
    X, y = map(np.asarray, load("engel"))
    fit = sm.GLM(y, X, sm.families.Gamma(sm.families.links.Log())).fit()
    gamma = jo.FiniteSum(lambda b, row: row[0] @ b + row[1] * jnp.exp(-row[0] @ b), (X, y))
    with pytest.raises(ValueError, match="log-likelihood"):
        inference.standard_errors(gamma, fit.params, "fisher")


@pytest.mark.parametrize("sign", [1, -1])
@jax.enable_x64(False)
def test_the_bootstrap_flags_separated_resamples_of_a_users_loss(sign):
    data = sm.datasets.anes96.load_pandas().data
    X, y = sm.add_constant(data[["age"]]).assign(rare=data.educ == 1), data.vote
    probit = jo.FiniteSum(
        lambda b, row: -sign * jax.scipy.special.log_ndtr((2 * row[1] - 1) * (row[0] @ b)), (X, y)
    )
    with pytest.warns(UserWarning, match="fits failed"):
        fits = inference.bootstrap(
            probit, sm.Probit(y, X.astype(float)).fit(disp=0).params, 200, maximizing=sign < 0
        )
    events = np.flatnonzero(X.rare & (y == 1))
    missed = [
        not np.isin(events, np.random.default_rng([0, 0, r]).integers(len(y), size=len(y))).any()
        for r in range(200)
    ]
    np.testing.assert_array_equal(fits.failed, missed)


def test_a_penalty_or_an_outlier_is_no_loss_of_identification():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(15, 20)), rng.normal(size=15)
    lasso, outlier = jo.proximal_gradient(jo.prox.l1(0.3)), np.c_[np.ones(15), np.r_[1e5, X[1:, 0]]]
    for problem, method in [
        (jo.problems.least_squares(X, y, l2=0.1), None),
        (jo.problems.least_squares(X, y), lasso),
        (jo.problems.least_squares(outlier, y), None),
    ]:
        x = jo.minimize(problem, np.zeros(problem.data[0].shape[1]), method).x
        assert not inference.bootstrap(problem, x, 30, **{"method": method} if method else {}).failed.any()

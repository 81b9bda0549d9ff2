"""Ordinary fits at the defaults, most in float32 on raw columns. Each stands for a kind of fault."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import Lasso

import jaxopt2 as jo

both = pytest.mark.parametrize("x64", [False, True], ids=["float32", "float64"])
interfaces = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
squares = lambda b, X, y: jnp.sum((X @ b - y) ** 2)


def table(name):
    data = getattr(sm.datasets, name).load_pandas()
    return sm.add_constant(data.exog).values, data.endog.values


@interfaces
@pytest.mark.parametrize("name", ["longley", "star98"])
def test_unscaled_real_data_in_float32(wrap, name):
    X, y = table(name)
    binomial = lambda b, X, y: jnp.sum(y.sum(1) * jax.nn.softplus(X @ b) - y[:, 0] * (X @ b))
    loss, family = (squares, sm.families.Gaussian) if name == "longley" else (binomial, sm.families.Binomial)
    want = sm.GLM(y, X, family()).fit()
    fit = wrap(lambda X, y: jo.minimize(loss, np.zeros(X.shape[1]), args=(X, y)))(X, y)
    assert fit.success
    assert np.max(np.abs(fit.x - want.params) / want.bse) < 0.01


def test_timestamps_that_float32_cannot_tell_apart():
    t = np.arange(200)
    try:
        fit = jo.minimize(
            jo.problems.least_squares(np.c_[np.ones(200, int), 1_700_000_000 + t], 0.05 * t), [0, 0]
        )
    except ValueError as error:
        assert "float32" in str(error)
    else:
        assert fit.success
        assert_allclose(fit.x[1], 0.05, rtol=1e-4)


@both
@pytest.mark.parametrize(("centre", "width"), [(0.0, 1.0), (1332.0, 2.0), (6563.0, 1.0)])
def test_a_peak_far_from_the_origin(x64, centre, width):
    rng, t = np.random.default_rng(0), centre + width * np.linspace(-8, 8, 129)
    model = lambda t, a, c, w, b: a / (1 + ((t - c) / w) ** 2) + b
    truth = rng.uniform(
        [0.8, centre - width, 0.7 * width, 0], [1.2, centre + width, 1.4 * width, 0.2], (500, 4)
    )
    Y, x0 = (
        model(t, *truth.T[:, :, None]) + 0.02 * rng.normal(size=(500, 129)),
        np.array([1, centre, width, 0.1]),
    )
    error = lambda p, y: ((model(t, *p) - y) ** 2).sum()
    with jax.enable_x64(x64):
        fits = jo.minimize_many(error, x0[None], each=Y)
    ours = np.array([error(p, y) for p, y in zip(np.asarray(fits.x, float), Y)])
    right = ours < 1.001 * np.array([error(curve_fit(model, t, y, x0)[0], y) for y in Y])
    assert np.array_equal(fits.success, right) and right.mean() >= 0.998


@both
def test_a_multinomial_logit_of_36_parameters(x64):
    data = sm.datasets.anes96.load_pandas()
    X, y = (
        sm.add_constant(data.data[["popul", "selfLR", "age", "educ", "income"]]).values,
        data.endog.values.astype(int),
    )

    def loss(b):
        z = jnp.c_[jnp.zeros(len(y)), X @ b]
        return jnp.sum(jax.nn.logsumexp(z, 1) - z[jnp.arange(len(y)), y])

    with jax.enable_x64(x64):
        fit = jo.minimize(loss, np.zeros((6, 6)))
    assert fit.success
    assert_allclose(fit.value, -sm.MNLogit(y, X).fit(disp=0).llf, rtol=1e-6)


@both
@pytest.mark.parametrize("groups", [40, 300])
def test_dummies_and_powers_of_the_year(x64, groups):
    rng = np.random.default_rng(11)
    year = rng.integers(1950, 2021, 1800).astype(float)
    dummies, t = np.eye(groups)[np.arange(1800) % groups], year - 1985
    y = dummies @ rng.normal(size=groups) + 0.03 * t - 0.002 * t**2 + 0.3 * rng.normal(size=1800)
    with jax.enable_x64(x64):
        fit = jo.minimize(squares, np.zeros(groups + 2), args=(np.c_[dummies, year, year**2], y))
    assert fit.success
    assert_allclose(fit.x[-1], np.linalg.lstsq(np.c_[dummies, t, t**2], y)[0][-1], rtol=1e-3)


def survey():
    rng = np.random.default_rng(0)
    X = np.c_[rng.uniform(20, 70, 500), rng.lognormal(10.5, 0.5, 500), rng.integers(0, 2, 500)]
    return X, X @ [0.1, 1e-4, 3] + rng.normal(size=500)


@both
def test_a_lasso_on_age_income_and_sex(x64):
    X, y = survey()
    with jax.enable_x64(x64):
        fit = jo.minimize(
            jo.problems.least_squares(X, y), np.zeros(3), jo.proximal_gradient(jo.prox.l1(0.02))
        )
    assert fit.success
    assert_allclose(
        fit.x, Lasso(0.01, fit_intercept=False, tol=1e-12, max_iter=10**6).fit(X, y).coef_, rtol=1e-3
    )


def test_gradient_descent_does_not_call_slowness_success():
    X, y = survey()
    fit = jo.minimize(jo.problems.least_squares(X, y), np.zeros(3), jo.gradient_descent())
    assert not fit.success or np.allclose(fit.x, np.linalg.lstsq(X, y)[0], rtol=1e-2)


def test_l1_logistic_on_raw_measurements():
    """liblinear reaches 0.14957."""
    with jax.enable_x64():
        problem = jo.problems.logistic(*load_breast_cancer(return_X_y=True))
        fit = jo.minimize(problem, np.zeros(30), jo.proximal_gradient(jo.prox.l1(0.01)))
        assert fit.success and problem(fit.x) + 0.01 * jnp.abs(fit.x).sum() < 0.14958


def test_a_median_regression_gets_to_its_kink():
    data = sm.datasets.engel.load_pandas().data
    X, y = np.c_[np.ones(len(data)), data.income], data.foodexp.values
    with jax.enable_x64():
        fit = jo.minimize(lambda b: jnp.sum(jnp.abs(y - X @ b)), np.zeros(2))
    assert_allclose(fit.x, sm.QuantReg(y, X).fit(0.5).params, rtol=1e-2)


@interfaces
@pytest.mark.parametrize("method", [None, jo.lbfgsb(), jo.newton()], ids=["default", "lbfgsb", "newton"])
def test_separated_data_through_a_users_own_function(wrap, method):
    """One level has no events, so there is no minimum."""
    group = np.arange(500) % 10 == 0
    problem = jo.problems.logistic(
        np.c_[np.ones(500), group], (np.random.default_rng(0).random(500) < 0.4) & ~group
    )
    assert not wrap(lambda: jo.minimize(lambda b: problem(b), [0, 0], method))().success


def test_a_variance_that_collapses_on_one_point():
    with jax.enable_x64():
        assert not jo.minimize(
            lambda x: x[1] + (x[0] - 0.25) ** 2 * jnp.exp(-2 * x[1]) / 2, [0.0, 0.0]
        ).success


def test_weights_of_zero_and_huge_weights():
    X, y = [[1, 0], [1, 1], [1, 2], [1, 9999]], [1, 2, 4, 0]
    assert_allclose(
        jo.minimize(jo.problems.poisson(X, y, weights=[1, 1, 1, 0]), [0, 0]).x[1], np.log(2), rtol=1e-4
    )
    heavy = jo.problems.least_squares(np.ones((200, 1)), np.ones(200), weights=np.full(200, 1e37))
    assert_allclose(jo.minimize(heavy, [0.0]).x, 1, rtol=1e-5)


def test_newton_cg_from_a_start_of_infinite_curvature():
    with jax.enable_x64():
        fit = jo.minimize(lambda x: jnp.sum(jnp.abs(x) ** 1.5 + (x - 1) ** 2), [0.0, 2.0], jo.newton_cg())
    assert_allclose(fit.x, ((np.sqrt(18.25) - 1.5) / 4) ** 2, rtol=1e-6)


def test_unrolled_derivatives_follow_the_last_iterate():
    """Three steps multiply x − 1 by (1 − 2·rate)³, whether or not they lower the loss."""
    last = lambda x0, rate: (
        jo.minimize(lambda x: (x - 1) ** 2, x0, jo.sgd(rate), max_steps=3, derivative="unrolled").x
    )
    assert_allclose(jax.grad(last, (0, 1))(3.0, 1.1), [-(1.2**3), -12 * 1.2**2], rtol=1e-5)


def test_optimisers_that_pause_or_are_wrapped():
    bowl = lambda x: jnp.sum((x - jnp.array([2.0, 0.2])) ** 2)
    assert jo.minimize(bowl, [0, 0], optax.MultiSteps(optax.sgd(0.3), 200), max_steps=50_000).success
    assert jo.minimize(bowl, [0, 0], optax.chain(jo.lbfgsb(0, 1))).success


def test_a_custom_prox_that_divides_by_its_step():
    soft = jo.prox.custom(lambda v, s: v - s * jnp.clip(v / s, -1, 1), lambda x: jnp.abs(x).sum())
    fit = jo.minimize(lambda x: jnp.sum((x - jnp.array([2.0, 0.2])) ** 2), [0, 0], jo.proximal_gradient(soft))
    assert_allclose(fit.x, [1.5, 0], atol=1e-5)


def test_an_objective_with_forward_derivatives_only():
    def loss(rate):
        step = lambda c: (c[0] + 0.125, c[1] * (1 - 0.125 * rate))
        return (jax.lax.while_loop(lambda c: c[0] < 1, step, (0.0, 1.0))[1] - 0.5) ** 2

    assert_allclose(jo.minimize(loss, 0.1).x, 8 * (1 - 0.5**0.125), rtol=1e-4)


def test_newton_on_an_objective_with_reverse_derivatives_only():
    """As diffrax's default adjoint has."""
    exp = jax.custom_vjp(jnp.exp)
    exp.defvjp(lambda x: (jnp.exp(x), x), lambda x, g: (g * exp(x),))
    assert_allclose(jo.minimize(lambda x: exp(x) - 2 * x, 0.0, jo.newton()).x, np.log(2), rtol=1e-5)


def test_a_bounded_method_in_a_chain():
    bowl = lambda x: jnp.sum((x - jnp.array([2.0, 0.2])) ** 2)
    fit = jo.minimize(bowl, [0, 0], optax.chain(jo.lbfgsb(0, 1)))
    assert fit.success
    assert_allclose(fit.x, [1, 0.2], rtol=1e-5)


@pytest.mark.parametrize("method", [jo.newton(), jo.newton_cg(), jo.proximal_point(100.0)])
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_other_methods_on_one_mode_of_derivative(mode, method):
    exp = jax.custom_vjp(jnp.exp)
    exp.defvjp(lambda x: (jnp.exp(x), x), lambda x, g: (g * exp(x),))
    looped = lambda x: jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, jnp.exp(c[1])), (0, x))[1]
    fit = jo.minimize(
        lambda x: jnp.sum((looped if mode == "forward" else exp)(x) - 2 * x), [0.0, 1.0], method
    )
    assert fit.success
    assert_allclose(fit.x, np.log(2), rtol=1e-4)


def test_max_evaluations():
    start, options = np.array([-1.2, 1.0]), dict(max_evaluations=20)
    for fit in (
        jo.minimize(jo.problems.rosenbrock, start, **options),
        jo.minimize_many(jo.problems.rosenbrock, np.tile(start, (9, 1)), **options).best,
    ):
        assert fit.status == jo.Status.MAX_STEPS and 20 <= fit.evaluations < 25


def test_a_lasso_within_bounds_that_name_one_leaf():
    fun = lambda p: jnp.sum((p["w"] - jnp.array([2.0, -3.0, 0.2])) ** 2) + (p["b"] + 4) ** 2
    start, lasso = {"w": np.ones(3), "b": 0.0}, jo.proximal_gradient(jo.prox.l1(1.0))
    fit = jo.minimize(fun, start, lasso, lower={"w": -1}, upper={"b": -3.75})
    assert fit.success
    assert_allclose([*fit.x["w"], fit.x["b"]], [1.5, -1, 0, -3.75], rtol=1e-5)
    with pytest.raises(ValueError, match="lower must be"):
        jo.minimize(fun, start, lower={"v": -1})
    with pytest.raises(ValueError, match="cannot honour lower"):
        jo.minimize(fun, start, jo.proximal_gradient(jo.prox.simplex()), lower=0)


def test_julian_dates_are_refused():
    with pytest.raises(ValueError, match="column 1.*float32"):
        jo.problems.least_squares(np.c_[np.ones(50), 2460000.5 + np.arange(50) / 24], np.arange(50))


def test_nearly_constant_columns_are_not_refused():
    rng = np.random.default_rng(0)
    hours = rng.uniform(1, 9, 5000)
    X = np.c_[1299.99 * hours / hours, 3e7 * hours / hours, 101325 + 5 * rng.normal(size=5000)]
    assert_allclose(jo.problems.least_squares(X, hours).data[0], X, rtol=1e-7)


def test_a_weight_of_zero_keeps_its_derivative():
    X, y, w = np.array([[1.0, -1], [1, 0], [1, 1], [1, 2]]), [0, 1, 1, 3], np.array([1.0, 1, 1, 0])
    value, problem = lambda problem: problem(np.zeros(2)), jo.problems.least_squares(X, y, weights=w)
    slopes = jax.grad(lambda w: value(jo.problems.least_squares(X, y, weights=w)))(w)
    assert_allclose([slopes[3], jax.grad(value)(problem).weights[3]], (9 - 2 / 3) / 3, rtol=1e-5)


def test_a_row_of_weight_zero_is_ignored_by_every_driver():
    X, y = np.array([[1.0, -1], [1, 0], [1, 1], [1, 1e4]]), np.array([1, 1, 3, 0])
    masked, dropped = jo.problems.poisson(X, y, weights=[1, 1, 1, 0]), jo.problems.poisson(X[:3], y[:3])
    x = jo.minimize(dropped, [0, 0]).x
    assert_allclose(*(jo.inference.standard_errors(problem, x) for problem in (masked, dropped)), rtol=1e-5)
    assert np.isfinite(jo.theory.constants(masked, x).L)
    assert not jo.simulate(masked, jo.sgd(0.01), x, steps=20, runs=3).diverged.any()


def test_partial_bounds_below_a_list_and_in_order():
    fun = lambda p: (p[0]["a"] + 1) ** 2 + (p[0]["b"] - 1) ** 2
    assert jo.minimize(fun, [{"a": 1.0, "b": -1.0}], lower=[{"a": 0}], upper=[{"b": 0.5}]).x == [
        {"a": 0, "b": 0.5}
    ]
    with pytest.raises(ValueError, match="at most upper"):
        jo.lbfgsb({"a": 2}, {"a": 1, "b": 1})


def test_a_stiff_gradient_flow_in_forward_mode():
    flow = lambda a: jo.gradient_flow(
        lambda x: (a * x[0] ** 2 + 1e6 * x[1] ** 2) / 2, [1.0, 1.0], [1.0, 5.0]
    )[:, 0]
    assert_allclose(jax.jvp(flow, (1.0,), (1.0,)), [[1, 1], [-1, -5]] * np.exp([-1, -5]), rtol=2e-3)


@pytest.mark.slow
def test_stiff_kinked_and_plain_flows_in_one_batch_in_reverse_mode():
    def end(x0, stiffness, kink):
        fun = lambda x: (x[0] ** 2 + stiffness * x[1] ** 2) / 2 + kink * abs(x[1])
        return jo.gradient_flow(fun, jnp.array([x0, 0.5]), [1.0])[0, 0]

    found = jax.vmap(jax.value_and_grad(end))(np.ones(3), np.array([1, 1e8, 1]), np.array([0, 0, 1.0]))
    assert_allclose(found, np.exp(-1), rtol=2e-3)

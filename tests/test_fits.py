"""Ordinary fits at the defaults. Each stands for a kind of fault."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxopt2 as jo


def test_a_median_regression_gets_to_its_kink():
    data = sm.datasets.engel.load_pandas().data
    X, y = np.c_[np.ones(len(data)), data.income], data.foodexp.values
    with jax.enable_x64():
        fit = jo.minimize(lambda b: jnp.sum(jnp.abs(y - X @ b)), np.zeros(2))
    assert_allclose(fit.x, sm.QuantReg(y, X).fit(0.5).params, rtol=1e-2)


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


def test_a_bounded_method_in_a_chain():
    bowl = lambda x: jnp.sum((x - jnp.array([2.0, 0.2])) ** 2)
    fit = jo.minimize(bowl, [0, 0], optax.chain(jo.lbfgsb(0, 1)))
    assert fit.success
    assert_allclose(fit.x, [1, 0.2], rtol=1e-5)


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

"""Proximal methods, gradient flow, SVRG and implicit SGD."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from sklearn.linear_model import ElasticNet

import jaxopt2 as jo
from tests import references as ref

pytestmark = pytest.mark.usefixtures("x64")
quadratic = lambda x: x @ ref.A @ x / 2


def regression(n=60, p=20):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    return X, X[:, :4] @ [3, -2, 1, 0.5] + rng.normal(size=n)


def group_norms(x, groups):
    return np.sqrt(np.bincount(groups, x**2))


ANY, HALF_SPACES = lambda x: np.ones(1), np.r_[np.ones(3), np.zeros(4)]
# An operator on three entries "a" and a 2 × 2 "b", its penalty, and constraints that are at least 0.
OPERATORS = {
    "l1": (jo.prox.l1({"a": [0.5, 0, 2], "b": None}), lambda x: abs(x[:3]) @ [0.5, 0, 2], ANY),
    "elastic_net": (jo.prox.elastic_net(0.5, 2), lambda x: 0.5 * abs(x).sum() + x @ x, ANY),
    "rows": (jo.prox.group_lasso(1.5), lambda x: 1.5 * group_norms(x, [0, 0, 0, 1, 1, 2, 2]).sum(), ANY),
    "groups": (
        jo.prox.group_lasso([1, 3], list("xyxyxyx")),
        lambda x: group_norms(x, np.arange(7) % 2) @ [1, 3],
        ANY,
    ),
    "box": (jo.prox.box(-0.5, {"a": 1, "b": 0}), lambda x: 0, lambda x: np.r_[x + 0.5, HALF_SPACES - x]),
    "nonnegative": (jo.prox.nonnegative(), lambda x: 0, lambda x: x),
    "simplex": (jo.prox.simplex(2), lambda x: 0, lambda x: np.r_[x, x.sum() - 2, 2 - x.sum()]),
    "l2_ball": (jo.prox.l2_ball(1.5), lambda x: 0, lambda x: np.r_[1.5**2 - x @ x]),
}


@pytest.mark.parametrize(("prox", "penalty", "slack"), OPERATORS.values(), ids=OPERATORS)
def test_a_prox_is_feasible_and_no_worse_than_scipys_minimum(prox, penalty, slack):
    as_tree = lambda x: {"a": x[:3], "b": x[3:].reshape(2, 2)}
    for v in np.random.default_rng(0).normal(size=(10, 7)) * 1.5:
        cost = lambda u, v=v: 0.7 * penalty(u) + np.sum((u - v) ** 2) / 2
        best = scipy.optimize.minimize(
            cost, v, method="SLSQP", constraints={"type": "ineq", "fun": slack}, tol=1e-12
        )
        u = np.concatenate([part.ravel() for part in prox(as_tree(v), 0.7).values()])
        assert slack(u).min() > -1e-12 and cost(u) < best.fun + 1e-6
        np.testing.assert_allclose(u, best.x, atol=0.02)
        assert prox.penalty(as_tree(u)) == pytest.approx(penalty(u))


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.6])
def test_lasso_and_elastic_net_match_scikit_learn(l1_ratio, accelerate):
    X, y = regression()
    expected = ElasticNet(alpha=0.2, l1_ratio=l1_ratio, fit_intercept=False, tol=1e-14).fit(X, y).coef_
    prox, problem = jo.prox.elastic_net(0.4 * l1_ratio, 0.4 * (1 - l1_ratio)), jo.problems.least_squares(X, y)
    fit = jo.minimize(problem, np.zeros(20), jo.proximal_gradient(prox, accelerate))
    assert fit.success
    np.testing.assert_allclose(fit.x, expected, atol=1e-8)
    np.testing.assert_array_equal(fit.x == 0, expected == 0)
    np.testing.assert_allclose(fit.value, problem(expected) + prox.penalty(expected))


def test_non_negative_least_squares_match_scipy_alone_and_batched():
    X, y = regression()
    fun, method = lambda b, y: jnp.sum((X @ b - y) ** 2), jo.proximal_gradient(jo.prox.nonnegative())
    fits = jo.minimize_many(fun, -np.ones((1, 20)), method, each=np.stack([y, -y] * 20))
    assert fits.success.all()
    np.testing.assert_allclose(fits.x[:2], [scipy.optimize.nnls(X, t)[0] for t in (y, -y)], atol=1e-8)


@pytest.mark.parametrize("p", [20, 70])
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("name", ["l1", "group_lasso", "simplex"])
@pytest.mark.slow
def test_derivatives_in_the_penalty(name, mode, p):
    """The system is a matrix for 20 parameters, and an operator for 70."""
    X, y = regression(150, 70)
    groups = {"groups": np.arange(p) // 5} if name == "group_lasso" else {}
    make = lambda t: getattr(jo.prox, name)(t, **groups)
    problem = jo.problems.least_squares(X[:, :p], y)
    solve = jax.jit(lambda t: jo.minimize(problem, np.zeros(p), jo.proximal_gradient(make(t))).x[:3])
    expected = (solve(0.5001) - solve(0.4999)) / 2e-4
    assert abs(expected).max() > 0.01
    np.testing.assert_allclose(mode(solve)(0.5), expected, atol=1e-5)


def test_a_step_too_small_to_move_x_is_not_success():
    fun = lambda x: 1e20 * (x[0] - 1) ** 2 + (x[1] - 2) ** 2
    fit = jo.minimize(fun, [3, 3], jo.proximal_gradient(jo.prox.nonnegative()))
    assert not fit.success or np.allclose(fit.x, [1, 2])


def test_stochastic_proximal_gradient_keeps_exact_zeros():
    problem, prox = jo.problems.least_squares(*regression()), jo.prox.l1(1.0)
    best = jo.minimize(problem, np.zeros(20), jo.proximal_gradient(prox)).x
    method = jo.proximal_gradient(prox, learning_rate=jo.schedules.harmonic(1, 100))
    runs = jo.simulate(problem, method, np.zeros(20), steps=3000, runs=20, batch_size=30, x_star=best)
    assert runs["error"].mean[-1] < 1e-3 and np.mean(runs.final[:, best == 0] == 0) > 0.5


@pytest.mark.parametrize(
    ("method", "errors"),
    [
        ("forward_euler", [0.0511522, 0.0253059, 0.0125846]),
        ("backward_euler", [0.0489280, 0.0247503, 0.0124457]),
    ],
)
def test_euler_errors(method, errors):
    ends = [jo.gradient_flow(quadratic, ref.A_START, [1.0], method, substeps=k)[0] for k in (10, 20, 40)]
    np.testing.assert_allclose(
        np.linalg.norm(np.array(ends) - [0.3896779671, -0.2779198160], axis=1), errors, atol=1e-7
    )


def test_adaptive_flow_and_derivatives():
    path = jo.gradient_flow(quadratic, ref.A_START, [0, 0.5, 1])
    np.testing.assert_allclose(
        path, [scipy.linalg.expm(-t * ref.A) @ ref.A_START for t in (0, 0.5, 1)], atol=1e-9
    )
    step = jax.jacrev(lambda x: jo.gradient_flow(quadratic, x, [7.0], "backward_euler")[0])(ref.A_START)
    np.testing.assert_allclose(step, np.linalg.inv(np.eye(2) + 7 * ref.A), atol=1e-9)


def test_proximal_point_steps():
    linear, entropic = lambda x: x @ np.array([1.0, 2, 3]), jo.proximal_point(1.0, jo.distances.entropy())
    one = jo.minimize(linear, np.ones(3) / 3, entropic, max_steps=1)
    np.testing.assert_allclose(one.x, [0.66524096, 0.24472847, 0.09003057], atol=1e-8)
    for fun, expected in (
        (linear, [1, 0, 0]),
        (lambda x: jnp.sum((x - np.array([0.9, 0.5, -1])) ** 2), [0.7, 0.3, 0]),
    ):
        fit = jo.minimize(fun, np.ones(3) / 3, entropic)
        assert fit.success
        np.testing.assert_allclose(fit.x, expected, atol=1e-7)
    fit = jo.minimize(jnp.abs, 2.5, jo.proximal_point(1.0, prox=jo.prox.l1(1.0)), history=True)
    assert fit.success and fit.history.x[:4].tolist() == [2.5, 1.5, 0.5, 0]
    assert jo.minimize(jo.problems.rosenbrock, [-1.2, 1], jo.proximal_point(10.0)).success


def test_an_inner_problem_without_a_minimum_is_a_status():
    fit = jo.minimize(lambda x: -(x**2), 1.0, jo.proximal_point(0.6))
    assert fit.status == jo.Status.INNER_UNBOUNDED and fit.x == 1


def test_svrg_reaches_rounding_error_where_sgd_has_a_floor():
    X, y = regression(5000, 4)
    problem, best = jo.problems.least_squares(X, y), np.linalg.lstsq(X, y)[0]
    error = lambda method: jo.simulate(problem, method, np.zeros(4), steps=200_000, runs=8, x_star=best)[
        "error"
    ].mean[-1]
    assert error(jo.svrg(problem, 0.003)) < 1e-24 and error(jo.sgd(0.003)) > 1e-4


@pytest.mark.parametrize("make", [jo.problems.least_squares, jo.problems.logistic, jo.problems.poisson])
@pytest.mark.parametrize("rate", [0.01, 30.0])
def test_the_one_dimensional_implicit_step_is_the_general_one(make, rate):
    problem = make(ref.TINY_X, [0, 1, 1, 0], 0.1, weights=[1, 2, 3, 4], offset=[0.1, 0, 0, -0.2])
    general = jo.FiniteSum(lambda b, row: problem.loss(b, row), problem.data, weights=problem.weights)
    fast, slow = (
        jo.simulate(p, jo.implicit_sgd(rate), [9, 9], steps=10, runs=4).final for p in (problem, general)
    )
    np.testing.assert_allclose(fast, slow, atol=1e-7)


def test_implicit_sgd_is_bounded_at_a_hundred_times_the_rate_that_sgd_diverges_at():
    run = lambda method: jo.simulate(ref.tiny(), method, [0, 0], steps=20_000, runs=100, x_star=ref.TINY_STAR)
    assert run(jo.sgd(0.8)).diverged.all()
    assert run(jo.implicit_sgd(80.0))["error"].samples.max() < 10


def test_tracking_error():
    # The target is a drifting random walk, so its increments are noise on the error e = x − θ.
    def draw(key, step):
        noise, increment = jax.random.normal(key, (2,))
        return noise, 0.01 + 0.1 * increment

    stream = jo.Stream(lambda e, row: (e - row[0]) ** 2 / 2 + e * row[1] / 0.1, draw)
    error = jo.simulate(stream, jo.sgd(0.1), 0.0, steps=200, runs=20_000, x_star=0.0)["error"]
    assert abs(error.mean[-1] - 0.115263) < 4 * error.stderr[-1]

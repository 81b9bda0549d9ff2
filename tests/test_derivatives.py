import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt2 as jo
from tests import references as ref

pytestmark = pytest.mark.usefixtures("x64")
THETA = np.array([2.0, 0.5])


def fun(x, theta):
    """Lowest at (ln θ₀, θ₁ ln θ₀)."""
    return jnp.exp(x[0]) - theta[0] * x[0] + (x[1] - theta[1] * x[0]) ** 2


def answer(theta):
    return jnp.log(theta[0]) * jnp.array([1, theta[1]])


def central_difference(function, x, h=1e-6):
    return (function(x + h) - function(x - h)) / (2 * h)


@pytest.mark.parametrize(
    "method", [None, jo.newton(), jo.newton_cg(), jo.lbfgs(), jo.lbfgsb(), jo.sgd(0.2), optax.lbfgs()]
)
def test_implicit_jacobian_for_every_method(method):
    solve = lambda theta: jo.minimize(fun, [0, 0], method, args=(theta,)).x
    np.testing.assert_allclose(jax.jacrev(solve)(THETA), jax.jacobian(answer)(THETA), atol=1e-7)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product([jax.jacfwd, jax.jacrev], repeat=2)))
def test_second_derivatives_of_a_closure_under_jit_and_vmap(outer, inner):
    solve = lambda theta: jo.minimize(lambda x: fun(x, theta), [0, 0]).x
    thetas = jnp.stack([THETA, THETA + 1])
    found = jax.jit(jax.vmap(outer(inner(solve))))(thetas)
    np.testing.assert_allclose(found, jax.vmap(jax.hessian(answer))(thetas), atol=1e-7)


def test_the_value_obeys_the_envelope_theorem_and_the_start_has_no_effect():
    value = lambda theta, x0: jo.maximize(lambda x: -fun(x, theta), x0).value
    by_theta, by_start = jax.grad(value, (0, 1))(THETA, jnp.zeros(2))
    np.testing.assert_allclose([*by_theta, *by_start], [np.log(2), 0, 0, 0], atol=1e-9)


@pytest.mark.parametrize("p", [5, 80])
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_problem_data_with_badly_scaled_columns(p, mode):
    rng = np.random.default_rng(p)
    X, y = rng.normal(size=(2 * p, p)) * np.geomspace(1, 1e4 if p < 10 else 1e2, p), rng.normal(size=2 * p)
    solve = lambda head: jo.minimize(jo.problems.least_squares(X, jnp.append(head, y[2:])), np.zeros(p)).x[:3]
    np.testing.assert_allclose(mode(solve)(y[:2]), np.linalg.pinv(X)[:3, :2], rtol=1e-6)


@pytest.mark.parametrize("n", [4, 80])
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_active_bounds(n, mode):
    def solve(t):
        chain = lambda x: jnp.sum((x - t[0] * np.linspace(-1, 1, n)) ** 2) + jnp.sum(jnp.diff(x) ** 4)
        return jo.minimize(chain, np.zeros(n), lower=t[1], upper=t[2]).x[np.array([0, n // 2, n - 1])]

    t, solve = np.array([2.0, -0.83, 1.07]), jax.jit(solve)
    expected = [central_difference(lambda h, e=e: solve(t + h * e), 0.0, 1e-5) for e in np.eye(3)]
    np.testing.assert_allclose(mode(solve)(t), np.transpose(expected), atol=1e-5)


@pytest.mark.parametrize("n", [2, 80])
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_singular_system_gives_nan(n, mode):
    solve = lambda t: jo.minimize(lambda x: (x.sum() - t) ** 2, np.zeros(n)).x.sum()
    np.testing.assert_allclose(solve(1.0), 1.0)
    assert np.isnan(mode(solve)(1.0))


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_failed_solve_gives_nan_and_spares_its_neighbours(mode):
    well = lambda x, a: jnp.exp(x) - a * x
    slopes = np.array([2.0, -1.0, 4.0])
    np.testing.assert_allclose(
        jax.vmap(mode(lambda a: jo.minimize(well, 0.0, args=(a,)).x))(slopes), [0.5, np.nan, 0.25]
    )
    many = mode(lambda a: jo.minimize_many(well, [0.0], each=a).x)(slopes)
    np.testing.assert_allclose(np.diag(many), [0.5, np.nan, 0.25])


@pytest.mark.parametrize(
    "method",
    [jo.heavy_ball(0.1, 0.5), jo.gradient_descent(), jo.bfgs(), jo.lbfgs(), jo.newton(), jo.lbfgsb(-1, 0.6)],
)
def test_unrolled_derivatives_of_a_few_steps(method):
    def solve(t):
        options = dict(args=(t * THETA,), max_steps=3, derivative="unrolled")
        return jo.minimize(fun, jnp.array([t / 3, -0.4]), method, **options).x.sum()

    np.testing.assert_allclose(jax.grad(solve)(1.1), central_difference(solve, 1.1), rtol=1e-5)


@pytest.mark.parametrize("method", [None, jo.sgd(0.2), jo.newton()])
def test_unrolled_derivatives_of_a_converged_solve(method):
    solve = lambda theta: jo.minimize(fun, [0, 0], method, args=(theta,), derivative="unrolled").x
    np.testing.assert_allclose(jax.jacrev(solve)(THETA), jax.jacobian(answer)(THETA), atol=1e-5)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.grad])
def test_derivatives_through_simulate(mode):
    def error(t):
        problem = jo.problems.least_squares(ref.TINY_X, t[0] * ref.TINY_Y)
        options = dict(steps=75, runs=300, record=4, x_star=ref.TINY_STAR)
        return jo.simulate(problem, jo.adam(t[1]), t[2:], **options)["error"].mean.sum()

    t = np.array([1.1, 0.05, 0.0, 0.1])
    expected = [central_difference(lambda h, e=e: error(t + h * e), 0.0) for e in np.eye(4)]
    np.testing.assert_allclose(mode(error)(t), expected, rtol=1e-5)


def test_reverse_mode_memory_grows_as_the_root_of_the_steps():
    def memory(steps):
        final = lambda rate: jo.simulate(ref.tiny(), jo.sgd(rate), [0, 0], steps=steps, runs=128).final.sum()
        return jax.jit(jax.grad(final)).lower(0.01).compile().memory_analysis().temp_size_in_bytes

    assert memory(10**6) < 11 * memory(10**4)


@pytest.mark.parametrize("count", [4, 301])
def test_gradient_through_many_solves(count):
    slopes = np.linspace(1, 5, count)
    total = lambda a: jo.minimize_many(lambda x, a: jnp.exp(x) - a * x, [0.0], each=a).x.sum()
    np.testing.assert_allclose(jax.grad(total)(slopes), 1 / slopes)

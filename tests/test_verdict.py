"""Success is true: on generated problems, and on the shapes that mislead a test of the gradient."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris

import jaxopt2 as jo
from jaxopt2.core.widen import widely
from jaxopt2.descent.loop import Solver
from tests import generated


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("family", generated.FAMILIES)
def test_the_default_is_right_on_generated_problems(family, dtype):
    score = generated.score(family, 5, 60, dtype)
    assert not score.false_successes.any() and not score.false_failures.any()


@pytest.mark.parametrize(
    ("method", "family", "dtype", "interface"),
    [
        *zip(
            generated.METHODS,
            itertools.cycle(["logistic", "separated", "peak"]),
            itertools.cycle([np.float32, np.float64]),
            itertools.cycle(["eager", "jit", "vmap", "many"]),
        )
    ],
)
def test_no_method_has_a_false_success(method, family, dtype, interface):
    assert not generated.score(
        family, 4, 12, dtype, generated.METHODS[method], interface
    ).false_successes.any()


@pytest.mark.parametrize("family", ["linear", "separated"])
def test_without_the_hessians_matrix(family):
    score = generated.score(family, 70, 2, np.float32)
    assert not score.false_successes.any() and not score.false_failures.any()


@pytest.mark.parametrize(("size", "count", "seed"), [(70, 4, 1), (20, 50, 2), (4, 40, 7)])
def test_asymptotes_that_are_hard_to_see(size, count, seed):
    assert not generated.score("separated", size, count, np.float64, seed=seed).false_successes.any()


def test_a_plain_minimum_needs_no_review(monkeypatch):
    monkeypatch.setattr(Solver, "review", None)
    for n in (3, 300):
        fit = jo.minimize(lambda x: jnp.sum(jnp.exp(x) - np.linspace(1, 4, len(x)) * x), np.zeros(n))
        assert fit.success
        assert_allclose(fit.x, np.log(np.linspace(1, 4, n)), atol=2e-5)


@pytest.mark.parametrize("n", [2, 50])
def test_a_huge_entry_does_not_excuse_the_others(n):
    fit = jo.minimize(lambda x: (x[0] - 1e9 - 20) ** 2 + jnp.sum(jnp.cosh(x[1:] - 1)), np.zeros(n))
    assert fit.success
    assert_allclose(fit.x[1:], 1, rtol=1e-4)


@pytest.mark.parametrize(
    "loss", [lambda z, y: jnp.logaddexp(0, z) - y * z, lambda z, y: jax.nn.softplus((1 - 2 * y) * z)]
)
def test_complete_separation_is_unbounded_however_the_loss_rounds(loss):
    sizes, kind = load_iris(return_X_y=True)
    rows = np.random.default_rng(0).integers(150, size=(20, 150))
    each = np.c_[np.ones(150), sizes[:, 2]][rows], 1.0 * (kind == 0)[rows]
    fits = jo.minimize_many(lambda b, data: jnp.sum(loss(data[0] @ b, data[1])), [[0, 0]], each=each)
    assert np.all(fits.status == jo.Status.UNBOUNDED)


def test_a_minimum_that_is_made_of_rounding_is_no_success():
    """These counts are not overdispersed, so the dispersion runs to 0 and the log-gammas cancel."""
    data = sm.datasets.cpunish.load_pandas()
    X, y, gammaln = sm.add_constant(data.exog).values, data.endog.values, jax.scipy.special.gammaln

    def loss(b):
        r, z = jnp.exp(-b[-1]), X @ b[:-1]
        return jnp.sum(
            gammaln(r) - gammaln(y + r) - r * jnp.log(r) - y * z + (r + y) * jnp.log(r + jnp.exp(z))
        )

    assert not jo.minimize_many(loss, np.outer(np.linspace(-4, 2, 24), np.eye(8)[-1])).success.any()


def test_a_saddle_is_left_and_a_level_floor_is_a_minimum():
    saddle = jo.minimize(lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2, [1.0, 0.0])
    assert saddle.success
    assert_allclose(abs(saddle.x), [0, 1], atol=1e-6)
    hinge = jo.minimize(lambda x: jnp.sum(jnp.maximum(x, 0) ** 2), [3.0, 0.5])
    assert hinge.success and hinge.value == 0
    product = jo.minimize(lambda x: (x[0] * x[1] - 2) ** 2, [3.0, 0.5])
    assert product.success
    assert_allclose(product.x.prod(), 2, rtol=1e-6)


def test_float32_that_cannot_be_widened_says_so():
    @jax.custom_jvp
    def on_the_host(x):
        return jax.pure_callback(lambda x: x, x, x, vmap_method="expand_dims")

    on_the_host.defjvps(lambda dx, *_: dx)
    t = np.arange(30.0)
    fit = lambda t: jo.minimize(lambda b: jnp.sum((on_the_host(b)[0] + b[1] * t - np.sin(t)) ** 2), [0, 0])
    assert fit(t).success
    assert fit(t + 3e4).status == jo.Status.UNVERIFIED


def test_the_first_step_ignores_the_origin():
    first = lambda centre: (
        jo.minimize(lambda x: -1 / (1 + (x - centre) ** 2), centre + 0.5, max_steps=1).x - centre
    )
    with jax.enable_x64():
        assert_allclose(first(np.float64(6563)), first(np.float64(0)), rtol=1e-9)


def test_a_rate_that_cannot_converge_is_no_success():
    assert not jo.minimize(lambda x: (x - 1) ** 2, 3.0, jo.sgd(1.0)).success


WIDENED = {
    "scan": lambda x: jax.lax.scan(lambda total, a: (total + a, None), 0.0, x)[0],
    "cond": lambda x: jax.lax.cond(x[0] > 0, jnp.sum, jnp.prod, x),
    "solve": lambda x: jnp.linalg.solve(jnp.eye(2), x).sum(),
    "root": lambda x: jax.lax.custom_root(lambda y: y - x.sum(), 0.0, lambda f, y: -f(y), lambda g, b: b),
    "special": lambda x: x.sum() + 0 * jax.scipy.special.gammainc(x, x).sum() + 0 * x[jnp.argmax(x)],
}


@pytest.mark.parametrize("name", WIDENED)
def test_widening_keeps_what_float32_loses_under_jit_and_vmap(name):
    small = jax.jit(lambda x: widely(lambda _: WIDENED[name](x) - x[0], 1e-7))
    found = jax.vmap(small)(jnp.array([[1e8, 1.0], [1e9, 2.0]]))
    assert found.dtype == np.float32
    assert_allclose(found, [1, 2])


def test_widening_keeps_random_draws():
    draw = lambda _: jax.random.normal(jax.random.key(0), (3,)) + jax.random.gamma(jax.random.key(1), 2.0)
    assert_allclose(widely(draw, 1e-7), draw(None), rtol=1e-5)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt2 as jo

pytestmark = pytest.mark.usefixtures("x64")
well = lambda x, a=2.0: jnp.exp(x) - a * x
SOLVERS = [
    lambda f, **k: jo.scalar.bisection(f, -1, 3, **k),
    lambda f, **k: jo.scalar.secant(f, 0.5, 1, **k),
    lambda f, **k: jo.scalar.newton(f, 1, **k),
]


def test_errors_fall_as_the_theory_says():
    errors = lambda fit: abs(np.asarray(fit.history.x) - np.log(2))
    newton, secant = (
        errors(jo.scalar.newton(well, 1, history=True)),
        errors(jo.scalar.secant(well, 0, 1, history=True)),
    )
    np.testing.assert_allclose(newton[:4], [0.30685, 0.042612, 8.9512e-4, 4.0050e-7], rtol=1e-4)
    np.testing.assert_allclose(
        secant[:7], [0.69315, 0.30685, 0.11117, 0.016454, 9.3422e-4, 7.7059e-6, 3.5990e-9], rtol=1e-4
    )
    bisection = errors(jo.scalar.bisection(well, 0, 1, history=True))
    assert np.all(bisection <= 0.5 ** np.arange(len(bisection)) + 1e-16)


@pytest.mark.parametrize("solve", SOLVERS)
def test_batched_values_and_derivatives(solve):
    root, a = lambda a: solve(well, args=(a,)).x, np.array([1.0, 2, 5])
    np.testing.assert_allclose(jax.jit(jax.vmap(root))(a), np.log(a), atol=1e-14)
    np.testing.assert_allclose(jax.vmap(jax.grad(root))(a), 1 / a)
    np.testing.assert_allclose(jax.vmap(jax.hessian(root))(a), -1 / a**2)
    assert np.isnan(jax.grad(root)(-1.0))


@pytest.mark.parametrize("solve", SOLVERS)
@pytest.mark.parametrize(
    ("fun", "best"), [(lambda x: 1e-30 * well(x), np.log(2)), (lambda x: 1e9 + x**4, 0), (jnp.cosh, 0)]
)
def test_scale_flatness_and_zero(solve, fun, best):
    fit = solve(fun)
    assert fit.success and fit.x == pytest.approx(best, abs=1e-9) and fit.value == pytest.approx(fun(best))


@pytest.mark.parametrize(
    ("fit", "status"),
    [
        (lambda: jo.scalar.bisection(well, 1, 2), "BAD_BRACKET"),
        (lambda: jo.scalar.bisection(jnp.cos, -1, 1), "BAD_BRACKET"),
        (lambda: jo.scalar.bisection(lambda x: jnp.log(abs(x - 0.1) + 1e-300), -1, 1), "UNBOUNDED"),
        (lambda: jo.scalar.bisection(jnp.cos, 4, 0), "CONVERGED"),
        (lambda: jo.scalar.secant(jnp.cos, 0.1, 0.2), "NOT_A_MINIMUM"),
        (lambda: jo.scalar.newton(lambda x: x**3, 1), "NOT_A_MINIMUM"),
        (lambda: jo.scalar.newton(lambda x: jnp.exp(-x), 0), "MAX_STEPS"),
        (lambda: jo.scalar.newton(lambda x: x - jnp.log(x), -1), "NON_FINITE"),
    ],
)
def test_statuses(fit, status):
    assert jo.Status(int(fit().status)).name == status

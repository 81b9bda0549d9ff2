"""`scipy.optimize.minimize` with our methods, against scipy's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import Bounds, OptimizeResult, OptimizeWarning, minimize, rosen, rosen_der

import jaxopt2 as jo

X0, METHOD, rosenbrock = [-1.2, 1.0, 0.3], jo.interop.scipy_method(), jo.problems.rosenbrock


def test_the_result_is_scipys_in_float64():
    fit = minimize(
        rosenbrock, X0, method=jo.interop.scipy_method(jo.newton()), tol=1e-10, options={"return_all": True}
    )
    assert isinstance(fit, OptimizeResult) and fit.success is True and fit.status == 0
    assert type(fit.x) is np.ndarray and fit.x.dtype == np.float64 and abs(rosen_der(fit.x)).max() <= 1e-10
    assert fit.fun == pytest.approx(rosen(fit.x)) and fit.nfev > fit.nit == len(fit.allvecs) - 1
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    "bounds",
    [
        [(None, 0.5), (0.3, None), (-1, 1)],
        Bounds(-2, 0.5),
        Bounds([0, 0, 0.1], [2, 2, 0.1]),
        [(-2, 0.5)],
        np.tile([0, 0.5], (3, 1)),
        jnp.tile(jnp.array([0, 0.5]), (3, 1)),
        [(np.array([0.0]), np.array([0.5]))] * 3,
        [(jnp.zeros(()), None), (None, jnp.array(0.25)), (0, 1)],
    ],
)
def test_bounds(bounds):
    expected = minimize(rosen, X0, jac=rosen_der, bounds=bounds, method="L-BFGS-B", tol=1e-14)
    np.testing.assert_allclose(
        minimize(rosenbrock, X0, bounds=bounds, method=METHOD).x, expected.x, atol=1e-6
    )


def test_args_and_every_kind_of_jac():
    fun = lambda x, centre, power: jnp.sum((x - centre) ** power, keepdims=True)
    scalar = lambda *inputs: fun(*inputs)[0]
    for function, jac in [
        (fun, None),
        (fun, "2-point"),
        (scalar, jax.grad(scalar)),
        (jax.value_and_grad(scalar), True),
    ]:
        fit = minimize(function, [0, 0], args=(np.array([0.1, 2]), 2), jac=jac, method=METHOD)
        np.testing.assert_allclose(fit.x, [0.1, 2], rtol=1e-10)


def test_a_jax_start_is_solved_in_float64():
    fit = minimize(lambda x: jnp.sum((x - 0.1) ** 2), jnp.zeros(2), method=METHOD)
    assert fit.x.dtype == np.float64 and abs(fit.x - 0.1).max() < 1e-12


def test_a_bound_method_as_jac():
    class Model:
        def __call__(self, x):
            return jnp.sum((x - 3) ** 2)

        def derivative(self, x):
            return 2 * (x - 3)

    model = Model()
    np.testing.assert_allclose(minimize(model, [0.0], jac=model.derivative, method=METHOD).x, 3)


@pytest.mark.filterwarnings("error::scipy.optimize.OptimizeWarning")
def test_maxfun_is_tested_after_each_iteration():
    fit = minimize(rosenbrock, X0, method=METHOD, options={"maxfun": 10})
    assert (fit.success, fit.status) == (False, 1) and fit.nfev >= 10 and "maxfun" in fit.message
    assert minimize(rosenbrock, X0, method=METHOD, options={"maxiter": fit.nit - 1}).nfev < 10
    assert minimize(rosenbrock, X0, method=METHOD, options={"maxfun": 15000}).success


def test_callbacks_and_budgets():
    points = []
    fit = minimize(
        rosenbrock, X0, method=METHOD, callback=lambda x: points.append(x) or True, options={"maxiter": 4}
    )
    assert (fit.success, fit.status, fit.nit, len(points)) == (False, 1, 4, 4)
    np.testing.assert_array_equal(points[-1], fit.x)

    def stop_below_one(intermediate_result):
        if intermediate_result.fun < 1:
            raise StopIteration

    fit = minimize(rosenbrock, X0, method=METHOD, callback=stop_below_one)
    assert (fit.success, fit.status) == (False, 99) and 1e-3 < fit.fun < 1


def test_what_cannot_be_honoured_is_named():
    with pytest.raises(ValueError, match="constraints"):
        minimize(rosenbrock, X0, method=METHOD, constraints={"type": "eq", "fun": sum})
    with pytest.raises(ValueError, match="bounds"):
        minimize(rosenbrock, X0, method=METHOD, bounds=[(0, 1)] * 2)
    with pytest.raises(ValueError, match="cannot honour"):
        minimize(rosenbrock, X0, method=jo.interop.scipy_method(jo.bfgs()), bounds=[(0, 1)] * 3)
    with pytest.raises(TypeError, match="fun cannot be evaluated"):
        minimize(lambda x: np.linalg.norm(x), X0, method=METHOD)
    with pytest.warns(OptimizeWarning, match="ftol"):
        minimize(rosenbrock, X0, method=METHOD, options={"ftol": 1})

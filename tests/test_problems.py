import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special

import jaxopt2 as jo

COLUMNS = {"size": [0.5, -1.0, 2.0], "rooms": [1, 2, 3], "new": [True, False, True]}
X = np.array(list(COLUMNS.values()), float).T
Y = np.array([1.0, 0.0, 1.0])
B = np.array([0.3, -0.2, 0.1])


@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (jo.problems.least_squares, lambda z: (z - Y) ** 2),
        (jo.problems.logistic, lambda z: np.log1p(np.exp(z)) - Y * z),
        (jo.problems.poisson, lambda z: np.exp(z) - Y * z),
    ],
)
def test_values(make, loss, x64):
    weights, offset = [1, 0, 3], np.array([0.1, 0.2, -0.3])
    expected = np.average(loss(X @ B + offset), weights=weights) + 0.25 * B @ B
    assert make(X, Y, 0.5, weights=weights, offset=offset)(B) == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("z", [-800.0, -50.0, 0.0, 50.0, 800.0])
def test_logistic_derivatives_keep_their_relative_accuracy(z, x64):
    problem = jo.problems.logistic([[1.0]], [1])
    np.testing.assert_allclose(jax.grad(problem)(jnp.array([z])), -special.expit(-z), rtol=1e-13)
    assert np.isfinite(jax.hessian(problem)(jnp.array([z])))


@pytest.mark.parametrize(
    ("features", "labels"),
    [
        (X.tolist(), [1, 0, 1]),
        (list(X), (True, False, True)),
        (pd.DataFrame(COLUMNS), pd.Series([True, False, True], index=[5, 6, 7])),
        (pd.DataFrame(COLUMNS).convert_dtypes(), pd.DataFrame({"y": [1, 0, 1]})),
        (pl.DataFrame(COLUMNS), pl.Series([True, False, True])),
    ],
)
def test_data_as_users_hold_it(features, labels):
    expected = jo.problems.logistic(X, Y)(B)
    assert jo.problems.logistic(features, labels)(B.tolist()) == expected
    if not isinstance(features, list) or isinstance(features[0], list):
        own = jo.FiniteSum(
            lambda b, row: jax.nn.softplus(row[0] @ b) - row[1].sum() * row[0] @ b, (features, labels)
        )
        assert own(B) == pytest.approx(expected)


def test_data_are_arguments_of_compiled_code():
    assert not jax.make_jaxpr(lambda problem, b: problem(b))(jo.FiniteSum(jnp.dot, X), B).consts


def test_data_are_copied():
    data = np.ones(64, np.float32)
    problem = jo.FiniteSum(jnp.multiply, data)
    data[:] = 0
    assert problem(1.0) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jo.FiniteSum(jnp.dot, (X, Y[:2])), r"data\[0\] has 3, data\[1\] has 2"),
        (lambda: jo.FiniteSum(jnp.dot, ()), "data is empty"),
        (lambda: jo.FiniteSum(jnp.dot, []), "data is empty"),
        (lambda: jo.FiniteSum(jnp.dot, {"x": X, "scale": 2.0}), "scale.*leading axis"),
        (lambda: jo.FiniteSum(jnp.dot, [1.0, np.inf]), "data must be finite"),
        (lambda: jo.FiniteSum(jnp.dot, jnp.array([1.0, np.nan])), "data must be finite"),
        (lambda: jo.FiniteSum(jnp.dot, [1e300]), "finite in float32"),
        (lambda: jo.FiniteSum(jnp.dot, [2**40]), "too large for int32"),
        (lambda: jo.FiniteSum(jnp.dot, np.broadcast_to(1.0, 2**31)), r"data must have fewer than 2\*\*31"),
        (lambda: jo.FiniteSum("mse", X), "loss must be callable"),
        (lambda: jo.FiniteSum(jnp.dot, X, weights=[1, -1, 1]), "weights must be non-negative"),
        (lambda: jo.FiniteSum(jnp.dot, X, weights=[0, 0, 0]), "weights must not all be zero"),
        (lambda: jo.FiniteSum(jnp.dot, X, weights=[1, 1]), "weights has 2"),
        (lambda: jo.problems.logistic(X, [1, -1, 1]), "y must be 0 or 1"),
        (lambda: jo.problems.poisson(X, [1, -1, 1]), "y must be non-negative"),
        (lambda: jo.problems.least_squares(X[0], Y), "X must be a matrix"),
        (lambda: jo.problems.least_squares([[1, 2], [3]], [1, 2]), "X must be a rectangular"),
        (lambda: jo.problems.least_squares(X, Y, l2=-1), "l2"),
        (lambda: jo.problems.least_squares(X, Y, offset=[1.0]), "offset has 1"),
    ],
)
def test_bad_data_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_problem_takes_a_series_and_averages_bools():
    problem = jo.problems.least_squares([[1, 0], [1, 1]], [1, 3])
    assert problem(pd.Series([1.0, 1.0], ["a", "b"])) == 0.5
    assert jo.FiniteSum(lambda cut, row: jax.nn.relu(row) > cut, np.arange(40.0))(9) == 0.75

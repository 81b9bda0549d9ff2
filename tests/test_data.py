"""Data as users hold them are right or refused by name, through every way in."""

import decimal
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from jax.experimental import sparse
from numpy.testing import assert_allclose

import jaxopt2 as jo
from tests.references import TINY_STAR, TINY_X, TINY_Y, tiny

spread = lambda m, rows: jnp.mean((m - rows) ** 2)
# Each finds the mean of all the entries.
WAYS_IN = {
    "data": lambda v: jo.minimize(jo.FiniteSum(spread, v), 0.0).x,
    "args": lambda v: jo.minimize(spread, 0.0, args=(v,)).x,
    "args of scalar": lambda v: jo.scalar.newton(spread, 0.0, args=(v,)).x,
    "each": lambda v: jo.minimize_many(spread, [0.0], each=v).x.mean(),
    "X": lambda v: jo.problems.least_squares(v, [1, 2]).data[0].mean(),
    "starts": lambda v: jo.minimize_many(jnp.sum, v, max_steps=0).x.mean(),
    "x0": lambda v: jo.minimize(jnp.sum, v, max_steps=0).x.mean(),
}
every_way_in = pytest.mark.parametrize("way", WAYS_IN)
DAYS = np.array(["2020-01-01", "2020-01-02"], "datetime64[us]")
beside = lambda frame, odd: frame({"b": [1.0, 2], "odd": odd})


@every_way_in
@pytest.mark.parametrize(
    "table",
    [
        beside(pd.DataFrame, ["02139", "10001"]),
        beside(pd.DataFrame, pd.Series(["1", 2], dtype=object)),
        beside(pd.DataFrame, pd.Categorical([10, 20])),
        beside(pd.DataFrame, pd.array([1, None], "Float64")),
        beside(pd.DataFrame, pd.array([True, None])),
        beside(pd.DataFrame, [1, np.nan]),
        beside(pd.DataFrame, pd.DatetimeIndex(DAYS, tz="UTC")),
        beside(pd.DataFrame, DAYS - DAYS[0]),
        beside(pl.DataFrame, DAYS),
        beside(pl.DataFrame, DAYS.astype("datetime64[D]")),
        beside(pl.DataFrame, [1, None]),
        beside(pl.DataFrame, ["1", "2"]),
        beside(pl.DataFrame, pl.Series(["1", "2"], dtype=pl.Categorical)),
        beside(pd.DataFrame, [2**24, 2**24 + 1]),
        beside(pl.DataFrame, [2**60, 2**60 + 1]),
        pd.Series(pd.Categorical([10, 20]), name="odd"),
        pl.Series("odd", ["1", "2"]),
    ],
    ids=lambda table: (
        f"{type(table).__module__[:6]} {(table['odd'] if hasattr(table, 'columns') else table).dtype}"
    ),
)
def test_a_column_that_holds_no_quantity_is_named(way, table):
    with pytest.raises((ValueError, TypeError), match=f"{way.split()[0]}.*column 'odd'"):
        WAYS_IN[way](table)


@every_way_in
@pytest.mark.parametrize(
    ("value", "word"),
    [
        (np.ma.masked_equal([[1.0], [-9999]], -9999), "mask"),
        (np.array([["1"], ["2"]]), "text"),
        (np.array([["1"], [2]], object), "text"),
        ([[1.0], [None]], "missing"),
        (DAYS[:, None], "dates"),
        (np.zeros(2, [("a", float), ("b", int)]), "structured"),
        (scipy.sparse.csr_array(np.eye(2)), "sparse"),
    ],
)
def test_arrays_that_would_be_misread_are_named(way, value, word):
    with pytest.raises((ValueError, TypeError), match=f"{way.split()[0]}.*{word}"):
        WAYS_IN[way](value)


@every_way_in
@pytest.mark.parametrize(
    "value",
    [
        np.ma.masked_equal([[1.0, 0], [2, 5]], -9999),
        np.array([[1, False], [decimal.Decimal(2), 5.0]], object),
        pd.DataFrame([[1, 0.0], [2, 5]], columns=["twice", "twice"]),
        pd.DataFrame({"a": [1, 2], "b": [0, 5]}).convert_dtypes(),
        pl.DataFrame({"a": [True, False], "b": [2, 5]}),
        [(1, 0), (2, 5)],
    ],
    ids=["no mask", "objects", "one label", "nullable", "bools", "tuples"],
)
def test_harmless_forms_are_right(way, value):
    assert WAYS_IN[way](value) == pytest.approx(2)


@every_way_in
@pytest.mark.parametrize("hold", [np.array, list, pd.DataFrame, lambda v: np.array(v, "uint64")])
def test_large_integers_do_not_wrap(way, hold):
    cents = hold([[3_000_000_000], [7_000_000_000]])
    if way in ("X", "starts", "x0"):
        assert WAYS_IN[way](cents) == pytest.approx(5e9)
    else:
        with pytest.raises(ValueError, match=f"{way.split()[0]}.* too large"):
            WAYS_IN[way](cents)
    with jax.enable_x64():
        assert WAYS_IN[way](cents) == pytest.approx(5e9)


def test_one_large_integer_in_args():
    for large in (5_000_000_000, np.int64(5_000_000_000)):
        with pytest.raises(ValueError, match="args"):
            WAYS_IN["args"](large)


def test_ids_are_kept_apart_and_prices_are_rounded():
    ids, prices = 2**24 + np.arange(6), np.array([1e6, 3e9, 3e9 + 1, 9e9]).astype(int)
    np.testing.assert_array_equal(jo.FiniteSum(spread, {"id": ids}).data["id"], ids)
    for merged in (np.c_[np.ones(6), ids], jnp.c_[np.ones(6, int), ids]):
        with pytest.raises(ValueError, match=r"X \(column 1\) has values that float32 would merge"):
            jo.problems.least_squares(merged, np.ones(6))
    for column in (2.0**24 + np.arange(10**5), 1.7e9 + 0.5 + np.arange(100)):
        with pytest.raises(ValueError, match="data has values that float32 would merge"):
            jo.FiniteSum(spread, column)
    assert_allclose(jo.problems.least_squares(prices[:, None], prices).data[1], prices)


@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_jax_sparse_matrices_are_refused_as_rows_and_pass_as_args(kind):
    matrix = kind.fromdense(jnp.asarray(TINY_X))
    for way in ("data", "each", "X", "x0"):
        with pytest.raises(TypeError, match=f"{way} is sparse"):
            WAYS_IN[way](matrix)
    fit = jo.minimize(lambda b, X: jnp.sum((X @ b - TINY_Y) ** 2), [0, 0], args=(matrix,))
    assert_allclose(fit.x, TINY_STAR, rtol=1e-4)


def test_nan_in_a_plain_array_of_args_is_the_functions_to_handle():
    fun = lambda m, y: jnp.sum(jnp.where(jnp.isnan(y), 0, m - jnp.nan_to_num(y)) ** 2)
    assert jo.minimize(fun, 0.0, args=(np.array([1, np.nan, 3]),)).x == pytest.approx(2)


def test_a_list_with_a_traced_entry_is_one_array():
    def run(a):
        runs = jo.simulate(tiny(), jo.sgd(0.0), [a, 0.0], steps=1, runs=1, x_star=[0, a])
        fit = jo.minimize(lambda x, c: jnp.sum((x - c) ** 2), [a, 0.0], args=([a, 1],), upper=[a + 1, 5])
        return runs["error"].mean[-1] + fit.x[0] + jo.FiniteSum(spread, [a, 0.0])(0.0)

    assert_allclose(jax.jit(jax.value_and_grad(run))(2.0), (8 + 2 + 2, 8 + 1 + 2), rtol=1e-5)
    assert run(jnp.float32(2)) == pytest.approx(12)


@pytest.mark.parametrize(
    "fetch", [jax.device_get, lambda problem: pickle.loads(pickle.dumps(jax.device_get(problem)))]
)
def test_a_problem_fetched_to_the_host(fetch):
    def results(problem):
        x = jo.minimize(problem, [0, 0]).x
        runs = jo.simulate(
            problem, jo.svrg(problem, 0.05), [0, 0], steps=9, runs=2, metrics={"loss": problem}
        )
        inferred = jo.inference.standard_errors(problem, x), jo.theory.constants(problem, x).L
        return (
            x,
            problem(x),
            problem.gradient(x),
            runs["loss"].mean,
            jo.minimize_many(problem, np.eye(2)).x,
            inferred,
        )

    problem = jo.problems.least_squares(TINY_X, TINY_Y, weights=[1, 2, 3, 4])
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), results(fetch(problem)), results(problem))

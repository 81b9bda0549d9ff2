import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy import stats

import jaxopt2 as jo
from jaxopt2.sampling.bits import U32, Words, as_words, below, threefry
from jaxopt2.sampling.draws import Draws
from jaxopt2.sampling.schemes import SCHEMES

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
word = st.integers(0, 2**32 - 1)


def many(runs, n, steps, **options):
    return np.asarray(
        jax.vmap(lambda run: jo.sampling.indices(7, run, n, steps, **options))(jnp.arange(runs))
    )


def is_uniform(values, cells):
    return 1e-4 < stats.chisquare(np.bincount(values.ravel(), minlength=cells)).pvalue < 1 - 1e-4


@quick
@given(word, word, word, word)
def test_threefry_is_jaxs(a, b, c, d):
    expected = threefry_2x32((U32(a), U32(b)), np.array([c, d], U32))
    np.testing.assert_array_equal(threefry(Words(U32(a), U32(b)), U32(c), U32(d)), expected)


@quick
@given(word, word, st.integers(1, 2**31 - 1))
def test_below_is_an_exact_64_bit_product(high, low, n):
    whole, fraction = below(Words(np.array([high], U32), np.array([low], U32)), n)
    assert (whole[0], fraction[0]) == divmod((high * 2**32 + low) * n >> 32, 2**32)


def test_iid_is_uniform_and_independent_between_runs_steps_and_slots():
    index = many(600, 7, 200, batch_size=2)
    assert is_uniform(index, 7)
    assert is_uniform(7 * index[::2] + index[1::2], 49)
    assert is_uniform(7 * index[:, ::2] + index[:, 1::2], 49)
    assert is_uniform(7 * index[..., 0] + index[..., 1], 49)


def test_iid_has_no_modulo_bias_at_huge_n():
    index = many(1, 3 * 2**29, 300_000)
    assert is_uniform(index // 2**29, 3)
    assert is_uniform(index % 3, 3)


@pytest.mark.parametrize("n", [1, 2, 5, 16, 17, 100, 257, 10_007])
def test_shuffle_permutes_each_epoch_and_drops_no_row(n):
    epochs = many(2, n, n, batch_size=3, sampling="shuffle").reshape(6, n)
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(n), (6, 1)))
    assert n < 16 or len(np.unique(epochs, axis=0)) == 6


def test_small_shuffles_reach_every_permutation_equally():
    number = {order: i for i, order in enumerate(itertools.permutations(range(5)))}
    orders = many(300, 5, 500, sampling="shuffle").reshape(-1, 5)
    assert is_uniform(np.array([number[tuple(order)] for order in orders.tolist()]), 120)


@pytest.mark.parametrize("n", [11, 17, 50, 259])
def test_pairs_of_shuffled_positions_are_uniform(n):
    width = int(n**0.5) + 1
    index = many(1000, n, 400, batch_size=width + 1, sampling="subset")
    for other in (1, width):
        first, gap = index[..., 0], (index[..., other] - index[..., 0]) % n
        assert gap.min() > 0
        assert is_uniform(first * (n - 1) + gap - 1, n * (n - 1))


@pytest.mark.parametrize(("n", "batch"), [(10, 3), (3, 10), (1_000_003, 1024), (2**31 - 1, 1023)])
def test_positions_do_not_wrap_at_32_bits(n, batch):
    steps = np.array([0, 1, 2**22, 2**22 + 1, 2**31 - 2])
    draws = Draws.of(as_words(0), jnp.zeros(1, U32), batch).at(jnp.asarray(steps))
    expected = (steps[:, None] * batch + np.arange(batch)) % n
    np.testing.assert_array_equal(SCHEMES["cyclic"].indices(draws, n), expected)
    iid = SCHEMES["iid"].indices(draws, n)
    assert not np.array_equal(iid[0], iid[2])


def test_every_kind_of_key_agrees_and_big_seeds_differ():
    draw = lambda key: jo.sampling.indices(key, 3, 1000, 20).tolist()
    assert (
        draw(5)
        == draw(np.int64(5))
        == draw(jnp.int32(5))
        == draw(jax.random.key(5))
        == draw(jax.random.PRNGKey(5))
    )
    assert draw(2**32) != draw(0)


@quick
@given(st.lists(st.sampled_from([1e-3, 0.5, 1.0, 1.0, 1.5, 2.0, 7.3, 1e3]), min_size=1, max_size=12))
def test_alias_table_has_the_exact_probabilities(weights):
    table, n = jo.sampling.importance(weights), len(weights)
    keep = np.asarray(table.keep) / 2**32
    mass = keep + np.bincount(np.asarray(table.alias, int), 1 - keep, minlength=n)
    np.testing.assert_allclose(mass / n, np.divide(weights, sum(weights)), rtol=1e-6, atol=1e-9)


def test_importance_draws_in_proportion_also_when_traced():
    weights = jnp.array([1.0, 2, 3, 10])
    draw = lambda w: jo.sampling.indices(0, 0, 4, 100_000, sampling=jo.sampling.importance(w))
    assert stats.chisquare(np.bincount(draw(weights).ravel()), 100_000 * np.array(weights) / 16).pvalue > 1e-4
    np.testing.assert_array_equal(jax.jit(draw)(weights), draw(weights))

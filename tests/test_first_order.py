import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt2 as jo
from tests.references import A_START, A, descend

PAIRS = {
    "sgd": (jo.sgd, optax.sgd),
    "heavy_ball": (lambda a: jo.heavy_ball(a, 0.9), lambda a: optax.sgd(a, 0.9)),
    "nesterov": (lambda a: jo.nesterov(a, 0.9), lambda a: optax.sgd(a, 0.9, nesterov=True)),
    "adagrad": (jo.adagrad, optax.adagrad),
    "rmsprop": (jo.rmsprop, optax.rmsprop),
    "rmsprop, eps outside": tuple(
        lambda a, m=m: m.rmsprop(a, eps=0.1, eps_in_sqrt=False) for m in (jo, optax)
    ),
    "adam": (jo.adam, optax.adam),
}


def quadratic(x):
    return x @ A @ x / 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("heavy_ball", (-1.0893700420, -0.1479528565)),
        ("nesterov", (-0.4405789128, 0.1859781896)),
        ("adagrad", (0.7933182299, -1.5252584129)),
        ("rmsprop", (0.3137036065, -0.6053673973)),
        ("adam", (0.5093732520, -1.0245769329)),
    ],
)
def test_tenth_iterate(name, expected, x64):
    params, state = descend(PAIRS[name][0](0.1), quadratic, A_START, 10)
    np.testing.assert_allclose(jo.iterate(state, params), expected, atol=1e-9)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("rate", [0.1, optax.cosine_decay_schedule(0.1, 30), jo.schedules.power(0.2, 2, 0.7)])
def test_matches_optax(name, rate, x64):
    ours, theirs = (descend(make(rate), quadratic, A_START, 20)[0] for make in PAIRS[name])
    np.testing.assert_allclose(ours, theirs, rtol=1e-10)


def test_general_form_follows_its_definition(x64):
    a, beta, gamma = 0.1, 0.7, 0.4
    x, d, squares, D = A_START, np.zeros(2), np.full(2, 0.5), np.ones(2)
    for _ in range(10):
        G = A @ (x + gamma * d)
        squares, before = squares + G**2, D
        D = np.sqrt(squares)
        d = -a * G / D + beta * before / D * d
        x = x + d
    params, state = descend(jo.adaptive(a, beta, gamma, initial_squares=0.5, eps=0.0), quadratic, A_START, 10)
    np.testing.assert_allclose(jo.iterate(state, params), x, rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "numbers"), dict(sgd=0, heavy_ball=100, nesterov=202, adagrad=100, adam=201).items()
)
def test_unused_terms_hold_no_state(name, numbers):
    assert sum(leaf.size for leaf in jax.tree.leaves(PAIRS[name][0](0.1).init(jnp.zeros(100)))) == numbers


def test_adam_has_a_finite_derivative_at_a_zero_gradient():
    assert np.isfinite(
        jax.grad(lambda x: descend(jo.adam(0.1), quadratic, x, 3)[0].sum())(jnp.zeros(2))
    ).all()


@pytest.mark.parametrize("start", [0, 3, 9, 10, 20])
def test_averaged_reports_the_mean_of_the_inner_iterates(start, x64):
    inner = jo.nesterov(0.1, 0.5)
    path = [jo.iterate(*descend(inner, quadratic, A_START, t)[::-1]) for t in range(min(start + 1, 10), 11)]
    params, state = descend(jo.averaged(inner, start), quadratic, A_START, 10)
    np.testing.assert_allclose(jo.iterate(state, params), np.mean(path, axis=0), rtol=1e-12)


def test_a_float32_average_does_not_stall():
    optimizer = jo.averaged(jo.sgd(1.0))
    state = optimizer.init(jnp.float32(100))._replace(updates=jnp.int32(10**8))
    step = lambda _, state: optimizer.update(jnp.float32(0), state, jnp.float32(101))[1]
    state = jax.lax.fori_loop(0, 10**6, step, state)
    assert jo.iterate(state, jnp.float32(101)) == pytest.approx(100 + 1 / 101, abs=2e-5)


def test_iterate_leaves_masked_parameters_alone():
    optimizer = optax.partition({"a": jo.averaged(jo.sgd(0.25)), "b": jo.sgd(0.25)}, {"u": "a", "v": "b"})
    params, state = descend(
        optimizer, lambda p: p["u"] ** 2 + p["v"] ** 2, dict.fromkeys("uv", jnp.array(4.0)), 2
    )
    assert jo.iterate(state, params) == {"u": 1.5, "v": 1.0}


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: jo.sgd(-1.0), "learning_rate"),
        (lambda: jo.sgd(np.nan), "learning_rate"),
        (lambda: jo.sgd("fast"), "learning_rate"),
        (lambda: jo.sgd([0.1, 0.2]), "learning_rate"),
        (lambda: jo.heavy_ball(0.1, 1.0), "momentum"),
        (lambda: jo.adam(0.1, b2=1.5), "b2"),
        (lambda: jo.averaged(jo.sgd), "optimizer"),
        (lambda: jo.averaged(jo.sgd(0.1), -1), "start"),
        (lambda: jo.schedules.harmonic(1.0, 0), "b must"),
    ],
)
def test_bad_hyper_parameters_are_named(make, name):
    with pytest.raises((ValueError, TypeError), match=name):
        make()


def test_an_eager_update_takes_a_whole_model_as_params():
    grads, model = {"w": jnp.ones(2), "activation": None}, {"w": jnp.zeros(2), "activation": jnp.tanh}
    updates, _ = jo.sgd(0.5).update(grads, jo.sgd(0.5).init(grads), model)
    assert updates["w"].tolist() == [-0.5, -0.5]

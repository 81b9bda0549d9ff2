"""What every optimiser promises. A new one joins `FACTORIES`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as orbax
import pytest
from flax import serialization

import jaxopt2 as jo
from tests.references import descend

# name: (factory of one numeric hyper-parameter, a value that works on `bowl`)
FACTORIES = {
    "sgd": (jo.sgd, 0.1),
    "heavy_ball": (lambda rate: jo.heavy_ball(rate, 0.5), 0.1),
    "nesterov": (lambda rate: jo.nesterov(rate, 0.5), 0.1),
    "momentum": (lambda rate: jo.momentum(jo.schedules.power(rate, 1, 0.1), 0.5, 0.2), 0.1),
    "adagrad": (jo.adagrad, 1.0),
    "rmsprop": (lambda rate: jo.rmsprop(jo.schedules.harmonic(rate, 5)), 1.0),
    "adam": (jo.adam, 0.1),
    "adaptive": (lambda rate: jo.adaptive(rate, 0.5, 0.5), 0.5),
    "averaged": (lambda rate: jo.averaged(jo.sgd(rate), start=100), 0.1),
    "gradient_descent": (lambda c2: jo.gradient_descent(line_search=jo.line_search.wolfe(c2=c2)), 0.9),
    "newton": (lambda step: jo.newton(line_search=jo.line_search.fixed(step)), 1.0),
    "newton_cg": (lambda step: jo.newton_cg(line_search=jo.line_search.halving(step)), 1.0),
    "bfgs": (lambda c2: jo.bfgs(line_search=jo.line_search.wolfe(c2=c2), value_fn=bowl), 0.9),
    "lbfgs": (lambda c2: jo.lbfgs(line_search=jo.line_search.wolfe(c2=c2)), 0.9),
    "lbfgsb": (lambda upper: jo.lbfgsb(-5, upper), 6.0),
    "proximal_gradient": (lambda upper: jo.proximal_gradient(jo.prox.box(-5, upper)), 6.0),
    "proximal_gradient, fixed": (
        lambda rate: jo.proximal_gradient(jo.prox.l1(1e-3), False, learning_rate=rate),
        0.1,
    ),
    "proximal_point": (jo.proximal_point, 1.0),
    "implicit_sgd": (jo.implicit_sgd, 1.0),
    "svrg": (lambda rate: jo.svrg(jo.FiniteSum(bowl, [0.0]), rate), 0.1),
}
every_optimizer = pytest.mark.parametrize(("factory", "setting"), FACTORIES.values(), ids=FACTORIES)


def start(dtype=jnp.float32):
    return {"w": jnp.array([[2, -1], [0.5, 0]], dtype), "b": jnp.array(-1, dtype), "frozen": None}


def bowl(params, row=None):
    w, b = params["w"], params["b"]
    return jnp.sum((w - 1) ** 2) + (b - w[0, 0]) ** 2 / 2


def one_update(optimizer, params, state=None):
    value, grads = jax.value_and_grad(bowl)(params)
    state = optimizer.init(params) if state is None else state
    return optimizer.update(grads, state, params, value=value, value_fn=bowl, unknown_keyword=1)


@every_optimizer
def test_converges_on_a_pytree_with_none(factory, setting):
    params, state = descend(factory(setting), bowl, start(), 300)
    chex.assert_trees_all_close(jo.iterate(state, params), jax.tree.map(jnp.ones_like, params), atol=0.02)


@every_optimizer
def test_is_an_optax_transformation_and_an_argument_of_jit(factory, setting):
    optimizer = factory(setting)
    assert isinstance(optimizer, optax.GradientTransformationExtraArgs)
    traced = jax.jit(one_update)(jax.tree.map(lambda a: a, optimizer), start())
    chex.assert_trees_all_close(traced[0], one_update(optimizer, start())[0], rtol=1e-4, atol=1e-6)
    assert jax.tree.structure(optimizer) == jax.tree.structure(factory(setting / 2))


@every_optimizer
def test_vmaps_over_starts_and_hyper_parameters(factory, setting):
    run = lambda setting, shift: descend(
        factory(setting), bowl, jax.tree.map(lambda a: a + shift, start()), 2
    )[0]
    settings, shifts = jnp.array([setting, setting / 2]), jnp.array([0.0, 0.25])
    second = jax.tree.map(lambda a: a[1], jax.jit(jax.vmap(run))(settings, shifts))
    chex.assert_trees_all_close(second, run(settings[1], shifts[1]), rtol=1e-4, atol=1e-5)


@every_optimizer
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
def test_keeps_dtypes(factory, setting, dtype, x64):
    optimizer, params = factory(jnp.float64(setting)), start(dtype)
    updates, state = jax.eval_shape(functools.partial(one_update, optimizer), params)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, optimizer.init(params))
    assert all(leaf.size for leaf in jax.tree.leaves(state))


@every_optimizer
def test_works_in_chain_and_inject_hyperparams(factory, setting):
    def reported(optimizer):
        params, state = descend(optimizer, bowl, start(), 3)
        return jo.iterate(state, params)

    injected = optax.inject_hyperparams(lambda setting: factory(setting))(setting)
    wrapped = reported(optax.chain(optax.clip(100.0), injected))
    chex.assert_trees_all_close(wrapped, reported(factory(setting)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("factory", [jo.sgd, jo.adagrad, jo.rmsprop, jo.adam])
def test_defaults_may_arrive_as_tracers(factory):
    injected = descend(optax.inject_hyperparams(factory)(learning_rate=0.1), bowl, start(), 3)[0]
    np.testing.assert_allclose(injected["w"], descend(factory(0.1), bowl, start(), 3)[0]["w"], rtol=1e-4)


@every_optimizer
def test_state_round_trips_through_flax_and_orbax(factory, setting, tmp_path):
    optimizer = factory(setting)
    _, state = descend(optimizer, bowl, start(), 3)
    saved, blank = {"state": state, "params": start()}, {"state": optimizer.init(start()), "params": start()}
    chex.assert_trees_all_equal(
        serialization.from_bytes(blank, serialization.to_bytes(saved)), saved, strict=True
    )
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
        checkpointer.wait_until_finished()
        chex.assert_trees_all_equal(checkpointer.restore(tmp_path / "saved", blank), saved, strict=True)


@every_optimizer
def test_half_precision_trains(factory, setting):
    params = start(jnp.float16) | {"b": jnp.array(-1, jnp.bfloat16)}
    trained, state = descend(factory(setting), bowl, params, 300)
    chex.assert_trees_all_equal_dtypes(trained, params, jo.iterate(state, trained))
    assert bowl(jo.iterate(state, trained)) < 0.002 * bowl(params)

"""Compiled code is never reused for a computation that has changed."""

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt2 as jo
from jaxopt2.descent.line_search import Halving


def with_slope(k, kind="jvp"):
    """The identity, with derivative k."""
    if kind == "vjp":
        f = jax.custom_vjp(lambda a: 1.0 * a)
        f.defvjp(lambda a: (f(a), None), lambda _, g: (k * g,))
        return f
    f = jax.custom_jvp(lambda a: 1.0 * a)
    f.defjvps(lambda da, *_: k * da)
    return f


def integral_of(f):
    """a²/2, with derivative f(a)."""
    half_square = jax.custom_jvp(lambda a: a * a / 2)
    half_square.defjvp(lambda a, da: (half_square(*a), f(*a) * da[0]))
    return half_square


def one_step(loss, optimizer=None, x0=0.0, **options):
    return jo.simulate(jo.FiniteSum(loss, [1.0]), optimizer or jo.sgd(1.0), x0, steps=1, runs=1, **options)


solved = lambda g: lambda a: jo.minimize(lambda x, a: (x - g(a)) ** 2, 0.0, args=(a,)).x
scanned = lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=1)[0]
newton_step = jo.newton(line_search=jo.line_search.fixed(1.0))
# Each gives k.
USES = {
    "closure": lambda f: jax.grad(lambda a: jo.minimize(lambda x: (x - f(a)) ** 2, 0.0).x)(1.0),
    "args": lambda f: jax.grad(solved(f))(1.0),
    "scalar": lambda f: jax.grad(lambda a: jo.scalar.newton(lambda x: (x - f(a)) ** 2, 0.0).x)(1.0),
    "jit": lambda f: -one_step(jax.jit(lambda x, row: f(x) * row)).final[0],
    "scan": lambda f: -one_step(lambda x, row: scanned(f)(x) * row).final[0],
    "checkpoint": lambda f: -one_step(lambda x, row: jax.checkpoint(f)(x) * row).final[0],
    "metric": lambda f: jax.grad(lambda x: one_step(jnp.multiply, x0=x, metrics={"f": f})["f"].mean[0])(1.0),
    "schedule": lambda f: -jax.grad(lambda a: one_step(jnp.multiply, jo.sgd(lambda _: f(a))).final[0])(1.0),
    "problem": lambda f: jax.grad(lambda y: jo.FiniteSum(lambda x, row: x * f(row), y)(1.0))(jnp.ones(1))[0],
    "prox": lambda f: jax.grad(
        lambda a: jo.minimize(jnp.square, 0.0, jo.proximal_gradient(lambda v, _: 0 * v + f(a))).x
    )(1.0),
    "second order": lambda f: -1 / (one_step(lambda x, _: integral_of(f)(x), newton_step, 1.0).final[0] - 1),
    "second order in args": lambda f: jax.grad(jax.grad(solved(integral_of(f))))(1.0),
}


@pytest.mark.parametrize("use", USES)
def test_a_changed_derivative_rule_is_never_missed(use):
    assert_allclose([USES[use](with_slope(k)) for k in (2.0, 3.0)], [2, 3], rtol=1e-5)


@pytest.mark.parametrize("use", ["jit", "scan", "metric", "problem"])
def test_a_changed_reverse_rule_is_never_missed(use):
    assert_allclose([USES[use](with_slope(k, "vjp")) for k in (2.0, 3.0)], [2, 3], rtol=1e-5)


@pytest.mark.parametrize("unused", [0, 4])
def test_a_rule_that_asks_which_arguments_move(unused):
    def loss_with(k):
        def rule(x, dx):
            is_alone = isinstance(dx[1], jax.custom_derivatives.SymbolicZero)
            return x[0] * x[1], k * x[1] * dx[0] if is_alone else x[0] * dx[1]

        f = jax.custom_jvp(lambda a, b, *_: a * b)
        f.defjvp(rule, symbolic_zeros=True)
        return lambda x, row: f(x, row, *[row] * unused)

    assert [one_step(loss_with(k)).final[0] for k in (2.0, 3.0)] == [-2, -3]


def test_a_rule_that_changed_after_its_call_does_not_serve_another():
    def scaled(box):
        f = jax.custom_vjp(lambda a: 1.0 * a)
        f.defvjp(lambda a: (a, None), lambda _, g: (box[0] * g,))
        return jo.FiniteSum(lambda x, row: f(x) * row, [1.0])

    assert jo.simulate(scaled(box := [7.0]), jo.sgd(1.0), 0.0, steps=1, runs=1).final[0] == -7
    box[0] = 8.0
    assert jo.simulate(scaled([7.0]), jo.sgd(1.0), 0.0, steps=1, runs=2).final[0] == -7


def test_unchanged_rules_do_not_recompile(compilations):
    fun = lambda a: jnp.sum(jax.nn.relu(a) + jax.nn.softplus(a) + integral_of(with_slope(2.0))(a))
    slope = jax.grad(solved(fun))
    calls = lambda a: (slope(a), one_step(lambda x, row: fun(x * row), jo.averaged(optax.adam(0.1)), a))
    calls(1.0)
    compilations.clear()
    calls(2.0)
    assert not compilations


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap], ids=["eager", "vmap"])
def test_a_changed_jax_setting_is_never_missed(transform):
    noise = lambda: jax.random.normal(jax.random.key(0), (2,))
    for setting in (True, False):
        with jax.threefry_partitionable(setting):
            solve = transform(lambda x0: jo.minimize(lambda x: jnp.sum((x - noise()) ** 2), x0).x)
            assert_allclose(solve(jnp.zeros((1, 2)))[0], noise(), rtol=1e-5)
            assert_allclose(one_step(lambda x, _: -x @ noise(), x0=[0, 0]).final[0], noise(), rtol=1e-5)


def test_a_users_step_rule_is_never_stale():
    class Own(Halving):
        def first(self, suggested):
            return length

    method = jo.gradient_descent(line_search=Own(1.0, None))
    solve = lambda x0: jo.minimize(jnp.square, x0, method, max_steps=1).x
    for length in (0.1, 0.2):
        one = jnp.ones(())
        found = [
            solve(one),
            jax.vmap(solve)(one[None])[0],
            jo.minimize_many(jnp.square, [1.0], method, max_steps=1).x[0],
            1 + method.update(2 * one, method.init(one), one, value_fn=jnp.square)[0],
            one_step(lambda x, _: x * x, method, 1.0).final[0],
        ]
        assert_allclose(found, 1 - 2 * length, rtol=1e-5)


def test_a_users_prox_and_reported_point_are_never_stale():
    class Pin(jo.prox.Prox):
        def apply(self, v, step, layout):
            return jnp.full_like(v, place)

    class Shifted(optax.EmptyState):
        def iterate(self, params):
            return params + place

    still = optax.GradientTransformation(lambda _: Shifted(), lambda g, state, _: (0 * g, state))
    for place in (1.0, 2.0):
        assert jo.minimize(jnp.square, 0.0, jo.proximal_gradient(Pin())).x == place
        assert one_step(jnp.multiply, still).final[0] == place


def test_a_changed_batching_rule_is_never_missed():
    for k in (2.0, 3.0):
        f = jax.custom_batching.custom_vmap(lambda a: a)
        f.def_vmap(lambda size, batched, a, k=k: (k * a, True))
        assert one_step(jnp.multiply, metrics={"f": f})["f"].mean[-1] == -k

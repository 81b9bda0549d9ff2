"""First-order `update` beside optax's, which is the same arithmetic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt2 as jo
from benchmarks.wide import Race


def running_mean():
    """What an optax user would chain on for Polyak's average."""

    def update(updates, state, params):
        count, mean = state[0] + 1, state[1]
        return updates, (count, jax.tree.map(lambda m, x, u: m + (x + u - m) / count, mean, params, updates))

    return optax.GradientTransformation(lambda params: (jnp.int32(0), jax.tree.map(jnp.copy, params)), update)


PAIRS = {
    "sgd": (jo.sgd(0.01), optax.sgd(0.01)),
    "heavy_ball": (jo.heavy_ball(0.01, 0.9), optax.sgd(0.01, 0.9)),
    "nesterov": (jo.nesterov(0.01, 0.9), optax.sgd(0.01, 0.9, nesterov=True)),
    "adagrad": (jo.adagrad(0.01), optax.adagrad(0.01)),
    "rmsprop": (jo.rmsprop(0.01), optax.rmsprop(0.01)),
    "adam": (jo.adam(0.01), optax.adam(0.01)),
    "averaged sgd": (jo.averaged(jo.sgd(0.01)), optax.chain(optax.sgd(0.01), running_mean())),
}


def model(width, seed):
    rng = np.random.default_rng(seed)
    layer = lambda: {
        "w": jnp.asarray(rng.normal(size=(width, width))),
        "b": jnp.asarray(rng.normal(size=width)),
    }
    return [layer() for _ in range(3)]


def step(optimizer, grads, carry):
    updates, state = optimizer.update(grads, carry[1], carry[0])
    return optax.apply_updates(carry[0], updates), state


def stepping(optimizer, interface, width):
    """A call that takes the next steps, and returns part of where the first call ended."""
    params, grads, function = model(width, 0), model(width, 1), functools.partial(step, optimizer)
    if interface == "vmap":
        params, grads = jax.tree.map(lambda a: jnp.stack([a] * 100), (params, grads))
        function = jax.vmap(function)
    elif interface == "loop":  # the gradient of ‖x − target‖² / 2, so that each step needs the one before
        one = lambda target, carry: step(optimizer, optax.tree.sub(carry[0], target), carry)
        function = lambda target, carry: jax.lax.fori_loop(0, 100, lambda _, c: one(target, c), carry)
    function = function if interface == "eager" else jax.jit(function, donate_argnums=1)
    carry, seen = [params, (jax.vmap(optimizer.init) if interface == "vmap" else optimizer.init)(params)], []

    def call():
        carry[:] = jax.block_until_ready(function(grads, tuple(carry)))
        seen[:] = seen or [np.array(carry[0][0]["b"])]
        return seen[0]

    return call


def contest(optimizers, interface, width):
    ours, theirs = (stepping(optimizer, interface, width) for optimizer in optimizers)
    error = lambda output: np.abs(output - theirs()).max() / 1e-4
    return [Race(interface, "10⁷" if width > 1000 else "918", {"ours": ours, "optax": theirs}, error)]


def jobs():
    sizes = [("eager", 17), ("loop", 17), ("vmap", 17), ("jit", 1825)]
    for name, optimizers in PAIRS.items():
        for interface, width in sizes:
            yield f"update, {name}", functools.partial(contest, optimizers, interface, width)

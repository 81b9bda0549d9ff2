"""`simulate` and `sweep` beside optax under vmap(scan), with its indices drawn beforehand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt2 as jo
from benchmarks.wide import Race

RATE = 0.02


def softmax_problem(features, classes):
    rng = np.random.default_rng(features)
    X = rng.normal(size=(7000, features))
    labels = np.argmax(X @ rng.normal(size=(features, classes)) + 2 * rng.gumbel(size=(7000, classes)), 1)
    loss = lambda w, row: optax.softmax_cross_entropy(row[0] @ w, row[1])
    return jo.FiniteSum(loss, (X, np.eye(classes)[labels])), jnp.zeros((features, classes))


def optax_runs(problem, make, x0, steps, runs, batch):
    def one(rate, key):
        optimizer = make(rate)

        def step(carry, index):
            rows = jax.tree.map(lambda a: a[index], problem.data)
            loss = lambda w: jax.vmap(problem.loss, (None, 0))(w, rows).mean()
            updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0], value_fn=loss)
            return (carry[0] + updates, state), None

        return jax.lax.scan(
            step, (x0, optimizer.init(x0)), jax.random.randint(key, (steps, batch), 0, problem.n)
        )[0][0]

    return lambda rate: jax.vmap(one, (None, 0))(rate, jax.random.split(jax.random.key(0), runs))


def plain_svrg(problem, rate, epoch):
    """optax has none, so this is what a user would write."""

    def update(grads, state, params, value_fn):
        count, anchor, full = state
        anchor, full = jax.lax.cond(
            count % epoch == 0, lambda: (params, jax.grad(problem)(params)), lambda: (anchor, full)
        )
        return -rate * (grads - jax.grad(value_fn)(anchor) + full), (count + 1, anchor, full)

    return optax.GradientTransformationExtraArgs(lambda params: (0, params, params), update)


def races(name):
    for features, classes, steps, runs, batch in [(4, 3, 1500, 900, 1), (40, 10, 400, 150, 12)]:
        problem, x0 = softmax_problem(features, classes)
        ours, theirs = {
            "svrg": (lambda rate: jo.svrg(problem, rate, 2000), lambda rate: plain_svrg(problem, rate, 2000)),
            "adam": (jo.adam, optax.adam),
        }.get(name, (jo.sgd, optax.sgd))
        size, options = f"{x0.size} × {runs}", dict(steps=steps, runs=runs, batch_size=batch, progress=False)
        peer, rate = optax_runs(problem, theirs, x0, steps, runs, batch), RATE
        run = lambda rate: jo.simulate(problem, ours(rate), x0, **options).final
        if name == "sweep":
            peer, rate = jax.vmap(peer), jnp.geomspace(RATE / 4, RATE, 3)
            run = lambda rate: jo.sweep(problem, ours, {"learning_rate": rate}, x0, **options).final
        for interface, call in {"eager": run, "jit": jax.jit(run)}.items():
            calls = {
                "ours": functools.partial(call, rate),
                "optax": functools.partial(jax.jit(lambda r: peer(r)), rate),
            }
            losses = lambda finals: jax.lax.map(problem, finals.reshape(-1, *x0.shape)[-64:])
            error = lambda finals: (
                abs(losses(finals).mean() - losses(calls["optax"]()).mean()) / losses(finals).std()
            )
            yield Race(interface, size, calls, error)


def jobs():
    yield from ((f"simulate, {name}", functools.partial(races, name)) for name in ("sgd", "adam", "svrg"))
    yield "sweep, sgd", functools.partial(races, "sweep")

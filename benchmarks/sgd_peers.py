"""What a user would write instead of jaxopt2.simulate, on logistic regression."""

import functools

import jax
import numba
import numpy as np
import optax


def logistic_loss(w, row):
    x, y = row
    z = x @ w
    return jax.nn.softplus(z) - y * z


def _step(loss, opt, data, carry, index):
    w, state = carry
    rows = jax.tree.map(lambda a: a[index], data)
    grads = jax.grad(lambda w: jax.vmap(loss, (None, 0))(w, rows).mean())(w)
    updates, state = opt.update(grads, state, w)
    return (optax.apply_updates(w, updates), state), None


def optax_ensemble(loss, data, opt, w0, steps, runs, batch, predrawn):
    """vmap(scan) over optax; indices drawn inside the loop, or all before it."""
    n = len(jax.tree.leaves(data)[0])

    def one_run(data, key):
        step = functools.partial(_step, loss, opt, data)
        if predrawn:
            xs = jax.random.randint(key, (steps, batch), 0, n)
            body = step
        else:
            xs = jax.random.split(key, steps)
            body = lambda carry, k: step(carry, jax.random.randint(k, (batch,), 0, n))
        return jax.lax.scan(body, (w0, opt.init(w0)), xs)[0][0]

    program = jax.jit(jax.vmap(one_run, (None, 0)))
    data, keys = jax.device_put(data), jax.random.split(jax.random.key(1), runs)
    return lambda: program(data, keys)


@numba.njit(parallel=True, fastmath=True)
def numba_ensemble(X, y, w0, step, steps, runs, batch):
    """Hand-derived gradient, an inline xorshift generator, every core."""
    n, p = X.shape
    out = np.empty((runs, p), np.float32)
    for run in numba.prange(runs):
        s = np.uint64(run + 1) * np.uint64(0x9E3779B97F4A7C15)
        w, g = w0.copy(), np.zeros(p, np.float32)
        for _ in range(steps):
            for _ in range(batch):
                s ^= s << np.uint64(13)
                s ^= s >> np.uint64(7)
                s ^= s << np.uint64(17)
                i = ((s >> np.uint64(32)) * np.uint64(n)) >> np.uint64(32)
                z = np.float32(0)
                for j in range(p):
                    z += X[i, j] * w[j]
                r = np.float32(1) / (np.float32(1) + np.exp(-z)) - y[i]
                for j in range(p):
                    g[j] += r * X[i, j]
            for j in range(p):
                w[j] -= step / np.float32(batch) * g[j]
                g[j] = 0
        out[run] = w
    return out

"""Small problems with known answers, and plain NumPy oracles."""

import jax
import numpy as np
import optax

import jaxopt2 as jo

# A straight line through four points.
TINY_X = np.array([[1.0, -1], [1, 0], [1, 1], [1, 2]])
TINY_Y = np.array([0.0, 1, 1, 3])
TINY_STAR = np.array([0.8, 0.9])

# The logistic example of Miller's notes.
LOGISTIC_X = np.stack([np.ones(10), [0, 0, 0, 0.1, 0.1, 0.3, 0.3, 0.9, 0.9, 0.9]], axis=1)
LOGISTIC_Y = np.array([0, 0, 1, 0, 1, 1, 1, 0, 1, 1])
LOGISTIC_STAR = np.array([-0.00935985, 1.26282343])
LOGISTIC_START = np.array([-0.2, 1.0])

# f = ½ xᵀAx.
A = np.array([[2.0, 1], [1, 3]])
A_START = np.array([1.0, -2])


def tiny():
    return jo.problems.least_squares(TINY_X, TINY_Y)


def exact_errors(X, y, x0, rate, steps, delta=1.0, probabilities=None):
    """E‖x_t − x*‖² of SGD on least squares for t = 0 … steps, by the recursion for its second moments."""
    n = len(y)
    star = np.linalg.lstsq(X, y)[0]
    hessians, noise = 2 * X[:, :, None] * X[:, None, :], 2 * (X @ star - y)[:, None] * X
    factors = np.full(n, 1 / n) if probabilities is None else 1 / (n**2 * probabilities)
    H, mean = hessians.mean(0), x0 - star
    S = np.outer(mean, mean)
    errors = [np.trace(S)]
    for t in range(steps):
        alpha = rate(t) if callable(rate) else rate
        V = -H @ S @ H
        for Hi, c, factor in zip(hessians, noise, factors):
            cross = np.outer(Hi @ mean, c)
            V = V + factor * (Hi @ S @ Hi + cross + cross.T + np.outer(c, c))
        contraction = np.eye(len(H)) - alpha * H
        mean, S = contraction @ mean, contraction @ S @ contraction + alpha**2 * delta * V
        errors.append(np.trace(S))
    return np.array(errors)


def descend(optimizer, fun, params, steps):
    """A hand-written training loop. Returns the last params and state."""
    optimizer = optax.with_extra_args_support(optimizer)

    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(fun)(params)
        updates, state = optimizer.update(grads, state, params, value=value, grad=grads, value_fn=fun)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[0]

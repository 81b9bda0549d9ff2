"""Objectives of any size n, each as (function, a start)."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt2 as jo


def rosenbrock(n):
    return jo.problems.rosenbrock, np.resize([-1.2, 1.0], n)


def logistic(n):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(max(5 * n, 50), n)) * np.linspace(1, 4, n) / np.sqrt(n)
    signs = jnp.asarray(np.sign(X @ rng.normal(size=n) + 2 * rng.logistic(size=len(X)))[:, None] * X)
    return lambda b: jnp.sum(jax.nn.softplus(-signs @ b)) + 0.1 * b @ b, np.zeros(n)


def denoise(n):
    """Smoothed total variation."""
    signal = jnp.asarray(np.sin(np.arange(n) / 7) + np.random.default_rng(n).normal(size=n) / 2)
    return lambda x: jnp.sum((x - signal) ** 2) + jnp.sum(jnp.sqrt(0.01 + jnp.diff(x) ** 2)), np.zeros(n)


def quartic(n):
    """A chain of stiffening springs."""
    rest = jnp.asarray(np.random.default_rng(n).uniform(-1, 1, n))
    return lambda x: jnp.sum((x - rest) ** 2 + (x - rest) ** 4) + 5 * jnp.sum(jnp.diff(x) ** 2), np.full(
        n, 2.0
    )


def logistic_data(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = (rng.standard_normal((n, p)) / np.sqrt(p)).astype("float32")
    y = (rng.random(n) < 1 / (1 + np.exp(-X @ rng.standard_normal(p)))).astype("float32")
    return X, y

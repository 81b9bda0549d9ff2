"""Test functions."""

import jax.numpy as jnp

from jaxopt2.core.tree import Array


def rosenbrock(x: Array) -> Array:
    """Σ 100(x_{i+1} − x_i²)² + (1 − x_i)², with its minimum 0 at (1, …, 1).

    >>> round(float(jo.problems.rosenbrock([-1.2, 1.0])), 1)
    24.2
    """
    x = jnp.asarray(x)
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

"""Find the lowest of many wells by solving from thousands of starts at once."""

import jax.numpy as jnp
import numpy as np

import jaxopt2 as jo


def rastrigin(x):
    return jnp.sum(x**2 + 10 * (1 - jnp.cos(2 * jnp.pi * x)))


fits = jo.minimize_many(rastrigin, np.random.default_rng(0).uniform(-5, 5, (4096, 3)))
print(fits)
print(f"{len(np.unique(np.round(fits.x), axis=0))} different wells; the lowest:")
print(fits.best)

"""Learn one ridge penalty per feature, by differentiating the validation loss through the inner fit."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt2 as jo

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
truth = np.array([2.0, -1.5, 1.0, 0, 0, 0, 0, 0, 0, 0])


def sample(n):
    X = rng.normal(size=(n, len(truth)))
    return jo.problems.least_squares(X, X @ truth + 2 * rng.normal(size=n))


train, validation, test = sample(25), sample(300), sample(10_000)


def fit(log_penalties):
    return jo.minimize(lambda b: train(b) + jnp.exp(log_penalties) @ b**2, np.zeros(len(truth))).x


start = np.full(len(truth), -2.0)
learnt = jo.minimize(lambda p: validation(fit(p)), start, lower=-6, upper=6, tol=1e-5)
print(learnt.message)
print("penalties:", np.exp(learnt.x).round(3))
print(f"test loss: {test(fit(start)):.3f} with one penalty, {test(fit(learnt.x)):.3f} with the learnt ones")

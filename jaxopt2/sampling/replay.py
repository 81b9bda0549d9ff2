"""The draws of one run of an ensemble, for replaying it in a plain loop."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt2.core import checks, settings
from jaxopt2.core.tree import Array, is_key
from jaxopt2.sampling.bits import U32, as_key, as_words
from jaxopt2.sampling.draws import Draws, Purpose, personalised, stream
from jaxopt2.sampling.schemes import Scheme, as_scheme


def _run_number(run: Any) -> Array:
    return jnp.asarray(run if isinstance(run, jax.core.Tracer) else checks.count("run", run, minimum=0), U32)


def _draws(key: Any, run: Any, steps: int, batch_size: int) -> Draws:
    draws = Draws.of(as_words(key), _run_number(run)[None], checks.count("batch_size", batch_size))
    return draws.at(jnp.arange(checks.count("steps", steps)))


@functools.partial(jax.jit, static_argnums=2)
def _indices(scheme: Scheme, draws: Draws, n: int) -> Array:
    return jnp.broadcast_to(scheme.indices(draws, n), draws.shape).astype(jnp.int32)


@settings.own()
def indices(key: Any, run: int, n: int, steps: int, batch_size: int = 1, sampling: Any = "iid") -> jax.Array:
    """The rows that run number `run` sees in `jo.simulate`, with shape (steps, batch_size).

    >>> jo.sampling.indices(0, run=0, n=3, steps=2, batch_size=2, sampling="cyclic").tolist()
    [[0, 1], [2, 0]]
    """
    n, draws = checks.count("n", n), _draws(key, run, steps, batch_size)
    return _indices(as_scheme(sampling, n, draws.batch_size), draws, n)


@settings.own()
def keys(key: Any, run: int, steps: int, batch_size: int = 1) -> jax.Array:
    """The keys that a run hands to a stochastic loss or to a stream's `draw`, with shape (steps, batch_size).

    >>> jo.sampling.keys(0, run=5, steps=10).shape
    (10, 1)
    """
    return _draws(key, run, steps, batch_size).keys()


def start_key(key: Any, run: int) -> jax.Array:
    """The key from which `jo.PerRun` draws a run's start.

    >>> jax.random.normal(jo.sampling.start_key(0, run=5), (2,)).shape
    (2,)
    """
    return as_key(stream(as_words(key), _run_number(run), Purpose.START))


def optimizer_key(key: Any, run: int, own: Any) -> jax.Array:
    """What a run uses in place of the key `own`, or that seed's, if its optimiser stores or draws from it in `init`.

    >>> noisy = lambda key: optax.noisy_sgd(0.1, key=key)
    >>> runs = jo.simulate(jo.FiniteSum(lambda x, row: x * row, [0.0]), noisy(3), 0.0, steps=1, runs=8)
    >>> replay = noisy(jo.sampling.optimizer_key(0, run=5, own=3))
    >>> bool(jnp.isclose(replay.update(jnp.zeros(()), replay.init(0.0))[0], runs.final[5]))
    True
    """
    own = jax.random.key(int(own)) if isinstance(own, numbers.Integral) else own
    if not (hasattr(own, "dtype") and (is_key(own) or (own.dtype == U32 and own.ndim))):
        raise TypeError(f"own must be an int or a JAX key, got {own!r}")
    return personalised(own, as_words(key), _run_number(run))

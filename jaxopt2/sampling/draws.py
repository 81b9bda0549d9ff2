"""Where each run's randomness comes from."""

import enum

import jax
import jax.numpy as jnp

from jaxopt2.core.node import Node, static
from jaxopt2.core.tree import Array, is_key
from jaxopt2.sampling.bits import U32, Words, as_key, threefry


class Purpose(enum.IntEnum):
    """The independent streams of one run. The numbers are part of what a key means: never change them."""

    INDICES = 0
    NOISE = 1
    START = 2
    FRESH = 3  # a new key, to measure what was tuned on the old one
    OPTIMIZER = 4


def stream(key: Words, run: Array, purpose: Purpose) -> Words:
    return threefry(key, run, U32(purpose))


def personalised(own: Array, key: Words, run: Array) -> Array:
    """An optimiser's `own` keys, typed or raw, made the run's. Keys that differed still do."""
    if not is_key(own):
        return jax.random.key_data(personalised(jax.random.wrap_key_data(own), key, run))
    high, low = stream(key, run, Purpose.OPTIMIZER)
    mixed = jax.vmap(lambda own: jax.random.fold_in(jax.random.fold_in(own, high), low))(own.ravel())
    return mixed.reshape(own.shape)


class Draws(Node):
    """Every (step, run, slot in the batch) of some steps and runs.

    Runs and slots share one flat axis, which vectorises however small the batch is.
    """

    index_key: Words
    noise_key: Words
    slot: Array
    step: Array
    batch_size: int = static()

    @classmethod
    def of(cls, key: Words, runs: Array, batch_size: int) -> "Draws":
        """The draws of step 0."""
        run, slot = jnp.divmod(jnp.arange(len(runs) * batch_size, dtype=U32), U32(batch_size))
        keys = stream(key, runs[run], Purpose.INDICES), stream(key, runs[run], Purpose.NOISE)
        return cls(*keys, slot, jnp.zeros((1, 1), U32), batch_size)

    def at(self, steps: Array) -> "Draws":
        return self.replace(step=steps.astype(U32)[:, None])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.step), len(self.slot)

    def bits(self) -> Words:
        return threefry(self.index_key, self.step, self.slot)

    def keys(self) -> jax.Array:
        return as_key(threefry(self.noise_key, self.step, self.slot))

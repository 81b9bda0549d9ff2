"""Counter-based random bits: each draw is a pure function of a key and two counters."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core.tree import Array, is_key

U32 = np.uint32
ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


class Words(NamedTuple):
    """64 bits as two uint32 arrays."""

    high: Array
    low: Array


@jax.jit
def threefry(key: Words, first: Array, second: Array) -> Words:
    """Threefry-2x32, bit for bit JAX's, but unrolled so that XLA fuses it into one vector loop."""
    schedule = (key.high, key.low, key.high ^ key.low ^ U32(0x1BD11BDA))
    a, b = first.astype(U32) + key.high, second.astype(U32) + key.low
    a, b = jnp.broadcast_arrays(a, b)
    for group in range(1, 6):
        for turn in ROTATIONS[1 - group % 2]:
            a = jax.lax.add(a, b)
            turned = jax.lax.shift_left(b, U32(turn)), jax.lax.shift_right_logical(b, U32(32 - turn))
            b = jax.lax.bitwise_xor(a, jax.lax.bitwise_or(*turned))
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + U32(group))
    return Words(a, b)


def high_product(a: Array, n: int) -> Array:
    """(a · n) >> 32 without 64-bit integers."""
    a_low, a_high, n_low, n_high = a & U32(0xFFFF), a >> U32(16), U32(n & 0xFFFF), U32(n >> 16)
    middle = a_high * n_low + (a_low * n_low >> U32(16))
    return a_high * n_high + (middle >> U32(16)) + ((a_low * n_high + (middle & U32(0xFFFF))) >> U32(16))


def below(bits: Words, n: int) -> tuple[Array, Array]:
    """A uniform integer below n, and 32 more bits: the whole and fractional parts of n · bits / 2⁶⁴."""
    partial = bits.high * U32(n)
    fraction = partial + high_product(bits.low, n)
    return high_product(bits.high, n) + (fraction < partial), fraction


def as_words(key: Any) -> Words:
    """The words of an int seed, a typed JAX key or a raw one. Seed s is `jax.random.key(s)`, all 64 bits."""
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        if not -(2**63) <= int(key) < 2**64:
            raise ValueError(f"key must fit in 64 bits, got {key}")
        return Words(*map(U32, divmod(int(key) % 2**64, 2**32)))
    if isinstance(key, jax.Array | np.ndarray):
        if key.shape == () and is_key(key):
            data = jax.random.key_data(key)
            return Words(*(data if data.shape == (2,) else jax.random.bits(key, (2,), U32)))
        if key.shape == () and jnp.issubdtype(key.dtype, jnp.integer):
            return Words(((key >> 16) >> 16).astype(U32), key.astype(U32))
        if key.shape == (2,) and key.dtype == U32:
            return Words(*key)
    raise TypeError(f"key must be an int or one JAX key, got {key!r}")


def as_key(words: Words) -> Array:
    return jax.random.wrap_key_data(jnp.stack(words, axis=-1), impl="threefry2x32")

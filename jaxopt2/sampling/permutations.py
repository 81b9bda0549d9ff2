"""Random permutations of 0 … n − 1 that are evaluated entry by entry and never stored."""

import math

import jax
import jax.numpy as jnp

from jaxopt2.core.tree import Array
from jaxopt2.sampling.bits import U32, Words, below, threefry

EXACT_UP_TO = 16


def permute(key: Words, position: Array, n: int) -> Array:
    """The entry at `position` of the permutation that `key` picks."""
    position = jnp.broadcast_arrays(position.astype(U32), key.high)[0]
    return _fisher_yates(key, position, n) if n <= EXACT_UP_TO else _feistel(key, position, n)


def _fisher_yates(key: Words, position: Array, n: int) -> Array:
    """Follow one entry through the swaps of an exactly uniform shuffle."""
    for last in range(1, n):
        if last % 4 == 1:  # four swaps use at most 16 of the 64 bits
            bits = threefry(key, U32(last), U32(0))
        other, fraction = below(bits, last + 1)
        bits = Words(fraction, bits.low * U32(last + 1))
        position = jnp.where(position == last, other, jnp.where(position == other, U32(last), position))
    return position


def _feistel(key: Words, position: Array, n: int) -> Array:
    """A Feistel network on a nearly square grid of at least n cells, repeated until it lands below n."""
    width = math.isqrt(n - 1) + 1
    height = -(-n // width)
    rounds = 16 if n < 256 else 8  # a small grid mixes more slowly

    def shuffle(cell: Array) -> Array:
        a, b, a_size, b_size = jax.lax.div(cell, U32(width)), jax.lax.rem(cell, U32(width)), height, width
        for turn in range(rounds):
            noise = _mix(b + key.high + U32(turn * 0x9E3779B9 % 2**32), key.low)
            a = a + ((noise >> U32(16)) * U32(a_size) >> U32(16))
            a, b, a_size, b_size = b, jnp.minimum(a, a - U32(a_size)), b_size, a_size
        return a * U32(width) + b

    if width * height == n:
        return shuffle(position)

    def walk(state: tuple[Array, Array]) -> tuple[Array, Array]:
        cell, first = state
        return jnp.where(first | (cell >= n), shuffle(cell), cell), jnp.array(False)

    return jax.lax.while_loop(lambda s: s[1] | jnp.any(s[0] >= n), walk, (position, jnp.array(True)))[0]


def _mix(x: Array, salt: Array) -> Array:
    """A keyed multiply-xorshift hash whose upper 16 bits are good."""
    x = (x ^ (x >> U32(16))) * U32(0x85EBCA6B) + salt
    return (x ^ (x >> U32(13))) * U32(0xC2B2AE35)

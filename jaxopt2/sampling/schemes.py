"""Sampling schemes: which rows a step sees, and with what weight."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import arrays, checks
from jaxopt2.core.node import Node
from jaxopt2.core.tracing import is_traced
from jaxopt2.core.tree import Array
from jaxopt2.sampling.bits import U32, below, threefry
from jaxopt2.sampling.draws import Draws
from jaxopt2.sampling.permutations import permute


class Scheme(Node):
    def indices(self, draws: Draws, n: int) -> Array:
        """uint32 row numbers that broadcast to `draws.shape`."""
        raise NotImplementedError

    def weight(self, index: Array) -> Array | None:
        """The factor on a row's loss that keeps the gradient unbiased, or None if it is 1."""
        return None


class Independent(Scheme):
    def indices(self, draws: Draws, n: int) -> Array:
        return below(draws.bits(), n)[0]


class Subset(Scheme):
    def indices(self, draws: Draws, n: int) -> Array:
        return permute(threefry(draws.index_key, draws.step, U32(0)), draws.slot, n)


class Shuffle(Scheme):
    def indices(self, draws: Draws, n: int) -> Array:
        epoch, position = _epoch_and_position(draws, n)
        return permute(threefry(draws.index_key, epoch, U32(0)), position, n)


class Cyclic(Scheme):
    def indices(self, draws: Draws, n: int) -> Array:
        return _epoch_and_position(draws, n)[1]


def _epoch_and_position(draws: Draws, n: int) -> tuple[Array, Array]:
    """divmod(step · batch_size + slot, n) by long multiplication, since the product overflows 32 bits."""

    def add(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        rest = a[1] + b[1]
        return a[0] + b[0] + (rest >= n), jnp.where(rest >= n, rest - U32(n), rest)

    total = step = jnp.divmod(draws.step, U32(n))
    for bit in f"{draws.batch_size:b}"[1:]:
        total = add(total, total)
        if bit == "1":
            total = add(total, step)
    return add(total, jnp.divmod(draws.slot, U32(n)))


def gather(array: Array, index: Array) -> Array:
    """`array[index]` for indices known to be in range."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Importance(Scheme):
    """Walker's alias method: pick a cell uniformly, then keep it or take its alias."""

    keep: Array  # the chance of keeping, times 2³²
    alias: Array
    factor: Array  # 1 / (n p_i)

    def indices(self, draws: Draws, n: int) -> Array:
        cell, coin = below(draws.bits(), n)
        return jnp.where(coin < gather(self.keep, cell), cell, gather(self.alias, cell))

    def weight(self, index: Array) -> Array:
        return gather(self.factor, index)


def _alias_table(weights: Any) -> tuple[np.ndarray, np.ndarray]:
    """Sweep the rows above the mean over those below it, by prefix sums."""
    mass = np.asarray(weights, np.float64)
    mass = mass / mass.mean()
    is_heavy = mass >= min(1, mass.max())
    light, heavy = np.flatnonzero(~is_heavy), np.flatnonzero(is_heavy)
    needed = np.concatenate([[0], np.cumsum(1 - mass[light])])
    spare = np.cumsum(mass[heavy] - 1)
    keep, alias = mass.copy(), np.arange(len(mass))
    alias[light] = heavy[np.minimum(np.searchsorted(spare, needed[:-1], "right"), len(heavy) - 1)]
    # A heavy row that has given away more than it had to spare is topped up by the next.
    keep[heavy] = 1 + spare - needed[np.minimum(np.searchsorted(needed, spare), len(light))]
    alias[heavy[:-1]] = heavy[1:]
    return np.clip(keep * 2.0**32, 0, 2**32 - 1).astype(U32), alias.astype(U32)


def importance(weights: Any) -> Importance:
    """Draw row i with probability p_i ∝ `weights[i]`, and divide its gradient by n·p_i to stay unbiased.

    >>> drawn = jo.sampling.indices(0, 0, 2, 1000, sampling=jo.sampling.importance([1, 9]))
    >>> bool(0.85 < drawn.mean() < 0.95)
    True
    """
    weights = arrays.as_vector("weights", weights)
    arrays.row_count({"weights": weights})
    arrays.require("weights", weights, lambda w: w > 0, "positive, or some rows would never be seen")
    if is_traced(weights):
        column = jax.ShapeDtypeStruct(weights.shape, U32)
        table = jax.pure_callback(
            _alias_table, (column, column), jax.lax.stop_gradient(weights), vmap_method="sequential"
        )
    else:
        table = jax.device_put(_alias_table(weights))
    return Importance(table[0], table[1], weights.mean() / weights)


SCHEMES = {"iid": Independent(), "subset": Subset(), "shuffle": Shuffle(), "cyclic": Cyclic()}


def as_scheme(sampling: Any, n: int, batch_size: int) -> Scheme:
    scheme = (
        sampling if isinstance(sampling, Scheme) else SCHEMES[checks.choice("sampling", sampling, SCHEMES)]
    )
    if isinstance(scheme, Importance) and len(scheme.alias) != n:
        raise ValueError(f"sampling has {len(scheme.alias)} importance weights for {n} rows")
    if isinstance(scheme, Subset) and batch_size > n:
        raise ValueError(f"batch_size must be at most the {n} rows to sample a subset, got {batch_size}")
    return scheme

"""A mean over many rows, with only some of them in flight."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxopt2.core import tree
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.problems.base import Batch


def mean_in_chunks(mean: Callable[[Batch], PyTree], whole: Batch, rows: int) -> PyTree:
    """`mean(whole)`, from batches of about `rows` rows.

    A chunk takes its rows equally from as many stretches of the data as there are devices. So if the data are
    sharded, it is sharded alike, and no row leaves its device.
    """
    n = len(jax.tree.leaves(whole.rows)[0])
    stretches = math.gcd(n, jax.device_count())
    chunks, rest = divmod(n // stretches, size := max(rows // stretches, 1))
    if chunks <= 1:
        return mean(whole)
    columns = jax.tree.map(
        lambda a: a.reshape(stretches, n // stretches, *a.shape[1:]), (whole.rows, whole.weights, whole.keys)
    )

    def share(first: Array, count: int) -> PyTree:
        cut = lambda a: jax.lax.dynamic_slice_in_dim(a, first, count, 1).reshape(
            stretches * count, *a.shape[2:]
        )
        return tree.scale(stretches * count / n, mean(Batch(whole.loss, *jax.tree.map(cut, columns))))

    # Derivatives work each chunk out again, and so keep nothing of it.
    chunk = jax.checkpoint(lambda i: share(i * size, size), prevent_cse=False)
    like = jax.eval_shape(chunk, 0)
    total = jax.tree.map(lambda a: jnp.zeros(a.shape, tree.working_dtype(a.dtype)), like)
    total = jax.lax.fori_loop(0, chunks, lambda i, total: tree.add(total, chunk(i)), total)
    if rest:
        total = tree.add(total, share(chunks * size, rest))
    return tree.cast_like(total, like)

"""JAX's settings: those that the library's own arithmetic needs, and a key for those in force."""

import contextlib
from collections.abc import Hashable, Iterator

import jax

from jaxopt2.core import backend
from jaxopt2.core.node import Node, static


@contextlib.contextmanager
def own() -> Iterator[None]:
    """On this thread: products at full precision, and JAX's default modes in place of its debugging ones.

    Custom derivative rules are traced when a program is, so this is where they get their precision.
    """
    with (
        jax.default_matmul_precision(backend.precision()),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
    ):
        yield


class _Token(Node):
    unique: object = static()


@jax.jit
def _new_token() -> _Token:
    return _Token(object())


def key() -> Hashable:
    """Equal as long as JAX itself would reuse compiled code, since `jit` hands back its last trace just then."""
    return _new_token.eval_shape().unique

"""A `jit` for functions of users' code. Its cache is bounded, and keyed on everything that will run."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxopt2.core import settings
from jaxopt2.core.fingerprint import with_constants
from jaxopt2.core.tracing import holds_foreign_code, is_tracing
from jaxopt2.core.tree import PyTree

KEPT = 32  # kinds of argument for each function, whose programs take a megabyte or more each


def code_key(function: Callable[..., PyTree], args: PyTree) -> Hashable:
    """Which code `function(*args)` runs. `function` closes over nothing.

    The arguments' structure says so, unless they hold foreign code, such as a user's subclass of a step rule.
    Then only a trace of the whole does.
    """
    if not holds_foreign_code(args):
        return jax.tree.structure(args)
    return jax.tree.structure(args), with_constants(jax.make_jaxpr(lambda *a: function(*a))(*args)).key


class Jitted:
    """`jax.jit(function)` under the library's own settings. Keyword arguments are static."""

    def __init__(self, function: Callable[..., PyTree]):
        self.function = function
        self._cached = functools.lru_cache(KEPT)(lambda key, **static: self._fresh(**static))

    def _fresh(self, **static: Hashable) -> Any:
        """JAX frees what it has compiled for a function along with the function."""
        return jax.jit(functools.wraps(self.function)(lambda *args: self.function(*args, **static)))

    def _for(self, args: PyTree, static: dict[str, Hashable]) -> Any:
        if is_tracing() and holds_foreign_code(args):  # the caller may go on to differentiate it
            return self._fresh(**static)
        return self._cached(code_key(functools.partial(self.function, **static), args), **static)

    def __call__(self, *args: PyTree, **static: Hashable) -> PyTree:
        with settings.own():
            return self._for(args, static)(*args)

    def eval_shape(self, *args: PyTree, **static: Hashable) -> PyTree:
        with settings.own():
            return self._for(args, static).eval_shape(*args)

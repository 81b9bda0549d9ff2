"""A bounded cache of compiled programs."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax

from jaxopt2.core import settings
from jaxopt2.core.cache import code_key
from jaxopt2.core.tree import PyTree
from jaxopt2.parallel.progress import Pacer


class Program:
    """A compiled function, with what has been learnt about how long its calls take."""

    def __init__(self) -> None:
        self.executable: Any = None
        self.pacer = Pacer()

    @functools.cached_property
    def output(self) -> PyTree:
        """Shapes, dtypes and shardings."""
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding, weak_type=a.weak_type),
            self.executable.out_info,
        )

    @functools.cached_property
    def can_share_cores(self) -> bool:
        """Batched LAPACK calls wait for XLA's thread pool from inside it, so several at once can deadlock."""
        lines = self.executable.as_text().splitlines()
        return not any('target="lapack_' in line and re.search(r"\[\d+,\d+,\d+", line) for line in lines)

    def __call__(self, *args: PyTree) -> PyTree:
        with jax.disable_jit(False):
            return self.executable(*args)


@functools.lru_cache(maxsize=128)
def _program(key: Any) -> Program:
    return Program()


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.shape, leaf.dtype, leaf.sharding
    return jax.typeof(leaf), getattr(leaf, "sharding", None)


def compiled(
    function: Callable[..., PyTree], *args: PyTree, options: dict[str, Any], donate: Any = ()
) -> Program:
    """`function` compiled on this thread, under its JAX settings, for arguments like `args`.

    `function` closes over nothing.
    """
    with settings.own():
        kinds = tuple(map(_kind, jax.tree.leaves(args)))
        program = _program(
            (function, code_key(function, args), kinds, tuple(options.items()), settings.key())
        )
        if program.executable is None:
            fresh = jax.jit(lambda *args: function(*args), donate_argnums=donate)
            program.executable = _compile(fresh.lower(*args), options)
    return program


def _compile(lowered: Any, options: dict[str, Any]) -> Any:
    """The options only tune speed, so any that this jaxlib rejects are left out."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        accepted = {name: value for name, value in options.items() if name not in str(error)}
        if accepted == options:
            raise
    return _compile(lowered, accepted)

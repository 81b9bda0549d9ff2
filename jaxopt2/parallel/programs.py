"""A bounded cache of compiled programs."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax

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

    `function` closes over nothing, and `args` hold no foreign code.
    """
    leaves, structure = jax.tree.flatten(args)
    config: Any = jax.config
    settings = config.jax_enable_x64, config.jax_default_matmul_precision, config.jax_default_device
    kinds = tuple(map(_kind, leaves))
    program = _program((function, tuple(options.items()), structure, kinds, settings))
    if program.executable is None:
        fresh = jax.jit(lambda *args: function(*args), compiler_options=options, donate_argnums=donate)
        with jax.disable_jit(False):
            program.executable = fresh.lower(*args).compile()
    return program

"""A bounded cache of compiled programs."""

import functools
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

    def __call__(self, *args: PyTree) -> PyTree:
        return self.executable(*args)


@functools.lru_cache(maxsize=128)
def _program(key: Any) -> Program:
    return Program()


def compiled(
    function: Callable[..., PyTree], *args: PyTree, options: dict[str, Any], donate: Any = ()
) -> Program:
    """`function` compiled on this thread, under its JAX settings, for arguments like `args`.

    `function` closes over nothing, and `args` hold no foreign code.
    """
    leaves, structure = jax.tree.flatten(args)
    config: Any = jax.config
    settings = config.jax_enable_x64, config.jax_default_matmul_precision, config.jax_default_device
    kinds = tuple((jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves)
    program = _program((function, tuple(options.items()), structure, kinds, settings))
    if program.executable is None:
        fresh = jax.jit(lambda *args: function(*args), compiler_options=options, donate_argnums=donate)
        with jax.disable_jit(False):
            program.executable = fresh.lower(*args).compile()
    return program

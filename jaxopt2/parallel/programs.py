"""A bounded cache of compiled programs."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxopt2.core.tree import PyTree


@functools.lru_cache(maxsize=64)
def _slot(key: Any) -> list[Any]:
    return []


def compiled(
    function: Callable[..., PyTree], options: dict[str, Any], *args: PyTree, donate: Any = ()
) -> Any:
    """`function` compiled on this thread, under its JAX settings, for arguments like `args`.

    `function` closes over nothing, and `args` hold no foreign code.
    """
    leaves, structure = jax.tree.flatten(args)
    config: Any = jax.config
    settings = config.jax_enable_x64, config.jax_default_matmul_precision, config.jax_default_device
    kinds = tuple((jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves)
    slot = _slot((function, tuple(options.items()), structure, kinds, settings))
    if not slot:
        fresh = jax.jit(lambda *args: function(*args), compiler_options=options, donate_argnums=donate)
        with jax.disable_jit(False):
            slot.append(fresh.lower(*args).compile())
    return slot[0]

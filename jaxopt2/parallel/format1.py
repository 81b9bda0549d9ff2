"""Checkpoints of format 1, which orbax wrote."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import conventions, extras
from jaxopt2.core.frozen import Frozen
from jaxopt2.core.tracing import Traced
from jaxopt2.core.tree import PyTree
from jaxopt2.parallel.pieces import Piece
from jaxopt2.schedules import Power

# Fields that our optimisers' states have gained since. Where they are 0, a state means what it did then.
LATER_FIELDS = {
    "AveragedState": ("share",),
    "LookAheadState": ("behind", "pull"),
    "ProximalGradientState": ("aimed", "rounding", "share"),
}


def read(path: Path, index: dict[str, Any]) -> list[Piece]:
    orbax = extras.optional("orbax.checkpoint", "checkpoint")
    pieces = [
        Piece(first, stop, left, [np.empty(shape, jnp.dtype(dtype)) for shape, dtype in kinds])
        for first, stop, left, kinds in index["pieces"]
    ]
    wanted = {f"{piece.first}-{i}": a for piece in pieces for i, a in enumerate(piece.arrays) if a.size}
    with orbax.StandardCheckpointer() as checkpointer:
        stored = checkpointer.restore(path / "arrays", wanted)
    return [
        p._replace(arrays=[stored.get(f"{p.first}-{i}", a) for i, a in enumerate(p.arrays)]) for p in pieces
    ]


def ran_wrongly(method: Frozen, state: PyTree) -> bool:
    """Apart from its noise. Our own optimisers were right unless they were in a chain, or had a schedule."""
    is_plain = not isinstance(method.update, Traced) and not conventions.parts(method, Power)
    return conventions.takes_row_gradients(state) or (bool(conventions.reporters(state)) and not is_plain)


def with_later_fields(piece: Piece, like: PyTree) -> Piece:
    """`like` is the tree that the piece's arrays are the leaves of today."""
    is_later, arrays = jax.tree.leaves(_is_later(like)), iter(piece.arrays)
    if is_later.count(False) != len(piece.arrays):
        return piece
    zeros = lambda leaf: np.zeros((piece.stop - piece.first, *leaf.shape[1:]), leaf.dtype)
    pairs = zip(is_later, jax.tree.leaves(like))
    return piece._replace(arrays=[zeros(leaf) if later else next(arrays) for later, leaf in pairs])


def _is_later(like: PyTree) -> PyTree:
    later = lambda node: (
        LATER_FIELDS.get(type(node).__name__, ()) * type(node).__module__.startswith("jaxopt2.")
    )

    def mark(node: Any) -> Any:
        if not later(node):
            return False
        whole = lambda part: jax.tree.map(lambda _: True, part)
        return [
            (whole if field in later(node) else _is_later)(part) for field, part in node._asdict().items()
        ]

    return jax.tree.map(mark, like, is_leaf=lambda node: bool(later(node)))

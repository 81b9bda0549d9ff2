"""How far a job has come, as ranges of lanes. It is on the host, and the same for any plan."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np


class Piece(NamedTuple):
    """The lanes from `first` up to `stop`. A range that has not begun has no arrays."""

    first: int
    stop: int
    left: int  # work, as `Kernel.advance` counts it
    arrays: list[np.ndarray]  # the leaves of the state, or of what was kept once no work is left

    def cut(self, size: int) -> Iterator["Piece"]:
        """An unfinished range as ranges of at most `size` lanes."""
        for start in range(0, self.stop - self.first, size):
            first, arrays = self.first + start, [a[start : start + size] for a in self.arrays]
            yield Piece(first, min(first + size, self.stop), self.left, arrays)


def merged(pieces: Iterable[Piece]) -> list[Piece]:
    """All the pieces of a job in order, with neighbours joined where both are finished or neither has begun."""
    stage = lambda piece: "finished" if not piece.left else piece.first if piece.arrays else "waiting"
    groups = itertools.groupby(sorted(pieces, key=lambda piece: piece.first), stage)
    return [_joined(list(group)) for _, group in groups]


def _joined(pieces: list[Piece]) -> Piece:
    """It empties the pieces as it copies them, so that large results are never held twice."""
    if len(pieces) == 1:
        return pieces[0]
    arrays = []
    while pieces[0].arrays:
        model, row = pieces[0].arrays[0], 0
        arrays.append(np.empty((sum(len(p.arrays[0]) for p in pieces), *model.shape[1:]), model.dtype))
        for piece in pieces:
            part = piece.arrays.pop(0)
            arrays[-1][row : (row := row + len(part))] = part
    return pieces[0]._replace(stop=pieces[-1].stop, arrays=arrays)


def padded(array: np.ndarray, size: int) -> np.ndarray:
    """Filled up to `size` lanes with copies of the last."""
    return array if len(array) == size else array[np.minimum(np.arange(size), len(array) - 1)]

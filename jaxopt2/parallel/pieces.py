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


class Shelf:
    """Room for the finished lanes, so that large results are never held twice."""

    def __init__(self, two_lanes: list[np.ndarray], count: int):
        """`two_lanes` is what is kept of the first two. An array with fewer rows sums lanes up, and needs none."""
        self.room = [np.empty((count, *a.shape[1:]), a.dtype) if len(a) == 2 else None for a in two_lanes]

    def put(self, piece: Piece) -> Piece:
        if piece.left:
            return piece
        for room, array in zip(self.room, piece.arrays):
            if room is not None:
                room[piece.first : piece.stop] = array
        return self._joined([piece])

    def merged(self, pieces: Iterable[Piece]) -> list[Piece]:
        """All the pieces of a job in order, with neighbours joined where both are finished or neither has begun."""
        stage = lambda piece: "finished" if not piece.left else piece.first if piece.arrays else "waiting"
        groups = itertools.groupby(sorted(pieces, key=lambda piece: piece.first), stage)
        return [self._joined(list(group)) for _, group in groups]

    def _joined(self, pieces: list[Piece]) -> Piece:
        whole = pieces[0]._replace(stop=pieces[-1].stop)
        if whole.left:
            return whole
        parts = zip(self.room, zip(*(piece.arrays for piece in pieces)))
        arrays = [
            np.concatenate(part) if room is None else room[whole.first : whole.stop] for room, part in parts
        ]
        return whole._replace(arrays=arrays)


def padded(array: np.ndarray, size: int) -> np.ndarray:
    """Filled up to `size` lanes with copies of the last."""
    return array if len(array) == size else array[np.minimum(np.arange(size), len(array) - 1)]

"""A directory of saves. docs/scale.md describes the format."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import sqlite3
import time
import warnings
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import checks
from jaxopt2.parallel import format1
from jaxopt2.parallel.devices import Devices
from jaxopt2.parallel.host import hash_of
from jaxopt2.parallel.pieces import Piece

FORMAT = 2
WORK_PER_SAVE = 50  # by default, saving takes at most a fiftieth of the time
LEAST_SECONDS = 5.0
INDEX = "index/metadata"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A `directory` to save a job in, after `every` so many seconds of work.

    A plain path given as `checkpoint=` saves every 5 seconds, or more rarely if that would take over 2% of
    the time. The same call takes up the job where it was saved.

    >>> import tempfile
    >>> problem = jo.problems.least_squares([[1.0]], [2.0])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     jo.simulate(problem, jo.sgd(0.5), [0.0], steps=9, runs=3, checkpoint=jo.Checkpoint(directory, every=60))
    Ensemble of 3 runs, 9 steps, none diverged
    """

    directory: str | os.PathLike[str]
    every: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.directory, str | os.PathLike) or self.directory == "":
            raise TypeError(f"checkpoint must be the path of a directory, got {self.directory!r}")
        if re.match(r"[\w+.:-]{2,}:/", str(self.directory)):  # `Path` keeps only one of a URL's slashes
            raise ValueError(
                f"checkpoint must be a local or mounted directory, not a URL, got {self.directory}"
            )
        if self.every is not None:
            checks.number("every", self.every, 0)

    @classmethod
    def of(cls, value: Any) -> "Checkpoint":
        return value if isinstance(value, cls) else cls(value)

    def part(self, name: str) -> "Checkpoint":
        """For one of several jobs that share the directory."""
        return Checkpoint(os.path.join(self.directory, name), self.every)


class Store:
    """The saves of one job, locked while it is entered. Every process reads them, and the first one writes."""

    def __init__(self, checkpoint: Checkpoint, devices: Devices):
        self.directory, self.devices = Path(checkpoint.directory).expanduser().resolve(), devices
        self.every, self.save_seconds = checkpoint.every, 0.0
        self.last: int | None = None  # the serial number of the last save that is known to be whole
        self.lock: sqlite3.Connection | None = None

    def __enter__(self) -> Self:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self.is_writable = bool(*self.devices.least(os.access(self.directory, os.W_OK)))
        except OSError as error:
            raise ValueError(
                f"checkpoint must be a directory, but {self.directory} cannot be one: {error}"
            ) from error
        self.is_writer = self.is_writable and jax.process_index() == self.devices.members[0].process_index
        if self.devices.least(not self.is_writer or self._locked()) == [0]:
            self.__exit__()
            raise ValueError(
                f"checkpoint {self.directory} is in use by another job: wait for it, or give a new directory"
            )
        return self

    def _locked(self) -> bool:
        """False if another job has the lock. SQLite's is the standard library's only portable one."""
        try:
            self.lock = sqlite3.connect(self.directory / "jaxopt2.lock", timeout=0, isolation_level=None)
            self.lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                return False
            message = f"checkpoint {self.directory} cannot be locked ({error}), so start no second job there"
            warnings.warn(message, stacklevel=2)
        return True

    def __exit__(self, *_: object) -> None:
        if self.lock is not None:
            self.lock.close()

    def _path(self, serial: int) -> Path:
        return self.directory / f"jaxopt2_{serial}"

    def _serials(self, suffix: str = "") -> list[int]:
        matches = (re.fullmatch(rf"jaxopt2_([1-9]\d*){suffix}", name) for name in os.listdir(self.directory))
        return sorted(int(match[1]) for match in matches if match)

    def due(self) -> float:
        """When to save next, by `time.monotonic`."""
        default = max(LEAST_SECONDS, WORK_PER_SAVE * self.save_seconds)
        return time.monotonic() + (default if self.every is None else self.every)

    def save(self, description: dict[str, Any], pieces: list[Piece]) -> None:
        """Atomically, and keeping the save before it."""
        if not self.is_writable:
            raise ValueError(f"checkpoint {self.directory} cannot be written to")
        if not self.is_writer:
            return
        began, serial = time.monotonic(), max(self._serials(r"(\.replaced)?"), default=0) + 1
        shutil.rmtree(partial := self.directory / "jaxopt2_saving.tmp", ignore_errors=True)
        _write(partial, description, pieces)
        partial.rename(self._path(serial))
        for old in self._serials():
            if self.last is not None and old < self.last and (self._path(old) / INDEX).exists():
                shutil.rmtree(self._path(old).rename(partial))
        self.last, self.save_seconds = serial, time.monotonic() - began

    def set_aside(self) -> None:
        """Keep the saves so far for good, under names that are never read."""
        for serial in self._serials() if self.is_writer else ():
            if (self._path(serial) / INDEX).exists():
                self._path(serial).rename(self._path(serial).with_suffix(".replaced"))

    def load(self) -> tuple[dict[str, Any], list[Piece]] | None:
        """The description and the pieces of the last save that is whole."""
        damage = []
        for serial in reversed(self._serials()):
            try:
                index = json.loads((self._path(serial) / INDEX).read_text(encoding="utf-8"))
                pieces = _read(self._path(serial), index) if index["format"] <= FORMAT else None
            except (ImportError, MemoryError):
                raise
            except Exception as error:
                damage.append(f"{self._path(serial).name} is damaged ({type(error).__name__})")
                continue
            if pieces is None:
                raise ValueError(f"checkpoint {self.directory} has format {index['format']}: upgrade jaxopt2")
            if damage:
                warnings.warn(
                    f"checkpoint {self.directory}: {damage[0]}, so an earlier save is used", stacklevel=2
                )
            self.last = serial
            return index, pieces
        if damage:
            raise ValueError(
                f"checkpoint {self.directory} cannot be read, since {' and '.join(damage)}: "
                "restore a copy, or give a new directory to start again"
            )
        return None


def _write(path: Path, description: dict[str, Any], pieces: list[Piece]) -> None:
    listed = [[*piece[:3], [(a.shape, a.dtype.name) for a in piece.arrays]] for piece in pieces]
    as_bytes = lambda array: np.ascontiguousarray(array).reshape(-1).view(np.uint8)  # npz has no bfloat16
    arrays: dict[str, Any] = {
        f"{piece.first}-{i}": as_bytes(a) for piece in pieces for i, a in enumerate(piece.arrays)
    }
    (path / INDEX).parent.mkdir(parents=True)
    index = {"format": FORMAT, **description, "pieces": listed}
    (path / INDEX).write_text(json.dumps(index), encoding="utf-8")
    np.savez(path / "arrays.npz", seal=_seal(index), **arrays)
    for name in (INDEX, "arrays.npz"):  # on the disk before any earlier save is deleted
        with open(path / name, "ab") as file:
            os.fsync(file.fileno())


def _seal(index: dict[str, Any]) -> str:
    """Stored with the arrays, so that their checksums cover the index too."""
    return hash_of([json.dumps([index["identity"], index["pieces"]])])


def _read(path: Path, index: dict[str, Any]) -> list[Piece]:
    if not index.keys() >= {"versions", "identity"}:
        raise KeyError("identity")
    if index["format"] == 1:
        return format1.read(path, index)
    with contextlib.closing(np.load(path / "arrays.npz")) as stored:
        if stored["seal"].item() != _seal(index):
            raise ValueError("the index does not belong to the arrays")
        array = lambda name, shape, dtype: stored[name].view(jnp.dtype(dtype)).reshape(shape)
        return [
            Piece(first, stop, left, [array(f"{first}-{i}", *kind) for i, kind in enumerate(kinds)])
            for first, stop, left, kinds in index["pieces"]
        ]

"""Save a job's pieces through orbax, and take them up again. docs/scale.md describes the format."""

import dataclasses
import os
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import checks, extras
from jaxopt2.core.tree import PyTree
from jaxopt2.parallel import identity
from jaxopt2.parallel.devices import Devices
from jaxopt2.parallel.pieces import Piece

FORMAT = 1
WORK_PER_SAVE = 50  # by default, saving takes at most a fiftieth of the time
LEAST_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A `directory` to save a job in, after `every` so many seconds of work. Needs the extra `checkpoint`.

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
        if self.every is not None:
            checks.number("every", self.every, 0)

    @classmethod
    def of(cls, value: Any) -> "Checkpoint":
        return value if isinstance(value, cls) else cls(value)

    def part(self, name: str) -> "Checkpoint":
        """For one of several jobs that share the directory."""
        return Checkpoint(os.path.join(self.directory, name), self.every)


class Store:
    """The checkpoints of the job with these arguments. A save is atomic, and replaces the one before it."""

    def __init__(self, checkpoint: Checkpoint, arguments: dict[str, PyTree], devices: Devices):
        if len({device.process_index for device in devices.members}) < jax.process_count():
            raise ValueError(
                "checkpoint needs a mesh with devices of every process, since orbax saves from all at once"
            )
        self.orbax = orbax = extras.optional("orbax.checkpoint", "checkpoint")
        self.every, self.save_seconds = checkpoint.every, 0.0
        self.directory = (
            extras.optional("etils.epath", "checkpoint").Path(checkpoint.directory).expanduser().resolve()
        )
        if self.directory.exists() and not self.directory.is_dir():
            raise ValueError(f"checkpoint must be a directory, but {self.directory} is a file")
        self.identity = {name: identity.describe(value) for name, value in arguments.items()}
        options = orbax.CheckpointManagerOptions(
            max_to_keep=1,
            step_prefix="jaxopt2",
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
        )
        self.manager = orbax.CheckpointManager(self.directory, options=options)

    def due(self) -> float:
        """When to save next, by `time.monotonic`."""
        default = max(LEAST_SECONDS, WORK_PER_SAVE * self.save_seconds)
        return time.monotonic() + (default if self.every is None else self.every)

    def save(self, pieces: list[Piece]) -> None:
        began, args = time.monotonic(), self.orbax.args
        listed = [[*piece[:3], [(a.shape, a.dtype.name) for a in piece.arrays]] for piece in pieces]
        index = {
            "format": FORMAT,
            "versions": identity.versions(),
            "identity": self.identity,
            "pieces": listed,
        }
        items = args.Composite(index=args.JsonSave(index), arrays=args.StandardSave(_named_arrays(pieces)))
        self.manager.save((self.manager.latest_step() or 0) + 1, args=items, force=True)
        self.save_seconds = time.monotonic() - began

    def load(self) -> list[Piece] | None:
        step, args = self.manager.latest_step(), self.orbax.args
        if step is None:
            return None
        index = self.manager.restore(step, args=args.Composite(index=args.JsonRestore())).index
        self._check(index)
        pieces = [
            Piece(first, stop, left, [np.empty(shape, jnp.dtype(dtype)) for shape, dtype in arrays])
            for first, stop, left, arrays in index["pieces"]
        ]
        wanted = args.Composite(arrays=args.StandardRestore(_named_arrays(pieces)))
        stored = self.manager.restore(step, args=wanted).arrays
        return [
            piece._replace(arrays=[stored.get(f"{piece.first}-{i}", a) for i, a in enumerate(piece.arrays)])
            for piece in pieces
        ]

    def _check(self, index: dict[str, Any]) -> None:
        if index["format"] > FORMAT:
            raise ValueError(
                f"checkpoint {self.directory} has format {index['format']}: upgrade jaxopt2 to read it"
            )
        stored, same_versions = index["identity"], index["versions"] == identity.versions()
        different = [
            name
            for name, ours in self.identity.items()
            if name not in stored or not identity.agree(stored[name], ours, same_versions)
        ]
        if different:
            raise ValueError(
                f"checkpoint {self.directory} holds another job, which differs in {', '.join(different)}: "
                "repeat that call, or give a new directory"
            )


def _named_arrays(pieces: list[Piece]) -> dict[str, np.ndarray]:
    """Without the empty ones, which orbax refuses."""
    return {f"{piece.first}-{i}": a for piece in pieces for i, a in enumerate(piece.arrays) if a.size}

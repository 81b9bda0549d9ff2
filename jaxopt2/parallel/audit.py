"""Whether a stored piece is this job's work, found by running a few of its lanes again."""

import enum
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core.tree import PyTree
from jaxopt2.parallel.job import Condense, Job
from jaxopt2.parallel.kernel import Kernel
from jaxopt2.parallel.machine import Plan
from jaxopt2.parallel.pieces import Piece


class Finding(enum.IntEnum):
    DIFFERENT = 0
    UNSURE = 1
    SAME = 2


def audit(job: Job, piece: Piece) -> Finding:
    if (stored := job.unflatten(piece)) is None:
        return Finding.DIFFERENT
    groups = job.kernel.witnesses(stored, piece.stop - piece.first)
    finding = min(_replayed(job, piece, stored, index) for index in groups)
    lanes = jax.tree.map(lambda a: a[piece.first : piece.stop], job.lanes)
    return (
        Finding.UNSURE if finding == Finding.SAME and not job.kernel.is_consistent(lanes, stored) else finding
    )


def _replayed(job: Job, piece: Piece, stored: PyTree, index: np.ndarray) -> Finding:
    """Another version or machine rounds differently. A second replay, on nudged inputs, shows what that can do."""
    theirs = job.kernel.evidence(stored, index)
    if not jax.tree.leaves(theirs):
        return Finding.UNSURE
    kernel = job.kernel.for_replay(stored if piece.left else None)
    lanes = jax.tree.map(lambda a: a[piece.first + index], job.lanes)
    condense: Condense = lambda first, results: results if piece.left else job.condense(first, results)

    def replay(kernel: Kernel, lanes: PyTree) -> dict[str, PyTree]:
        share = math.ceil(len(index) / len(job.devices))
        again = Job(kernel, lanes, Plan(job.devices, 1, share, share, job.plan.block), job.work, condense)
        while not again.is_finished:
            again.work_until(lambda: False, lambda _: None)
        found = kernel.evidence(again.results(), np.arange(len(index)))
        return {name: found[name] for name in theirs}

    ours = replay(kernel, lanes)
    if _finding(theirs, ours, ours) == Finding.SAME:
        return Finding.SAME
    return _finding(theirs, ours, replay(*jax.tree.map(_nudged, (kernel, lanes))))


def _nudged(leaf: PyTree) -> PyTree:
    if not (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)):
        return leaf
    return leaf * np.asarray(1 + 2 * float(jnp.finfo(leaf.dtype).eps), leaf.dtype)


def _finding(stored: dict[str, PyTree], ours: dict[str, PyTree], nudged: dict[str, PyTree]) -> Finding:
    """A chaotic job agrees with anything to within its noise, so that counts only if the "params" are steady."""
    old, new = 1 + stored.get("counts", 0), 1 + ours.get("counts", 0)
    names = stored.keys() - {"counts"}
    compared = {name: jax.tree.map(_Comparison.of, stored[name], ours[name], nudged[name]) for name in names}
    parts = lambda part: jax.tree.leaves(part, is_leaf=lambda node: isinstance(node, _Comparison))
    if any(part.is_apart for part in parts(compared)):
        return Finding.DIFFERENT
    is_steady = all(part.is_steady for part in parts(compared.get("params", compared)))
    is_close = all(part.is_close for part in parts(compared)) and 1 / 3 < np.median(old / new) < 3
    return Finding.SAME if is_steady and is_close else Finding.UNSURE


class _Comparison(NamedTuple):
    is_close: bool  # in every lane
    is_apart: bool  # by far, in most lanes
    is_steady: bool  # in most lanes

    @classmethod
    def of(cls, stored: np.ndarray, ours: np.ndarray, nudged: np.ndarray) -> "_Comparison":
        """Lanes lie along the first axis. Each is judged by its own size and noise, or else by a typical lane's."""
        eps, wide = float(jnp.finfo(ours.dtype).eps), complex if np.iscomplexobj(ours) else float
        stored, ours, nudged = (np.asarray(a, wide).reshape(len(a), -1) for a in (stored, ours, nudged))
        or_typical = lambda a: np.maximum(a, np.quantile(a, 0.5, axis=0, method="lower"))
        most = lambda holds: bool(np.mean(holds) > 0.5)
        with np.errstate(invalid="ignore", over="ignore"):
            gap = lambda a: np.where(
                np.isfinite(a) | np.isfinite(ours), np.nan_to_num(abs(a - ours), nan=np.inf), 0
            )
            size, noise = or_typical(np.where(np.isfinite(ours), abs(ours), 0)), 10 * or_typical(gap(nudged))
            scale = size.max(axis=1, keepdims=True, initial=0)
            return cls(
                bool(np.all(gap(stored) <= eps**0.6 * size + eps**1.5 * scale + noise)),
                most(np.any(gap(stored) > eps**0.4 * scale + 10 * noise, axis=1)),
                most(np.all(noise <= eps**0.3 * scale, axis=1)),
            )

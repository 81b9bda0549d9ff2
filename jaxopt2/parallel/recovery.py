"""Take up the work in a checkpoint, but only what is shown to be this job's."""

import warnings
from typing import Any, NoReturn

import jax

from jaxopt2.parallel import format1
from jaxopt2.parallel.audit import Finding, audit
from jaxopt2.parallel.identity import Identity, differences
from jaxopt2.parallel.job import Job
from jaxopt2.parallel.pieces import Piece
from jaxopt2.parallel.store import Store

AUDITED = 4  # pieces; the most advanced vouch for the rest


def recover(job: Job, store: Store, identity: Identity, description: dict[str, Any]) -> None:
    if (saved := store.load()) is None:
        return
    index, pieces = saved
    surely, maybe = differences(index, description, identity)
    if surely:
        _refuse(store, ", ".join(surely))
    if description["program"] is not None and description["program"] == index.get("program"):
        return job.take_up(pieces)

    is_upgrade = index["versions"] != description["versions"]
    if is_upgrade:
        pieces = [_upgraded(job, piece, index["format"]) if piece.arrays else piece for piece in pieces]
    begun = sorted((piece for piece in pieces if piece.arrays), key=lambda piece: piece.left)[:AUDITED]
    findings = {piece.first: job.devices.least(audit(job, piece))[0] for piece in begun}
    if Finding.DIFFERENT in findings.values() and not (is_upgrade and index["format"] <= identity.amended):
        _refuse(store, " or ".join(maybe) or "what its functions compute")
    if set(findings.values()) - {Finding.SAME}:
        is_kept = lambda piece: findings.get(piece.first) == Finding.SAME
        pieces = [piece if is_kept(piece) else piece._replace(left=job.work, arrays=[]) for piece in pieces]
        store.set_aside()
        warnings.warn(
            f"checkpoint {store.directory} holds work that this call does not reproduce, so that is done again. "
            "The old saves are kept as *.replaced",
            stacklevel=2,
        )
    job.take_up(pieces)
    if job.is_finished and store.is_writable and description["program"] is not None:
        store.save(description, job.pieces)  # which spares the next call the replay


def _upgraded(job: Job, piece: Piece, format: int) -> Piece:
    if format == 1:
        piece = format1.with_later_fields(piece, job.state if piece.left else job.kept)
    if piece.left or (results := job.unflatten(piece)) is None:
        return piece
    lanes = jax.tree.map(lambda a: a[piece.first : piece.stop], job.lanes)
    return piece._replace(arrays=jax.tree.leaves(job.kernel.reviewed(lanes, results, job.plan.wave)))


def _refuse(store: Store, what: str) -> NoReturn:
    raise ValueError(
        f"checkpoint {store.directory} holds another job, which differs in {what}: "
        "repeat that call, or give a new directory"
    )

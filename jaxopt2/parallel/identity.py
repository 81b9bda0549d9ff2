"""Descriptions of a job that another process, or another release, can compare with its own."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import optax

from jaxopt2.core import settings
from jaxopt2.core.fingerprint import with_constants
from jaxopt2.core.tracing import Traced
from jaxopt2.core.tree import PyTree
from jaxopt2.parallel.host import hash_of
from jaxopt2.parallel.kernel import Kernel

LIBRARIES: tuple[str, ...] = ("jaxopt2", "jax", "optax")


class Identity(NamedTuple):
    arguments: dict[str, PyTree]  # the user's, by name
    derived: dict[str, tuple[str, ...]]  # those whose values may change with the versions of these libraries
    amended: bool = False  # whether format 1 held wrong results for this job


@functools.cache
def versions() -> dict[str, str]:
    """Of the libraries that decide how a function is traced. Ours is a hash, since every commit is a release."""
    source = [path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py"))]
    return dict(zip(LIBRARIES, (hash_of(source), jax.__version__, optax.__version__)))


def describe(identity: Identity, kernel: Kernel, lanes: PyTree) -> dict[str, Any]:
    """Unequal hashes of an argument show that two jobs differ, and equal programs that they do not."""
    hashes = {name: _hashes(value) for name, value in identity.arguments.items()}
    return {"versions": versions(), "identity": hashes, "program": _program(kernel, lanes)}


def _hashes(value: PyTree) -> dict[str, str]:
    leaves, structure = jax.tree.flatten(value, is_leaf=lambda node: isinstance(node, Traced))
    functions = [leaf for leaf in leaves if isinstance(leaf, Traced)]
    return {
        "values": hash_of([leaf for leaf in leaves if not isinstance(leaf, Traced)]),
        "code": hash_of(
            [_text((structure, [function.code.key for function in functions])), *jax.tree.leaves(functions)]
        ),
    }


def _text(key: Any) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(key))


def _program(kernel: Kernel, lanes: PyTree) -> str | None:
    """A hash of one lane's whole computation, derivatives included, and of all the inputs. None if it calls Python."""
    lane = jax.tree.map(lambda a: jax.ShapeDtypeStruct((1, *a.shape[1:]), a.dtype), lanes)
    finish = jax.jit(lambda kernel, lane: kernel.finish(lane))
    with settings.own():
        traced = finish.trace(kernel := kernel.unplanned(), lane)
        lowered = traced.lower().as_text()  # which may leave large constants out
    if re.search(r"custom_call @\w*callback", lowered):
        return None
    return hash_of(
        [
            lowered.encode(),
            _text(with_constants(traced.jaxpr).key).encode(),
            *jax.tree.leaves((kernel, lanes)),
        ]
    )


def differences(
    stored: dict[str, Any], ours: dict[str, Any], identity: Identity
) -> tuple[list[str], list[str]]:
    """The arguments that surely differ, and those that may. Other versions trace one function to other operations."""
    changed = {
        library for library in LIBRARIES if stored["versions"].get(library) != ours["versions"].get(library)
    }
    surely, maybe = list[str](), list[str]()
    for name, hashes in ours["identity"].items():
        theirs = stored["identity"].get(name, hashes if stored["format"] == 1 else {})
        if theirs.get("values") != hashes["values"] and changed.isdisjoint(identity.derived.get(name, ())):
            surely.append(name)
        elif any(theirs.get(part) != value for part, value in hashes.items()):
            (maybe if changed else surely).append(name)
    return surely, maybe

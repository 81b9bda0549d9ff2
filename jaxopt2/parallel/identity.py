"""Descriptions of a job that another process, or another release, can compare with its own."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt2.core import settings
from jaxopt2.core.fingerprint import with_constants
from jaxopt2.core.tracing import Traced
from jaxopt2.core.tree import PyTree
from jaxopt2.parallel.host import hash_of, to_host
from jaxopt2.parallel.kernel import Kernel

BLOCKS = 32  # in the sketch of an array


class Identity(NamedTuple):
    arguments: dict[str, PyTree]  # the user's, by name
    internal: tuple[str, ...]  # those whose leaves are ours to lay out, and may change with any version
    rounded: tuple[str, ...]  # those that jax may have computed, and that any replayed lane would show
    amended: int  # the last format in which some release stored wrong results for this job, or 0


@functools.cache
def versions() -> dict[str, str]:
    """Of the libraries that decide how a function is traced. Ours is a hash, since every commit is a release."""
    source = [path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py"))]
    return {"jaxopt2": hash_of(source), "jax": jax.__version__, "optax": optax.__version__}


def describe(identity: Identity, kernel: Kernel, lanes: PyTree) -> dict[str, Any]:
    """Unequal hashes of an argument show that two jobs differ, and equal programs that they do not."""
    hashes = {name: _hashes(value) for name, value in identity.arguments.items()}
    return {"versions": versions(), "identity": hashes, "program": _program(kernel, lanes)}


def _hashes(value: PyTree) -> dict[str, Any]:
    leaves, structure = jax.tree.flatten(value, is_leaf=lambda node: isinstance(node, Traced))
    functions = [leaf for leaf in leaves if isinstance(leaf, Traced)]
    values, constants = [leaf for leaf in leaves if not isinstance(leaf, Traced)], jax.tree.leaves(functions)
    return {
        "values": hash_of(values),
        "code": hash_of([_text((structure, [function.code.key for function in functions])), *constants]),
        "sketches": list(map(_sketch, values)),
        "constants": [_sketch(constant) for constant in constants if np.size(constant) > 1],
    }


def _sketch(leaf: Any) -> list[Any]:
    """Its type, and a hash or, for floats, each block's projection on a fixed vector and what rounding could add."""
    array = to_host(leaf) if isinstance(leaf, jax.Array) else np.asarray(leaf)
    kind = f"{array.dtype.name}{array.shape}"
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return [kind, hash_of([array])]

    def block(part: np.ndarray) -> list[float]:
        part = np.nan_to_num(part.astype(float), nan=1.0, posinf=2.0, neginf=-2.0)
        rounding = float(jnp.finfo(array.dtype).eps) ** 0.6 * float(np.linalg.norm(part))
        return [float(part @ np.cos(np.arange(len(part)))), rounding]

    return [kind, list(map(block, np.array_split(array.reshape(-1), min(array.size // BLOCKS + 1, BLOCKS))))]


def _resembles(a: list[Any], b: list[Any]) -> bool:
    if a[0] != b[0] or isinstance(a[1], str):
        return a == b
    return all(abs(x - y) <= rounding for (x, rounding), (y, _) in zip(a[1], b[1]))


def _text(key: Any) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(key))


def _program(kernel: Kernel, lanes: PyTree) -> str | None:
    """A hash of one lane's whole computation, derivatives included, and of all the inputs. None if it calls Python."""
    lane = jax.tree.map(lambda a: jax.ShapeDtypeStruct((1, *a.shape[1:]), a.dtype), lanes)
    finish = jax.jit(lambda kernel, lane: kernel.finish(lane))
    with settings.own():
        traced = finish.trace(kernel := kernel.unplanned(), lane)
        lowered = traced.lower().as_text()  # which may leave large constants out
    operations = _text(with_constants(traced.jaxpr).key)
    if re.search(r"\b(?!debug_)\w+_callback, ", operations):
        return None
    return hash_of([lowered.encode(), operations.encode(), *jax.tree.leaves((kernel, lanes))])


def differences(
    stored: dict[str, Any], ours: dict[str, Any], identity: Identity
) -> tuple[list[str], list[str]]:
    """The arguments that surely differ, and those that may.

    Other versions trace one function to other operations, and round what they compute differently.
    """

    def may_be_equal(name: str, old: dict[str, Any], new: dict[str, Any]) -> bool:
        if stored["versions"] == ours["versions"] or not old:
            return False
        if name in identity.internal:
            return True
        if stored["format"] == 1:
            return old["values"] == new["values"] or name in identity.rounded
        if len(old["sketches"]) != len(new["sketches"]) or not all(
            map(_resembles, old["sketches"], new["sketches"])
        ):
            return False
        # The closed-over arrays may come in another order, and some may come or go.
        rivals = ([b for b in old["constants"] if b[0] == a[0]] for a in new["constants"])
        return all(not bs or any(_resembles(a, b) for b in bs) for a, bs in zip(new["constants"], rivals))

    surely, maybe = list[str](), list[str]()
    for name, new in ours["identity"].items():
        old = stored["identity"].get(name, {})
        if any(old.get(part) != new[part] for part in ("values", "code")):
            (maybe if may_be_equal(name, old, new) else surely).append(name)
    return surely, maybe

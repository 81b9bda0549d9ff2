"""Data as users hold it (lists, frames, ints, bools), turned into checked JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt2.core import intake
from jaxopt2.core.checks import COUNT_LIMIT
from jaxopt2.core.sharding import automatic
from jaxopt2.core.tracing import is_traced
from jaxopt2.core.tree import Array, PyTree, is_key


def _is_number(value: Any) -> bool:
    return isinstance(value, intake.NUMBERS)


def _is_number_list(value: Any) -> bool:
    """Whether a list is a nested list of numbers, not a container of arrays. Some may be traced, as in `[a, 0.]`."""
    if not isinstance(first := value, list):
        return False
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if getattr(first, "shape", None) != () or _is_number(first):
        return _is_number(first) or isinstance(first, list)
    entries = jax.tree.leaves(value, is_leaf=lambda entry: not isinstance(entry, list))
    return any(map(_is_number, entries)) and all(
        _is_number(e) or getattr(e, "shape", None) == () for e in entries
    )


def _is_one_array(value: Any) -> bool:
    """Whether to stop here, in what JAX takes for a container."""
    return _is_number_list(value) or intake.is_sparse(value)


def _gathered(name: str, value: Any, labels: bool) -> Array:
    """One NumPy array, unless it is JAX's already or has traced entries."""
    if isinstance(value, list | tuple) and is_traced(value):
        return jnp.asarray(value)
    return value if isinstance(value, jax.Array) else intake.to_numpy(name, value, labels=labels)


def as_array(
    name: str, value: Any, *, inexact: bool = False, finite: bool = True, data: bool = True
) -> Array:
    """One JAX array. With `inexact`, ints and bools become floats. NaN is always refused.

    Unless they are `data`, the entries are unrelated numbers, which may be rounded freely.
    """
    if np.shape(value)[:1] >= (COUNT_LIMIT,) if hasattr(value, "shape") else False:
        raise ValueError(f"{name} must have fewer than 2**31 rows, got {np.shape(value)[0]}")
    value = _gathered(name, value, labels=not inexact)
    if is_key(value):
        return value
    exact = not jnp.issubdtype(value.dtype, jnp.inexact)
    dtype = jax.dtypes.canonicalize_dtype(float if inexact and exact else value.dtype)
    is_local = not isinstance(value, jax.core.Tracer) and getattr(value, "is_fully_addressable", True)
    if data and is_local and value.dtype != dtype:
        intake.require_fit(name, np.asarray(value), as_float=inexact, labels=not inexact)
    if isinstance(value, np.ndarray):
        with np.errstate(over="ignore"):
            host = value.astype(dtype, order="C")  # a copy, which later changes do not reach
        _check_values(name, host, finite)
        return jax.device_put(host)
    if not isinstance(value, jax.core.Tracer):
        _check_values(name, value, finite)
    return value if value.dtype == dtype and not jax.typeof(value).weak_type else value.astype(dtype)


def _check_values(name: str, array: Array, finite: bool) -> None:
    if finite:
        require(name, array, lambda a: abs(a) < np.inf, f"finite in {array.dtype}")
    else:
        require(name, array, lambda a: a == a, "free of NaN")


def as_params(name: str, value: Any, *, finite: bool = True) -> PyTree:
    """A pytree of floating-point arrays. A list of numbers is one array."""

    def convert(path: Any, leaf: Any) -> Array:
        return automatic(
            as_array(name + jax.tree_util.keystr(path), leaf, inexact=True, finite=finite, data=False)
        )

    params = jax.tree.map_with_path(convert, value, is_leaf=_is_one_array)
    if not any(leaf.size for leaf in jax.tree.leaves(params)):
        raise ValueError(f"{name} is empty")
    return params


def as_rows(name: str, value: Any) -> PyTree:
    """A pytree of arrays that share a leading axis. A list or tuple of numbers is one array."""

    def is_column(node: Any) -> bool:
        flat_tuple = isinstance(node, tuple) and bool(node) and all(map(_is_number, node))
        return flat_tuple or _is_one_array(node)

    def convert(path: Any, leaf: Any) -> Array:
        return as_array(name + jax.tree_util.keystr(path), leaf)

    rows = jax.tree.map_with_path(convert, value, is_leaf=is_column)
    row_count(named_leaves(name, rows) or {name: []})
    return rows


def named_leaves(name: str, value: PyTree) -> dict[str, Array]:
    return {name + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(value)}


def row_count(columns: dict[str, Array]) -> int:
    """The length of the leading axis that the named arrays must share."""
    for name, column in columns.items():
        if np.ndim(column) == 0:
            raise ValueError(f"{name} must have a leading axis of rows, but is a scalar")
        if len(column) == 0:
            raise ValueError(f"{name} is empty")
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        listing = ", ".join(f"{name} has {n}" for name, n in lengths.items())
        raise ValueError(f"leading axes must be equal in length, but {listing}")
    return next(iter(lengths.values()))


def as_vector(name: str, value: Any) -> Array:
    """A one-dimensional floating-point array. A single column counts as one."""
    vector = as_array(name, value, inexact=True)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, got shape {vector.shape}")
    return vector


def require(name: str, array: Array, holds: Any, need: str) -> None:
    """Raise unless the predicate `holds` is true of every entry. Tracers pass, and shards are not gathered."""
    if isinstance(array, jax.core.Tracer):
        return
    if not isinstance(array, jax.Array) or len(array.devices()) == 1:
        array = np.asarray(array)  # no compilation, and on a CPU no copy
    with jax.ensure_compile_time_eval(), np.errstate(invalid="ignore"):
        good = holds(array)
        if not good.all():
            index = tuple(map(int, np.unravel_index(int(good.argmin()), good.shape)))
            where = f" at index {index[0] if len(index) == 1 else index}" if index else ""
            raise ValueError(f"{name} must be {need}, but has {array[index]}{where}")


def stack_lists(name: str, value: PyTree) -> PyTree:
    """Make each list of numbers or series one array, and leave the rest as it is."""
    is_loose = lambda leaf: _is_one_array(leaf) or intake.is_table(leaf) or np.ma.isMaskedArray(leaf)
    convert = lambda leaf: jnp.asarray(_gathered(name, leaf, False), float) if is_loose(leaf) else leaf
    return jax.tree.map(convert, value, is_leaf=_is_one_array)


def as_arguments(args: Any) -> tuple[Any, ...]:
    """Extra arguments of a user's function. Frames and lists become arrays, and so do floats, so that a
    new value does not recompile. Ints, strings, JAX's sparse matrices and the rest stay as they are."""

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, float | np.floating):
            with jax.ensure_compile_time_eval():
                return jnp.asarray(leaf)
        if not (isinstance(leaf, np.ndarray | np.integer) or intake.is_table(leaf) or _is_one_array(leaf)):
            return leaf
        array = _gathered(name := "args" + jax.tree_util.keystr(path), leaf, labels=True)
        if isinstance(array, np.ndarray):
            intake.require_fit(name, array, as_float=False, labels=True)
        return leaf if isinstance(leaf, np.integer) else array

    return jax.tree.map_with_path(
        convert, args if isinstance(args, tuple) else (args,), is_leaf=_is_number_list
    )

"""The one way in for data: whatever users hold becomes a NumPy array that means the same, or is refused by name."""

import decimal
import numbers
from typing import Any

import jax
import numpy as np

NUMBERS = (numbers.Number, np.bool_, decimal.Decimal)
LARGE = 2**10  # from here to 2²⁴, a column is refused if float32 has under a hundred steps across it
SHARE_OF_SPREAD = 1e-4  # a rounding error that a quantity can bear


def is_sparse(value: Any) -> bool:
    """Of scipy, JAX or another library. NumPy would read some of them entry by entry."""
    return hasattr(value, "todense")


def is_table(value: Any) -> bool:
    """A frame, a series or any other array that is neither NumPy's nor JAX's."""
    return hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic | jax.Array | type)


def to_numpy(name: str, value: Any, *, labels: bool) -> np.ndarray:
    """An array of numbers. If integers may be `labels`, no two of them may become one."""
    if is_sparse(value):
        raise TypeError(
            f"{name} is sparse, which is not supported: make it dense, as with .toarray() or .todense()"
        )
    if not (is_table(value) and hasattr(value, "columns")):
        label = getattr(value, "name", None)
        return _column(name if label in (None, "") else f"{name} (column {label!r})", value)
    names = getattr(value, "column_names", value.columns)  # as pyarrow has them
    pairs = value.items() if hasattr(value, "items") else [(label, value[label]) for label in names]
    columns = [(title := f"{name} (column {label!r})", _column(title, c)) for label, c in pairs]
    if not columns:
        raise ValueError(f"{name} is empty")
    is_mixed = len({column.dtype.kind.replace("u", "i") for _, column in columns}) > 1
    for title, column in columns:
        require_fit(title, column, as_float=is_mixed or not labels, labels=labels)
    return np.column_stack([column.astype(float) if is_mixed else column for _, column in columns])


def _column(name: str, value: Any) -> np.ndarray:
    kind = str(getattr(value, "dtype", getattr(value, "type", ""))).lower()
    if kind.startswith(("categor", "enum", "dictionary")):
        raise TypeError(
            f"{name} holds categories, not quantities: make dummy columns, or integer codes for labels"
        )
    is_nested = isinstance(value, list | tuple) and value and not isinstance(value[0], NUMBERS)
    if any(map(np.ma.is_masked, value if is_nested else [value])):
        raise ValueError(
            f"{name} has masked entries: drop their rows or fill them, since JAX would ignore the mask"
        )
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype == object:
        array = _from_objects(name, array)
    if array.dtype.kind in "SUT":
        raise TypeError(f"{name} holds text: convert it to numbers, or make dummy columns")
    if array.dtype.kind in "Mm":
        raise TypeError(
            f"{name} holds dates or durations: convert them to a number of days or seconds since a start"
        )
    if array.dtype.names:
        raise TypeError(f"{name} is a structured array: give a frame or a dict of its fields")
    if is_table(value) and array.dtype.kind == "f" and np.isnan(array).any():
        raise ValueError(f"{name} has a missing value in row {np.argwhere(np.isnan(array))[0, 0]}")
    return array


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    kinds = set(map(type, array.flat))
    if all(issubclass(kind, NUMBERS) for kind in kinds):
        inferred = np.array(array.tolist())
        return array.astype(float) if inferred.dtype == object else inferred
    index, entry = next(pair for pair in np.ndenumerate(array) if not isinstance(pair[1], NUMBERS))
    where = f" in row {index[0]}" if index else ""
    raise TypeError(
        f"{name} must hold numbers, with no text, dates or missing values, but has {entry!r}{where}"
    )


def require_fit(name: str, array: np.ndarray, *, as_float: bool, labels: bool) -> None:
    """Refuse large numbers that JAX's 32 bits would wrap around, or merge.

    Merging is mere rounding for a quantity such as a price, if it is small beside the column's spread.
    """
    if array.dtype.kind not in "iuf" or array.dtype.itemsize < 4 or array.size == 0:
        return
    is_integer = array.dtype.kind != "f"
    dtype = jax.dtypes.canonicalize_dtype(float if as_float and is_integer else array.dtype)
    safe = 2**24 if is_integer else LARGE
    if dtype == array.dtype or not max(-float(array.min()), float(array.max())) > safe:
        return
    if dtype.kind != "f":
        if np.any(array.astype(dtype) != array):
            raise ValueError(f"{name} has integers too large for {dtype}: convert it to float, or enable x64")
        return
    columns = array.reshape(len(array) if array.ndim else 1, -1).T
    low, high = columns.min(axis=1).astype(float), columns.max(axis=1).astype(float)
    sizes, spreads = np.maximum(-low, high), high - low
    is_coarse = (sizes > 2**24) | (sizes > LARGE) & (sizes * 2**-23 > spreads / 100)
    is_varied = is_integer | (spreads > 1e-14 * sizes)  # and not a constant with rounding errors
    for i in np.flatnonzero(is_coarse & is_varied):
        if _merges(np.unique(columns[i]), dtype, labels=labels):
            raise ValueError(
                f"{name if array.ndim < 2 else f'{name} (column {i})'} has values that {dtype} would merge: "
                "number ids from 0, subtract an origin from a quantity, or enable x64"
            )


def _merges(values: np.ndarray, dtype: Any, *, labels: bool) -> bool:
    """Of sorted, distinct values. Floats are taken for ids only if they are whole, and many of them merge."""
    with np.errstate(over="ignore", invalid="ignore"):
        merged = np.diff(values)[np.diff(values.astype(dtype)) == 0]
    if not merged.size:
        return False
    are_ids = values.dtype.kind != "f" or (merged.size > len(values) / 100 and np.all(values % 1 == 0))
    return bool(
        (labels and are_ids) or merged.max() > SHARE_OF_SPREAD * (float(values[-1]) - float(values[0]))
    )

"""What is known of the columns: arrays by key, each with one element or row for each column."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

ColumnData = dict[str, np.ndarray]

#: The key of the bool array, columns × datasets, that tells which datasets of a join had a column.
MEASURED = "measured"


def checked(data: Any, width: int) -> ColumnData:
    """Return a copy of the mapping or data frame that a user or a file gives."""
    if not hasattr(data, "items"):
        raise TypeError(f"column_data must be a dict or a data frame; got {type(data).__name__}")
    arrays = {key: _as_array(values) for key, values in data.items()}
    for key, array in arrays.items():
        if not isinstance(key, str):
            raise TypeError(f"the keys of column_data must be strings; got {key!r}")
        if array.shape[:1] != (width,):
            raise ValueError(
                f"column_data[{key!r}] needs one value for each of {width} columns; got shape "
                f"{array.shape}"
            )
    return arrays


def _as_array(values: Any) -> np.ndarray:
    """Return numbers and bools as such, and all else as objects, with None for a missing one."""
    if hasattr(values, "iloc") and values.to_numpy().dtype.kind not in "biuf":
        return np.array(values.astype(object).where(values.notna(), None), object)
    array = np.array(values.detach().cpu().numpy() if isinstance(values, Tensor) else values)
    return array if array.dtype.kind in "biuf" else np.array(values, object)


def possible_names(data: ColumnData | None) -> dict[str, list]:
    """Return the arrays that could name the columns, since they hold distinct strings."""
    lists = {key: array.tolist() for key, array in (data or {}).items() if array.dtype == object}
    return {
        key: values
        for key, values in lists.items()
        if all(isinstance(value, str) for value in values) and len(set(values)) == len(values)
    }


def take(data: ColumnData | None, sources: np.ndarray) -> ColumnData | None:
    """Return the data of the columns `sources`, where -1 is a column that nothing is known of."""
    if not data:
        return data
    return {key: _first_known([(array, sources)]) for key, array in data.items()}


def merge(datasets: Sequence[tuple[ColumnData | None, np.ndarray]]) -> ColumnData | None:
    """Return the data of a join, in which each column has the first value that a dataset knows.

    Each comes with its `sources`: which of its columns each column of the join shows, or -1.
    """
    datasets_by_key: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for data, sources in datasets:
        for key, array in (data or {}).items():
            datasets_by_key.setdefault(key, []).append((array, sources))
    merged = {}
    for key, pairs in datasets_by_key.items():
        if len({array.shape[1:] for array, _ in pairs}) > 1:
            raise ValueError(
                f"column_data[{key!r}] has another shape in each dataset, so they cannot be "
                "joined; delete it, or give it another key in each"
            )
        merged[key] = _first_known(pairs)
    return merged or None


def _first_known(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Merge arrays, each given with its `sources`. What none knows is False, NaN or None."""
    first_array, first_sources = pairs[0]
    width = len(first_sources)
    dtype = np.result_type(*{array.dtype for array, _ in pairs})
    merged = np.zeros((width, *first_array.shape[1:]), dtype)
    is_unknown = np.ones(width, bool)
    for array, sources in pairs:
        if not is_unknown.any():
            return merged
        columns = np.flatnonzero(is_unknown & (sources >= 0))
        values = array[sources[columns]]
        merged[columns] = values
        is_unknown[columns] = is_missing(values)
    if is_unknown.any() and dtype.kind != "b":
        if dtype.kind in "iu":
            merged = merged.astype(np.float64)
        merged[is_unknown] = None if dtype.kind == "O" else np.nan
    return merged


def is_missing(values: np.ndarray) -> np.ndarray | bool:
    """Tell which elements of a vector are None or NaN."""
    if values.ndim > 1 or values.dtype.kind in "biu":
        return False
    if values.dtype.kind == "f":
        return np.isnan(values)
    return np.array([value is None or value != value for value in values.tolist()], bool)


def measured_in(
    datasets: Iterable[tuple[Mapping[Any, np.ndarray], np.ndarray]], categories: list, width: int
) -> np.ndarray:
    """Return "measured" for a join, given each dataset's masks by category, and its `sources`.

    A category that several datasets have counts as measured only where it was in all of them.
    """
    numbers = {category: number for number, category in enumerate(categories)}
    measured = np.zeros((width, len(categories)), bool)
    seen = set()
    for masks, sources in datasets:
        for category, mask in masks.items():
            if category not in numbers:
                continue
            column = np.append(mask, False)[sources]
            if category in seen:
                column &= measured[:, numbers[category]]
            measured[:, numbers[category]] = column
            seen.add(category)
    return measured

"""What a field knows about itself besides its values."""

import collections
import copy
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch import Tensor


class Names(NamedTuple):
    label: str | None = None  # the column that the field came from, where its key is a position
    categories: list | None = None  # by code
    columns: list[str] | None = None
    column_data: dict[str, np.ndarray] | None = None
    open_ended: bool = False  # its file did not state its width
    is_source: bool = False  # its categories are the datasets of a join, as in "measured"
    is_ordered: bool = False  # its categories are listed from the least to the greatest

    def copy(self) -> "Names":
        """Return names whose lists and arrays can be changed without changing these."""
        column_data = self.column_data
        if column_data is not None:
            column_data = {key: array.copy() for key, array in column_data.items()}
        return self._replace(
            categories=copy.copy(self.categories),
            columns=copy.copy(self.columns),
            column_data=column_data,
        )


NO_NAMES = Names()


def checked_names(names: Any, count: int | None, axis: str) -> list[str]:
    """Return the names that a user gives for `count` rows or columns."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{axis}_names must be a sequence of strings; got {names!r}")
    names = names.tolist() if hasattr(names, "tolist") else list(names)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{axis}_names must be strings; got {name!r}. Convert with str")
    if count not in (None, len(names)):
        raise ValueError(f"got {len(names)} names for {count} {axis}s; give one for each")
    return names


def are_names(index: Any) -> bool:
    """Tell whether rows or columns are chosen by their names, and not by numbers or a mask."""
    if isinstance(index, Tensor):  # iterating over one would make a view of each element
        return False
    return isinstance(index, Collection) and isinstance(next(iter(index), None), str)


def are_row_numbers(names: Sequence[str]) -> bool:
    """Tell whether several names count up from 0 or from 1."""
    if len(names) < 2 or names[0] not in ("0", "1"):
        return False
    return all(name == str(number) for number, name in enumerate(names, int(names[0])))


def numbers_of(wanted: list[str], names: Sequence[str] | None) -> np.ndarray:
    """Return the number of each of the `wanted` columns, or -1 if there is none of its name."""
    if names is None:
        raise ValueError("the columns have no names; set column_names, or choose them by number")
    numbers = {name: i for i, name in enumerate(names)}
    if len(numbers) < len(names):
        counts = collections.Counter(names)
        if repeated := [name for name in wanted if counts[name] > 1]:
            raise ValueError(
                f"several columns are named {repeated[0]!r}; choose one by its number, or make "
                "column_names unique"
            )
    return np.array([numbers.get(name, -1) for name in wanted], np.int64)


def numbers_of_rows(wanted: list[str], names: Iterable[str]) -> np.ndarray:
    """Return the number of each of the `wanted` rows. Only those names are held in memory."""
    numbers = dict.fromkeys(wanted, -1)
    for number, name in enumerate(names):
        if name not in numbers:
            continue
        if numbers[name] >= 0:
            raise ValueError(
                f"several rows are named {name!r}; choose rows by number or with a mask, or make "
                "row_names unique"
            )
        numbers[name] = number
    if unknown := [name for name, number in numbers.items() if number < 0]:
        raise ValueError(
            f"{len(unknown)} of the rows are unknown, such as {unknown[0]!r}; choose from row_names"
        )
    return np.array([numbers[name] for name in wanted], np.int64)


def check_index(values: Any, names: Sequence[str] | None, what: str, axis: str) -> None:
    """Raise if a pandas object, which is read by position, is indexed by other names."""
    if names is not None and _is_named(values) and values.index.tolist() != list(names):
        _refuse_index(what, axis)


def check_order(values: Any, names: Sequence[str] | None, what: str, axis: str) -> None:
    """Raise if a pandas object, which is read by position, has these names in another order."""
    if names is None or not _is_named(values) or len(values) != len(names):
        return
    index, expected = values.index.tolist(), list(names)
    if index != expected and set(index) == set(expected):
        _refuse_index(what, axis)


def _is_named(values: Any) -> bool:
    return hasattr(values, "iloc") and values.index.inferred_type == "string"


def _refuse_index(what: str, axis: str) -> NoReturn:
    raise ValueError(
        f"the index of {what} differs from {axis}_names. Line it up with "
        f".loc[list(dataset.{axis}_names)], or pass .to_numpy() to go by position"
    )

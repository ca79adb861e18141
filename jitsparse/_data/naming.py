"""What a field knows about itself besides its values."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Names(NamedTuple):
    label: str | None = None  # the column that the field came from, where its key is a position
    categories: list | None = None  # by code
    columns: list[str] | None = None
    open_ended: bool = False  # its file did not state its width

    def copy(self) -> "Names":
        """Return names whose lists can be changed without changing these."""
        return self._make(own.copy() if isinstance(own, list) else own for own in self)


def checked_names(names: Any, count: int, axis: str) -> list[str]:
    """Return the names that a user gives for `count` rows or columns."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{axis}_names must be a sequence of strings; got {names!r}")
    names = names.tolist() if hasattr(names, "tolist") else list(names)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{axis}_names must be strings; got {name!r}. Convert with str")
    if len(names) != count:
        raise ValueError(f"got {len(names)} names for {count} {axis}s; give one for each")
    return names


def numbers_of(wanted: list[str], names: Sequence[str] | None) -> list[int]:
    """Return the number of each of the `wanted` columns."""
    if names is None:
        raise ValueError("the columns have no names; set column_names, or choose them by number")
    numbers, counts = {name: i for i, name in enumerate(names)}, collections.Counter(names)
    if unknown := [name for name in wanted if name not in numbers]:
        raise ValueError(
            f"{len(unknown)} of the columns are unknown, such as {unknown[0]!r}; choose from "
            f"column_names, which begins {list(names[:3])}"
        )
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise ValueError(f"several columns are named {repeated[0]!r}; choose one by its number")
    return [numbers[name] for name in wanted]

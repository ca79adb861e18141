"""What a dataset knows about its rows, columns and labels besides their values."""

import collections
import itertools
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from jitsparse._runtime import mapping
from jitsparse._runtime.arguments import is_scalar, position, positions
from jitsparse._runtime.interop import to_numpy

CHUNK = 1 << 16  # names that are decoded at a time


@dataclass(frozen=True, eq=False)
class Names:
    """Fields are referred to by their key: a position, or a name if batches are dicts."""

    rows: Sequence[str] | None = None
    columns: Sequence[str] | None = None  # of the first sparse field
    labels: Mapping[Hashable, str] = field(
        default_factory=dict
    )  # the column that a field came from
    categories: Mapping[Hashable, list] = field(default_factory=dict)  # a field's names by code
    classes: list | None = None  # names that the user gave, and that fit no one field
    open_ended: frozenset[Hashable] = frozenset()  # fields whose file did not state their width


def checked_names(names: Any, count: int, axis: str) -> Sequence[str] | None:
    """Return the names that a user gives for `count` rows or columns."""
    if names is None:
        return None
    if not isinstance(names, LazyNames):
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


class LazyNames(Sequence[str]):
    """Names that are made into strings only when asked for. It compares as a list does."""

    @abstractmethod
    def take(self, rows: np.ndarray) -> list[str]:
        """Return the names of checked `rows`."""

    def __getitem__(self, index: Any) -> Any:
        if is_scalar(index):
            return self.take(np.array([position(index, len(self))]))[0]
        return self.take(positions(index, len(self)))

    def __iter__(self) -> Iterator[str]:
        return (
            name for first in range(0, len(self), CHUNK) for name in self[first : first + CHUNK]
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | LazyNames) and list(self) == list(other)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(list(self), dtype or object)

    def __repr__(self) -> str:
        return f"<{len(self):,} names: {', '.join(map(repr, self[:3]))}{', ...' * (len(self) > 3)}>"


def take(names: Sequence[str], rows: np.ndarray) -> list[str]:
    return names.take(rows) if isinstance(names, LazyNames) else [names[i] for i in rows.tolist()]


class EncodedNames(LazyNames):
    """UTF-8 strings end to end, and where each begins. Both arrays may be mapped."""

    def __init__(self, offsets: Any, text: Any) -> None:
        self.offsets: Tensor = mapping.unpack(offsets)
        self.text: Tensor = mapping.unpack(text)

    def __reduce__(self) -> tuple:
        return EncodedNames, (mapping.pack(self.offsets), mapping.pack(self.text))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, rows: np.ndarray) -> list[str]:
        offsets, text = to_numpy(self.offsets), to_numpy(self.text).data
        bounds = zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)
        return [str(text[start:stop], "utf-8") for start, stop in bounds]


def encode(names: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the lengths and the bytes of some names at a time."""
    for first in range(0, len(names), CHUNK):
        encoded = [name.encode() for name in names[first : first + CHUNK]]
        yield np.fromiter(map(len, encoded), np.int64), np.frombuffer(b"".join(encoded), np.uint8)


class SelectedNames(LazyNames):
    def __init__(self, names: Sequence[str], rows: np.ndarray) -> None:
        self.names, self.rows = names, rows

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray) -> list[str]:
        return take(self.names, self.rows[rows])


class JoinedNames(LazyNames):
    def __init__(self, parts: Sequence[Sequence[str]]) -> None:
        self.parts, self.starts = parts, np.array([0, *itertools.accumulate(map(len, parts))])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, rows: np.ndarray) -> list[str]:
        parts, names = np.searchsorted(self.starts, rows, "right") - 1, np.empty(len(rows), object)
        for part in np.unique(parts).tolist():
            names[parts == part] = take(self.parts[part], rows[parts == part] - self.starts[part])
        return names.tolist()

"""A choice of columns, with the tables that apply it. Recent ones are kept for the next batch."""

import collections
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._runtime.arguments import as_positions
from jitsparse._runtime.cuda import queue_of, upload
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.memo import Memo

LARGEST_TABLE = 1 << 24  # columns; a wider matrix is searched instead
KEPT = 8  # choices


def pays_for_tables(n_columns: int, nnz: int) -> bool:
    """Tell whether tables as long as a matrix is wide are in proportion to its entries."""
    return n_columns <= min(LARGEST_TABLE, 64 * nnz + (1 << 16))


class Tables(NamedTuple):
    """Where each column goes. It may be chosen more than once, so its places form a chain."""

    is_chosen: np.ndarray  # by column, in bytes, so that it fits the nearest cache
    first: np.ndarray  # by column, its first place or -1
    following: np.ndarray  # by place, the next place of the same column or -1


class Choice:
    """Checked `columns` out of `n_columns`, in any order and with any repeats.

    They go to `places` among `width`, by default one after another.
    """

    def __init__(
        self, columns: np.ndarray, n_columns: int, places: Any = None, width: int | None = None
    ) -> None:
        order = np.argsort(columns, kind="stable")
        self.n_columns, self.width = n_columns, len(columns) if width is None else width
        self.ascending, self.places = columns[order], order if places is None else places[order]
        self.is_ascending = bool((columns[1:] > columns[:-1]).all())
        self.has_repeats = bool((self.ascending[1:] == self.ascending[:-1]).any())
        self._uploaded: dict[Hashable, tuple[Tensor, Tensor]] = {}

    @functools.cached_property
    def tables(self) -> Tables:
        places, ascending = self.places, self.ascending
        dtype = np.int16 if self.width < 2**15 else np.int32
        first, following = np.full(self.n_columns, -1, dtype), np.full(self.width, -1, dtype)
        repeats = np.flatnonzero(ascending[1:] == ascending[:-1])
        following[places[repeats]] = places[repeats + 1]
        first[np.delete(ascending, repeats + 1)] = np.delete(places, repeats + 1)
        return Tables(
            np.greater_equal(first, 0).view(np.uint8),
            first,
            following if len(repeats) else following[:0],
        )

    def sorted_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the columns in ascending order, and the place of each."""
        if (queue := queue_of(device)) not in self._uploaded:
            arrays = self.ascending, self.places
            ascending, places = (upload(to_torch(array), device) for array in arrays)
            self._uploaded[queue] = ascending, places
        return self._uploaded[queue]


_recent = collections.deque[tuple[Any, Choice]](maxlen=KEPT)
_downloaded = Memo[Tensor]()


def choice_of(columns: Tensor | range, n_columns: int) -> Choice:
    """Return the choice that numbers, a mask or a range stand for."""
    key = columns if isinstance(columns, range) else _on_host(columns)
    for known, choice in tuple(_recent):
        if choice.n_columns == n_columns and _same(known, key):
            return choice
    key = key if isinstance(key, range) else key.copy()  # the caller may change its own
    choice = Choice(as_positions(key, n_columns, "column"), n_columns)
    _recent.appendleft((key, choice))
    return choice


def _same(known: Any, key: Any) -> bool:
    if isinstance(known, range) or isinstance(key, range):
        return type(known) is type(key) and known == key
    return known.dtype == key.dtype and np.array_equal(known, key)


def _on_host(columns: Tensor) -> np.ndarray:
    """Return the elements of a tensor, waiting for a GPU only if they are new."""
    if columns.is_cpu or columns.is_inference():
        return to_numpy(columns.cpu())
    if (host := _downloaded.get(columns)) is None:
        host = _downloaded.put(columns, columns.cpu())
    return to_numpy(host)

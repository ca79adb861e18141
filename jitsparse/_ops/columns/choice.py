"""A choice of columns, with the tables that apply it. Recent ones are kept for the next batch."""

import collections
import functools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._runtime.arguments import as_positions
from jitsparse._runtime.cpu import In
from jitsparse._runtime.cuda import queue_of, upload
from jitsparse._runtime.dtypes import DTYPES
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.memo import Memo

LARGEST_TABLE = 1 << 24  # columns; a wider matrix is searched instead
KEPT = 8  # choices


def pays_for_tables(n_columns: int, nnz: int) -> bool:
    """Tell whether tables as long as a matrix is wide are in proportion to its entries."""
    return n_columns <= min(LARGEST_TABLE, 64 * nnz + (1 << 16))


class Tables(NamedTuple):
    """Where each column goes. It may be chosen more than once, so its places form a chain."""

    is_chosen: In  # by column, in bytes, so that it fits the nearest cache
    first_place: In  # by column, or -1
    next_place: In  # by place, that of the same column or -1; empty if no column repeats


class Choice:
    """Checked `columns` out of `n_columns`, in any order and with any repeats.

    They go to `places` among `width` columns of the result, by default one after another.
    """

    def __init__(
        self,
        columns: np.ndarray,
        n_columns: int,
        places: np.ndarray | None = None,
        width: int | None = None,
    ) -> None:
        order = np.argsort(columns, kind="stable")
        self.n_columns = n_columns
        self.width = len(columns) if width is None else width
        self.sorted_columns = columns[order]
        self.places = order if places is None else places[order]  # of the sorted columns
        self.is_ascending = bool((columns[1:] > columns[:-1]).all())
        self.has_repeats = bool((self.sorted_columns[1:] == self.sorted_columns[:-1]).any())
        self._uploaded: dict[Hashable, tuple[Tensor, Tensor]] = {}

    @property
    def place_dtype(self) -> torch.dtype:
        """The type of the places in `tables`."""
        return torch.int16 if self.width < 2**15 else torch.int32

    @functools.cached_property
    def tables(self) -> Tables:
        columns, places = self.sorted_columns, self.places
        dtype = DTYPES[self.place_dtype]
        repeats = np.flatnonzero(columns[1:] == columns[:-1]) + 1
        first_place = np.full(self.n_columns, -1, dtype)
        first_place[np.delete(columns, repeats)] = np.delete(places, repeats)
        next_place = np.full(self.width if self.has_repeats else 0, -1, dtype)
        next_place[places[repeats - 1]] = places[repeats]
        is_chosen = np.greater_equal(first_place, 0).view(np.uint8)
        return Tables(is_chosen, first_place, next_place)

    def sorted_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the columns in ascending order, and the place of each."""
        queue = queue_of(device)
        if queue not in self._uploaded:
            columns = upload(to_torch(self.sorted_columns), device)
            self._uploaded[queue] = columns, upload(to_torch(self.places), device)
        return self._uploaded[queue]


_recent = collections.deque[tuple[np.ndarray | range, Choice]](maxlen=KEPT)
_host_copies = Memo[Tensor]()


def choice_of(columns: Tensor | range, n_columns: int) -> Choice:
    """Return the choice that numbers, a mask or a range stand for."""
    key = columns if isinstance(columns, range) else _on_host(columns)
    for recent_key, choice in tuple(_recent):
        if choice.n_columns == n_columns and _are_equal(recent_key, key):
            return choice
    if not isinstance(key, range):
        key = key.copy()  # the caller may change its own
    choice = Choice(as_positions(key, n_columns, "column"), n_columns)
    _recent.appendleft((key, choice))
    return choice


def _are_equal(first: np.ndarray | range, second: np.ndarray | range) -> bool:
    if isinstance(first, range) or isinstance(second, range):
        return type(first) is type(second) and first == second
    return first.dtype == second.dtype and first.tobytes() == second.tobytes()


def _on_host(columns: Tensor) -> np.ndarray:
    """Return the elements of a tensor, waiting for a GPU only if they are new."""
    if columns.is_cpu or columns.is_inference():
        return to_numpy(columns.cpu())
    host_copy = _host_copies.get(columns)
    if host_copy is None:
        host_copy = _host_copies.put(columns, columns.cpu())
    return to_numpy(host_copy)

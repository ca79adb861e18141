"""Epochs in which every batch comes from one group of rows.

Each group is put in order as a dataset of its own would be, and cut into batches. Those are then
interleaved, and dealt out to the ranks. Like `Order`, the result must never change.
"""

import warnings
import zlib
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from jitsparse._data import column_data
from jitsparse._loader.order import Key, Order, Rows, seeds_of, share, shuffle
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.dtypes import numpy_index_dtype
from jitsparse._runtime.interop import to_host_array

# The three uses of random numbers in an epoch. Each has a stream of its own.
_ROWS, _QUOTAS, _BATCHES = range(3)


class Batches(NamedTuple):
    rows: Rows
    bounds: np.ndarray  # the position at which each batch begins, and the last one ends


class Groups:
    """The rows of each group, and how many of them an epoch takes."""

    def __init__(
        self, groups: Any, size: int, order: Order, *, batch_size: int | None, drop_last: bool
    ) -> None:
        if batch_size is None:
            raise ValueError("groups needs a batch_size")
        order.check_can_be_listed()
        _, codes, sizes = np.unique(_checked(groups, size), return_inverse=True, return_counts=True)
        self.checksum = zlib.crc32(codes.astype(np.int64).data)
        #: The rows in the order of their groups, and where each group begins among them.
        self.rows_by_group = np.argsort(codes, kind="stable").astype(numpy_index_dtype(size))
        self.starts = np.append(0, sizes.cumsum())
        self.order = order
        self.batch_size = batch_size
        self.drop_last = drop_last
        shares = sizes
        if order.cumulative is not None:
            shares = np.bincount(codes, np.diff(order.cumulative, prepend=0))
        least, remainders = np.divmod(shares * order.length(size), shares.sum())
        #: The rows that each group gives in every epoch, and its chance of giving one more.
        self.least = least.astype(np.int64)
        self.chances = remainders / shares.sum()
        if size and self.count(ranks=1) == 0:
            warnings.warn(
                f"every epoch is empty: no group fills a batch of {batch_size} rows, and drop_last "
                "drops the others. Use a smaller batch_size",
                stacklevel=3,
            )

    def _batches_in(self, quotas: np.ndarray) -> np.ndarray:
        rounding = 0 if self.drop_last else self.batch_size - 1
        return (quotas + rounding) // self.batch_size

    def quotas(self, seed: int | None, epoch: int) -> np.ndarray:
        """Return how many rows each group gives, with its share rounded up or down by lot.

        Groups for which one more row means one more batch draw lots among themselves, so that all
        epochs have as many batches.
        """
        quotas = self.least.copy()
        n_spare = self.order.length(len(self.rows_by_group)) - int(quotas.sum())
        bits = np.random.PCG64(seeds_of(seed, _key(epoch, _QUOTAS)))
        lots = np.random.Generator(bits).random(len(quotas))
        adds_batch = self._batches_in(quotas + 1) > self._batches_in(quotas)
        n_adding = min(int(np.ceil(self.chances[adds_batch].sum() - 1e-9)), n_spare)
        for takes_part, n_winners in (adds_batch, n_adding), (~adds_batch, n_spare - n_adding):
            candidates = np.flatnonzero(takes_part & (self.chances > 0))
            chance, lot = self.chances[candidates], lots[candidates]
            odds = lot * (1 - chance) / ((1 - lot) * chance)  # Pareto sampling
            winners = candidates[np.argsort(odds, kind="stable")[:n_winners]]
            quotas[winners] += 1
        return quotas

    def count(self, ranks: int) -> int:
        """Return the batches that each rank gets."""
        n_batches = int(self._batches_in(self.quotas(seed=0, epoch=0)).sum())
        return ceil_div(n_batches, ranks)

    def epoch(self, size: int, seed: int | None, epoch: int, rank: int, ranks: int) -> Batches:
        """Return one rank's batches. The first ones are repeated to give all ranks as many."""
        if size != len(self.rows_by_group):
            raise ValueError(
                f"there are {len(self.rows_by_group)} codes in groups, but now {size} rows"
            )

        # List the rows of the epoch, group after group.
        quotas = self.quotas(seed or 0, epoch)
        group_ends = quotas.cumsum()
        group_starts = group_ends - quotas
        batch_counts = self._batches_in(quotas)
        rows = np.empty(quotas.sum(), self.rows_by_group.dtype)
        for group in np.flatnonzero(batch_counts).tolist():
            group_rows = self._rows(group, int(quotas[group]), seed, epoch)
            rows[group_starts[group] : group_ends[group]] = group_rows

        # Cut them into batches.
        group_of_batch = np.repeat(np.arange(len(batch_counts)), batch_counts)
        first_batches = batch_counts.cumsum() - batch_counts
        number_in_group = np.arange(len(group_of_batch)) - first_batches[group_of_batch]
        batch_starts = group_starts[group_of_batch] + number_in_group * self.batch_size
        batch_lengths = np.minimum(group_ends[group_of_batch] - batch_starts, self.batch_size)

        # Interleave the batches, and take this rank's share.
        if self.order.is_random:  # a group's batches keep their order, and so its blocks stay whole
            seeds = seeds_of(seed, _key(epoch, _BATCHES))
            turns = group_of_batch[shuffle(len(group_of_batch), seeds)]
            order = np.argsort(np.argsort(turns, kind="stable"))
        else:
            order = np.argsort(rows[batch_starts])
        if len(order):
            dealt = share(np.arange, len(order), rank, ranks, in_turn=True)
            order = order[dealt(0, ceil_div(len(order), ranks))]
        bounds = np.append(0, batch_lengths[order].cumsum())
        shifts = batch_starts[order] - bounds[:-1]

        def rows_between(start: int, stop: int) -> np.ndarray:
            positions = np.arange(start, stop)
            batches = np.searchsorted(bounds, positions, side="right") - 1
            return rows[positions + shifts[batches]].astype(np.int64)

        return Batches(rows_between, bounds)

    def _rows(self, group: int, quota: int, seed: int | None, epoch: int) -> np.ndarray:
        """Return the `quota` rows that one group gives to an epoch, in their order."""
        group_rows = self.rows_by_group[self.starts[group] : self.starts[group + 1]]
        cumulative = self.order.cumulative
        if cumulative is not None:
            before = np.where(group_rows > 0, cumulative[group_rows - 1], 0)
            cumulative = np.cumsum(cumulative[group_rows] - before)
        key = (*_key(epoch, _ROWS), group)
        chosen = self.order.chosen(len(group_rows), cumulative, quota, seed, key)
        mixed = self.order.mixed(chosen, quota, seed, (*key, 1))
        return group_rows[mixed(0, quota)]


def _key(epoch: int, use: int) -> Key:
    """Return the key of a stream of random numbers. It is longer than any that `Order` uses."""
    return epoch, 0, 0, 0, use


def _checked(groups: Any, size: int) -> np.ndarray:
    """Return the code or name of each of `size` rows."""
    codes = to_host_array(groups) if isinstance(groups, Tensor) else np.asarray(groups)
    if codes.shape != (size,):
        raise ValueError(f"groups must hold one code for each of {size} rows; got {codes.shape}")
    if codes.dtype.kind in "Of":
        is_missing = groups.isna() if hasattr(groups, "isna") else column_data.is_missing(codes)
        if np.any(is_missing):
            row = int(np.argmax(is_missing))
            raise ValueError(
                f"groups has a missing value, {codes[row]}, for row {row}; give such rows a group "
                "of their own, or leave them out with select"
            )
    if codes.dtype.kind not in "biuUSO" and size:
        raise TypeError(f"groups must be integer codes or names; got {codes.dtype}")
    return codes

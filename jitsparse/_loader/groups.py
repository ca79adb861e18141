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
from jitsparse._loader.order import Order, Rows, seeds_of, share, shuffle
from jitsparse._runtime.dtypes import numpy_index_dtype
from jitsparse._runtime.interop import to_host_array

_ROWS, _QUOTAS, _BATCHES = range(3)  # keep the random numbers of these apart


class Batches(NamedTuple):
    rows: Rows
    bounds: np.ndarray  # the position at which each batch begins, and the last one ends


class Groups:
    """The rows of each group, and how many of them an epoch takes."""

    def __init__(
        self, groups: Any, size: int, order: Order, batch_size: int | None, drop_last: bool
    ) -> None:
        if batch_size is None:
            raise ValueError("groups needs a batch_size")
        order.check_can_be_listed()
        _, codes, sizes = np.unique(_checked(groups, size), return_inverse=True, return_counts=True)
        self.checksum = zlib.crc32(codes.astype(np.int64).data)
        self.members = np.argsort(codes, kind="stable").astype(numpy_index_dtype(size))
        self.starts = np.append(0, sizes.cumsum())
        self.order, self.batch_size, self.drop_last = order, batch_size, drop_last
        shares = sizes
        if order.cumulative is not None:
            shares = np.bincount(codes, np.diff(order.cumulative, prepend=0))
        least, rest = np.divmod(shares * order.length(size), shares.sum())
        self.least, self.chances = least.astype(np.int64), rest / shares.sum()
        if size and self.count(ranks=1) == 0:
            warnings.warn(
                f"every epoch is empty: no group fills a batch of {batch_size} rows, and drop_last "
                "drops the others. Use a smaller batch_size",
                stacklevel=3,
            )

    def _batches_in(self, quotas: np.ndarray) -> np.ndarray:
        return quotas // self.batch_size if self.drop_last else -(-quotas // self.batch_size)

    def quotas(self, seed: int | None, epoch: int) -> np.ndarray:
        """Return how many rows each group gives, with its share rounded up or down by lot.

        Groups for which one more row means one more batch draw lots among themselves, so that all
        epochs have as many batches.
        """
        quotas = self.least.copy()
        spare = self.order.length(len(self.members)) - int(quotas.sum())
        bits = np.random.PCG64(seeds_of(seed, (epoch, 0, 0, 0, _QUOTAS)))
        lots = np.random.Generator(bits).random(len(quotas))
        adds_batch = self._batches_in(quotas + 1) > self._batches_in(quotas)
        adding = min(int(np.ceil(self.chances[adds_batch].sum() - 1e-9)), spare)
        for among, count in (adds_batch, adding), (~adds_batch, spare - adding):
            drawn = np.flatnonzero(among & (self.chances > 0))
            chance, lot = self.chances[drawn], lots[drawn]
            odds = lot * (1 - chance) / ((1 - lot) * chance)  # Pareto sampling
            quotas[drawn[np.argsort(odds, kind="stable")[:count]]] += 1
        return quotas

    def count(self, ranks: int) -> int:
        """Return the batches that each rank gets."""
        return -(-int(self._batches_in(self.quotas(0, 0)).sum()) // ranks)

    def epoch(self, size: int, seed: int | None, epoch: int, rank: int, ranks: int) -> Batches:
        """Return one rank's batches. The first ones are repeated to give all ranks as many."""
        if size != len(self.members):
            raise ValueError(f"there are {len(self.members)} codes in groups, but now {size} rows")
        quotas = self.quotas(seed or 0, epoch)
        ends, counts = quotas.cumsum(), self._batches_in(quotas)
        rows = np.empty(quotas.sum(), self.members.dtype)
        for group in np.flatnonzero(counts).tolist():
            own = self._rows(group, int(quotas[group]), seed, epoch)
            rows[ends[group] - len(own) : ends[group]] = own
        groups = np.repeat(np.arange(len(counts)), counts)
        within = np.arange(len(groups)) - (counts.cumsum() - counts)[groups]
        firsts = (ends - quotas)[groups] + within * self.batch_size
        lengths = np.minimum(ends[groups] - firsts, self.batch_size)
        if self.order.is_random:  # a group's batches keep their order, and so its blocks stay whole
            turns = groups[shuffle(len(groups), seeds_of(seed, (epoch, 0, 0, 0, _BATCHES)))]
            order = np.argsort(np.argsort(turns, kind="stable"))
        else:
            order = np.argsort(rows[firsts])
        if len(order):
            dealt = share(np.arange, len(order), rank, ranks, in_turn=True)
            order = order[dealt(0, -(-len(order) // ranks))]
        bounds = np.append(0, lengths[order].cumsum())
        shifts = firsts[order] - bounds[:-1]

        def between(start: int, stop: int) -> np.ndarray:
            positions = np.arange(start, stop)
            batches = np.searchsorted(bounds, positions, side="right") - 1
            return rows[positions + shifts[batches]].astype(np.int64)

        return Batches(between, bounds)

    def _rows(self, group: int, quota: int, seed: int | None, epoch: int) -> np.ndarray:
        members, order = self.members[self.starts[group] : self.starts[group + 1]], self.order
        key, weights = (epoch, 0, 0, 0, _ROWS, group), order.cumulative
        if weights is not None:
            weights = np.cumsum(weights[members] - np.where(members, weights[members - 1], 0))
        chosen = order.chosen(len(members), weights, quota, seed, key)
        return members[order.mixed(chosen, quota, seed, (*key, 1))(0, quota)]


def _checked(groups: Any, size: int) -> np.ndarray:
    """Return the code or name of each of `size` rows."""
    codes = to_host_array(groups) if isinstance(groups, Tensor) else np.asarray(groups)
    if codes.shape != (size,):
        raise ValueError(f"groups must hold one code for each of {size} rows; got {codes.shape}")
    if codes.dtype.kind in "Of":
        is_missing = groups.isna() if hasattr(groups, "isna") else column_data.is_missing(codes)
        for row in np.flatnonzero(is_missing)[:1]:
            raise ValueError(
                f"groups has a missing value, {codes[row]}, for row {row}; give such rows a group "
                "of their own, or leave them out with select"
            )
    if codes.dtype.kind not in "biuUSO" and size:
        raise TypeError(f"groups must be integer codes or names; got {codes.dtype}")
    return codes

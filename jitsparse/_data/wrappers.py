"""Seeing through torch's `Subset` and `ConcatDataset`, so that their batches are cut in bulk."""

import bisect
import itertools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from jitsparse._data.dataset import SparseDataset
from jitsparse._data.joining import join
from jitsparse._data.samples import Selection
from jitsparse._data.table import Table
from jitsparse._runtime.arguments import position, positions


def resolve(dataset: Any) -> Table | None:
    """Return the table behind a dataset, or None if any of the user's code makes its samples."""
    if _reads_like(dataset, SparseDataset):
        return dataset._table
    if _reads_like(dataset, Subset) and (inner := resolve(dataset.dataset)) is not None:
        rows = positions(dataset.indices, len(inner))
        if len(rows) != len(dataset):
            raise TypeError("a Subset's indices must be row numbers; got a boolean mask")
        return inner.select(rows.copy())  # they were checked, so the user must not change them
    if _reads_like(dataset, ConcatDataset):
        tables = [table for table in map(resolve, dataset.datasets) if table is not None]
        return join(tables, None) if len(tables) == len(dataset.datasets) else None
    return None


def _reads_like(dataset: object, base: type) -> bool:
    return isinstance(dataset, base) and all(
        getattr(type(dataset), name, None) is getattr(base, name, None)
        for name in ("__getitem__", "__getitems__")
    )


class TableDataset(Dataset):
    """A wrapper as torch's fetcher should see it: one that hands over whole batches."""

    def __init__(self, dataset: Any, table: Table | None = None) -> None:
        self.dataset, self._table = dataset, resolve(dataset) if table is None else table

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __getitems__(self, rows: Any) -> Selection:
        assert self._table is not None
        return Selection(self._table, positions(rows, len(self._table)))

    def __reduce__(self) -> tuple:
        return TableDataset, (self.dataset,)  # only a dataset knows to travel as its path


# A plain DataLoader asks a ConcatDataset for one sample at a time, and a member cannot know what it
# has been joined to. So the class gets the hook for whole batches that torch's fetcher looks for.
# It exists only on a ConcatDataset of our datasets.

_joins = weakref.WeakKeyDictionary[ConcatDataset, tuple[list[Table], Table | None]]()


def _batch_hook(dataset: ConcatDataset) -> Callable[[Any], Selection]:
    leaves = _leaves(dataset)
    if leaves is not None:
        tables = list({id(leaf): leaf._table for leaf in leaves}.values())
        if _joins.get(dataset, [None])[0] != tables:
            _joins[dataset] = tables, _join_if_alike(tables)
        if (table := _joins[dataset][1]) is not None:
            starts = itertools.accumulate(map(len, tables), initial=0)
            firsts = dict(zip(dict.fromkeys(map(id, leaves)), starts, strict=False))
            return lambda rows: Selection(
                table, positions([_route(dataset, row, firsts) for row in rows], len(table))
            )
    raise AttributeError("__getitems__")


def _join_if_alike(tables: list[Table]) -> Table | None:
    """Return the join, or None for unlike members, whose batches may each come from just one."""
    try:
        return join(tables, None)
    except (TypeError, ValueError) as error:
        if any(table.names.columns or table.names.categories for table in tables):
            warnings.warn(f"the members of a ConcatDataset are not lined up: {error}", stacklevel=2)
        return None


def _leaves(dataset: Any) -> list[SparseDataset] | None:
    if _reads_like(dataset, SparseDataset):
        return [dataset]
    if _reads_like(dataset, Subset):
        return _leaves(dataset.dataset)
    if not _reads_like(dataset, ConcatDataset):
        return None
    found = []
    for member in dataset.datasets:
        if (leaves := _leaves(member)) is None:
            return None
        found += leaves
    return found


def _route(dataset: Any, row: Any, firsts: dict[int, int]) -> int:
    """Follow a row through wrappers, as they stand now, to its number in the join of the leaves."""
    row = position(row, len(dataset))
    if isinstance(dataset, Subset):
        return _route(dataset.dataset, dataset.indices[row], firsts)
    if isinstance(dataset, ConcatDataset):
        member = bisect.bisect_right(dataset.cumulative_sizes, row)
        before = dataset.cumulative_sizes[member - 1] if member else 0
        return _route(dataset.datasets[member], row - before, firsts)
    return firsts[id(dataset)] + row


if not hasattr(ConcatDataset, "__getitems__"):
    ConcatDataset.__getitems__ = property(_batch_hook)  # type: ignore[attr-defined]

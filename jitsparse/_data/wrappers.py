"""Seeing through torch's `Subset` and `ConcatDataset`, so that their batches are cut in bulk."""

from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from jitsparse._data.dataset import SparseDataset
from jitsparse._data.samples import Selection
from jitsparse._data.table import Table
from jitsparse._runtime.arguments import positions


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
        return Table.join(tables) if len(tables) == len(dataset.datasets) else None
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

"""The dataset that shows a table, and how to see through torch's own datasets to one."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from jitsparse._compat.call_stack import asking_concatenation, waiting_collate_function
from jitsparse._csr import as_csr, is_sparse
from jitsparse._data import joining
from jitsparse._data.field import Field
from jitsparse._data.samples import for_collation
from jitsparse._data.table import Table
from jitsparse._ops.rows import BatchFormat
from jitsparse._runtime.arguments import as_position, as_positions, is_scalar
from jitsparse._runtime.dtypes import DTYPES
from jitsparse._runtime.hints import Position, Positions
from jitsparse._runtime.tracing import uncompiled

_READABLE_LAYOUTS = torch.strided, torch.sparse_coo, torch.sparse_csr


class TableDataset(Dataset):
    """A dataset that shows a table, and hands torch's fetcher whole batches."""

    _table: Table

    def __init__(self, table: Table) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: Position | Positions) -> Any:
        return _item(self, index, asking_concatenation())

    def __getitems__(self, rows: Positions) -> list:
        """Return the samples of a batch, for a `DataLoader` to collate."""
        numbers = as_positions(rows, len(self._table))
        if type(self).__getitem__ is not TableDataset.__getitem__:
            return [self[row] for row in numbers.tolist()]
        return for_collation(self._table, numbers, waiting_collate_function())


def table_behind(dataset: TableDataset) -> Table:
    return dataset._table


def table_of_samples(dataset: TableDataset) -> Table:
    """Return the table behind a dataset, unless the dataset's samples are not that table's."""
    if not reads_like(dataset, TableDataset):
        raise TypeError(
            f"{type(dataset).__name__} makes its own samples, which a view would not give. Make "
            "the view first and wrap that, or use torch's Subset and ConcatDataset"
        )
    return dataset._table


def resolve(dataset: Any) -> Table | None:
    """Return the table behind a dataset, or None if any of the user's code makes its samples."""
    if reads_like(dataset, TableDataset):
        return dataset._table
    if reads_like(dataset, Subset) and (inner := resolve(dataset.dataset)) is not None:
        rows = inner.row_positions(dataset.indices)
        if len(rows) != len(dataset):
            raise TypeError("a Subset's indices must be row numbers; got a boolean mask")
        return inner.select_rows(rows.copy())  # they were checked, so the user must not change them
    if reads_like(dataset, ConcatDataset):
        tables = [table for table in map(resolve, dataset.datasets) if table is not None]
        has_tensor_dataset = any(table.gives_lists for table in tables)  # a join gives tuples
        if has_tensor_dataset or len(tables) < len(dataset.datasets):
            _check_named_alike(list(_our_datasets_in(dataset)))
            return None
        return joining.join(tables, None)
    if reads_like(dataset, TensorDataset):
        return _table_of_tensors(dataset.tensors)
    return None


def _table_of_tensors(tensors: tuple[Tensor, ...]) -> Table | None:
    """Return the table of a `TensorDataset` that holds a sparse matrix, if it is that simple."""
    if not all(map(_is_plain_field, tensors)) or not any(map(is_sparse, tensors)):
        return None
    if len({tensor.device for tensor in tensors}) > 1:
        return None
    fields = [Field.of(as_csr(tensor) if is_sparse(tensor) else tensor) for tensor in tensors]
    return Table(dict(enumerate(fields)), gives_lists=True)


def _is_plain_field(tensor: Tensor) -> bool:
    """Tell whether a table gives the same batches of a tensor as stacking its rows does."""
    if type(tensor) is not Tensor or tensor.requires_grad:
        return False
    is_matrix_or_dense = not is_sparse(tensor) or (tensor.ndim, tensor.dense_dim()) == (2, 0)
    return is_matrix_or_dense and tensor.layout in _READABLE_LAYOUTS and tensor.dtype in DTYPES


def reads_like(dataset: object, base: type) -> bool:
    """Tell whether a dataset is of a class, and makes its samples as that class does."""
    return isinstance(dataset, base) and all(
        getattr(type(dataset), name, None) is getattr(base, name, None)
        for name in ("__getitem__", "__getitems__")
    )


@uncompiled
def _item(dataset: TableDataset, index: Any, concatenation: ConcatDataset | None) -> Any:
    """Serve `dataset[index]`. A `ConcatDataset` gets the row with the columns and codes of all."""
    table = dataset._table
    if not is_scalar(index):
        return table.read(table.row_positions(index), BatchFormat())
    rows = [as_position(index, len(table))]
    if concatenation is not None:
        join = vars(concatenation).get("_jitsparse") or _Join(concatenation)
        join.refresh([dataset])
        if join.table is not None:
            table, rows = join.table, [join.first_rows[id(dataset)] + rows[0]]
    return table.samples(np.array(rows))[0]


class _Join:
    """Our datasets within a `ConcatDataset`, as one table. It is kept there, but is not pickled.

    Called with some rows, it serves as the `__getitems__` that a `ConcatDataset` lacks, so that a
    plain `DataLoader` reads each later batch in one gather.
    """

    def __init__(self, concatenation: ConcatDataset) -> None:
        self.concatenation = concatenation
        self.table: Table | None = None  # unless each dataset must give its own samples
        self.first_rows: dict[int, int] = {}  # by a dataset's id, its first row in `table`
        self._tables: list[tuple[TableDataset, Table]] = []  # as they were joined
        vars(concatenation)["_jitsparse"] = self
        if reads_like(concatenation, ConcatDataset):
            vars(concatenation).setdefault("__getitems__", self)

    def __reduce__(self) -> tuple:
        return type(None), ()

    def __call__(self, indices: Sequence[int]) -> list:
        if self.table is not None:
            places = [_place_in(self.concatenation, index) for index in indices]
            self.refresh([dataset for dataset, _ in places])
        if self.table is None:
            return [self.concatenation[index] for index in indices]
        rows = [self.first_rows[id(dataset)] + row for dataset, row in places]
        return for_collation(self.table, np.array(rows, np.int64), waiting_collate_function())

    def refresh(self, needed: list[TableDataset]) -> None:
        """Join the datasets again if any has changed, or if one that is `needed` is new."""
        is_unchanged = all(dataset._table is table for dataset, table in self._tables)
        if is_unchanged and all(id(dataset) in self.first_rows for dataset in needed):
            return
        distinct = {id(dataset): dataset for dataset in _our_datasets_in(self.concatenation)}
        datasets = list(distinct.values())
        self.table = _joined(datasets) if _is_plain(self.concatenation) else None
        if self.table is None:
            _check_named_alike(datasets)
        starts = itertools.accumulate((len(dataset._table) for dataset in datasets), initial=0)
        self.first_rows = dict(zip(distinct, starts, strict=False))
        self._tables = [(dataset, dataset._table) for dataset in datasets]


def _joined(datasets: list[TableDataset]) -> Table | None:
    """Return the join, or None if only shapes forbid it: each batch may come from one dataset."""
    try:
        return joining.join([dataset._table for dataset in datasets], None)
    except (TypeError, ValueError):
        if _are_named_alike(datasets) and not _have_one_schema(datasets):
            return None
        raise


def _have_one_schema(datasets: list[TableDataset]) -> bool:
    tables = [dataset._table for dataset in datasets]
    schemas = [
        [(key, field.reader.schema) for key, field in table.fields.items()] for table in tables
    ]
    return all(schema == schemas[0] for schema in schemas)


def _are_named_alike(datasets: list[TableDataset]) -> bool:
    """Tell whether some datasets have the same columns and classes, if any."""

    def names_of(table: Table) -> list:
        names = [(field.names.columns, field.names.categories) for field in table.fields.values()]
        return [table.stray_classes, *filter(any, names)]

    all_names = [names_of(dataset._table) for dataset in datasets]
    return all(names == all_names[0] for names in all_names)


def _check_named_alike(datasets: list[TableDataset]) -> None:
    if not _are_named_alike(datasets):
        raise ValueError(
            "the datasets in a ConcatDataset differ in their column names or classes, and cannot "
            "be lined up where your own code makes the samples. Join them with jitsparse.concat "
            "and wrap that, or reindex each first"
        )


def _our_datasets_in(dataset: object) -> Iterator[TableDataset]:
    """Yield our datasets within any number of torch's `Subset` and `ConcatDataset`."""
    if isinstance(dataset, TableDataset):
        yield dataset
    elif isinstance(dataset, Subset):
        yield from _our_datasets_in(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for inner in dataset.datasets:
            yield from _our_datasets_in(inner)


def _is_plain(dataset: Any) -> bool:
    """Tell whether all samples come from tables, through nothing but torch's own wrappers."""
    if reads_like(dataset, Subset):
        return _is_plain(dataset.dataset)
    if reads_like(dataset, ConcatDataset):
        return all(map(_is_plain, dataset.datasets))
    return reads_like(dataset, TableDataset)


def _place_in(dataset: Any, index: int) -> tuple[TableDataset, int]:
    """Return the dataset of ours that holds a sample of a plain one, and the sample's row there."""
    row = as_position(index, len(dataset))
    if isinstance(dataset, Subset):
        return _place_in(dataset.dataset, dataset.indices[row])
    if isinstance(dataset, ConcatDataset):
        ends = dataset.cumulative_sizes
        number = bisect.bisect_right(ends, row)
        return _place_in(dataset.datasets[number], row - ends[number - 1] if number else row)
    return dataset, row

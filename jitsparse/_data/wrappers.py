"""Seeing through torch's own datasets, so that their batches are read in bulk."""

import inspect
import itertools
import warnings
import weakref
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from jitsparse._compat.call_stack import Fetcher, callers_of
from jitsparse._csr import as_csr, is_sparse
from jitsparse._data import joining
from jitsparse._data.field import Field
from jitsparse._data.samples import Row, Selection, collates_rows
from jitsparse._data.table import Table
from jitsparse._ops.rows import Request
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
        return _item(self, index, inspect.currentframe().f_back)  # type: ignore[union-attr]

    def __getitems__(self, rows: Positions) -> list:
        """Return the samples of a batch, which the collate function then gathers in one go."""
        numbers = as_positions(rows, len(self._table))
        if type(self).__getitem__ is not TableDataset.__getitem__:
            return [self[row] for row in numbers.tolist()]
        return Selection(self._table, numbers)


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
def _item(dataset: TableDataset, index: Any, caller: FrameType | None) -> Any:
    """Serve `dataset[index]`.

    A `ConcatDataset` asks its members for one row at a time. If it does so for a `DataLoader`, the
    row comes from the join of all members, and may be left for the collate function to read.
    """
    table = dataset._table
    if not is_scalar(index):
        return table.read(table.row_positions(index), Request())
    row = as_position(index, len(table))
    concatenation, fetcher = callers_of(caller)
    if concatenation is not None:
        members = vars(concatenation).get("_jitsparse") or _Members(concatenation)
        if fetcher is None or not members.line_up(concatenation, fetcher):
            members.warn_if_unlike()
        elif members.joined is not None:
            table = members.joined
            row += members.first_rows[id(dataset)]
            if members.are_gathered:
                return Row(table, row)
    return table.samples(np.array([row]))[0]


class _Members:
    """What is known of the members of a ConcatDataset. It lives on that, and is not pickled."""

    def __init__(self, concatenation: ConcatDataset) -> None:
        vars(concatenation)["_jitsparse"] = self
        self.tables = _tables_within(concatenation)
        self.joined: Table | None = None
        self.first_rows: dict[int, int] = {}  # by a member's id, its first row in `joined`
        self.are_plain = False  # none of the user's code makes their samples
        self.are_gathered = False  # the collate function reads a batch of their rows in one go
        self.are_compared = False  # `warn_if_unlike` has run
        self.fetcher: weakref.ref | None = None  # that of the latest pass

    def __reduce__(self) -> tuple:
        return type(None), ()

    def line_up(self, concatenation: ConcatDataset, fetcher: Fetcher) -> bool:
        """Join the members as they stand when a pass begins. Tell whether that can be tried."""
        if self.fetcher == fetcher.identity:
            return self.are_plain
        self.are_plain = _is_plain(concatenation)
        if self.are_plain:
            self._join(_tables_within(concatenation))
        is_batched = fetcher.collate is not None and collates_rows(fetcher.collate)
        self.are_gathered = is_batched and _only_selects_from(fetcher.dataset, concatenation)
        self.fetcher = fetcher.identity
        return self.are_plain

    def _join(self, tables: dict[int, Table]) -> None:
        if self.first_rows and tables == self.tables:
            return
        self.joined = _join_if_alike(list(tables.values()))
        self.tables = tables
        starts = itertools.accumulate(map(len, tables.values()), initial=0)
        self.first_rows = dict(zip(tables, starts, strict=False))

    def warn_if_unlike(self) -> None:
        if not self.are_compared:
            self.are_compared = True
            first, *others = map(_names_of, self.tables.values())
            if any(names != first for names in others):
                warnings.warn(
                    "the members of a ConcatDataset differ in their column names or classes, and "
                    "read in this way they are not lined up; use jitsparse.concat",
                    stacklevel=2,
                )


def _names_of(table: Table) -> list[tuple]:
    return [(field.names.columns, field.names.categories) for field in table.fields.values()]


def _join_if_alike(tables: list[Table]) -> Table | None:
    """Return the join, or None for unlike members, whose batches may each come from just one."""
    try:
        return joining.join(tables, None)
    except (TypeError, ValueError) as error:
        if any(any(names) for table in tables for names in _names_of(table)):
            warnings.warn(f"the members of a ConcatDataset are not lined up: {error}", stacklevel=2)
        return None


def _tables_within(dataset: object) -> dict[int, Table]:
    """Return the table of each of our datasets within torch's wrappers, by the dataset's id."""
    if isinstance(dataset, TableDataset):
        return {id(dataset): dataset._table}
    if isinstance(dataset, Subset):
        return _tables_within(dataset.dataset)
    tables: dict[int, Table] = {}
    if isinstance(dataset, ConcatDataset):
        for member in dataset.datasets:
            tables |= _tables_within(member)
    return tables


def _is_plain(dataset: Any) -> bool:
    """Tell whether all samples come from tables, through nothing but torch's own wrappers."""
    if reads_like(dataset, Subset):
        return _is_plain(dataset.dataset)
    if reads_like(dataset, ConcatDataset):
        return all(map(_is_plain, dataset.datasets))
    return reads_like(dataset, TableDataset)


def _only_selects_from(dataset: Any, source: ConcatDataset) -> bool:
    """Tell whether a dataset is `source`, within any number of plain `Subset`s."""
    while reads_like(dataset, Subset):
        dataset = dataset.dataset
    return dataset is source

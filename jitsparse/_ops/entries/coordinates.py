"""From coordinates in any order, with any repeats, to a canonical matrix."""

from typing import Literal, get_args

import torch
from torch import Tensor

from jitsparse._ops import reductions
from jitsparse._ops.entries import portable, sorting
from jitsparse._ops.reductions import statistics
from jitsparse._ops.structure import Csr
from jitsparse._runtime.backends import NUMBA, backend_of, choose_backend
from jitsparse._runtime.dtypes import index_dtype, index_select
from jitsparse._runtime.operators import Call, dynamic_size, operator
from jitsparse._runtime.tracing import is_plain, is_watched

#: What a place holds that is given more than once.
Duplicates = Literal["sum", "max", "last"]
DUPLICATES = get_args(Duplicates)


def canonical(
    rows: Tensor,
    columns: Tensor,
    values: Tensor,
    shape: tuple[int, int],
    duplicates: Duplicates = "sum",
) -> Csr:
    """Return the matrix of some entries. Gradients flow to `values`."""
    n_rows, n_columns = shape
    is_compiling = torch.compiler.is_compiling()
    index = torch.int64 if is_compiling else index_dtype(rows.numel(), n_rows, n_columns)
    if _has_plain_cpu_memory(rows, columns, values):
        matrix = sorting.compress_if_sorted(rows, columns, values, shape, index)
        if matrix is not None:
            return matrix

    order, starts, indices, indptr = sort_entries(rows, columns, n_rows, n_columns, index)
    if duplicates == "last":
        last_of_each_place = order[starts[1:] - 1]
        return Csr(indptr, indices, index_select(values, last_of_each_place), n_columns)
    values = index_select(values, order)
    if is_compiling or indices.numel() < order.numel():
        repeats = Csr(starts, order, values, reductions.ANY_WIDTH)  # a row for each place
        values = statistics.stored_maximum(repeats) if duplicates == "max" else _sum(repeats)
    return Csr(indptr, indices, values, n_columns)


def _sum(repeats: Csr) -> Tensor:
    """Return the sum of each row, in the type of the values."""
    sums = reductions.sum_rows(repeats.indptr, repeats.indices, repeats.values)
    dtype = repeats.values.dtype
    return sums.to(dtype) if dtype.is_floating_point else narrow_sums(sums, dtype)


def _has_plain_cpu_memory(*arrays: Tensor) -> bool:
    """Tell whether a Numba kernel may read the arrays without going through an operator."""
    return not is_watched() and all(map(is_plain, arrays)) and backend_of(arrays[0].device) is NUMBA


def _fake_sort(call: Call) -> tuple[Tensor, ...]:
    n_places = dynamic_size(least=1) - 1
    lengths = call.rows.shape[0], n_places + 1, n_places, call.n_rows + 1
    return tuple(call.rows.new_empty(length, dtype=call.index) for length in lengths)


@operator(fake=_fake_sort, capturable=False)
def sort_entries(
    rows: Tensor, columns: Tensor, n_rows: int, n_columns: int, index: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort entries by row and column, stably. All four results are of the type `index`.

    They are the order of the entries; where each distinct place begins in that order, and where
    the last ends; and the indices and the `indptr` of the matrix of those places.
    """
    if rows.shape != columns.shape:
        raise ValueError(f"there are {len(rows)} rows but {len(columns)} columns")
    fits_items = max(rows.numel(), n_columns) < 2**31
    backend = choose_backend(rows.device, sorting, portable) if fits_items else portable
    return backend.sort_entries(rows.contiguous(), columns.contiguous(), (n_rows, n_columns), index)


@operator(fake=lambda call: torch.empty_like(call.totals, dtype=call.dtype), capturable=False)
def narrow_sums(totals: Tensor, dtype: torch.dtype) -> Tensor:
    """Return sums of integers in their own type, or raise if they do not fit."""
    narrow = totals.to(dtype, copy=True)
    if dtype not in (torch.bool, totals.dtype) and not torch.equal(narrow.long(), totals):
        raise OverflowError(
            f"the values that share a place add up to more than {dtype} holds; convert them to a "
            "wider type first"
        )
    return narrow

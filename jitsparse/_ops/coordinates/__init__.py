"""From coordinates in any order, with any repeats, to a canonical matrix."""

import torch
from torch import Tensor

from jitsparse._ops import statistics, structure, sums
from jitsparse._ops.coordinates import cpu, portable
from jitsparse._ops.structure import Csr
from jitsparse._runtime.backends import NUMBA, backend_of, choose_backend
from jitsparse._runtime.dtypes import index_dtype, index_select
from jitsparse._runtime.operators import Call, dynamic_size, operator
from jitsparse._runtime.sorting import POSITION
from jitsparse._runtime.tracing import is_plain, is_watched

DUPLICATES = "sum", "max", "last"


def canonical(
    rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int], duplicates: str = "sum"
) -> Csr:
    """Return the matrix of some entries. Gradients flow to `values`."""
    index = torch.int64 if torch.compiler.is_compiling() else index_dtype(len(rows), *shape)
    if _has_plain_cpu_memory(rows, columns, values):
        matrix = cpu.compress_if_sorted(rows, columns, values, shape, index)
        if matrix is not None:
            return matrix
    order, starts, indices, indptr = sort_entries(rows, columns, *shape, index)
    if duplicates == "last":
        return Csr(indptr, indices, index_select(values, order[starts[1:] - 1]), shape[1])
    values = index_select(values, order)
    if torch.compiler.is_compiling() or len(indices) < len(order):
        repeats = Csr(starts, order, values, sums.ANY_WIDTH)  # a row for each place
        if duplicates == "max":
            values = statistics.stored_maximum(repeats)
        else:
            values = sums.sum_rows(starts, order, values)
            dtype = repeats.values.dtype
            values = values.to(dtype) if dtype.is_floating_point else narrow_sums(values, dtype)
    return Csr(indptr, indices, values, shape[1])


def _has_plain_cpu_memory(*arrays: Tensor) -> bool:
    """Tell whether a Numba kernel may read the arrays without going through an operator."""
    return not is_watched() and all(map(is_plain, arrays)) and backend_of(arrays[0].device) is NUMBA


def _fake_sort(call: Call) -> tuple[Tensor, ...]:
    size = dynamic_size(1) - 1
    lengths = call.rows.shape[0], size + 1, size, call.n_rows + 1
    return tuple(call.rows.new_empty(length, dtype=call.index) for length in lengths)


@operator(fake=_fake_sort, capturable=False)
def sort_entries(
    rows: Tensor, columns: Tensor, n_rows: int, n_columns: int, index: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the stable order of entries, where each place begins in it, and the structure."""
    if rows.shape != columns.shape:
        raise ValueError(f"there are {len(rows)} rows but {len(columns)} columns")
    structure.check_range(rows, n_rows, "row")
    structure.check_range(columns, n_columns)
    packable = max(len(rows), n_columns) <= POSITION >> 1
    backend = choose_backend(rows.device, cpu, portable) if packable else portable
    return backend.sort_entries(rows.contiguous(), columns.contiguous(), (n_rows, n_columns), index)


@operator(fake=lambda a: torch.empty_like(a.totals, dtype=a.dtype), capturable=False)
def narrow_sums(totals: Tensor, dtype: torch.dtype) -> Tensor:
    """Return sums of integers in their own type, or raise if they do not fit."""
    narrow = totals.to(dtype, copy=True)
    if dtype not in (torch.bool, totals.dtype) and not torch.equal(narrow.long(), totals):
        raise OverflowError(
            f"the values that share a place add up to more than {dtype} holds; convert them to a "
            "wider type first"
        )
    return narrow

"""Picking up to `k` things from each row: its first or largest entries, random ones, or its top k.

Each operator has a Numba module of its own, and they share portable.py.
"""

import torch
from torch import Tensor

from jitsparse._ops.picking import padding, portable, sampling, topk
from jitsparse._ops.structure import Csr, lengths_to_indptr
from jitsparse._ops.structure.rearranging import (
    Arrays,
    as_result,
    contiguous_csr,
    fake_chosen_rows,
    gradient_of_values,
)
from jitsparse._runtime.arguments import as_positions
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.cuda import upload
from jitsparse._runtime.dtypes import index_select
from jitsparse._runtime.interop import from_numpy
from jitsparse._runtime.operators import Call, operator


def _fake_padded(call: Call) -> tuple[Tensor, ...]:
    shape = call.indptr.shape[0] - 1, call.length
    dtypes = call.values.dtype, torch.int64, torch.bool
    return tuple(call.values.new_empty(shape, dtype=dtype) for dtype in dtypes)


@operator(fake=_fake_padded, gradients={"values": gradient_of_values})
def pad_rows(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    n_columns: int,
    length: int,
    keys: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values, the columns and a mask of each row's first `length` entries.

    With `keys`, one for each entry, a row is taken from its largest key down, ties by column.
    """
    matrix = contiguous_csr(indptr, indices, values, n_columns)
    if keys is not None:
        keys = contiguous_csr(indptr, indices, keys, n_columns).values
    return choose_backend(values.device, padding, portable).pad(matrix, length, keys)


@operator(fake=fake_chosen_rows, gradients={"values": gradient_of_values}, capturable=False)
def sample_entries(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    n_columns: int,
    rows: Tensor,
    k: int,
    seed: Tensor,
) -> Arrays:
    """Return the matrix of at most `k` random entries of each of `rows`. It reads no others."""
    matrix = contiguous_csr(indptr, indices, values, n_columns)
    rows = upload(from_numpy(as_positions(rows, matrix.shape[0])), values.device)
    starts = indptr.index_select(0, rows).long()
    stops = indptr.index_select(0, rows + 1).long()
    if values.is_cpu:  # a mapped file is checked only as it is read
        is_sound = (starts >= 0) & (starts <= stops) & (stops <= matrix.nnz)
        if not is_sound.all():
            matrix.raise_invalid()

    drawn_indptr = lengths_to_indptr((stops - starts).clamp(max=min(k, matrix.nnz)))
    backend = choose_backend(values.device, sampling, portable)
    entries = backend.draw(starts, stops, drawn_indptr, int(seed))
    drawn_values = index_select(matrix.values, entries)
    drawn = Csr(drawn_indptr, index_select(indices, entries), drawn_values, n_columns)
    if values.is_cpu and not drawn.is_canonical():
        matrix.raise_invalid()
    return as_result(drawn, matrix)


def _fake_top_columns(call: Call) -> Tensor:
    return call.scores.new_empty(call.scores.shape[0], call.k, dtype=torch.int64)


@operator(fake=_fake_top_columns)
def top_columns(scores: Tensor, k: int, indptr: Tensor, indices: Tensor) -> Tensor:
    """Return the columns of each row's `k` best scores, best first, and -1 where too few remain.

    `indptr` and `indices` give the places that are excluded.
    """
    if scores.ndim != 2 or len(scores) != len(indptr) - 1:
        raise ValueError("the shapes of the scores and of what is excluded do not fit each other")
    excluded = contiguous_csr(indptr, indices, indices, scores.shape[1])
    return choose_backend(scores.device, topk, portable).top_columns(scores, k, excluded)

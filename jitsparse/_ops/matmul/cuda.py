"""Launches of the product's kernels. None uses atomics, so results repeat bit for bit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._ops.structure.checks import check_one_value_each, recheck
from jitsparse._runtime import cuda, memory
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.dtypes import at_least_float32
from jitsparse._runtime.interop import resolve_neg_conj

PIECE = 128  # entries of a long row that are summed apart
PACK = 4  # columns that a thread reads as one vector
TEAM = 8  # threads that share one sum
BAND = 32  # columns that a block sums down the rows. Each has a bit of a 32-bit mask
TILE_ROWS = 128  # rows of a band that are in shared memory at a time
MOST_BAND_ROWS = 1024  # a block takes the rows in turn, so more are better sorted by column

kernels = cuda.Kernels(
    Path(__file__).with_name("kernels.cu"),
    {"PIECE": PIECE, "PACK": PACK, "TEAM": TEAM, "BAND": BAND, "TILE_ROWS": TILE_ROWS},
)


def product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `A @ dense`."""
    check_one_value_each(pattern.indices, values)
    with _checking(pattern):
        return _product(pattern, values, dense)


def transposed_product(
    pattern: Pattern, values: Tensor, dense: Tensor, *, by_column: bool
) -> Tensor:
    """Return `A.T @ dense`, stored by column if that is asked for and spares sorting A."""
    check_one_value_each(pattern.indices, values)
    with _checking(pattern):  # before torch's operations index with it
        pass
    if by_column and _suits_bands(pattern):
        return _sum_bands(pattern, values, dense).t()
    transposed, order = pattern.transposed()
    return _product(transposed, values.index_select(0, order), dense)


def sampled_product(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """Return the elements of `left @ right.T` at the entries."""
    out = left.new_empty(len(pattern.indices))
    left, right = _plain(left), _plain(right)
    with _checking(pattern):
        kernels.launch(
            "sample",
            len(out) * TEAM,
            **_arguments_of(pattern),
            left=left,
            right=right,
            width=left.shape[1],
            packed=_is_packed(left) and _is_packed(right),
            out=out,
        )
    return out


def _arguments_of(pattern: Pattern) -> dict[str, cuda.Argument]:
    """Return the arguments that every kernel takes."""
    return {
        "indptr": pattern.indptr.contiguous(),
        "indices": pattern.indices.contiguous(),
        "n_rows": pattern.shape[0],
        "n_columns": pattern.shape[1],
        "nnz": pattern.indices.numel(),
    }


def _plain(tensor: Tensor) -> Tensor:
    return resolve_neg_conj(tensor).contiguous()


def _is_packed(matrix: Tensor) -> bool:
    """Tell whether every row is a whole number of aligned vectors."""
    return not (matrix.shape[1] % PACK or matrix.data_ptr() % (PACK * matrix.itemsize))


def _checking(pattern: Pattern) -> contextlib.AbstractContextManager:
    """Raise if the structure is broken. A `CSRMatrix` is known to be sound, and costs no wait."""
    if not pattern.trusted:
        return _searching_for_fault(pattern)
    recheck(pattern.indptr, pattern.indices, pattern.shape[1])
    return contextlib.nullcontext()


@contextlib.contextmanager
def _searching_for_fault(pattern: Pattern) -> Iterator[None]:
    """Check a structure on the GPU, and wait for the verdict at the end of the block.

    The block's kernels stay in bounds anyway, so they are queued before that wait, and the GPU has
    work while the host goes on.
    """
    device = pattern.indices.device
    fault, address = cuda.host_flag()
    threads = max(len(pattern.indptr), len(pattern.indices) // 8)
    kernels.launch("find_fault", threads, **_arguments_of(pattern), address=address)
    checked = torch.cuda.current_stream(device).record_event()
    try:
        yield
    finally:
        checked.synchronize()
        if fault[0]:
            cuda.silence_alarm(device)
            pattern.raise_invalid()


def _product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Sum whole pieces of long rows first, and then each row with the sums of its pieces."""
    n_rows, width = pattern.shape[0], dense.shape[1]
    pieces = values.numel() // PIECE
    dense = _plain(dense)
    summed_in = at_least_float32(dense.dtype)
    packed = _is_packed(dense)
    threads = width // PACK if packed else width  # for each row
    if width == 1:
        threads = TEAM
    out = memory.empty_on(dense.device, (n_rows, width), dense.dtype)
    partials = memory.empty_on(dense.device, (pieces, width), summed_in)
    arguments = _arguments_of(pattern)
    arguments.update(
        values=_plain(values), dense=dense, width=width, packed=packed, partials=partials
    )
    if pieces:
        kernels.launch("sum_pieces", pieces * threads, **arguments)
    kernels.launch("sum_rows", n_rows * threads, **arguments, out=out)
    return out


def _suits_bands(pattern: Pattern) -> bool:
    """Tell whether a matrix is like a batch: sorted, short, and with entries in most of its bands.

    Each row is searched once for each band, which must not take more searches than it has entries.
    """
    n_rows, n_columns = pattern.shape
    searches = n_rows * ceil_div(n_columns, BAND)
    return pattern.trusted and n_rows <= MOST_BAND_ROWS and searches <= pattern.indices.numel()


def _sum_bands(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `dense.T @ A` in one launch, where transposing A takes about ten."""
    n_columns, width = pattern.shape[1], dense.shape[1]
    out = memory.empty_on(dense.device, (width, n_columns), dense.dtype)
    kernels.launch(
        "sum_bands",
        ceil_div(n_columns, BAND) * ceil_div(width, cuda.BLOCK) * cuda.BLOCK,
        **_arguments_of(pattern),
        values=_plain(values),
        dense=_plain(dense),
        width=width,
        out=out,
    )
    return out

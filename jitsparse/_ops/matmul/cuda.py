"""Launches of the product's kernels. None uses atomics, so results repeat bit for bit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._ops.structure.checks import check_one_value_each, recheck
from jitsparse._runtime import cuda, memory
from jitsparse._runtime.interop import resolve_neg_conj

PIECE = 128  # entries of a long row that are summed apart
PACK = 4  # columns that a thread reads as one vector
TEAM = 8  # threads that share one sum

kernels = cuda.Kernels(
    Path(__file__).with_name("kernels.cu"), {"PIECE": PIECE, "PACK": PACK, "TEAM": TEAM}
)


def product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `A @ dense`."""
    check_one_value_each(pattern.indices, values)
    with _checking(pattern):
        return _product(pattern, values, dense)


def transposed_product(
    pattern: Pattern, values: Tensor, dense: Tensor, *, by_column: bool
) -> Tensor:
    """Return `A.T @ dense`, always stored by row."""
    check_one_value_each(pattern.indices, values)
    with _checking(pattern):  # before torch's operations index with it
        pass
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


@contextlib.contextmanager
def _checking(pattern: Pattern) -> Iterator[None]:
    """Raise if the structure is broken. A `CSRMatrix` is known to be sound, and costs no wait.

    The block's kernels stay in bounds anyway, so they are queued before the verdict is awaited, and
    the GPU has work while the host goes on.
    """
    if pattern.trusted:
        recheck(pattern.indptr, pattern.indices, pattern.shape[1])
        yield
        return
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
    summed_in = torch.promote_types(dense.dtype, torch.float32)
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

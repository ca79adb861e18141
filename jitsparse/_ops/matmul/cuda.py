"""Launches of the product's kernels. None uses atomics, so results repeat bit for bit."""

from pathlib import Path

import torch
from torch import Tensor

from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._ops.structure import recheck
from jitsparse._runtime import cuda, memory
from jitsparse._runtime.interop import literal

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"))

CHUNK = 128  # entries, as in kernels.cu
PACK = 4  # columns that a thread reads as one vector, as in kernels.cu
TEAM = 8  # threads that share one sum, as in kernels.cu


def product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    _check(pattern)
    return _product(pattern, values, dense)


def transposed_product(pattern: Pattern, values: Tensor, dense: Tensor, by_column: bool) -> Tensor:
    _check(pattern)
    transposed, order = pattern.transposed()
    return _product(transposed, values.index_select(0, order), dense)


def sampled_product(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    _check(pattern)
    out = left.new_empty(len(pattern.indices))
    left, right = _plain(left), _plain(right)
    operands = left, right, left.shape[1], _is_packed(left) and _is_packed(right)
    kernels.launch("sample", len(out) * TEAM, *_describe(pattern), *operands, out)
    return out


def _describe(pattern: Pattern) -> tuple:
    return pattern.indptr, pattern.indices, *pattern.shape, len(pattern.indices)


def _plain(tensor: Tensor) -> Tensor:
    return literal(tensor).contiguous()


def _is_packed(matrix: Tensor) -> bool:
    """Tell whether every row is a whole number of aligned vectors."""
    return not (matrix.shape[1] % PACK or matrix.data_ptr() % (PACK * matrix.itemsize))


def _check(pattern: Pattern) -> None:
    """Raise if the structure is broken. A `CSRMatrix` is known to be sound, and costs no wait."""
    if pattern.trusted:
        recheck(pattern.indptr, pattern.indices, pattern.shape[1])
    else:
        fault = pattern.indptr.new_zeros(1, dtype=torch.int64)
        threads = max(len(pattern.indptr), len(pattern.indices))
        kernels.launch("find_fault", threads, *_describe(pattern), fault)
        if fault.item():
            pattern.raise_invalid()


def _product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    n_rows, width, chunks = pattern.shape[0], dense.shape[1], len(values) // CHUNK
    dense, summed_in = _plain(dense), torch.promote_types(dense.dtype, torch.float32)
    packed = _is_packed(dense)
    threads = width // PACK if packed else TEAM if width == 1 else width  # for each row
    out = memory.empty_on(dense.device, (n_rows, width), dense.dtype)
    partials = memory.empty_on(dense.device, (chunks, width), summed_in)
    operands = *_describe(pattern), _plain(values), dense, width, packed, partials
    kernels.launch("sum_chunks", chunks * threads, *operands)
    kernels.launch("sum_rows", n_rows * threads, *operands, out)
    return out

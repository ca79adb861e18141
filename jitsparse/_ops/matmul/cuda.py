"""Launches of the product's kernels. None uses atomics, so results repeat bit for bit."""

from pathlib import Path

import torch
from torch import Tensor

from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._runtime import cuda, memory
from jitsparse._runtime.interop import literal

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"))

CHUNK = 128  # entries, as in kernels.cu
PACK = 4  # columns of the result for each thread, as in kernels.cu


def product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    _check(pattern)
    return _product(pattern, values, dense)


def transposed_product(pattern: Pattern, values: Tensor, dense: Tensor, by_column: bool) -> Tensor:
    transposed, order = pattern.transposed()
    return _product(transposed, values.index_select(0, order), dense)


def sampled_product(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    _check(pattern)
    out = left.new_empty(len(pattern.indices))
    operands = _plain(left), _plain(right), left.shape[1]
    kernels.launch("sample", len(out), *_describe(pattern), *operands, out)
    return out


def _describe(pattern: Pattern) -> tuple:
    return pattern.indptr, pattern.indices, *pattern.shape, len(pattern.indices)


def _plain(tensor: Tensor) -> Tensor:
    return literal(tensor).contiguous()


def _check(pattern: Pattern) -> None:
    """Raise if the structure is broken. A `CSRMatrix` is known to be sound, and costs no wait."""
    if not pattern.trusted:
        fault = pattern.indptr.new_zeros(1, dtype=torch.int64)
        threads = max(len(pattern.indptr), len(pattern.indices))
        kernels.launch("find_fault", threads, *_describe(pattern), fault)
        if fault.item():
            pattern.explain()


def _product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    n_rows, width, chunks = pattern.shape[0], dense.shape[1], len(values) // CHUNK
    packs, summed_in = -(-width // PACK), torch.promote_types(dense.dtype, torch.float32)
    out = memory.empty_on(dense.device, (n_rows, width), dense.dtype)
    partials = memory.empty_on(dense.device, (chunks, width), summed_in)
    operands = *_describe(pattern), _plain(values), _plain(dense), width, partials
    kernels.launch("sum_chunks", chunks * packs, *operands)
    kernels.launch("sum_rows", n_rows * packs, *operands, out)
    return out

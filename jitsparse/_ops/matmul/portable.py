"""The products in torch's own operations. None holds a row of `dense` for every entry at once."""

import torch
from torch import Tensor

from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._ops.structure import indptr_to_rows
from jitsparse._ops.structure.checks import check_bounds, recheck

CHUNK = 1 << 22  # elements that are gathered at a time


def product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    _check(pattern)
    return _product(pattern, values, dense)


def transposed_product(pattern: Pattern, values: Tensor, dense: Tensor, by_column: bool) -> Tensor:
    _check(pattern)
    transposed, order = pattern.transposed()
    return _product(transposed, values.index_select(0, order), dense)


def sampled_product(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    _check(pattern)
    out, step = left.new_empty(len(pattern.indices)), max(CHUNK // max(left.shape[1], 1), 1)
    arrays = out, indptr_to_rows(pattern.indptr, len(out)), pattern.indices
    for piece, rows, columns in zip(*(array.split(step) for array in arrays), strict=True):
        piece.copy_((_widened(left[rows]) * right[columns]).sum(1))
    return out


def _product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    if not (len(values) and dense.shape[1]):
        return dense.new_zeros(pattern.shape[0], dense.shape[1])
    return torch.nn.functional.embedding_bag(
        pattern.indices,
        _widened(dense),
        pattern.indptr,
        mode="sum",
        per_sample_weights=_widened(values),
        include_last_offset=True,
    ).to(dense.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.detach().to(torch.promote_types(x.dtype, torch.float32)).contiguous()


def _check(pattern: Pattern) -> None:
    if pattern.trusted:
        recheck(pattern.indptr, pattern.indices, pattern.shape[1])
    else:
        check_bounds(pattern.indptr, pattern.indices, pattern.shape[1], trusted=False)

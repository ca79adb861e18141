"""The products in torch's own operations. None holds a row of `dense` for every entry at once."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._ops.structure import Csr, indptr_to_rows
from jitsparse._ops.structure.checks import check_bounds, recheck
from jitsparse._runtime.dtypes import at_least_float32

CHUNK = 1 << 22  # elements that are gathered at a time


def product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    _check(pattern)
    return _product(pattern, values, dense)


def transposed_product(
    pattern: Pattern, values: Tensor, dense: Tensor, *, by_column: bool
) -> Tensor:
    _check(pattern)
    transposed, order = pattern.transposed()
    return _product(transposed, values.index_select(0, order), dense)


def sampled_product(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    _check(pattern)
    out = left.new_empty(len(pattern.indices))
    rows = indptr_to_rows(pattern.indptr, len(out))
    step = max(CHUNK // max(left.shape[1], 1), 1)
    for first in range(0, len(out), step):
        chunk = slice(first, first + step)
        out[chunk] = (_widened(left[rows[chunk]]) * right[pattern.indices[chunk]]).sum(1)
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
    return x.detach().to(at_least_float32(x.dtype)).contiguous()


def _check(pattern: Pattern) -> None:
    if pattern.trusted:
        recheck(pattern.indptr, pattern.indices, pattern.shape[1])
    else:
        check_bounds(pattern.indptr, pattern.indices, pattern.shape[1], trusted=False)


def argmax_product(
    matrix: Csr, dense: Tensor, *, largest: bool, keep: bool
) -> tuple[Tensor, Tensor]:
    """Find each element's largest term in one pass, and its first entry in another."""
    indptr, indices, values, _ = matrix
    n_rows, width, nnz = matrix.shape[0], dense.shape[1], matrix.nnz
    rows = indptr_to_rows(indptr, nnz)
    dtype = at_least_float32(dense.dtype)
    chunks = torch.arange(nnz, device=dense.device).split(max(CHUNK // max(width, 1), 1))

    def rows_and_terms(entries: Tensor) -> tuple[Tensor, Tensor]:
        terms = values[entries, None].to(dtype) * dense[indices[entries]]
        return rows[entries, None].expand_as(terms), terms if largest else -terms

    best = dense.new_full((n_rows, width), -torch.inf, dtype=dtype)
    for entries in chunks:
        best.scatter_reduce_(0, *rows_and_terms(entries), "amax")
    argmax = rows.new_full((n_rows, width), nnz)
    for entries in chunks:
        term_rows, terms = rows_and_terms(entries)
        is_best = (terms == best.gather(0, term_rows)) | terms.isnan()
        argmax.scatter_reduce_(0, term_rows, entries[:, None].where(is_best, nnz), "amin")

    has_terms = argmax < nnz
    product = (best if largest else -best).where(has_terms, 0).to(dense.dtype)
    argmax = argmax.where(has_terms, -1).to(indptr.dtype)
    return product, argmax if keep else argmax[:0]


def _factors_at(
    indices: Tensor, values: Tensor, dense: Tensor, argmax: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each element's two factors, and its column plus one. An argmax of -1 gives zeros."""
    entries = argmax.long() + 1
    columns = pad(indices.long() + 1, (1, 0))[entries]
    return pad(values, (1, 0))[entries], pad(dense, (0, 0, 1, 0)).gather(0, columns), columns


def terms_at(indices: Tensor, values: Tensor, dense: Tensor, argmax: Tensor) -> Tensor:
    """Return the product from its argmax, in a way that autograd follows to any order."""
    sparse_factors, dense_factors, _ = _factors_at(indices, values, dense, argmax)
    return sparse_factors * dense_factors


def argmax_backward(
    matrix: Csr, dense: Tensor, argmax: Tensor, grad: Tensor, *, to_values: bool
) -> Tensor:
    """Do the operator of this name. What has no entry goes to a first place, which is dropped."""
    sparse_factors, dense_factors, columns = _factors_at(
        matrix.indices, matrix.values, dense, argmax
    )
    wide_grad = grad.to(at_least_float32(grad.dtype))
    if to_values:
        entries = argmax.long().flatten() + 1
        total = wide_grad.new_zeros(matrix.indices.shape[0] + 1)
        total = total.index_add(0, entries, (wide_grad * dense_factors).flatten())
    else:
        total = wide_grad.new_zeros(len(dense) + 1, dense.shape[1])
        total = total.scatter_add(0, columns, wide_grad * sparse_factors)
    return total[1:].to(grad.dtype, copy=True)

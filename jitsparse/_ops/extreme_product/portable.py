"""The product in torch's own operations. None holds a row of `dense` for every entry at once."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from jitsparse._ops.structure import Csr, indptr_to_rows

CHUNK = 1 << 22  # terms that are computed at a time


def find_winners(matrix: Csr, dense: Tensor, largest: bool, keep: bool) -> tuple[Tensor, Tensor]:
    indptr, indices, values, _ = matrix
    shape, rows = (matrix.shape[0], dense.shape[1]), indptr_to_rows(indptr, matrix.nnz)
    wide = torch.promote_types(dense.dtype, torch.float32)
    chunks = torch.arange(matrix.nnz, device=dense.device).split(max(CHUNK // max(shape[1], 1), 1))

    def terms(entries: Tensor) -> tuple[Tensor, Tensor]:
        products = values[entries, None].to(wide) * dense[indices[entries]]
        return rows[entries, None].expand_as(products), products if largest else -products

    best = dense.new_full(shape, -torch.inf, dtype=wide)
    for entries in chunks:
        best.scatter_reduce_(0, *terms(entries), "amax")
    winners = rows.new_full(shape, matrix.nnz)
    for entries in chunks:
        places, products = terms(entries)
        wins = (products == best.gather(0, places)) | products.isnan()
        winners.scatter_reduce_(0, places, entries[:, None].where(wins, matrix.nnz), "amin")
    out = (best if largest else -best).where(winners < matrix.nnz, 0).to(dense.dtype)
    return out, winners.where(winners < matrix.nnz, -1)[: None if keep else 0].to(indptr.dtype)


def winning_terms(indices: Tensor, values: Tensor, dense: Tensor, winners: Tensor) -> Tensor:
    """Return the product from its winners, in a way that autograd follows to any order."""
    columns = pad(indices.long() + 1, (1, 0))[winners + 1]
    return pad(values, (1, 0))[winners + 1] * pad(dense, (0, 0, 1, 0)).gather(0, columns)


def pay_winners(
    indptr: Tensor, indices: Tensor, values: Tensor, dense: Tensor, winners: Tensor, grad: Tensor,
    to_values: bool,
) -> Tensor:  # fmt: skip
    entries = winners.long() + 1  # what has no winner goes to a place before the first
    columns = pad(indices.long() + 1, (1, 0))[entries]
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    if to_values:
        terms = wide * pad(dense, (0, 0, 1, 0)).gather(0, columns)
        paid = wide.new_zeros(len(values) + 1).index_add(0, entries.flatten(), terms.flatten())
    else:
        terms = wide * pad(values, (1, 0))[entries]
        paid = wide.new_zeros(len(dense) + 1, dense.shape[1]).scatter_add(0, columns, terms)
    return paid[1:].to(grad.dtype, copy=True)

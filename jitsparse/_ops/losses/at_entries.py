"""Losses of scores that exist only at the entries of a matrix. They add no kernel of their own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jitsparse._compat.torch_private import check_in_graph
from jitsparse._ops.entries import look_up
from jitsparse._ops.losses import losses_by_row
from jitsparse._ops.reductions import row_indices, statistics, sum_rows
from jitsparse._ops.structure import Csr

LABEL_WITHOUT_SCORE = "target has a label at which input stores no score"


def losses_by_entry(name: str, scores: Csr, target: Csr, others: Sequence[Tensor]) -> Tensor:
    """Return the loss of each score. `others` are the further operands, at the same entries."""
    operands = [operand[:, None] for operand in (scores.values, *others)]
    targets = values_at(target, scores)
    # Each score is a row of its own, with a target in its only column.
    indptr = torch.arange(targets.shape[0] + 1, dtype=scores.indptr.dtype, device=targets.device)
    column = Csr(indptr, torch.zeros_like(scores.indices), targets, 1)
    return losses_by_row(name, column, *operands)


def cross_entropy_by_row(scores: Csr, target: Csr) -> Tensor:
    """Return each row's cross-entropy under a softmax over its entries."""
    targets = values_at(target, scores)
    if not _share_a_structure(scores, target):
        _check_labels_have_scores(scores, target, targets)
    log_chances = statistics.log_softmax(scores).to(targets.dtype)
    is_impossible_non_label = (targets == 0) & log_chances.isneginf()
    return row_sums(scores, -targets * log_chances.masked_fill(is_impossible_non_label, 0))


def row_sums(scores: Csr, losses: Tensor) -> Tensor:
    return sum_rows(scores.indptr, scores.indices, losses).to(losses.dtype)


def values_at(matrix: Csr, places: Csr) -> Tensor:
    """Return the elements of a matrix at the entries of another, zeros included."""
    if _share_a_structure(matrix, places):
        return matrix.values
    rows = row_indices(places.indptr, places.indices)
    values, _ = look_up(*matrix, rows, places.indices)
    return values


def dense_values_at(dense: Tensor, places: Csr) -> Tensor:
    """Return the elements of a tensor at the entries of a matrix. One row stands for each."""
    if dense.shape[0] == 1:
        return dense[0].index_select(0, places.indices)
    return dense[row_indices(places.indptr, places.indices), places.indices]


def _share_a_structure(first: Csr, second: Csr) -> bool:
    return first.indptr is second.indptr and first.indices is second.indices


def _check_labels_have_scores(scores: Csr, target: Csr, scored_targets: Tensor) -> None:
    all_have_scores = (scored_targets != 0).sum() == (target.values != 0).sum()
    if torch.compiler.is_compiling():
        check_in_graph(all_have_scores, LABEL_WITHOUT_SCORE)
    elif not all_have_scores:
        rows = row_indices(target.indptr, target.indices)
        _, has_score = look_up(*scores, rows, target.indices)
        entry = int((~has_score & (target.values != 0)).nonzero()[0])
        raise ValueError(
            f"{LABEL_WITHOUT_SCORE}: row {int(rows[entry])}, column {int(target.indices[entry])}. "
            "Put the labels into the pattern, as in sampled_matmul(negatives + target, ...)"
        )

"""The product of two sparse matrices, and the top k of each of its rows.

A product is a sum of *terms*: each entry of the left matrix, times each entry in the row of the
right one that its column names. It is computed in two steps, its pattern and then its values.
A small one on the CPU that needs no gradient takes one step.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from jitsparse._ops.matmul import match_operands
from jitsparse._ops.sparse_product import cpu, portable
from jitsparse._ops.structure import Csr, shape_of
from jitsparse._ops.structure.rearranging import IndexOverflow, contiguous_csr
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.dtypes import at_least_float32, index_dtype
from jitsparse._runtime.operators import Call, can_skip_operator, dynamic_size, operator
from jitsparse._runtime.tracing import is_tracked

Role = Literal["left", "right", "product"]
ROLES: tuple[Role, ...] = ("left", "right", "product")


def multiply_sparse(left: Csr, right: Csr, *, autocast: bool = True) -> Csr:
    """Return `left @ right`, whose shapes must fit. Entries that cancel stay, as stored zeros."""
    left, right = match_factors(left, right, autocast=autocast)
    if can_skip_operator(left.values, right.values):
        product = cpu.product_at_once(contiguous_csr(*left), contiguous_csr(*right))
        if product is not None:
            return product
    other_arguments = left.indices, right.indptr, right.indices, right.n_columns
    try:
        indices, indptr = product_pattern(left.indptr, *other_arguments)
    except IndexOverflow:
        indices, indptr = product_pattern(left.indptr.long(), *other_arguments)
    values = _values_at(left, right, indptr, indices, right.n_columns)
    return Csr(indptr, indices, values, right.n_columns)


def top_of_product(
    left: Csr, right: Csr, k: int, excluded: Csr, bias: Tensor | None, min_score: float | None
) -> tuple[Tensor, Tensor]:
    """Return the `k` largest entries of each row of `left @ right + bias`, and their columns."""
    left, right = match_factors(left, right)
    values, columns = top_product_entries(
        left.indptr,
        left.indices,
        left.values.detach(),
        right.indptr,
        right.indices,
        right.values.detach(),
        right.n_columns,
        excluded.indptr,
        excluded.indices,
        k,
        None if bias is None else bias.detach(),
        min_score,
    )
    learned = [left.values, right.values] + ([] if bias is None else [bias])
    if not any(is_tracked(tensor) for tensor in learned):
        return values, columns
    values = _chosen_values(left, right, columns)
    if bias is not None:
        padded_bias = torch.nn.functional.pad(bias, (0, 1))  # for the column -1
        values = values + padded_bias[columns].to(values.dtype)
    return values.where(columns >= 0, -torch.inf), columns


def match_factors(left: Csr, right: Csr, *, autocast: bool = True) -> tuple[Csr, Csr]:
    """Do `match_operands` for the values of two sparse matrices."""
    names = "the left matrix", "the right one"
    left_values, right_values = match_operands(
        left.values, right.values, names=names, autocast=autocast
    )
    return left.with_values(left_values), right.with_values(right_values)


def _values_at(left: Csr, right: Csr, indptr: Tensor, indices: Tensor, n_columns: int) -> Tensor:
    """Return the elements of a product at the entries of a pattern."""
    patterns = left.indptr, left.indices, right.indptr, right.indices, indptr, indices
    return sum_terms(*patterns, n_columns, left.values, right.values, "product")


def _chosen_values(left: Csr, right: Csr, columns: Tensor) -> Tensor:
    """Compute some elements of each row again, so that gradients can flow from those alone."""
    spare_column = right.n_columns  # it stands for -1, and has no terms
    ascending, order = columns.where(columns >= 0, spare_column).sort(dim=1)
    indptr = torch.arange(shape_of(left)[0] + 1, device=columns.device) * columns.shape[1]
    values = _values_at(left, right, indptr, ascending.flatten(), spare_column + 1)
    return values.view(columns.shape).gather(1, order.argsort(dim=1))


def _pattern(indptr: Tensor, indices: Tensor, n_columns: int) -> Csr:
    """Return a matrix whose values nothing reads."""
    return contiguous_csr(indptr, indices, indices, n_columns)


def _index_dtype(*arrays: Tensor) -> torch.dtype:
    return torch.int64 if any(array.dtype is torch.int64 for array in arrays) else torch.int32


def _fake_pattern(call: Call) -> tuple[Tensor, Tensor]:
    dtype = _index_dtype(call.left_indptr, call.left_indices, call.right_indptr, call.right_indices)
    indptr = torch.empty_like(call.left_indptr, dtype=dtype)
    return indptr.new_empty(dynamic_size()), indptr


@operator(fake=_fake_pattern, capturable=False)
def product_pattern(
    left_indptr: Tensor,
    left_indices: Tensor,
    right_indptr: Tensor,
    right_indices: Tensor,
    n_columns: int,
) -> tuple[Tensor, Tensor]:
    """Return the indices and the `indptr` of a product, or refuse one that is too large."""
    left = _pattern(left_indptr, left_indices, len(right_indptr) - 1)
    right = _pattern(right_indptr, right_indices, n_columns)
    indptr, indices = choose_backend(left_indptr.device, cpu, portable).pattern(left, right)
    dtype = _index_dtype(left_indptr, left_indices, right_indptr, right_indices)
    if index_dtype(len(indices), left.shape[0], n_columns).itemsize > dtype.itemsize:
        raise IndexOverflow("the product needs int64 indices; build a matrix with those")
    return indices.to(dtype), indptr.to(dtype)


def _given_roles(wanted: str) -> list[Role]:
    return [role for role in ROLES if role != wanted]


def _fake_sums(call: Call) -> Tensor:
    return call.first.new_empty(getattr(call, f"{call.wanted}_indices").shape[0])


def _gradient_of(position: int, call: Call, grad: Tensor) -> Tensor:
    """Sum the same terms for the first or second given matrix, with `grad` for the wanted one."""
    given = _given_roles(call.wanted)
    values = {given[0]: call.first, given[1]: call.second, call.wanted: grad}
    first, second = (values[role] for role in _given_roles(given[position]))
    return call.again(first=first, second=second, wanted=given[position])


@operator(
    fake=_fake_sums,
    gradients={
        "first": lambda call, grad: _gradient_of(0, call, grad),
        "second": lambda call, grad: _gradient_of(1, call, grad),
    },
    capturable=False,
)
def sum_terms(
    left_indptr: Tensor,
    left_indices: Tensor,
    right_indptr: Tensor,
    right_indices: Tensor,
    product_indptr: Tensor,
    product_indices: Tensor,
    n_columns: int,
    first: Tensor,
    second: Tensor,
    wanted: str,
) -> Tensor:
    """Return values for one of three patterns, given those of the two others.

    Each term has an entry in the left matrix, in the right one and in the product. It multiplies
    the two given values, and adds that to its entry in the `wanted` matrix. For "product" this is
    the product itself, and for "left" and "right" its gradients. `first` and `second` go to the
    other two in the order of `ROLES`.
    """
    if wanted not in ROLES or len(product_indptr) != len(left_indptr):
        raise ValueError("the three patterns of a sparse product do not fit each other")
    match_operands(first, second, autocast=False)
    values = dict(zip(_given_roles(wanted), (first.detach(), second.detach()), strict=True))
    n_inner = len(right_indptr) - 1
    left = contiguous_csr(left_indptr, left_indices, values.get("left", left_indices), n_inner)
    right = contiguous_csr(
        right_indptr, right_indices, values.get("right", right_indices), n_columns
    )
    product = contiguous_csr(
        product_indptr, product_indices, values.get("product", product_indices), n_columns
    )
    backend = choose_backend(first.device, cpu, portable)
    return backend.sum_terms(left, right, product, wanted, first.dtype).to(first.dtype)


def _fake_top(call: Call) -> tuple[Tensor, Tensor]:
    values = call.left_values.new_empty(call.left_indptr.shape[0] - 1, call.k)
    return values, torch.empty_like(values, dtype=torch.int64)


@operator(fake=_fake_top, capturable=False)
def top_product_entries(
    left_indptr: Tensor,
    left_indices: Tensor,
    left_values: Tensor,
    right_indptr: Tensor,
    right_indices: Tensor,
    right_values: Tensor,
    n_columns: int,
    excluded_indptr: Tensor,
    excluded_indices: Tensor,
    k: int,
    bias: Tensor | None = None,
    min_score: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Do `top_of_product` without gradients. Rows of fewer than `k` end in -inf and -1."""
    if len(excluded_indptr) != len(left_indptr):
        raise ValueError("the shapes of the product and of what is excluded do not fit each other")
    left = contiguous_csr(left_indptr, left_indices, left_values, len(right_indptr) - 1)
    right = contiguous_csr(right_indptr, right_indices, right_values, n_columns)
    excluded = _pattern(excluded_indptr, excluded_indices, n_columns)
    backend = choose_backend(left_values.device, cpu, portable)
    if bias is not None and bias.shape != (n_columns,):
        raise ValueError("the shapes of the product and of its bias do not fit each other")
    dtype = at_least_float32(left_values.dtype)
    bias = None if bias is None else bias.to(left_values.dtype).to(dtype)
    least = -math.inf if min_score is None else min_score
    values, columns = backend.top_entries(left, right, k, excluded, bias, least)
    return values.to(left_values.dtype), columns

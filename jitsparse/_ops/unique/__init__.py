"""`unique`: its arguments, NaNs, and slices. A back end finds the distinct elements of a vector."""

import math
from typing import Any, Literal, NoReturn, overload

import torch
from torch import Tensor

from jitsparse._ops.unique import cpu, cuda, portable
from jitsparse._ops.unique.keys import CODES, Wanted
from jitsparse._runtime.arguments import as_axis
from jitsparse._runtime.backends import check_device, choose_backend
from jitsparse._runtime.dtypes import as_signed
from jitsparse._runtime.hints import Array
from jitsparse._runtime.interop import as_operand
from jitsparse._runtime.operators import Call, dynamic_size, operator

LEADING = 8  # columns that are compared first, since they often tell long rows apart


@overload
def unique(
    input: Array,
    sorted: bool = True,
    return_inverse: Literal[False] = False,
    return_counts: Literal[False] = False,
    dim: int | None = None,
    *,
    return_index: Literal[False] = False,
    equal_nan: bool = False,
) -> Tensor: ...
@overload
def unique(
    input: Array,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
    *,
    return_index: bool = False,
    equal_nan: bool = False,
) -> tuple[Tensor, ...]: ...
def unique(
    input: Array,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
    *,
    return_index: bool = False,
    equal_nan: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Return the distinct elements, or slices, of a tensor in ascending order.

    A drop-in replacement for `torch.unique`.

    Parameters
    ----------
    input : Tensor or array
        Of any shape, and of any integer, bool or real floating type.
    sorted : bool
        Ignored, as in torch: the result is always sorted.
    return_inverse, return_counts : bool
        Also return each element's place in the result, and how often each value occurs.
    dim : int, optional
        Compare whole slices along this dimension, lexicographically.
    return_index : bool
        Also return where each value first occurs.
    equal_nan : bool
        Merge NaNs. By default each is distinct, and they come last in the order of the input.

    Returns
    -------
    Tensor or tuple of Tensor
        ``values[, inverse][, counts][, index]``

    Examples
    --------
    >>> js.unique(torch.tensor([8, 3, 8, 3, 5]), return_inverse=True, return_index=True)
    (tensor([3, 5, 8]), tensor([2, 0, 2, 0, 1]), tensor([1, 4, 0]))
    """
    x = as_operand(input, "input")
    if x.dtype not in CODES:
        raise NotImplementedError(f"unique takes integers, bools and real floats; got {x.dtype}")
    if not x.is_cpu:
        check_device(x.device)
    if x.is_floating_point():
        x = x.detach()
    wanted = bool(return_inverse), bool(return_counts), bool(return_index)
    dim = None if dim is None else as_axis(dim, x.ndim)
    results = distinct(x, dim, bool(equal_nan), *wanted)
    return tuple(results) if len(results) > 1 else results[0]


def _fake_distinct(call: Call) -> list[Tensor]:
    x, dim, size = call.x, call.dim, dynamic_size()
    values_shape = size if dim is None else (*x.shape[:dim], size, *x.shape[dim + 1 :])
    results = [x.new_empty(values_shape)]
    if call.return_inverse:
        results.append(x.new_empty(x.shape if dim is None else x.shape[dim], dtype=torch.int64))
    if call.return_counts:
        results.append(x.new_empty(size, dtype=torch.int64))
    if call.return_index:
        results.append(x.new_empty(size, dtype=torch.int64))
    return results


def _refuse_batches(*_: object) -> NoReturn:
    raise RuntimeError("vmap cannot batch unique, whose size depends on the data")


@operator(fake=_fake_distinct, batching=_refuse_batches, capturable=False)
def distinct(
    x: Tensor,
    dim: int | None,
    equal_nan: bool,
    return_inverse: bool,
    return_counts: bool,
    return_index: bool,
) -> list[Tensor]:
    """Return the distinct elements or slices, and then what else is asked for."""
    if dim is None:
        wanted = Wanted(return_inverse or return_index, return_counts)
        values, inverse, counts = _elements(x, wanted, equal_nan)
        if return_index:
            index = choose_backend(x.device, cpu, portable).first_positions(inverse, len(values))
        if return_inverse and x.ndim != 1:
            inverse = inverse.view(x.shape)
    else:
        labels, inverse, counts = _slices(
            x, dim, Wanted(inverse=True, counts=return_counts), equal_nan
        )
        index = choose_backend(x.device, cpu, portable).first_positions(inverse, len(labels))
        values = as_signed(x).index_select(dim, index).view(x.dtype)
    results = [values]
    if return_inverse:
        results.append(inverse)
    if return_counts:
        results.append(counts)
    if return_index:
        results.append(index)
    return results


def _elements(x: Tensor, wanted: Wanted, equal_nan: bool = True) -> tuple[Tensor, Any, Any]:
    """Return the values, and the flat inverse and the counts or None."""
    flat = x if x.stride() == (1,) else x.ravel()
    values, inverse, counts = choose_backend(x.device, cpu, portable, cuda).distinct(flat, wanted)
    if not (x.is_floating_point() and values.numel() and math.isnan(values[-1].item())):
        return values, inverse, counts
    nans = flat.isnan().nonzero()[:, 0]  # the back ends merge them into the last value
    if equal_nan:
        values[-1] = flat[nans[0]]
        return values, inverse, counts
    if wanted.inverse:
        inverse[nans] += torch.arange(len(nans), device=x.device)
    if wanted.counts:
        counts = torch.cat([counts[:-1], torch.ones_like(nans)])
    return torch.cat([values[:-1], flat[nans]]), inverse, counts


def _slices(x: Tensor, dim: int, wanted: Wanted, equal_nan: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Do `_elements` on integer labels that order the slices along `dim`."""
    n = x.shape[dim]
    other_sizes = x.shape[:dim] + x.shape[dim + 1 :]
    if 0 in other_sizes:
        raise RuntimeError(
            f"unique cannot compare slices with no elements: shape {tuple(x.shape)}, dim {dim}"
        )
    if not n:
        return _elements(x, wanted)
    rows = x.movedim(dim, 0).reshape(n, -1)
    labels = _label_long(rows) if rows.shape[1] > 2 * LEADING else _label(rows)
    if x.is_floating_point() and not equal_nan:
        holds_nan = rows.isnan().any(1)
        if holds_nan.any():  # each such row is distinct, so its position breaks the tie
            tie_breakers = torch.arange(n, device=x.device) * holds_nan
            labels = _label(torch.stack([_ranks(labels), tie_breakers], 1))
    return _elements(labels, wanted)


def _ranks(x: Tensor) -> Tensor:
    """Return each element's place among the distinct ones."""
    _, inverse, _ = _elements(x, Wanted(inverse=True, counts=False))
    return inverse.view(x.shape)


def _label_long(rows: Tensor) -> Tensor:
    """Do `_label`, but read past the leading columns only in rows that tie on them."""
    _, leading, counts = _elements(_label(rows[:, :LEADING]), Wanted(inverse=True, counts=True))
    tied = (counts[leading] > 1).nonzero()[:, 0]
    rest = torch.zeros_like(leading)
    if len(tied):
        rest[tied] = _ranks(_label(as_signed(rows)[tied, LEADING:].view(rows.dtype)))
    return _label(torch.stack([leading, rest], 1))


def _label(rows: Tensor) -> Tensor:
    """Return one number for each row, such that the numbers compare as the rows do.

    Each round turns the elements into small digits, and packs as many as fit into each integer.
    The rows shrink by half or more every time, so all rounds cost less than twice the first.
    """
    while (width := rows.shape[1]) > 1:
        digits, base = _digits(rows)
        per_word = min(width, 63 // max((base - 1).bit_length(), 1))
        if per_word < 2:
            raise ValueError(f"unique with dim takes up to 2**31 distinct elements; got {base}")
        if width % per_word:
            digits = torch.nn.functional.pad(digits, (0, -width % per_word))
        digits = digits.reshape(len(rows), -1, per_word)
        rows = digits[..., 0]
        for place in range(1, per_word):
            rows = torch.add(digits[..., place], rows, alpha=base)
    return rows[:, 0]


def _digits(x: Tensor) -> tuple[Tensor, int]:
    """Return int64 digits that compare as the elements do, and their base."""
    if not x.is_floating_point() and as_signed(x) is x:
        lowest, highest = map(int, torch.aminmax(x))
        if highest - lowest < 2**31:
            digits = x.long() - lowest if lowest else x.long()
            return digits, highest - lowest + 1
    values, inverse, _ = _elements(x, Wanted(inverse=True, counts=False))
    return inverse.view(x.shape), len(values)

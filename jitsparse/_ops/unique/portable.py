"""`unique` as torch's own, on integer keys, so that every type and NaN fare as on the CPU."""

import torch
from torch import Tensor

from jitsparse._ops.unique.keys import CODES, Wanted
from jitsparse._runtime.cuda import check_sortable
from jitsparse._runtime.dtypes import SIGNED
from jitsparse._runtime.interop import resolve_neg_conj

#: The devices on which torch's `unique` cuts int64 down to int32.
NARROWING_DEVICES = ("mps",)


def distinct(flat: Tensor, wanted: Wanted) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return a vector's distinct values, NaNs merged, and its inverse and counts if wanted."""
    check_sortable(flat)
    keys = encoded(flat)
    if keys.dtype is torch.int64 and keys.device.type in NARROWING_DEVICES:
        distinct_keys, inverse, counts = _by_sorting(keys)
    elif wanted.inverse or wanted.counts:
        results = torch.unique(keys, return_inverse=wanted.inverse, return_counts=wanted.counts)
        distinct_keys, inverse, counts = results[0], results[1], results[-1]
    else:
        return _decoded(torch.unique(keys), flat.dtype), None, None
    values = _decoded(distinct_keys, flat.dtype)
    return values, inverse if wanted.inverse else None, counts if wanted.counts else None


def _by_sorting(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the distinct keys, the inverse and the counts, without torch's `unique`."""
    ascending, order = keys.sort()
    is_first = torch.ones_like(keys, dtype=torch.bool)
    is_first[1:] = ascending[1:] != ascending[:-1]
    starts = is_first.nonzero()[:, 0]
    inverse = torch.empty_like(order).scatter_(0, order, is_first.cumsum(0) - 1)
    counts = torch.cat([starts, starts.new_full((1,), len(keys))]).diff()
    return ascending[starts], inverse, counts


def first_positions(inverse: Tensor, size: int) -> Tensor:
    """Return where each of `size` ranks first occurs."""
    positions = torch.arange(len(inverse), device=inverse.device)
    return inverse.new_full((size,), len(inverse)).scatter_reduce_(0, inverse, positions, "amin")


def encoded(x: Tensor) -> Tensor:
    """Do `keys.encode` on each element."""
    flip, infinity, mask = CODES[x.dtype]
    bits = resolve_neg_conj(x).view(SIGNED[x.itemsize])
    if not infinity:
        return bits ^ flip if flip else bits
    magnitude = bits & mask
    keys = torch.where(bits >= 0, magnitude, -magnitude)
    return keys.masked_fill_(magnitude > infinity, infinity + 1)


def _decoded(keys: Tensor, dtype: torch.dtype) -> Tensor:
    """Do `keys.decode` on each key."""
    flip, infinity, mask = CODES[dtype]
    bits = torch.where(keys >= 0, keys, -keys | ~mask) if infinity else keys ^ flip
    return bits.view(dtype)

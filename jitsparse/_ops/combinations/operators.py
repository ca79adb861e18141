"""Writing combinations and adding them back up, each the other's gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from jitsparse._ops.combinations import cpu, cuda, portable
from jitsparse._ops.combinations.space import space_of
from jitsparse._runtime.backends import choose_backend, widest_float
from jitsparse._runtime.interop import resolve_neg_conj
from jitsparse._runtime.operators import Call, operator

#: Elements of the gradient whose indices exist at one time. On a GPU, each step costs host time.
BACKWARD_CHUNK, GPU_BACKWARD_CHUNK = 1 << 17, 1 << 24


def _combined_shape(sizes: Any, dim: int, r: int, count: int) -> tuple[int, ...]:
    return *sizes[:dim], *((count, r) if r else (0,)), *sizes[dim + 1 :]


def _items_shape(sizes: Any, dim: int, n: int, r: int) -> tuple[int, ...]:
    return *sizes[:dim], n, *sizes[dim + (2 if r else 1) :]


def _window(call: Call) -> tuple:
    return call.dim, call.n, call.r, call.with_replacement, call.start, call.stop


def _add_back(call: Call, grad: Tensor) -> Tensor:
    return uncombine(grad, *_window(call))


def _one_dimension_on(call: Call, _: set[str]) -> tuple[Tensor, int]:
    return call.again(dim=call.dim + 1), 0


@operator(
    fake=lambda a: a.x.new_empty(_combined_shape(a.x.shape, a.dim, a.r, a.stop - a.start)),
    gradients={"x": _add_back},
    batching=_one_dimension_on,
    capturable=False,
)
def combine(
    x: Tensor, dim: int, n: int, r: int, with_replacement: bool, start: int, stop: int
) -> Tensor:
    """Return the combinations, in a checked range of ranks, of the `n` items along `dim`."""
    sizes = tuple(x.shape)
    shape = _combined_shape(sizes, dim, r, stop - start)
    if sizes[dim] != n:
        raise ValueError(f"these combinations are of {n} items; got {sizes[dim]}")
    if 0 in shape:
        return x.new_empty(shape)
    items, space = resolve_neg_conj(x), space_of(n, r, with_replacement)
    if items.stride(-1) != 1 or not items.is_contiguous():
        items = items.clone(memory_format=torch.contiguous_format)
    backend = choose_backend(x.device, cpu, portable, cuda)
    return backend.write(items, space, start, shape, math.prod(sizes[:dim]))


@operator(
    fake=lambda a: a.combined.new_empty(_items_shape(a.combined.shape, a.dim, a.n, a.r)),
    gradients={"combined": lambda a, grad: combine(grad, *_window(a))},
    batching=_one_dimension_on,
    capturable=False,
)
def uncombine(
    combined: Tensor, dim: int, n: int, r: int, with_replacement: bool, start: int, stop: int
) -> Tensor:
    """Return, for each item, the sum of the elements at the places where `combine` puts it."""
    wide = torch.promote_types(combined.dtype, widest_float(combined.device))  # for long sums
    total = combined.new_zeros(_items_shape(combined.shape, dim, n, r), dtype=wide)
    if not combined.numel():
        return total.to(combined.dtype)
    backend = choose_backend(combined.device, cpu, portable) if wide is torch.float64 else portable
    outer, positions = math.prod(total.shape[:dim]), torch.arange(n, device=combined.device)
    most = BACKWARD_CHUNK if combined.is_cpu else GPU_BACKWARD_CHUNK
    count, combined = stop - start, resolve_neg_conj(combined)
    is_in_place = backend is cpu and combined.is_contiguous() and (outer == 1 or count * r <= most)
    rows = max(1, most // r if is_in_place else most * count // combined.numel())
    for first in range(start, stop, rows):
        index = combine(positions, 0, n, r, with_replacement, first, min(first + rows, stop))
        chunk = combined.narrow(dim, first - start, len(index)).reshape(outer, index.numel(), -1)
        backend.add_back(total.view(outer, n, -1), index.view(-1), chunk)
    return total.to(combined.dtype)

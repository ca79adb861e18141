"""Writing combinations and adding them back up, each the other's gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from jitsparse._ops.combinations import cpu, cuda, portable
from jitsparse._ops.combinations.space import space_of
from jitsparse._runtime.backends import choose_backend, widest_float
from jitsparse._runtime.interop import resolve_neg_conj
from jitsparse._runtime.operators import Call, operator

# Elements of the gradient whose indices exist at one time. On a GPU, each step costs host time.
BACKWARD_CHUNK = 1 << 17
GPU_BACKWARD_CHUNK = 1 << 24


def _combined_shape(sizes: Sequence[int], dim: int, r: int, count: int) -> tuple[int, ...]:
    in_place_of_dim = (count, r) if r else (0,)
    return *sizes[:dim], *in_place_of_dim, *sizes[dim + 1 :]


def _items_shape(sizes: Sequence[int], dim: int, n: int, r: int) -> tuple[int, ...]:
    n_replaced = 2 if r else 1
    return *sizes[:dim], n, *sizes[dim + n_replaced :]


def _shared_arguments(call: Call) -> tuple:
    return call.dim, call.n, call.r, call.with_replacement, call.start, call.stop


def _batch_as_outer_dimension(call: Call, batched: set[str]) -> tuple[Tensor, int]:
    return call.again(dim=call.dim + 1), 0


def _fake_combine(call: Call) -> Tensor:
    return call.x.new_empty(_combined_shape(call.x.shape, call.dim, call.r, call.stop - call.start))


def _combine_backward(call: Call, grad: Tensor) -> Tensor:
    return uncombine(grad, *_shared_arguments(call))


@operator(
    fake=_fake_combine,
    gradients={"x": _combine_backward},
    batching=_batch_as_outer_dimension,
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
    items = resolve_neg_conj(x)
    space = space_of(n, r, with_replacement)
    if items.stride(-1) != 1 or not items.is_contiguous():
        items = items.clone(memory_format=torch.contiguous_format)
    backend = choose_backend(x.device, cpu, portable, cuda)
    return backend.write(items, space, start, shape, math.prod(sizes[:dim]))


def _fake_uncombine(call: Call) -> Tensor:
    return call.combined.new_empty(_items_shape(call.combined.shape, call.dim, call.n, call.r))


def _uncombine_backward(call: Call, grad: Tensor) -> Tensor:
    return combine(grad, *_shared_arguments(call))


@operator(
    fake=_fake_uncombine,
    gradients={"combined": _uncombine_backward},
    batching=_batch_as_outer_dimension,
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
    combined = resolve_neg_conj(combined)
    n_sets = math.prod(total.shape[:dim])
    count = stop - start

    # A chunk that is read where it lies costs only its indices. Any other is copied whole.
    most = BACKWARD_CHUNK if combined.is_cpu else GPU_BACKWARD_CHUNK
    is_in_place = backend is cpu and combined.is_contiguous() and (n_sets == 1 or count * r <= most)
    step = max(most // r if is_in_place else most * count // combined.numel(), 1)
    numbers = torch.arange(n, device=combined.device)
    for first in range(start, stop, step):
        indices = combine(numbers, 0, n, r, with_replacement, first, min(first + step, stop))
        chunk = combined.narrow(dim, first - start, len(indices)).reshape(
            n_sets, indices.numel(), -1
        )
        backend.add_back(total.view(n_sets, n, -1), indices.view(-1), chunk)
    return total.to(combined.dtype)

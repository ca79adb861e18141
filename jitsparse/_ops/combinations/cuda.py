"""Launches of the kernels that unrank, rank and write combinations."""

import functools
import math
from collections.abc import Hashable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from jitsparse._ops.combinations import cpu
from jitsparse._ops.combinations.space import ADVICE, Space, space_of
from jitsparse._runtime import cuda, memory
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.dtypes import SIGNED
from jitsparse._runtime.interop import to_torch

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"))

WARP, TURNS = 32, 32  # as in kernels.cu
LARGEST_LIST = 1 << 22  # indices, of the heads or the tails that exist at one time
LONGEST_TAIL = 1 << 10  # positions


def _describe(space: Space, device: torch.device) -> tuple:
    table = _table(space, device, cuda.queue_of(device))
    return table, table.shape[1], space.r, space.step, space.slack


@functools.lru_cache(maxsize=8)
def _table(space: Space, device: torch.device, queue: Hashable) -> Tensor:
    return cuda.upload(to_torch(space.table), device)


def write(items: Tensor, space: Space, start: int, shape: tuple[int, ...], outer: int) -> Tensor:
    """Return the combinations from rank `start` on, of each of `outer` contiguous sets of items."""
    out, r = memory.empty_on(items.device, shape, items.dtype, ADVICE), space.r
    words, target = (x.view(SIGNED[min(items.itemsize, 8)]) for x in (items, out))
    size = words.numel() // (outer * space.n)
    count = target.numel() // (outer * r * size)
    length = r - _tail_length(space, count)
    n_tails = math.comb(space.slack + r - length, r - length) if r - length > 1 else 0
    tails, _ = _beginnings(space, r - length, n_tails - 1, n_tails, out.device)
    for first, rows, after, n_heads in _slabs(space, length, start, start + count):
        heads = *_beginnings(space, length, after, n_heads, out.device), n_heads, length
        window = count, first - start, rows, space.size - 1 - first
        kernels.launch(
            "write_rows", -(-outer * rows * r * size // (WARP * TURNS)) * WARP,
            *heads, tails, n_tails, r, space.step, words, outer, space.n, size, *window, target,
        )  # fmt: skip
    return out


@functools.lru_cache(maxsize=64)
def _tail_length(space: Space, count: int) -> int:
    """Return the number of positions in a tail for which the two lists are shortest."""
    r, slack, costs = space.r, space.slack, {}
    for k in range(1, min(r, LONGEST_TAIL) + 1):
        if (tails := math.comb(slack + k, k) * k * (k > 1)) > LARGEST_LIST:
            break
        costs[k] = tails + count * math.comb(slack + r - k, r - k) * (r - k) // space.size
    return min(costs, key=costs.__getitem__)


def _slabs(space: Space, length: int, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Cut ranks into runs with few enough heads of `length` positions.

    Yield each run's first rank, its rows, how many heads follow its first, and how many it has.
    """
    heads = space_of(space.n - (space.r - length) * space.step, length, not space.step)
    first, last = 0, heads.size - 1
    if length and stop - start < space.size:
        ends = cpu.unrank(torch.tensor([start, stop - 1], device=CPU), space)
        first, last = cpu.rank(ends[:, :length].contiguous(), heads).tolist()
    if (last - first) * length <= LARGEST_LIST:
        yield start, stop - start, heads.size - 1 - first, last - first + 1
    else:
        yield from _slabs(space, length, start, (start + stop) // 2)
        yield from _slabs(space, length, (start + stop) // 2, stop)


def _beginnings(
    space: Space, length: int, after: int, count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return `count` combinations of `length`, and how many of the space's follow each."""
    described = _describe(space, device)
    out = described[0].new_empty((count, length)), described[0].new_empty(count)
    kernels.launch("list_beginnings", count, *described, length, after, count, *out)
    return out


def unrank(ranks: Tensor, space: Space) -> Tensor:
    count, out = len(ranks), memory.empty_on(ranks.device, (len(ranks), space.r), torch.int64)
    kernels.launch("unrank", count, *_describe(space, out.device), ranks, count, space.size, out)
    return out


def rank(indices: Tensor, space: Space) -> Tensor:
    count, out = len(indices), indices.new_empty(len(indices))
    kernels.launch("rank", count, *_describe(space, out.device), indices, count, space.size, out)
    return out

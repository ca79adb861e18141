"""Launches of the kernels that unrank, rank and write combinations."""

import functools
import math
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from jitsparse._ops.combinations import cpu
from jitsparse._ops.combinations.space import ADVICE, Space, space_of
from jitsparse._runtime import cuda, memory
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.dtypes import SIGNED
from jitsparse._runtime.interop import to_torch

TURNS = 32  # runs of neighbouring words that a warp writes after one search
LARGEST_LIST = 1 << 22  # indices, of the heads or the tails that exist at one time
LONGEST_TAIL = 1 << 10  # positions

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"), {"TURNS": TURNS})


def _arguments_of(space: Space, device: torch.device) -> dict[str, cuda.Argument]:
    """Return the arguments that the kernels which count all take."""
    table = _table(space, device, cuda.queue_of(device))
    return {
        "table": table,
        "columns": table.shape[1],
        "r": space.r,
        "step": space.step,
        "slack": space.slack,
    }


@functools.lru_cache(maxsize=8)
def _table(space: Space, device: torch.device, queue: Hashable) -> Tensor:
    return cuda.upload(to_torch(space.table), device)


def write(items: Tensor, space: Space, start: int, shape: tuple[int, ...], n_sets: int) -> Tensor:
    """Return the combinations from rank `start` on, of each of some contiguous sets of items.

    Each is put together from a *head* and a *tail*, both of which are listed first.
    """
    out = memory.empty_on(items.device, shape, items.dtype, ADVICE)
    word = SIGNED[min(items.itemsize, 8)]
    words, out_words = items.view(word), out.view(word)
    r = space.r
    item_words = words.numel() // (n_sets * space.n)
    count = out_words.numel() // (n_sets * r * item_words)

    tail_length = _tail_length(space, count)
    head_length = r - tail_length
    n_tails = math.comb(space.slack + tail_length, tail_length) if tail_length > 1 else 0
    tails, _ = _beginnings(space, tail_length, n_tails - 1, n_tails, out.device)
    for slab in _slabs(space, head_length, start, start + count):
        heads, followers = _beginnings(
            space, head_length, slab.heads_after, slab.n_heads, out.device
        )
        kernels.launch(
            "write_rows",
            ceil_div(n_sets * slab.n_rows * r * item_words, cuda.WARP * TURNS) * cuda.WARP,
            heads=heads,
            followers=followers,
            n_heads=slab.n_heads,
            length=head_length,
            tails=tails,
            n_tails=n_tails,
            r=r,
            step=space.step,
            items=words,
            outer=n_sets,
            n=space.n,
            size=item_words,
            count=count,
            first=slab.first_rank - start,
            rows=slab.n_rows,
            after=space.size - 1 - slab.first_rank,
            out=out_words,
        )
    return out


@functools.lru_cache(maxsize=64)
def _tail_length(space: Space, count: int) -> int:
    """Return the number of positions in a tail for which the two lists are shortest."""
    costs = {}
    for tail_length in range(1, min(space.r, LONGEST_TAIL) + 1):
        n_tails = math.comb(space.slack + tail_length, tail_length) if tail_length > 1 else 0
        if n_tails * tail_length > LARGEST_LIST:
            break
        head_length = space.r - tail_length
        all_heads = math.comb(space.slack + head_length, head_length) * head_length
        costs[tail_length] = n_tails * tail_length + count * all_heads // space.size
    return min(costs, key=costs.__getitem__)


class _Slab(NamedTuple):
    """A run of ranks whose heads are few enough to be listed at once."""

    first_rank: int
    n_rows: int
    heads_after: int  # how many of all heads follow its first
    n_heads: int


def _slabs(space: Space, head_length: int, start: int, stop: int) -> Iterator[_Slab]:
    """Cut the ranks from `start` to `stop` into slabs, by halving."""
    tail_length = space.r - head_length
    heads = space_of(space.n - tail_length * space.step, head_length, space.with_replacement)
    first, last = 0, heads.size - 1
    if head_length and stop - start < space.size:
        ends = cpu.unrank(torch.tensor([start, stop - 1], device=CPU), space)
        first, last = cpu.rank(ends[:, :head_length].contiguous(), heads).tolist()
    if (last - first) * head_length <= LARGEST_LIST:
        yield _Slab(start, stop - start, heads.size - 1 - first, last - first + 1)
    else:
        middle = (start + stop) // 2
        yield from _slabs(space, head_length, start, middle)
        yield from _slabs(space, head_length, middle, stop)


def _beginnings(
    space: Space, length: int, after: int, count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return `count` combinations of `length`, and how many of the space's follow each."""
    indices = torch.empty((count, length), dtype=torch.int64, device=device)
    followers = indices.new_empty(count)
    kernels.launch(
        "list_beginnings",
        count,
        **_arguments_of(space, device),
        length=length,
        after=after,
        count=count,
        indices=indices,
        followers=followers,
    )
    return indices, followers


def unrank(ranks: Tensor, space: Space) -> Tensor:
    """Return the indices of a vector of checked ranks."""
    count = len(ranks)
    out = memory.empty_on(ranks.device, (count, space.r), torch.int64)
    kernels.launch(
        "unrank",
        count,
        **_arguments_of(space, out.device),
        ranks=ranks,
        count=count,
        size=space.size,
        out=out,
    )
    return out


def rank(indices: Tensor, space: Space) -> Tensor:
    """Return the rank of each row of indices, or -1 where it is not a combination."""
    count = len(indices)
    out = indices.new_empty(count)
    kernels.launch(
        "rank",
        count,
        **_arguments_of(space, out.device),
        indices=indices,
        count=count,
        size=space.size,
        out=out,
    )
    return out

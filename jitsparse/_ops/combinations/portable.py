"""Combinations in torch's own operations, a position at a time. cpu.py explains the ranks.

A combination's offsets are a rising run of `r` numbers up to `slack`. Its conjugate is a run of
`slack` numbers up to `r`, with the opposite rank. The shorter one takes at most 33 steps.
"""

import torch
from torch import Tensor

from jitsparse._ops.combinations.space import ADVICE, Space
from jitsparse._runtime import memory
from jitsparse._runtime.dtypes import SIGNED

CHUNK = 1 << 22  # elements of the result whose indices exist at one time
LONGEST_SEARCHED = 1 << 20  # counts; a longer row of them is bisected without being listed


def write(items: Tensor, space: Space, start: int, shape: tuple[int, ...], n_sets: int) -> Tensor:
    """Return the combinations from rank `start` on, of each of some contiguous sets of items."""
    out = memory.empty_on(items.device, shape, items.dtype, ADVICE)
    word = SIGNED[min(items.itemsize, 8)]
    words = items.view(word).view(n_sets, space.n, -1)
    target = out.view(word).view(n_sets, -1, space.r, words.shape[2])
    for piece in target.split(max(CHUNK // target[:, 0].numel(), 1), 1):
        ranks = torch.arange(piece.shape[1], device=out.device) + start
        piece.copy_(words[:, unrank(ranks, space)])
        start += len(ranks)
    return out


def add_back(total: Tensor, indices: Tensor, combined: Tensor) -> None:
    """Add `combined[:, i]` to `total[:, indices[i]]`. Both have three dimensions."""
    total.index_add_(1, indices, combined.to(total.dtype))


def unrank(ranks: Tensor, space: Space) -> Tensor:
    """Return the indices of a vector of checked ranks."""
    if space.r <= space.slack:
        offsets = _run_before(space.size - 1 - ranks, space.r, space.slack)
    else:
        offsets = _conjugate(_run_before(ranks, space.slack, space.r), space.r)
    return offsets + space.step * torch.arange(space.r, device=ranks.device)


def rank(indices: Tensor, space: Space) -> Tensor:
    """Return the rank of each row of indices, or -1 where it is not a combination."""
    unclamped = indices - space.step * torch.arange(space.r, device=indices.device)
    offsets = unclamped.clamp(0, space.slack)
    valid = (offsets == unclamped).all(1) & (offsets[:, 1:] >= offsets[:, :-1]).all(1)
    if space.r <= space.slack:
        return (space.size - 1 - _runs_after(offsets, space.slack)).where(valid, -1)
    return _runs_after(_conjugate(offsets, space.slack), space.r).where(valid, -1)


def _conjugate(runs: Tensor, length: int) -> Tensor:
    """Return, for each of `range(length)`, how many numbers of each run do not exceed it."""
    levels = torch.arange(length, device=runs.device).repeat(len(runs), 1)
    return torch.searchsorted(runs, levels, right=True)


def _ways(k: int, room: Tensor) -> Tensor:
    """Return C(room + k - 1, k). No intermediate value is larger than the result."""
    ways = room
    for i in range(2, k + 1):
        ways = ways // i * (room + i - 1) + ways % i * (room + i - 1) // i
    return ways


def _runs_after(runs: Tensor, most: int) -> Tensor:
    """Return how many rising runs of numbers up to `most` follow each one."""
    length = runs.shape[1]
    after = runs.new_zeros(len(runs))
    for j in range(length):
        after += _ways(length - j, most - runs[:, j])
    return after


def _run_before(after: Tensor, length: int, most: int) -> Tensor:
    """Do the inverse of `_runs_after`."""
    runs = after.new_empty(len(after), length)
    for j, k in enumerate(range(length, 0, -1)):
        room, ways = _largest_room(k, most, after)
        runs[:, j] = most - room
        after = after - ways
    return runs


def _largest_room(k: int, most: int, after: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest room, up to `most`, that has no more ways than `after`, and those ways."""
    if k == 1:
        return after, after
    if most < LONGEST_SEARCHED:
        ways = _ways(k, torch.arange(most + 1, device=after.device))
        room = torch.searchsorted(ways, after, right=True) - 1
        return room, ways[room]
    room = torch.zeros_like(after)
    for bit in reversed(range(most.bit_length())):
        larger = (room + (1 << bit)).clamp(max=most)
        room = larger.where(_ways(k, larger) <= after, room)
    return room, _ways(k, room)

"""Numba kernels that unrank, rank and write combinations.

Ranks use the combinatorial number system. With `room = slack - offset` at each position, and `k`
positions from there to the end, the combinations that follow this one number `sum(ways(k, room))`.
"""

import math

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.combinations.space import ADVICE, Space, space_of
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import SIGNED, view_as
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.lanes import add
from jitsparse._runtime.simd import load, move, store

LANES = 4
TAIL_BYTES = 256 << 10  # of the table of endings, which must stay in the cache
USES = 16  # the fewest rows that each of its endings must serve


def write(items: Tensor, space: Space, start: int, shape: tuple[int, ...], outer: int) -> Tensor:
    """Return the combinations from rank `start` on, of each of `outer` contiguous sets of items."""
    word = SIGNED[min(items.itemsize, 8)]
    words = to_numpy(items if items.dtype is word else items.view(word))
    wide = shape if items.itemsize <= 8 else (*shape[:-1], 2 * shape[-1])
    out = memory.empty(wide, word, ADVICE)
    words = words.reshape(outer, space.n, -1)
    rows = out.reshape(outer, -1, space.r * words.shape[2])
    _fill(words, _tails(words, space, rows.shape[1]), space, start, rows)
    return view_as(to_torch(out), items.dtype)


def _fill(items: np.ndarray, tails: np.ndarray, space: Space, start: int, out: np.ndarray) -> None:
    after = space.size - 1 - start
    _write(parts_for(out.size), items, tails, space.table, space.step, space.slack, after, out)


def _tails(items: np.ndarray, space: Space, count: int) -> np.ndarray:
    """Return, in order, every ending that the last few positions can have.

    The combinations that share a beginning end in the last rows of this table, one after another.
    Longer endings make those runs longer. With one position, the table is the items themselves.
    """
    (outer, _, size), length = items.shape, 1
    while length + 1 < space.r and size < LANES:
        rows = math.comb(space.slack + length + 1, length + 1)
        if rows * USES > count or rows * (length + 1) * size * items.itemsize > TAIL_BYTES:
            break
        length += 1
    if length == 1:
        return items
    last = np.ascontiguousarray(items[:, (space.r - length) * space.step :])
    endings = space_of(last.shape[1], length, not space.step)
    shape = outer, endings.size, length * size
    tails = np.ndarray(shape, items.dtype, np.empty(math.prod(shape) + LANES, items.dtype))
    _fill(last, last, endings, 0, tails)
    return tails


def add_back(total: Tensor, indices: Tensor, combined: Tensor) -> None:
    """Add `combined[:, i]` to `total[:, indices[i]]`. Both have three dimensions."""
    parts = min(parts_for(combined.numel()), len(total))
    _add_back(parts, to_numpy(indices), to_numpy(combined.contiguous()), total.numpy())


@parallel
def _add_back(part: int, parts: int, indices: In, combined: In, total: Out) -> None:
    outer, n, size = total.shape
    for i in range(*part_range(outer, part, parts)):
        for k in range(len(indices)):
            source, target = (i * len(indices) + k) * size, (i * n + load(indices, k)) * size
            for j in range(0, size - LANES + 1, LANES):
                add(combined, source + j, total, target + j, LANES)
            for j in range(size - size % LANES, size):
                add(combined, source + j, total, target + j, 1)


def unrank(ranks: Tensor, space: Space) -> Tensor:
    """Return the indices of a vector of checked ranks."""
    out = memory.empty((len(ranks), space.r), torch.int64)
    parts = parts_for(16 * out.size)
    _unrank(parts, to_numpy(ranks), space.table, space.step, space.slack, space.size, out)
    return to_torch(out)


def rank(indices: Tensor, space: Space) -> Tensor:
    """Return the rank of each row of indices, or -1 where it is not a combination."""
    out = memory.empty((len(indices),), torch.int64)
    parts = parts_for(4 * indices.numel())
    _rank(parts, to_numpy(indices), space.table, space.step, space.slack, space.size, out)
    return to_torch(out)


@helper
def _ways(table: np.ndarray, k: int, room: int) -> int:
    """Return C(room + k - 1, k). No intermediate value is larger than the result."""
    if len(table):
        return load(table, k * table.shape[1] + room)
    ways, base = min(room, 1), max(k, room - 1)
    for i in range(1, min(k, room - 1) + 1):
        ways = ways // i * (base + i) + ways % i * (base + i) // i
    return ways


@helper
def _find(table: np.ndarray, step: int, slack: int, after: int, indices: np.ndarray) -> None:
    """Write the combination that `after` others follow."""
    r, room = len(indices), slack
    for j in range(r):
        low = after if j == r - 1 else 0
        room = min(room, after)
        while low < room:
            middle = room - ((room - low) >> 1)
            if _ways(table, r - j, middle) <= after:
                low = middle
            else:
                room = middle - 1
        after -= _ways(table, r - j, room)
        store(indices, j, j * step + slack - room)


@parallel
def _unrank(
    part: int, parts: int, ranks: In, table: In, step: int, slack: int, size: int, out: Out
) -> None:
    start, stop = part_range(len(ranks), part, parts)
    for i in range(start, stop):
        _find(table, step, slack, size - 1 - ranks[i], out[i])


@parallel
def _rank(
    part: int, parts: int, indices: In, table: In, step: int, slack: int, size: int, out: Out
) -> None:
    r = indices.shape[1]
    start, stop = part_range(len(indices), part, parts)
    for i in range(start, stop):
        rank, least = size - 1, 0
        for j in range(r):
            index = indices[i, j]
            if not least <= index <= j * step + slack:
                rank = -1
                break
            rank -= _ways(table, r - j, j * step + slack - index)
            least = index + step
        out[i] = rank


@helper
def _write_run(
    prefix: np.ndarray, head: int, tails: np.ndarray, first: int, stop: int, padded: bool,
    out: np.ndarray, at: int, end: int,
) -> None:  # fmt: skip
    """Write rows of `head` words of `prefix` and one of `tails[first:stop]`, from `out[at]` on.

    Whole vectors are stored, except just before `end`: what runs over the end of a row is
    overwritten by the next. They are also read from `tails`, if that is `padded` for them.
    """
    tail = tails.shape[1]
    width = head + tail
    roomy = at + (stop - first) * width + LANES <= end
    if roomy and padded and max(head, tail) <= LANES:
        for source in range(first * tail, stop * tail, tail):
            move(prefix, 0, out, at, LANES)
            move(tails, source, out, at + head, LANES)
            at += width
    elif roomy and padded:
        for source in range(first * tail, stop * tail, tail):
            for word in range(0, head, LANES):
                move(prefix, word, out, at + word, LANES)
            for word in range(0, tail, LANES):
                move(tails, source + word, out, at + head + word, LANES)
            at += width
    elif head == 1 and tail == 1:  # LLVM vectorises this one across rows
        leader = load(prefix, 0)
        for k in range(stop - first):
            store(out, at + 2 * k, leader)
            move(tails, first + k, out, at + 2 * k + 1, 1)
    elif roomy and tail == 1 and head <= LANES:
        for index in range(first, stop):
            move(prefix, 0, out, at, LANES)
            move(tails, index, out, at + head, 1)
            at += width
    else:
        for index in range(first, stop):
            for word in range(head):
                move(prefix, word, out, at + word, 1)
            for word in range(tail):
                move(tails, index * tail + word, out, at + head + word, 1)
            at += width


@helper
def _write_rows(
    items: np.ndarray, tails: np.ndarray, table: np.ndarray, step: int, slack: int,
    indices: np.ndarray, prefix: np.ndarray, out: np.ndarray, count: int,
) -> None:  # fmt: skip
    """Write `count` combinations of `items` into `out`, stepping on from `indices`."""
    size, r = items.shape[1], len(indices)
    leading = r - tails.shape[1] // size  # positions; `prefix` holds their words
    at, end, changed = 0, count * r * size, 0
    while True:
        for j in range(changed, leading):
            for word in range(size):
                move(items, load(indices, j) * size + word, prefix, j * size + word, 1)
        first = len(tails) - 1
        for j in range(leading, r):
            first -= _ways(table, r - j, j * step + slack - load(indices, j))
        stop = min(len(tails), first + count)
        _write_run(prefix, leading * size, tails, first, stop, leading < r - 1, out, at, end)
        at += (stop - first) * r * size
        count -= stop - first
        if not count:
            return
        changed = leading - 1
        while load(indices, changed) == changed * step + slack:
            changed -= 1
        index = load(indices, changed) + 1
        for j in range(changed, r):
            store(indices, j, index)
            index += step


@parallel
def _write(
    part: int,
    parts: int,
    items: In,
    tails: In,
    table: In,
    step: int,
    slack: int,
    after: int,
    out: Out,
) -> None:
    """Fill `out[i]` with combinations of `items[i]`, from the one that `after` others follow."""
    outer, count, width = out.shape
    indices = np.empty(width // items.shape[2], np.int64)
    prefix = np.empty(width + LANES, items.dtype)
    at, stop = part_range(outer * count, part, parts)
    while at < stop:
        i, row = at // count, at % count
        rows = min(count - row, stop - at)
        _find(table, step, slack, after - row, indices)
        _write_rows(items[i], tails[i], table, step, slack, indices, prefix, out[i, row], rows)
        at += rows

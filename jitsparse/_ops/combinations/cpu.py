"""Numba kernels that unrank, rank and write combinations.

Ranks use the combinatorial number system. With `room = slack - offset` at each position, and `k`
positions from there to the end, the combinations that follow this one number `sum(ways(k, room))`.
"""

import math
from typing import NamedTuple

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

LANES = 4  # words that are moved at once
TAIL_BYTES = 256 << 10  # of the table of endings, which must stay in the cache
USES = 16  # the fewest rows that each of its endings must serve


class _Counting(NamedTuple):
    """What kernels need of a `Space`."""

    table: In
    step: int
    slack: int
    size: int

    @classmethod
    def of(cls, space: Space) -> "_Counting":
        return cls(space.table, space.step, space.slack, space.size)


class _Items(NamedTuple):
    """Sets of items, and for each set its `_tails`. Both are of shape `(sets, count, words)`."""

    items: In
    tails: In


def write(items: Tensor, space: Space, start: int, shape: tuple[int, ...], n_sets: int) -> Tensor:
    """Return the combinations from rank `start` on, of each of some contiguous sets of items."""
    word = SIGNED[min(items.itemsize, 8)]
    words = to_numpy(view_as(items, word)).reshape(n_sets, space.n, -1)
    words_per_element = items.itemsize // word.itemsize
    out = memory.empty((*shape[:-1], words_per_element * shape[-1]), word, ADVICE)
    rows = out.reshape(n_sets, -1, space.r * words.shape[2])
    tails = _tails(words, space, rows.shape[1])
    _write(parts_for(rows.size), _Items(words, tails), _Counting.of(space), start, rows)
    return view_as(to_torch(out), items.dtype)


def _tails(items: np.ndarray, space: Space, count: int) -> np.ndarray:
    """Return, in order, every ending that the last few positions can have.

    The combinations that share a beginning end in the last rows of this table, one after another.
    Longer endings make those runs longer. With one position, the table is the items themselves.
    """
    n_sets, _, item_words = items.shape
    length = 1
    while length + 1 < space.r and item_words < LANES:
        n_longer = math.comb(space.slack + length + 1, length + 1)
        n_bytes = n_longer * (length + 1) * item_words * items.itemsize
        if n_longer * USES > count or n_bytes > TAIL_BYTES:
            break
        length += 1
    if length == 1:
        return items

    last_items = np.ascontiguousarray(items[:, (space.r - length) * space.step :])
    endings = space_of(last_items.shape[1], length, space.with_replacement)
    shape = n_sets, endings.size, length * item_words
    padded = np.empty(math.prod(shape) + LANES, items.dtype)
    tails = np.ndarray(shape, items.dtype, padded)
    _write(parts_for(tails.size), _Items(last_items, last_items), _Counting.of(endings), 0, tails)
    return tails


def add_back(total: Tensor, indices: Tensor, combined: Tensor) -> None:
    """Add `combined[:, i]` to `total[:, indices[i]]`. Both have three dimensions."""
    parts = min(parts_for(combined.numel()), len(total))
    _add_back(parts, indices, combined, total.numpy())


@parallel
def _add_back(part: int, parts: int, indices: In, combined: In, total: Out) -> None:
    """Do `add_back`. The parts share the first dimension."""
    n_sets, n, size = total.shape
    for i in range(*part_range(n_sets, part, parts)):
        for k in range(len(indices)):
            source = (i * len(indices) + k) * size
            target = (i * n + load(indices, k)) * size
            for j in range(0, size - LANES + 1, LANES):
                add(combined, source + j, total, target + j, LANES)
            for j in range(size - size % LANES, size):
                add(combined, source + j, total, target + j, 1)


def unrank(ranks: Tensor, space: Space) -> Tensor:
    """Return the indices of a vector of checked ranks."""
    out = memory.empty((len(ranks), space.r), torch.int64)
    _unrank(parts_for(16 * out.size), ranks, _Counting.of(space), out)
    return to_torch(out)


def rank(indices: Tensor, space: Space) -> Tensor:
    """Return the rank of each row of indices, or -1 where it is not a combination."""
    out = memory.empty((len(indices),), torch.int64)
    _rank(parts_for(4 * indices.numel()), indices, _Counting.of(space), out)
    return to_torch(out)


@helper
def _ways(table: np.ndarray, k: int, room: int) -> int:
    """Return C(room + k - 1, k). No intermediate value is larger than the result."""
    if len(table):
        return load(table, k * table.shape[1] + room)
    ways = min(room, 1)
    base = max(k, room - 1)
    for i in range(1, min(k, room - 1) + 1):
        ways = ways // i * (base + i) + ways % i * (base + i) // i
    return ways


@helper
def _unrank_one(counting: _Counting, rank: int, indices: np.ndarray) -> None:
    """Write the combination of a rank, by bisecting for the room at each position."""
    table, step, slack, size = counting
    r = len(indices)
    n_after = size - 1 - rank
    room = slack
    for j in range(r):
        low = n_after if j == r - 1 else 0
        room = min(room, n_after)
        while low < room:
            middle = room - ((room - low) >> 1)
            if _ways(table, r - j, middle) <= n_after:
                low = middle
            else:
                room = middle - 1
        n_after -= _ways(table, r - j, room)
        store(indices, j, j * step + slack - room)


@parallel
def _unrank(part: int, parts: int, ranks: In, counting: _Counting, out: Out) -> None:
    """Write the combination of each of `ranks` into its row of `out`."""
    for i in range(*part_range(len(ranks), part, parts)):
        _unrank_one(counting, ranks[i], out[i])


@parallel
def _rank(part: int, parts: int, indices: In, counting: _Counting, out: Out) -> None:
    """Write the rank of each row of `indices`, or -1 if it is not a combination."""
    table, step, slack, size = counting
    r = indices.shape[1]
    for i in range(*part_range(len(indices), part, parts)):
        rank = size - 1
        lowest = 0
        for j in range(r):
            index, highest = indices[i, j], j * step + slack
            if not lowest <= index <= highest:
                rank = -1
                break
            rank -= _ways(table, r - j, highest - index)
            lowest = index + step
        out[i] = rank


@helper
def _write_run(prefix: tuple, tails: tuple, out: np.ndarray, position: int, end: int) -> None:
    """Write rows that share a prefix, each with the next tail, from `out[position]` on.

    `prefix` holds an array and its number of words. `tails` holds an array, the bounds of the rows
    to use, and whether it is padded for reading whole vectors. Those are also stored, except
    just before `end`: what runs over the end of a row is overwritten by the next.
    """
    head, head_words = prefix
    table, first, stop, is_padded = tails
    tail_words = table.shape[1]
    width = head_words + tail_words
    has_room = position + (stop - first) * width + LANES <= end
    if has_room and is_padded and max(head_words, tail_words) <= LANES:
        for source in range(first * tail_words, stop * tail_words, tail_words):
            move(head, 0, out, position, LANES)
            move(table, source, out, position + head_words, LANES)
            position += width
    elif has_room and is_padded:
        for source in range(first * tail_words, stop * tail_words, tail_words):
            for word in range(0, head_words, LANES):
                move(head, word, out, position + word, LANES)
            for word in range(0, tail_words, LANES):
                move(table, source + word, out, position + head_words + word, LANES)
            position += width
    elif head_words == 1 and tail_words == 1:  # LLVM vectorises this one across rows
        leader = load(head, 0)
        for k in range(stop - first):
            store(out, position + 2 * k, leader)
            move(table, first + k, out, position + 2 * k + 1, 1)
    elif has_room and tail_words == 1 and head_words <= LANES:
        for index in range(first, stop):
            move(head, 0, out, position, LANES)
            move(table, index, out, position + head_words, 1)
            position += width
    else:
        for index in range(first, stop):
            for word in range(head_words):
                move(head, word, out, position + word, 1)
            for word in range(tail_words):
                move(table, index * tail_words + word, out, position + head_words + word, 1)
            position += width


@helper
def _write_rows(
    source: tuple,
    counting: _Counting,
    indices: np.ndarray,
    head: np.ndarray,
    out: np.ndarray,
    count: int,
) -> None:
    """Write `count` combinations into `out`, stepping on from `indices`.

    `source` holds one set of items and its tails. `head` is room for the words before a tail.
    """
    items, tails = source
    table, step, slack, _ = counting
    r, item_words = len(indices), items.shape[1]
    n_leading = r - tails.shape[1] // item_words  # the positions before the tail
    is_padded = n_leading < r - 1
    position, end = 0, count * r * item_words
    first_changed = 0
    while True:
        for j in range(first_changed, n_leading):
            for word in range(item_words):
                move(items, load(indices, j) * item_words + word, head, j * item_words + word, 1)
        first = len(tails) - 1
        for j in range(n_leading, r):
            first -= _ways(table, r - j, j * step + slack - load(indices, j))
        stop = min(len(tails), first + count)
        _write_run(
            (head, n_leading * item_words), (tails, first, stop, is_padded), out, position, end
        )
        position += (stop - first) * r * item_words
        count -= stop - first
        if count == 0:
            return

        # Raise the last leading index that can be raised, and put the lowest possible after it.
        first_changed = n_leading - 1
        while load(indices, first_changed) == first_changed * step + slack:
            first_changed -= 1
        index = load(indices, first_changed) + 1
        for j in range(first_changed, r):
            store(indices, j, index)
            index += step


@parallel
def _write(
    part: int, parts: int, source: _Items, counting: _Counting, first_rank: int, out: Out
) -> None:
    """Fill `out[i]` with the combinations of `source.items[i]`, from `first_rank` on."""
    items, tails = source
    n_sets, count, width = out.shape
    indices = np.empty(width // items.shape[2], np.int64)
    head = np.empty(width + LANES, items.dtype)
    done, stop = part_range(n_sets * count, part, parts)
    while done < stop:
        i, row = done // count, done % count
        n_rows = min(count - row, stop - done)
        _unrank_one(counting, first_rank + row, indices)
        _write_rows((items[i], tails[i]), counting, indices, head, out[i, row], n_rows)
        done += n_rows

"""Numba kernels that choose columns."""

import itertools
from typing import Any

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._ops.columns.choice import Choice
from jitsparse._ops.columns.transposing import group_entries, transpose
from jitsparse._ops.rows import Request
from jitsparse._ops.rows.cpu import stream_row
from jitsparse._ops.rows.reading import is_sound, launch, peek, read, reader_for
from jitsparse._ops.rows.stack import KIND, MEMBER, OFFSET, Stack
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import is_canonical_row, sound_indptr
from jitsparse._ops.structure.rearranging import result_index_dtype
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range, part_rows, parts_for
from jitsparse._runtime.dtypes import DTYPES, SIGNED, as_words, index_dtype
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.simd import (
    bit_count,
    fence,
    fill,
    load,
    matches,
    move,
    prefetch,
    store,
    trailing_zeros,
)

__all__ = ["gather_columns", "group_entries", "take_columns", "transpose"]

MOSTLY = 0.8  # of the columns; if as many are chosen, a branch on each entry is predictable
AHEAD = 1024  # entries
CHUNK = 1 << 22  # entries that are filtered at a time, which bounds the scratch memory


def take_columns(matrix: Csr, choice: Choice) -> Csr:
    indptr = sound_indptr(matrix.indptr, matrix.indices)
    inner = np.searchsorted(indptr, np.arange(CHUNK, matrix.nnz, CHUNK)).tolist()
    cuts = itertools.pairwise([0, *inner, len(indptr) - 1])
    pieces = [_take(matrix, indptr[first : last + 1], choice) for first, last in cuts]
    lengths, indices, values = (
        arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        for arrays in zip(*pieces, strict=True)
    )
    offsets = to_torch(_accumulated(lengths))
    return Csr(offsets, to_torch(indices), to_torch(values), choice.width)


def _take(matrix: Csr, indptr: np.ndarray, choice: Choice) -> tuple[np.ndarray, ...]:
    """Return the row lengths, columns and values that remain of a run of rows."""
    tables, nnz, n_rows = choice.tables, int(indptr[-1] - indptr[0]), len(indptr) - 1
    source = to_numpy(matrix.indices), as_words(to_numpy(matrix.values))
    places, kept = (memory.empty((nnz,), SIGNED[a.itemsize]) for a in (tables.first, source[1]))
    (starts, stops, lengths), fault = np.zeros((3, n_rows), np.int64), np.zeros(1, bool)
    _filter(
        parts_for(2 * nnz), indptr, *source, *tables, places, kept, starts, stops, lengths, fault
    )
    if fault[0]:
        matrix.raise_invalid()
    _, indices, values = _packed(
        choice, places, kept, starts, stops, lengths, result_index_dtype(matrix)
    )
    return lengths, indices, values.view(DTYPES[matrix.values.dtype])


def gather_columns(
    stack: Stack, choice: Choice, shifts: np.ndarray, rows: np.ndarray, request: Request,
    dtype: torch.dtype,
) -> Csr | Tensor:  # fmt: skip
    """Return rows of a stack, reading each entry once. No column may be chosen twice.

    A member's columns are numbered from its shift in `choice`. A dense batch needs no sorting, so
    it is returned as such.
    """
    spans, tables = stack.measure(rows), choice.tables
    starts, nnz = spans[:-1, OFFSET].copy(), spans.item(-1, OFFSET)
    if request.layout == "dense":
        out = memory.empty((len(rows), choice.width), dtype)
        options = len(choice.places) >= MOSTLY * choice.n_columns, out.nbytes >= memory.LARGE
        launch(
            _densify_spans,
            2 * nnz + out.size // 4,
            stack,
            spans,
            shifts,
            *tables[:2],
            *options,
            out,
        )
        return to_torch(out)
    places, kept = memory.empty((nnz,), SIGNED[tables.first.itemsize]), memory.empty((nnz,), dtype)
    stops = starts.copy()
    launch(_filter_spans, 2 * nnz, stack, spans, shifts, *tables[:2], places, kept, starts, stops)
    index = torch.promote_types(stack.index_dtype, index_dtype(choice.width))
    offsets, indices, values = _packed(choice, places, kept, starts, stops, stops - starts, index)
    return Csr(to_torch(offsets), to_torch(indices), to_torch(values), choice.width)


def _packed(
    choice: Choice, places: np.ndarray, kept: np.ndarray, starts: np.ndarray, stops: np.ndarray,
    lengths: np.ndarray, index: torch.dtype,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:  # fmt: skip
    """Return the arrays of the canonical matrix whose rows lie filtered in `places` and `kept`."""
    offsets = _accumulated(lengths)
    size = int(offsets[-1])
    indices, values = memory.empty((size,), index), memory.empty((size,), SIGNED[kept.itemsize])
    arguments = parts_for(8 * size), places, as_words(kept), starts, stops, offsets, indices, values
    if choice.is_ascending:
        _pack(*arguments)
    else:
        _pack_sorted(*arguments, choice.tables.following, choice.width)
    return offsets, indices, values.view(kept.dtype)


def _accumulated(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


@helper
def _wanted(is_chosen: np.ndarray, indices: np.ndarray, start: int, stop: int) -> int:
    """Return a bit for each of up to 64 entries, so that an unwanted one costs no branch."""
    bits = 0
    if start + 64 <= stop:
        for k in range(64):  # unrolled, which doubles the speed
            bits |= int64(load(is_chosen, load(indices, start + k))) << k
    else:
        for k in range(stop - start):
            bits |= int64(load(is_chosen, load(indices, start + k))) << k
    return bits


@helper
def _filter_row(
    indices: Any, values: Any, start: int, stop: int, is_chosen: np.ndarray, first: np.ndarray,
    places: np.ndarray, kept: np.ndarray, at: int, upcoming: tuple,
) -> int:  # fmt: skip
    """Write a canonical row's chosen values and their first places from `at` on. Return the end.

    Meanwhile, fetch the same range of the `upcoming` indices and values.
    """
    for block in range(start, stop, 64):
        for k in range(0, 64, 16):  # the hardware loses track of scattered reads
            prefetch(upcoming[0], block + k)
            prefetch(upcoming[1], block + k)
        wanted = _wanted(is_chosen, indices, block, stop)
        while wanted:
            entry = block + trailing_zeros(wanted)
            wanted &= wanted - 1
            store(places, at, load(first, load(indices, entry)))
            move(values, entry, kept, at, 1)
            at += 1
    return at


@parallel
def _filter(
    part: int, parts: int, indptr: In, indices: In, values: In, is_chosen: In, first: In,
    following: In, places: Out, kept: Out, starts: Out, stops: Out, lengths: Out, fault: Out,
) -> None:  # fmt: skip
    """Keep the chosen entries with their first places. Note each row's bounds and length."""
    first_row, last_row = part_rows(indptr, part, parts)
    at, later = int64(indptr[first_row] - indptr[0]), (indices[AHEAD:], values[AHEAD:])
    for row in range(first_row, last_row):
        start, stop, begin = load(indptr, row), load(indptr, row + 1), at
        if not is_canonical_row(indices, start, stop, len(first)):
            fault[0] = True
            continue
        at = _filter_row(indices, values, start, stop, is_chosen, first, places, kept, at, later)
        repeats = 0
        for i in range(begin, at if len(following) else begin):
            place = load(following, load(places, i))
            while place >= 0:
                repeats, place = repeats + 1, load(following, place)
        starts[row], stops[row], lengths[row] = begin, at, at - begin + repeats


@parallel
def _filter_spans(
    part: int, parts: int, members: In, spans: In, kind: int, index_type: In, value_type: In,
    shifts: In, is_chosen: In, first: In, places: Out, kept: Out, starts: Out,
    stops: Out,
) -> bool:  # fmt: skip
    """Keep the chosen entries of rows of a stack, each from its start on, or from earlier."""
    first_row, last_row = part_rows(spans[:, OFFSET], part, parts)
    if part == 0:
        first_row = 0  # a packed row may only seem empty, through damage
    reader = reader_for(spans, first_row, last_row, index_type, value_type)
    for i in range(first_row, last_row):
        member, length = spans[i, MEMBER], spans[i + 1, OFFSET] - spans[i, OFFSET]
        if members[member, KIND] != kind:
            continue
        indices, values = read(members, spans, i, reader)
        if is_sound(members, spans, i, reader, indices):
            own, own_first = is_chosen[shifts[member] :], first[shifts[member] :]
            later = peek(members, spans, min(i + 1, last_row - 1), reader)
            if i > first_row and members[spans[i - 1, MEMBER], KIND] == kind:
                starts[i] = stops[i - 1]  # without gaps, they take few pages
            stops[i] = _filter_row(
                indices, values, 0, length, own, own_first, places, kept, starts[i], later
            )
        else:
            return False
    return True


@parallel
def _densify_spans(
    part: int, parts: int, members: In, spans: In, kind: int, index_type: In, value_type: In,
    shifts: In, is_chosen: In, first: In, keeps_most: bool, streams: bool, out: Out,
) -> bool:  # fmt: skip
    """Write the chosen entries of rows of a stack as dense rows, past the cache if it `streams`."""
    count, width = out.shape
    row = np.empty(width, out.dtype)
    places, kept = np.empty(width, first.dtype), np.empty(width, out.dtype)
    first_row, last_row = part_range(count, part, parts)
    reader = reader_for(spans, first_row, last_row, index_type, value_type)
    for i in range(first_row, last_row):
        member, length = spans[i, MEMBER], spans[i + 1, OFFSET] - spans[i, OFFSET]
        if members[member, KIND] != kind:
            continue
        indices, values = read(members, spans, i, reader)
        later = peek(members, spans, min(i + 1, last_row - 1), reader)
        target, own = row if streams else out[i], first[shifts[member] :]
        for column in range(width):
            store(target, column, 0)
        if not is_sound(members, spans, i, reader, indices):
            return False
        if keeps_most:
            for entry in range(length):
                if not entry % 16:
                    prefetch(later[0], entry), prefetch(later[1], entry)
                place = load(own, load(indices, entry))
                if place >= 0:
                    move(values, entry, target, place, 1)
        else:
            chosen = is_chosen[shifts[member] :]
            size = _filter_row(indices, values, 0, length, chosen, own, places, kept, 0, later)
            for k in range(size):
                move(kept, k, target, load(places, k), 1)
        if streams:
            stream_row(row, out, i)
    fence()
    return True


@parallel
def _pack(
    part: int,
    parts: int,
    places: In,
    kept: In,
    starts: In,
    stops: In,
    offsets: In,
    indices: Out,
    values: Out,
) -> None:
    first, last = part_rows(offsets, part, parts)
    for row in range(first, last):
        start, shift = starts[row], offsets[row] - starts[row]
        for i in range(start, stops[row]):
            move(places, i, indices, i + shift, 1)
            move(kept, i, values, i + shift, 1)


@parallel
def _pack_sorted(
    part: int, parts: int, places: In, kept: In, starts: In, stops: In, offsets: In, indices: Out,
    values: Out, following: In, width: int,
) -> None:  # fmt: skip
    """Sort each row by a bitmap of its places: an entry goes after as many as have lower bits.

    Places are flagged in bytes, because setting a bit would wait for the last write to its word. A
    second level flags the words in use, so that a short row of a wide matrix costs little.
    """
    flags, words = np.zeros(width + 64, np.int8), np.zeros((width >> 6) + 64, np.int8)
    bits, before = np.empty(len(words), np.int64), np.empty(len(words), np.int64)
    first, last = part_rows(offsets, part, parts)
    for row in range(first, last):
        for i in range(starts[row], stops[row]):
            place = int64(load(places, i))
            while place >= 0:
                store(flags, place, 1)
                store(words, place >> 6, 1)
                place = int64(load(following, place)) if len(following) else -1
        for at in range(offsets[row], offsets[row + 1], 16):
            prefetch(indices, at), prefetch(values, at)
        at, top = offsets[row], 0
        while at < offsets[row + 1]:
            in_use = _take_word(words, top)
            while in_use:
                word = top << 6 | trailing_zeros(in_use)
                in_use &= in_use - 1
                store(before, word, at)
                store(bits, word, _take_word(flags, word))
                at += bit_count(load(bits, word))
            top += 1
        for i in range(starts[row], stops[row]):
            place = int64(load(places, i))
            while place >= 0:
                lower = load(bits, place >> 6) & ~(-1 << (place & 63))
                target = load(before, place >> 6) + bit_count(lower)
                store(indices, target, place)
                move(kept, i, values, target, 1)
                place = int64(load(following, place)) if len(following) else -1


@helper
def _take_word(flags: np.ndarray, word: int) -> int:
    """Return 64 flags as bits, and clear them."""
    bits = matches(flags, word << 6, 1, 64)
    fill(flags, word << 6, 0, 64)
    return bits

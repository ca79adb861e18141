"""Numba kernels that choose columns.

A sparse result takes two steps. The first *filters* each row: it keeps the chosen entries, each
with the first of its places in the result. The second *packs* those into a canonical matrix.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._ops.columns.choice import Choice, Tables
from jitsparse._ops.rows import Request
from jitsparse._ops.rows.cpu import stream_row
from jitsparse._ops.rows.reading import Source, is_sound, launch, length_of, peek, read, reader_for
from jitsparse._ops.rows.stack import KIND, MEMBER, OFFSET, Stack
from jitsparse._ops.structure import Csr, CsrIn, CsrOut
from jitsparse._ops.structure.checks import is_canonical_row
from jitsparse._ops.structure.rearranging import result_index_dtype
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range, part_rows, parts_for
from jitsparse._runtime.dtypes import DTYPES, SIGNED, as_words, index_dtype
from jitsparse._runtime.interop import to_torch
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

MOSTLY = 0.8  # of the columns; if as many are chosen, a branch on each entry is predictable
AHEAD = 1024  # entries by which a matrix is prefetched
CHUNK = 1 << 22  # entries that are filtered at a time, which bounds the scratch memory


class _Filtered(NamedTuple):
    """The chosen entries, and where each row's lie among them. There may be gaps between rows."""

    places: Out
    values: Out
    starts: Out
    stops: Out


class _StackTables(NamedTuple):
    """The first two `Tables` for a stack, in which each member's columns begin at its shift."""

    shifts: In
    is_chosen: In
    first_place: In


class _Densifying(NamedTuple):
    """How dense rows are written."""

    keeps_most: bool  # then each entry is tested by itself, and otherwise the row is filtered first
    streams: bool  # then each row is finished in the cache, and written past it


def take_columns(matrix: Csr, choice: Choice) -> Csr:
    """Return the matrix of the chosen columns."""
    source = CsrIn.of_words(matrix)
    inner_cuts = np.searchsorted(source.indptr, np.arange(CHUNK, matrix.nnz, CHUNK)).tolist()
    pieces = []
    for start, stop in itertools.pairwise([0, *inner_cuts, matrix.shape[0]]):
        chunk = source._replace(indptr=source.indptr[start : stop + 1])
        pieces.append(_take_from_chunk(matrix, chunk, choice))
    indptr, indices, values = pieces[0] if len(pieces) == 1 else _stacked(pieces)
    values = values.view(DTYPES[matrix.values.dtype])
    return Csr(to_torch(indptr), to_torch(indices), to_torch(values), choice.width)


def _take_from_chunk(matrix: Csr, chunk: CsrIn, choice: Choice) -> CsrOut:
    nnz = int(chunk.indptr[-1] - chunk.indptr[0])
    starts, stops, lengths = np.zeros((3, len(chunk.indptr) - 1), np.int64)
    places = memory.empty((nnz,), SIGNED[choice.tables.first_place.itemsize])
    values = memory.empty((nnz,), SIGNED[chunk.values.itemsize])
    filtered = _Filtered(places, values, starts, stops)
    if not _filter(parts_for(2 * nnz), chunk, choice.tables, filtered, lengths):
        matrix.raise_invalid()
    return _packed(choice, filtered, lengths, result_index_dtype(matrix))


def _stacked(pieces: list[CsrOut]) -> CsrOut:
    lengths = np.concatenate([np.diff(piece.indptr) for piece in pieces])
    indices = np.concatenate([piece.indices for piece in pieces])
    values = np.concatenate([piece.values for piece in pieces])
    return CsrOut(_indptr_of(lengths), indices, values)


def gather_columns(
    stack: Stack, choice: Choice, shifts: np.ndarray, rows: np.ndarray, request: Request
) -> Csr | Tensor:
    """Return rows of a stack, reading each entry once. No column may be chosen twice.

    A member's columns are numbered from its shift in `choice`. A dense batch needs no sorting, so
    it is returned as such.
    """
    spans = stack.measure(rows)
    nnz = spans.item(-1, OFFSET)
    dtype = stack.dtype(request.dtype)
    tables = _StackTables(shifts, choice.tables.is_chosen, choice.tables.first_place)
    if request.layout == "dense":
        out = memory.empty((len(rows), choice.width), dtype)
        keeps_most = len(choice.places) >= MOSTLY * choice.n_columns
        method = _Densifying(keeps_most, streams=out.nbytes >= memory.LARGE)
        launch(_densify_spans, 2 * nnz + out.size // 4, stack, spans, tables, method, out)
        return to_torch(out)

    places = memory.empty((nnz,), SIGNED[tables.first_place.itemsize])
    starts = spans[:-1, OFFSET].copy()
    filtered = _Filtered(places, memory.empty((nnz,), dtype), starts, starts.copy())
    launch(_filter_spans, 2 * nnz, stack, spans, tables, filtered)

    index = torch.promote_types(stack.index_dtype, index_dtype(choice.width))
    filtered = filtered._replace(values=as_words(filtered.values))
    indptr, indices, words = _packed(choice, filtered, filtered.stops - filtered.starts, index)
    values = words.view(DTYPES[dtype])
    return Csr(to_torch(indptr), to_torch(indices), to_torch(values), choice.width)


def _packed(choice: Choice, filtered: _Filtered, lengths: np.ndarray, index: torch.dtype) -> CsrOut:
    """Return the canonical matrix of filtered rows, which have `lengths` with their repeats."""
    indptr = _indptr_of(lengths)
    nnz = int(indptr[-1])
    values = memory.empty((nnz,), SIGNED[filtered.values.itemsize])
    out = CsrOut(indptr, memory.empty((nnz,), index), values)
    parts = parts_for(8 * nnz)
    if choice.is_ascending:
        _pack(parts, filtered, out)
    else:
        _pack_sorted(parts, filtered, choice.tables.next_place, choice.width, out)
    return out


def _indptr_of(lengths: np.ndarray) -> np.ndarray:
    indptr = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=indptr[1:])
    return indptr


@helper
def _chosen_bits(is_chosen: np.ndarray, indices: np.ndarray, start: int, stop: int) -> int:
    """Return a bit for each of up to 64 entries, so that one that is not chosen costs no branch."""
    bits = 0
    if start + 64 <= stop:
        for k in range(64):  # unrolled, which doubles the speed
            bits |= int64(load(is_chosen, load(indices, start + k))) << k
    else:
        for k in range(stop - start):
            bits |= int64(load(is_chosen, load(indices, start + k))) << k
    return bits


@helper
def _filter_row(row: tuple, upcoming: tuple, tables: tuple, out: tuple, count: int) -> int:
    """Append a canonical row's chosen entries to the `count` in `out`. Return their new number.

    `row` holds the indices, the values, and the row's start and stop in them. `upcoming` holds
    other indices and values, of which the same range is prefetched. `tables` holds `is_chosen` and
    `first_place`, and `out` the places and the values.
    """
    indices, values, start, stop = row
    upcoming_indices, upcoming_values = upcoming
    is_chosen, first_place = tables
    out_places, out_values = out
    for block in range(start, stop, 64):
        for k in range(0, 64, 16):  # the hardware loses track of scattered reads
            prefetch(upcoming_indices, block + k)
            prefetch(upcoming_values, block + k)
        chosen = _chosen_bits(is_chosen, indices, block, stop)
        while chosen:
            entry = block + trailing_zeros(chosen)
            chosen &= chosen - 1
            store(out_places, count, load(first_place, load(indices, entry)))
            move(values, entry, out_values, count, 1)
            count += 1
    return count


@parallel
def _filter(
    part: int, parts: int, matrix: CsrIn, tables: Tables, out: _Filtered, lengths: Out
) -> bool:
    """Filter a run of rows into `out`. Tell whether they were canonical.

    `lengths` gets the number of entries that each row will have once repeated columns are copied.
    """
    indptr, indices, values, n_columns = matrix
    is_chosen, first_place, next_place = tables
    places, out_values, starts, stops = out
    upcoming = indices[AHEAD:], values[AHEAD:]
    first_row, stop_row = part_rows(indptr, part, parts)
    count = int64(indptr[first_row] - indptr[0])
    for row in range(first_row, stop_row):
        start, stop = load(indptr, row), load(indptr, row + 1)
        if not is_canonical_row(indices, start, stop, n_columns):
            return False
        starts[row] = count
        entries = indices, values, start, stop
        count = _filter_row(
            entries, upcoming, (is_chosen, first_place), (places, out_values), count
        )
        stops[row] = count

        length = count - starts[row]
        if len(next_place):
            for i in range(starts[row], count):
                place = load(next_place, load(places, i))
                while place >= 0:
                    length += 1
                    place = load(next_place, place)
        lengths[row] = length
    return True


@parallel
def _filter_spans(
    part: int, parts: int, source: Source, tables: _StackTables, out: _Filtered
) -> bool:
    """Filter rows of a stack into `out`, each from its start there or earlier."""
    members, spans, kind, index_type, value_type = source
    shifts, is_chosen, first_place = tables
    places, out_values, starts, stops = out
    first_row, stop_row = part_rows(spans[:, OFFSET], part, parts)
    if part == 0:
        first_row = 0  # a packed row may only seem empty, through damage
    reader = reader_for(spans, first_row, stop_row, index_type, value_type)
    for i in range(first_row, stop_row):
        member = spans[i, MEMBER]
        if members[member, KIND] != kind:
            continue
        indices, values = read(members, spans, i, reader)
        if not is_sound(members, spans, i, reader, indices):
            return False
        if i > first_row and members[spans[i - 1, MEMBER], KIND] == kind:
            starts[i] = stops[i - 1]  # without gaps, they take few pages
        entries = indices, values, 0, length_of(spans, i)
        upcoming = peek(members, spans, min(i + 1, stop_row - 1), reader)
        member_tables = is_chosen[shifts[member] :], first_place[shifts[member] :]
        stops[i] = _filter_row(entries, upcoming, member_tables, (places, out_values), starts[i])
    return True


@parallel
def _densify_spans(
    part: int, parts: int, source: Source, tables: _StackTables, method: _Densifying, out: Out
) -> bool:
    """Write the chosen entries of rows of a stack into the dense `out`."""
    members, spans, kind, index_type, value_type = source
    shifts, is_chosen, first_place = tables
    n_rows, width = out.shape
    keeps_most, streams = method
    cached_row = np.empty(width, out.dtype)
    places = np.empty(width, first_place.dtype)
    kept_values = np.empty(width, out.dtype)
    first_row, stop_row = part_range(n_rows, part, parts)
    reader = reader_for(spans, first_row, stop_row, index_type, value_type)
    for i in range(first_row, stop_row):
        member = spans[i, MEMBER]
        if members[member, KIND] != kind:
            continue
        indices, values = read(members, spans, i, reader)
        upcoming = peek(members, spans, min(i + 1, stop_row - 1), reader)
        target = cached_row if streams else out[i]
        for column in range(width):
            store(target, column, 0)
        if not is_sound(members, spans, i, reader, indices):
            return False

        length = length_of(spans, i)
        member_places = first_place[shifts[member] :]
        if keeps_most:
            for entry in range(length):
                if entry % 16 == 0:
                    prefetch(upcoming[0], entry)
                    prefetch(upcoming[1], entry)
                place = load(member_places, load(indices, entry))
                if place >= 0:
                    move(values, entry, target, place, 1)
        else:
            entries = indices, values, 0, length
            member_tables = is_chosen[shifts[member] :], member_places
            count = _filter_row(entries, upcoming, member_tables, (places, kept_values), 0)
            for k in range(count):
                move(kept_values, k, target, load(places, k), 1)
        if streams:
            stream_row(cached_row, out, i)
    fence()
    return True


@parallel
def _pack(part: int, parts: int, filtered: _Filtered, out: CsrOut) -> None:
    """Copy filtered rows whose places ascend into `out`, whose `indptr` is filled in already."""
    places, values, starts, stops = filtered
    indptr, out_indices, out_values = out
    for row in range(*part_rows(indptr, part, parts)):
        shift = indptr[row] - starts[row]
        for i in range(starts[row], stops[row]):
            move(places, i, out_indices, i + shift, 1)
            move(values, i, out_values, i + shift, 1)


@parallel
def _pack_sorted(
    part: int, parts: int, filtered: _Filtered, next_place: In, width: int, out: CsrOut
) -> None:
    """Do `_pack` for places in any order, and copy each entry to all its places.

    Each row is sorted by a bitmap of its places: an entry goes after as many as have lower bits.
    Places are flagged in bytes, because setting a bit would wait for the last write to its word. A
    second level flags the words in use, so that a short row of a wide matrix costs little.
    """
    places, values, starts, stops = filtered
    indptr, out_indices, out_values = out
    has_repeats = len(next_place) > 0
    place_flags = np.zeros(width + 64, np.int8)
    word_flags = np.zeros((width >> 6) + 64, np.int8)
    words = np.empty(len(word_flags), np.int64)
    first_entries = np.empty(len(word_flags), np.int64)  # for each word, where its entries begin
    for row in range(*part_rows(indptr, part, parts)):
        # Flag the row's places.
        for i in range(starts[row], stops[row]):
            place = int64(load(places, i))
            while place >= 0:
                store(place_flags, place, 1)
                store(word_flags, place >> 6, 1)
                place = int64(load(next_place, place)) if has_repeats else -1
        for entry in range(indptr[row], indptr[row + 1], 16):
            prefetch(out_indices, entry)
            prefetch(out_values, entry)

        # Turn the flags into words of bits, and count the entries before each word.
        entry = indptr[row]
        group = 0  # of 64 words
        while entry < indptr[row + 1]:
            words_in_use = _take_flags(word_flags, group)
            while words_in_use:
                word = (group << 6) | trailing_zeros(words_in_use)
                words_in_use &= words_in_use - 1
                store(first_entries, word, entry)
                store(words, word, _take_flags(place_flags, word))
                entry += bit_count(load(words, word))
            group += 1

        # Move each entry to its rank.
        for i in range(starts[row], stops[row]):
            place = int64(load(places, i))
            while place >= 0:
                lower_bits = load(words, place >> 6) & ~(-1 << (place & 63))
                target = load(first_entries, place >> 6) + bit_count(lower_bits)
                store(out_indices, target, place)
                move(values, i, out_values, target, 1)
                place = int64(load(next_place, place)) if has_repeats else -1


@helper
def _take_flags(flags: np.ndarray, word: int) -> int:
    """Return the 64 flags of one word as bits, and clear them."""
    bits = matches(flags, word << 6, 1, 64)
    fill(flags, word << 6, 0, 64)
    return bits

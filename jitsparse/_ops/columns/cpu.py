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
from jitsparse._ops.rows import BatchFormat
from jitsparse._ops.rows.chunks import CHUNK, KIND, OFFSET, SparseChunks
from jitsparse._ops.rows.cpu import stream_row
from jitsparse._ops.rows.reading import Source, buffers_for, is_sound, launch, length_of, peek, read
from jitsparse._ops.rows.stacking import concatenate
from jitsparse._ops.structure import Csr, RawCsrIn, RawCsrOut
from jitsparse._ops.structure.checks import are_canonical_rows
from jitsparse._ops.structure.gaps import Gapped, RawGapped
from jitsparse._ops.structure.rearranging import result_index_dtype
from jitsparse._runtime import memory
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.cpu import (
    In,
    Out,
    helper,
    kernel,
    parallel,
    part_range,
    part_rows,
    parts_for,
)
from jitsparse._runtime.dtypes import index_dtype
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.simd import (
    bit_count,
    fence,
    fill,
    load,
    lowest_bits,
    matches,
    move,
    prefetch,
    store,
    trailing_zeros,
)

MOSTLY = 0.8  # of the columns; if as many are chosen, a branch on each entry is predictable
AHEAD = 1024  # entries by which a matrix is prefetched
BLOCK = 64  # entries that are filtered together, with a bit for each
CHECKED_ROWS = 32  # that are checked together, and are still in the cache when they are filtered
BLOCK_ENTRIES = 1 << 22  # entries that are filtered at a time, which bounds the scratch memory


class _ChunkTables(NamedTuple):
    """The first two `Tables` for some chunks, in which each chunk's columns begin at its shift."""

    shifts: In
    is_chosen: In
    first_place: In


class _Densifying(NamedTuple):
    """How dense rows are written."""

    keeps_most: bool  # then each entry is tested by itself, and otherwise the row is filtered first
    streams: bool  # then each row is finished in the cache, and written past it


def take_columns(matrix: Csr, choice: Choice) -> Csr:
    """Return the matrix of the chosen columns."""
    matrix.check_indptr()
    if matrix.nnz <= BLOCK_ENTRIES:
        return _take_from_chunk(matrix, matrix.indptr, matrix.nnz, choice)
    inner_cuts = torch.searchsorted(
        matrix.indptr, torch.arange(BLOCK_ENTRIES, matrix.nnz, BLOCK_ENTRIES, device=CPU)
    )
    pieces = []
    for start, stop in itertools.pairwise([0, *inner_cuts.tolist(), matrix.shape[0]]):
        bounds = matrix.indptr[start : stop + 1]
        pieces.append(_take_from_chunk(matrix, bounds, int(bounds[-1] - bounds[0]), choice))
    return concatenate(pieces, 0)


def _take_from_chunk(matrix: Csr, bounds: Tensor, nnz: int, choice: Choice) -> Csr:
    """Do `take_columns` for the `nnz` entries that lie within `bounds`, a slice of `indptr`."""
    index = result_index_dtype(matrix)
    filtered = Gapped.empty(bounds.numel() - 1, nnz, choice.place_dtype, matrix.values.dtype)
    chunk = bounds, matrix.indices, matrix.values, matrix.n_columns
    if not _filter(parts_for(3 * nnz), chunk, choice.tables, filtered):
        matrix.raise_invalid()
    return _packed(choice, filtered, index, matrix.values.dtype)


def gather_columns(
    chunks: SparseChunks,
    choice: Choice,
    shifts: np.ndarray,
    rows: np.ndarray,
    batch_format: BatchFormat,
) -> Csr | Tensor:
    """Return rows of some chunks, reading each entry once. No column may be chosen twice.

    A chunk's columns are numbered from its shift in `choice`. A dense batch needs no sorting, so
    it is returned as such.
    """
    spans = chunks.measure(rows)
    chunks.verify(rows, spans)
    nnz = spans.item(-1, OFFSET)
    dtype = chunks.dtype(batch_format.dtype)
    tables = _ChunkTables(shifts, choice.tables.is_chosen, choice.tables.first_place)
    if batch_format.layout == "dense":
        out = memory.empty((len(rows), choice.width), dtype)
        keeps_most = len(choice.places) >= MOSTLY * choice.n_columns
        method = _Densifying(keeps_most, streams=out.nbytes >= memory.LARGE)
        launch(_densify_spans, 2 * nnz + out.size // 4, chunks, spans, tables, method, out)
        return to_torch(out)

    filtered = Gapped.empty(len(rows), nnz, choice.place_dtype, dtype)
    filtered.starts[:] = spans[:-1, OFFSET]
    launch(_filter_spans, 2 * nnz, chunks, spans, tables, filtered)
    index = torch.promote_types(chunks.index_dtype, index_dtype(choice.width))
    return _packed(choice, filtered, index, dtype)


def _packed(choice: Choice, filtered: Gapped, index: torch.dtype, dtype: torch.dtype) -> Csr:
    """Return the canonical matrix of filtered rows, with indices and values of these types."""
    if choice.is_ascending:
        return filtered.closed(choice.width, index, dtype)
    next_place = choice.tables.next_place
    indptr = np.empty(len(filtered.starts) + 1, np.int64)
    nnz = _count_copies(filtered, next_place, indptr)
    indices, values = memory.new_tensor((nnz,), index), memory.new_tensor((nnz,), dtype)
    _pack_sorted(parts_for(8 * nnz), filtered, next_place, choice.width, (indptr, indices, values))
    return Csr(to_torch(indptr), indices, values, choice.width)


@helper
def _chosen_bits(is_chosen: np.ndarray, indices: np.ndarray, start: int, stop: int) -> int:
    """Return a bit for each of up to `BLOCK` entries, so that passing one over costs no branch."""
    bits = 0
    if start + BLOCK <= stop:
        for k in range(BLOCK):  # unrolled, which doubles the speed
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
    is_chosen, first_place = tables
    for block in range(start, stop, BLOCK):
        _prefetch_block(upcoming, block)
        chosen = _chosen_bits(is_chosen, indices, block, stop)
        count = _append_chosen((indices, values, block, chosen), first_place, out, count)
    return count


@helper
def _prefetch_block(arrays: tuple, block: int) -> None:
    """Prefetch a block of indices and values, since the hardware loses track of scattered reads."""
    indices, values = arrays
    for k in range(0, BLOCK, 16):
        prefetch(indices, block + k)
        prefetch(values, block + k)


@helper
def _append_chosen(entries: tuple, first_place: np.ndarray, out: tuple, count: int) -> int:
    """Append the chosen entries of a block to the `count` in `out`. Return their new number.

    `entries` holds the indices, the values, the block's first entry, and its `_chosen_bits`.
    """
    indices, values, block, chosen = entries
    out_places, out_values = out
    while chosen:
        entry = block + trailing_zeros(chosen)
        chosen &= chosen - 1
        store(out_places, count, load(first_place, load(indices, entry)))
        move(values, entry, out_values, count, 1)
        count += 1
    return count


@parallel
def _filter(part: int, parts: int, matrix: RawCsrIn, tables: Tables, out: RawGapped) -> bool:
    """Filter a run of rows into `out`. Tell whether they were canonical.

    It takes `BLOCK` entries at a time whatever rows they lie in, so short rows cost no branches.
    """
    indptr, indices, values, n_columns = matrix
    is_chosen, first_place, _ = tables
    places, out_values, starts, stops = out
    upcoming = indices[AHEAD:], values[AHEAD:]
    first_row, stop_row = part_rows(indptr, part, parts)
    count = int64(indptr[first_row] - indptr[0])
    for top in range(first_row, stop_row, CHECKED_ROWS):
        bottom = min(top + CHECKED_ROWS, stop_row)
        if not are_canonical_rows(indptr, indices, top, bottom, n_columns):
            return False
        row, stop = top, int64(indptr[bottom])
        row_start = count
        for block in range(indptr[top], stop + 1, BLOCK):
            chosen = _chosen_bits(is_chosen, indices, block, stop)
            while row < bottom and load(indptr, row + 1) < block + BLOCK:  # it ends in this block
                store(starts, row, row_start)
                row_start = count + bit_count(chosen & lowest_bits(load(indptr, row + 1) - block))
                store(stops, row, row_start)
                row += 1
            _prefetch_block(upcoming, block)
            entries = indices, values, block, chosen
            count = _append_chosen(entries, first_place, (places, out_values), count)
    return True


@parallel
def _filter_spans(part: int, parts: int, source: Source, tables: _ChunkTables, out: Gapped) -> bool:
    """Filter rows of some chunks into `out`, each from its start there or earlier."""
    chunks, spans, kind, index_type, value_type = source
    shifts, is_chosen, first_place = tables
    places, out_values, starts, stops = out
    first_row, stop_row = part_rows(spans[:, OFFSET], part, parts)
    buffers = buffers_for(spans, first_row, stop_row, index_type, value_type)
    for i in range(first_row, stop_row):
        chunk = spans[i, CHUNK]
        if chunks[chunk, KIND] != kind:
            continue
        indices, values = read(chunks, spans, i, buffers)
        if not is_sound(chunks, spans, i, buffers, indices):
            return False
        if i > first_row and chunks[spans[i - 1, CHUNK], KIND] == kind:
            starts[i] = stops[i - 1]  # without gaps, they take few pages
        entries = indices, values, 0, length_of(spans, i)
        upcoming = peek(chunks, spans, min(i + 1, stop_row - 1), buffers)
        chunk_tables = is_chosen[shifts[chunk] :], first_place[shifts[chunk] :]
        stops[i] = _filter_row(entries, upcoming, chunk_tables, (places, out_values), starts[i])
    return True


@parallel
def _densify_spans(
    part: int, parts: int, source: Source, tables: _ChunkTables, method: _Densifying, out: Out
) -> bool:
    """Write the chosen entries of rows of some chunks into the dense `out`."""
    chunks, spans, kind, index_type, value_type = source
    shifts, is_chosen, first_place = tables
    n_rows, width = out.shape
    keeps_most, streams = method
    cached_row = np.empty(width, out.dtype)
    places = np.empty(width, first_place.dtype)
    kept_values = np.empty(width, out.dtype)
    first_row, stop_row = part_range(n_rows, part, parts)
    buffers = buffers_for(spans, first_row, stop_row, index_type, value_type)
    for i in range(first_row, stop_row):
        chunk = spans[i, CHUNK]
        if chunks[chunk, KIND] != kind:
            continue
        indices, values = read(chunks, spans, i, buffers)
        upcoming = peek(chunks, spans, min(i + 1, stop_row - 1), buffers)
        target = cached_row if streams else out[i]
        for column in range(width):
            store(target, column, 0)
        if not is_sound(chunks, spans, i, buffers, indices):
            return False

        length = length_of(spans, i)
        chunk_places = first_place[shifts[chunk] :]
        if keeps_most:
            for entry in range(length):
                if entry % 16 == 0:
                    prefetch(upcoming[0], entry)
                    prefetch(upcoming[1], entry)
                place = load(chunk_places, load(indices, entry))
                if place >= 0:
                    move(values, entry, target, place, 1)
        else:
            entries = indices, values, 0, length
            chunk_tables = is_chosen[shifts[chunk] :], chunk_places
            count = _filter_row(entries, upcoming, chunk_tables, (places, kept_values), 0)
            for k in range(count):
                move(kept_values, k, target, load(places, k), 1)
        if streams:
            stream_row(cached_row, out, i)
    fence()
    return True


@kernel
def _count_copies(filtered: RawGapped, next_place: In, indptr: Out) -> int:
    """Write the `indptr` that filtered rows have once each entry is in all its places.

    Return the number of entries.
    """
    places, _, starts, stops = filtered
    nnz = indptr[0] = 0
    for row in range(len(starts)):
        nnz += stops[row] - starts[row]
        if len(next_place):
            for i in range(starts[row], stops[row]):
                place = load(next_place, load(places, i))
                while place >= 0:
                    nnz += 1
                    place = load(next_place, place)
        indptr[row + 1] = nnz
    return nnz


@parallel
def _pack_sorted(
    part: int, parts: int, filtered: RawGapped, next_place: In, width: int, out: RawCsrOut
) -> None:
    """Copy filtered rows into `out`, whose `indptr` is filled in, each entry to all its places.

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
                lower_bits = load(words, place >> 6) & lowest_bits(place & 63)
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

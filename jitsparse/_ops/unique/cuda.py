"""`unique` on the GPU: a counting table, a hash table, or torch's radix sort between kernels."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jitsparse._ops.unique.keys import CODES, Wanted
from jitsparse._ops.unique.sample import Repeats, sample_size
from jitsparse._runtime import cuda
from jitsparse._runtime.interop import SIGNED, index_dtype, literal

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"))

SMALL = 1 << 15  # elements; below this, a look at the data costs more than it saves
REPEATS = 8  # of the average key, for hashing to pay
MOST_HASHED = 1 << 21  # keys; a larger table misses the cache more than a sort does
#: Threads that count one key take turns, so few slots are counted in many copies of their table.
COUNTERS, MOST_COPIES = 1 << 20, 1 << 10


def distinct(flat: Tensor, wanted: Wanted) -> tuple[Tensor, Any, Any]:
    """Return a vector's distinct values, NaNs merged, and its inverse and counts or None."""
    n, code = len(flat), CODES[flat.dtype]
    keys = bits = literal(flat).view(SIGNED[flat.itemsize])
    if any(code):
        keys = torch.empty_like(bits)
        kernels.launch("encode", n, bits, n, *code, keys)
    found = None if n < SMALL else _by_table(keys, wanted)
    values, inverse, counts = found or _by_sorting(keys, wanted)
    if any(code):
        kernels.launch("decode", len(values), values, len(values), *code)
    return (
        values.view(flat.dtype),
        inverse if wanted.inverse else None,
        counts if wanted.counts else None,
    )


def _longs(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.int64)


def _counters(keys: Tensor, slots: int, wanted: Wanted) -> Tensor:
    copies = min(max(COUNTERS // slots, 1), MOST_COPIES) if wanted.counts else 1
    return keys.new_zeros((copies, slots), dtype=index_dtype(len(keys)))


def _by_table(keys: Tensor, wanted: Wanted) -> tuple[Tensor, ...] | None:
    """Count or hash, unless a sample shows that neither pays. That costs no pass over the keys."""
    n, count = len(keys), sample_size(len(keys))
    sample, facts = keys.new_empty(count), _longs(keys, 4).zero_()
    kernels.launch("pick", count, keys, n, count, sample)
    sample = sample.sort().values
    kernels.launch("count_repeats", count, sample, count, facts)
    lowest, highest, free, *repeats = torch.cat([sample[:1], sample[-1:], facts]).tolist()
    found = _by_counting(keys, wanted) if highest - lowest < n else None
    return found or _by_hashing(keys, wanted, free, Repeats(*repeats))


def _by_counting(keys: Tensor, wanted: Wanted) -> tuple[Tensor, ...] | None:
    n = len(keys)
    lowest, highest = torch.stack(torch.aminmax(keys)).tolist()
    if (slots := highest - lowest + 1) > n:
        return None
    tables = _counters(keys, slots, wanted)
    kernels.launch("mark", n, keys, n, lowest, wanted.counts, *tables.shape, tables)
    table = tables.sum(0, dtype=tables.dtype) if len(tables) > 1 else tables[0]
    through = (table.sign() if wanted.counts else table).cumsum(0, dtype=table.dtype)
    size = int(through[-1])
    values, counts = keys.new_empty(size), _longs(keys, size * wanted.counts)
    kernels.launch("list_used", slots, table, through, slots, lowest, wanted.counts, values, counts)
    inverse = _longs(keys, n * wanted.inverse)
    if wanted.inverse:
        kernels.launch("look_up", n, keys, n, lowest, through, inverse)
    return values, inverse, counts


def _table_bits(repeats: Repeats, n: int) -> int | None:
    """Return log2 of a hash table's size, if the keys seem few enough for one."""
    if repeats.keys > min(n // REPEATS, MOST_HASHED):
        return None
    return max((4 * repeats.keys).bit_length(), 12)


def _by_hashing(
    keys: Tensor, wanted: Wanted, free: int, repeats: Repeats
) -> tuple[Tensor, ...] | None:
    """`free` is one of the keys. It marks free slots, and has an extra slot at the end."""
    n = len(keys)
    if (table_bits := _table_bits(repeats, n)) is None:
        return None
    size = 1 << table_bits
    table, failed = _longs(keys, size + 1).fill_(free), _longs(keys, 1).zero_()
    tallies, inverse = _counters(keys, size + 1, wanted), _longs(keys, n * wanted.inverse)
    outputs = table, inverse, len(tallies), tallies, failed
    kernels.launch("insert", n, keys, n, free, table_bits, *wanted, *outputs)
    if failed.item():
        return None
    used = table != free
    used[size:].fill_(True)
    slots = used.nonzero()[:, 0]
    values, order = table[slots].sort()
    slots = slots[order]
    counts = tallies[:, slots].sum(0) if wanted.counts else tallies
    if wanted.inverse:
        through = tallies[0]
        through[slots] = torch.arange(1, len(slots) + 1, dtype=through.dtype, device=keys.device)
        kernels.launch("look_up", n, inverse, n, 0, through, inverse)
    return values.to(keys.dtype), inverse, counts


def _by_sorting(keys: Tensor, wanted: Wanted) -> tuple[Tensor, ...]:
    n = len(keys)
    cuda.check_sortable(keys)
    if not wanted.inverse:  # `Tensor.sort` always moves indices along; this moves only the keys
        found = torch.unique(keys, return_counts=wanted.counts)
        return (found[0], keys, found[1]) if wanted.counts else (found, keys, keys)
    keys, order = keys.sort()
    ranks = keys.new_empty(n, dtype=torch.int32)
    kernels.launch("flag_runs", n, keys, n, ranks)
    size = int(ranks.cumsum_(0)[-1]) + 1 if n else 0
    values, inverse = keys.new_empty(size), _longs(keys, n)
    starts = order.new_full((size * wanted.counts + 1,), n)
    kernels.launch("collect", n, keys, order, ranks, n, wanted.counts, values, inverse, starts)
    return values, inverse, starts.diff()

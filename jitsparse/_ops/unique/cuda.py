"""`unique` on the GPU: a counting table, a hash table, or torch's radix sort between kernels."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jitsparse._ops.unique.keys import CODES, Wanted
from jitsparse._ops.unique.sample import Repeats, sample_size
from jitsparse._runtime import cuda
from jitsparse._runtime.dtypes import SIGNED, index_dtype
from jitsparse._runtime.interop import resolve_neg_conj

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"))

SMALL = 1 << 15  # elements; below this, a look at the data costs more than it saves
KEYS_A_THREAD = 4
MARGIN = 16  # a table reaches past the range of the sample by this fraction of it
REPEATS = 8  # of the average key, for hashing to pay
MOST_HASHED = 1 << 21  # keys; a larger table misses the cache more than a sort does
#: Threads that count one key take turns, so few slots are counted in many copies of their table.
COUNTERS, MOST_COPIES = 1 << 20, 1 << 10


def distinct(flat: Tensor, wanted: Wanted) -> tuple[Tensor, Any, Any]:
    """Return a vector's distinct values, NaNs merged, and its inverse and counts or None."""
    n, code = len(flat), CODES[flat.dtype]
    keys = bits = resolve_neg_conj(flat).view(SIGNED[flat.itemsize])
    if any(code):
        keys = torch.empty_like(bits)
        _each_key("encode", bits, *code, keys)
    found = None if n < SMALL else _by_table(keys, wanted)
    values, inverse, counts = found or _by_sorting(keys, wanted)
    if any(code):
        _each_key("decode", values, *code)
    return (
        values.view(flat.dtype),
        inverse if wanted.inverse else None,
        counts if wanted.counts else None,
    )


def _each_key(name: str, keys: Tensor, *rest: Tensor | int) -> None:
    kernels.launch(name, -(-len(keys) // KEYS_A_THREAD), keys, len(keys), *rest)


def _longs(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.int64)


def _counters(keys: Tensor, slots: int, wanted: Wanted) -> Tensor:
    copies = min(max(COUNTERS // slots, 1), MOST_COPIES) if wanted.counts else 1
    return keys.new_zeros((copies, slots), dtype=index_dtype(len(keys)))


def _by_table(keys: Tensor, wanted: Wanted) -> tuple[Tensor, ...] | None:
    """Count or hash, unless a sample shows that neither pays. That costs no pass over the keys."""
    lowest, highest, repeats = _survey(keys)
    if highest - lowest < len(keys):
        margin, limits = (highest - lowest) // MARGIN, torch.iinfo(keys.dtype)
        guess = max(lowest - margin, limits.min), min(highest + margin, limits.max)
        found = _by_counting(keys, wanted, *guess)
        if found := found or _by_counting(keys, wanted, *torch.stack(keys.aminmax()).tolist()):
            return found
    return _by_hashing(keys, wanted, repeats)


def _survey(keys: Tensor) -> tuple[int, int, Repeats]:
    """Return the lowest and highest key of a sample, and how its keys repeat."""
    count = sample_size(len(keys))
    table_bits = (2 * count).bit_length()
    facts = keys.new_zeros(5 + (2 << table_bits) + 1, dtype=torch.int64)
    kernels.launch("survey", count, keys, len(keys), count, table_bits, facts)
    low, high, once, twice, thrice = facts[:5].tolist()
    return ~low % 2**64 - 2**63, high % 2**64 - 2**63, Repeats(once, once - twice, twice - thrice)


def _by_counting(
    keys: Tensor, wanted: Wanted, lowest: int, highest: int
) -> tuple[Tensor, ...] | None:
    """Return None if the range is too wide, or a key lies outside it."""
    n, slots = len(keys), highest - lowest + 1
    if slots > n + 2 * n // MARGIN:
        return None
    tables = _counters(keys, slots + 1, wanted)
    _each_key("mark", keys, lowest, wanted.counts, len(tables), slots, tables)
    table = tables.sum(0, dtype=tables.dtype) if len(tables) > 1 else tables[0]
    through = (table.sign() if wanted.counts else table).cumsum(0, dtype=table.dtype)
    inverse = _longs(keys, n * wanted.inverse)
    size, with_strays = through[-2:].tolist()
    if with_strays > size:
        return None
    if wanted.inverse:
        _each_key("look_up", keys, lowest, slots, through, inverse)
    values, counts = keys.new_empty(size), _longs(keys, size * wanted.counts)
    kernels.launch("list_used", slots, table, through, slots, lowest, wanted.counts, values, counts)
    return values, inverse, counts


def _table_bits(repeats: Repeats, n: int) -> int | None:
    """Return log2 of a hash table's size, if the keys seem few enough for one."""
    if repeats.keys > min(n // REPEATS, MOST_HASHED):
        return None
    return max((4 * repeats.keys).bit_length(), 12)


def _by_hashing(keys: Tensor, wanted: Wanted, repeats: Repeats) -> tuple[Tensor, ...] | None:
    if (table_bits := _table_bits(repeats, len(keys))) is None:
        return None
    size = 1 << table_bits
    table, inverse = _longs(keys, size + 1).zero_(), _longs(keys, len(keys) * wanted.inverse)
    tallies = _counters(keys, size + 1, wanted)
    _each_key("insert", keys, table_bits, *wanted, table, inverse, len(tallies), tallies)
    used = table.bool()
    used[size:].fill_(True)  # the first key's slot
    slots = used.nonzero()[:, 0]
    if table[size]:
        return None
    values, order = (table[slots] ^ keys[:1]).to(keys.dtype).sort()
    slots = slots[order]
    counts = tallies[:, slots].sum(0) if wanted.counts else tallies
    if wanted.inverse:
        through = tallies[0]
        through[slots] = torch.arange(1, len(slots) + 1, dtype=through.dtype, device=keys.device)
        _each_key("look_up", inverse, 0, size, through, inverse)
    return values, inverse, counts


def _by_sorting(keys: Tensor, wanted: Wanted) -> tuple[Tensor, ...]:
    n = len(keys)
    cuda.check_sortable(keys)
    if not wanted.inverse:  # `Tensor.sort` always moves indices along; this moves only the keys
        found = torch.unique(keys, return_counts=wanted.counts)
        return (found[0], keys, found[1]) if wanted.counts else (found, keys, keys)
    keys, order = keys.sort()
    ranks = keys.new_empty(n, dtype=torch.int32)
    _each_key("flag_runs", keys, ranks)
    size = int(ranks.cumsum_(0)[-1]) + 1 if n else 0
    values, inverse = keys.new_empty(size), _longs(keys, n)
    starts = order.new_full((size * wanted.counts + 1,), n)
    kernels.launch("collect", n, keys, order, ranks, n, wanted.counts, values, inverse, starts)
    return values, inverse, starts.diff()

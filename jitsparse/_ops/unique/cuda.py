"""`unique` on the GPU: a counting table, a hash table, or torch's radix sort between kernels."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from jitsparse._ops.unique.keys import CODES, Wanted
from jitsparse._ops.unique.sample import Repeats, sample_size
from jitsparse._runtime import cuda
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.dtypes import SIGNED, index_dtype
from jitsparse._runtime.interop import resolve_neg_conj

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"), {})

SMALL = 1 << 15  # elements; below this, a look at the data costs more than it saves
KEYS_A_THREAD = 4
MARGIN = 16  # a table reaches past the range of the sample by this fraction of it
REPEATS = 8  # of the average key, for hashing to pay
MOST_HASHED = 1 << 21  # keys; a larger table misses the cache more than a sort does
#: Threads that count one key take turns, so few slots are counted in many copies of their table.
COUNTERS, MOST_COPIES = 1 << 20, 1 << 10


class _Result(NamedTuple):
    """The distinct keys, the inverse and the counts. What was not wanted holds anything."""

    keys: Tensor
    inverse: Tensor
    counts: Tensor


def distinct(flat: Tensor, wanted: Wanted) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return a vector's distinct values, NaNs merged, and its inverse and counts if wanted."""
    flip, infinity, mask = CODES[flat.dtype]
    needs_encoding = bool(flip or infinity)
    keys = bits = resolve_neg_conj(flat).view(SIGNED[flat.itemsize])
    if needs_encoding:
        keys = torch.empty_like(bits)
        _launch_over("encode", keys, bits=bits, flip=flip, infinity=infinity, mask=mask)
    result = None if len(keys) < SMALL else _by_table(keys, wanted)
    values, inverse, counts = result or _by_sorting(keys, wanted)
    if needs_encoding:
        _launch_over("decode", values, flip=flip, infinity=infinity, mask=mask)
    return (
        values.view(flat.dtype),
        inverse if wanted.inverse else None,
        counts if wanted.counts else None,
    )


def _launch_over(name: str, keys: Tensor, **arguments: cuda.Argument) -> None:
    """Launch a kernel that takes some keys and their number."""
    kernels.launch(name, ceil_div(len(keys), KEYS_A_THREAD), keys=keys, n=len(keys), **arguments)


def _empty_if(is_wanted: bool, size: int, like: Tensor) -> Tensor:
    """Return room for `size` int64, or for none if they are not wanted."""
    return like.new_empty(size if is_wanted else 0, dtype=torch.int64)


def _counters(keys: Tensor, n_slots: int, wanted: Wanted) -> Tensor:
    copies = min(max(COUNTERS // n_slots, 1), MOST_COPIES) if wanted.counts else 1
    return keys.new_zeros((copies, n_slots), dtype=index_dtype(len(keys)))


def _by_table(keys: Tensor, wanted: Wanted) -> _Result | None:
    """Count or hash, unless a sample shows that neither pays. That costs no pass over the keys."""
    lowest, highest, repeats = _survey(keys)
    if highest - lowest < len(keys):
        margin = (highest - lowest) // MARGIN
        limits = torch.iinfo(keys.dtype)
        lowest, highest = max(lowest - margin, limits.min), min(highest + margin, limits.max)
        result = _by_counting(keys, wanted, lowest, highest)
        if result is None:
            lowest, highest = torch.stack(keys.aminmax()).tolist()
            result = _by_counting(keys, wanted, lowest, highest)
        if result is not None:
            return result
    return _by_hashing(keys, wanted, repeats)


def _survey(keys: Tensor) -> tuple[int, int, Repeats]:
    """Return the lowest and highest key of a sample, and how its keys repeat."""
    count = sample_size(len(keys))
    table_bits = (2 * count).bit_length()
    out = keys.new_zeros(5 + (2 << table_bits) + 1, dtype=torch.int64)  # then a hash table
    kernels.launch(
        "survey", count, keys=keys, n=len(keys), count=count, table_bits=table_bits, facts=out
    )
    # The kernel takes maxima of unsigned numbers, and counts the keys that it sees so many times.
    inverted_lowest, highest, once_or_more, twice_or_more, thrice_or_more = out[:5].tolist()
    repeats = Repeats(once_or_more, once_or_more - twice_or_more, twice_or_more - thrice_or_more)
    return ~inverted_lowest % 2**64 - 2**63, highest % 2**64 - 2**63, repeats


def _by_counting(keys: Tensor, wanted: Wanted, lowest: int, highest: int) -> _Result | None:
    """Return None if the range is too wide, or a key lies outside it."""
    n, n_slots = len(keys), highest - lowest + 1
    if n_slots > n + 2 * n // MARGIN:
        return None
    tables = _counters(keys, n_slots + 1, wanted)  # the last slot takes the keys outside the range
    _launch_over(
        "mark",
        keys,
        lowest=lowest,
        want_counts=wanted.counts,
        copies=len(tables),
        slots=n_slots,
        tables=tables,
    )
    table = tables.sum(0, dtype=tables.dtype) if len(tables) > 1 else tables[0]
    is_used = table.sign() if wanted.counts else table
    used_so_far = is_used.cumsum(0, dtype=table.dtype)
    inverse = _empty_if(wanted.inverse, n, keys)
    size, size_with_last_slot = used_so_far[-2:].tolist()
    if size_with_last_slot > size:
        return None

    if wanted.inverse:
        _launch_over(
            "look_up", keys, lowest=lowest, slots=n_slots, through=used_so_far, inverse=inverse
        )
    values = keys.new_empty(size)
    counts = _empty_if(wanted.counts, size, keys)
    kernels.launch(
        "list_used",
        n_slots,
        table=table,
        through=used_so_far,
        slots=n_slots,
        lowest=lowest,
        want_counts=wanted.counts,
        values=values,
        counts=counts,
    )
    return _Result(values, inverse, counts)


def _table_bits(repeats: Repeats, n: int) -> int | None:
    """Return log2 of a hash table's size, if the keys seem few enough for one."""
    if repeats.estimated_keys > min(n // REPEATS, MOST_HASHED):
        return None
    return max((4 * repeats.estimated_keys).bit_length(), 12)


def _by_hashing(keys: Tensor, wanted: Wanted, repeats: Repeats) -> _Result | None:
    """Return None if the keys are too many for a hash table, or overflow it.

    A slot holds its key xor the first key, so that 0 means free. That key has the last slot, which
    also flags an overflow.
    """
    table_bits = _table_bits(repeats, len(keys))
    if table_bits is None:
        return None
    size = 1 << table_bits
    table = keys.new_zeros(size + 1, dtype=torch.int64)
    inverse = _empty_if(wanted.inverse, len(keys), keys)
    tallies = _counters(keys, size + 1, wanted)
    _launch_over(
        "insert",
        keys,
        table_bits=table_bits,
        want_inverse=wanted.inverse,
        want_counts=wanted.counts,
        table=table,
        inverse=inverse,
        copies=len(tallies),
        tallies=tallies,
    )
    is_used = table.bool()
    is_used[size:].fill_(True)
    slots = is_used.nonzero()[:, 0]
    if table[size]:
        return None

    values, order = (table[slots] ^ keys[:1]).to(keys.dtype).sort()
    slots = slots[order]
    counts = tallies[:, slots].sum(0) if wanted.counts else tallies
    if wanted.inverse:
        used_so_far = tallies[0]
        used_so_far[slots] = torch.arange(
            1, len(slots) + 1, dtype=tallies.dtype, device=keys.device
        )
        _launch_over("look_up", inverse, lowest=0, slots=size, through=used_so_far, inverse=inverse)
    return _Result(values, inverse, counts)


def _by_sorting(keys: Tensor, wanted: Wanted) -> _Result:
    n = len(keys)
    cuda.check_sortable(keys)
    # `Tensor.sort` always moves indices along, while `torch.unique` can move only the keys.
    if not (wanted.inverse or wanted.counts):
        return _Result(torch.unique(keys), keys, keys)
    if not wanted.inverse:
        values, counts = torch.unique(keys, return_counts=True)
        return _Result(values, keys, counts)

    keys, order = keys.sort()
    ranks = keys.new_empty(n, dtype=torch.int32)
    _launch_over("flag_runs", keys, flags=ranks)
    size = int(ranks.cumsum_(0)[-1]) + 1 if n else 0
    values = keys.new_empty(size)
    inverse = torch.empty_like(order)
    starts = order.new_full((size + 1 if wanted.counts else 1,), n)
    kernels.launch(
        "collect",
        n,
        keys=keys,
        order=order,
        ranks=ranks,
        n=n,
        want_counts=wanted.counts,
        values=values,
        inverse=inverse,
        starts=starts,
    )
    return _Result(values, inverse, starts.diff())

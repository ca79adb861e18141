"""`unique` on the GPU: a counting table, a hash table, or torch's radix sort between kernels."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jitsparse._ops.unique.keys import CODES, Wanted
from jitsparse._ops.unique.sample import hash_bits, sample_positions
from jitsparse._runtime import cuda
from jitsparse._runtime.interop import SIGNED, index_dtype, literal, to_torch

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"))

SMALL = 1 << 15  # elements; below this, a look at the data costs more than it saves
REPEATS = 8  # of the average key, for hashing to pay


def distinct(flat: Tensor, wanted: Wanted) -> tuple[Tensor, Any, Any]:
    n, code = len(flat), CODES[flat.dtype]
    keys = bits = literal(flat).view(SIGNED[flat.itemsize])
    if any(code):
        keys = torch.empty_like(bits)
        kernels.launch("encode", n, bits, n, *code, keys)
    found = None if n < SMALL else _by_counting(keys, wanted) or _by_hashing(keys, wanted)
    values, inverse, counts = found or _by_sorting(keys, wanted)
    if any(code):
        kernels.launch("decode", len(values), values, len(values), *code)
    return (
        values.view(flat.dtype),
        inverse if wanted.inverse else None,
        counts if wanted.counts else None,
    )


def first_positions(inverse: Tensor, size: int) -> Tensor:
    positions = torch.arange(len(inverse), device=inverse.device)
    return inverse.new_full((size,), len(inverse)).scatter_reduce_(0, inverse, positions, "amin")


def _longs(like: Tensor, size: int) -> Tensor:
    return like.new_zeros(size, dtype=torch.int64)


def _inverse(keys: Tensor, wanted: Wanted) -> Tensor:
    return keys.new_empty(len(keys) * wanted.inverse, dtype=torch.int64)


def _by_counting(keys: Tensor, wanted: Wanted) -> tuple[Tensor, ...] | None:
    n = len(keys)
    lowest, highest = torch.stack(torch.aminmax(keys)).tolist()
    if highest - lowest >= n:
        return None
    table = _longs(keys, highest - lowest + 1)
    kernels.launch("mark", n, keys, n, lowest, wanted.counts, table)
    slots = table.nonzero()[:, 0]
    counts, inverse = table[slots], _inverse(keys, wanted)
    if wanted.inverse:
        table[slots] = torch.arange(len(slots), device=keys.device)
        kernels.launch("look_up", n, keys, n, lowest, table, inverse)
    return (slots + lowest).to(keys.dtype), inverse, counts


def _by_hashing(keys: Tensor, wanted: Wanted) -> tuple[Tensor, ...] | None:
    n = len(keys)
    sample = keys[cuda.upload(to_torch(sample_positions(n)), keys.device)].cpu().numpy()
    table_bits = hash_bits(sample, n // REPEATS)
    if table_bits is None:
        return None
    # One of the keys marks free slots, and has the extra slot at the end to itself.
    free, size = int(sample[0]), 1 << table_bits
    table, failed = _longs(keys, size + 1).fill_(free), _longs(keys, 1)
    tally, inverse = _longs(keys, (size + 1) * wanted.counts), _inverse(keys, wanted)
    kernels.launch("insert", n, keys, n, free, table_bits, *wanted, table, inverse, tally, failed)
    if failed.item():
        return None
    used = table != free
    used[size:] = True
    slots = used.nonzero()[:, 0]
    values, order = table[slots].sort()
    slots = slots[order]
    if wanted.inverse:
        table[slots] = torch.arange(len(slots), device=keys.device)
        kernels.launch("look_up", n, inverse, n, 0, table, inverse)
    return values.to(keys.dtype), inverse, tally[slots] if wanted.counts else tally


def _by_sorting(keys: Tensor, wanted: Wanted) -> tuple[Tensor, ...]:
    n = len(keys)
    keys, order = keys.sort()
    ranks = keys.new_empty(n, dtype=index_dtype(n))
    kernels.launch("flag_runs", n, keys, n, ranks)
    size = int(ranks.cumsum_(0)[-1]) + 1 if n else 0
    values, inverse = keys.new_empty(size), _inverse(keys, wanted)
    starts = order.new_full((size * wanted.counts + 1,), n)
    kernels.launch("collect", n, keys, order, ranks, n, *wanted, values, inverse, starts)
    return values, inverse, starts.diff()

"""What nothing can beat: all threads reading the input, or filling pages already touched."""

import numpy as np
import torch

from benchmarks.harness import seconds
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, parallel, part_range, parts_for
from jitsparse._runtime.simd import STREAM_LANES, fence, load, prefetch, store, stream


def moving(read=(), written=0, times=1):
    """Return the slower of two calls: one reads arrays, one writes bytes `times` over."""
    arrays = [np.asarray(array).reshape(-1).view(np.int32) for array in read]
    out = memory.zeros((written // 4,), torch.int32)
    parts = parts_for(len(out))
    checksums = np.zeros(torch.get_num_threads(), np.int32)  # so that no read is optimised away
    fills = [
        lambda: _fill(parts, times, out),
        lambda: _clear(parts, times, out),
        lambda: _stream(parts, times, np.ones(STREAM_LANES, np.int32), out),
    ]

    def read_all():
        for array in arrays:
            _read(parts_for(len(array)), array, checksums)

    fastest_fill = min(fills, key=_best_time)
    return max(fastest_fill, read_all, key=_best_time)


def _best_time(call):
    return min(seconds(call) for _ in range(4))


@parallel
def _read(part: int, parts: int, array: In, checksums: Out) -> None:
    start, stop = part_range(len(array) // 16, part, parts)
    seen = 0
    for line in range(start, stop):
        prefetch(array, 16 * line + 1024)
        seen |= load(array, 16 * line)
    checksums[part] = seen


@parallel
def _fill(part: int, parts: int, times: int, out: Out) -> None:
    start, stop = part_range(len(out), part, parts)
    for turn in range(times):
        for i in range(start, stop):
            store(out, i, turn)


@parallel
def _clear(part: int, parts: int, times: int, out: Out) -> None:
    """LLVM hands this one to `memset`."""
    start, stop = part_range(len(out), part, parts)
    for _ in range(times):
        for i in range(start, stop):
            store(out, i, 0)
        fence()  # or it would keep only the last turn


@parallel
def _stream(part: int, parts: int, times: int, line: In, out: Out) -> None:
    start, stop = part_range(len(out) // STREAM_LANES, part, parts)
    for _ in range(times):
        for i in range(start, stop):
            stream(line, 0, out, i * STREAM_LANES)
        fence()

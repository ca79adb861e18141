"""The Numba kernel of the update."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jitsparse._runtime.cpu import In, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import DTYPES
from jitsparse._runtime.memory import LINE
from jitsparse._runtime.simd import load, pointer, prefetch, store

AHEAD = 4  # rows
LONGEST_PREFETCH = 1024  # bytes of a row; the hardware follows a longer one by itself


def update(arrays: list[Tensor], rows: Tensor, grad: Tensor, constants: Sequence[float]) -> None:
    """Update distinct, checked `rows` of a contiguous weight and its two moments."""
    typed = np.array(constants, np.float64 if grad.dtype is torch.float64 else np.float32)
    weight, first, second = map(Tensor.data_ptr, arrays)
    moment_type = np.empty(0, DTYPES[arrays[1].dtype])
    _update(parts_for(4 * grad.numel()), weight, first, second, rows, grad, moment_type, typed)


@parallel
def _update(
    part: int,
    parts: int,
    weight_at: int,
    first_at: int,
    second_at: int,
    rows: In,
    grad: In,
    moment_type: In,
    constants: In,
) -> None:
    count, width = grad.shape
    line, fetched = LINE // grad.itemsize, min(width, LONGEST_PREFETCH // grad.itemsize)
    first_rate, second_rate, eps, step_size, sign, decay = constants
    weight = pointer(weight_at, grad)
    first, second = pointer(first_at, moment_type), pointer(second_at, moment_type)
    start, stop = part_range(count, part, parts)
    for i in range(start, stop):
        later, at = load(rows, min(i + AHEAD, stop - 1)) * width, load(rows, i) * width
        for k in range(later, later + fetched, line):
            prefetch(weight, k)
            prefetch(first, k)
            prefetch(second, k)
        for k in range(width):
            g, m, v = (
                sign * load(grad, i * width + k),
                load(first, at + k),
                load(second, at + k),
            )
            m, v = m + (g - m) * first_rate, v + (g * g - v) * second_rate
            store(first, at + k, m)
            store(second, at + k, v)
            old = load(weight, at + k)
            store(weight, at + k, old - (decay * old + step_size * (m / (np.sqrt(v) + eps))))

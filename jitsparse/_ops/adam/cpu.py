"""The Numba kernel of the update."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from jitsparse._runtime.cpu import In, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import DTYPES, SUMMED_IN
from jitsparse._runtime.memory import LINE
from jitsparse._runtime.simd import load, pointer, prefetch, store

AHEAD = 4  # rows by which the state is prefetched
LONGEST_PREFETCH = 1024  # bytes of a row; the hardware follows a longer one by itself


class _State(NamedTuple):
    """The addresses of a weight, which has the gradient's type, and of its two moments."""

    weight: int
    first_moment: int
    second_moment: int
    moment_type: In  # an empty array


def update(arrays: list[Tensor], rows: Tensor, grad: Tensor, constants: Sequence[float]) -> None:
    """Update distinct, checked `rows` of a contiguous weight and its two moments."""
    weight, first_moment, second_moment = arrays
    moment_type = np.empty(0, DTYPES[first_moment.dtype])
    state = weight.data_ptr(), first_moment.data_ptr(), second_moment.data_ptr(), moment_type
    typed_constants = np.array(constants, SUMMED_IN[grad.dtype])
    _update(parts_for(4 * grad.numel()), state, rows, grad, typed_constants)


@parallel
def _update(part: int, parts: int, state: _State, rows: In, grad: In, constants: In) -> None:
    """Update each of `rows` by its row of `grad`. `constants` holds the fields of `Constants`."""
    first_rate, second_rate, eps, step_size, sign, decay = constants
    weight = pointer(state.weight, grad)
    first_moment = pointer(state.first_moment, state.moment_type)
    second_moment = pointer(state.second_moment, state.moment_type)
    n_rows, width = grad.shape
    line = LINE // grad.itemsize
    n_prefetched = min(width, LONGEST_PREFETCH // grad.itemsize)

    start, stop = part_range(n_rows, part, parts)
    for i in range(start, stop):
        upcoming = load(rows, min(i + AHEAD, stop - 1)) * width
        for element in range(upcoming, upcoming + n_prefetched, line):
            prefetch(weight, element)
            prefetch(first_moment, element)
            prefetch(second_moment, element)

        row_start = load(rows, i) * width
        for k in range(width):
            element = row_start + k
            slope = sign * load(grad, i * width + k)
            mean = load(first_moment, element)
            mean_square = load(second_moment, element)
            mean += (slope - mean) * first_rate
            mean_square += (slope * slope - mean_square) * second_rate
            store(first_moment, element, mean)
            store(second_moment, element, mean_square)

            old = load(weight, element)
            step = step_size * (mean / (np.sqrt(mean_square) + eps))
            store(weight, element, old - (decay * old + step))

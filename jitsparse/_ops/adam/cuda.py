"""The launch of the update. It does not wait."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from jitsparse._runtime import cuda

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"))


def update(arrays: list[Tensor], rows: Tensor, grad: Tensor, constants: Sequence[float]) -> None:
    """Update distinct `rows` of a contiguous weight and its two moments."""
    constant_bits = np.array(constants, np.float64).view(np.int64).tolist()
    sizes = len(arrays[0]), *grad.shape
    kernels.launch("update_rows", grad.numel(), *arrays, rows, grad, *sizes, *constant_bits)

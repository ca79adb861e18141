"""The update in torch's own operations. It does not wait."""

from collections.abc import Sequence

import torch
from torch import Tensor


def update(arrays: list[Tensor], rows: Tensor, grad: Tensor, constants: Sequence[float]) -> None:
    """Update distinct `rows` of a contiguous weight and its two moments."""
    first_rate, second_rate, eps, step_size, sign, decay = constants
    grad = sign * grad.to(torch.promote_types(grad.dtype, torch.float32))
    tables = [array.view(len(array), grad.shape[1]) for array in arrays]
    weight, mean, mean_square = [table[rows].to(grad.dtype) for table in tables]
    mean += (grad - mean) * first_rate
    mean_square += (grad * grad - mean_square) * second_rate
    weight -= decay * weight + step_size * (mean / (mean_square.sqrt() + eps))
    for table, updated in zip(tables, (weight, mean, mean_square), strict=True):
        table.index_copy_(0, rows, updated.to(table.dtype))

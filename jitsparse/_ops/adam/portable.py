"""The update in torch's own operations. It does not wait."""

from collections.abc import Sequence

import torch
from torch import Tensor


def update(arrays: list[Tensor], rows: Tensor, grad: Tensor, constants: Sequence[float]) -> None:
    first_rate, second_rate, eps, step_size, sign, decay = constants
    grad = sign * grad.to(torch.promote_types(grad.dtype, torch.float32))
    tables = [array.view(len(array), grad.shape[1]) for array in arrays]
    weight, first, second = (table[rows].to(grad.dtype) for table in tables)
    first += (grad - first) * first_rate
    second += (grad * grad - second) * second_rate
    weight -= decay * weight + step_size * (first / (second.sqrt() + eps))
    for table, updated in zip(tables, (weight, first, second), strict=True):
        table.index_copy_(0, rows, updated.to(table.dtype))

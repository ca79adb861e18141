"""The operator behind `A.to_padded`."""

import torch
from torch import Tensor

from jitsparse._ops import rearranging
from jitsparse._ops.padding import cpu, portable
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.operators import Call, operator


def _fake(call: Call) -> tuple[Tensor, ...]:
    shape, values = (call.indptr.shape[0] - 1, call.length), call.values
    dtypes = values.dtype, torch.int64, torch.bool
    return tuple(values.new_empty(shape, dtype=dtype) for dtype in dtypes)


@operator(fake=_fake, gradients={"values": rearranging.move_back})
def pad_rows(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    n_columns: int,
    length: int,
    keys: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values, the columns and a mask of each row's first `length` entries.

    With `keys`, one for each entry, a row is taken from its largest key down, ties by column.
    """
    matrix = rearranging.plain(indptr, indices, values, n_columns)
    if keys is not None:
        keys = rearranging.plain(indptr, indices, keys, n_columns).values
    return choose_backend(values.device, cpu, portable).pad(matrix, length, keys)

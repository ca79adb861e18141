"""Launches of the kernels that copy rows. The host sizes the batches, so none of them waits."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.rows.stack import INDICES, KIND, MEMBER, OFFSET, START, VALUES, Stack
from jitsparse._runtime import cuda
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.memory import Block, as_result

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"))


def copy(stack: Stack, spans: np.ndarray, size: int, indices: Block, values: Block) -> None:
    coordinates = len(indices) > len(values)
    _launch("copy_rows", stack, spans, size, coordinates, as_result(indices), as_result(values))


def spread(stack: Stack, spans: np.ndarray, block: Block, zeroed: bool) -> None:
    out = as_result(block)
    _launch("spread_rows", stack, spans, stack.n_columns, out if zeroed else out.zero_())


def _launch(name: str, stack: Stack, spans: np.ndarray, *out: Tensor | int) -> None:
    """Upload the plan that kernels.cu describes, and launch once for each kind of member."""
    facts = stack.members()[spans[:, MEMBER]].T
    offsets = spans[:, OFFSET] - spans[0, OFFSET]
    plan = np.stack([offsets, spans[:, START], facts[INDICES], facts[VALUES], facts[KIND]])
    uploaded, nnz = cuda.upload(to_torch(plan), stack.device), int(offsets[-1])
    for kind, dtypes in enumerate(stack.kinds):
        types = (torch.empty(0, dtype=dtype, device=stack.device) for dtype in dtypes)
        kernels.launch(name, nnz, uploaded, len(spans) - 1, nnz, kind, *types, *out)

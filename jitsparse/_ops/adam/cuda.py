"""The launch of the update. It does not wait."""

from pathlib import Path
from typing import Any

from torch import Tensor

from jitsparse._runtime import cuda

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"), {})


def update(arrays: list[Tensor], rows: Tensor, grad: Tensor, constants: Any) -> None:
    """Update distinct `rows` of a contiguous weight and its two moments, by some `Constants`."""
    weight, first_moment, second_moment = arrays
    kernels.launch(
        "update_rows",
        grad.numel(),
        weight=weight,
        first=first_moment,
        second=second_moment,
        rows=rows,
        grad=grad,
        n_rows=weight.shape[0],
        count=grad.shape[0],
        width=grad.shape[1],
        **constants._asdict(),
    )

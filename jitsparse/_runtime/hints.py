"""The types that annotations use for what users pass in."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor


class SupportsArray(Protocol):
    """What NumPy can read, such as a column of pandas."""

    def __array__(self) -> np.ndarray: ...


class SupportsDLPack(Protocol):
    """An array of any library that speaks DLPack, such as CuPy or JAX."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> object: ...


class SciPyMatrix(Protocol):
    """A sparse matrix or array of SciPy or CuPy, in any format."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def tocsr(self) -> Any: ...


#: A dense array of any library.
Array: TypeAlias = Tensor | np.ndarray | SupportsArray | SupportsDLPack
#: An array, or a list of numbers.
Numbers: TypeAlias = Array | Sequence[float]
#: One row or column.
Position: TypeAlias = int | np.integer
#: Several rows or columns: their numbers, a slice or a mask.
Positions: TypeAlias = Array | Sequence[int] | Sequence[np.integer] | slice
Device: TypeAlias = torch.device | str
#: The layout of a sparse batch.
Layout: TypeAlias = Literal["coo", "csr", "dense", "matrix"] | torch.layout

"""`SparseLinear` and `SparseEmbeddingBag`."""

from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from jitsparse._compat.column_major import AdoptsColumnMajorWeight
from jitsparse._csr import (
    CSRMatrix,
    apply_product,
    canonical_arrays,
    is_sparse,
    matmul,
)
from jitsparse._csr.convert import SparseMatrix
from jitsparse._csr.functional import add_bias, linear
from jitsparse._ops.matmul import Operand, mean_of_terms, multiply
from jitsparse._ops.matmul.row_sparse import multiply_rows
from jitsparse._runtime.arguments import ValueAndRuntimeError
from jitsparse._runtime.hints import Device

if TYPE_CHECKING:
    _LinearInput = SparseMatrix
else:  # TorchScript reads the annotation, and compiles only the dense way
    _LinearInput = Tensor


class SparseLinear(AdoptsColumnMajorWeight, nn.Linear):
    """A `torch.nn.Linear` that also takes sparse input, with the same parameters and results.

    Its gradient is dense. Where a batch touches few of the columns, use `SparseEmbeddingBag`.

    Parameters
    ----------
    in_features, out_features, bias, device, dtype
        As for `torch.nn.Linear`.

    Examples
    --------
    >>> js.SparseLinear(1000, 8)(torch.eye(4, 1000).to_sparse()).shape
    torch.Size([4, 8])
    """

    def forward(self, input: _LinearInput) -> Tensor:
        """Return ``input @ weight.T + bias``, for a dense or sparse input."""
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a bare test)
            if is_sparse(input):
                weight = self.weight
                batch = _as_batch(input, self, weight.shape[1])
                out = _linear(batch, weight, self.bias)
                return out if batch is input else out[0]
        return nn.functional.linear(input, self.weight, self.bias)  # type: ignore[arg-type]


class SparseEmbeddingBag(nn.EmbeddingBag):
    """``x @ weight`` for a sparse batch `x`, whose gradient holds only the rows that `x` touches.

    It has the parameter, initialisation and `state_dict` of `torch.nn.EmbeddingBag`. Like
    that layer, it computes in the type of its weight under `torch.autocast`.

    Parameters
    ----------
    num_embeddings : int
        The number of columns of a batch.
    embedding_dim : int
    mode : {"sum", "mean"}
        ``"mean"`` divides each result by its row's number of entries.
    sparse : bool
        Make the gradient a coalesced, row-sparse COO tensor, for `SparseAdam` or torch's SGD,
        Adagrad and SparseAdam. If False it is dense, for any optimizer.
    device, dtype
        Those of the weight.

    Examples
    --------
    >>> layer = js.SparseEmbeddingBag(1000, 8)
    >>> layer(torch.eye(2, 1000).to_sparse()).sum().backward()
    >>> layer.weight.grad.indices()
    tensor([[0, 1]])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean"] = "sum",
        sparse: bool = True,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ValueError(f"mode must be 'sum' or 'mean'; got {mode!r}")
        # DistributedDataParallel expects sparse gradients only from torch's own embedding classes.
        super().__init__(
            num_embeddings, embedding_dim, mode=mode, sparse=sparse, device=device, dtype=dtype
        )

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        *,
        mode: Literal["sum", "mean"] = "sum",
        sparse: bool = True,
    ) -> "SparseEmbeddingBag":
        """Return a layer whose weight shares the memory of `embeddings`, frozen by default."""
        if embeddings.ndim != 2:
            raise ValueError(f"embeddings must have 2 dimensions; got {tuple(embeddings.shape)}")
        layer = cls(*embeddings.shape, mode=mode, sparse=sparse, device="meta")
        layer.weight = nn.Parameter(embeddings, requires_grad=not freeze)
        return layer

    def forward(self, input: SparseMatrix) -> Tensor:  # type: ignore[override]
        """Return ``input @ weight``, for a sparse batch or vector."""
        if not is_sparse(input):
            raise TypeError(
                "SparseEmbeddingBag takes a sparse batch, not a dense one or a list of indices; "
                f"got {type(input).__name__}"
            )
        weight = self.weight
        batch = _as_batch(input, self, weight.shape[0])
        out = apply_product(self._multiply, batch, weight)
        return out if batch is input else out[0]

    def _multiply(self, batch: Operand, weight: Tensor) -> Tensor:
        if self.mode == "mean":
            batch = Operand(canonical_arrays(batch))
        values = batch.arrays.values
        is_other_float = values.dtype is not weight.dtype and values.is_floating_point()
        if is_other_float and torch.is_autocast_enabled(weight.device.type):
            arrays = batch.arrays.with_values(values.to(weight.dtype))  # and not the whole weight
            batch = Operand(arrays, batch.transposed, batch.trusted)
        out = (
            multiply_rows(batch, weight) if self.sparse else multiply(batch, weight, autocast=False)
        )
        return mean_of_terms(out, batch.arrays.indptr) if self.mode == "mean" else out


def _as_batch(input: Any, layer: nn.Module, width: int) -> SparseMatrix:
    """Return a sparse batch of `width` columns as it is, and a sparse vector as a batch of one."""
    shape = input.shape
    if shape[-1] != width:
        raise ValueAndRuntimeError(
            f"the batch has {shape[-1]} columns, but {type(layer).__name__} takes {width}"
        )
    if len(shape) != 1:
        return input
    return input.unsqueeze(0) if isinstance(input, Tensor) else input.reshape(1, -1)


def _linear(batch: SparseMatrix, weight: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(batch, CSRMatrix):
        return linear(batch, weight, bias)
    return add_bias(matmul(batch, weight.t()), bias)

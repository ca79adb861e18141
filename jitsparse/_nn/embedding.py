"""`SparseEmbeddingBag`."""

from typing import Any

import torch
from torch import Tensor, nn

from jitsparse._csr import apply_product, canonical_arrays, is_sparse
from jitsparse._nn.inputs import as_batch
from jitsparse._ops.matmul import Operand, mean_of_terms, multiply
from jitsparse._ops.matmul.row_sparse import multiply_rows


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
        mode: str = "sum",
        sparse: bool = True,
        device: torch.device | str | None = None,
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
        cls, embeddings: Tensor, freeze: bool = True, *, mode: str = "sum", sparse: bool = True
    ) -> "SparseEmbeddingBag":
        """Return a layer whose weight shares the memory of `embeddings`, frozen by default."""
        if embeddings.ndim != 2:
            raise ValueError(f"embeddings must have 2 dimensions; got {tuple(embeddings.shape)}")
        layer = cls(*embeddings.shape, mode=mode, sparse=sparse, device="meta")
        layer.weight = nn.Parameter(embeddings, requires_grad=not freeze)
        return layer

    def forward(self, input: Any) -> Tensor:  # type: ignore[override]
        if not is_sparse(input):
            raise TypeError(
                "SparseEmbeddingBag takes a sparse batch, not a dense one or a list of indices; "
                f"got {type(input).__name__}"
            )
        weight = self.weight
        batch = as_batch(input, self, weight.shape[0])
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

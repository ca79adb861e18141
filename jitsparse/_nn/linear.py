"""`SparseLinear`."""

from typing import Any

import torch
from torch import Tensor, nn

from jitsparse._csr import is_sparse, matmul


class SparseLinear(nn.Linear):
    """`torch.nn.Linear` for sparse input, with the same parameters, initialisation and results.

    `weight` has the usual shape, ``(out_features, in_features)``, but is stored column by column,
    so no step transposes it. Dense input works too.

    Parameters
    ----------
    in_features, out_features, bias, device, dtype
        As for `torch.nn.Linear`.

    Examples
    --------
    >>> js.SparseLinear(1000, 8)(torch.eye(4, 1000).to_sparse()).shape
    torch.Size([4, 8])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)

    def reset_parameters(self) -> None:
        """Draw the parameters that `torch.nn.Linear` would draw from the same seed."""
        self.weight.data = self.weight.data.contiguous()  # torch fills in memory order
        super().reset_parameters()
        self.weight.data = self.weight.data.t().contiguous().t()

    def forward(self, input: Any) -> Tensor:
        return self._forward_sparse(input) if is_sparse(input) else super().forward(input)

    def _forward_sparse(self, input: Any) -> Tensor:
        if isinstance(input, Tensor) and input.ndim == 1:
            return self._forward_sparse(input.unsqueeze(0))[0]
        out = matmul(input, self.weight.t())
        return out if self.bias is None else out.add_(self.bias)

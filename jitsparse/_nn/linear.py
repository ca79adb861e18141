"""`SparseLinear`."""

from typing import Any

import torch
from torch import Tensor, nn

from jitsparse import _legacy
from jitsparse._csr import is_sparse, matmul
from jitsparse._nn.inputs import as_batch


class SparseLinear(nn.Linear):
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

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a bare test)
            if is_sparse(input):
                weight = self.weight
                out = matmul(as_batch(input, self, weight.shape[1]), weight.t())
                out = out if self.bias is None else out + self.bias.to(out.dtype)
                return out if len(input.shape) == 2 else out[0]
        return nn.functional.linear(input, self.weight, self.bias)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _legacy.adopt_checkpoint(self)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        _legacy.adopt_checkpoint(self)  # with `assign=True`, the loaded tensor becomes the weight

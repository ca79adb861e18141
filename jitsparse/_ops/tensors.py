"""torch's sparse tensors, built from arrays that are known to be sound."""

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from jitsparse._ops.structure import Csr


def coo_tensor(
    coordinates: Tensor, values: Tensor, shape: tuple[int, ...], is_coalesced: bool = True
) -> Tensor:
    return torch.sparse_coo_tensor(
        coordinates,
        values,
        shape,
        device=_device_of(values),
        is_coalesced=is_coalesced,
        check_invariants=False,
    )


def csr_tensor(matrix: Csr) -> Tensor:
    device = _device_of(matrix.values)
    return torch.sparse_csr_tensor(*matrix[:3], matrix.shape, device=device, check_invariants=False)


def _device_of(values: Tensor) -> torch.device | None:
    """Name the device only where torch could choose another, since naming it takes time."""
    return values.device if not values.is_cpu or has_torch_function((None,)) else None

"""torch's private names, wrapped once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as are_transforms_active
from torch._C import _is_tracing as is_jit_tracing
from torch._C import _len_torch_dispatch_stack as count_dispatch_modes
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree  # torch.export's only way to learn a container
from torch.utils.data._utils import fetch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

__all__ = ["are_transforms_active", "count_dispatch_modes", "is_jit_tracing", "pytree"]

#: The file of the code with which a `DataLoader` reads its dataset.
FETCH_FILE = fetch._MapDatasetFetcher.fetch.__code__.co_filename
#: torch's documentation offers this table for extending `default_collate`.
COLLATE_RULES: dict[Any, Callable] = default_collate_fn_map


def collate_by(rules: dict[Any, Callable], samples: Sequence) -> Any:
    """Batch nested samples as `default_collate` does, with further `rules` by type."""
    return collate(samples, collate_fn_map=COLLATE_RULES | rules)


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def count_writes(tensor: Tensor) -> int | None:
    """Return how often torch has written into a tensor. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


def is_bad_cuda_fork() -> bool:
    return torch.cuda._is_in_bad_fork()

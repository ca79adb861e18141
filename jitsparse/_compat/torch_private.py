"""torch's private names. Each says why it is needed, and what happens without it."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jitsparse._compat import find, find_function

# What is watching a call. torch has no public way to ask, and an operator must know before it
# hands a tensor's memory to a kernel.

#: Without it, a call under `torch.func` raises, since its tensors have no memory.
are_transforms_active: Callable[[], bool] = find(
    "torch._C:_are_functorch_transforms_active", lambda: False
)
#: Without it, a mode is assumed, so every call takes the slower way through torch's dispatcher.
count_dispatch_modes: Callable[[], int] = find("torch._C:_len_torch_dispatch_stack", lambda: 1)
#: The public function does the same, in several times as long.
is_jit_tracing: Callable[[], bool] = find("torch._C:_is_tracing", torch.jit.is_tracing)


def _has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def _can_make_dual() -> bool:
    """Do `_has_dual_level` through the public API, which is much slower."""
    zero = torch.zeros((), device="cpu")
    try:
        forward_ad.make_dual(zero, zero)
    except RuntimeError:
        return False
    return True


_knows_dual_level = find("torch.autograd.forward_ad:_current_level") is not None
is_forward_ad_active = _has_dual_level if _knows_dual_level else _can_make_dual


# What a tensor's memory holds.

#: Whether `count_writes` works. Without it, nothing that is learned about a tensor is kept.
COUNTS_WRITES = find("torch:Tensor._version") is not None


def count_writes(tensor: Tensor) -> Hashable:
    """Return how often torch has written into a tensor. Inference tensors keep no count."""
    if not COUNTS_WRITES:
        return object()  # it equals no earlier count
    return None if tensor.is_inference() else tensor._version


#: Forward-mode autograd makes tensors of zeros that have no memory.
is_zero_tensor: Callable[[Tensor], bool] = find(
    "torch:Tensor._is_zerotensor", lambda tensor: tensor.data_ptr() == 0
)

#: The arrays of a COO tensor as they are stored. The public methods need it sorted first.
coo_indices: Callable[[Tensor], Tensor] = find(
    "torch:Tensor._indices", lambda tensor: tensor.coalesce().indices()
)
coo_values: Callable[[Tensor], Tensor] = find(
    "torch:Tensor._values", lambda tensor: tensor.detach().coalesce().values()
)

#: A context in which a subclass of `Tensor` acts as a plain one. Without it, a write into the copy
#: of a matrix's array is lost.
without_subclasses: Callable[[], contextlib.AbstractContextManager] | None = find(
    "torch._C:DisableTorchFunctionSubclass"
)


#: The compiler's module takes seconds to import, and nothing can be compiled until it is imported.
#: If it is renamed, the compiler traces functions that it should skip, and breaks its graphs there.
COMPILER_MODULE = "torch._dynamo"


# Checks within a compiled graph. Without these two, such a check breaks the graph.


def _require(condition: Any, message: str = "the sizes do not fit each other") -> None:
    if not condition:
        raise RuntimeError(message)


#: Checks a comparison of sizes when the graph runs, and lets the compiler rely on it.
check_sizes: Callable[..., None] = find("torch:_check", _require)
#: Checks a bool tensor when the graph runs.
check_in_graph: Callable[[Tensor, str], None] = find("torch:_assert_async", _require)


# Containers and collation.

#: The only way to teach `torch.export` and `torch.func` a container. Without it, they take no
#: `CSRMatrix` as an argument.
pytree: ModuleType | None = find("torch.utils._pytree")

#: torch's documentation offers this table for extending `default_collate`. Without it, a plain
#: `DataLoader` needs `SparseCollate`.
COLLATE_RULES: dict[Any, Callable] = find(
    "torch.utils.data._utils.collate:default_collate_fn_map", {}
)
_collate = find_function("torch.utils.data._utils.collate:collate", "collating nested samples")


def collate_with(rules: dict[Any, Callable], samples: Sequence) -> Any:
    """Batch nested samples as `default_collate` does, with further `rules` by type."""
    return _collate(samples, collate_fn_map=COLLATE_RULES | rules)


#: The address of a GPU's current stream. The public way builds a `Stream` for each launch.
current_stream_handle: Callable[[int], int] = find(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

_knows_bad_fork = find("torch.cuda:_is_in_bad_fork") is not None


def is_bad_cuda_fork() -> bool:
    """Tell whether this process was forked after CUDA started. Without it, torch's error stands."""
    return _knows_bad_fork and torch.cuda._is_in_bad_fork()

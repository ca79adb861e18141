"""How large a sparse product may be."""

import torch

from jitsparse._runtime import memory

ENTRY_BYTES = 16  # an index and a value, at their widest


def most_entries(device: torch.device) -> int:
    """Return the number of entries that would fill a device's memory."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // ENTRY_BYTES
    return memory.host_capacity() // ENTRY_BYTES


def check_entries(count: int, limit: int) -> None:
    """Raise if a product has been found to have more entries than `limit`."""
    if count > limit:
        raise memory.AllocationError(
            f"this product has more than {limit:,} entries, which do not fit in memory. For the "
            "largest ones of each row, use matmul_topk. Or multiply fewer rows at a time"
        )

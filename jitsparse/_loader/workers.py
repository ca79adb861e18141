"""Reading through torch's own `DataLoader`, for workers, pinning and datasets that are not ours."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from jitsparse._loader.failures import attempt

_END = object()  # follows the last batch
OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


def options_of(loader: DataLoader) -> dict[str, Any]:
    """Return the options that an inner loader takes over."""
    options = {name: getattr(loader, name) for name in OPTIONS}
    return options | {"batch_size": None} if loader.batch_sampler is None else options


class Workers:
    """Runs inner loaders. One whose workers persist serves a single pass at a time."""

    def __init__(self) -> None:
        self._idle: list[tuple[DataLoader, _Indices]] = []

    def fetch(
        self, options: dict[str, Any], seed: int, dataset: Any, indices: Iterator, collate: Callable
    ) -> Iterator[Any]:
        """Yield the batch, or the `Failure`, for each item of `indices`."""
        if self._idle:
            inner, sampler = self._idle.pop()
        else:
            sampler = _Indices()
            generator = torch.Generator().manual_seed(seed)
            is_unbatched = "batch_size" in options
            options = options | {"sampler" if is_unbatched else "batch_sampler": sampler}
            inner = DataLoader(dataset, collate_fn=collate, generator=generator, **options)
        sampler.indices = indices
        try:
            batches = iter(inner)
            while (batch := attempt(_next_or_end, batches)) is not _END:
                yield batch
        finally:
            if inner.persistent_workers:
                sampler.indices = iter(())
                self._idle.append((inner, sampler))


def _next_or_end(batches: Iterator) -> object:
    return next(batches, _END)


class _Indices:
    """The sampler of an inner loader, which gets new `indices` for each pass."""

    indices: Iterator

    def __iter__(self) -> Iterator:
        return self.indices

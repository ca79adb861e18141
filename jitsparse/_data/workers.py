"""Reading through torch's own `DataLoader`, for workers, pinning and datasets that are not ours."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


class Workers:
    """Runs inner loaders. One whose workers persist serves a single pass at a time."""

    def __init__(self) -> None:
        self._idle: list[tuple[DataLoader, _Plan]] = []

    def __reduce__(self) -> tuple:
        return Workers, ()

    def read(
        self, loader: DataLoader, dataset: Any, indices: Iterator, collate: Callable, seed: int
    ) -> Iterator[Any]:
        """Yield the batch for each item of `indices`, read with the options of `loader`."""
        if self._idle:
            inner, plan = self._idle.pop()
        else:
            plan = _Plan()
            options: dict[str, Any] = {name: getattr(loader, name) for name in _OPTIONS}
            if loader.batch_sampler is None:
                options |= {"sampler": plan, "batch_size": None}
            else:
                options |= {"batch_sampler": plan}
            generator = torch.Generator().manual_seed(seed)
            inner = DataLoader(dataset, collate_fn=collate, generator=generator, **options)
        plan.indices = indices
        try:
            yield from inner
        finally:
            if inner.persistent_workers:
                plan.indices = iter(())
                self._idle.append((inner, plan))


class _Plan:
    """The sampler of an inner loader, which gets new `indices` for each pass."""

    indices: Iterator

    def __iter__(self) -> Iterator:
        return self.indices

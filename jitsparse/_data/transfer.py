"""Moving batches to a device."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix
from jitsparse._data.samples import keys_of, shaped_like
from jitsparse._ops.rows import Form, gather


def map_movable(function: Callable[[Any], Any], data: Any) -> Any:
    """Rebuild nested containers, applying `function` to all that has a `to` method."""
    if isinstance(data, str):
        return data
    if isinstance(data, Mapping):
        items = {key: map_movable(function, value) for key, value in data.items()}
        if not isinstance(data, MutableMapping):
            return items
        clone = copy.copy(data)  # keeps what a subclass adds, such as a tokenizer's offsets
        for key, value in items.items():
            clone[key] = value
        return clone
    if callable(getattr(data, "to", None)):
        return function(data)
    if isinstance(data, list | tuple):
        values = [map_movable(function, value) for value in data]
        return getattr(data, "_make", type(data))(values)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(record, field.name, map_movable(function, getattr(data, field.name)))
        return record
    return data


def move(batch: Any, device: torch.device) -> Any:
    """Return `batch` with all its tensors on `device`."""
    return map_movable(lambda item: item.to(device), batch)


def send(item: Any, device: torch.device) -> Any:
    """Start copying one part of a batch to a GPU."""
    if isinstance(item, CSRMatrix):
        indices, values = (send(array, device) for array in item._arrays[1:])
        return CSRMatrix._from_host_indptr(item._indptr, indices, values, item.shape)
    if isinstance(item, Tensor) and item.is_cpu and item.layout is torch.strided:
        return item.contiguous().pin_memory().to(device, non_blocking=True)
    return item.to(device)


def expand(batch: tuple | dict, form: Form) -> tuple | dict:
    """Turn the compact matrices of a batch into tensors, on their device."""
    fields = (batch[key] for key in keys_of(batch))
    return shaped_like(
        batch,
        [
            gather(f, np.arange(f.shape[0]), form, None) if isinstance(f, CSRMatrix) else f
            for f in fields
        ],
    )


def overlap(batches: Iterable, side: torch.cuda.Stream) -> Iterator:
    """Yield batches on `side`'s device, each sent while the caller's previous step computes."""
    device, sent = side.device, []
    for batch in batches:
        main = torch.cuda.current_stream(device)
        main.wait_stream(side)  # the batch about to be yielded has arrived
        side.wait_stream(main)  # memory that earlier batches gave back is no longer being read
        with torch.cuda.stream(side):
            sent.append(map_movable(lambda item: send(item, device), batch))
        if len(sent) > 1:
            yield sent.pop(0)
    torch.cuda.current_stream(device).wait_stream(side)
    yield from sent

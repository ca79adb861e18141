"""Moving batches to a device."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix, is_sparse, select_rows
from jitsparse._data.samples import shaped_like, values_of
from jitsparse._ops.rows import Request


def _is_movable(item: object) -> bool:
    return callable(getattr(item, "to", None))


def map_leaves(
    function: Callable[[Any], Any], data: Any, is_leaf: Callable[[Any], bool] = _is_movable
) -> Any:
    """Rebuild nested containers, applying `function` to each leaf: by default, all that moves."""
    if isinstance(data, str):
        return data
    if isinstance(data, Mapping) and not is_sparse(data):
        items = {key: map_leaves(function, value, is_leaf) for key, value in data.items()}
        if not isinstance(data, MutableMapping):
            return items
        clone = copy.copy(data)  # keeps what a subclass adds, such as a tokenizer's offsets
        for key, value in items.items():
            clone[key] = value
        return clone
    if is_leaf(data):
        return function(data)
    if isinstance(data, list | tuple):
        values = [map_leaves(function, value, is_leaf) for value in data]
        return getattr(data, "_make", type(data))(values)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in dataclasses.fields(data):
            value = map_leaves(function, getattr(data, field.name), is_leaf)
            object.__setattr__(record, field.name, value)
        return record
    return data


def move(batch: Any, device: torch.device) -> Any:
    """Return `batch` with all its tensors on `device`."""
    return map_leaves(lambda item: item.to(device), batch)


def send(item: Any, device: torch.device) -> Any:
    """Start copying one part of a batch to a GPU."""
    if isinstance(item, CSRMatrix):
        return (item.pin_memory() if item.device.type == "cpu" else item).to(
            device, non_blocking=True
        )
    if isinstance(item, Tensor) and item.is_cpu and item.layout is torch.strided:
        return item.contiguous().pin_memory().to(device, non_blocking=True)
    return item.to(device)


def expand(batch: tuple | dict, request: Request) -> tuple | dict:
    """Give the matrices of a batch the layout that was requested, on their device."""

    def convert(field: Any) -> Any:
        if not isinstance(field, CSRMatrix) or request.layout == "matrix":
            return field
        if request.layout == "csr":
            return field.to_torch()
        return select_rows(field, slice(None), layout=request.layout)

    return shaped_like(batch, map(convert, values_of(batch)))


def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream on which batches are sent. torch pools memory by stream, so it is kept."""
    return _side_stream(torch.cuda.current_stream(device).device)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def overlap(batches: Iterable, side: torch.cuda.Stream) -> Iterator:
    """Yield batches on `side`'s device, each sent while the caller's previous step computes."""
    device, sent = side.device, []
    for batch in batches:
        main = torch.cuda.current_stream(device)
        main.wait_stream(side)  # the batch about to be yielded has arrived
        side.wait_stream(main)  # memory that earlier batches gave back is no longer being read
        with torch.cuda.stream(side):
            sent.append(map_leaves(lambda item: send(item, device), batch))
        if len(sent) > 1:
            yield sent.pop(0)
    torch.cuda.current_stream(device).wait_stream(side)
    yield from sent

"""Moving batches to a device."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from jitsparse._compat.torch_private import coo_indices, coo_values
from jitsparse._csr import CSRMatrix, arrays_of, is_sparse
from jitsparse._data.samples import shaped_like, values_of
from jitsparse._loader.failures import attempt
from jitsparse._ops.rows import BatchFormat
from jitsparse._ops.rows.operators import in_layout
from jitsparse._ops.structure import Csr, coo_tensor, csr_tensor
from jitsparse._runtime.cuda import upload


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


def _send(item: Any, device: torch.device) -> Any:
    """Start copying a matrix or tensor from the host. All else is left to `_receive`."""
    if not isinstance(item, CSRMatrix | Tensor) or item.device.type != "cpu":
        return item
    if isinstance(item, CSRMatrix):
        return item.pin_memory().to(device, non_blocking=True)
    if item.layout is torch.strided:
        return upload(item.contiguous(), device)
    is_matrix = item.layout is torch.sparse_csr and item.ndim == 2
    if item.requires_grad or not (item.layout is torch.sparse_coo or is_matrix):
        return item
    arrays = [upload(array.contiguous(), device) for array in _arrays(item)]
    if item.layout is torch.sparse_coo:
        return coo_tensor(arrays[0], arrays[1], item.shape, is_coalesced=item.is_coalesced())
    return csr_tensor(Csr(arrays[0], arrays[1], arrays[2], item.shape[1]))


def _receive(item: Any, stream: torch.cuda.Stream) -> Any:
    """Keep the side stream from reusing an item's memory while `stream` may still read it."""
    item = item.to(stream.device)
    for array in _arrays(item):
        array.record_stream(stream)
    return item


def _arrays(item: Any) -> tuple[Tensor, ...]:
    """Return the dense tensors behind an item of a kind that `_send` copies."""
    if isinstance(item, CSRMatrix):
        return arrays_of(item)[:3]
    if not isinstance(item, Tensor):
        return ()
    if item.layout is torch.sparse_coo:
        return coo_indices(item), coo_values(item)
    if item.layout is torch.sparse_csr:
        return item.crow_indices(), item.col_indices(), item.values()
    return (item,) if item.layout is torch.strided else ()


def expand(batch: tuple | list | dict, batch_format: BatchFormat) -> tuple | dict:
    """Give the matrices of a batch the layout that was requested, on their device."""

    def convert(field: Any) -> Any:
        if isinstance(field, CSRMatrix) and batch_format.layout != "matrix":
            return in_layout(arrays_of(field), batch_format.layout)
        return field

    return shaped_like(batch, map(convert, values_of(batch)))


def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream on which batches are sent. torch pools memory by stream, so it is kept."""
    return _side_stream(torch.cuda.current_stream(device).device)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def overlap(batches: Iterable, side: torch.cuda.Stream) -> Iterator:
    """Yield batches on `side`'s device, each sent while the caller's previous step computes."""
    send = functools.partial(map_leaves, lambda item: _send(item, side.device))
    sent = list[Any]()
    for batch in batches:
        arrived = _arrive(sent, side)  # before the next copy starts, which it must not wait for
        with torch.cuda.stream(side):
            sent = [attempt(send, batch)]
        yield from arrived
    yield from _arrive(sent, side)


def _arrive(sent: list, side: torch.cuda.Stream) -> list:
    """Hand what `side` has been sent to the current stream, without holding up the host."""
    main = torch.cuda.current_stream(side.device)
    main.wait_stream(side)
    return [map_leaves(lambda item: _receive(item, main), batch) for batch in sent]

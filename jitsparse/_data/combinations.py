"""`CombinationsDataset`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from jitsparse._ops.combinations import items_of, unrank
from jitsparse._runtime import mapping
from jitsparse._runtime.arguments import as_position, as_positions, is_scalar
from jitsparse._runtime.cuda import upload
from jitsparse._runtime.dtypes import as_signed, view_as
from jitsparse._runtime.hints import Array, Position, Positions
from jitsparse._runtime.interop import from_numpy
from jitsparse._runtime.tracing import uncompiled


class CombinationsDataset(Dataset):
    """A map-style dataset of all combinations of the rows of `input`, none of which is stored.

    ``dataset[i]`` is ``combinations(input, r, with_replacement, dim=0)[i]``. A `DataLoader` unranks
    each batch in one call.

    Parameters
    ----------
    input, r, with_replacement
        As for `combinations`. The items lie along the first dimension.

    Examples
    --------
    >>> pairs = js.CombinationsDataset(torch.tensor([10, 20, 30]))
    >>> len(pairs), pairs[-1]
    (3, tensor([20, 30]))
    """

    def __init__(self, input: Array, r: int = 2, with_replacement: bool = False) -> None:
        self._items, _, self._space = items_of(input, r, with_replacement, 0)

    def __len__(self) -> int:
        return self._space.size if self._space.r else 0

    @uncompiled
    def __getitem__(self, index: Position | Positions) -> Tensor:
        if is_scalar(index):
            return self._gather(np.array([as_position(index, len(self))]))[0]
        return self._gather(as_positions(index, len(self)))

    def __getitems__(self, ranks: Sequence[int]) -> list[Tensor]:
        if type(self).__getitem__ is not CombinationsDataset.__getitem__:
            return [self[rank] for rank in ranks]
        return list(self[ranks].unbind())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_items": mapping.pack(self._items)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _items=mapping.unpack(state["_items"]))

    def _gather(self, ranks: np.ndarray) -> Tensor:
        items = self._items
        indices = unrank(upload(from_numpy(ranks), items.device), self._space)
        return view_as(as_signed(items)[indices], items.dtype)

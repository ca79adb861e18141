"""Finding the `ConcatDataset` that asks a dataset for a sample.

A plain `DataLoader` asks a `ConcatDataset` for one sample at a time. To number its classes alike in
every batch, a member must know all the others, and only the call stack tells it who they are. If
torch's fetcher cannot be recognised, the members are not lined up, and a warning says so.
"""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset

from jitsparse._compat import find

#: The calls of the user's own code that may lie between a `ConcatDataset` and its member.
MOST_USER_CALLS = 8

_CONCAT_CODE = ConcatDataset.__getitem__.__code__
_FETCHER_FILE = find(
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch.__code__.co_filename",
)


class Fetcher(NamedTuple):
    """The object with which a `DataLoader` reads its dataset, for one pass."""

    identity: weakref.ref
    dataset: Any
    #: The function that gets the samples of each batch, or None if they are not batched.
    collate: Callable | None


class Callers(NamedTuple):
    """Who is asking for a sample."""

    concatenation: ConcatDataset | None  # the outermost one
    fetcher: Fetcher | None  # unless the user's code lies between it and the dataset


def callers_of(frame: FrameType | None) -> Callers:
    """Walk up the call stack, from the caller of a dataset's `__getitem__`."""
    concatenation = None
    user_calls = 0
    while frame is not None and user_calls < MOST_USER_CALLS:
        code = frame.f_code
        if code is _CONCAT_CODE:
            concatenation = frame.f_locals["self"]
        elif code.co_filename == _FETCHER_FILE:
            return Callers(concatenation, None if user_calls else _fetcher_in(frame))
        elif code.co_filename != _CONCAT_CODE.co_filename:  # that file also holds `Subset`
            if concatenation is not None:
                break
            user_calls += 1
        frame = frame.f_back
    return Callers(concatenation, None)


def _fetcher_in(frame: FrameType) -> Fetcher | None:
    fetcher = frame.f_locals.get("self")
    state = getattr(fetcher, "__dict__", {})
    if not {"dataset", "auto_collation", "collate_fn"} <= state.keys():
        return None
    collate = state["collate_fn"] if state["auto_collation"] else None
    return Fetcher(weakref.ref(fetcher), state["dataset"], collate)

"""Learning from the call stack what torch does not tell a dataset about who is asking it."""

import sys
from collections.abc import Callable
from types import FrameType

from torch.utils.data import ConcatDataset, Subset

from jitsparse._compat import find

#: The calls of the user's own code that may lie between a `ConcatDataset` and a dataset in it.
MOST_USER_CALLS = 8

_CONCAT_CODE = ConcatDataset.__getitem__.__code__
_FETCH_CODE = find("torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch.__code__")


def asking_concatenation() -> ConcatDataset | None:
    """Return the outermost `ConcatDataset` that asks the `__getitem__` which calls this.

    To give its row the columns and the codes of the whole, a dataset must know the others there.
    """
    concatenation = None
    user_calls = 0
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None and user_calls < MOST_USER_CALLS:
        if frame.f_code is _CONCAT_CODE:
            concatenation = frame.f_locals["self"]
        elif frame.f_code.co_filename != _CONCAT_CODE.co_filename:  # that file holds `Subset` too
            if concatenation is not None:
                break
            user_calls += 1
        frame = frame.f_back
    return concatenation


def waiting_collate_function() -> Callable | None:
    """Return the function that gets the result of the `__getitems__` which calls this.

    It is None unless a `DataLoader` asks, through nothing but `Subset`. A dataset then makes each
    sample, which is always right, and only slower.
    """
    frame = sys._getframe(1).f_back
    while frame is not None and frame.f_code is Subset.__getitems__.__code__:
        frame = frame.f_back
    if frame is None or frame.f_code is not _FETCH_CODE:
        return None
    return getattr(frame.f_locals.get("self"), "collate_fn", None)

"""Remembering facts about tensors for as long as they hold."""

import functools
import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

from torch import Tensor

from jitsparse._compat.torch_private import count_writes

T = TypeVar("T")


class Memo(Generic[T]):
    """A value for each of some tensors, until that tensor dies or torch writes into it.

    Unlike the standard weak dictionaries, it runs no Python code when a tensor dies. A Ctrl-C that
    arrived in such code would be discarded.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Hashable, T, weakref.ref]] = {}

    def get(self, tensor: Tensor, context: Hashable = None) -> T | None:
        """Return what was put for an unchanged tensor in an equal `context`, or None."""
        entry = self._entries.get(id(tensor))
        if entry is None:
            return None
        conditions, value, _ = entry
        return value if conditions == (count_writes(tensor), context) else None

    def put(self, tensor: Tensor, value: T, context: Hashable = None) -> T:
        """Remember a value for a tensor as it is now, and return that value."""
        conditions = count_writes(tensor), context
        watcher = weakref.ref(tensor, functools.partial(self._entries.pop, id(tensor)))
        self._entries[id(tensor)] = conditions, value, watcher
        return value

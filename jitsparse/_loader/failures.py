"""The error of one batch travels in that batch's place, so that the pass can go on after it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


class Failure:
    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def hand_over(self) -> Exception:
        """Return the error and forget it, since its traceback leads back to this object."""
        error = self._errors.pop()
        if not isinstance(error, StopIteration):
            return error
        # Raised as it is, this would end the caller's loop without a word.
        wrapped = RuntimeError("StopIteration was raised while a batch was being made")
        wrapped.__cause__ = error
        return wrapped


def attempt(function: Callable[[Any], Any], item: Any) -> Any:
    """Return `function(item)`, or a `Failure` if that raises or if `item` is one already."""
    try:
        return item if isinstance(item, Failure) else function(item)
    except Exception as error:
        return Failure(error)


def attempts(function: Callable[[Any], Any], items: Iterable) -> Iterator[Any]:
    return (attempt(function, item) for item in items)

"""The error of one batch travels in that batch's place, so that the pass can go on after it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

#: What reading raises for a damaged row, a code without a name, or a batch that is too large.
BAD_DATA = ValueError, MemoryError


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


def with_its_failure(error: Exception, batches: Iterable) -> Iterator[Any]:
    """Yield the batches of a run that raised, read one at a time so that only the bad ones fail.

    If none does, then the data was not the cause, and the error is raised after all.
    """
    has_failed = False
    for batch in batches:
        has_failed |= isinstance(batch, Failure)
        yield batch
    if not has_failed:
        raise error

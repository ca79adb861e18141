"""What a format is: how one class turns into plain values, and back."""

from collections.abc import Callable
from typing import Any, NamedTuple

#: Plain values by name. They may include other objects that have a format.
State = dict[str, Any]


class Format(NamedTuple):
    cls: type
    describe: Callable[[Any], State]
    build: Callable[[State], Any]


def by_fields(cls: Any) -> Format:
    """Return the format of a named tuple, which stores its fields."""
    return Format(cls, cls._asdict, lambda state: cls(**state))


def by_attributes(cls: type) -> Format:
    """Return the format that stores an object's attributes. Renaming one needs a migration."""

    def build(state: State) -> object:
        item: object = object.__new__(cls)
        vars(item).update(state)
        return item

    return Format(cls, vars, build)

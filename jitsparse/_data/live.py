"""The dicts through which a dataset shows its table."""

from collections.abc import Callable, Hashable, Iterable, MutableMapping
from typing import Any

_Dict: Any = dict  # it holds the keys, so that all that takes a dict takes a `LiveDict`


class LiveDict(MutableMapping, _Dict):
    """A dict whose values are fetched when they are asked for, and whose changes take effect."""

    def __init__(
        self,
        keys: Iterable[Hashable],
        get: Callable[[Any], Any],
        put: Callable[[Any, Any], None],
        drop: Callable[[Any], None],
    ) -> None:
        _Dict.__init__(self, dict.fromkeys(keys))
        self._get = get
        self._put = put
        self._drop = drop

    __iter__ = _Dict.__iter__
    __reversed__ = _Dict.__reversed__
    __len__ = _Dict.__len__
    __contains__ = _Dict.__contains__

    def __getitem__(self, key: Hashable) -> Any:
        if key not in self:
            raise KeyError(key)
        return self._get(key)

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self._put(key, value)
        _Dict.__setitem__(self, key, None)

    def __delitem__(self, key: Hashable) -> None:
        if key not in self:
            raise KeyError(key)
        self._drop(key)
        _Dict.__delitem__(self, key)

    def __ior__(self, other: Any) -> "LiveDict":
        self.update(other)
        return self

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(dict(self.items()))

    def __reduce__(self) -> tuple:
        return dict, (list(self.items()),)

    def __or__(self, other: Any) -> dict:
        return dict(self.items()) | other

    def __ror__(self, other: Any) -> dict:
        return other | dict(self.items())

    def copy(self) -> dict:
        return dict(self.items())


def live_attribute(owner: object, name: str, values: dict) -> LiveDict:
    """Show `values`, which an attribute holds, so that each change assigns that attribute."""

    def put(key: Hashable, value: Any) -> None:
        setattr(owner, name, getattr(owner, name) | {key: value})
        values[key] = getattr(owner, name)[key]

    def drop(key: Hashable) -> None:
        kept = getattr(owner, name).copy()
        kept.pop(key, None)
        setattr(owner, name, kept)

    return LiveDict(values, values.__getitem__, put, drop)

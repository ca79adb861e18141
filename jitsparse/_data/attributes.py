"""The mappings through which a dataset shows its table. A change to one changes the dataset."""

from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from typing import Any

from jitsparse._data.sources import FieldSource, with_sources
from jitsparse._data.table_dataset import TableDataset

_AnyDict: Any = dict  # mypy cannot combine the two bases below


class Fields(MutableMapping, _AnyDict):
    """The fields of a dict dataset. Each is read only when it is asked for.

    Programs tell the two kinds of dataset apart by `isinstance(dataset.fields, dict)`, hence that
    base. Nothing is stored in it: every method goes to the dataset.
    """

    def __init__(self, dataset: TableDataset) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._dataset._table.fields)

    def __reversed__(self) -> Iterator[Hashable]:
        return reversed(list(self))

    def __len__(self) -> int:
        return len(self._dataset._table.fields)

    def __contains__(self, key: object) -> bool:
        return key in self._dataset._table.fields

    def __getitem__(self, key: Hashable) -> Any:
        return self._dataset._table.fields[key].shown()

    def __setitem__(self, key: Hashable, source: FieldSource) -> None:
        self._dataset._table = with_sources(self._dataset._table, [(key, source)])

    def __delitem__(self, key: Hashable) -> None:
        if key not in self:
            raise KeyError(key)
        kept = [other for other in self if other != key]
        self._dataset._table = self._dataset._table.select_fields(kept)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def copy(self) -> dict:
        return dict(self)

    def __or__(self, other: Mapping) -> dict:
        return {**self, **other}

    def __ror__(self, other: Mapping) -> dict:
        return {**other, **self}

    def __ior__(self, other: Mapping) -> "Fields":
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)


class AttributeDict(dict):
    """The dict that an attribute holds. Each change to it assigns that attribute."""

    def __init__(self, owner: object, name: str, values: Mapping) -> None:
        super().__init__(values)
        self._owner = owner
        self._name = name

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self._assign(getattr(self._owner, self._name) | {key: value})

    def __delitem__(self, key: Hashable) -> None:
        kept = getattr(self._owner, self._name).copy()
        del kept[key]
        self._assign(kept)

    def _assign(self, values: dict) -> None:
        setattr(self._owner, self._name, values)
        super().clear()
        super().update(getattr(self._owner, self._name))  # as the attribute has converted them

    # Those of `dict` would bypass the two methods above.
    update: Any = MutableMapping.update
    setdefault: Any = MutableMapping.setdefault
    popitem: Any = MutableMapping.popitem
    clear: Any = MutableMapping.clear

    def pop(self, key: Hashable, *default: Any) -> Any:
        value = self.copy().pop(key, *default)
        if key in self:
            del self[key]
        return value

    def __ior__(self, other: Any) -> "AttributeDict":  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)

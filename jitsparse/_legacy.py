"""All that the pickles and checkpoints of releases 0.1 and 0.2 need.

Those releases pickled their private classes. So this module, alone, reaches into all others: it
puts a stand-in wherever an old pickle looks for a name.
"""

import sys
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from jitsparse._csr import CSRMatrix, LazyMatrix, borrowed, trusted
from jitsparse._data.dataset import SparseDataset, table_of
from jitsparse._data.field import Field, RowNames, select_rows, stack
from jitsparse._data.parts import DenseParts, EncodedStrings, ListParts, Part, SparseParts
from jitsparse._data.table import Table
from jitsparse._io import load
from jitsparse._loader import frameworks, loader
from jitsparse._ops.rows import Request
from jitsparse._ops.structure import Csr
from jitsparse._runtime import mapping
from jitsparse._runtime.dtypes import common_dtype

# Datasets


def dataset_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return today's state of a dataset, given an older one."""
    state = dict(state)
    state.pop("_stored", None)
    view, fields, names, reopen = (state.pop(f"_{k}", None) for k in _DATASET_KEYS)
    if view is not None:
        old = vars(view)
        fields = dict(zip(old["keys"] or range(len(old["fields"])), old["fields"], strict=True))
        table = Table({k: _field(f) for k, f in fields.items()}, old["keys"] is not None)
        table = _named(table, old["names"]).as_view()
    else:
        fields = reopen().fields if reopen else fields  # 0.1 pickled a mapped dataset as a call
        if isinstance(fields, dict):
            table = table_of(SparseDataset({k: mapping.unpack(f) for k, f in fields.items()}))
        else:
            table = table_of(SparseDataset(*map(mapping.unpack, fields)))
        table = table if names is None else _named(table, names)
    if "classes" in state:
        classes = state.pop("classes")
        table = table.with_classes(None if classes is None else list(classes))
    return state | {"_table": table}


_DATASET_KEYS = "built", "fields", "names", "reopen"


def _named(table: Table, names: Any) -> Table:
    def rename(key: Hashable, field: Field) -> Field:
        return field.named(
            label=names.labels.get(key),
            categories=names.categories.get(key),
            columns=names.columns if key == table.main_key else None,
            open_ended=key in names.open_ended,
        )

    fields = {key: rename(key, field) for key, field in table.fields.items()}
    row_names = None if names.rows is None else _row_names(names.rows)
    return replace(table, fields=fields, row_names=row_names, classes=names.classes)


def _field(old: Any) -> Field:
    """Return the field for a stand-in, which may be a selection or a list."""
    if isinstance(old, Field):
        return old
    if hasattr(old, "field"):
        return replace(_field(old.field), rows=old.rows)
    return Field(ListParts(list(map(Part, old.parts))))


def _sparse_field(parts: list[tuple], sources: Any, *dtypes: torch.dtype) -> Field:
    matrices = [trusted(Csr(*map(mapping.unpack, part))) for part in parts]
    pairs = zip(matrices, sources or [None] * len(parts), strict=True)
    return Field(SparseParts([Part(*pair) for pair in pairs], *dtypes), is_view=True)


def _dense_field(parts: list, codes: list, dtype: torch.dtype) -> Field:
    pairs = zip(map(mapping.unpack, parts), codes, strict=True)
    return Field(DenseParts([Part(*pair) for pair in pairs], dtype))


def _encoded_names(*arrays: Any) -> RowNames:
    return RowNames(Field.of(EncodedStrings(*map(mapping.unpack, arrays))))


def _row_names(names: Any) -> Field:
    return names.field if isinstance(names, RowNames) else Field.of(names)


class _ViewOfNames(RowNames):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = RowNames  # type: ignore[assignment]
        if "parts" in state:
            self.field = stack(list(map(_row_names, state["parts"])), common_dtype, {})
        else:
            (self.field,) = select_rows([_row_names(state["names"])], state["rows"])


def _reopen(path: Path, stamp: tuple[int, int]) -> SparseDataset:
    mapping.check_unchanged(path, stamp)
    return load(path)


def _wrap(*arguments: Any) -> CSRMatrix:
    indptr, indices, values, shape, *rest = arguments
    return borrowed(Csr(indptr, indices, values, shape[1]), *(rest or [False]))


def collate_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return today's state of a `SparseCollate`, given any."""
    if "_form" not in state:
        return state
    return state | {"_request": Request.of(state["_form"], state["_dtype"])}


def _offer(module: str, **names: Any) -> None:
    name = f"jitsparse.{module}"
    vars(sys.modules.setdefault(name, ModuleType(name))).update(names)


CSRMatrix._wrap = staticmethod(_wrap)  # type: ignore[attr-defined]
_offer("_io.npz", _reopen=_reopen)
_offer("_data.lazy", FieldMatrix=lambda field: LazyMatrix(_field(field)))
_offer("_data.fields")
_offer("_data.fields.base", ListField=SimpleNamespace)
_offer("_data.fields.dense", DenseField=_dense_field)
_offer("_data.fields.selected", SelectedField=SimpleNamespace)
_offer("_data.fields.sparse", _sparse_field=_sparse_field)
_offer("_data.names", Names=SimpleNamespace, EncodedNames=_encoded_names)
_offer("_data.names", SelectedNames=_ViewOfNames, JoinedNames=_ViewOfNames)
_offer("_data.frameworks", _WholeJob=frameworks.UnshardedSampler)
for _name in "collate", "loader", "order", "progress", "sampler", "workers":
    sys.modules[f"jitsparse._data.{_name}"] = sys.modules[f"{loader.__package__}.{_name}"]

"""Giving the datasets of a join the same fields."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch

from jitsparse._csr import wrap_trusted
from jitsparse._data.field import Field
from jitsparse._data.table import Table
from jitsparse._ops.structure import Csr


def with_same_fields(
    tables: Sequence[Table], how: str | None, titles: Sequence[str]
) -> list[Table]:
    """Drop or fill in the fields of dict datasets, as `how` says, or raise if they differ."""
    if how not in ("inner", "outer") or not all(table.is_keyed for table in tables):
        _check_same_fields(tables, titles)
        return list(tables)
    first_owners: dict[Hashable, Table] = {}
    for table in tables:
        for key in table.fields:
            first_owners.setdefault(key, table)
    keys = list(first_owners) if how == "outer" else _shared(list(first_owners), tables)

    matched = []
    for table in tables:
        fields = {}
        for key in keys:
            has_field = key in table.fields
            fields[key] = table.fields[key] if has_field else _filler(table, key, first_owners[key])
        matched.append(replace(table, fields=fields))
    return matched


def _check_same_fields(tables: Sequence[Table], titles: Sequence[str]) -> None:
    first = tables[0]
    keys_by_label = {field.names.label: key for key, field in first.fields.items()}
    for table, title in zip(tables, titles, strict=True):
        has_moved_label = any(
            field.names.label and keys_by_label.get(field.names.label, key) != key
            for key, field in table.fields.items()
        )
        if has_moved_label or first.fields.keys() != table.fields.keys():
            advice = ", or use join='inner' or 'outer'" if first.is_keyed and table.is_keyed else ""
            raise ValueError(
                f"cannot join {title}: it has {_described(table)}, but the first has "
                f"{_described(first)}. All need the same fields, so load the same labels from "
                f"each, in the same order{advice}"
            )


def _described(table: Table) -> str:
    labels = list(map(table.label, table.fields))
    if table.is_keyed:
        return f"the fields {labels}"
    return f"the labels {labels[1:]}" if labels[1:] else "no labels"


def _shared(keys: list[Hashable], tables: Sequence[Table]) -> list[Hashable]:
    shared = [key for key in keys if all(key in table.fields for table in tables)]
    if not shared:
        raise ValueError(f"none of the fields {keys} is in all datasets; are they named alike?")
    if dropped := [key for key in keys if key not in shared]:
        warnings.warn(f"the inner join drops the fields {dropped}, which some lack", stacklevel=2)
    return shared


def _filler(table: Table, key: Hashable, owner: Table) -> Field:
    """Return a field like one of the `owner`'s, in which each of a table's rows is missing."""
    model = owner.fields[key]
    if model.is_list:
        return Field.of([None] * len(table))
    if model.is_dense:
        return _dense_filler(model, len(table))
    is_layer = key in owner.layers and owner.main_key in table.fields
    columns_from = table.fields[owner.main_key] if is_layer else model  # layers line up with X
    indptr = torch.zeros(len(table) + 1, dtype=torch.int32, device=model.device)
    empty = Csr(indptr, indptr[:0], indptr.new_empty(0, dtype=model.dtype), columns_from.width)
    return Field.of(wrap_trusted(empty)).named(columns=columns_from.names.columns)


def _dense_filler(model: Field, length: int) -> Field:
    """Return rows of -1 for a field of integers, and of NaN for any other."""
    dtype, value = model.dtype, torch.nan
    if dtype is torch.bool:
        dtype = torch.float32
    elif not (dtype.is_floating_point or dtype.is_complex):
        dtype = dtype if dtype.is_signed else torch.int8
        value = -1
    row = torch.full(model.reader.row_shape or (), value, dtype=dtype)
    filler = Field.constant(row, length, model.device).named(columns=model.names.columns)
    if model.names.categories is not None:
        return filler.named(categories=[])
    if value == -1:  # the other datasets may hold a true -1
        return replace(filler, missing=np.ones(length, bool))
    return filler

"""Giving the members of a join the same fields."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch

from jitsparse._csr import trusted
from jitsparse._data.field import Field
from jitsparse._data.table import Table
from jitsparse._ops.structure import Csr


def with_same_fields(
    tables: Sequence[Table], how: str | None, titles: Sequence[str]
) -> list[Table]:
    """Drop or fill in the fields of dict datasets, as `how` says, or raise if they differ."""
    if how in ("inner", "outer") and all(table.is_keyed for table in tables):
        owners = {key: table for table in reversed(tables) for key in table.fields}
        keys = list(dict.fromkeys(key for table in tables for key in table.fields))
        if how == "inner":
            keys = _shared(keys, tables)
        return [
            replace(table, fields={key: _field(table, key, owners[key]) for key in keys})
            for table in tables
        ]
    first = tables[0]
    places = {field.names.label: key for key, field in first.fields.items()}
    for table, title in zip(tables, titles, strict=True):
        labels = ((key, field.names.label) for key, field in table.fields.items())
        moved = any(label and places.get(label, key) != key for key, label in labels)
        if moved or first.fields.keys() != table.fields.keys():
            advice = ", or use join='inner' or 'outer'" if first.is_keyed and table.is_keyed else ""
            raise ValueError(
                f"cannot join {title}: it has {_described(table)}, but the first has "
                f"{_described(first)}. All need the same fields, so load the same labels from "
                f"each, in the same order{advice}"
            )
    return list(tables)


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


def _field(table: Table, key: Hashable, owner: Table) -> Field:
    """Return a table's field, or else one like the `owner`'s in which every row is missing."""
    if key in table.fields:
        return table.fields[key]
    like, length = owner.fields[key], len(table)
    if like.is_list:
        return Field.of([None] * length)
    if like.is_sparse:
        is_layer = key in owner.like_main and owner.main_key in table.fields
        shape = table.fields[owner.main_key] if is_layer else like  # layers stay lined up with X
        indptr = torch.zeros(length + 1, dtype=torch.int32, device=like.device)
        empty = Csr(indptr, indptr[:0], indptr.new_empty(0, dtype=like.dtype), shape.width)
        return Field.of(trusted(empty)).named(columns=shape.names.columns)
    dtype, missing = like.dtype, torch.nan
    if dtype is torch.bool:
        dtype = torch.float32
    elif not (dtype.is_floating_point or dtype.is_complex):
        dtype, missing = dtype if dtype.is_signed else torch.int8, -1
    row = torch.full(like.parts.row_shape, missing, dtype=dtype)
    categories: list | None = None if like.names.categories is None else []
    filler = Field.constant(row, length, like.device)
    if missing == -1 and categories is None:  # the other members may hold -1 too
        filler = replace(filler, missing=np.ones(length, bool))
    return filler.named(categories=categories, columns=like.names.columns)

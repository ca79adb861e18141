"""Turning what releases 0.1 to 0.4 pickled into today's objects.

They pickled private classes by their attributes. Each such object arrives here as a
`SimpleNamespace` of those.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix, LazyMatrix, wrap_borrowed, wrap_trusted
from jitsparse._data.dataset import SparseDataset, table_of
from jitsparse._data.field import Field, RowNames, concatenate, select_rows
from jitsparse._data.readers import Chunk, DenseReader, EncodedStrings, ListReader, SparseReader
from jitsparse._data.table import Table
from jitsparse._io import load
from jitsparse._loader.collate import SparseCollate
from jitsparse._loader.loader import SparseLoader
from jitsparse._loader.progress import Progress
from jitsparse._loader.sampler import RowSampler
from jitsparse._ops.rows import BatchFormat
from jitsparse._ops.structure import Csr
from jitsparse._pickling import loaders
from jitsparse._pickling.formats import State
from jitsparse._pickling.matrices import check_stamp
from jitsparse._pickling.tables import build_field, build_table
from jitsparse._runtime import mapping
from jitsparse._runtime.dtypes import common_dtype

#: The kinds of pickle version 2 that only an older loader's or sampler's attributes hold.
LOADER_KINDS = {"order", "groups", "position", "progress", "workers", "iterators"}


def restore_version_1(version: int, state: State) -> Table | Field:
    """Return a table or a field of release 0.3. Their states are still today's."""
    return build_table(state) if "fields" in state else build_field(state)


def wrap_matrix(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    shape: tuple[int, int],
    read_only: bool = False,
    file: str | None = None,
) -> CSRMatrix:
    """Return a matrix of release 0.1."""
    return wrap_borrowed(Csr(indptr, indices, values, shape[1]), read_only=read_only, file=file)


def set_collate_state(collate: SparseCollate, state: State) -> None:
    """Fill a collate function from its attributes in any release."""
    state = dict(state)
    if "_form" in state:
        state["_batch_format"] = BatchFormat.of(state["_form"], state["_dtype"])
    if "_request" in state:
        state["_batch_format"] = state.pop("_request")
    vars(collate).update(state)


def set_loader_state(loader: SparseLoader, state: State) -> None:
    """Fill a loader from its description, or from its attributes up to release 0.4."""
    if "_progress" in state:
        progress = Progress()
        loaders.fill_progress(progress, _state_of_old_progress(state["_progress"]))
        old_loader = object.__new__(SparseLoader)
        vars(old_loader).update(state, _progress=progress)
        state = loaders.describe_loader(old_loader)
    loaders.fill_loader(loader, state)


def set_sampler_state(sampler: RowSampler, state: State) -> None:
    """Fill a sampler from its description, or from its attributes up to release 0.4."""
    if "progress" in state:
        order, groups = state["order"], state.get("groups")
        state = {
            "dataset": state["dataset"],
            "shuffle": order.is_random,
            "summed_weights": order.cumulative,
            "block_size": order.block_size,
            "buffer_size": order.buffer_size,
            "num_samples": getattr(order, "num_samples", None),
            "groups": groups and loaders.codes_of(groups.members, groups.starts),
            "batch_size": groups and groups.batch_size,
            "drop_last": groups and groups.drop_last,
            "place": state.get("_place"),
            "state": _state_of_old_progress(state["progress"]),
        }
    loaders.fill_sampler(sampler, state)


def _state_of_old_progress(old: SimpleNamespace) -> State:
    return vars(old.latest or old.upcoming) | {
        "seed": old.seed,
        "next_pass": old.latest and vars(old.upcoming),
        "seed_is_fixed": getattr(old, "seed_is_fixed", old.seed is not None),
        "generator": old.generator,
    }


def set_dataset_state(dataset: SparseDataset, state: State) -> None:
    """Fill a dataset from its attributes in any release. Those of a subclass stay as they are."""
    state = dict(state)
    if "_table" not in state:
        table = _table_of_old_dataset(state)
        if "classes" in state:
            classes = state.pop("classes")
            table = table.with_classes(None if classes is None else list(classes))
        for name in "_stored", "_built", "_fields", "_names", "_reopen":
            state.pop(name, None)
        state["_table"] = table
    vars(dataset).update(state)


def _table_of_old_dataset(state: State) -> Table:
    if state.get("_built") is not None:  # a view
        old = vars(state["_built"])
        keys = old["keys"] or range(len(old["fields"]))
        fields = dict(zip(keys, map(_field, old["fields"]), strict=True))
        table = Table(fields, is_keyed=old["keys"] is not None)
        return _with_names(table, old["names"]).as_view()

    reopen = state.get("_reopen")  # release 0.1 pickled a mapped dataset as a call
    sources = state["_fields"] if reopen is None else reopen().fields
    if isinstance(sources, dict):
        dataset = SparseDataset({key: mapping.unpack(source) for key, source in sources.items()})
    else:
        dataset = SparseDataset(*map(mapping.unpack, sources))
    names = state.get("_names")
    return table_of(dataset) if names is None else _with_names(table_of(dataset), names)


def _with_names(table: Table, names: SimpleNamespace) -> Table:
    """Hand out to the fields the names that release 0.2 kept for a whole dataset."""

    def rename(key: Hashable, field: Field) -> Field:
        return field.named(
            label=names.labels.get(key),
            categories=names.categories.get(key),
            columns=names.columns if key == table.main_key else None,
            open_ended=key in names.open_ended,
        )

    fields = {key: rename(key, field) for key, field in table.fields.items()}
    row_names = None if names.rows is None else _field_of_names(names.rows)
    return replace(table, fields=fields, row_names=row_names, stray_classes=names.classes)


def _field(old: Field | SimpleNamespace) -> Field:
    if isinstance(old, Field):
        return old
    if hasattr(old, "field"):  # a selection of rows
        return replace(_field(old.field), rows=old.rows)
    return Field(ListReader([Chunk(items) for items in old.parts]))


def sparse_field(
    parts: list[tuple], renumberings: list[np.ndarray] | None, *dtypes: torch.dtype
) -> Field:
    matrices = [wrap_trusted(Csr(*map(mapping.unpack, part))) for part in parts]
    if not renumberings:
        chunks = [Chunk(matrix) for matrix in matrices]
    else:
        chunks = [Chunk(*pair) for pair in zip(matrices, renumberings, strict=True)]
    return Field(SparseReader(chunks, *dtypes), is_view=True)


def dense_field(parts: list, renumberings: list, dtype: torch.dtype) -> Field:
    pairs = zip(map(mapping.unpack, parts), renumberings, strict=True)
    return Field(DenseReader([Chunk(*pair) for pair in pairs], dtype))


def matrix_of_field(field: Field | SimpleNamespace) -> LazyMatrix:
    return LazyMatrix(_field(field))


def encoded_names(offsets: object, text: object) -> RowNames:
    return RowNames(Field.of(EncodedStrings(mapping.unpack(offsets), mapping.unpack(text))))


def _field_of_names(names: Sequence[str]) -> Field:
    return names.field if isinstance(names, RowNames) else Field.of(list(names))


class ViewOfNames(RowNames):
    """Selected or joined names. It becomes a plain `RowNames` once it has its state."""

    def __setstate__(self, state: State) -> None:
        self.__class__ = RowNames  # type: ignore[assignment]
        if "parts" in state:
            self.field = concatenate(list(map(_field_of_names, state["parts"])), common_dtype, {})
        else:
            (self.field,) = select_rows([_field_of_names(state["names"])], state["rows"])


def reopen(path: Path, stamp: tuple[int, int]) -> SparseDataset:
    check_stamp(path, stamp)
    return load(path)

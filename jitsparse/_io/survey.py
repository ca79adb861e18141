"""Describing a file, for `jitsparse info`."""

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

from jitsparse._data import describing
from jitsparse._data.describing import counted
from jitsparse._io import formats
from jitsparse._io.contents import Blocks, Contents, store_in_memory
from jitsparse._io.options import Options


def describe_file(path: Path) -> str:
    """Return the size of a file's dataset, and a line for each field.

    A matrix is read only if its file says nothing about it ahead, as text does not.
    """
    with formats.opened(path, Options(is_survey=True)) as contents:
        if not isinstance(contents, Contents):
            return describing.describe(str(path), contents)
        lines: dict[Hashable, str] = {}
        shapes = []
        for values, names in contents.fields:
            if isinstance(values, Blocks) and values.dtype is not None:
                line = _describe_unread(values)
            else:
                line = describing.describe_field(replace(store_in_memory(values), names=names))
            lines[names.label or len(lines)] = line.removesuffix(", in memory")
            shapes.append(values.shape)
    if not lines:
        raise ValueError(f"{path} holds neither a matrix nor labels")
    n_rows, *row_shape = shapes[0]
    return describing.layout(str(path), n_rows, next(iter(row_shape), None), lines)


def _describe_unread(matrix: Blocks) -> str:
    columns = counted(matrix.shape[1], "column")
    if not matrix.entries:  # it is dense, so only reading would count them
        return f"{matrix.dtype}, {columns}"
    return f"sparse {matrix.dtype}, {columns}, {counted(matrix.entries, 'entry', 'entries')}"

"""Joining files into one that `load` maps, without holding their matrices in memory."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from jitsparse._csr import arrays_of
from jitsparse._data import joining
from jitsparse._data.field import Field
from jitsparse._data.joining import Join
from jitsparse._data.readers import Chunk, DenseReader, EncodedStrings, SparseReader
from jitsparse._data.sharing import SharedNames
from jitsparse._data.table import Table
from jitsparse._io import archive, formats, npz_writing
from jitsparse._io.contents import Blocks, Contents, DenseBlocks, Values
from jitsparse._io.npz_writing import Storage
from jitsparse._io.options import ALL_OBS, Options, key_of
from jitsparse._io.spills import Spill, SpilledMatrix, running_total
from jitsparse._runtime.dtypes import index_dtype, lossless_dtype

STEPS = 1000  # of the progress bar, for reading one input, and again for writing it


def convert(
    inputs: Sequence[tuple[Hashable, Path]],
    output: Path,
    options: Options,
    *,
    join: Join,
    source: str | None,
    storage: Storage,
    force: bool,
) -> None:
    """Spill each named input into a temporary file, join the mapped spills, and stream that out."""
    from tqdm import tqdm

    paths = [path for _, path in inputs]
    joining.check_options(join, source)
    _check_paths(paths, output, force=force)
    options = replace(options, may_lack=join == "outer" and len(paths) > 1, source=source)

    bar_format = "{l_bar}{bar}| {elapsed}<{remaining}"
    total = 2 * STEPS * len(paths)
    progress_bar = tqdm(desc="reading", total=total, bar_format=bar_format, disable=None)

    def report_reading(number: int, share: float) -> None:
        progress_bar.update(int(STEPS * (number + share)) - progress_bar.n)

    def report_writing(share: float) -> None:
        progress_bar.update(int(STEPS * len(paths) * (1 + share)) - progress_bar.n)

    with progress_bar, archive.writing(output):
        tables = []
        shared_names = SharedNames()
        for number, path in enumerate(paths):
            spills = _Spills(output.resolve().parent, functools.partial(report_reading, number))
            with formats.opened(path, options) as contents:
                table = contents.table(spills.store) if isinstance(contents, Contents) else contents
            tables.append(shared_names.adopt(_with_codes(table)))
            report_reading(number, 1)

        titles = [str(path) for path in paths]
        names = [name for name, _ in inputs]
        joined = joining.join(tables, join, titles=titles, source=source, source_names=names)
        for place in options.places:
            possible_keys = place, key_of(place), place.rpartition(":")[0]
            is_found = place == ALL_OBS or any(key in joined.fields for key in possible_keys)
            if join == "outer" and not is_found:
                raise ValueError(f"none of the inputs has {place!r}")

        progress_bar.set_description("writing")
        npz_writing.write(joined, output, storage, overwrite=force, report=report_writing)
        report_writing(1)


def _check_paths(inputs: Sequence[Path], output: Path, *, force: bool) -> None:
    """Raise now if a name is mistyped, and not after hours of work."""
    if not inputs:
        raise ValueError("convert needs at least one input")
    formats.check_output(output)
    if output.exists() and not force:
        raise FileExistsError(f"{output} exists; pass --force, or force=True, to replace it")
    for path in inputs:
        formats.check_readable(path)


def names_of(paths: Sequence[Path]) -> list[str]:
    """Name files by their stems, or where those recur, by as much of their paths as differs."""
    stems = [Path(re.sub(r"(?i)\.(gz|bz2|xz|zip)$", "", path.name)).stem for path in paths]
    if len(set(stems)) == len(stems):
        return stems
    shared = os.path.commonpath([path.absolute().parent for path in paths])
    return [path.absolute().relative_to(shared).as_posix() for path in paths]


def _with_codes(table: Table) -> Table:
    """Turn labels that were saved as a list of strings into codes."""
    if list(table.fields) == [0, 1] and table.fields[1].is_list:
        labels = table.fields[1].read()
        if all(isinstance(label, str) for label in labels):
            classes, codes = np.unique(np.array(labels, object), return_inverse=True)
            coded = Field.of(torch.from_numpy(codes), table.fields[1].names)
            return table.updated({1: coded.named(categories=classes.tolist())})
    return table


class _Spills:
    """Keeps the fields of one input in mapped files, which the system deletes once unmapped.

    Matrices are packed, whatever the output will be.
    """

    def __init__(self, folder: Path, report: Callable[[float], None]) -> None:
        """`report` is told the share of a matrix that has been read."""
        self.folder = folder
        self.report = report

    def store(self, values: Values | list[str]) -> Field:
        if isinstance(values, Blocks):
            return self._store_matrix(values)
        if isinstance(values, DenseBlocks):
            return self._store_array(values.blocks)
        if isinstance(values, np.ndarray):
            return self._store_array([values])
        lengths, text = EncodedStrings.encode(values)
        with Spill(self.folder) as spill:
            spill.add(running_total([lengths]))
            spill.add(text)
            return Field.of(EncodedStrings(*spill.mapped()))

    def _store_array(self, blocks: Iterable[np.ndarray]) -> Field:
        with Spill(self.folder) as spill:
            for _, alike in itertools.groupby(blocks, key=lambda block: block.dtype):
                spill.add(next(alike))
                for block in alike:  # noqa: B031
                    spill.append(block)
            tensors = spill.mapped()
        dtype = lossless_dtype([tensor.dtype for tensor in tensors])
        return Field(DenseReader([Chunk(tensor) for tensor in tensors], dtype))

    def _store_matrix(self, matrix: Blocks) -> Field:
        """Give each run of blocks that have one type a chunk."""
        runs = []
        rows_read = 0
        for dtype, blocks in itertools.groupby(matrix.blocks, key=lambda block: block.dtype):
            with Spill(self.folder) as spill:
                spilled = SpilledMatrix(spill)
                for block in blocks:
                    spilled.add(arrays_of(block))
                    rows_read += block.shape[0]
                    if rows_read < matrix.shape[0]:  # a shape that is still growing tells nothing
                        self.report(rows_read / matrix.shape[0])
                runs.append(spilled.finish(matrix.shape[1], dtype))
        width = matrix.shape[1]
        chunks = [Chunk(run._replace(n_columns=width)) for run in runs]
        dtype = lossless_dtype([run.dtype for run in runs])
        return Field(SparseReader(chunks, dtype, index_dtype(width)), is_view=True)

"""Joining files into one that `load` maps, without holding their matrices in memory."""

import os
import re
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import LazyMatrix, arrays_of
from jitsparse._data import joining
from jitsparse._data.field import Field
from jitsparse._data.parts import EncodedStrings, Part, SparseParts
from jitsparse._data.sharing import SharedNames
from jitsparse._data.table import Table
from jitsparse._io import archive, formats, npz
from jitsparse._io.contents import Blocks, Contents
from jitsparse._io.npz_writing import Storage
from jitsparse._io.options import ALL_OBS, Options, key_of
from jitsparse._ops import packing
from jitsparse._ops.packing import Packed
from jitsparse._runtime.dtypes import index_dtype, lossless_dtype
from jitsparse._runtime.interop import as_tensor, to_numpy
from jitsparse._runtime.mapping import MappedFile


def convert(
    inputs: Sequence[Path], members: Sequence[Hashable], output: Path, join: str,
    source: str | None, storage: Storage, force: bool, options: Options,
) -> None:  # fmt: skip
    """Spill each input into a temporary file, join the mapped spills, and stream that view out."""
    from tqdm import tqdm

    joining.check_options(join, source)
    if not inputs:
        raise ValueError("convert needs at least one input")
    formats.check_output(output)
    if output.exists() and not force:
        raise FileExistsError(f"{output} exists; pass --force, or force=True, to replace it")
    for path in inputs:
        formats.check_readable(path)  # a mistyped name should fail before hours of work

    folder, shown = output.resolve().parent, "{l_bar}{bar}| {elapsed}<{remaining}"
    progress = tqdm(desc="reading", total=2000 * len(inputs), bar_format=shown)
    with progress as bar, archive.writing(output):
        tables, shared_names = [], SharedNames()
        for number, path in enumerate(inputs):

            def report(share: float, done: int = number) -> None:
                bar.update(int(1000 * (done + share)) - bar.n)

            may_lack = join == "outer" and len(inputs) > 1
            with formats.opened(path, replace(options, may_lack=may_lack)) as found:
                if isinstance(found, Contents):
                    found = found.table(_Spills(folder, report).keep)
            tables.append(shared_names.adopt(_with_codes(found)))
            report(1)
        table = joining.join(tables, join, list(map(str, inputs)), source, members)
        for place in options.places:
            if place != ALL_OBS and key_of(place) not in table.fields and join == "outer":
                raise ValueError(f"none of the inputs has {place!r}")
        bar.set_description("writing")
        npz.write(
            table, output, storage, force, lambda share: report(len(inputs) * share, len(inputs))
        )
        bar.update(bar.total - bar.n)


def members_of(paths: Sequence[Path]) -> list[str]:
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
        self.folder, self.report = folder, report

    def keep(self, values: Blocks | np.ndarray | list[str]) -> Any:
        if isinstance(values, Blocks):
            return self._matrix(values)
        if isinstance(values, list):
            lengths, text = EncodedStrings.encode(values)
            return EncodedStrings(*self._mapped([np.append(0, lengths.cumsum()), text]))
        return self._mapped([values])[0]

    def _matrix(self, matrix: Blocks) -> LazyMatrix:
        dtypes = []

        def arrays() -> Iterator[np.ndarray]:
            done = 0
            for block in map(arrays_of, matrix.blocks):
                offsets = packing.row_offsets(block)
                yield to_numpy(block.indptr.to(index_dtype(block.nnz)))
                yield from (offsets, np.append(packing.pack(block, offsets), packing.TAIL))
                dtypes.append(block.values.dtype)
                done += block.shape[0]
                self.report(done / matrix.shape[0] if matrix.shape[0] > done else 0)

        mapped, width = iter(self._mapped(arrays())), matrix.shape[1]
        parts = [
            Part(Packed(indptr, offsets, data, width, dtype, has_checks=True))
            for dtype, indptr, offsets, data in zip(dtypes, mapped, mapped, mapped, strict=True)
        ]
        stacked = SparseParts(parts, lossless_dtype(dtypes), index_dtype(width))
        return LazyMatrix(Field(stacked, is_view=True))

    def _mapped(self, arrays: Iterable[np.ndarray]) -> list[Tensor]:
        """Write arrays one after another into a new file, and return them as they lie there."""
        places = []
        with tempfile.NamedTemporaryFile(dir=self.folder, prefix=".jitsparse-") as file:
            for array in arrays:
                file.write(bytes(archive.ALIGNMENT - file.tell() % archive.ALIGNMENT))
                places.append((array.shape, array.dtype, file.tell()))
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            file.flush()
            whole = np.asarray(MappedFile(file))
        return [
            as_tensor(np.ndarray(shape, dtype, whole, at), "a field") for shape, dtype, at in places
        ]

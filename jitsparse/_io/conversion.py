"""Joining files into one that `load` maps, without holding their matrices in memory."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import LazyMatrix, arrays_of, trusted
from jitsparse._data import joining
from jitsparse._data.dataset import SparseDataset, table_of
from jitsparse._data.field import Field
from jitsparse._data.parts import EncodedStrings, Part, SparseParts
from jitsparse._data.table import Table
from jitsparse._io import archive, formats, npz
from jitsparse._io.contents import Contents, Options
from jitsparse._ops.structure import Csr
from jitsparse._runtime.interop import as_tensor, index_dtype, lossless_dtype
from jitsparse._runtime.mapping import MappedFile


def convert(
    inputs: Sequence[Path], output: Path, join: str, compact: bool, force: bool, options: Options
) -> None:
    """Spill each input into a temporary file, join the mapped spills, and stream that view out."""
    from tqdm import tqdm

    joining.check_join(join)
    if not inputs:
        raise ValueError("convert needs at least one input")
    archive.check_target(output)
    if output.exists() and not force:
        raise FileExistsError(f"{output} exists; pass --force, or force=True, to replace it")
    for path in inputs:
        formats.check_readable(path)  # a mistyped name should fail before hours of work

    folder, shown = output.resolve().parent, "{l_bar}{bar}| {elapsed}<{remaining}"
    with (
        tqdm(desc="reading", total=2000 * len(inputs), bar_format=shown) as bar,
        tempfile.TemporaryDirectory(
            dir=folder, prefix=".jitsparse-", ignore_cleanup_errors=True
        ) as spills,
    ):
        tables = []
        for number, path in enumerate(inputs):

            def report(share: float, done: int = number) -> None:
                bar.update(int(1000 * (done + share)) - bar.n)

            with formats.opened(path, options) as found:
                if isinstance(found, Contents):
                    found = _spilled(found, Path(spills, str(number)), report)
            tables.append(_with_codes(found))
            report(1)
        table = joining.join(tables, join, list(map(str, inputs)))
        bar.set_description("writing")
        npz.write(
            table, output, compact, force, lambda share: report(len(inputs) * share, len(inputs))
        )
        bar.update(bar.total - bar.n)


def _spilled(found: Contents, path: Path, report: Callable[[float], None]) -> SparseDataset:
    """Return a dataset whose matrix and row names lie in a new file at `path`."""
    with open(path, "w+b") as file:
        spill, blocks, done = _Spill(file), [], 0
        for block in found.blocks:
            indptr, indices, values, width = arrays_of(block)
            narrow = index_dtype(block.nnz, width)
            blocks.append(list(map(spill.add, (indptr.to(narrow), indices.to(narrow), values))))
            done += block.shape[0]
            report(done / found.shape[0] if found.shape[0] > done else 0)
        encoded = None
        if found.rows is not None and len(found.rows):
            lengths, text = EncodedStrings.encode(found.rows)
            offsets = np.concatenate([[0], lengths.cumsum()])
            encoded = [spill.add(torch.from_numpy(array)) for array in (offsets, text)]
        view = spill.map()
    parts = [Csr(view(a), view(b), view(c), found.shape[1]) for a, b, c in blocks]
    if encoded is not None:
        found.rows = EncodedStrings(*map(view, encoded))
    dtype = lossless_dtype([part.values.dtype for part in parts])
    index = lossless_dtype([part.indices.dtype for part in parts])
    stacked = SparseParts([Part(trusted(part)) for part in parts], dtype, index)
    return found.dataset(LazyMatrix(Field(stacked, is_view=True)))


def _with_codes(dataset: SparseDataset) -> Table:
    """Return a dataset's table. Labels that were saved as a list of strings become codes."""
    table = table_of(dataset)
    if list(table.fields) == [0, 1] and table.fields[1].parts.schema == "list":
        labels = table.fields[1].read()
        if all(isinstance(label, str) for label in labels):
            classes, codes = np.unique(np.array(labels, object), return_inverse=True)
            coded = Field.of(torch.from_numpy(codes), table.fields[1].names)
            return table.updated({1: coded.named(categories=classes.tolist())})
    return table


class _Spill:
    """Vectors written one after another, and then mapped."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def add(self, vector: Tensor) -> tuple[int, int, torch.dtype]:
        """Write a vector, and return where it lies."""
        self.file.write(bytes(archive.ALIGNMENT - self.file.tell() % archive.ALIGNMENT))
        start = self.file.tell()
        self.file.write(vector.view(torch.uint8).numpy().data if len(vector) else b"")
        return start, self.file.tell(), vector.dtype

    def map(self) -> Callable[[tuple[int, int, torch.dtype]], Tensor]:
        """Return a function that views a vector, given where it lies."""
        self.file.flush()
        whole: Any = np.asarray(MappedFile(self.file))

        def view(place: tuple[int, int, torch.dtype]) -> Tensor:
            start, stop, dtype = place
            if start == stop:
                return torch.empty(0, dtype=dtype)
            return as_tensor(whole[start:stop], "a spill").view(dtype)

        return view

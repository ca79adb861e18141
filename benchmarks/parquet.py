"""Parquet in, and results out a batch at a time."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import jitsparse as js
from benchmarks import footprint, peers, workloads
from benchmarks.harness import OURS, Figure, last_of, no_check, race, race_loaders

TABLE = "parquet"
ONLY_READING = "pyarrow, only reading"
HUGGING_FACE = "`datasets` in its Arrow format"
WHOLE = "jitsparse, saving the whole"
FIELDS = ["genes:counts", "row"]
BATCH_SIZE = 256
CELLS_IN_A_FILE = 20_000
N_FILES = 10
MOST_MB = 600


def run(options):
    if not peers.optional("pyarrow"):
        return
    counts = workloads.counts(int(CELLS_IN_A_FILE * options.scale))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder, packed = Path(name, "shards"), Path(name, "atlas.npz")
        _write_shards(counts, folder)
        yield _converting(options, folder, packed)
        if not options.quick:
            yield _memory_of_converting("20,000", folder / "0.parquet", Path(name, "tenth.npz"))
            yield _memory_of_converting("200,000", folder, packed)
        if peers.optional("datasets"):
            yield _epochs(options, counts, folder, packed)
        yield from _saving(options, counts, Path(name, "saved.npz"))


def _write_shards(counts, folder):
    """Write the same cells into each file, and number all rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    n_cells = counts.shape[0]
    for number in range(N_FILES):
        columns = {
            "genes": pa.ListArray.from_arrays(counts.indptr, counts.indices),
            "counts": pa.ListArray.from_arrays(counts.indptr, counts.data),
            "row": np.arange(n_cells) + number * n_cells,
        }
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", row_group_size=5000)


def _converting(options, folder, packed):
    import pyarrow.parquet as pq

    def only_read():
        for file in sorted(folder.iterdir()):
            pq.read_table(file)

    settings = {"fields": FIELDS, "n_features": 25_000, "packed": True, "force": True}
    calls = {OURS: partial(js.convert, folder, packed, **settings), ONLY_READING: only_read}
    case = "`convert` of 200,000 cells to a packed file"
    return race(options, TABLE, case, calls, {ONLY_READING: 0.5}, check=no_check)


def _memory_of_converting(n_cells, source, output):
    arguments = f"{str(source)!r}, {str(output)!r}, fields={FIELDS}, n_features=25_000"
    code = f"import jitsparse as js; js.convert({arguments}, packed=True, force=True)"
    case = f"`convert` of Parquet with {n_cells} cells: the whole process"
    return Figure("holding", case, footprint.anonymous("-c", code), "MB", at_most=MOST_MB)


class _HuggingFaceBatches:
    """Takes shuffled rows as an Arrow table, whose lists are the arrays of a CSR tensor."""

    def __init__(self, folder, width):
        import datasets

        datasets.disable_progress_bars()
        files = sorted(map(str, folder.iterdir()))
        rows = datasets.Dataset.from_parquet(files, cache_dir=str(folder.parent / "cache"))
        self.rows = rows.with_format("arrow")
        self.width = width

    def __len__(self):
        return -(-len(self.rows) // BATCH_SIZE)

    def __iter__(self):
        for rows in torch.randperm(len(self.rows)).split(BATCH_SIZE):
            table = self.rows[rows.tolist()]
            genes, counts = table["genes"].combine_chunks(), table["counts"].combine_chunks()
            arrays = genes.offsets, genes.flatten(), counts.flatten()
            tensors = [torch.from_numpy(array.to_numpy()) for array in arrays]
            x = torch.sparse_csr_tensor(*tensors, (len(rows), self.width), check_invariants=False)
            yield x, torch.from_numpy(table["row"].to_numpy())


def _epochs(options, counts, folder, packed):
    stored = js.load(packed).fields
    dataset = js.SparseDataset(stored["genes"], stored["row"])
    loaders = {
        OURS: js.SparseLoader(dataset, BATCH_SIZE, shuffle=True, layout="csr"),
        HUGGING_FACE: _HuggingFaceBatches(folder, counts.shape[1]),
    }

    def check(batch, rows):
        expected = counts[rows.numpy() % counts.shape[0]]
        assert np.array_equal(batch.to_dense(), expected.toarray())

    case = "A shuffled batch of 256 of those cells"
    return race_loaders(options, TABLE, case, loaders, check, {HUGGING_FACE: 4})


def _saving(options, counts, path):
    matrix = js.as_csr(counts)
    whole = js.concat([js.SparseDataset(matrix)] * N_FILES)
    starts = range(0, matrix.shape[0], BATCH_SIZE)
    batches = [(matrix[start : start + BATCH_SIZE],) for start in starts]

    def save_stream(n_times=N_FILES):
        js.save((batch for _ in range(n_times) for batch in batches), path, packed=True)

    def check(name, result):
        (last_row,) = last_of(js.SparseLoader(js.load(path).select([-1]), layout="dense"))
        assert np.array_equal(last_row, counts[[-1]].toarray())

    calls = {OURS: save_stream, WHOLE: partial(js.save, whole, path, packed=True)}
    case = "`save` of those cells as batches of 256, packed"
    yield race(options, TABLE, case, calls, {WHOLE: 1 / 1.4}, check=check)
    for n_times, n_cells in (1, "20,000"), (N_FILES, "200,000"):
        added = footprint.peak(partial(save_stream, n_times))
        yield Figure("holding", f"`save` of a stream of {n_cells} cells adds", added, "MB")

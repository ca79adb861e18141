"""HDF5: recognising it, and inflating its arrays on all threads, where h5py uses one."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from jitsparse._runtime.interop import import_optional

try:
    from isal.isal_zlib import decompress  # twice as fast
except ImportError:
    from zlib import decompress

#: A file or an array of h5py, which has no type annotations.
Node = Any

MOST_COMPRESSION = 10_000
SIGNATURE = b"\x89HDF"

_DEFLATE, _SHUFFLE = 1, 2  # HDF5's numbers for these filters


def has_signature(file: IO[bytes]) -> bool:
    """Look at the start, and after a user block, whose size is a power of two."""
    offset = 0
    while file.seek(offset) == offset and (head := file.read(len(SIGNATURE))):
        if head == SIGNATURE:
            return True
        offset = max(2 * offset, 512)
    return False


def open_file(path: Path) -> Node:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401 (importing it registers zstd, Blosc and others)
    return import_optional("h5py", "h5py").File(path, "r")


def check(dataset: Node) -> None:
    """Raise if an array is undecodable, or far larger than its file allows."""
    if dataset.nbytes > MOST_COMPRESSION * dataset.file.id.get_filesize():
        raise ValueError(
            f"{dataset.name} promises {dataset.nbytes:,} bytes, more than the file holds"
        )
    for code in _filters(dataset):
        if not import_optional("h5py", "h5py").h5z.filter_avail(code):
            raise ImportError(f"it is compressed with filter {code}: run `pip install hdf5plugin`")


def _filters(dataset: Node) -> list[int]:
    pipeline = dataset.id.get_create_plist()
    return [pipeline.get_filter(i)[0] for i in range(pipeline.get_nfilters())]


def read_range(vector: Node, start: int, stop: int) -> np.ndarray:
    """Return `vector[start:stop]`."""
    filters = _filters(vector)
    is_plain = vector.id.get_type() == import_optional("h5py", "h5py").h5t.py_create(vector.dtype)
    if filters not in ([_DEFLATE], [_SHUFFLE, _DEFLATE]) or not is_plain:
        return vector[start:stop]
    (chunk_length,) = vector.chunks
    itemsize = vector.dtype.itemsize
    out = np.empty(stop - start, vector.dtype)

    def inflate(chunk_start: int) -> None:
        low = max(chunk_start, start)
        high = min(chunk_start + chunk_length, stop)
        target = out[low - start : high - start]
        try:
            skipped_filters, data = vector.id.read_direct_chunk((chunk_start,))
        except (OSError, RuntimeError):  # a chunk that was never written holds the fill value
            skipped_filters = True
        if skipped_filters:
            target[:] = vector[low:high]
            return
        raw = np.frombuffer(decompress(data, bufsize=chunk_length * itemsize), np.uint8)
        if _SHUFFLE in filters:  # it put the first bytes of all items first, and so on
            items = raw.reshape(itemsize, chunk_length).T
        else:
            items = raw.reshape(chunk_length, itemsize)
        target_bytes = target.view(np.uint8).reshape(-1, itemsize)
        target_bytes[:] = items[low - chunk_start : high - chunk_start]

    chunk_starts = range(start - start % chunk_length, stop, chunk_length)
    n_threads = torch.get_num_threads()

    def inflate_share(thread: int) -> None:
        for chunk_start in chunk_starts[thread::n_threads]:
            inflate(chunk_start)

    with ThreadPoolExecutor(n_threads) as threads:
        list(threads.map(inflate_share, range(n_threads)))
    return out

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

MOST_COMPRESSION = 10_000
SIGNATURE = b"\x89HDF"

_DEFLATE, _SHUFFLE = 1, 2  # HDF5's numbers for these filters


def has_signature(file: IO[bytes]) -> bool:
    """Look at the start, and after a user block, whose size is a power of two."""
    offset = 0
    while file.seek(offset) == offset and (found := file.read(len(SIGNATURE))):
        if found == SIGNATURE:
            return True
        offset = max(2 * offset, 512)
    return False


def open_file(path: Path) -> Any:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401 (importing it registers zstd, Blosc and others)
    return import_optional("h5py", "h5py").File(path, "r")


def check(dataset: Any) -> None:
    """Raise if an array is undecodable, or far larger than its file allows."""
    if dataset.nbytes > MOST_COMPRESSION * dataset.file.id.get_filesize():
        raise ValueError(
            f"{dataset.name} promises {dataset.nbytes:,} bytes, more than the file holds"
        )
    for code in _filters(dataset):
        if not import_optional("h5py", "h5py").h5z.filter_avail(code):
            raise ImportError(f"it is compressed with filter {code}: run `pip install hdf5plugin`")


def _filters(dataset: Any) -> list[int]:
    pipeline = dataset.id.get_create_plist()
    return [pipeline.get_filter(i)[0] for i in range(pipeline.get_nfilters())]


def read_range(vector: Any, start: int, stop: int) -> np.ndarray:
    """Return `vector[start:stop]`."""
    filters = _filters(vector)
    is_plain = vector.id.get_type() == import_optional("h5py", "h5py").h5t.py_create(vector.dtype)
    if filters not in ([_DEFLATE], [_SHUFFLE, _DEFLATE]) or not is_plain:
        return vector[start:stop]
    (size,), itemsize = vector.chunks, vector.dtype.itemsize
    out = np.empty(stop - start, vector.dtype)

    def inflate(first: int) -> None:
        low, high = max(first, start), min(first + size, stop)
        try:
            skipped, data = vector.id.read_direct_chunk((first,))
        except (OSError, RuntimeError):  # a chunk that was never written holds the fill value
            skipped = True
        if skipped:
            out[low - start : high - start] = vector[low:high]
            return
        raw = np.frombuffer(decompress(data, bufsize=size * itemsize), np.uint8)
        items = (
            raw.reshape(itemsize, size).T if _SHUFFLE in filters else raw.reshape(size, itemsize)
        )
        target = out[low - start : high - start].view(np.uint8).reshape(-1, itemsize)
        target[:] = items[low - first : high - first]

    firsts, count = range(start - start % size, stop, size), torch.get_num_threads()
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(lambda own: list(map(inflate, firsts[own::count])), range(count)))
    return out

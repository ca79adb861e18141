"""What `.h5ad` and 10x `.h5` files share."""

import contextlib
from pathlib import Path
from typing import Any

from jitsparse._runtime.interop import optional

MOST_COMPRESSION = 10_000


def open_file(path: Path) -> Any:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401 (importing it registers zstd, Blosc and others)
    return optional("h5py", "h5py").File(path, "r")


def checked(dataset: Any) -> Any:
    """Return an array, unless it is in HDF5 and undecodable or far larger than its file allows."""
    if not hasattr(dataset, "file"):
        return dataset
    if dataset.nbytes > MOST_COMPRESSION * dataset.file.id.get_filesize():
        raise ValueError(
            f"{dataset.name} promises {dataset.nbytes:,} bytes, more than the file holds"
        )
    pipeline = dataset.id.get_create_plist()
    for code, *_ in map(pipeline.get_filter, range(pipeline.get_nfilters())):
        if not optional("h5py", "h5py").h5z.filter_avail(code):
            raise ImportError(f"it is compressed with filter {code}: run `pip install hdf5plugin`")
    return dataset

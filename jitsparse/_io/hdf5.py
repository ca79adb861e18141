"""What `.h5ad` and 10x `.h5` files share: matrices in HDF5."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from jitsparse._csr import CSRMatrix, as_csr
from jitsparse._csr.convert import from_compressed
from jitsparse._ops import structure
from jitsparse._runtime.interop import index_type

MOST_COMPRESSION = 10_000
DENSE_BLOCK = 1 << 22  # elements


def checked(dataset: Any) -> Any:
    """Return a dataset, unless it claims far more data than its file could hold."""
    if dataset.nbytes > MOST_COMPRESSION * dataset.file.id.get_filesize():
        raise ValueError(
            f"{dataset.name} promises {dataset.nbytes:,} bytes, more than the file holds"
        )
    return dataset


def sparse_blocks(
    group: Any, shape: tuple[int, int], format: str, block_entries: int | None
) -> Iterator[CSRMatrix]:
    """Read a group of `indptr`, `indices` and `data`. Only CSR can come in several blocks."""
    indptr, indices, data = (checked(group[name]) for name in ("indptr", "indices", "data"))
    if indices.shape != data.shape:
        raise ValueError(f"{group.name} has {len(indices)} indices but {len(data)} values")
    indptr = indptr[()].astype(np.int64, casting="same_kind")
    structure.check_indptr(torch.from_numpy(indptr), shape[format == "csc"], len(data))
    indptr = indptr.astype(index_type(len(data)))
    if format == "csc" or block_entries is None or not len(data):
        yield from_compressed(indptr, indices[()], data[()], shape, format)
        return
    cuts = np.searchsorted(indptr, np.arange(block_entries, len(data), block_entries))
    for first, last in itertools.pairwise(np.unique([0, *cuts, shape[0]]).tolist()):
        bounds = indptr[first : last + 1]
        entries = slice(bounds[0], bounds[-1])
        arrays = bounds - bounds[0], indices[entries], data[entries]
        yield from_compressed(*arrays, (last - first, shape[1]))


def dense_blocks(dataset: Any) -> Iterator[CSRMatrix]:
    """Read a dense matrix a few rows at a time, so that its zeros never fill the memory."""
    n_rows, n_columns = checked(dataset).shape
    step = max(DENSE_BLOCK // max(n_columns, 1), 1)
    return (as_csr(dataset[first : first + step]) for first in range(0, max(n_rows, 1), step))

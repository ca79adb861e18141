"""How matrices and mapped files pickle.

A pickled matrix holds its values. Within a dataset, or on its way to another process, what lies in
a mapped file travels as its place there.
"""

from pathlib import Path

import torch

from jitsparse._csr import (
    CSRMatrix,
    LazyMatrix,
    arrays_of,
    borrowing_of,
    unread_arrays_of,
    wrap_borrowed,
)
from jitsparse._csr.sources import Computed
from jitsparse._io.archive import Reader
from jitsparse._io.contents import naming
from jitsparse._ops.structure import Csr
from jitsparse._pickling.formats import Format, State, by_attributes, by_fields
from jitsparse._runtime import mapping
from jitsparse._runtime.arguments import as_integer
from jitsparse._runtime.dtypes import check_dtype
from jitsparse._runtime.verifying import raise_changed


def describe_values(matrix: CSRMatrix) -> State:
    """Describe a matrix by its entries, wherever those lie."""
    read_only, file = borrowing_of(matrix)
    if file is not None:
        matrix, read_only = matrix.clone(), False
    *arrays, n_columns = arrays_of(matrix)
    packed = [*map(mapping.pack_values, arrays), n_columns]
    return {"arrays": packed, "read_only": read_only, "file": None}


def describe_places(matrix: CSRMatrix) -> State:
    """Describe a matrix that has arrays by their places, if a file holds them."""
    read_only, file = borrowing_of(matrix)
    arrays = [mapping.pack(array) for array in unread_arrays_of(matrix)]
    return {"arrays": arrays, "read_only": read_only, "file": file}


def build_matrix(arrays: list, read_only: bool, file: str | None) -> CSRMatrix:
    """Rebuild a matrix. `torch.load` allows this for any file, so nothing is taken on trust."""
    matrix = Csr(*map(mapping.unpack, arrays))
    _check_arrays(matrix)
    is_from_worker = matrix.values.is_cpu and matrix.values.is_shared()
    is_checked_when_read = read_only and bool(file)
    if not (is_from_worker or is_checked_when_read):
        matrix.verify()
    matrix = matrix._replace(n_columns=as_integer(matrix.n_columns, "the width", 0))
    return wrap_borrowed(matrix, read_only=read_only, file=file)


def _check_arrays(matrix: Csr) -> None:
    """Raise unless the arrays have the types and sizes on which the kernels rely."""
    indptr, indices, values, _ = matrix
    check_dtype(values.dtype, "the matrix's dtype")
    are_vectors = all(
        array.ndim == 1 and array.is_contiguous() and array.device == values.device
        for array in (indptr, indices, values)
    )
    are_integers = {indptr.dtype, indices.dtype} <= {torch.int32, torch.int64}
    if not (are_vectors and are_integers and len(indptr) and len(values) == len(indices)):
        raise ValueError("the stored arrays are not those of a CSRMatrix")


def _describe_file(file: mapping.MappedFile) -> State:
    assert file.verifier is not None
    return {"path": file.path, "fingerprint": file.verifier.fingerprint}


def _build_file(state: State) -> mapping.MappedFile:
    if "known_stamp" in state:  # version 2
        return map_by_stamp(state["path"], state["known_stamp"])
    file = _map(state["path"])
    if _describe_file(file)["fingerprint"] != state["fingerprint"]:
        raise_changed(state["path"])
    return file


def map_by_stamp(path: Path, stamp: tuple[int, int], *_: object) -> mapping.MappedFile:
    """Map a file that a pickle up to release 0.4 knows by its size and its time."""
    check_stamp(path, stamp)
    return _map(path)


def check_stamp(path: Path, stamp: tuple[int, int]) -> None:
    status = path.stat()
    if (status.st_size, status.st_mtime_ns) != stamp:
        raise_changed(path)


def _map(path: Path) -> mapping.MappedFile:
    with naming(path), open(path, "rb") as file:
        return Reader(file).mapped_file


FORMATS = {
    "matrix": Format(CSRMatrix, describe_values, lambda state: build_matrix(**state)),
    "lazy matrix": Format(
        LazyMatrix, lambda matrix: {"source": matrix.source}, lambda state: LazyMatrix(**state)
    ),
    "computed rows": by_attributes(Computed),
    "mapped file": Format(mapping.MappedFile, _describe_file, _build_file),
    "mapped tensor": by_fields(mapping.Region),
}

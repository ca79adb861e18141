"""How matrices pickle. What lies in a mapped file travels as its place there."""

import torch

from jitsparse._csr import CSRMatrix, LazyMatrix, borrowing_of, unread_arrays_of, wrap_borrowed
from jitsparse._csr.sources import Computed
from jitsparse._ops.structure import Csr
from jitsparse._pickling.formats import Format, State, by_attributes, by_fields
from jitsparse._runtime import mapping
from jitsparse._runtime.arguments import as_integer
from jitsparse._runtime.dtypes import check_dtype


def describe_matrix(matrix: CSRMatrix) -> State:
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
    checksums = [tuple(checksum) for checksum in file.unverified]
    return {"path": file.path, "known_stamp": file.stamp, "checksums": checksums}


FORMATS = {
    "matrix": Format(CSRMatrix, describe_matrix, lambda state: build_matrix(**state)),
    "lazy matrix": Format(
        LazyMatrix, lambda matrix: {"source": matrix.source}, lambda state: LazyMatrix(**state)
    ),
    "computed rows": by_attributes(Computed),
    "mapped file": Format(
        mapping.MappedFile, _describe_file, lambda state: mapping.map_again(**state)
    ),
    "mapped tensor": by_fields(mapping.Region),
}

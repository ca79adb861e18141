"""A reader for each kind of field. It takes rows from the field's chunks."""

from jitsparse._csr import CSRMatrix
from jitsparse._csr.sources import Computed
from jitsparse._data.readers.base import Chunk, ChunkData, FieldReader
from jitsparse._data.readers.computed import ComputedReader
from jitsparse._data.readers.dense import DenseReader
from jitsparse._data.readers.lists import EncodedStrings, ListReader
from jitsparse._data.readers.sparse import SparseReader

__all__ = [
    "Chunk",
    "ComputedReader",
    "DenseReader",
    "EncodedStrings",
    "FieldReader",
    "ListReader",
    "SparseReader",
    "reader_of",
]


def reader_of(data: ChunkData) -> FieldReader:
    """Return what reads one matrix, array or list."""
    if isinstance(data, CSRMatrix):
        return SparseReader([Chunk(data)])
    if isinstance(data, Computed):
        return ComputedReader([Chunk(data)])
    if isinstance(data, list | EncodedStrings):
        return ListReader([Chunk(data)])
    return DenseReader([Chunk(data)])

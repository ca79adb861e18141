"""The kinds of field. Each reads rows from one or more parts that stand one above another."""

from jitsparse._csr import CSRMatrix
from jitsparse._csr.sources import Computed
from jitsparse._data.parts.base import Part, PartData, Parts
from jitsparse._data.parts.computed import ComputedParts
from jitsparse._data.parts.dense import DenseParts
from jitsparse._data.parts.lists import EncodedStrings, ListParts
from jitsparse._data.parts.sparse import SparseParts

__all__ = [
    "ComputedParts",
    "DenseParts",
    "EncodedStrings",
    "ListParts",
    "Part",
    "Parts",
    "SparseParts",
    "parts_of",
]


def parts_of(data: PartData) -> Parts:
    """Return what reads one matrix, array or list."""
    if isinstance(data, CSRMatrix):
        return SparseParts([Part(data)])
    if isinstance(data, Computed):
        return ComputedParts([Part(data)])
    if isinstance(data, list | EncodedStrings):
        return ListParts([Part(data)])
    return DenseParts([Part(data)])

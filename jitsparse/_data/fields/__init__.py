"""The kinds of field. Each reads rows from one or more parts that stand one above another."""

from jitsparse._csr import CSRMatrix, arrays_of
from jitsparse._data.fields.base import Field, ListField
from jitsparse._data.fields.dense import DenseField
from jitsparse._data.fields.selected import SelectedField, join_fields, select_fields, unselected
from jitsparse._data.fields.sparse import SparseField
from jitsparse._data.sources import Stored
from jitsparse._runtime.interop import as_tensor

__all__ = [
    "DenseField",
    "Field",
    "ListField",
    "SelectedField",
    "SparseField",
    "field_of",
    "join_fields",
    "select_fields",
    "unselected",
]


def field_of(stored: Stored) -> Field:
    """Return the field that reads one matrix, array or list."""
    if isinstance(stored, CSRMatrix):
        return SparseField([arrays_of(stored)])
    if isinstance(stored, list):
        return ListField([stored])
    return DenseField([as_tensor(stored, "a field")])

"""Pickles as a file format: they name `restore` and a version, and never a private class.

Importing this package tells `pickle` and `copy` how to treat each private class. Nothing else in
jitsparse imports it, so it may know all the others.
"""

import copyreg
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from jitsparse._csr import CSRMatrix, LazyMatrix
from jitsparse._pickling import matrices, old_names, records, tables
from jitsparse._pickling.formats import Format, State

VERSION = 3

#: The formats by their names in pickles. A name, and the keys of its state, must never change.
FORMATS: dict[str, Format] = matrices.FORMATS | tables.FORMATS | records.FORMATS


def restore(version: int, kind: str, state: State) -> Any:
    """Return the object that `state` describes. Pickles name this function, so it cannot move."""
    if version > VERSION or kind not in FORMATS:
        raise ValueError(
            f"the {kind} was pickled in version {version} by a later release; upgrade jitsparse"
        )
    return FORMATS[kind].build(state)


def _restore_weights(version: int, kind: str, state: State) -> CSRMatrix:
    """Stand in for `restore` where `torch.load` does not trust a file. Only matrices are safe."""
    if kind != "matrix":
        raise ValueError(f"the file holds a {kind}; if you trust it, pass weights_only=False")
    return restore(version, kind, state)


_KINDS = {format.cls: kind for kind, format in FORMATS.items()}


def _reduce(item: object) -> tuple:
    kind = "matrix" if isinstance(item, CSRMatrix) else _KINDS[type(item)]
    return restore, (VERSION, kind, FORMATS[kind].describe(item))


def _reduce_for_a_worker(matrix: CSRMatrix) -> tuple:
    """Send another process the place of a mapped matrix, so that the two share its pages."""
    if not isinstance(matrix, LazyMatrix):
        return restore, (VERSION, "matrix", matrices.describe_places(matrix))
    if matrix.source.is_mapped:
        return restore, (VERSION, "lazy matrix", FORMATS["lazy matrix"].describe(matrix))
    return _reduce(matrix)  # its source may hold far more than it shows


for _cls in _KINDS:
    copyreg.pickle(_cls, _reduce)
for _cls in CSRMatrix, LazyMatrix:
    ForkingPickler.register(_cls, _reduce_for_a_worker)
torch.serialization.add_safe_globals([(_restore_weights, f"{__name__}.restore")])
old_names.install()

"""Pickles as a file format: they name `restore` and a version, and never a private class.

Importing this package tells `pickle` and `copy` how to treat each private class. Nothing else in
jitsparse imports it, so it may know all the others.
"""

import copyreg
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import torch

from jitsparse._csr import CSRMatrix, LazyMatrix
from jitsparse._loader.loader import SparseLoader
from jitsparse._pickling import instances, loaders, matrices, old_names, records, tables, upgrades
from jitsparse._pickling.formats import Format, State

VERSION = 3

#: The formats by their names in pickles. A name, and the keys of its state, must never change.
FORMATS: dict[str, Format] = matrices.FORMATS | tables.FORMATS | records.FORMATS | loaders.FORMATS


def restore(version: int, kind: str, state: State) -> Any:
    """Return the object that `state` describes. Pickles name this function, so it cannot move."""
    if kind == "instance":
        return instances.empty(state["class"])
    if version == 2 and kind in upgrades.LOADER_KINDS:
        return SimpleNamespace(**state)
    if version > VERSION or kind not in FORMATS:
        raise ValueError(
            f"the {kind} was pickled in version {version} by a later release; upgrade jitsparse"
        )
    return FORMATS[kind].build(state)


def _restore_weights(version: int, kind: str, state: State) -> object:
    """Stand in for `restore` where `torch.load` does not trust a file.

    A matrix is safe, and so is an empty instance, which torch fills only if its class is allowed.
    """
    if kind not in ("matrix", "instance"):
        raise ValueError(f"the file holds a {kind}; if you trust it, pass weights_only=False")
    return restore(version, kind, state)


_KINDS = {format.cls: kind for kind, format in FORMATS.items()}


def _reduce(item: object) -> tuple:
    kind = "matrix" if isinstance(item, CSRMatrix) else _KINDS[type(item)]
    return restore, (VERSION, kind, FORMATS[kind].describe(item))


def _reduce_instance(item: object) -> tuple:
    """Name an instance's class as users do, and not by the private module that defines it."""
    return restore, (VERSION, "instance", {"class": type(item).__name__}), item.__getstate__()


def _reduce_for_a_worker(matrix: CSRMatrix) -> tuple:
    """Send another process the place of a mapped matrix, so that the two share its pages."""
    if not isinstance(matrix, LazyMatrix):
        return restore, (VERSION, "matrix", matrices.describe_places(matrix))
    if matrix.source.is_mapped:
        return restore, (VERSION, "lazy matrix", FORMATS["lazy matrix"].describe(matrix))
    return _reduce(matrix)  # its source may hold far more than it shows


for _cls in _KINDS:
    copyreg.pickle(_cls, _reduce)
for _cls in instances.CLASSES.values():
    copyreg.pickle(_cls, _reduce_instance)
SparseLoader.__getstate__ = loaders.describe_loader  # type: ignore[assignment,method-assign]
for _cls in CSRMatrix, LazyMatrix:
    ForkingPickler.register(_cls, _reduce_for_a_worker)
torch.serialization.add_safe_globals([(_restore_weights, f"{__name__}.restore")])
old_names.install()

"""The public classes whose instances pickle as their public name and their state."""

from jitsparse._data.combinations import CombinationsDataset
from jitsparse._data.dataset import SparseDataset
from jitsparse._loader.collate import SparseCollate
from jitsparse._loader.loader import SparseLoader
from jitsparse._nn import SparseAdam, SparseEmbeddingBag, SparseLinear

CLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        CombinationsDataset,
        SparseAdam,
        SparseCollate,
        SparseDataset,
        SparseEmbeddingBag,
        SparseLinear,
        SparseLoader,
    )
}


def empty(name: str) -> object:
    """Return an instance that `pickle` is about to fill."""
    if name not in CLASSES:
        raise ValueError(f"the {name} was pickled by a later release; upgrade jitsparse")
    return object.__new__(CLASSES[name])

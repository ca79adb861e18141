"""Sparse data from files to a trained PyTorch model, without going dense."""

import importlib.metadata

from jitsparse import _pickling, losses  # noqa: F401 (importing _pickling registers its formats)
from jitsparse._config import show_config
from jitsparse._csr import CSRMatrix, as_csr, matmul, matmul_topk, sampled_matmul, select_rows, topk
from jitsparse._data.combinations import CombinationsDataset
from jitsparse._data.dataset import SparseDataset, concat
from jitsparse._io import convert, from_anndata, from_arrow, load, save
from jitsparse._loader.collate import SparseCollate
from jitsparse._loader.loader import SparseLoader
from jitsparse._nn import SparseAdam, SparseEmbeddingBag, SparseLinear, clip_grad_norm_
from jitsparse._ops.combinations import (
    combinations,
    iter_combinations,
    rank_combinations,
    unrank_combinations,
)
from jitsparse._ops.unique import unique

try:
    __version__ = importlib.metadata.version("jitsparse")
except importlib.metadata.PackageNotFoundError:  # it runs from a clone that was never installed
    __version__ = "unknown"

__all__ = [
    "CSRMatrix",
    "CombinationsDataset",
    "SparseAdam",
    "SparseCollate",
    "SparseDataset",
    "SparseEmbeddingBag",
    "SparseLinear",
    "SparseLoader",
    "as_csr",
    "clip_grad_norm_",
    "combinations",
    "concat",
    "convert",
    "from_anndata",
    "from_arrow",
    "iter_combinations",
    "load",
    "losses",
    "matmul",
    "matmul_topk",
    "rank_combinations",
    "sampled_matmul",
    "save",
    "select_rows",
    "show_config",
    "topk",
    "unique",
    "unrank_combinations",
]

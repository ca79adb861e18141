"""A user's script, which test_structure.py gives to mypy. It is never run."""

from collections.abc import Sequence
from typing import assert_type

import numpy as np
import torch
from torch import Tensor

import jitsparse as js


def results_have_their_true_types(matrix: js.CSRMatrix, dense: Tensor) -> None:
    assert_type(js.as_csr(np.eye(3)), js.CSRMatrix)
    assert_type(matrix[0], js.CSRMatrix)
    assert_type(matrix[[0, 2]], js.CSRMatrix)
    assert_type(matrix[:, [0, 2]], js.CSRMatrix)
    assert_type(matrix[0, 1], Tensor)
    assert_type(matrix[[0, 1], [1, 2]], Tensor)
    assert_type(matrix > 0, js.CSRMatrix)
    assert_type((matrix * 2).log1p(), js.CSRMatrix)
    assert_type(matrix @ dense, Tensor)
    assert_type(matrix.sum(1), Tensor)
    assert_type(js.select_rows(matrix, [0]), Tensor)
    assert_type(js.select_rows(matrix, [0], layout="matrix"), js.CSRMatrix)
    assert_type(js.unique(dense), Tensor)
    assert_type(js.SparseLinear(3, 2).forward(matrix), Tensor)
    assert_type(js.losses.cross_entropy(dense, matrix), Tensor)

    dataset = js.SparseDataset(matrix, np.arange(3), ["a", "b", "c"])
    assert_type(dataset.select([0], ["CD4"]), js.SparseDataset)
    assert_type(dataset.row_names, Sequence[str] | None)
    js.SparseDataset({"X": matrix, "y": [1, 2, 3]})
    js.SparseLoader(dataset, 2, layout=torch.sparse_csr, weights=[1, 2, 3], num_workers=2)
    js.convert({"a": "a.h5ad"}, "all.npz", join="outer", labels="type")


def mistakes_are_caught(matrix: js.CSRMatrix, dataset: js.SparseDataset, dense: Tensor) -> None:
    js.SparseLoader(dataset, layout="matirx")  # mistake
    js.select_rows(matrix, [0], layout="sparse")  # mistake
    js.convert("a.h5ad", "a.npz", lables="type")  # mistake
    js.concat([dataset], join="left")  # mistake
    js.matmul(matrix, dense, reduce="max")  # mistake
    js.losses.cross_entropy(dense, matrix, reduction="avg")  # mistake
    matrix.toarray()  # mistake
    len(matrix)  # mistake

"""The check that rows are canonical, which compares columns in vectors and in blocks of rows."""

import numpy as np
import pytest
import torch

from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import BLOCK_ROWS

N_COLUMNS = 50


def is_canonical_by_numpy(indptr, indices):
    rows = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
    is_in_range = ((indices >= 0) & (indices < N_COLUMNS)).all()
    return is_in_range and (np.diff(rows * N_COLUMNS + indices) > 0).all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint16], ids=str)
def test_a_wrong_column_is_noticed_at_every_entry(dtype):
    rng = np.random.default_rng(0)
    lengths = rng.choice([0, 1, 2, 5, 20], 2 * BLOCK_ROWS + 3, p=[0.3, 0.3, 0.2, 0.15, 0.05])
    indptr = np.cumsum([0, *lengths])
    sound = np.concatenate([np.sort(rng.permutation(N_COLUMNS)[:length]) for length in lengths])
    values = torch.ones(len(sound))

    for entry in range(len(sound)):
        for column in -1, N_COLUMNS, sound[entry - 1], sound[entry]:
            indices = sound.copy()
            indices[entry] = column
            matrix = Csr(torch.tensor(indptr), torch.tensor(indices).to(dtype), values, N_COLUMNS)
            assert matrix.is_canonical() == is_canonical_by_numpy(indptr, indices), (entry, column)

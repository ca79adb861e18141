"""Size may choose how a call runs, but never what it returns or refuses.

Random programs run twice: with every threshold at zero, as if all were large, and at infinity.
"""

import importlib
import pickle

import numpy as np
import pytest
import torch

import jitsparse as js
from tests.support import random_csr

INFINITY = 1 << 50
#: By module, the names of its thresholds. Zero stands for the least value that each can have.
THRESHOLDS = {
    "_csr.lazy": {"KEPT": 0},
    "_csr.dense_ranking": {"BLOCK": 0, "COLUMNS_PER_PLACE": 1},
    "_csr.sources": {"LARGE": 0},
    "_csr.sparse_products": {"WINDOW": 1},
    "_data.field": {"BLOCK_BYTES": 1, "BLOCK_ROWS": 1},
    "_loader.iterator": {"RUN_BYTES": 0},
    "_ops.columns.batches": {"LARGEST_TABLE": 0},
    "_ops.columns.choice": {"LARGEST_TABLE": 0},
    "_ops.picking.topk": {"FEW": 0},
    "_ops.rows": {"LAUNCH_BYTES": 0},
    "_ops.sparse_product.cpu": {"MOST_TERMS_AT_ONCE": 0, "ALWAYS_NARROW_ENOUGH": 0},
    "_runtime.cpu": {"GRAIN": 1},
    "_runtime.memory": {"CACHED": 0, "LARGE": 0, "RECYCLED": 1, "RECYCLED_TENSOR": 0},
    "_runtime.verifying": {"PIECE": 512, "SHARE": 512},
}
N_ROWS, WIDTH = 12, 9


class Program:
    """Random steps on some datasets and matrices. Whole numbers keep all their sums exact."""

    def __init__(self, seed, folder):
        self.rng = np.random.default_rng(seed)
        self.folder = folder
        self.files = []
        self.datasets = []
        self.matrices = []
        self.gradients = []
        for number in range(2):
            source = random_csr(seed + number, N_ROWS, WIDTH)
            source.data %= 5
            self.datasets.append(js.SparseDataset(source, np.arange(N_ROWS)))
            self.matrices.append(self.datasets[-1].fields[0])

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def select(self):
        dataset = self.pick(self.datasets)
        rows = self.rng.integers(0, len(dataset), N_ROWS)
        columns = self.pick([None, self.rng.permutation(WIDTH)])
        self.datasets.append(dataset.select(rows, columns))

    def join(self):
        joined = js.concat([self.pick(self.datasets), self.pick(self.datasets)])
        self.datasets.append(joined.select(slice(None, None, 2)))

    def take_field(self):
        self.matrices.append(self.pick(self.datasets).fields[0])

    def make_dataset(self):
        self.datasets.append(js.SparseDataset(self.pick(self.matrices), np.arange(N_ROWS)))

    def compute(self):
        matrix = self.pick(self.matrices)
        factors = torch.tensor(self.rng.integers(-2, 3, (N_ROWS, 1))).float()
        operations = [
            lambda: matrix * factors,
            lambda: matrix * factors.expand(matrix.shape),
            lambda: matrix * torch.ones(WIDTH + 1),
            lambda: (matrix > 1).float(),
            lambda: matrix < 1,
            lambda: matrix.clamp(max=2),
            lambda: matrix + self.pick(self.matrices),
            matrix.neg,
        ]
        result = self.pick(operations)()
        factors.zero_()
        self.matrices.append(result)

    def write(self):
        matrix = self.pick(self.datasets).fields[0]
        other = self.pick(self.matrices)[:]
        writes = [
            lambda: matrix.values.neg_(),
            lambda: matrix.values[:3].numpy().fill(1),
            lambda: matrix.copy_(other),
            lambda: matrix.copy_(matrix[::-1]),
        ]
        self.pick(writes)()

    def save_and_load(self):
        path = self.folder / f"{len(self.files)}.npz"
        storage = self.pick([{}, {"compact": True}, {"packed": True}])
        js.save(self.pick(self.datasets), path, **storage)
        self.files.append(path)
        self.datasets.append(js.load(path))

    def pickle(self):
        self.matrices.append(pickle.loads(pickle.dumps(self.pick(self.matrices))))

    def multiply(self):
        weight = torch.ones(WIDTH, 2, requires_grad=True)
        view = self.pick(self.datasets).select(slice(None)).fields[0]
        self.gradients.append(((view @ weight).sum(), weight))

    def go_backward(self):
        if self.gradients:
            return torch.autograd.grad(*self.gradients.pop())[0].tolist()

    def read_batches(self):
        loader = js.SparseLoader(self.pick(self.datasets), 5, shuffle=True, layout="dense", seed=0)
        return [field.tolist() for batch in loader for field in batch]

    def read_matrix(self):
        matrix, other = self.pick(self.matrices), self.pick(self.matrices)
        results = [
            matrix[:, ::2].to_dense(),
            matrix.sum(0),
            (other[:].T @ matrix).to_dense(),
            js.matmul_topk(matrix, torch.eye(WIDTH), 3).indices,
        ]
        return [result.tolist() for result in results]

    def run(self):
        """Return the result or the error of each step, and then all matrices."""
        steps = [step for name, step in vars(Program).items() if name not in NOT_STEPS]
        outcomes = []
        for _ in range(40):
            step = self.pick(steps)
            try:
                outcomes.append((step.__name__, step(self)))
            except (TypeError, ValueError, RuntimeError) as error:
                outcomes.append((step.__name__, type(error), str(error)))
        return outcomes, [matrix[:].to_dense().tolist() for matrix in self.matrices]


NOT_STEPS = {"pick", "run"} | {name for name in vars(Program) if name.startswith("__")}


@pytest.mark.filterwarnings("ignore:this reads all of a lazy matrix")
@pytest.mark.parametrize("seed", range(40))
def test_a_program_means_the_same_at_every_size(seed, tmp_path, monkeypatch):
    outcomes = []
    for is_large in True, False:
        for module, thresholds in THRESHOLDS.items():
            for name, least in thresholds.items():
                value = least if is_large else INFINITY
                monkeypatch.setattr(importlib.import_module(f"jitsparse.{module}"), name, value)
        folder = tmp_path / str(is_large)
        folder.mkdir()
        outcomes.append(Program(seed, folder).run())
    assert outcomes[0] == outcomes[1]

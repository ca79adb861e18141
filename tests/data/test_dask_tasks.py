"""What the tasks of `to_anndata(lazy=True)` carry to a worker."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import jitsparse as js
from jitsparse._data import exporting

pytest.importorskip("anndata")
pytest.importorskip("dask.array")

X = sp.random_array((4000, 200), density=0.25, format="csr", dtype=np.float32, rng=0)
BLOCK_BYTES = X.nnz * 8 // 16
ROWS = np.random.default_rng(0).permutation(4000)


@pytest.fixture(params=["memory", "shuffled view", "computed", "mapped", "packed", "both"])
def case(request, tmp_path, monkeypatch):
    """Return a dataset, the matrix that it shows, and the most bytes that a task may take."""
    monkeypatch.setattr(exporting, "DASK_BLOCK_BYTES", BLOCK_BYTES)
    dataset = js.SparseDataset(X)
    dataset.column_names = [f"gene {number}" for number in range(200)]
    js.save(dataset, tmp_path / "x.npz", packed=request.param == "packed")
    mapped = js.load(tmp_path / "x.npz")
    view = dataset.select(ROWS)
    return {
        "memory": (dataset, X, 1.2 * BLOCK_BYTES),
        "shuffled view": (view, X[ROWS], 1.2 * BLOCK_BYTES),
        "computed": (js.SparseDataset(view.fields[0] * 2), X[ROWS] * 2, 1.2 * BLOCK_BYTES),
        "mapped": (mapped.select(ROWS), X[ROWS], 5000),
        "packed": (mapped, X, 5000),
        "both": (js.concat([mapped, dataset]), sp.vstack([X, X]), 1.2 * BLOCK_BYTES),
    }[request.param]


def test_a_task_carries_only_its_block_or_a_path(case):
    dataset, expected, most_bytes = case
    tasks = dict(dataset.to_anndata(lazy=True).X.dask).values()
    pickles = [pickle.dumps(function) for (function,) in tasks]
    assert max(map(len, pickles)) < most_bytes
    blocks = [pickle.loads(stored)() for stored in pickles]
    assert (sp.vstack(blocks) != expected).nnz == 0


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.mark.slow
@pytest.mark.parametrize("case", ["memory", "packed"], indirect=True)
def test_a_cluster_of_two_processes_computes_the_matrix(case, client):
    dataset, expected, _ = case
    computed = client.compute(dataset.to_anndata(lazy=True).X).result()
    assert (computed != expected).nnz == 0

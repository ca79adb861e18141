"""The examples that run on scanpy and scvi-tools. `make test-scverse` installs those."""

import importlib.util
import re

import pytest

from tests.support import DATA, needs_data, run

pytestmark = [pytest.mark.scverse, pytest.mark.slow, needs_data]

PBMC = DATA / "pbmc_two_batches.h5ad"


def needs(package):
    is_missing = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(is_missing, reason=f"needs {package}; run `make test-scverse`")


@needs("scanpy")
def test_scanpy_on_a_packed_file_agrees_with_scanpy_in_memory():
    printed = run("examples/scanpy_pipeline.py", PBMC)
    assert "500 of 500" in printed
    assert float(re.search(r"PCA in memory: (\S+)", printed)[1]) < 0.01


@needs("scvi")
@pytest.mark.parametrize("batches", [["b", "a"], [7, 3], [True, False]], ids=str)
def test_scvi_trains_as_well_from_sparse_batches_and_has_the_same_results(batches, tmp_path):
    import anndata

    adata = anndata.read_h5ad(PBMC)
    adata.obs["batch"] = [batches[code] for code in adata.obs["batch"].factorize()[0]]
    adata.write_h5ad(tmp_path / "cells.h5ad")
    options = "--batch=batch", "--epochs=4", f"--output={tmp_path}"
    printed = run("examples/scvi_training.py", tmp_path / "cells.h5ad", *options)
    assert float(re.search(r"differ by (\S+)", printed)[1]) < 1e-3
    our_elbo, stock_elbo = map(float, re.findall(r"cells a second, ELBO (\S+)", printed))
    our_loss, stock_loss = map(float, re.findall(r"loss .*: (\S+)", printed))
    assert our_elbo == pytest.approx(stock_elbo, rel=0.02)
    assert our_loss == pytest.approx(stock_loss, rel=1e-4)

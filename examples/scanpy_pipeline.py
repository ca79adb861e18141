"""Take counts through scanpy's QC, normalising, variable genes and PCA, without loading them.

    python examples/scanpy_pipeline.py cells.h5ad

The file is packed once. scanpy then streams it a block of cells at a time, so the same steps work
on an atlas that does not fit in memory. The result is compared with scanpy's own in memory.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import scanpy as sc

import jitsparse as js


def analyse(adata, n_genes, n_components):
    """Return the variable genes of `adata`, with their PCA. This is plain scanpy."""
    # These two stream. In scanpy 1.11, `calculate_qc_metrics` joins all blocks in memory.
    sc.pp.filter_cells(adata, min_genes=100)
    sc.pp.filter_genes(adata, min_cells=3)
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=n_genes)
    adata = adata[:, adata.var["highly_variable"]].copy()
    sc.pp.pca(adata, n_components, svd_solver="covariance_eigh")
    adata.obsm["X_pca"] = np.asarray(adata.obsm["X_pca"])  # which computes it, if it is lazy
    return adata


def largest_difference(ours, theirs):
    """Return how far two PCAs are apart at most. The sign of a component is arbitrary."""
    signs = np.sign((ours * theirs).sum(axis=0))
    return np.abs(ours * signs - theirs).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--genes", type=int, default=500, help="how many variable genes to keep")
    parser.add_argument("--components", type=int, default=50)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        packed = Path(folder, "atlas.npz")
        js.convert(options.path, packed, fields=["X", "obs/*"], packed=True)
        atlas = js.load(packed)
        print(atlas)
        streamed = analyse(atlas.to_anndata(lazy=True), options.genes, options.components)

    in_memory = analyse(sc.read_h5ad(options.path), options.genes, options.components)
    n_shared = len(streamed.var_names.intersection(in_memory.var_names))
    difference = largest_difference(streamed.obsm["X_pca"], in_memory.obsm["X_pca"])
    print(f"variable genes that scanpy also chooses in memory: {n_shared} of {streamed.n_vars}")
    print(f"largest difference from its PCA in memory: {difference:.1e}")


if __name__ == "__main__":
    main()

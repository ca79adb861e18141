"""Learn cell types from several `.h5ad` files, and predict them for a file of new cells.

    python examples/single_cell.py a.h5ad b.h5ad --labels cell_type --query new.h5ad out.h5ad

All the files may differ in their genes. The output holds the new cells, with `obs["predicted"]`.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import jitsparse as js

BATCHES = {"batch_size": 128, "layout": "matrix", "dtype": torch.float32}


def with_totals(cells):
    return cells.with_fields(total=cells.fields["X"].sum(1).float())


def normalised(batch):
    """Scale each cell to 10,000 counts, and take logarithms. Zeros stay zeros."""
    return (batch["X"] * (1e4 / batch["total"])[:, None]).log1p()


def training_cells(atlas, labels, least_counts):
    """Keep the cells that have a type and enough counts, and the genes that every file has."""
    atlas = with_totals(atlas)
    cells = (atlas.fields[labels] >= 0) & (atlas.fields["total"] >= least_counts)
    return atlas.select(cells, columns=atlas.column_data["measured"].all(1))


def fit(cells, labels):
    model = js.SparseLinear(len(cells.column_names), len(cells.categories[labels]))
    optimizer = torch.optim.Adam(model.parameters(), 0.001, weight_decay=0.03, fused=True)
    loader = js.SparseLoader(cells, shuffle=True, **BATCHES)
    for _ in range(30):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(normalised(batch)), batch[labels]).backward()
            optimizer.step()
    return model


@torch.no_grad()
def predict(model, cells):
    loader = js.SparseLoader(cells, **BATCHES)
    return torch.cat([model(normalised(batch)).argmax(1) for batch in loader])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--labels", required=True, help="the column of obs that holds the types")
    parser.add_argument("--query", nargs=2, required=True, type=Path, metavar=("NEW", "OUTPUT"))
    parser.add_argument("--least-counts", type=int, default=100)
    options = parser.parse_args()
    labels = options.labels
    new_path, output = options.query
    if output.exists():
        parser.error(f"{output} exists")

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "atlas.npz")
        fields = ["X", f"obs/{labels}"]
        js.convert(options.paths, path, join="outer", fields=fields, source="file", packed=True)
        train = training_cells(js.load(path), labels, options.least_counts)
        model = fit(train, labels)
    print(f"trained on {len(train):,} cells and {len(train.column_names):,} genes")

    new = js.load(new_path, fields=["X", "obs/*"])
    types = train.categories[labels]
    aligned = with_totals(new).reindex(train.column_names, categories={labels: types})
    new = new.with_fields(predicted=predict(model, aligned))
    new.categories["predicted"] = types
    new.to_anndata().write_h5ad(output)
    if labels in aligned.fields:
        print(f"accuracy: {(new.fields['predicted'] == aligned.fields[labels]).float().mean():.3f}")


if __name__ == "__main__":
    main()

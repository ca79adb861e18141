"""Cell Ranger's folders and `.h5` files. Both store genes × cells; we return cells × genes."""

import re
from pathlib import Path
from typing import Any

from jitsparse._csr import as_csr
from jitsparse._io import hdf5
from jitsparse._io.contents import Contents, Request, strings
from jitsparse._io.matrix_market import read_matrix
from jitsparse._io.text import read_text


def read_folder(folder: Path, request: Request) -> Contents:
    request.allow("10x folders")
    path = _find(folder, r"matrix\.mtx")
    if path is None:
        raise ValueError("unknown format: a folder must hold 10x's matrix.mtx, compressed or not")
    matrix = as_csr(read_matrix(path).T)
    _first_column(_find(folder, r"barcodes\.tsv"), matrix.shape[0])
    genes = _first_column(_find(folder, r"(features|genes)\.tsv"), matrix.shape[1])
    return Contents.of(matrix, columns=genes)


def _find(folder: Path, name: str) -> Path | None:
    """Return the file called `name`, allowing a sample's prefix and a compressed copy beside it."""
    pattern = re.compile(rf"((?!\.).*{name})(\.gz|\.bz2)?", re.IGNORECASE)
    found = {m[1]: path for path in sorted(folder.iterdir()) if (m := pattern.fullmatch(path.name))}
    if len(found) > 1:
        raise ValueError(
            f"the folder holds several samples ({', '.join(found)}); give each its own"
        )
    return next(iter(found.values()), None)


def _first_column(path: Path | None, count: int) -> list[str] | None:
    if path is None:
        return None
    lines = map(str.strip, read_text(path).decode().splitlines())
    names = [line.split("\t")[0] for line in lines if line and not line.startswith("#")]
    if len(names) != count:
        raise ValueError(f"{path.name} has {len(names)} lines, but the matrix needs {count}")
    return names


def read_h5(file: Any, request: Request) -> Contents:
    request.allow("10x .h5 files")
    groups = [node for node in file.values() if hasattr(node, "keys") and "indptr" in node]
    if len(groups) != 1:  # version 3 has "matrix", and version 2 a group for each genome
        raise ValueError(
            f"unknown format: neither .h5ad nor a 10x file of one genome; it holds {list(file)}"
        )
    (group,) = groups
    n_genes, n_cells = map(int, group["shape"][()])
    genes = group.get("features/id", group.get("genes"))
    blocks = hdf5.sparse_blocks(group, (n_cells, n_genes), "csr", request.block_entries)
    columns = None if genes is None else strings(hdf5.checked(genes)[()])
    return Contents(blocks, (n_cells, n_genes), columns=columns)

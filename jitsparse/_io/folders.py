"""Count folders: a Matrix Market file with lists of its cells and features beside it."""

import csv
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jitsparse._csr import as_csr
from jitsparse._data import column_data
from jitsparse._data.naming import Names
from jitsparse._io.contents import Blocks, Contents, Found
from jitsparse._io.matrix_market import read_matrix
from jitsparse._io.options import Options, key_of
from jitsparse._io.tenx import SYMBOLS, TYPES, keep_type
from jitsparse._io.text import open_text


class Layout(NamedTuple):
    name: str
    cells: Sequence[str]  # how the names of its lists may end
    features: Sequence[str]
    cells_are_rows: bool
    separator: str = "\t"
    has_header: bool = False


LAYOUTS = [
    Layout("Cell Ranger", ["barcodes.tsv"], ["features.tsv", "genes.tsv", "peaks.bed"], False),
    Layout("Parse", ["cell_metadata.csv"], ["all_genes.csv", "genes.csv"], True, ",", True),
    Layout("kallisto|bustools", ["barcodes.txt"], ["genes.txt"], True),
]
_USUAL = re.compile(r"(matrix|dge|cells_x_genes)\.mtx$")


def files_under(path: Path) -> dict[str, Path]:
    """Return the files of a folder, or those whose names begin as `path` does, by plain name."""
    folder, prefix = (path, "") if path.is_dir() else (path.parent, path.name)
    found = sorted(folder.iterdir(), reverse=True) if folder.is_dir() else []
    return {
        re.sub(r"\.(gz|bz2|xz)$", "", file.name.lower()): file
        for file in found
        if file.name.startswith(prefix) and not file.name.startswith(".") and file.is_file()
    }


def has_matrix(path: Path) -> bool:
    """Tell whether `path` is a count folder, or the prefix of one sample's files."""
    return any(name.endswith(".mtx") for name in files_under(path))


def read(path: Path, options: Options) -> Contents:
    options.allow("count folders", "layer", "feature_type", "fields")
    layer = options.layer
    if not has_matrix(path):
        path, layer = _subfolder(path, layer), None
    files = files_under(path)
    if options.fields is None:
        chosen: dict[Any, str] = {None: _matrix_name(files, layer, path)}
    else:
        chosen = options.choose(_catalogue(files, options.places, path))
    first, *others = (_read_one(files, name, key, options) for key, name in chosen.items())
    if any(rows != first[1] for _, rows in others):
        raise ValueError(f"the matrices {list(chosen.values())} have different lists of cells")
    return Contents([found for found, _ in (first, *others)], first[1], options.fields is not None)


def _catalogue(files: dict[str, Path], wanted: list[str], path: Path) -> dict[str, str]:
    """Return the matrices by place. A wanted name need only end a file's, as with `layer`."""
    every = [name for name in sorted(files) if name.endswith(".mtx")]
    catalogue = {f"layers/{name.removesuffix('.mtx')}": name for name in every}
    for place in wanted:
        layer = None if place == "X" else key_of(place)
        if place == "X" or (place in (layer, f"layers/{layer}") and _named(every, layer)):
            name = _matrix_name(files, layer, path)
            catalogue["X" if layer is None else f"layers/{layer}"] = name
    return catalogue


def _read_one(
    files: dict[str, Path], name: str, label: str | None, options: Options
) -> tuple[Found, list[str] | None]:
    """Return one matrix with the names of its columns, and those of its rows."""
    lists = {
        layout.name: (_list_for(name, layout.cells, files), _list_for(name, layout.features, files))
        for layout in LAYOUTS
    }
    layout = max(LAYOUTS, key=lambda layout: sum(map(bool, lists[layout.name])))
    if not any(lists[layout.name]):
        unknown = f"no list of cells or features lies beside {files[name].name} to tell its rows by"
        if not name.endswith("matrix.mtx"):
            raise ValueError(f"{unknown}; load that file itself, and transpose it if need be")
        warnings.warn(f"{unknown}; reading it as Cell Ranger's features × cells", stacklevel=2)
    matrix = read_matrix(files[name])
    matrix = as_csr(matrix if layout.cells_are_rows else matrix.T)
    cells, features = (None if file is None else _rows(file, layout) for file in lists[layout.name])
    for file, rows, axis in zip(lists[layout.name], (cells, features), (0, 1), strict=True):
        if file is not None and rows is not None and len(rows) != matrix.shape[axis]:
            turned = len(rows) == matrix.shape[1 - axis]
            raise ValueError(
                f"{file.name} has {len(rows)} lines, but the matrix needs {matrix.shape[axis]}. "
                + (f"It seems transposed for {layout.name}'s layout; " if turned else "")
                + "Use the lists that were written with it, or load the .mtx file itself"
            )
    columns, data = None, {}
    if features is not None and str(lists[layout.name][1]).lower().count("peaks.bed"):
        columns = [f"{row[0]}:{'-'.join(row[1:3])}" for row in features]
        data = {TYPES: ["Peaks"] * len(features)}
    elif features is not None:
        columns, *facts = map(list, zip(*features, strict=False)) if features else [[]]
        data = dict(
            zip([SYMBOLS] if layout.cells_are_rows else [SYMBOLS, TYPES], facts, strict=False)
        )
    names = Names(label, None, columns, column_data.checked(data, matrix.shape[1]) or None)
    found = keep_type(Blocks.of(matrix), names, options.feature_type)
    return found, None if cells is None else [row[0] for row in cells]


def _subfolder(folder: Path, layer: str | None) -> Path:
    """Return the count folder within `folder`, such as one genome's, that `layer` names."""
    inner = [path for depth in ("*", "*/*") for path in sorted(folder.glob(depth)) if path.is_dir()]
    found = {path.relative_to(folder).as_posix(): path for path in inner if has_matrix(path)}
    if not found:
        raise ValueError("unknown format: a folder must be a zarr store, or hold a .mtx file")
    if layer not in found and (layer is not None or len(found) > 1):
        raise ValueError(f"choose one of its count folders with layer=: {list(found)}")
    return found[layer] if layer else next(iter(found.values()))


def _named(matrices: list[str], layer: str | None) -> list[str]:
    if layer is None:
        return [name for name in matrices if _USUAL.search(name)] or matrices
    return [n for n in matrices if re.search(rf"(^|[._-]){re.escape(layer.lower())}\.mtx$", n)]


def _matrix_name(files: dict[str, Path], layer: str | None, path: Path) -> str:
    every = sorted(name for name in files if name.endswith(".mtx"))
    chosen = _named(every, layer)
    if len(chosen) != 1:
        raise ValueError(
            f"it holds the matrices {[files[name].name for name in every]}. Choose a sample by its "
            f"prefix, as in {files[every[0]].parent / 'GSM1_'}, or a matrix with layer=, as in "
            f"{every[0].removesuffix('.mtx')!r}"
        )
    return chosen[0]


def _list_for(matrix: str, endings: Sequence[str], files: dict[str, Path]) -> Path | None:
    """Return the list whose name shares the longest prefix with the matrix's."""
    for ending in endings:
        prefixes = [name.removesuffix(ending) for name in files if name.endswith(ending)]
        fitting = [prefix for prefix in prefixes if matrix.startswith(prefix)]
        alone = len(prefixes) == sum(name.endswith(".mtx") for name in files) == 1
        if fitting or alone:
            return files[max(fitting or prefixes, key=len) + ending]
    return None


def _rows(path: Path, layout: Layout) -> list[list[str]]:
    with open_text(path) as file:
        lines = (line.strip() for line in file if line.strip() and not line.startswith("#"))
        return list(csv.reader(lines, delimiter=layout.separator))[layout.has_header :]

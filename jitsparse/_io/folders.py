"""Count folders: a Matrix Market file with lists of its cells and features beside it."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jitsparse._csr import as_csr
from jitsparse._data import column_data
from jitsparse._data.naming import Names
from jitsparse._io import lists
from jitsparse._io.contents import Blocks, Contents, Found, naming
from jitsparse._io.matrix_market import read_matrix
from jitsparse._io.options import Options, key_of
from jitsparse._io.tenx import SYMBOLS, TYPES, keep_type


class Layout(NamedTuple):
    name: str
    cells: Sequence[str]  # how the names of its lists may end
    features: Sequence[str]
    cells_are_rows: bool
    facts: Sequence[str] = (SYMBOLS,)  # in the columns after the features' names
    has_header: bool = False
    prefixes: Sequence[str] = ()  # a list of what precedes each cell's name


_FEATURES = "features.tsv", "genes.tsv", "peaks.bed"
LAYOUTS = [
    Layout("Cell Ranger", ["barcodes.tsv"], _FEATURES, False, [SYMBOLS, TYPES]),
    Layout("Parse", ["cell_metadata.csv"], ["all_genes.csv", "genes.csv"], True, has_header=True),
    Layout("kallisto", ["barcodes.txt"], ["genes.txt"], True, prefixes=["barcodes.prefix.txt"]),
    Layout("alevin-fry", ["_rows.txt"], ["_cols.txt"], True),
]
_USUAL = re.compile(r"(matrix|dge|cells_x_genes|quants_mat)\.mtx$")


def files_under(path: Path) -> dict[str, Path]:
    """Return the files of a folder, or those whose names begin as `path` does, by plain name."""
    folder, prefix = (path, "") if path.is_dir() else (path.parent, path.name)
    found = sorted(folder.iterdir(), reverse=True) if folder.is_dir() else []
    return {
        _plain(file): file
        for file in found
        if file.name.startswith(prefix) and not file.name.startswith(".") and file.is_file()
    }


def _plain(file: Path) -> str:
    return re.sub(r"\.(gz|bz2|xz)$", "", file.name.lower())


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
    first, *others = (_read_one(files[name], files, key, options) for key, name in chosen.items())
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
    file: Path, sample: dict[str, Path], label: str | None, options: Options
) -> tuple[Found, list[str] | None]:
    """Return one of a sample's matrices with the names of its columns, and those of its rows."""
    layout, (cells, features, prefixes) = _layout_of(file, sample, options)
    with naming(file):
        matrix = read_matrix(file)
    matrix = as_csr(matrix if layout.cells_are_rows else matrix.T)
    rows, columns = _lists_of(matrix.shape, layout, cells, features)
    names = Names(label)
    if features is not None and columns is not None:
        peaks = {TYPES: ["Peaks"] * matrix.shape[1]} if _plain(features).endswith(".bed") else {}
        data = column_data.checked(columns.facts | peaks, matrix.shape[1])
        names = Names(label, None, columns.names, data or None)
    found = keep_type(Blocks.of(matrix), names, options.feature_type)
    return found, None if rows is None else _prefixed(rows.names, prefixes)


def _lists_of(
    shape: tuple[int, int], layout: Layout, *files: Path | None
) -> list[lists.Listed | None]:
    """Read the lists of cells and of features, and compare them with the matrix's shape."""
    found = [
        None if file is None else lists.read(file, count, facts, layout.has_header)
        for file, count, facts in zip(files, shape, (None, layout.facts), strict=True)
    ]
    is_turned = [own and len(own.names) for own in found] == [*shape[::-1]]
    for file, listed, count in zip(files, found, shape, strict=True):
        if file is not None and listed is not None and len(listed.names) != count:
            advice = (
                f"The matrix seems transposed for {layout.name}'s layout"
                if is_turned
                else f"It begins with {listed.names[:1]}: remove any title or unknown header"
            )
            raise ValueError(
                f"{file.name} has {len(listed.names)} lines, but the matrix needs {count}. "
                f"{advice}. Use the lists that were written with it, or load the .mtx file itself"
            )
    return found


def _layout_of(
    file: Path, sample: dict[str, Path], options: Options
) -> tuple[Layout, list[Path | None]]:
    """Return the layout with the most lists beside a matrix, and its three lists."""
    folder, name = files_under(file.parent), _plain(file)
    found = {
        layout.name: [
            _list_for(name, endings, sample, folder, may_be_shared=endings is layout.features)
            for endings in (layout.cells, layout.features, layout.prefixes)
        ]
        for layout in LAYOUTS
    }
    layout = max(LAYOUTS, key=lambda layout: sum(map(bool, found[layout.name])))
    cells, features, _ = found[layout.name]
    if not (cells or features):
        unknown = f"no list of cells or features lies beside {file.name} to tell its rows by"
        if not name.endswith("matrix.mtx"):
            raise ValueError(f"{unknown}; load that file itself, and transpose it if need be")
        warnings.warn(f"{unknown}; reading it as Cell Ranger's features × cells", stacklevel=2)
    elif not (cells and features):
        axis, endings = ("columns", layout.features) if cells else ("rows", layout.cells)
        options.warn_unnamed(axis, f"no {' or '.join(endings)} clearly belongs to {file.name}")
    return layout, found[layout.name]


def _prefixed(names: list[str], file: Path | None) -> list[str]:
    if file is None:
        return names
    prefixes = "".join(lists.lines_of(file)).split()
    if len(prefixes) != len(names):
        raise ValueError(f"{file.name} has {len(prefixes)} lines, but there are {len(names)} cells")
    return [prefix + name for prefix, name in zip(prefixes, names, strict=True)]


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


def _list_for(
    matrix: str, endings: Sequence[str], sample: dict[str, Path], folder: dict[str, Path],
    may_be_shared: bool,
) -> Path | None:  # fmt: skip
    """Return the list whose name shares the longest prefix with the matrix's.

    Failing that, it is the only one that belongs to no other matrix, if there is only one matrix
    or such a list `may_be_shared`.
    """
    matrices = [name for name in folder if name.endswith(".mtx")]
    files = folder if may_be_shared else sample
    is_alone = may_be_shared or sum(name in sample for name in matrices) == 1
    strays = []
    for ending in endings:
        prefixes = [name.removesuffix(ending) for name in files if name.endswith(ending)]
        if fitting := [prefix for prefix in prefixes if matrix.startswith(prefix)]:
            return files[max(fitting, key=len) + ending]
        strays += [p + ending for p in prefixes if not any(m.startswith(p) for m in matrices)]
    strays = [name for name in strays if name in sample] or strays
    return files[strays[0]] if is_alone and len(set(strays)) == 1 else None

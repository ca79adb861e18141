"""Count folders: a Matrix Market file with lists of its cells and features beside it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jitsparse._csr import as_csr
from jitsparse._data import column_data
from jitsparse._data.naming import Names
from jitsparse._io import lists
from jitsparse._io.contents import Blocks, Contents, NamedValues, naming
from jitsparse._io.lists import NameList
from jitsparse._io.matrix_market import read_matrix
from jitsparse._io.options import Options, key_of
from jitsparse._io.tenx import SYMBOLS, TYPES, keep_type

#: Files by their plain names: in lower case, and without the suffix of a compression.
Files = dict[str, Path]


class Layout(NamedTuple):
    """How one program names and orients its output. Lists are known by how their names end."""

    name: str
    cell_lists: Sequence[str]
    feature_lists: Sequence[str]
    cells_are_rows: bool
    feature_columns: Sequence[str] = (SYMBOLS,)  # the `column_data` that follows a feature's name
    has_header: bool = False
    prefix_lists: Sequence[str] = ()  # of what precedes each cell's name
    #: Lists of other features, which name the columns if their length fits.
    other_feature_lists: Sequence[str] = ()


CELL_RANGER = Layout(
    "Cell Ranger",
    ["barcodes.tsv"],
    ["features.tsv", "genes.tsv", "peaks.bed"],
    cells_are_rows=False,
    feature_columns=[SYMBOLS, TYPES],
)
PARSE = Layout(
    "Parse",
    ["cell_metadata.csv"],
    ["all_genes.csv", "genes.csv"],
    cells_are_rows=True,
    has_header=True,
    other_feature_lists=["all_guides.csv", "all_grnas.csv"],
)
KALLISTO = Layout(
    "kallisto",
    ["barcodes.txt"],
    ["genes.txt"],
    cells_are_rows=True,
    prefix_lists=["barcodes.prefix.txt"],
)
ALEVIN_FRY = Layout("alevin-fry", ["_rows.txt"], ["_cols.txt"], cells_are_rows=True)
LAYOUTS = [CELL_RANGER, PARSE, KALLISTO, ALEVIN_FRY]

_USUAL_MATRIX = re.compile(r"(matrix|dge|cells_x_genes|quants_mat)\.mtx$")
#: Each sample has a file whose name is the sample's prefix and then this.
_SAMPLE_FILE = re.compile(r"((count_)?matrix\.mtx|barcodes\.tsv|cell_metadata\.csv)$")


class _Lists(NamedTuple):
    """The lists that belong to one matrix."""

    cells: Path | None
    features: Path | None
    prefixes: Path | None


def read(path: Path, options: Options) -> Contents:
    """Read a count folder, or the sample in one whose files begin as `path` does."""
    options.allow("count folders", "layer", "feature_type", "fields")
    layer = options.layer
    if not has_matrix(path):
        path, layer = _subfolder(path, layer), None
    options.refuse_layer_with_fields(layer)
    sample = _files_under(path)
    chosen: dict[str | None, str] = {}
    if options.fields is None:
        chosen[None] = _matrix_name(sample, layer)
    else:
        chosen.update(options.choose(_catalogue(sample, options.places)).items())

    fields, cell_names = [], []
    for key, name in chosen.items():
        field, cells = _read_sample(sample[name], sample, key, options)
        fields.append(field)
        cell_names.append(cells)
    if any(cells != cell_names[0] for cells in cell_names):
        raise ValueError(f"the matrices {list(chosen.values())} have different lists of cells")
    return Contents(fields, cell_names[0], is_keyed=options.fields is not None)


def has_matrix(path: Path) -> bool:
    """Tell whether `path` is a count folder, or the prefix of one sample's files."""
    return bool(_matrices_in(_files_under(path)))


def _files_under(path: Path) -> Files:
    """Return the files of a folder, or those of the sample whose names begin as `path` does."""
    folder, prefix = (path, "") if path.is_dir() else (path.parent, path.name)
    files = {}
    for file in sorted(folder.iterdir(), reverse=True) if folder.is_dir() else []:
        if file.name.startswith(prefix) and not file.name.startswith(".") and file.is_file():
            files[_plain_name(file)] = file

    samples = {_SAMPLE_FILE.sub("", name) for name in files if _SAMPLE_FILE.search(name)}
    if prefix and prefix.lower() in samples:  # then the files of "a_more_" are not those of "a_"
        others = tuple(sample for sample in samples if len(sample) > len(prefix))
        return {name: file for name, file in files.items() if not name.startswith(others)}
    return files


def _plain_name(file: Path) -> str:
    return re.sub(r"\.(gz|bz2|xz)$", "", file.name.lower())


def _matrices_in(files: Files) -> list[str]:
    return sorted(name for name in files if name.endswith(".mtx"))


def count_folders_in(folder: Path) -> dict[str, Path]:
    """Return the count folders up to two levels below `folder`, by their relative paths."""
    candidates = sorted(folder.glob("*")) + sorted(folder.glob("*/*"))
    return {
        path.relative_to(folder).as_posix(): path
        for path in candidates
        if path.is_dir() and has_matrix(path)
    }


def _subfolder(folder: Path, layer: str | None) -> Path:
    """Return the count folder within `folder`, such as one genome's, that `layer` names."""
    subfolders = count_folders_in(folder)
    if layer is None and len(subfolders) == 1:
        return next(iter(subfolders.values()))
    if layer is None or layer not in subfolders:
        raise ValueError(f"choose one of its count folders with layer=: {list(subfolders)}")
    return subfolders[layer]


def _catalogue(sample: Files, places: list[str]) -> dict[str, str]:
    """Return the matrices by place. A wanted name need only end a file's, as with `layer`."""
    matrices = _matrices_in(sample)
    catalogue = {f"layers/{name.removesuffix('.mtx')}": name for name in matrices}
    for place in places:
        layer = key_of(place)
        if place == "X":
            catalogue["X"] = _matrix_name(sample, None)
        elif place in (layer, f"layers/{layer}") and _matching(matrices, layer):
            catalogue[f"layers/{layer}"] = _matrix_name(sample, layer)
    return catalogue


def _matching(matrices: list[str], layer: str | None) -> list[str]:
    """Return the matrices that `layer` could mean. None means one with a usual name."""
    if layer is None:
        return [name for name in matrices if _USUAL_MATRIX.search(name)] or matrices
    ending = re.compile(rf"(^|[._-]){re.escape(layer.lower())}\.mtx$")
    return [name for name in matrices if ending.search(name)]


def _matrix_name(sample: Files, layer: str | None) -> str:
    """Return the one matrix that `layer` means, or raise."""
    matrices = _matrices_in(sample)
    matching = _matching(matrices, layer)
    if len(matching) != 1:
        first = sample[matrices[0]]
        raise ValueError(
            f"it holds the matrices {[sample[name].name for name in matrices]}. Choose a sample by "
            f"its prefix, as in {first.parent / 'GSM1_'}, or a matrix with layer=, as in "
            f"{matrices[0].removesuffix('.mtx')!r}"
        )
    return matching[0]


def _read_sample(
    file: Path, sample: Files, label: str | None, options: Options
) -> tuple[NamedValues, list[str] | None]:
    """Return one of a sample's matrices with the names of its columns, and those of its rows."""
    layout, files = _layout_of(file, sample, options)
    with naming(file):
        stored = read_matrix(file)
    matrix = as_csr(stored if layout.cells_are_rows else stored.T)
    files = files._replace(features=_fitting_features(file, sample, layout, files, matrix.shape[1]))
    cells, features = _read_lists(files, layout, matrix.shape)

    names = Names(label)
    if files.features is not None and features is not None:
        data = features.column_data
        if _plain_name(files.features).endswith(".bed"):
            data = data | {TYPES: ["Peaks"] * matrix.shape[1]}
        arrays = column_data.checked(data, matrix.shape[1])
        names = Names(label, columns=features.names, column_data=arrays or None)
    field = keep_type(Blocks.of(matrix), names, options.feature_type)
    return field, None if cells is None else _prefixed(cells.names, files.prefixes)


def _layout_of(file: Path, sample: Files, options: Options) -> tuple[Layout, _Lists]:
    """Return the layout that has the most lists beside a matrix, and those lists."""
    folder, name = _files_under(file.parent), _plain_name(file)
    is_only_matrix = len(_matrices_in(sample)) == 1
    candidates = []
    for layout in LAYOUTS:
        cells = _list_for(name, layout.cell_lists, sample, folder, may_be_stray=is_only_matrix)
        prefixes = _list_for(name, layout.prefix_lists, sample, folder, may_be_stray=is_only_matrix)
        feature_lists = [*layout.feature_lists, *layout.other_feature_lists]
        features = _features_for(name, feature_lists, sample, folder)
        candidates.append((layout, _Lists(cells, features, prefixes)))
    layout, files = max(candidates, key=lambda candidate: -candidate[1].count(None))

    if files.cells is None and files.features is None:
        raise ValueError(
            f"no list of cells or features lies beside {file.name} to tell whether its rows are "
            f"cells. Load {file} itself, which reads it as written. If its rows are features, as "
            "Cell Ranger's are, then write SparseDataset(dataset.fields[0].T)"
        )
    if files.cells is None or files.features is None:
        axis = "rows" if files.cells is None else "columns"
        endings = layout.cell_lists if files.cells is None else layout.feature_lists
        options.warn_unnamed(axis, f"no {' or '.join(endings)} clearly belongs to {file.name}")
    return layout, files


def _fitting_features(
    matrix: Path, sample: Files, layout: Layout, files: _Lists, count: int
) -> Path | None:
    """Return the list of features with `count` names, where a layout has several kinds of them."""
    name, folder = _plain_name(matrix), _files_under(matrix.parent)
    others = [_features_for(name, [end], sample, folder) for end in layout.other_feature_lists]
    candidates = [file for file in dict.fromkeys([files.features, *others]) if file is not None]
    if len(candidates) < 2:
        return files.features
    fitting = [
        file
        for file in candidates
        if len(lists.read_features(file, count, (), has_header=layout.has_header).names) == count
    ]
    if len(fitting) > 1:
        raise ValueError(
            f"both {fitting[0].name} and {fitting[1].name} could name the {count} columns of "
            f"{matrix.name}; move the wrong one out of the folder"
        )
    return fitting[0] if fitting else files.features


def _features_for(matrix: str, endings: Sequence[str], sample: Files, folder: Files) -> Path | None:
    """Return a matrix's list of features. Samples may share one, so it can be any in the folder."""
    in_folder = _list_for(matrix, endings, folder, folder, may_be_stray=True)
    return in_folder or _list_for(matrix, endings, sample, folder, may_be_stray=True)


def _list_for(
    matrix: str, endings: Sequence[str], files: Files, folder: Files, *, may_be_stray: bool
) -> Path | None:
    """Return the list among `files` whose name shares the longest prefix with the matrix's.

    Failing that, it may be the only *stray*: a list whose prefix belongs to no matrix in `folder`.
    """
    matrices = _matrices_in(folder)
    strays = set()
    for ending in endings:
        prefixes = [name.removesuffix(ending) for name in files if name.endswith(ending)]
        fitting = [prefix for prefix in prefixes if matrix.startswith(prefix)]
        if fitting:
            return files[max(fitting, key=len) + ending]
        for prefix in prefixes:
            if not any(name.startswith(prefix) for name in matrices):
                strays.add(prefix + ending)
    return files[strays.pop()] if may_be_stray and len(strays) == 1 else None


def _read_lists(
    files: _Lists, layout: Layout, shape: tuple[int, int]
) -> tuple[NameList | None, NameList | None]:
    """Read the lists of cells and of features, and compare them with the matrix's shape."""
    n_cells, n_features = shape
    cells = features = None
    if files.cells is not None:
        cells = lists.read_cells(files.cells, n_cells, has_header=layout.has_header)
    if files.features is not None:
        keys = layout.feature_columns
        features = lists.read_features(
            files.features, n_features, keys, has_header=layout.has_header
        )

    lengths = [None if names is None else len(names.names) for names in (cells, features)]
    for file, listed, count in zip(files[:2], (cells, features), shape, strict=True):
        if file is None or listed is None or len(listed.names) == count:
            continue
        if lengths == [n_features, n_cells]:
            cause = f"The matrix seems transposed for {layout.name}'s layout"
        elif layout is ALEVIN_FRY and listed is features and 3 * len(listed.names) == count:
            cause = "The matrix has a spliced, an unspliced and an ambiguous column for each gene"
        else:
            cause = f"It begins with {listed.names[:1]}: remove any title or unknown header"
        raise ValueError(
            f"{file.name} has {len(listed.names)} lines, but the matrix needs {count}. {cause}. "
            "Use the lists that were written with it, or load the .mtx file itself"
        )
    return cells, features


def _prefixed(names: list[str], file: Path | None) -> list[str]:
    """Put each line of `file`, if there is one, before the name of its cell."""
    if file is None:
        return names
    prefixes = "".join(lists.lines_of(file)).split()
    if len(prefixes) != len(names):
        raise ValueError(f"{file.name} has {len(prefixes)} lines, but there are {len(names)} cells")
    return [prefix + name for prefix, name in zip(prefixes, names, strict=True)]

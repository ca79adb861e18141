"""`load`, `from_anndata`, `from_arrow`, `save` and `convert`. Each format has its own module."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard, cast

from jitsparse._csr.convert import AnyMatrix
from jitsparse._data.dataset import SparseDataset, checked_dataset, dataset_of
from jitsparse._data.joining import Join
from jitsparse._data.sources import is_anndata
from jitsparse._data.table_dataset import table_of_samples
from jitsparse._io import annotated, conversion, npz_writing, streaming, tabular
from jitsparse._io.contents import Contents
from jitsparse._io.formats import check_output, opened
from jitsparse._io.npz_writing import Storage
from jitsparse._io.options import Options
from jitsparse._runtime.interop import import_optional

if TYPE_CHECKING:
    from anndata import AnnData

PathLike = str | os.PathLike[str]


def load(
    path: PathLike,
    *,
    labels: str | Sequence[str] | None = None,
    layer: str | None = None,
    n_features: int | None = None,
    zero_based: bool = True,
    feature_type: str | None = None,
    fields: Sequence[str] | None = None,
) -> SparseDataset:
    """Read a matrix from a file, with its labels and the names of its rows and columns.

    The format is told from the content: SciPy ``.npz``, Matrix Market, svmlight, ``.h5ad``,
    ``.h5mu``, zarr, 10x ``.h5``, a count folder, or Parquet as a file or a folder. Text may be
    gzip, bzip2 or xz. A file that `save` or `convert` wrote is mapped, not read.

    Parameters
    ----------
    path : path
        Also the prefix of one sample's files in a count folder, such as ``"folder/GSM1_"``.
    labels : str or list of str, optional
        Columns of an AnnData's ``obs``, or labels of a converted file: one field each. Strings and
        categories become integer codes, named in ``dataset.categories``.
    layer : str, optional
        For AnnData: a layer, ``"raw"`` or ``"obsm/NAME"`` to read instead of ``X``. For ``.h5mu``:
        the modality, as ``"mod/NAME"``. For 10x files and count folders: the genome or matrix, if
        there are several.
    n_features : int, optional
        For svmlight and Parquet: the number of columns. By default, just enough for the indices.
    zero_based : bool
        For svmlight: indices stay as written, unless this is False, which subtracts one.
    feature_type : str, optional
        For 10x: keep only these columns, such as ``"Gene Expression"``.
    fields : list of str, optional
        Instead of `labels` and `layer`: any of ``"X"``, ``"layers/NAME"``, ``"obsm/NAME"``,
        ``"obs/NAME"`` and ``"obs/*"``, or the matrices of a count folder. Batches are then dicts,
        keyed by the last part. For Parquet, they are as for `from_arrow`.

    Returns
    -------
    SparseDataset
        Of the matrix and then the labels, or of the fields that were saved.

    Examples
    --------
    >>> _ = Path("tiny.svm").write_text("1 2:5")
    >>> js.load("tiny.svm", n_features=4).fields[0].to_scipy().toarray()
    array([[0., 0., 5., 0.]])
    """
    options = Options(labels, layer, n_features, zero_based, feature_type, fields)
    with opened(Path(path), options) as contents:
        return dataset_of(contents.table() if isinstance(contents, Contents) else contents)


def from_anndata(
    adata: "AnnData",
    *,
    labels: str | Sequence[str] | None = None,
    layer: str | None = None,
    fields: Sequence[str] | None = None,
) -> SparseDataset:
    """Make a dataset of an `AnnData`, with its names.

    A canonical CSR matrix in memory is shared. A backed one is read into memory, so `convert` its
    file instead if it does not fit.

    Parameters
    ----------
    adata : AnnData
    labels, layer, fields
        As for `load`.

    Examples
    --------
    >>> import anndata
    >>> adata = anndata.AnnData(np.eye(2), {"type": ["T", "B"]})
    >>> cells = js.from_anndata(adata, fields=["X", "obs/type"])
    >>> cells.row_names, cells.fields["type"], cells.categories
    (['0', '1'], tensor([1, 0]), {'type': ['B', 'T']})
    """
    if not is_anndata(adata):
        raise TypeError(f"adata must be an AnnData; got {type(adata).__name__}. load reads files")
    return dataset_of(annotated.from_object(adata, Options(labels, layer, fields=fields)).table())


def from_arrow(
    table: Any, *, fields: Sequence[str] | None = None, n_features: int | None = None
) -> SparseDataset:
    """Make a dataset of a pyarrow table, a Polars frame or whatever else exports an Arrow stream.

    Spark's vectors and other structs of ``indices`` and ``values`` become sparse fields. Numbers
    and lists of one length become dense ones. Strings become codes, named in ``categories``. A
    column that is in one piece is shared, where its type allows.

    Parameters
    ----------
    table : object with ``__arrow_c_stream__``
    fields : list of str, optional
        The columns to read, by default all. ``"genes:counts"`` makes a sparse field with the key
        ``"genes"`` from a list of columns and a list of values, and ``"tags:1"`` one of ones.
        A column that a row repeats gets the sum of its values.
    n_features : int, optional
        The width of the sparse fields that state none. By default, just enough for their columns.

    Returns
    -------
    SparseDataset
        Whose batches are dicts.

    Examples
    --------
    >>> import pyarrow
    >>> table = pyarrow.table({"tags": [[2], [0, 2]], "user": ["b", "a"]})
    >>> posts = js.from_arrow(table, fields=["tags:1", "user"])
    >>> posts.fields["tags"].to_dense().tolist(), posts.categories
    ([[0.0, 0.0, 1.0], [1.0, 0.0, 1.0]], {'user': ['a', 'b']})
    """
    if not hasattr(table, "__arrow_c_stream__"):
        raise TypeError(
            f"table must export an Arrow stream, as a pyarrow table or a Polars frame does; got "
            f"{type(table).__name__}. load reads files"
        )
    pyarrow = import_optional("pyarrow", "pyarrow")
    source = tabular.InMemory(pyarrow.RecordBatchReader.from_stream(table).read_all())
    options = Options(n_features=n_features, fields=fields, file="the table")
    return dataset_of(tabular.read(source, options).table())


def save(
    dataset: SparseDataset | AnyMatrix | Iterable[Any],
    path: PathLike,
    *,
    compact: bool = False,
    packed: bool = False,
) -> None:
    """Write a dataset, a matrix or a stream of batches as an ``.npz`` file that `load` maps.

    A view is streamed. An existing file is replaced, but only once the new one is whole, and
    never if it is of another format that `load` reads.

    Parameters
    ----------
    dataset : SparseDataset, matrix or iterable
        Lists may hold what JSON can. A matrix is saved as a dataset of that one field. An iterable
        gives batches or datasets, of which one is held at a time. They may be on any device, and
        must have the fields and types of the first.
    path : path
    compact : bool
        Store indices and whole-number values in the narrowest types that lose nothing. Batches keep
        their types.
    packed : bool
        Store bit-packed rows, about 10 bits an entry for counts, which loses nothing either. It
        overrides `compact`. `scipy.sparse.load_npz` opens all other files that have a matrix.

    Examples
    --------
    >>> js.save(js.SparseDataset(scipy.sparse.eye_array(3), [4, 5, 6]), "tiny.npz")
    >>> js.load("tiny.npz")[2][1]
    tensor(6)
    >>> js.save(({"scores": torch.ones(2, 4)} for _ in range(5)), "scores.npz")
    >>> js.load("scores.npz").fields["scores"].shape
    torch.Size([10, 4])
    """
    if hasattr(dataset, "columns") and hasattr(dataset, "shape"):
        raise TypeError(
            "dataset is a table, whose columns need not form a matrix; pass from_arrow(table) to "
            "save each as a field, or SparseDataset(table) to save them as one"
        )
    if hasattr(dataset, "shape") and not is_anndata(dataset):
        dataset = SparseDataset(cast(AnyMatrix, dataset))
    storage = _storage(compact=compact, packed=packed)
    if _is_a_stream(dataset):
        check_output(Path(path))
        streaming.write(dataset, Path(path), storage)
    else:
        table = table_of_samples(checked_dataset(dataset))
        check_output(Path(path))
        npz_writing.write(table, Path(path), storage)


def _is_a_stream(source: object) -> TypeGuard[Iterable[Any]]:
    """Tell whether `save` is given pieces. Raise if they could as well be the fields of one."""
    is_tuple_of_arrays = isinstance(source, tuple) and any(hasattr(x, "shape") for x in source)
    if isinstance(source, Mapping) or is_tuple_of_arrays:
        raise TypeError(
            "dataset must be a SparseDataset, a matrix or an iterable of batches; got the fields "
            "of one batch. Wrap them in SparseDataset(...)"
        )
    is_whole = isinstance(source, SparseDataset | str | bytes) or is_anndata(source)
    return isinstance(source, Iterable) and not is_whole


def convert(
    inputs: PathLike | Iterable[PathLike] | Mapping[Any, PathLike],
    output: PathLike,
    *,
    join: Join = "exact",
    compact: bool = False,
    packed: bool = False,
    force: bool = False,
    source: str | None = None,
    labels: str | Sequence[str] | None = None,
    layer: str | None = None,
    n_features: int | None = None,
    zero_based: bool = True,
    feature_type: str | None = None,
    fields: Sequence[str] | None = None,
) -> None:
    """Join files into one that `load` maps, without holding their matrices in memory.

    Parameters
    ----------
    inputs : path, paths or a mapping of them
        Anything that `load` reads.
    output : path
    join
        As for `concat`.
    compact, packed
        As for `save`.
    force : bool
        Replace `output` if it exists.
    source : str, optional
        As for `concat`. Files are named by a mapping's keys, or else by their stems.
    labels, layer, n_features, zero_based, feature_type, fields
        As for `load`, applied to every input.

    Examples
    --------
    >>> js.save(js.SparseDataset(scipy.sparse.eye_array(3)), "part.npz")
    >>> js.convert(["part.npz", "part.npz"], "both.npz", packed=True)
    >>> js.load("both.npz").fields[0].shape
    (6, 3)
    """
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    if isinstance(inputs, Mapping):
        named_paths = [(name, Path(path)) for name, path in inputs.items()]
    else:
        paths = [Path(path) for path in inputs]
        named_paths = list(zip(conversion.names_of(paths), paths, strict=True))
    conversion.convert(
        named_paths,
        Path(output),
        Options(labels, layer, n_features, zero_based, feature_type, fields),
        join=join,
        source=source,
        storage=_storage(compact=compact, packed=packed),
        force=force,
    )


def _storage(*, compact: bool, packed: bool) -> Storage:
    if packed:
        return "packed"
    return "compact" if compact else "plain"

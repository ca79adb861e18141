"""`load` and `save`. Each format has a module of its own."""

import os
from pathlib import Path

from jitsparse._csr import concatenate
from jitsparse._data.dataset import SparseDataset
from jitsparse._io import npz
from jitsparse._io.contents import Request, labelled
from jitsparse._io.formats import opened
from jitsparse._runtime.arguments import integer


def load(
    path: str | os.PathLike[str],
    *,
    labels: str | None = None,
    layer: str | None = None,
    n_features: int | None = None,
    zero_based: bool = True,
) -> SparseDataset:
    """Read a matrix, and its labels if it has any, from a file.

    The format is told from the content: SciPy ``.npz``, Matrix Market, svmlight, ``.h5ad``, or a
    10x folder or ``.h5``. Text may be gzip or bzip2. A file written by `save` is mapped, not read.

    Parameters
    ----------
    path : path
    labels : str, optional
        For ``.h5ad``: the column of ``obs`` to use. Strings and categories become integer codes,
        named in ``dataset.classes``.
    layer : str, optional
        For ``.h5ad``: a layer, or ``"raw"``, to read instead of ``X``.
    n_features : int, optional
        For svmlight: the number of columns. By default, just enough for the indices.
    zero_based : bool
        For svmlight: indices stay as written, unless this is False, which subtracts one.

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
    if not isinstance(zero_based, bool):
        raise TypeError(f"zero_based must be True or False; got {zero_based!r}")
    if n_features is not None:
        n_features = integer(n_features, "n_features", 1)
    with opened(Path(path), Request(labels, layer, n_features, zero_based)) as contents:
        if isinstance(contents, SparseDataset):
            return contents
        blocks = list(contents.blocks)
        matrix = blocks[0] if len(blocks) == 1 else concatenate(blocks)
        return labelled(matrix, contents.labels, contents.classes)


def save(dataset: SparseDataset, path: str | os.PathLike[str]) -> None:
    """Write a dataset as an ``.npz`` file that `load` maps and `scipy.sparse.load_npz` opens.

    An existing file is replaced, but only once the new one is whole.

    Parameters
    ----------
    dataset : SparseDataset
        With at least one sparse field. Lists may hold what JSON can.
    path : path

    Examples
    --------
    >>> js.save(js.SparseDataset(scipy.sparse.eye_array(3), [4, 5, 6]), "tiny.npz")
    >>> js.load("tiny.npz")[2][1]
    tensor(6)
    """
    if not isinstance(dataset, SparseDataset):
        raise TypeError(f"dataset must be a SparseDataset; got {type(dataset).__name__}")
    npz.write(dataset, Path(path))

"""svmlight and libsvm files, parsed by scikit-learn."""

import io
import itertools
import re
from pathlib import Path

import numpy as np

from jitsparse._csr import CSRMatrix, as_csr
from jitsparse._csr.convert import from_compressed
from jitsparse._io.contents import Contents, Request, optional
from jitsparse._io.text import read_text
from jitsparse._runtime.interop import index_type

#: The start of a line that has features.
LINE = re.compile(rb"^[ \t]*+(?:[^\s#:]++[ \t]++)?(?:qid|[0-9]++):", re.MULTILINE)


def read(path: Path, request: Request) -> Contents:
    request.allow("svmlight files", "n_features", "zero_based")
    parse = optional("sklearn.datasets", "scikit-learn").load_svmlight_file
    options = {
        "n_features": request.n_features,
        "zero_based": request.zero_based,
        "multilabel": True,
    }
    text = read_text(path)
    try:
        matrix, labels = parse(io.BytesIO(text), **options)
    except ValueError as error:
        if "sorted" not in str(error):
            raise
        matrix, labels = parse(io.BytesIO(b"\n".join(map(_sorted, text.splitlines()))), **options)
    narrow = index_type(matrix.nnz, *matrix.shape)
    matrix.indptr, matrix.indices = matrix.indptr.astype(narrow), matrix.indices.astype(narrow)
    return Contents.of(
        as_csr(matrix), labels=_labels(labels), open_ended=request.n_features is None
    )


def _sorted(line: bytes) -> bytes:
    """Put a line's features in the order that scikit-learn insists on."""

    def index(word: bytes) -> int:
        name, colon, _ = word.partition(b":")
        return int(name) if colon and name != b"qid" else -1

    words = line.partition(b"#")[0].split()
    lead = len(list(itertools.takewhile(lambda word: index(word) < 0, words)))
    return b" ".join(words[:lead] + sorted(words[lead:], key=index))


def _labels(rows: list[tuple[float, ...]]) -> np.ndarray | CSRMatrix | None:
    """Return one label a row, or an indicator matrix if any row has more or fewer."""
    values = np.fromiter(itertools.chain.from_iterable(rows), np.float64)
    whole = bool(np.all((values == np.floor(values)) & (np.abs(values) < 2**53)))
    if not len(values):
        return None
    if all(len(row) == 1 for row in rows):
        return values.astype(np.int64) if whole else values
    if not whole or values.min() < 0:
        raise ValueError(
            "some rows have several labels or none, so all labels must be whole numbers from 0"
        )
    indptr, shape = np.cumsum([0, *map(len, rows)]), (len(rows), int(values.max()) + 1)
    matrix = from_compressed(
        indptr, values.astype(np.int64), np.ones(len(values), np.float32), shape
    )
    matrix.values.fill_(1)  # a label that a row repeats counts once
    return matrix

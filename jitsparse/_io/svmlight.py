"""svmlight and libsvm files, with or without an Extreme Classification header.

scikit-learn parses them, a chunk at a time.
"""

import bisect
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jitsparse._csr import CSRMatrix, as_csr
from jitsparse._csr.convert import indicator
from jitsparse._data.naming import Names
from jitsparse._io.contents import Blocks, Contents, Found
from jitsparse._io.options import Options
from jitsparse._io.text import chunks, open_text
from jitsparse._runtime.arguments import check_shape
from jitsparse._runtime.interop import import_optional

#: The start of a line that has features.
LINE = re.compile(r"^[ \t]*+(?:[^\s#:]++[ \t]++)*?(?:qid|[0-9]++):", re.MULTILINE)
LONGEST_LINE = 1 << 30
_EMPTY_ROW = b"qid:0"  # scikit-learn writes one as a space, which its parser skips

#: The numbers of rows, features and labels.
_HEADER = re.compile(rb"(?:\s|#[^\n]*+)*+([0-9]+)[ \t]+([0-9]+)[ \t]+([0-9]+)[ \t]*(?:#.*)?(?=\n)")


def read(path: Path, options: Options) -> Contents:
    options.allow("svmlight files", "n_features", "zero_based")
    load = import_optional("sklearn.datasets", "scikit-learn").load_svmlight_file
    return Contents(_fields(path, options, load))


def _fields(path: Path, options: Options, load: Callable) -> Iterator[Found]:
    """Yield the matrix, and once that has been read, the labels that lay among its rows."""
    n_features, promised, n_labels = options.n_features, None, None
    counts, labels, spaces = list[np.ndarray](), list[np.ndarray](), list[int]()

    def parse(text: bytes) -> Any:
        arguments = {"n_features": n_features, "zero_based": options.zero_based, "multilabel": True}
        try:
            return load(io.BytesIO(text), **arguments)
        except ValueError as error:
            if "sorted" not in str(error):
                raise
        return load(io.BytesIO(b"\n".join(map(_sorted, text.splitlines()))), **arguments)

    def blocks(texts: Iterator[bytes], line: int) -> Iterator[CSRMatrix]:
        may_be_dump = True  # until an empty line shows that scikit-learn did not write the file
        for text in texts:
            lines = b"\n" + text if may_be_dump else b""
            may_be_dump &= promised is not None or b"\n\n" not in lines
            if may_be_dump and (at := lines.find(b"\n \n")) >= 0:
                spaces.append(line + text.count(b"\n", 0, at))
                text = re.sub(rb"(?m)^ $", _EMPTY_ROW, text)
            try:
                matrix, own = parse(text)
            except (OverflowError, ValueError):
                raise _explained(parse, text, line) from None
            line += text.count(b"\n")
            found.shape = found.shape[0] + len(own), max(found.shape[1], matrix.shape[1])
            if promised is not None and found.shape[0] > promised:
                raise ValueError(f"the header promises {promised} rows, but the file holds more")
            counts.append(np.fromiter(map(len, own), np.int64))
            labels.append(np.fromiter(itertools.chain.from_iterable(own), np.float64))
            yield as_csr(matrix)

    with open_text(path) as file:
        texts = chunks(file, LONGEST_LINE)
        head, line = next(texts), 1
        if header := _HEADER.match(head):
            promised, width, n_labels = map(int, header.groups())
            check_shape(promised, max(width, n_labels))
            n_features, line = n_features or width, line + header[0].count(b"\n")
            head = head[header.end() :]
        found = Blocks(blocks(itertools.chain([head], texts), line), (0, 0))
        yield found, Names(open_ended=n_features is None)
    if promised not in (None, rows := found.shape[0]):
        raise ValueError(f"the header promises {promised} rows, but the file holds {rows}")
    if spaces and promised is None and max(own.max(initial=0) for own in counts) == 1:
        raise ValueError(
            f"line {spaces[0]} is one space, which may be a blank line, or a row without labels or "
            f"features as scikit-learn writes it; empty the line, or write {_EMPTY_ROW.decode()}"
        )
    for values in _labels(np.concatenate(counts), np.concatenate(labels), n_labels):
        yield values, Names(open_ended=n_labels is None)


def _explained(parse: Callable[[bytes], Any], text: bytes, first_line: int) -> ValueError:
    """Return an error that gives the first line of `text` that cannot be parsed."""
    lines, errors = text.splitlines(True), {}

    def fails(last: int) -> bool:
        try:
            parse(b"".join(lines[: last + 1]))
        except OverflowError:
            errors[last] = "an index is past 2**31 - 1, which scikit-learn's parser cannot hold"
        except ValueError as error:
            spaced = re.match(rb"[^:]*,\s", lines[last])
            errors[last] = "write its labels with no space after a comma" if spaced else str(error)
        return last in errors

    number = bisect.bisect_left(range(len(lines)), True, key=fails)
    shown = lines[number].strip()[:60].decode(errors="replace")
    return ValueError(f"line {first_line + number}, {shown!r}: {errors[number]}")


def _sorted(line: bytes) -> bytes:
    """Put a line's features in the order that scikit-learn insists on."""

    def index(word: bytes) -> int:
        name, colon, _ = word.partition(b":")
        return int(name) if colon and name != b"qid" else -1

    words = line.partition(b"#")[0].split()
    lead = len(list(itertools.takewhile(lambda word: index(word) < 0, words)))
    return b" ".join(words[:lead] + sorted(words[lead:], key=index))


def _labels(counts: np.ndarray, values: np.ndarray, width: int | None) -> list[Any]:
    """Return one label a row, or an indicator matrix if any row has more or fewer."""
    if width is None and not len(values):
        return []
    if width is None and (counts == 1).all():
        whole = np.all((values == np.floor(values)) & (np.abs(values) < 2**53))
        return [values.astype(np.int64) if whole else values]
    return [Blocks.of(indicator(np.concatenate([[0], counts.cumsum()]), values, width))]

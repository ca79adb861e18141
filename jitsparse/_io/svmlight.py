"""svmlight and libsvm files, with or without an Extreme Classification header.

scikit-learn parses them, a chunk at a time.
"""

import bisect
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from jitsparse._csr import CSRMatrix, as_csr
from jitsparse._csr.convert import indicator
from jitsparse._data.naming import Names
from jitsparse._io.contents import Blocks, Contents, NamedValues
from jitsparse._io.options import Options
from jitsparse._io.text import chunks, open_text
from jitsparse._runtime.arguments import check_shape
from jitsparse._runtime.hints import SciPyMatrix
from jitsparse._runtime.interop import import_optional

#: The start of a line that has features.
LINE = re.compile(r"^[ \t]*+(?:[^\s#:]++[ \t]++)*?(?:qid|[0-9]++):", re.MULTILINE)
LONGEST_LINE = 1 << 30
_EMPTY_ROW = b"qid:0"  # scikit-learn writes one as a space, which its parser skips

#: The numbers of rows, features and labels.
_HEADER = re.compile(rb"(?:\s|#[^\n]*+)*+([0-9]+)[ \t]+([0-9]+)[ \t]+([0-9]+)[ \t]*(?:#.*)?(?=\n)")


def read(path: Path, options: Options) -> Contents:
    options.allow("svmlight files", "n_features", "zero_based")
    reader = _Reader(options)
    return Contents(reader.fields(path))


class _Reader:
    """Reads one file. The labels lie among the rows, so it collects them on the way."""

    def __init__(self, options: Options) -> None:
        self.load = import_optional("sklearn.datasets", "scikit-learn").load_svmlight_file
        self.zero_based = options.zero_based
        self.n_features = options.n_features
        # What a header states.
        self.n_rows: int | None = None
        self.n_labels: int | None = None
        self.line = 1  # the number of the next one
        self.matrix = Blocks([], (0, 0))
        # For each chunk, how many labels each row has, and the labels.
        self.label_counts: list[np.ndarray] = []
        self.labels: list[np.ndarray] = []
        self.may_be_dump = True  # until an empty line shows that scikit-learn did not write it
        self.first_space_line: int | None = None

    def fields(self, path: Path) -> Iterator[NamedValues]:
        """Yield the matrix, and once that has been read, the labels."""
        with open_text(path) as file:
            texts = chunks(file, LONGEST_LINE)
            first_text = self.without_header(next(texts))
            self.matrix.blocks = map(self.read_chunk, itertools.chain([first_text], texts))
            yield self.matrix, Names(open_ended=self.n_features is None)

        n_rows = self.matrix.shape[0]
        if self.n_rows not in (None, n_rows):
            raise ValueError(f"the header promises {self.n_rows} rows, but the file holds {n_rows}")
        counts = np.concatenate(self.label_counts)
        has_one_label = counts.max(initial=0) == 1
        if self.first_space_line is not None and self.n_rows is None and has_one_label:
            raise ValueError(
                f"line {self.first_space_line} is one space, which may be a blank line, or a row "
                "without labels or features as scikit-learn writes it; empty the line, or write "
                f"{_EMPTY_ROW.decode()}"
            )
        labels = np.concatenate(self.labels)
        if len(labels) or self.n_labels is not None:
            names = Names(open_ended=self.n_labels is None)
            yield _label_field(counts, labels, self.n_labels), names

    def without_header(self, text: bytes) -> bytes:
        """Take note of the header with which the first chunk may begin, and return the rest."""
        header = _HEADER.match(text)
        if header is None:
            return text
        self.n_rows, n_features, self.n_labels = map(int, header.groups())
        check_shape(self.n_rows, max(n_features, self.n_labels))
        self.n_features = self.n_features or n_features
        self.line += header[0].count(b"\n")
        return text[header.end() :]

    def read_chunk(self, text: bytes) -> CSRMatrix:
        text = self.with_empty_rows(text)
        try:
            block, row_labels = self.parse(text)
        except (OverflowError, ValueError):
            raise _explained(self.parse, text, self.line) from None
        self.line += text.count(b"\n")
        n_rows, width = self.matrix.shape
        self.matrix.shape = n_rows + len(row_labels), max(width, block.shape[1])
        if self.n_rows is not None and self.matrix.shape[0] > self.n_rows:
            raise ValueError(f"the header promises {self.n_rows} rows, but the file holds more")
        self.label_counts.append(np.fromiter(map(len, row_labels), np.int64))
        self.labels.append(np.fromiter(itertools.chain.from_iterable(row_labels), np.float64))
        return as_csr(block)

    def with_empty_rows(self, text: bytes) -> bytes:
        """Respell each line of one space as an empty row, if scikit-learn may have written it."""
        if not self.may_be_dump:
            return text
        lines = b"\n" + text
        if self.n_rows is None and b"\n\n" in lines:
            self.may_be_dump = False
            return text
        position = lines.find(b"\n \n")
        if position < 0:
            return text
        if self.first_space_line is None:
            self.first_space_line = self.line + text.count(b"\n", 0, position)
        return re.sub(rb"(?m)^ $", _EMPTY_ROW, text)

    def parse(self, text: bytes) -> tuple[SciPyMatrix, list[tuple]]:
        """Return the rows of some lines, and the labels of each."""
        options = {"n_features": self.n_features, "zero_based": self.zero_based, "multilabel": True}
        try:
            return self.load(io.BytesIO(text), **options)
        except ValueError as error:
            if "sorted" not in str(error):
                raise
        return self.load(io.BytesIO(b"\n".join(map(_sorted, text.splitlines()))), **options)


def _explained(parse: Callable[[bytes], object], text: bytes, first_line: int) -> ValueError:
    """Return an error that gives the first line of `text` that cannot be parsed."""
    lines = text.splitlines(keepends=True)
    errors = {}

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
    n_leading = len(list(itertools.takewhile(lambda word: index(word) < 0, words)))
    return b" ".join(words[:n_leading] + sorted(words[n_leading:], key=index))


def _label_field(counts: np.ndarray, labels: np.ndarray, width: int | None) -> Blocks | np.ndarray:
    """Return one label a row, or an indicator matrix if any row has more or fewer."""
    if width is None and (counts == 1).all():
        are_integers = np.all((labels == np.floor(labels)) & (np.abs(labels) < 2**53))
        return labels.astype(np.int64) if are_integers else labels
    return Blocks.of(indicator(np.concatenate([[0], counts.cumsum()]), labels, width))

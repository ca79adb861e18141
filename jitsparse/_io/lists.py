"""The lists of cells and features that lie beside a matrix, however they were last saved.

docs/files.md gives the rules in their order of priority. The functions here follow that order.
"""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jitsparse._data.naming import are_row_numbers
from jitsparse._io.contents import naming
from jitsparse._io.tenx import SYMBOLS, TYPES
from jitsparse._io.text import open_text

ID, START, END = "id", "start", "end"
#: What each column may be called, in lower case and without punctuation. Earlier headings win.
HEADINGS = {
    ID: "geneid geneids featureid ensemblid ensemblgeneid ensembl genestableid "
    "genestableidversion bcwells barcode barcodes cellbarcode cellid cellname id cell cells",
    SYMBOLS: "genename genenames genesymbol genesymbols featurename symbol gene genes feature "
    "features name",
    TYPES: "featuretype featuretypes",
    "genome": "genome",
    START: "start chromstart",
    END: "end chromend",
}
KNOWN_HEADINGS = set(" ".join(HEADINGS.values()).split())
#: Headings that no cell or gene would be named, so that they mark a header wherever they stand.
SURE_HEADINGS = set(HEADINGS[ID].split()) - {"id", "cell", "cells"}
#: The headings that R and pandas make up for columns that have none.
MADE_UP_HEADING = re.compile(r"|x|v?\d|index|unnamed0")
#: How 10x's third column may end a line.
FEATURE_TYPE = re.compile(
    r"(?i)\b((gene|protein) expression|(antibody|antigen|crispr guide|multiplexing) capture"
    r"|peaks|custom)$"
)
MOST_TITLE_LINES = 5
#: Symbols repeat, but seldom. A second word that repeats more often than this is part of a name.
LEAST_DISTINCT_SYMBOLS = 0.9
JUNCTION_COLUMNS = 9  # in STAR's list of splice junctions, whose fourth column is the strand
STRANDS = {"1": "+", "2": "-"}

Column = list[str]


class NameList(NamedTuple):
    """What a list says about the rows or the columns of its matrix."""

    names: list[str]
    column_data: dict[str, Column]


class _Table(NamedTuple):
    """The cells of a list. Without a header there are no headings, and otherwise one a column."""

    titles: list[str]  # the cells of the header, as they are written
    columns: list[Column]
    #: Whether the header was one cell short, which is how R marks a first column of row names.
    has_row_names: bool = False

    @property
    def headings(self) -> list[str]:
        return list(map(_plain_heading, self.titles))

    def column(self, key: str) -> Column | None:
        """Return the column under the best of the `HEADINGS` for `key`, if there is one."""
        for heading in HEADINGS[key].split():
            if heading in self.headings:
                return self.columns[self.headings.index(heading)]
        return None

    @property
    def is_labelled(self) -> bool:
        """Whether a heading says what some column holds."""
        return not KNOWN_HEADINGS.isdisjoint(self.headings)


def read_cells(path: Path, count: int, *, has_header: bool) -> NameList:
    """Read a list that should name `count` cells. The caller checks that it does."""
    table = _read_table(path, count, has_header=has_header, has_symbols=False)
    candidates = [table.column(ID), _without_row_names(table).columns[0]]
    if not _are_digits(table.columns[0]):
        candidates.append(table.columns[0])
    columns = [column for column in candidates if column is not None]
    names = next((column for column in columns if _is_distinct(column)), columns[0])
    return NameList(_checked(names, path), {})


def read_features(path: Path, count: int, keys: Sequence[str], *, has_header: bool) -> NameList:
    """Read a list that should name `count` features. The caller checks that it does.

    Unless a header says otherwise, the columns after the names are the `column_data` of `keys`.
    Any further ones go there too.
    """
    whole = table = _read_table(path, count, has_header=has_header, has_symbols=True)
    if not _is_10x_layout(table):
        if _holds_intervals(table, path):
            names = _checked(_interval_names(table.columns), path)
            return NameList(names, _other_columns(table, table.columns[:3]))
        table = _without_row_names(table)

    if table.is_labelled:
        columns = {key: table.column(key) for key in HEADINGS if key not in (ID, START, END)}
        column_data = {key: column for key, column in columns.items() if column is not None}
    else:
        column_data = dict(zip(keys, table.columns[1:], strict=False))
    ids = _feature_ids(table)
    used = [ids, *column_data.values()]
    if table is not whole and _are_digits(whole.columns[0]):
        used.append(whole.columns[0])  # it only numbers the rows
    symbols = column_data.get(SYMBOLS, ids)
    names = [name or symbol for name, symbol in zip(ids, symbols, strict=True)]
    return NameList(_checked(names, path), column_data | _other_columns(whole, used))


def _other_columns(table: _Table, used: list[Column]) -> dict[str, Column]:
    """Return the columns that hold anything and are not yet `used`, by heading or by number."""
    others = {}
    for number, column in enumerate(table.columns):
        if any(column) and not any(column is other for other in used):
            title = table.titles[number] if table.titles else ""
            is_own = table.titles.count(title) == 1 and title not in HEADINGS
            is_named = is_own and not MADE_UP_HEADING.fullmatch(_plain_heading(title))
            others[title if is_named else f"column {number + 1}"] = column
    return others


def lines_of(path: Path) -> list[str]:
    """Return the lines of a text file."""
    with naming(path), open_text(path, errors="strict") as file:
        try:
            return list(file)
        except UnicodeDecodeError as error:
            raise ValueError(f"it is not UTF-8 text ({error.reason}); save it as that") from None


def _read_table(path: Path, count: int, *, has_header: bool, has_symbols: bool) -> _Table:
    """Split a list into its header and its columns."""
    lines = _without_comments(lines_of(path), count)
    n_extra = len(lines) - count
    n_above = n_extra if 0 < n_extra <= MOST_TITLE_LINES + 1 else 0  # a header, and any title
    header_line = lines[n_above - 1] if n_above else None

    separator = _punctuation_between(lines[n_above:], path, has_symbols=has_symbols)
    if separator is None:
        is_spaced = _spaces_separate(lines[n_above:], header_line, has_symbols=has_symbols)
        separator = " " if is_spaced else "\t"
    rows = _split(lines, separator)

    first_row = max(n_above, 1)
    titles = rows[first_row - 1] if rows else []
    if not _is_header(list(map(_plain_heading, titles)), n_extra, is_expected=has_header):
        return _Table([], _columns_of(rows))
    columns = _columns_of(rows[first_row:])
    n_unheaded = len(columns) - len(titles)
    titles = [""] * n_unheaded + titles[: len(columns)]
    return _Table(titles, columns, has_row_names=n_unheaded == 1)


def _without_comments(lines: list[str], count: int) -> list[str]:
    """Drop empty rows, and lines that begin with "#" unless the matrix needs them as names."""
    filled = [line for line in lines if line.strip(" \t\n,;")]
    uncommented = [line for line in filled if not line.startswith("#")]
    if len(uncommented) >= count:
        return uncommented
    return [line for line in filled if line.split()[0] != "#"]


def _punctuation_between(lines: list[str], path: Path, *, has_symbols: bool) -> str | None:
    """Return the tab, comma or semicolon that separates the columns, if one does."""
    is_csv = ".csv" in path.name.lower()
    if lines and all("\t" in line for line in lines):
        return "\t"
    for separator in ",;":
        if not all(separator in line for line in lines):
            continue
        rows = _split(lines, separator)
        has_distinct_names = len({row[0] for row in rows}) == len(set(lines))
        if is_csv or has_distinct_names or any(len(row) > 2 for row in rows):
            return separator
        if not has_symbols:  # only the whole line tells cells apart, as with "x,y" on a slide
            return "\t"
        raise ValueError(
            f"every line of {path.name} holds {separator!r}, and what precedes it repeats. If it "
            "separates columns, use tabs instead. If it is part of the names, put them in quotes"
        )
    if any("\t" in line for line in lines):
        return "\t"
    if is_csv and not all(" " in line.strip() for line in lines):
        return ","  # one column, in which a comma may be quoted or left over
    return None


def _spaces_separate(lines: list[str], header_line: str | None, *, has_symbols: bool) -> bool:
    """Tell whether the spaces in a list stand between columns, and not within names."""
    rows = _split(lines, " ")
    if any(len(row) < 2 for row in rows):
        return False
    first_words, second_words = [row[0] for row in rows], [row[1] for row in rows]
    if len(set(first_words)) < len(set(lines)):
        return False
    if are_row_numbers(first_words) or all(line.startswith('"') for line in lines):
        return True
    if header_line is not None and (" " in header_line.strip() or _are_digits(first_words)):
        return True
    return has_symbols and len(set(second_words)) >= LEAST_DISTINCT_SYMBOLS * len(rows)


def _split(lines: list[str], separator: str) -> list[list[str]]:
    """Return the cells of each line, without quotes and stray spaces."""
    if separator == " ":  # a feature type stays one cell
        lines = [FEATURE_TYPE.sub(r'"\1"', line.strip()) for line in lines]
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [[cell.replace("\xa0", " ").strip() for cell in row] for row in rows]


def _plain_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _is_header(headings: list[str], n_extra: int, *, is_expected: bool) -> bool:
    """Tell whether a line is a header, in a list with `n_extra` more lines than it needs."""
    if n_extra <= 0:
        return not SURE_HEADINGS.isdisjoint(headings)
    is_made_up = all(MADE_UP_HEADING.fullmatch(heading) for heading in headings)
    return (is_expected and n_extra == 1) or is_made_up or not KNOWN_HEADINGS.isdisjoint(headings)


def _columns_of(rows: list[list[str]]) -> list[Column]:
    columns = [list(column) for column in itertools.zip_longest(*rows, fillvalue="")]
    return columns or [[]]


def _is_10x_layout(table: _Table) -> bool:
    """Tell whether a list has 10x's columns: the id, the symbol and the feature type."""
    if table.is_labelled or len(table.columns) < 3:
        return False
    return any(FEATURE_TYPE.fullmatch(cell) for cell in set(table.columns[2]))


def _holds_intervals(table: _Table, path: Path) -> bool:
    """Tell whether a list begins with a chromosome, a start and an end, and has no ids."""
    columns = table.columns
    if len(columns) < 3 or not _are_digits(columns[1] + columns[2]):
        return False
    if table.headings:
        has_bounds = table.column(START) is columns[1] and table.column(END) is columns[2]
        return has_bounds and table.column(ID) is None
    is_bed = ".bed" in path.name.lower()
    return is_bed or len(columns) == JUNCTION_COLUMNS or not _is_distinct(columns[0])


def _interval_names(columns: list[Column]) -> list[str]:
    names = [f"{place}:{start}-{end}" for place, start, end in zip(*columns[:3], strict=True)]
    if len(columns) != JUNCTION_COLUMNS or not all(map(_are_digits, columns[3:])):
        return names
    strands = [STRANDS.get(code, ".") for code in columns[3]]
    return [f"{name}:{strand}" for name, strand in zip(names, strands, strict=True)]


def _without_row_names(table: _Table) -> _Table:
    """Drop the first column if it only numbers or names the rows of a saved table."""
    first = table.columns[0]
    if len(table.columns) < 2 or table.column(ID) is first:
        return table
    if table.has_row_names:
        is_dropped = _are_digits(first) or not table.is_labelled
    elif table.headings and not table.is_labelled:
        is_dropped = are_row_numbers(first) or (table.headings[0] == "" and _are_digits(first))
    else:
        is_dropped = are_row_numbers(first)
    return _Table(table.titles[1:], table.columns[1:]) if is_dropped else table


def _feature_ids(table: _Table) -> Column:
    """Return the column of ids, or of symbols if the first column is headed as no kind of id."""
    ids, symbols = table.column(ID), table.column(SYMBOLS)
    if ids is not None:
        return ids
    first = table.columns[0]
    if symbols is None or MADE_UP_HEADING.fullmatch(table.headings[0]):
        return first
    return first if table.headings[0].endswith("id") and _is_distinct(first) else symbols


def _are_digits(column: Column) -> bool:
    return all(cell.isdigit() for cell in column)


def _is_distinct(column: Column) -> bool:
    return len(set(column)) == len(column)


def _checked(names: list[str], path: Path) -> list[str]:
    """Return the names, unless one is empty or all are the same."""
    if "" in names:
        raise ValueError(f"entry {names.index('') + 1} of {path.name} has no name")
    if len(names) > 1 and len(set(names)) == 1:
        raise ValueError(
            f"every name in {path.name} is {names[0]!r}; put the names in its first column, or "
            "give it a header that calls them 'id'"
        )
    return names

"""The lists of cells and features that lie beside a matrix, however they were last saved."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jitsparse._io.contents import naming
from jitsparse._io.tenx import SYMBOLS, TYPES
from jitsparse._io.text import open_text

ID, START, END = "id", "start", "end"
#: What each column may be called, in lower case and without punctuation. Earlier ones win.
HEADINGS = {
    ID: "geneid geneids featureid ensemblid ensemblgeneid ensembl bcwells barcode barcodes "
    "cellbarcode cellid cellname id cell cells",
    SYMBOLS: "genename genenames genesymbol genesymbols featurename symbol gene genes feature "
    "features name",
    TYPES: "featuretype featuretypes",
    "genome": "genome",
    START: "start chromstart",
    END: "end chromend",
}
#: Those of them that could also be a name, so that they mark a header only if a line is left over.
VAGUE = {"id", "cell", "cells"}
#: Headings that R and pandas make up. Likewise.
MADE_UP = re.compile(r"|x|v?\d|index|unnamed0")
TITLES = 5  # lines that may precede a header
JUNCTION = 9  # columns in STAR's list of splice junctions, whose fourth is the strand
_STRANDS = {"1": "+", "2": "-"}


class Listed(NamedTuple):
    names: list[str]
    facts: dict[str, list[str]]  # by key of `column_data`


def are_row_numbers(names: Sequence[str]) -> bool:
    first = names[0] if len(names) > 1 else None
    return first in ("0", "1") and all(n == str(i) for i, n in enumerate(names, int(first)))


def lines_of(path: Path) -> list[str]:
    with naming(path), open_text(path, errors="strict") as file:
        try:
            return list(file)
        except UnicodeDecodeError as error:
            raise ValueError(f"it is not UTF-8 text ({error.reason}); save it as that") from None


def read(path: Path, count: int, facts: Sequence[str] | None, has_header: bool) -> Listed:
    """Read a list that should have `count` names, which the caller checks.

    Without a header, the columns after the names hold `facts`, which are None for a list of cells.
    """
    lines = [line for line in lines_of(path) if line.strip(" \t\n,;") and line[0] != "#"]
    header, rows = _split(lines, count, has_header, path)
    columns = list(map(list, itertools.zip_longest(*rows, fillvalue=""))) or [[]]
    header = [""] * (len(columns) - len(header)) + header if header else []  # R heads no row names
    known = {
        key: columns[header.index(own[0])]
        for key, words in HEADINGS.items()
        if (own := [word for word in words.split() if word in header[: len(columns)]])
    }
    if ID not in known and facts is not None and _are_intervals(columns, header, known, path):
        return Listed(_distinguishing(_intervals(columns), path), {})
    if len(columns) > 1 and are_row_numbers(columns[0]):
        columns, header = columns[1:], header[1:]
    if not known:
        known = dict(zip(facts or (), columns[1:], strict=False))
    if facts is None:  # a table of cells may well count its "genes", or hold each donor's "id"
        own = known.get(ID, columns[0])
        is_better = len(set(own)) >= len(set(columns[0])) or not VAGUE & set(header)
        return Listed(_distinguishing(own if is_better else columns[0], path), {})
    is_headed = bool(header) and not MADE_UP.fullmatch(header[0])
    names = known.get(ID) or (is_headed and known.get(SYMBOLS)) or columns[0]
    names = [name or symbol for name, symbol in zip(names, known.get(SYMBOLS, names), strict=True)]
    kept = {key: own for key, own in known.items() if key not in (ID, START, END)}
    return Listed(_distinguishing(names, path), kept)


def _split(lines: list[str], count: int, has_header: bool, path: Path) -> tuple[list, list]:
    """Return the plain headings, if there are any, and the cells of the rows below them."""
    extra = max(len(lines) - count, 0)
    separator = _separator(lines[min(extra, TITLES + 1) :], path)
    cells = csv.reader(map(str.strip, lines) if separator == " " else lines, delimiter=separator,
                       skipinitialspace=True)  # fmt: skip
    rows = [[cell.replace("\xa0", " ").strip() for cell in row] for row in cells]
    number = extra - 1 if 0 < extra <= TITLES + 1 else 0  # where a header would make the count fit
    header = [re.sub(r"[\W_]", "", cell.lower()) for cell in (rows[number] if rows else ())]
    is_known = any(word in words.split() for word in header for words in HEADINGS.values())
    if extra == 0:
        is_known = bool(set(header) & set(HEADINGS[ID].split()) - VAGUE)
    elif (has_header and extra == 1) or all(map(MADE_UP.fullmatch, header)):
        is_known = True
    if is_known:
        return header, rows[number + 1 :]
    return [], rows


def _separator(lines: list[str], path: Path) -> str:
    """Return what separates the columns: whatever every line holds, unless it is part of a name."""
    is_csv, with_tabs = ".csv" in path.name.lower(), sum("\t" in line for line in lines)
    if lines and with_tabs == len(lines):
        return "\t"
    for separator in ",;" if with_tabs else ",; ":
        if not all(separator in line.strip() for line in lines):
            continue
        firsts = {line.strip().partition(separator)[0] for line in lines}
        if len(firsts) == len(set(lines)):
            return separator
        if separator == " ":  # as in "cell 1"
            break
        if is_csv or max(line.count(separator) for line in lines) > 1:
            return separator
        raise ValueError(
            f"every line of {path.name} holds {separator!r}, which may separate columns or be "
            "part of the names; separate columns by tabs, or end each line with one"
        )
    return "," if is_csv and not with_tabs else "\t"


def _are_intervals(columns: list[list[str]], header: list[str], known: dict, path: Path) -> bool:
    if len(columns) < 3 or not all(map(str.isdigit, columns[1] + columns[2])):
        return False
    if header:
        return known.get(START) is columns[1] and known.get(END) is columns[2]
    repeats = len(set(columns[0])) < len(columns[0])
    return repeats or len(columns) == JUNCTION or ".bed" in path.name.lower()


def _intervals(columns: list[list[str]]) -> list[str]:
    names = [f"{place}:{start}-{end}" for place, start, end in zip(*columns[:3], strict=True)]
    if len(columns) != JUNCTION or not all(map(str.isdigit, itertools.chain(*columns[3:]))):
        return names
    return [f"{name}:{_STRANDS.get(own, '.')}" for name, own in zip(names, columns[3], strict=True)]


def _distinguishing(names: list[str], path: Path) -> list[str]:
    if "" in names:
        raise ValueError(f"entry {names.index('') + 1} of {path.name} has no name")
    if len(names) > 1 and len(set(names)) == 1:
        raise ValueError(
            f"every name in {path.name} is {names[0]!r}; put the names in its first column, or "
            "give it a header that calls them 'id'"
        )
    return names

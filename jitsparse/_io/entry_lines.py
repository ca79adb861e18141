"""Counting the entries of Matrix Market text, and stopping at the first that SciPy would misread.

A regular expression takes several times as long as SciPy's own parse, so the same grammar runs here
as a table of states, at one look-up a byte.
"""

import functools

import numpy as np
from numba import int64

from jitsparse._runtime.cpu import In, kernel
from jitsparse._runtime.simd import load

DIGITS, BLANKS = "0123456789", " \t"

#: For each kind of field, the next state by state and characters. It may end in a capital state.
GRAMMARS: dict[str, dict[str, dict[str, str]]] = {
    "index": {"start": {DIGITS: "WHOLE"}, "WHOLE": {DIGITS: "WHOLE"}},
    "integer": {
        "start": {"-": "sign", DIGITS: "WHOLE"},
        "sign": {DIGITS: "WHOLE"},
        "WHOLE": {DIGITS: "WHOLE"},
    },
    "real": {
        "start": {"-": "sign", DIGITS: "WHOLE", ".": "point", "nN": "n", "iI": "i"},
        "sign": {DIGITS: "WHOLE", ".": "point", "nN": "n", "iI": "i"},
        "WHOLE": {DIGITS: "WHOLE", ".": "FRACTION", "eE": "e"},
        "point": {DIGITS: "FRACTION"},
        "FRACTION": {DIGITS: "FRACTION", "eE": "e"},
        "e": {"+-": "e sign", DIGITS: "EXPONENT"},
        "e sign": {DIGITS: "EXPONENT"},
        "EXPONENT": {DIGITS: "EXPONENT"},
        **{"n": {"aA": "na"}, "na": {"nN": "WORD"}, "i": {"nN": "in"}, "in": {"fF": "INF"}},
        **{"INF": {"iI": "infi"}, "infi": {"nN": "infin"}, "infin": {"iI": "infini"}},
        **{"infini": {"tT": "infinit"}, "infinit": {"yY": "WORD"}, "WORD": {}},
    },
}
BAD, ENTRY = 0, 256  # states are multiples of 256; the second follows each whole entry


def count_entries(text: bytes, fields: tuple[str, ...]) -> int | None:
    """Return the number of lines that are not blank, or None if one is not made of `fields`."""
    middle = text.find(b"\n", len(text) // 2) + 1
    count = _scan(np.frombuffer(text, np.uint8), middle, _table(fields))
    return None if count < 0 else count


@functools.cache
def _table(fields: tuple[str, ...]) -> np.ndarray:
    rules: dict[tuple, dict[str, tuple]] = {("bad",): {}, ("entry",): {}}
    for i, field in enumerate(fields):
        ending = {BLANKS: (i + 1, "start")} | ({"\n": ("entry",)} if i == len(fields) - 1 else {})
        for state, moves in GRAMMARS[field].items():
            rules[i, state] = {characters: (i, target) for characters, target in moves.items()}
            rules[i, state] |= ending if state.isupper() else {}
        rules[i, "start"][BLANKS] = i, "start"
    rules[len(fields), "start"] = {BLANKS: (len(fields), "start"), "\n": ("entry",)}
    rules[0, "start"]["\n"] = 0, "start"
    rules["entry",] = rules[0, "start"]
    numbers = {state: 256 * number for number, state in enumerate(rules)}
    table = np.full(256 * len(rules), BAD, np.uint16)
    for state_key, targets in rules.items():
        for characters, target_key in targets.items():
            table[[numbers[state_key] + ord(c) for c in characters]] = numbers[target_key]
    return table


@kernel
def _scan(text: In, middle: int, table: In) -> int:
    """Follow the lines before and after `middle` at once, as each look-up waits for the last."""
    first = second = ENTRY
    count, shared = 0, min(middle, len(text) - middle)
    for i in range(shared):
        first = int64(load(table, first + load(text, i)))
        second = int64(load(table, second + load(text, middle + i)))
        count += int64(first == ENTRY) + int64(second == ENTRY)
    state, rest = (first, shared) if middle > shared else (second, 2 * shared)
    for i in range(rest, rest + len(text) - 2 * shared):
        state = int64(load(table, state + load(text, i)))
        count += state == ENTRY
    return -1 if min(first, second, state) == BAD else count

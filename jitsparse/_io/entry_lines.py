"""Counting the entries of Matrix Market text, unless SciPy would misread one.

A regular expression takes several times as long as SciPy's own parse, so the same grammar runs here
as a table of states, at one look-up a byte.
"""

import functools

import numpy as np
from numba import int64

from jitsparse._runtime.cpu import In, Out, helper, parallel, parts_for
from jitsparse._runtime.simd import load

DIGITS, BLANKS = "0123456789", " \t"

#: For each kind of word, the next state by state and characters. It may end in a capital state.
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
        "n": {"aA": "na"},
        "na": {"nN": "WORD"},
        "i": {"nN": "in"},
        "in": {"fF": "INF"},
        "INF": {"iI": "infi"},
        "infi": {"nN": "infin"},
        "infin": {"iI": "infini"},
        "infini": {"tT": "infinit"},
        "infinit": {"yY": "WORD"},
        "WORD": {},
    },
}
# In the table, a state is a multiple of 256, to which the next byte is added.
BAD = 0  # it is never left
ENTRY = 256  # it follows each whole entry
STRANDS = 4  # runs of lines that one thread follows at once, as each look-up waits for the last

#: The number of a word within its line, and a state of that word's grammar.
State = tuple[int, str]


def count_entries(text: bytes, words: tuple[str, ...]) -> int | None:
    """Return the number of lines that are not blank, or None if one is not made of `words`."""
    parts = parts_for(len(text) // 4)
    n_runs = STRANDS * parts
    line_starts = [text.rfind(b"\n", 0, len(text) * run // n_runs) + 1 for run in range(n_runs)]
    bounds, counts = np.array([*line_starts, len(text)]), np.zeros(parts, np.int64)
    if not _scan(parts, np.frombuffer(text, np.uint8), bounds, _table(words), counts):
        return None
    return int(counts.sum())


@functools.cache
def _table(words: tuple[str, ...]) -> np.ndarray:
    """Return the state that follows each state and byte, in lines that are made of `words`."""
    bad, entry = (-1, "bad"), (-1, "entry")
    line_start, line_end = (0, "start"), (len(words), "start")
    moves: dict[State, dict[str, State]] = {bad: {}, entry: {}}
    for number, word in enumerate(words):
        for name, targets in GRAMMARS[word].items():
            state = number, name
            moves[state] = {characters: (number, to) for characters, to in targets.items()}
            if name.isupper():
                moves[state][BLANKS] = number + 1, "start"
            if name.isupper() and number == len(words) - 1:
                moves[state]["\n"] = entry
        moves[number, "start"][BLANKS] = number, "start"
    moves[line_end] = {BLANKS: line_end, "\n": entry}
    moves[line_start]["\n"] = line_start
    moves[entry] = moves[line_start]

    codes = {state: 256 * number for number, state in enumerate(moves)}
    table = np.full(256 * len(moves), BAD, np.uint16)
    for state, moves_from_here in moves.items():
        for characters, target in moves_from_here.items():
            for character in characters:
                table[codes[state] + ord(character)] = codes[target]
    return table


@parallel
def _scan(part: int, parts: int, text: In, bounds: In, table: In, counts: Out) -> bool:
    """Count the entries in this part's `STRANDS` runs of lines. Tell whether all lines are good.

    `bounds` holds where each run begins in `text`, and where the last one ends.
    """
    start0, start1, start2, start3, stop = bounds[STRANDS * part : STRANDS * part + STRANDS + 1]
    shortest = min(start1 - start0, start2 - start1, start3 - start2, stop - start3)
    state0 = state1 = state2 = state3 = ENTRY
    count = 0
    for i in range(shortest):
        state0 = int64(load(table, state0 + load(text, start0 + i)))
        state1 = int64(load(table, state1 + load(text, start1 + i)))
        state2 = int64(load(table, state2 + load(text, start2 + i)))
        state3 = int64(load(table, state3 + load(text, start3 + i)))
        count += int64(state0 == ENTRY) + int64(state1 == ENTRY)
        count += int64(state2 == ENTRY) + int64(state3 == ENTRY)
    for strand, state in enumerate((state0, state1, state2, state3)):
        run = STRANDS * part + strand
        rest = _follow(text, bounds[run] + shortest, bounds[run + 1], table, state)
        if rest < 0:
            return False
        count += rest
    counts[part] = count
    return True


@helper
def _follow(text: np.ndarray, start: int, stop: int, table: np.ndarray, state: int) -> int:
    """Go on from `state` through `text[start:stop]`. Return its entries, or -1 if a line is bad."""
    count = 0
    for i in range(start, stop):
        state = int64(load(table, state + load(text, i)))
        count += state == ENTRY
    return -1 if state == BAD else count

"""Verifying just the pages that hold some rows, of arrays that may lie in many files."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from jitsparse._runtime.mapping import file_of
from jitsparse._runtime.verifying import Range, Verifier, verify_pages


class MappedRows:
    """The mapped arrays of chunks that stand one above another."""

    def __init__(self, arrays_by_chunk: Sequence[Sequence[Tensor]], first_rows: np.ndarray) -> None:
        """`first_rows` numbers the first row of each chunk."""
        self._first_rows = first_rows
        #: For each chunk, by the verifier of a file, where the chunk's arrays lie in that file.
        self._ranges: list[dict[Verifier, list[Range]]] = [{} for _ in arrays_by_chunk]
        verifiers: dict[int, Verifier] = {}  # by the address of a map
        for ranges, arrays in zip(self._ranges, arrays_by_chunk, strict=True):
            for array in arrays:
                file = file_of(array)
                if file is not None and file.verifier is not None:
                    ranges.setdefault(file.verifier, []).append(file.range_of(array))
                    verifiers[file.address] = file.verifier
        addresses = sorted(verifiers)
        self._verifiers = [verifiers[address] for address in addresses]
        self._files = np.array([verifiers[address].table_row(address) for address in addresses])

    def check_unchanged(self) -> None:
        """Raise if any of the files has changed."""
        for verifier in self._verifiers:
            verifier.check_unchanged()

    def verify(self, rows: np.ndarray, find_extents: Callable[[], np.ndarray]) -> None:
        """Raise if a file that holds some of `rows` has changed, or is damaged where they lie.

        `find_extents` returns their address ranges. It is not called once all pages have passed.
        """
        has_unverified_pages = False
        for chunk in self._chunks_with(rows):
            for verifier, ranges in self._ranges[chunk].items():
                has_unverified_pages |= verifier.prepare(ranges)
        if not has_unverified_pages:
            return
        extents = find_extents()
        if not verify_pages(self._files, extents):
            for number, verifier in enumerate(self._verifiers):
                if not verify_pages(self._files[number : number + 1], extents):
                    verifier.raise_damaged()

    def _chunks_with(self, rows: np.ndarray) -> list[int]:
        if len(self._ranges) == 1:
            return [0]
        return np.unique(self._first_rows.searchsorted(rows, side="right") - 1).tolist()


def element_extents(array: Tensor, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the address ranges of some slices of a vector."""
    return array.data_ptr() + np.stack([starts, stops], 1) * array.itemsize

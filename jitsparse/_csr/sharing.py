"""Which matrices share one `indptr` and one array of indices, so that `copy_` can spare them."""

import weakref


class Sharers:
    """The matrix that owns a structure, and those that have borrowed it. None is kept alive.

    A `WeakSet` would run Python code whenever a matrix dies, and could swallow a Ctrl-C there.
    """

    __slots__ = ("_borrowers", "_owner", "_prune_at")

    def __init__(self, owner: object) -> None:
        self._owner = weakref.ref(owner)
        self._borrowers: list[weakref.ref] = []
        self._prune_at = 16

    def add(self, borrower: object) -> None:
        self._borrowers.append(weakref.ref(borrower))
        if len(self._borrowers) >= self._prune_at:
            self._prune()

    def is_sole_owner(self, matrix: object) -> bool:
        """Tell whether a matrix owns the structure, and no other uses it any longer."""
        self._prune()
        return self._owner() is matrix and not self._borrowers

    def _prune(self) -> None:
        self._borrowers = [borrower for borrower in self._borrowers if borrower() is not None]
        self._prune_at = 2 * len(self._borrowers) + 16

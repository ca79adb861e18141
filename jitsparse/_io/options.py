"""What the caller asks of a reader."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from jitsparse._runtime.arguments import as_integer, check_shape

T = TypeVar("T")

ALL_OBS = "obs/*"
_OPTIONS_OF_LOAD = ("labels", "layer", "n_features", "zero_based", "feature_type", "fields")


@dataclass(frozen=True)
class Options:
    """The options of `load`."""

    labels: str | Sequence[str] | None = None
    layer: str | None = None
    n_features: int | None = None
    zero_based: bool = True
    feature_type: str | None = None
    fields: str | Sequence[str] | None = None
    #: The name of the file, for warnings.
    file: str = "the AnnData"
    #: Whether an outer join will fill in the `fields` that it lacks.
    may_lack: bool = False
    #: The name of the source field of a join. A file that has that field gives it unasked.
    source: str | None = None
    #: Whether the caller only describes the file, and so wants all its layers and labels.
    is_survey: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.zero_based, bool):
            raise TypeError(f"zero_based must be True or False; got {self.zero_based!r}")
        if self.n_features is not None:
            check_shape(0, as_integer(self.n_features, "n_features", 1))
        if len(set(self.label_columns)) < len(self.label_columns):
            raise ValueError(f"labels names a column twice: {self.labels}")
        if self.fields is None:
            return
        if self.labels is not None:
            raise ValueError("fields excludes labels: list 'obs/NAME' among the fields")
        if not self.places or not all(isinstance(place, str) for place in self.places):
            raise ValueError(f"fields must be a list like ['X', 'obs/NAME']; got {self.fields!r}")

    @property
    def label_columns(self) -> list[str]:
        return _listed(self.labels)

    @property
    def places(self) -> list[str]:
        """Where in the file the `fields` lie, such as "layers/counts"."""
        return _listed(self.fields)

    def allow(self, format: str, *names: str) -> None:
        """Raise if an option was set that `format` has no use for."""
        for name in _OPTIONS_OF_LOAD:
            value = getattr(self, name)
            if name not in names and value is not getattr(Options, name):
                raise ValueError(f"{name}={value!r} does not apply to {format}")

    def refuse_layer_with_fields(self, layer: str | None) -> None:
        """Raise if `layer` chooses a matrix, and `fields` does too."""
        if layer is not None and self.fields is not None:
            raise ValueError(
                f"fields excludes layer={layer!r}: list 'layers/NAME' among the fields"
            )

    def warn_unnamed(self, axis: str, cause: str) -> None:
        """Warn that the "rows" or "columns" lack the names that the file's format would give."""
        warnings.warn(f"the {axis} of {self.file} have no names: {cause}", stacklevel=2)

    def choose(self, catalogue: Mapping[str, T]) -> dict[str, T]:
        """Return by key what `fields` asks of a file, given all that it has by place."""
        chosen: dict[str, str] = {}
        for wanted in self.places:
            for place in self._matches(wanted, catalogue):
                rival = chosen.setdefault(key_of(place), place)
                if catalogue[rival] is not catalogue[place]:
                    raise ValueError(
                        f"{rival!r} and {place!r} would both get the key {key_of(place)!r}; list "
                        "the fields one by one, without one of these"
                    )
        if not chosen:
            raise ValueError(f"it has none of {self.places}; choose fields from {[*catalogue]}")
        return {key: catalogue[place] for key, place in chosen.items()}

    def _matches(self, wanted: str, catalogue: Mapping[str, object]) -> list[str]:
        if wanted == ALL_OBS:
            return [place for place in catalogue if place.startswith("obs/")]
        if wanted in catalogue:
            return [wanted]
        matches = [place for place in catalogue if key_of(place) == wanted]
        if matches or key_of(wanted) == self.source:  # the join makes that field
            return matches
        if not self.may_lack:
            raise ValueError(f"it has no {wanted!r}; choose fields from {[*catalogue]}")
        warnings.warn(f"{self.file} has no {wanted!r}, so it is filled in", stacklevel=2)
        return []


def key_of(place: str) -> str:
    """Return the key of the field at a place such as "obs/donor"."""
    return place.split("/", 1)[-1]


def _listed(names: str | Sequence[str] | None) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)

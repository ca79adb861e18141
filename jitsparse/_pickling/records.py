"""How the private objects within datasets, samples and collate functions pickle."""

from jitsparse._data.field import RowNames
from jitsparse._data.samples import DictSample, Sample, TupleSample
from jitsparse._data.table_dataset import TableDataset
from jitsparse._loader.collate import Unbatched
from jitsparse._ops.combinations.space import Space
from jitsparse._ops.rows import BatchFormat
from jitsparse._pickling.formats import Format, State, by_attributes, by_fields
from jitsparse._pickling.upgrades import set_collate_state


def _build_unbatched(state: State) -> Unbatched:
    collate = Unbatched()
    set_collate_state(collate, state)
    return collate


def _sample_format(cls: type, container: type) -> Format:
    def describe(sample: Sample) -> State:
        return {"values": container(sample), "listed": sample.listed}

    def build(state: State) -> Sample:
        sample = cls(state["values"])
        sample.listed = state["listed"]
        return sample

    return Format(cls, describe, build)


FORMATS = {
    "row names": by_attributes(RowNames),
    "bare dataset": by_attributes(TableDataset),
    "tuple sample": _sample_format(TupleSample, tuple),
    "dict sample": _sample_format(DictSample, dict),
    "space of combinations": by_fields(Space),
    "request": by_fields(BatchFormat),
    "unbatched collate": Format(Unbatched, vars, _build_unbatched),
}

"""How the private objects within datasets, samples and loaders pickle."""

from jitsparse._data.field import RowNames
from jitsparse._data.samples import DictSample, Sample, TupleSample
from jitsparse._data.table_dataset import TableDataset
from jitsparse._loader.collate import Unbatched
from jitsparse._loader.frameworks import GroupedBatches, UnshardedSampler
from jitsparse._loader.groups import Groups
from jitsparse._loader.iterator import LiveIterators
from jitsparse._loader.order import Order
from jitsparse._loader.progress import Position, Progress
from jitsparse._loader.sampler import RowSampler, Shard
from jitsparse._loader.workers import Workers
from jitsparse._ops.combinations.space import Space
from jitsparse._ops.rows import Request
from jitsparse._pickling.formats import Format, State, as_new, by_attributes, by_fields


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
    "request": by_fields(Request),
    "unbatched collate": by_attributes(Unbatched),
    "order": by_attributes(Order),
    "groups": by_attributes(Groups),
    "position": by_attributes(Position),
    "progress": by_attributes(Progress),
    "sampler": by_attributes(RowSampler),
    "shard": by_attributes(Shard),
    "unsharded sampler": by_attributes(UnshardedSampler),
    "grouped batches": by_attributes(GroupedBatches),
    "workers": as_new(Workers),
    "iterators": as_new(LiveIterators),
}

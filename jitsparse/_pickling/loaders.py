"""How a loader pickles: as the arguments that make it again, and the state that it has reached.

Its samplers, which a framework may hold on its own, pickle as the same arguments.
"""

import functools
from dataclasses import asdict

import numpy as np

from jitsparse._compat import lightning
from jitsparse._loader import workers
from jitsparse._loader.frameworks import GroupedBatches, UnshardedSampler
from jitsparse._loader.groups import Groups
from jitsparse._loader.loader import SparseLoader
from jitsparse._loader.order import Order, SummedWeights
from jitsparse._loader.progress import Position, Progress
from jitsparse._loader.sampler import RowSampler, Shard
from jitsparse._pickling.formats import Format, State


def describe_loader(loader: SparseLoader) -> State:
    """Serve as the `__getstate__` of a loader, and so of users' subclasses."""
    own_sampler = loader._own_sampler
    names = ["dataset", "collate_fn", "device", "generator", *workers.OPTIONS]
    if loader.batch_size is None and loader.batch_sampler is not None:
        names += ["batch_sampler"]
    else:
        names += ["batch_size", "drop_last"] + (["sampler"] if own_sampler is None else [])
    arguments = {name: getattr(loader, name) for name in names}
    if own_sampler is not None:
        arguments |= _order_arguments(own_sampler.order, own_sampler.groups)
        arguments["distributed"] = isinstance(own_sampler, Shard)
    others = {name: value for name, value in vars(loader).items() if name not in _own_attributes()}
    state = describe_progress(loader._progress)
    return {"arguments": arguments, "state": state, "other attributes": others}


def fill_loader(loader: SparseLoader, description: State) -> None:
    arguments = dict(description["arguments"])
    if "summed_weights" in arguments:
        arguments["weights"] = _weights(arguments.pop("summed_weights"))
    SparseLoader.__init__(loader, **arguments)
    fill_progress(loader._progress, description["state"])
    vars(loader).update(description["other attributes"])


@functools.cache
def _own_attributes() -> set[str]:
    """Return the attributes that `__init__` sets, as against those of a subclass or a framework."""
    return {name for name in vars(SparseLoader([0])) if not name.startswith(lightning.PREFIX)}


def _order_arguments(order: Order, groups: Groups | None) -> State:
    return {
        "shuffle": order.is_random,
        "summed_weights": order.cumulative,
        "block_size": order.block_size,
        "buffer_size": order.buffer_size,
        "num_samples": order.num_samples,
        "groups": None if groups is None else codes_of(groups.rows_by_group, groups.starts),
    }


def _weights(cumulative: np.ndarray | None) -> SummedWeights | None:
    return None if cumulative is None else SummedWeights(cumulative)


def codes_of(rows_by_group: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the group of each row."""
    codes = np.empty_like(rows_by_group)
    codes[rows_by_group] = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    return codes


def describe_progress(progress: Progress) -> State:
    """Return what `state_dict` does, and what it would lose of a loader that is only copied.

    Such a copy begins the next epoch, where one that has loaded the state ends the current one.
    """
    return progress.save(settings={}) | {
        "next_pass": None if progress.latest is None else asdict(progress.upcoming),
        "seed_is_fixed": progress.seed_is_fixed,
        "generator": progress.generator,
    }


def fill_progress(progress: Progress, state: State) -> None:
    progress.go_to_saved(state)
    if state["next_pass"] is not None:
        progress.latest, progress.upcoming = progress.upcoming, Position.of(state["next_pass"])
    progress.seed_is_fixed = state["seed_is_fixed"]
    progress.generator = state["generator"]


def _describe_sampler(sampler: RowSampler) -> State:
    groups = sampler.groups
    return _order_arguments(sampler.order, groups) | {
        "dataset": sampler.dataset,
        "batch_size": None if groups is None else groups.batch_size,
        "drop_last": groups is not None and groups.drop_last,
        "place": getattr(sampler, "_place", None),
        "state": describe_progress(sampler.progress),
    }


def fill_sampler(sampler: RowSampler, state: State) -> RowSampler:
    size = len(state["dataset"])
    sizes = state["block_size"], state["buffer_size"], state["num_samples"]
    order = Order(size, state["shuffle"], _weights(state["summed_weights"]), *sizes)
    groups = None
    if state["groups"] is not None:
        batching = {"batch_size": state["batch_size"], "drop_last": state["drop_last"]}
        groups = Groups(state["groups"], size, order, **batching)
    RowSampler.__init__(sampler, state["dataset"], order, Progress(), groups)
    fill_progress(sampler.progress, state["state"])
    if isinstance(sampler, Shard):
        Shard.__init__(sampler, sampler, state["place"])
    return sampler


def _sampler_format(cls: type[RowSampler]) -> Format:
    def build(state: State) -> RowSampler:
        sampler = object.__new__(cls)
        sampler.__setstate__(state)  # type: ignore[attr-defined]
        return sampler

    return Format(cls, _describe_sampler, build)


def _describe_batches(batches: GroupedBatches) -> State:
    return {name: getattr(batches, name) for name in ("sampler", "batch_size", "drop_last")}


FORMATS = {
    "sampler": _sampler_format(RowSampler),
    "shard": _sampler_format(Shard),
    "unsharded sampler": _sampler_format(UnshardedSampler),
    "grouped batches": Format(
        GroupedBatches, _describe_batches, lambda state: GroupedBatches(**state)
    ),
}

"""Timing: compare results, warm up, interleave, and keep medians with their spread."""

import collections
import gc
import itertools
import statistics
import time
from dataclasses import dataclass, field

import torch

from jitsparse._runtime import backends, memory

#: Every contender whose name begins with ours runs jitsparse. All others but these two are peers.
OURS = "jitsparse"
FIRST = "jitsparse, first call"
PORTABLE = "jitsparse, portable"
LIMIT, FILL = "limit", "fill"


@dataclass
class Options:
    quick: bool = False
    portable: bool = False  # whether to time that back end too

    @property
    def scale(self):
        return 0.004 if self.quick else 1.0


@dataclass
class Result:
    """One case: milliseconds by contender, and the least speed-up wanted over some of them."""

    table: str
    case: str
    ms: dict[str, float]
    spread: dict[str, float] = field(default_factory=dict)  # interquartile range / median
    targets: dict[str, float] = field(default_factory=dict)


@dataclass
class Figure:
    """A measurement that is not a race, with the most or the least that it should be."""

    table: str
    case: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None


def same(ours, theirs):
    """Raise unless two results agree."""
    if isinstance(ours, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            same(*pair)
    else:
        theirs = theirs if isinstance(theirs, torch.Tensor) else torch.as_tensor(theirs)
        tolerance = 1e-3 if ours.is_floating_point() else 0
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def seconds(call, repeats=1):
    sync = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    sync()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    sync()
    return (time.perf_counter() - start) / repeats


class Repeated:
    """A call in a loop such as `result = call()`, which can reuse the memory of dropped results."""

    def __init__(self, call):
        self.call, self.result = call, None

    def prepare(self):
        self(), self()

    def __call__(self):
        self.result = self.call()
        return self.result


class First(Repeated):
    """A call that finds no memory to reuse. It is compiled already."""

    def prepare(self):
        memory.pool.trim(0)


def both_ways(call):
    """Return the contenders for a call of ours with a large result."""
    return {OURS: Repeated(call), FIRST: First(call)}


def race(options, table, case, calls, targets=None, per=None, rounds=7, check=None):
    """Check the result of each of `calls`, then time them in turn.

    `check` takes a contender's name and result, and by default compares that with ours. `per`
    divides a contender's time, for example by its batches. Calls under 5 ms are repeated within a
    round, and those over 1.5 s run in two rounds only.
    """
    if options.portable:
        calls = calls | {PORTABLE: backends.forcing_portable()(lambda ours=calls[OURS]: ours())}
        per = per and per | {PORTABLE: per.get(OURS, 1)}
    warm = _warm_up(calls, check)
    samples = {name: [] for name in calls}
    for turn in range(1 if options.quick else rounds):
        for name, call in calls.items():
            if turn >= 2 and warm[name] > 1.5:
                continue
            once = options.quick or warm[name] > 5e-3 or isinstance(call, First)
            gc.collect(1)
            elapsed = _timed(call, 1 if once else int(0.05 / warm[name]))
            samples[name].append(1e3 * elapsed / (per or {}).get(name, 1))
    ms = {name: statistics.median(times) for name, times in samples.items()}
    spread = {name: _spread(times) for name, times in samples.items()}
    return Result(table, case, ms, spread, {k: v for k, v in (targets or {}).items() if k in ms})


def _warm_up(calls, check):
    """Check every result, and return about how long each call takes."""
    warm, ours = {}, None
    for name, call in calls.items():
        start, result = time.perf_counter(), call()
        first = time.perf_counter() - start
        ours = result if name == OURS else ours
        if name not in (LIMIT, FILL):
            check(name, result) if check else same(ours, result)
        del result
        warm[name] = _timed(call) if first < 1.5 or name.startswith(OURS) else first
    return warm


def _timed(call, repeats=1):
    if not isinstance(call, Repeated):
        return seconds(call, repeats)
    call.prepare()
    elapsed, call.result = seconds(call, repeats), None
    return elapsed


def race_loaders(options, table, case, loaders, check, targets=None, cuts=None, **settings):
    """Time whole epochs, per batch, after `check` has passed the last batch of each.

    `cuts` shortens the epochs of slow contenders. The limit is a call that stands for one epoch.
    """
    counts = {
        name: min(len(loaders[OURS if name == LIMIT else name]), (cuts or {}).get(name, 10**9))
        for name in loaders
    }

    def epoch(name):
        return lambda: collections.deque(itertools.islice(loaders[name], counts[name]), maxlen=1)

    calls = {name: loaders[name] if name == LIMIT else epoch(name) for name in loaders}
    settings["check"] = lambda _, last: check(*last[0])
    return race(options, table, case, calls, targets, counts, **settings)


def _spread(times):
    if len(times) < 2:
        return 0.0
    low, middle, high = statistics.quantiles(times, method="inclusive")
    return (high - low) / middle

"""Timing: warm up, interleave, and keep medians with their spread."""

import collections
import gc
import itertools
import statistics
import time
from dataclasses import dataclass, field

import torch

OURS = "jitsparse"
LIMIT = "limit"


@dataclass
class Options:
    quick: bool = False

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
    """Raise unless two results agree. Every case does this before it is timed."""
    if isinstance(ours, tuple):
        for pair in zip(ours, theirs, strict=True):
            same(*pair)
    else:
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


def race(options, table, case, calls, targets=None, per=None, rounds=7):
    """Time `calls` in turn. `per` divides a contender's time, for example by its batches.

    Calls under 5 ms are repeated within a round, and those over 1.5 s run in three rounds only.
    """
    warm = {name: seconds(call) for name, call in calls.items()}
    warm = {
        name: seconds(calls[name]) if t < 1.5 or name == OURS else t for name, t in warm.items()
    }
    samples = {name: [] for name in calls}
    for turn in range(1 if options.quick else rounds):
        for name, call in calls.items():
            if turn >= 3 and warm[name] > 1.5:
                continue
            gc.collect(1)
            repeats = 1 if options.quick or warm[name] > 5e-3 else int(0.05 / warm[name])
            samples[name].append(1e3 * seconds(call, repeats) / (per or {}).get(name, 1))
    ms = {name: statistics.median(times) for name, times in samples.items()}
    spread = {name: _spread(times) for name, times in samples.items()}
    return Result(table, case, ms, spread, targets or {})


def race_loaders(options, table, case, loaders, targets=None, limits=None, **settings):
    """Time whole epochs, per batch. `limits` cuts the epochs of slow contenders short."""
    counts = {
        name: min(len(loader), (limits or {}).get(name, 10**9)) for name, loader in loaders.items()
    }

    def epoch(name):
        return lambda: collections.deque(itertools.islice(loaders[name], counts[name]), maxlen=1)

    return race(
        options, table, case, {name: epoch(name) for name in loaders}, targets, counts, **settings
    )


def _spread(times):
    if len(times) < 2:
        return 0.0
    low, middle, high = statistics.quantiles(times, method="inclusive")
    return (high - low) / middle

"""Timing: compare results, warm up, interleave, and keep medians with their spread."""

import collections
import contextlib
import functools
import gc
import itertools
import statistics
import time
from dataclasses import KW_ONLY, dataclass, field

import torch

from jitsparse._runtime import backends, memory

#: Every contender whose name begins with ours runs jitsparse. The rest are peers, or limits.
OURS = "jitsparse"
FIRST = "jitsparse, first call"
PORTABLE = "jitsparse, portable"
LIMIT, FILL = "limit", "fill"

FAST_SECONDS = 0.005  # a call up to this long is repeated, to fill a round
SLOW_SECONDS = 1.5  # a longer call runs in two rounds only


@dataclass
class Options:
    quick: bool = False
    portable: bool = False  # whether to time that back end too
    round_seconds: float = 0.05  # for which a fast call is repeated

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
    _: KW_ONLY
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


@contextlib.contextmanager
def limited_to(threads):
    """Have torch, and with it jitsparse, use a number of threads within a block."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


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
        self.call = call
        self.result = None

    def prepare(self):
        self()
        self()  # now there is one dropped result, and one that is held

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


def no_check(name, result):
    """Stand in for a check, where the results are compared elsewhere or cannot be."""


def race(options, table, case, calls, targets=None, *, steps=1, rounds=7, check=None):
    """Check the result of each of `calls`, then time them in turn.

    `check` takes a contender's name and result, and by default compares that with ours. A time is
    divided by the `steps` that a call makes: one number, or one for each contender.
    """
    if not isinstance(steps, dict):
        steps = dict.fromkeys(calls, steps)
    if options.portable:
        calls = calls | {PORTABLE: _on_the_portable_back_end(calls[OURS])}
        steps = steps | {PORTABLE: steps[OURS]}
    warm_seconds = _warm_up(calls, check)
    samples = {name: [] for name in calls}
    for turn in range(1 if options.quick else rounds):
        for name, call in calls.items():
            if turn >= 2 and warm_seconds[name] > SLOW_SECONDS:
                continue
            repeats = 1
            if warm_seconds[name] <= FAST_SECONDS and not (
                options.quick or isinstance(call, First)
            ):
                repeats = max(int(options.round_seconds / warm_seconds[name]), 1)
            gc.collect(1)
            samples[name].append(1e3 * _timed(call, repeats) / steps[name])
    ms = {name: statistics.median(times) for name, times in samples.items()}
    spread = {name: _spread(times) for name, times in samples.items()}
    targets = {name: least for name, least in (targets or {}).items() if name in calls}
    return Result(table, case, ms, spread, targets)


def _on_the_portable_back_end(call):
    def portable_call():
        with backends.forcing_portable():
            return call()

    return portable_call


def _warm_up(calls, check):
    """Check every result, and return about how many seconds each call takes."""
    warm_seconds = {}
    our_result = None
    for name, call in calls.items():
        start = time.perf_counter()
        result = call()
        first_seconds = time.perf_counter() - start
        if name == OURS:
            our_result = result
        if name not in (LIMIT, FILL):
            if check is None:
                same(our_result, result)
            else:
                check(name, result)
        del result
        is_slow_peer = first_seconds > SLOW_SECONDS and not name.startswith(OURS)
        warm_seconds[name] = first_seconds if is_slow_peer else _timed(call)
        if name == OURS and FAST_SECONDS < warm_seconds[name] < SLOW_SECONDS:
            # The second call may compile too, as when it keeps a matrix's transpose.
            warm_seconds[name] = _timed(call)
    return warm_seconds


def _timed(call, repeats=1):
    if not isinstance(call, Repeated):
        return seconds(call, repeats)
    call.prepare()
    elapsed = seconds(call, repeats)
    call.result = None
    return elapsed


def last_of(batches):
    """Run through some batches, and return the last."""
    return collections.deque(batches, maxlen=1)[0]


def race_loaders(
    options, table, case, loaders, check, targets=None, *, most_batches=None, rounds=7
):
    """Time whole epochs, per batch, after `check` has passed the last batch of each.

    `most_batches` shortens the epochs of slow contenders. The limit is a call that stands for one
    of our epochs.
    """
    calls, steps = {}, {}
    for name, loader in loaders.items():
        if name == LIMIT:
            calls[name] = loader
            steps[name] = len(loaders[OURS])
        else:
            steps[name] = min(len(loader), (most_batches or {}).get(name, len(loader)))
            calls[name] = functools.partial(_epoch, loader, steps[name])

    def check_last(_, batch):
        check(*batch)

    return race(options, table, case, calls, targets, steps=steps, rounds=rounds, check=check_last)


def _epoch(loader, n_batches):
    return last_of(itertools.islice(loader, n_batches))


def _spread(times):
    if len(times) < 2:
        return 0.0
    low, middle, high = statistics.quantiles(times, method="inclusive")
    return (high - low) / middle

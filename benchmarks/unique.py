"""`unique`, with its inverse and without."""

import numpy as np
import torch

import jitsparse as js
from benchmarks import limits, peers, workloads
from benchmarks.harness import LIMIT, OURS, Figure, First, both_ways, race, same

TARGETS = {"ids-1e5": 35, "ids-1e6": 25, "hashed": 12, "floats": 4, "distinct": 2, "edges": 50}
AWKWARD = ["sorted", "reversed", "constant", "Zipf", "multiples of 2^32", "one outlier"]
MEDIUM = [10**4, 4 * 10**4, 10**5, 3 * 10**5, 10**6]

fastremap, pandas, polars = map(peers.optional, ("fastremap", "pandas", "polars"))


def run(options):
    n = int(10**7 * options.scale)
    for name, target in (TARGETS | dict.fromkeys(AWKWARD, 1)).items():
        array = workloads.keys(name, n)
        yield _with_inverse(options, name, array, target)
        if array.ndim == 1:
            yield _values_only(options, name, array)
    yield _against_torch(options, 1000, "10⁵", 10**5, 1 / 1.5)
    for size in MEDIUM[: 2 if options.quick else None]:
        for name, span in {"their number": size, "2²⁰": 2**20, "2⁶²": 2**62}.items():
            yield _against_torch(options, size, name, span, 2)
    for name in "ids-1e6", "distinct":
        yield _growth(options, name, n)


def _with_inverse(options, name, array, target):
    x = torch.from_numpy(array)
    dim = 0 if array.ndim == 2 else None
    calls = both_ways(lambda: js.unique(x, return_inverse=True, dim=dim))
    calls["torch"] = lambda: torch.unique(x, return_inverse=True, dim=dim)
    calls["NumPy"] = lambda: np.unique(array, return_inverse=True, axis=dim)
    if pandas:
        calls["pandas"] = lambda: _pandas_rows(array) if dim == 0 else _pandas_elements(array)
    if fastremap and array.dtype.kind == "i":
        calls["fastremap"] = lambda: fastremap.unique(array, return_inverse=True, axis=dim)
    if name.startswith("ids"):
        calls["a lookup table"] = lambda: by_lookup_table(x)
    if polars and name in ("distinct", "floats"):
        calls["Polars"] = lambda: _polars_ranks(array)
    targets = {peer: 1 for peer in calls if not peer.startswith(OURS)} | {"torch": target}
    calls[LIMIT] = limits.moving([array], 8 * len(array))
    values, inverse = (tensor.numpy() for tensor in calls["torch"]())

    def check(_, result):  # the peers' integer types differ
        np.testing.assert_array_equal(result[0], values)
        np.testing.assert_array_equal(np.ravel(result[1]), inverse)

    return race(options, "unique", name, calls, targets, rounds=5, check=check)


def by_lookup_table(ids):
    """Serve small ids that are not negative, as a user who knows that would."""
    is_present = torch.zeros(int(ids.max()) + 1, dtype=torch.bool).index_fill_(0, ids, True)
    ranks = is_present.cumsum(0) - 1
    return is_present.nonzero()[:, 0].numpy(), np.take(ranks.numpy(), ids.numpy())


def _polars_ranks(array):
    inverse = polars.Series(array).rank("dense").to_numpy() - 1
    values = np.empty(inverse.max() + 1, array.dtype)
    values[inverse] = array
    return values, inverse


def _pandas_elements(array):
    return pandas.factorize(array, sort=True)[::-1]


def _pandas_rows(array):
    groups = pandas.DataFrame(array).groupby([0, 1])
    return groups.size().index.to_frame().to_numpy(), groups.ngroup().to_numpy()


def _sort_and_mask(array):
    ordered = np.sort(array)
    first = np.ones(len(array), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    return ordered[first]


def _values_only(options, name, array):
    x = torch.from_numpy(array)
    calls = both_ways(lambda: js.unique(x)) | {"np.sort and a mask": lambda: _sort_and_mask(array)}
    if polars:
        series = polars.Series(array)
        calls["Polars"] = lambda: series.unique().sort().to_numpy(writable=False)
    targets = {peer: 1 for peer in calls if not peer.startswith(OURS)}
    calls[LIMIT] = limits.moving([array], js.unique(x).nbytes)
    return race(options, "values", name, calls, targets)


def _against_torch(options, size, name, span, target):
    x = torch.from_numpy(np.random.default_rng(0).integers(0, span, size))
    calls = {
        OURS: lambda: js.unique(x, return_inverse=True),
        "torch": lambda: torch.unique(x, return_inverse=True),
    }
    return race(options, "medium", f"{size:,} keys below {name}", calls, {"torch": target})


def _growth(options, name, n):
    inputs = {size: torch.from_numpy(workloads.keys(name, size)) for size in (n, 10 * n)}
    calls = {
        f"{OURS} {size}": First(lambda x=x: js.unique(x, return_inverse=True))
        for size, x in inputs.items()
    }

    def check(_, result):
        values, inverse = result
        same(values[inverse], inputs[len(inverse)])
        assert (values[1:] > values[:-1]).all()

    small, large = race(options, "", "", calls, rounds=3, check=check).ms.values()
    return Figure(
        "growth", f"{name}: a first call on 10⁸ elements over one on 10⁷", large / small, "×"
    )

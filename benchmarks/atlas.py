"""From several `.h5ad` files to batches, and reading text."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

import jitsparse as js
from benchmarks import footprint, peers, workloads
from benchmarks.harness import OURS, Figure, race, race_loaders, same

LABELS = ["type", "donor", "site", "depth"]
CONVERTED = "jitsparse, converted"

anndata, datasets = map(peers.optional, ("anndata", "sklearn.datasets"))


def run(options):
    with tempfile.TemporaryDirectory() as name:
        if anndata:
            yield from _atlas(options, Path(name))
        yield _view(options)
        yield from _text(options, Path(name))


def _write_part(path, number, n_cells):
    import pandas as pd

    rng = np.random.default_rng(number)
    genes = [f"gene{i}" for i in rng.permutation(21_000)[:20_000]]
    counts = workloads.whole_counts(workloads.even_rows(n_cells, len(genes), 1_600, number))
    obs = {
        "type": rng.choice([f"type{i}" for i in range(number, number + 20)], n_cells),
        "donor": [f"donor{3 * number + 3 * i // n_cells}" for i in range(n_cells)],
        "site": rng.choice(["blood", "lung"], n_cells),
        "depth": rng.random(n_cells),
    }
    obs = pd.DataFrame(obs, index=[f"{number}-{i}" for i in range(n_cells)])
    part = anndata.AnnData(scipy.sparse.csr_matrix(counts), obs, var=pd.DataFrame(index=genes))
    part.write_h5ad(path, compression="gzip", compression_opts=1)


def _atlas(options, folder):
    paths = [folder / f"{number}.h5ad" for number in range(4)]
    n_cells = int(25_000 * options.scale)
    for number, path in enumerate(paths):
        _write_part(path, number, n_cells)
    plain, compact, theirs = (folder / name for name in ("plain.npz", "compact.npz", "all.h5ad"))
    calls = {
        OURS: lambda: js.convert(paths, plain, join="outer", labels=LABELS, force=True),
        "anndata.concat": lambda: anndata.concat(
            [anndata.read_h5ad(path) for path in paths], join="outer"
        ).write_h5ad(theirs),
    }

    def check(name, _):
        if name != OURS:  # both files exist by now
            expected = anndata.read_h5ad(theirs, backed="r").X[np.arange(0, n_cells * 4, 97)]
            same(js.load(plain)[::97][0].to_dense(), peers.wrap(expected, "dense"))

    targets = {"anndata.concat": 1}
    yield race(options, "convert", "atlas, outer join", calls, targets, rounds=1, check=check)
    flags = "--join=outer", "--compact", *(f"--labels={label}" for label in LABELS)
    peak = footprint.anonymous("-m", "jitsparse", "convert", *paths, compact, *flags)
    yield Figure("atlas", "anonymous memory of a compact conversion", peak, "MB", at_most=1000)
    share = 100 * compact.stat().st_size / plain.stat().st_size
    yield Figure("atlas", "size of the compact file beside the plain one", share, "%", at_most=55)

    for path in paths:
        js.convert(path, path.with_suffix(".npz"), labels=LABELS)
    view = js.concat([js.load(path.with_suffix(".npz")) for path in paths], join="outer")
    whole = js.load(plain)
    numbers = dict(zip(whole.fields[-1].tolist(), itertools.count()))  # no two depths are equal

    def check_batch(x, *labels):
        expected = whole[[numbers[depth] for depth in labels[-1].tolist()]]
        same((x.to_dense(), *labels), (expected[0].to_dense(), *expected[1:]))

    for name, dataset, least in (
        ("compact", js.load(compact), 1),
        ("concat of four files", view, 0.5),
    ):
        for layout in "matrix", "dense":
            loaders = {
                key: js.SparseLoader(source, 1024, shuffle=True, layout=layout)
                for key, source in {OURS: dataset, CONVERTED: whole}.items()
            }
            case = f"atlas, {name} → {layout}"
            targets = {CONVERTED: least}
            yield race_loaders(options, "views", case, loaders, check_batch, targets, rounds=3)


def _view(options):
    X = workloads.matrix("cells", options.scale)
    y = np.arange(X.shape[0])
    genes = np.sort(np.random.default_rng(0).permutation(20_000)[:2000])
    ours = js.SparseLoader(
        js.SparseDataset(X, y).select(columns=genes), 1024, shuffle=True, layout="dense"
    )
    check = peers.rows_of(X, "dense", lambda rows: rows[:, genes])
    theirs = peers.Then(
        peers.tuned_scipy(X, y, 1024, "scipy"), lambda rows: peers.wrap(rows[:, genes], "dense")
    )
    loaders = {OURS: ours, "tuned SciPy": theirs}
    return race_loaders(
        options, "views", "2,000 columns of cells → dense", loaders, check, {"tuned SciPy": 5}
    )


def _mmread(path):
    return scipy.io.mmread(path, spmatrix=False).tocsr()


def _text(options, folder):
    for size, megabytes in ("small", 30), ("large", 300):
        X = workloads.even_rows(int(500 * megabytes * options.scale), 300, 100)
        clean, messy = folder / "clean.mtx", folder / "messy.mtx"
        scipy.io.mmwrite(clean, X)
        messy.write_bytes(clean.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
        for flaw, path in ("", clean), (", with CRLF and a blank line", messy):
            calls = {
                OURS: lambda path=path: js.load(path).fields[0].to_torch(),
                "mmread": lambda path=path: peers.wrap(_mmread(path), "csr"),
            }
            yield race(options, "text", f"{size} .mtx{flaw}", calls, {"mmread": 1 / 3}, rounds=3)
    yield _memory(".mtx: peak memory over mmread's", clean, _mmread)
    if datasets:
        path = folder / "a.svm"
        rows = X[: X.shape[0] // 4]
        datasets.dump_svmlight_file(rows, np.ones(rows.shape[0]), str(path))
        yield _memory(
            "svmlight: peak memory over scikit-learn's", path, datasets.load_svmlight_file
        )


def _memory(case, path, theirs):
    ours, other = (
        footprint.probe("reading", path, name, MALLOC_MMAP_THRESHOLD_="65536")[0]
        for name in ("jitsparse.load", f"{theirs.__module__}.{theirs.__name__}")
    )
    return Figure("atlas", case, ours / max(other, 1), "×", at_most=1.5)

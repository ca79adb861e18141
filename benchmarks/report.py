"""Drawing the tables and the chart from saved results.

A page asks for a table with `<!-- name -->` and `<!-- end -->` on lines of their own.
"""

import re
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import FILL, LIMIT, OURS

ROOT = Path(__file__).parents[1]
PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "speed.svg"
README = ROOT / "README.md"
REAL, GENERATED = "real", "generated"
#: By the number of threads, the name under which the real suite's results are saved.
REAL_TABLES = {1: "real, one thread", 2: "real, two threads"}
MOST_COLUMNS = 5  # of contenders in a table; more get a line each


class Job(NamedTuple):
    """A bar of the chart: the table and the case of its result, its label, and its kind of data."""

    table: str
    case: str
    label: str
    data: str = GENERATED


#: The README's table: each job, and the line of ours that does it.
HEADLINES = {
    Job("replacing", "A batch of 256 texts", "Shuffled batches of 256 texts", REAL): (
        "[`SparseLoader(SparseDataset(X, y), 256)`](docs/loading.md)"
    ),
    Job("intents", "SparseEmbeddingBag, batches of 256", "A step of a text classifier", REAL): (
        "[`SparseEmbeddingBag`](docs/training.md#sparseembeddingbag), from that loader"
    ),
    Job("steps", "VAE on pbmc", "A step of a VAE on 1,000 genes", REAL): (
        "[`negative_binomial_nll_loss(log_mean, counts, log_theta)`](docs/training.md#losses)"
    ),
    Job("steps", "VAE on 25,000 genes", "A step of a VAE on 25,000 genes"): "The same",
    Job("scvi", "`SCVI` on pbmc", "A step of scvi-tools' `SCVI` on 1,000 genes", REAL): (
        "[A data module and a loss of ours](docs/scverse.md#scvi-tools)"
    ),
    Job(
        "scanpy",
        "QC, normalising, variable genes and PCA",
        "scanpy's QC to PCA, on 200,000 cells that are packed already",
    ): "[`load(packed).to_anndata(lazy=True)`](docs/scverse.md#scanpy)",
    Job("parquet", "A shuffled batch of 256 of those cells", "Shuffled epochs over Parquet"): (
        "[`convert(folder, packed)`](docs/files.md#parquet-and-arrow) once, then the loader"
    ),
    Job("retrieval", "banking77", "The 10 nearest of 10,003 texts", REAL): (
        "[`matmul_topk(queries, index, 10)`](docs/operations.md#matmul_topk)"
    ),
    Job(
        "replacing",
        "The Cora graph times 64 features, with backward",
        "A graph times 64 features, with backward",
        REAL,
    ): "[`matmul(A, B)`](docs/operations.md#matmul)",
    Job(
        "replacing",
        "Renumbering the hashed words of 10,003 texts",
        "Renumbering the hashed words of 10,003 texts",
        REAL,
    ): "[`unique(x, return_inverse=True)`](docs/operations.md#unique)",
    Job("replacing", "All pairs of 1,000 items", "All pairs of 1,000 items"): (
        "[`combinations(x)`](docs/operations.md#combinations)"
    ),
}

JOBS = {
    "Training steps": [
        Job("steps", "VAE on pbmc", "VAE on 1,000 genes, batches of 128", REAL),
        Job("intents", "SparseEmbeddingBag, batches of 32", "Text classifier, batches of 32", REAL),
        Job(
            "intents", "SparseEmbeddingBag, batches of 256", "Text classifier, batches of 256", REAL
        ),
        Job("steps", "VAE on 25,000 genes", "VAE on 25,000 genes, batches of 256"),
        Job("steps", "VAE on 2,000 most frequent genes", "VAE on the 2,000 commonest of those"),
        Job(
            "training",
            "hashed text, Adam, batches of 1,024",
            "Classifier on hashed text, with Adam",
        ),
        Job(
            "training", "hashed text, SGD, batches of 1,024", "Classifier on hashed text, with SGD"
        ),
        Job("training", "cells, fused Adam, SparseLinear", "Classifier on 20,000 genes"),
    ],
    "Loading": [
        Job("loader", "table → matrix", "1,024 rows of 75 entries, as a `CSRMatrix`"),
        Job("loader", "cells → matrix", "1,024 rows of 1,500 entries, as a `CSRMatrix`"),
        Job("loader", "cells → coo", "1,024 rows of 1,500 entries, as COO"),
        Job(
            "batches",
            "prepared, from a view of a packed file",
            "1,024 cells, 2,000 genes chosen and normalised",
        ),
        Job("epochs", "cold, true shuffle", "An epoch from the disk, shuffled by row"),
        Job("epochs", "cold, blocks of 64", "An epoch from the disk, shuffled in blocks of 64"),
        Job("converted", "cells → coo", "A first epoch from `.h5ad`, conversion included"),
        Job("text", "large .mtx", "Reading Matrix Market"),
    ],
    "Operations": [
        Job("losses", "negative binomial on counts", "Negative binomial loss"),
        Job("losses", "`binary_cross_entropy_with_logits` on labels", "Loss over 100,000 labels"),
        Job("backward", "uniform", "`matmul` with backward, 25 million entries"),
        Job("retrieval", "banking77", "`matmul_topk`: 10 nearest of 10,003 texts", REAL),
        Job("products", "`A @ A`, 80,000 nodes of 11 edges", "`A @ A` of a graph"),
        Job("products", "`X.T @ X`, 12,000 cells × 2,000 genes", "`X.T @ X` of counts"),
        Job("tiny", "product", "`matmul` of 4 rows"),
        Job("matrices", "A + B", "`A + B`"),
        Job("matrices", "var(0)", "Variance of each column"),
        Job("unique", "ids-1e5", "`unique` of 10⁷ ids, with the inverse"),
        Job("unique", "distinct", "`unique` of 10⁷ distinct keys, with the inverse"),
        Job("values", "distinct", "`unique` of 10⁷ distinct keys, values alone"),
        Job("combinations", "C(5000, 2)", "`combinations`, 2 of 5,000"),
    ],
}


def number(value):
    """Write three significant digits."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def verdicts(row):
    """Return each of a result's targets in words, with whether it was met."""
    if "ms" in row:
        ms = row["ms"]
        targets = row["targets"].items()
        return {f"{least:.3g}× {peer}": ms[peer] / ms[OURS] >= least for peer, least in targets}
    value, unit = row["value"], row["unit"]
    outcomes = {}
    if row["at_most"] is not None:
        outcomes[f"at most {number(row['at_most'])} {unit}"] = value <= row["at_most"]
    if row["at_least"] is not None:
        outcomes[f"at least {number(row['at_least'])} {unit}"] = value >= row["at_least"]
    return outcomes


def line(row):
    """Return one result with its targets, as a run prints it."""
    if "value" in row:
        parts = [_figure(row)[1]]
    else:
        parts = [f"{name} {_cell(row, name)}" for name in row["ms"]]
        if min(row["ms"], key=row["ms"].get) != LIMIT and LIMIT in row["ms"]:
            parts.append("THE LIMIT WAS BEATEN")
    parts += [f"{'met' if met else 'MISSED'}: {text}" for text, met in verdicts(row).items()]
    return f"{row['table']}: {row['case']} | {' | '.join(parts)}"


def table(rows):
    """Return results of one kind as Markdown."""
    if "value" in rows[0]:
        lines = [["Case", "Measured"], *map(_figure, rows)]
    else:
        names = list(dict.fromkeys(name for row in rows for name in row["ms"]))
        names.sort(key=lambda name: (name == LIMIT, name == FILL, not name.startswith(OURS)))
        lines = _one_line_each(rows) if len(names) > MOST_COLUMNS else _side_by_side(rows, names)
    return _markdown(lines)


def _side_by_side(rows, names):
    lines = [["Case", *names]]
    for row in rows:
        lines.append([row["case"], *(_cell(row, name) for name in names)])
    return lines


def _one_line_each(rows):
    lines = [["Case", "Contender", "Time"]]
    for row in rows:
        for name in row["ms"]:
            lines.append([row["case"] if name == OURS else "", name, _cell(row, name)])
    return lines


def _markdown(lines):
    lines = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figure(row):
    return [row["case"], f"{number(row['value'])} {row['unit']}"]


def _time(row, name):
    return f"{number(row['ms'][name])} ±{row['spread'][name]:.0%}"


def _cell(row, name):
    ms = row["ms"]
    if name not in ms:
        return ""
    time = _time(row, name)
    return time if name == OURS else f"{time} ({number(ms[name] / ms[OURS])}×)"


def real_table(rows):
    """Return the real suite as Markdown: each speed-up on two threads, and in brackets on one."""
    races = {(row["table"], row["case"]): row["ms"] for row in rows if "ms" in row}
    by_operation = {}
    for (table_name, case), ms in races.items():
        if table_name == REAL_TABLES[2]:
            operation, _, matrix = case.rpartition(" on ")
            by_operation.setdefault(operation, {})[matrix] = ms, races[REAL_TABLES[1], case]

    matrices = list(next(iter(by_operation.values())))
    lines = [["Operation", "Fastest peer", *matrices]]
    for operation, by_matrix in by_operation.items():
        winners = [against_the_fastest_peer(two)[1] for two, _ in by_matrix.values()]
        cells = [f"{_speedup(two)} ({_speedup(one)})" for two, one in by_matrix.values()]
        lines.append([operation, "; ".join(dict.fromkeys(winners)), *cells])
    return _markdown(lines)


def _speedup(ms):
    """Write the speed-up over the fastest peer, in bold if that peer wins."""
    ratio, _ = against_the_fastest_peer(ms)
    if ratio < 1:
        return f"**{min(ratio, 0.99):.2f}**"
    return f"{ratio:.1f}" if ratio < 10 else f"{ratio:.0f}"


def rows_of(saved):
    return [row for suite in saved["suites"].values() for row in suite]


def tables(saved):
    """Return the Markdown of every table, by name."""
    rows = rows_of(saved)
    names = dict.fromkeys(row["table"] for row in rows)
    settings = saved["machine"] | {"results": f"`benchmarks/results/{saved['name']}.json`"}
    machine = [f"| {name} | {value} |" for name, value in settings.items()]
    drawn = {name: table([row for row in rows if row["table"] == name]) for name in names}

    # The manual gives each figure once, so its two summaries leave out what it shows elsewhere.
    shown = {*re.findall(r"<!-- (\w+) -->", PAGE.read_text("utf-8")), *REAL_TABLES.values()}
    all_jobs = [pair for group in jobs_of(saved).values() for pair in group]
    jobs = [(job, row) for job, row in all_jobs if job.table not in shown]
    job_rows = [row for _, row in jobs]
    others = [row for row in rows if row["table"] not in shown and row not in job_rows]
    races = [row for row in others if _peers(row.get("ms", {}))]
    lost = [row for row in races if against_the_fastest_peer(row["ms"])[0] < 1]
    return drawn | {
        "machine": "\n".join(["| Measured on | |", "| --- | --- |", *machine]),
        "jobs": _summary(["Case", "Data"], [([job.label, job.data], row) for job, row in jobs]),
        "lost": _summary(["Suite", "Case"], [([row["table"], row["case"]], row) for row in lost]),
        "real": real_table(rows),
        "headline": _headlines(rows),
    }


def _headlines(rows):
    times = {(row["table"], row["case"]): row.get("ms") for row in rows}
    lines = [["Job", "Data", "Write", "Gain", "Over"]]
    for job, write in HEADLINES.items():
        ratio, peer = against_the_fastest_peer(times[job.table, job.case])
        lines.append([job.label, job.data, write, f"{ratio:.1f}×", peer])
    return _markdown(lines)


def jobs_of(saved):
    """Return each bar's job and result, by kind of job."""
    rows = {(row["table"], row["case"]): row for row in rows_of(saved)}
    return {kind: [(job, rows[job.table, job.case]) for job in jobs] for kind, jobs in JOBS.items()}


def _summary(headings, labelled_rows):
    lines = [[*headings, OURS, "Fastest peer", "Peer's time", "Speed-up"]]
    for labels, row in labelled_rows:
        ratio, peer = against_the_fastest_peer(row["ms"])
        lines.append([*labels, _time(row, OURS), peer, _time(row, peer), f"{number(ratio)}×"])
    return _markdown(lines)


def fill(text, drawn):
    """Return a page with the tables that it asks for."""
    pattern = r"(?ms)^<!-- (\w+) -->$.*?^<!-- end -->$"

    def redrawn(match):
        name = match[1]
        return f"<!-- {name} -->\n{drawn[name]}\n<!-- end -->"

    return re.sub(pattern, redrawn, text)


def publish(saved):
    for page in PAGE, README:
        page.write_text(fill(page.read_text("utf-8"), tables(saved)), "utf-8")
    chart(saved, CHART)


def _peers(ms):
    return [name for name in ms if not name.startswith((OURS, LIMIT, FILL))]


def against_the_fastest_peer(ms):
    """Return its time over ours, and its name."""
    peer = min(_peers(ms), key=ms.get)
    return ms[peer] / ms[OURS], peer


def _chart_label(job):
    return job.label.replace("`", "") + (" (real data)" if job.data == REAL else "")


def chart(saved, path):
    import matplotlib
    from matplotlib.figure import Figure

    groups = jobs_of(saved)
    ratios = [against_the_fastest_peer(row["ms"])[0] for jobs in groups.values() for _, row in jobs]
    limits = min(*ratios, 1) / 1.2, max(ratios) * 12  # the longest bar needs room for its label
    figure = Figure(figsize=(10, 8.5), layout="constrained")
    figure.suptitle("jitsparse against the fastest peer for each job", weight="bold")
    panels = figure.subplots(len(groups), sharex=True, height_ratios=[*map(len, groups.values())])
    for axes, (kind, jobs) in zip(panels, groups.items(), strict=True):
        for place, (_, row) in enumerate(jobs):
            ratio, peer = against_the_fastest_peer(row["ms"])
            axes.barh(place, ratio - 1, left=1, color="#2a6f97" if ratio >= 1 else "#bc4749")
            axes.text(
                1.06 * max(ratio, 1),
                place,
                f"{number(ratio)}× {peer}".replace("`", ""),
                va="center",
            )
        axes.set_yticks(range(len(jobs)), [_chart_label(job) for job, _ in jobs])
        axes.set_title(kind, loc="left", weight="bold", size="medium")
        axes.set(xscale="log", xlim=limits, ylim=(len(jobs) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Times as fast, on {saved['machine']['CPU']}")
    axes.set_xticks([0.25, 0.5, 1, 2, 5, 10])
    axes.xaxis.set_major_formatter("{x:g}×")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jitsparse"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)

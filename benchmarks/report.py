"""Drawing the tables and the chart from saved results.

A page asks for a table with `<!-- name -->` and `<!-- end -->` on lines of their own.
"""

import re
from pathlib import Path

from benchmarks.harness import FILL, LIMIT, OURS

ROOT = Path(__file__).parents[1]
PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "speed.svg"
README = ROOT / "README.md"
#: By kind of job, the table and case of each bar, and its label.
JOBS = {
    "Whole jobs": [
        ("steps", "VAE on 25,000 genes", "A VAE's step on 25,000 genes"),
        (
            "training",
            "hashed text, Adam, batches of 1,024",
            "A classifier's step on hashed text",
        ),
        ("training", "cells, fused Adam, SparseLinear", "A classifier's step on cells"),
        ("epochs", "cold, blocks of 64", "A shuffled epoch of 100,000 cells, from the disk"),
        ("steps", "VAE on 2,000 most frequent genes", "A VAE's step on the 2,000 commonest genes"),
        ("converted", "cells → coo", "A first epoch from .h5ad, conversion included"),
    ],
    "Loading": [
        ("loader", "table → coo", "A batch of 800,000 × 300"),
        ("loader", "cells → coo", "A batch of 50,000 × 20,000"),
        (
            "batches",
            "prepared, from a view of a packed file",
            "A normalised batch of some genes",
        ),
        ("text", "large .mtx", "Reading Matrix Market"),
    ],
    "Operations": [
        ("losses", "negative binomial on counts", "Negative binomial loss"),
        ("losses", "`binary_cross_entropy_with_logits` on labels", "Loss over 100,000 labels"),
        ("backward", "uniform", "matmul with backward, 25 million entries"),
        ("matrices", "A + B", "A + B"),
        ("matrices", "var(0)", "Variance of each column"),
        ("unique", "ids-1e5", "unique, 10⁷ ids"),
        ("unique", "distinct", "unique, 10⁷ distinct keys"),
        ("combinations", "C(5000, 2)", "combinations, 2 of 5,000"),
    ],
}
HEADLINES = 4  # the first whole jobs, which the README repeats


def number(value):
    """Write three significant digits."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def verdicts(row):
    """Return each of a result's targets in words, with whether it was met."""
    if "value" in row:
        value, most, least = row["value"], row["at_most"], row["at_least"]
        bounds = {"most": most, "least": least}
        met = {"most": most is None or value <= most, "least": least is None or value >= least}
        return {f"at {k} {number(v)} {row['unit']}": met[k] for k, v in bounds.items() if v}
    ms = row["ms"]
    return {f"{x:.3g}× {name}": ms[name] / ms[OURS] >= x for name, x in row["targets"].items()}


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
        lines = [["Case", *names], *([r["case"], *(_cell(r, n) for n in names)] for r in rows)]
    return _markdown(lines)


def _markdown(lines):
    lines = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figure(row):
    return [row["case"], f"{number(row['value'])} {row['unit']}"]


def _cell(row, name):
    ms = row["ms"]
    if name not in ms:
        return ""
    time = f"{number(ms[name])} ±{row['spread'][name]:.0%}"
    return time if name == OURS else f"{time} ({number(ms[name] / ms[OURS])}×)"


def rows_of(saved):
    return [row for suite in saved["suites"].values() for row in suite]


def tables(saved):
    """Return the Markdown of every table, by name."""
    rows = rows_of(saved)
    names = dict.fromkeys(row["table"] for row in rows)
    facts = saved["machine"] | {"results": f"`benchmarks/results/{saved['name']}.json`"}
    machine = [f"| {name} | {value} |" for name, value in facts.items()]
    drawn = {name: table([row for row in rows if row["table"] == name]) for name in names}
    jobs = [pair for group in jobs_of(saved).values() for pair in group]
    races = [(f"{row['table']}: {row['case']}", row) for row in rows if _peers(row.get("ms", {}))]
    lost = [(label, row) for label, row in races if against_the_fastest_peer(row["ms"])[0] < 1]
    headline = [["On two CPU cores", "Speed", "Over the fastest peer"]]
    for label, row in jobs[:HEADLINES]:
        ratio, peer = against_the_fastest_peer(row["ms"])
        headline.append([label, f"{ratio:.1f}×", peer])
    return drawn | {
        "machine": "\n".join(["| Measured on | |", "| --- | --- |", *machine]),
        "jobs": _summary(jobs),
        "lost": _summary(lost),
        "headline": _markdown(headline),
    }


def jobs_of(saved):
    """Return the label and the result of each bar, by kind of job."""
    rows = {(row["table"], row["case"]): row for row in rows_of(saved)}
    return {kind: [(bar[2], rows[bar[:2]]) for bar in bars] for kind, bars in JOBS.items()}


def _summary(labelled):
    lines = [["Case", OURS, "Fastest peer", "Its time, and that over ours"]]
    for label, row in labelled:
        _, peer = against_the_fastest_peer(row["ms"])
        lines.append([label, _cell(row, OURS), peer, _cell(row, peer)])
    return _markdown(lines)


def fill(text, drawn):
    """Return a page with the tables that it asks for."""
    pattern = r"(?ms)^<!-- (\w+) -->$.*?^<!-- end -->$"
    return re.sub(pattern, lambda m: f"<!-- {m[1]} -->\n{drawn[m[1]]}\n<!-- end -->", text)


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


def chart(saved, path):
    import matplotlib
    from matplotlib.figure import Figure

    groups = jobs_of(saved)
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    figure.suptitle("jitsparse against the fastest peer for each job", weight="bold")
    panels = figure.subplots(len(groups), sharex=True, height_ratios=[*map(len, groups.values())])
    for axes, (kind, jobs) in zip(panels, groups.items(), strict=True):
        for place, (_, row) in enumerate(jobs):
            ratio, peer = against_the_fastest_peer(row["ms"])
            axes.barh(place, ratio - 1, left=1, color="#2a6f97" if ratio >= 1 else "#bc4749")
            axes.text(1.06 * max(ratio, 1), place, f"{number(ratio)}× {peer}", va="center")
        axes.set_yticks(range(len(jobs)), [label for label, _ in jobs])
        axes.set_title(kind, loc="left", weight="bold", size="medium")
        axes.set(xscale="log", xlim=(0.3, 1000), ylim=(len(jobs) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Times as fast, on {saved['machine']['CPU']}")
    axes.xaxis.set_major_formatter("{x:g}×")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jitsparse"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)

"""Drawing the tables and the chart from saved results.

A page asks for a table with `<!-- name -->` and `<!-- end -->` on lines of their own.
"""

import re
from pathlib import Path

from benchmarks.harness import LIMIT, OURS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs" / "performance.md"]
CHART = ROOT / "docs" / "speed.svg"
#: The table, case and peer of each bar, and its label.
BARS = [
    ("loader", "table → coo", "tuned SciPy", "Loader, 800,000 × 300"),
    ("loader", "cells → coo", "tuned SciPy", "Loader, 50,000 × 20,000"),
    ("mapped", "cells → coo", "scDataset", "Loader from a file, 50,000 × 20,000"),
    ("training", "hashed text, Adam, batches of 1,024", "nn.EmbeddingBag", "A step on hashed text"),
    ("forward", "uniform", "torch.mm", "matmul, 25 million entries"),
    ("backward", "uniform", "torch.sparse.mm", "matmul with backward"),
    ("unique", "ids-1e5", "torch", "unique, 10⁷ ids"),
    ("unique", "distinct", "torch", "unique, 10⁷ distinct keys"),
    ("combinations", "C(5000, 2)", "torch", "combinations, 2 of 5,000"),
]


def number(value):
    """Write three significant digits."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(rows):
    """Return results of one kind as Markdown."""
    if "value" in rows[0]:
        lines = [["Case", "Measured", "Target"], *map(_figure, rows)]
    else:
        names = list(dict.fromkeys(name for row in rows for name in row["ms"]))
        names.sort(key=lambda name: name == LIMIT)
        lines = [["Case", *names, "Target"], *(_result(row, names) for row in rows)]
        if not any(row["targets"] for row in rows):
            lines = [line[:-1] for line in lines]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figure(row):
    value, unit, most, least = row["value"], row["unit"], row["at_most"], row.get("at_least")
    target = ""
    if most is not None:
        target = f"at most {number(most)} {unit}" + ": **missed**" * (value > most)
    if least is not None:
        target = f"at least {number(least)} {unit}" + ": **missed**" * (value < least)
    return [row["case"], f"{number(value)} {unit}", target]


def _result(row, names):
    ms = row["ms"]

    def cell(name):
        if name not in ms:
            return ""
        time = f"{number(ms[name])} ±{row['spread'][name]:.0%}"
        return time if name == OURS else f"{time} ({number(ms[name] / ms[OURS])}×)"

    targets = [
        f"{least:.3g}× {name}" + ": **missed**" * (ms[name] / ms[OURS] < least)
        for name, least in row["targets"].items()
        if least != 1 or len(row["targets"]) == 1 or name == "torch" or ms[name] < ms[OURS]
    ]
    return [row["case"], *map(cell, names), "; ".join(targets)]


def tables(saved):
    """Return the Markdown of every table, by name."""
    rows = [row for suite in saved["suites"].values() for row in suite]
    names = dict.fromkeys(row["table"] for row in rows)
    machine = [f"| {name} | {value} |" for name, value in saved["machine"].items()]
    drawn = {name: table([row for row in rows if row["table"] == name]) for name in names}
    return drawn | {"machine": "\n".join(["| | |", "| --- | --- |", *machine])}


def fill(text, drawn):
    """Return a page with the tables that it asks for."""
    pattern = r"(?ms)^<!-- (\w+) -->$.*?^<!-- end -->$"
    return re.sub(pattern, lambda m: f"<!-- {m[1]} -->\n{drawn[m[1]]}\n<!-- end -->", text)


def publish(saved):
    for page in PAGES:
        page.write_text(fill(page.read_text("utf-8"), tables(saved)), "utf-8")
    chart(saved, CHART)


def chart(saved, path):
    import matplotlib
    from matplotlib.figure import Figure

    ms = {(r["table"], r["case"]): r.get("ms") for suite in saved["suites"].values() for r in suite}
    ratios = [ms[table, case][peer] / ms[table, case][OURS] for table, case, peer, _ in BARS]
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([bar[3] for bar in BARS], [r - 1 for r in ratios], left=1, color="#2a6f97")
    labels = [f"{number(ratio)}× {bar[2]}" for ratio, bar in zip(ratios, BARS, strict=True)]
    axes.bar_label(bars, labels, padding=4)
    axes.set(xscale="log", xlim=(1, 4 * max(ratios)))
    axes.set_xlabel(f"Speed-up on {saved['machine']['CPU']}")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jitsparse"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)

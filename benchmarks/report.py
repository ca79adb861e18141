"""Drawing the tables and the chart from saved results.

A page asks for a table with `<!-- name -->` and `<!-- end -->` on lines of their own.
"""

import re
from pathlib import Path

from benchmarks.harness import FILL, LIMIT, OURS

ROOT = Path(__file__).parents[1]
PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "speed.svg"
#: The table and case of each bar, and its label.
BARS = [
    ("training", "hashed text, Adam, batches of 1,024", "Training step on hashed text"),
    ("training", "cells, fused Adam, SparseLinear", "Training step on cells"),
    ("loader", "table → coo", "Loader, 800,000 × 300"),
    ("loader", "cells → coo", "Loader, 50,000 × 20,000"),
    ("batches", "prepared", "Loader, normalising and choosing genes"),
    ("converted", "cells → coo", "First epoch from .h5ad, conversion included"),
    ("text", "large .mtx", "Reading Matrix Market"),
    ("forward", "uniform", "matmul, 25 million entries"),
    ("backward", "uniform", "matmul with backward"),
    ("unique", "ids-1e5", "unique, 10⁷ ids"),
    ("unique", "distinct", "unique, 10⁷ distinct keys"),
    ("combinations", "C(5000, 2)", "combinations, 2 of 5,000"),
]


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
    lines.insert(1, ["---"] * len(lines[0]))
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
    return drawn | {"machine": "\n".join(["| | |", "| --- | --- |", *machine])}


def fill(text, drawn):
    """Return a page with the tables that it asks for."""
    pattern = r"(?ms)^<!-- (\w+) -->$.*?^<!-- end -->$"
    return re.sub(pattern, lambda m: f"<!-- {m[1]} -->\n{drawn[m[1]]}\n<!-- end -->", text)


def publish(saved):
    PAGE.write_text(fill(PAGE.read_text("utf-8"), tables(saved)), "utf-8")
    chart(saved, CHART)


def against_the_fastest_peer(ms):
    """Return its time over ours, and its name."""
    peer = min((name for name in ms if not name.startswith((OURS, LIMIT, FILL))), key=ms.get)
    return ms[peer] / ms[OURS], peer


def chart(saved, path):
    import matplotlib
    from matplotlib.figure import Figure

    ms = {(row["table"], row["case"]): row.get("ms") for row in rows_of(saved)}
    ratios, peers = zip(*(against_the_fastest_peer(ms[bar[:2]]) for bar in BARS), strict=True)
    figure = Figure(figsize=(8.5, 4), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6f97" if ratio >= 1 else "#bc4749" for ratio in ratios]
    axes.barh([bar[2] for bar in BARS], [r - 1 for r in ratios], left=1, color=colours)
    for place, (ratio, peer) in enumerate(zip(ratios, peers, strict=True)):
        axes.text(1.06 * max(ratio, 1), place, f"{number(ratio)}× {peer}", va="center")
    axes.set(xscale="log", xlim=(0.8 * min(*ratios, 1), 8 * max(ratios)))
    axes.set_xlabel(f"Speed over the fastest peer's, on {saved['machine']['CPU']}")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jitsparse"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)

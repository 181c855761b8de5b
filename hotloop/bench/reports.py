"""Results as rows of plain data, and those as tables and charts."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .catalogue import Case
from .timing import Result

Row = dict[str, Any]
HEAD = "| Case | hotloop, ms | Rate | Of limit | Fastest peer | Peer, ms | Ratio |\n|---|--:|--:|--:|---|--:|--:|"


def row(case: Case, result: Result, checked: list[str]) -> Row:
    names = {"operation": case.operation, "case": case.name, "group": case.group}
    return names | result._asdict() | {"peer": result.peer, "ratio": result.ratio, "checked_against": checked}


def _title(row: Row) -> str:
    return f"{row['operation']} {row['case'].removeprefix(row['operation'].removesuffix('-cell')).strip()}".strip()


def line(row: Row) -> str:
    """One result as a line of the Markdown table that starts with `HEAD`."""
    seconds, peer = row["seconds"], row["peer"]
    cells = [f"{_title(row) + ' (not checked)' * (not row['checked_against']):44}", f"{seconds['hotloop'] * 1e3:8.4g}"]
    cells += (
        [f"{row['rate'] / 1e9:4.0f} G{row['unit']:6}", f"{row['share']:4.0%}"] if row["rate"] else [" " * 12, " " * 4]
    )
    cells += (
        [f"{peer:19}", f"{seconds[peer] * 1e3:8.4g}", f"{row['ratio']:5.2f}x"] if peer else ["none installed", "", ""]
    )
    return f"| {' | '.join(cells)} |"


def _groups(rows: Sequence[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for result in rows:
        if result["peer"]:
            groups.setdefault(result["group"], []).append(result)
    return groups


def summary(rows: Sequence[Row]) -> str:
    """A Markdown table with a line for each group of cases. It is empty if no group has more than one."""
    lines = ["| Cases | Number | Fastest peers | Geometric mean | Lowest | Highest |", "|---|--:|---|--:|--:|--:|"]
    for name, group in (groups := _groups(rows)).items():
        ratios = [result["ratio"] for result in group]
        peers = sorted({result["peer"].partition("-")[0] for result in group})
        figures = (f"{figure(ratios):.2f}x" for figure in (statistics.geometric_mean, min, max))
        lines.append(f"| {name} | {len(group)} | {', '.join(peers)} | {' | '.join(figures)} |")
    return "\n".join(lines) if any(len(group) > 1 for group in groups.values()) else ""


def chart(rows: Sequence[Row], title: str, path: Path) -> None:
    """Draw a bar for each case; or, if there are many, a bar for each group's mean with a dot for each case."""
    import matplotlib
    from matplotlib.figure import Figure

    raced = [result for result in rows if result["peer"]]
    if not raced:
        raise ValueError("a chart needs a peer to compare with, but none is installed")
    bars = _groups(raced) if len(raced) > 24 else {_title(result): [result] for result in raced}
    figure = Figure((8, 1.2 + 0.26 * len(bars)), layout="constrained")
    axes, ticks = figure.subplots(), [0.25, 0.5, 1, 2, 4, 8, 16]
    for place, group in enumerate(bars.values()):
        mean = statistics.geometric_mean(ratios := [result["ratio"] for result in group])
        axes.barh(place, mean - 1, 0.7, left=1, color="#4c8fd0" if mean >= 1 else "#d9774a")
        axes.plot(ratios, [place] * len(ratios), ".", color="#222222", markersize=3)
        axes.text(1.01, place, f"{mean:.2f}x", transform=axes.get_yaxis_transform(), va="center")
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(bars)), list(bars))
    axes.set(
        xlim=(min(low, 0.9), max(high, 1.1)),
        ylim=(len(bars) - 0.4, -0.6),
        xlabel="The fastest peer's time over hotloop's",
    )
    axes.minorticks_off()
    axes.axvline(1, color="#222222", linewidth=0.8)
    figure.suptitle(title, fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path)

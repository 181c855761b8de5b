"""A model's race and profile, which are plain data, as tables and as a chart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

PEERS = "torch", "inductor", "onnxruntime", "openvino"
ROUTES = "accelerate", "backend", "frozen"
Row = dict[str, Any]


def _fastest(results: Sequence[Row], is_ours: bool) -> Row | None:
    timed = [result for result in results if result["seconds"] and result["ours"] == is_ours]
    return min(timed, key=lambda result: result["seconds"], default=None)


def rated(outcomes: Sequence[Row]) -> list[Row]:
    """Each outcome, with whether it is one of our routes, and with the fastest peer's time over its own."""
    results = [outcome | {"ours": outcome["name"].startswith(ROUTES)} for outcome in outcomes]
    peer = _fastest(results, False)
    return [row | {"ratio": peer["seconds"] / row["seconds"] if peer and row["seconds"] else None} for row in results]


def title(model: Row) -> str:
    inputs = ", ".join(f"{given['name']} of {'x'.join(map(str, given['shape'])) or 1}" for given in model["inputs"])
    about = f"{model['class']}, {model['parameters']:,} parameters"
    return f"{model['name']} ({about})\n{model['mode']} in {model['dtype']} on {inputs}"


def _name(result: Row) -> str:
    return "hotloop " * result["ours"] + result["name"]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 0.01 else 1}f}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]], left: Sequence[int]) -> str:
    """A Markdown table whose columns line up. Those with the numbers in `left` hold text, and the others figures."""
    lines = [[cell.replace("|", "\\|") for cell in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = [[(str.ljust if i in left else str.rjust)(c, widths[i]) for i, c in enumerate(line)] for line in lines]
    rule = "|".join("-" * (width + 1) + ("-" if i in left else ":") for i, width in enumerate(widths))
    first, *others = (f"| {' | '.join(line)} |" for line in padded)
    return "\n".join([first, f"|{rule}|", *others])


def _race(results: Sequence[Row]) -> list[str]:
    rows = [
        [
            _name(result),
            _milliseconds(result["seconds"]),
            f"{result['ratio']:.2f}x" if result["ratio"] else "",
            f"{result['first_seconds']:.1f}",
            f"{result['error']:.0e}" if result["error"] else "0",
        ]
        for result in results
        if not result["failure"]
    ]
    parts = [_table(["Contender", "ms", "Ratio", "First result, s", "Error"], rows, [0])] if rows else []
    parts.append("\n".join(f"- {_name(row)} was left out: {row['failure']}" for row in results if row["failure"]))
    if (ours := _fastest(results, True)) and (peer := _fastest(results, False)):
        parts.append(f"{_name(ours)} has {ours['ratio']:.2f}x the speed of the fastest peer, {peer['name']}.")
    return parts


def _shortened(rows: Sequence[Row], most: int, key: str) -> list[Row]:
    """At most so many rows, of which the last stands for all that do not fit."""
    if len(rows) <= most:
        return [*rows]
    rest = rows[most - 1 :]
    totals = {name: sum(row[name] for row in rest) for name in ("calls", "seconds")}
    return [*rows[: most - 1], dict.fromkeys(rows[0], "") | totals | {key: f"{len(rest)} others"}]


def _profile(profile: Row, most: int) -> list[str]:
    def times(row: Row) -> list[str]:
        return [str(row["calls"]), _milliseconds(row["seconds"]), f"{row['seconds'] / profile['seconds']:.1%}"]

    def rate(row: Row) -> list[str]:
        return [f"{row['rate'] / 1e9:.1f} G{row['unit']}", f"{row['share']:.0%}"] if row["rate"] else ["", ""]

    ours, theirs = (sum(row["seconds"] for row in profile[part]) for part in ("nodes", "pytorch"))
    parts = [
        f"A step of hotloop {profile['route']} by node, {_milliseconds(profile['seconds'])} ms in all: "
        f"{_milliseconds(ours)} in our nodes, {_milliseconds(theirs)} on PyTorch, and "
        f"{_milliseconds(profile['elsewhere_seconds'])} outside the graphs."
    ]
    if rows := [[r["node"], r["shapes"], *times(r), *rate(r)] for r in _shortened(profile["nodes"], most, "node")]:
        parts.append(_table(["Node", "Shapes", "Calls", "ms", "Of step", "Rate", "Of limit"], rows, [0, 1]))
    if rows := [[r["operator"], *times(r), r["reason"]] for r in _shortened(profile["pytorch"], most, "operator")]:
        parts.append(_table(["On PyTorch", "Calls", "ms", "Of step", "Why"], rows, [0, 4]))
    return parts


def tables(report: Row, most_rows: int) -> str:
    parts = _race(report["results"])
    if report["profile"]:
        parts += _profile(report["profile"], most_rows)
    else:
        parts.append("There are no times by node, which need the contender backend or frozen.")
    return "\n\n".join(filter(None, parts))


_OURS, _THEIRS, _NEITHER = "#4c8fd0", "#d9774a", "#999999"
_Bar = tuple[str, float, str, str]  # its label, its seconds, its colour, and a note


def _node_bars(profile: Row, most: int) -> list[_Bar]:
    bars = [
        (
            f"{row['node']}  {row['shapes']}",
            row["seconds"],
            _OURS,
            f"{row['share']:.0%} of limit" if row["rate"] else "",
        )
        for row in _shortened(profile["nodes"], most, "node")
    ]
    bars.append(("on PyTorch", sum(row["seconds"] for row in profile["pytorch"]), _THEIRS, ""))
    return [*bars, ("outside the graphs", profile["elsewhere_seconds"], _NEITHER, "")]


def chart(report: Row, heading: str, most_rows: int, path: Path) -> None:
    """Draw a bar for each contender's time, and below those a bar for each of our slowest nodes."""
    import matplotlib
    from matplotlib.figure import Figure

    panels: dict[str, list[_Bar]] = {"Milliseconds for a step": []}
    for result in report["results"]:
        note = "left out" if result["failure"] else f"{result['ratio']:.2f}x" if result["ratio"] else ""
        bar = _name(result), result["seconds"] or 0, _OURS if result["ours"] else _THEIRS, note
        panels["Milliseconds for a step"].append(bar)
    if profile := report["profile"]:
        panels[f"Milliseconds of hotloop {profile['route']}, by node"] = _node_bars(profile, most_rows)
    heights = [len(bars) + 1 for bars in panels.values()]
    # The heading has the user's text, in which dollar signs must start no formula.
    settings = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}
    with matplotlib.rc_context(settings | {"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure = Figure((10, 1.8 + 0.26 * sum(heights)), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for (axes,), (label, bars) in zip(grid, panels.items(), strict=True):
            names, seconds, colours, notes = zip(*bars, strict=True)
            axes.barh(range(len(bars)), [1e3 * taken for taken in seconds], 0.7, color=colours)
            axes.set_yticks(range(len(bars)), names)
            axes.set(xlabel=label, ylim=(len(bars) - 0.4, -0.6))
            for place, note in enumerate(notes):
                axes.text(1.01, place, note, transform=axes.get_yaxis_transform(), va="center")
        figure.suptitle(heading, fontsize=10)
        figure.savefig(path)

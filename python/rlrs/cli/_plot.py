"""``rlrs plot``: the final table, and the picture. It does not import torch."""

from __future__ import annotations

import json
import math
import sys
import textwrap
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlrs.cli import _metrics
from rlrs.cli._curves import Group, estimate, groups_of
from rlrs.cli._metrics import PlotError

_TITLES = {"return": "evaluation return", "train_return": "training return"}
_STATISTICS = {"mean": "mean", "iqm": "interquartile mean"}


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _final(group: Group, statistic: str) -> dict[str, Any]:
    """The figures of each run's last row, with None for what is not finite."""

    def plain(number: float) -> float | None:
        return float(number) if math.isfinite(number) else None

    value, low, high = map(plain, estimate(np.array([run.y[-1:] for run in group.runs]), statistic)[:, 0])
    runs = [
        {"folder": str(run.folder), "seed": run.settings["seed"], "frames": run.frames}
        | {"value": plain(run.y[-1]), "finished": run.is_finished, "stopped_early": run.stopped_early}
        for run in group.runs
    ]
    figures = {"value": value, "low": low, "high": high}
    return {"env": group.env, "label": group.label, **figures, "runs": runs, "settings": group.settings}


def _table(finals: list[dict[str, Any]], title: str) -> str:
    """Markdown that also reads well as it stands."""

    def figure(number: float | None) -> str:
        return "not finite" if number is None else f"{number:,.1f}" if abs(number) >= 100 else f"{number:.4g}"

    rows = [["environment", "experiment", "seeds", "frames", title, "95% interval"]]
    for final in finals:
        runs, frames = final["runs"], sorted({run["frames"] for run in final["runs"]})
        counts = {"unfinished": sum(not run["finished"] for run in runs)}
        counts["stopped at the target"] = sum(run["stopped_early"] for run in runs)
        seeds = ", ".join([str(len(runs)), *(f"{count} {what}" for what, count in counts.items() if count)])
        span = f"{frames[0]:,}" + f" to {frames[-1]:,}" * (len(frames) > 1)
        interval = "" if final["low"] is None else f"{figure(final['low'])} to {figure(final['high'])}"
        rows.append([final["env"], final["label"], seeds, span, figure(final["value"]), interval])
    rows = [[_printable(cell).replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _draw_group(axes: Any, group: Group, statistic: str, color: Any) -> Any:
    x, (center, low, high) = group.curve(statistic)
    axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
    measured = min(run.x[-1] for run in group.runs)
    (line,) = axes.plot(x[x <= measured], center[x <= measured], color=color)
    axes.plot(x[x >= measured], center[x >= measured], color=color, linestyle="--")
    if len(x) == 1:
        axes.plot(x, center, "o", [x[0], x[0]], [low[0], high[0]], color=color)
    for run in group.runs:
        if run.x[-1] > group.end or not len(x):
            alone = run.x >= (group.end if len(x) else 0)
            axes.plot(run.x[alone], run.y[alone], color=color, linewidth=0.6, marker=".", markersize=2)
    return line


def draw(
    groups: Sequence[Group], x: str, y: str, statistic: str, marks: Mapping[str, tuple[float, float]] = {}
) -> Any:
    """A figure with a panel for each environment. ``marks`` has published means and deviations for those."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    envs, labels = sorted({group.env for group in groups}), sorted({group.label for group in groups})
    many = colormaps["turbo"](np.linspace(0, 1, len(labels)))
    colors = dict(zip(labels, colormaps["tab10"].colors if len(labels) <= 10 else many, strict=False))
    columns = math.ceil(math.sqrt(len(envs)))
    rows = math.ceil(len(envs) / columns)
    legends: dict[str, dict[Any, str]] = {env: {} for env in envs}
    figure = Figure(layout="constrained")
    for index, env in enumerate(envs, 1):
        axes, legend = figure.add_subplot(rows, columns, index), legends[env]
        for group in (group for group in groups if group.env == env):
            seeds = f"{len(group.runs)} seed{'s' * (len(group.runs) > 1)}"
            line = _draw_group(axes, group, statistic, colors[group.label])
            legend[line] = textwrap.fill(f"{_printable(group.label)} ({seeds})", 64)
        if env in marks:
            mean, deviation = marks[env]
            axes.axhspan(mean - deviation, mean + deviation, color="grey", alpha=0.2, linewidth=0)
            legend[axes.axhline(mean, color="grey", linestyle=":")] = "published, ± one standard deviation"
        axes.set_title(_printable(env), parse_math=False)
        axes.set_ylabel(_printable(_TITLES.get(y, y)), parse_math=False)
        axes.set_xlabel(x)
        if x == "frames":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        # Matplotlib would drop a label that starts with an underscore, and read one with dollars as math.
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4.5}
        box = axes.legend(list(legend), ["-"] * len(legend), frameon=False, fontsize="small", **place)
        for text, label in zip(box.get_texts(), legend.values(), strict=True):
            text.set(text=label, parse_math=False)
    lines = max(sum(label.count("\n") + 1 for label in legend.values()) for legend in legends.values())
    figure.set_size_inches(5.5 * columns, (3.6 + 0.2 * lines) * rows + 0.3)
    title = f"The {_STATISTICS[statistic]} over seeds, with its 95% bootstrap interval."
    if any(run.stopped_early and run.x[-1] < group.end for group in groups for run in group.runs):
        title += "\nDashed: runs that stopped at their target keep their last value."
    if any(run.x[-1] > group.end for group in groups for run in group.runs):
        title += "\nThin: single runs, beyond the end of the shortest."
    figure.suptitle(title, fontsize="small")
    return figure


def _save(groups: Sequence[Group], given: Namespace) -> str:
    """Writes the picture, and says so."""
    try:
        from matplotlib import rc_context
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        missing = "There is no picture without Matplotlib: pip install 'rlrs[plot]'"
        if given.output is None:
            return missing
        raise PlotError(missing) from None
    path = given.output or Path("curves.png")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise PlotError(f"--output must end as a picture does, in .png, .pdf or .svg, but got {str(path)!r}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"text.usetex": False}):
        draw(groups, given.x, given.y, given.statistic).savefig(path, dpi=120)
    return f"Drew {path}"


def plot(given: Namespace) -> int:
    """Prints the table and draws the picture. Returns the exit status."""
    report: dict[str, Any] = {}
    given.y = given.y.lower() if given.y.lower() in _TITLES else given.y
    try:
        runs, notes = _metrics.read(_metrics.find(given.runs), given.x, given.y)
        groups, repeats = groups_of(runs, given.ignore)
        for note in notes + repeats:
            print(f"rlrs: {note}", file=sys.stderr)
        finals = [_final(group, given.statistic) for group in groups]
        report = {"column": given.y, "statistic": given.statistic, "experiments": finals}
        if not given.json:
            print(_table(finals, f"last {_TITLES.get(given.y, given.y)}, {_STATISTICS[given.statistic]}"))
        print(_save(groups, given), file=sys.stderr)
        status = 0
    except (OSError, PlotError) as error:
        print(f"rlrs: {error}", file=sys.stderr)
        report["error"], status = str(error), 2 if isinstance(error, PlotError) else 1
    if given.json:
        print(json.dumps(report, indent=2))
    return status

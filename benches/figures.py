"""Keeps the benchmarks' results in figures.json, and writes the manual's tables and chart from them.

The file is ``{section: {machine: {label: row}}}``. A page asks for a table with a pair of comments,
``<!-- figures: NAME -->`` and ``<!-- /figures -->``, where NAME is a key of ``blocks``.
"""

import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = ROOT / "benches" / "figures.json"
MARKED = re.compile(r"(<!-- figures: (.+?) -->\n).*?(<!-- /figures -->)", re.DOTALL)
SPELLINGS = {"torchrl": "TorchRL", "sb3": "SB3", "sbx": "SBX", "rltools": "RLtools"}
PACKAGES = ("torch", "torchrl", "cpprb", "stable-baselines3", "sbx-rl", "rltools")

#: The sections of ``make bench``, and the ``test_*.py`` files of each. Another file is a section itself.
PARTS = {
    "Captured steps": ("capture", "training"),
    "Replay": ("replay", "trajectories", "slices"),
    "Other ways to write and draw": ("updates", "hindsight", "groups", "queues", "compression", "mixing"),
    "Shapes and sizes": ("scaling",),
    "Estimators": ("estimators",),
    "Losses": ("losses",),
    "Recurrent policies": ("recurrent",),
    "Environments and collectors": ("collectors", "envs"),
    "Language models": ("llm",),
    "Ray": ("ray",),
}
RUNS, MEMORY, LEARNING = "Whole runs", "Memory", "Learning"

#: The peers and the rows of each headline table: a short name, and the label that it stands for.
HEADLINE_RUNS = (
    {"SB3": "Stable-Baselines3", "SBX": "SBX (JAX)", "RLtools": "RLtools (C++)"},
    {
        "DQN, CartPole": "DQN, CartPole-v1",
        "PPO, CartPole": "PPO, CartPole-v1, 8 environments",
        "SAC, Pendulum": "SAC, Pendulum-v1, cycles of 32",
        "SAC, HalfCheetah": "SAC, HalfCheetah-v5, cycles of 32",
        "TD3, HalfCheetah": "TD3, HalfCheetah-v5, cycles of 32",
    },
)
HEADLINE_PARTS = (
    {"TorchRL": "TorchRL", "cpprb": "cpprb", "eager": "eager torch"},
    {
        "sample 256 of a million rows": "sample, state rows",
        "sample by priority, and update": "prioritized sample and update, state rows",
        "write 64 rows": "extend by 64 state rows",
        "sample and pad 256 token rows": "sample and pad 256 token rows",
        "sample 256 with hindsight": "hindsight, 256 of 100,000 rows, episodes of 50 steps",
        "GAE on 300 × 500 steps": "GAE [300, 500, 1], number γ",
        "collect with a Q-network": "Collector, CartPole-v1, ε-greedy Q-network (120, 84), a frame",
        "a captured update, 64 cells": "geometric mean of the eleven captured updates",
    },
)


def race(values, targets, *, rates=False):
    """The row for the contestants' times, or their rates. A ratio says how many times as fast rlrs is."""
    ours, peers = values.get("rlrs"), {}
    for name, value in values.items():
        if name != "rlrs":
            ratio = ours and (ours / value if rates else value / ours)
            peers[SPELLINGS.get(name, name)] = {"value": value, "ratio": ratio, "target": targets.get(name)}
    return {"rlrs": ours, "peers": peers}


def section_of(file):
    name = Path(file).stem.removeprefix("test_")
    return next((section for section, names in PARTS.items() if name in names), name)


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    found = {each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {found[name]}" for name in PACKAGES if name in found)
    processor = model[1] if model else platform.machine()
    return f"{os.cpu_count()} cores of {processor}; Python {platform.python_version()}, {versions}"


def merge(data, section, where, rows):
    """Each of ``rows`` takes the place of the row with its label, whichever machine measured that."""
    machines = data.setdefault(section, {})
    machines.setdefault(where, {}).update(rows)
    for other in machines.keys() - {where}:
        machines[other] = {label: row for label, row in machines[other].items() if label not in rows}
    data[section] = {name: kept for name, kept in machines.items() if kept}


def load():
    return json.loads(DATA.read_text())


def save(data):
    """Four decimals are kept, and a row takes one line, so that a diff shows which rows changed."""
    data = json.loads(json.dumps(data), parse_float=lambda text: round(float(text), 4))
    text = json.dumps(data, indent=1, ensure_ascii=False)
    DATA.write_text(re.sub(r"\n {4,}|\n {3}(?=\})", " ", text) + "\n")


def record(sections):
    """Stores ``{section: {label: row}}`` as this machine's, and writes the pages."""
    data, where = load(), machine()
    for section, rows in sections.items():
        merge(data, section, where, rows)
    save(data)
    write()


def markdown(lines):
    """A table of dictionaries. A column of figures is set to the right, and an empty one is left out."""
    titles = [
        title for title in {key: 0 for line in lines for key in line} if any(x.get(title) for x in lines)
    ]
    rows = [[line.get(title, "") for title in titles] for line in lines]
    figures = [all(re.fullmatch(r"[-\d,.×]*", cell) for cell in column) for column in zip(*rows, strict=True)]
    rule = ["---:" if each else "---" for each in figures]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, rule, *rows))


def missed(peer):
    return None not in (peer["ratio"], peer["target"]) and peer["ratio"] < peer["target"]


def table(section, rows):
    if section in (MEMORY, LEARNING):
        return markdown([{"what": label, **row} for label, row in rows.items()])
    unit, form = ("frames a second", "{:,.0f}") if section == RUNS else ("µs", "{:,.1f}")
    lines = []
    for label, row in rows.items():
        ours = {"what": label, f"rlrs, {unit}": form.format(row["rlrs"]) if row["rlrs"] else ""}
        if not row["peers"]:
            lines.append(ours)
        for name, peer in row["peers"].items():
            line = ours | {"peer": name, f"peer, {unit}": form.format(peer["value"])}
            if peer["ratio"]:
                line["ratio"] = f"{peer['ratio']:.2f}×"
                if peer["target"]:
                    line |= {"target": f"{peer['target']:.3g}×", "": "**missed**" if missed(peer) else "met"}
            lines.append(line)
    return markdown(lines)


def labelled(data):
    """Each row's machine, and the row, by its label."""
    tables = (each for machines in data.values() for each in machines.items())
    return {label: (where, row) for where, rows in tables for label, row in rows.items()}


def headline(data, chosen, cells):
    (peers, labels), rows = chosen, labelled(data)
    lines = []
    for name, label in labels.items():
        row = rows[label][1]
        lines.append(cells(name, row, {title: row["peers"].get(peer) for peer, title in peers.items()}))
    processors = dict.fromkeys(rows[label][0].partition(";")[0] for label in labels.values())
    return f"{markdown(lines)}\n\nMeasured on {', and on '.join(processors)}."


def rates(name, row, peers):
    cells = {title: f"{peer['value']:,.0f}" if peer else "" for title, peer in peers.items()}
    return {"frames a second": name, "rlrs": f"{row['rlrs']:,.0f}", **cells}


def times(ratio):
    return f"{ratio:.{0 if ratio >= 10 else 1}f}×"


def ratios(name, row, peers):
    cells = {title: times(peer["ratio"]) if peer else "" for title, peer in peers.items()}
    return {"times as fast as": name, **cells}


def misses(data):
    counts, total = {}, 0
    for section, machines in data.items():
        rows = [row for rows in machines.values() for row in rows.values()]
        aimed = [peer for row in rows for peer in row.get("peers", {}).values() if peer["target"]]
        counts[section], total = sum(map(missed, aimed)), total + len(aimed)
    where = ", ".join(f"{count} in {section.lower()}" for section, count in counts.items() if count)
    return f"Of {total} speed targets, {sum(counts.values())} are missed{where and ': '}{where}."


def blocks(data):
    """The Markdown that a page can ask for, by name."""
    sections = {
        section: "\n\n".join(f"On {where}:\n\n{table(section, rows)}" for where, rows in machines.items())
        for section, machines in data.items()
    }
    parts = [
        f"### {name}\n\n{text}" for name, text in sections.items() if name not in (RUNS, MEMORY, LEARNING)
    ]
    return sections | {
        "parts": "\n\n".join(parts),
        "headline runs": headline(data, HEADLINE_RUNS, rates),
        "headline parts": headline(data, HEADLINE_PARTS, ratios),
        "misses": misses(data),
    }


def pages(data):
    """The text that each page with a table should have."""
    made = blocks(data)
    texts = {page: page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]}
    return {
        page: MARKED.sub(lambda found: f"{found[1]}\n{made[found[2]]}\n\n{found[3]}", text)
        for page, text in texts.items()
        if MARKED.search(text)
    }


def draw(data):
    from matplotlib.figure import Figure

    figure, rows = Figure(figsize=(11, 4), layout="constrained"), labelled(data)
    panels = {"Whole runs": HEADLINE_RUNS, "The parts": HEADLINE_PARTS}
    for panel, (axes, title) in enumerate(zip(figure.subplots(1, 2), panels, strict=True)):
        peers, labels = panels[title]
        found = [rows[label][1]["peers"] for label in labels.values()]
        for place, (peer, name) in enumerate(peers.items()):
            bars = {
                y + (place - 1) * 0.28: each[peer]["ratio"] for y, each in enumerate(found) if peer in each
            }
            widths = [ratio - 1 for ratio in bars.values()]
            drawn = axes.barh(list(bars), widths, 0.28, left=1, label=name, color=f"C{3 * panel + place}")
            axes.bar_label(drawn, map(times, bars.values()), padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(labels)), labels)
        axes.set(
            title=title, xscale="log", xlabel="how many times as fast rlrs is", ylim=(len(labels) - 0.4, -0.6)
        )
        axes.use_sticky_edges = False
        axes.margins(x=0.12)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.legend(loc="lower right", fontsize=8)
    figure.savefig(ROOT / "docs" / "img" / "performance.png", dpi=100)


def write():
    data = load()
    for page, text in pages(data).items():
        page.write_text(text)
    draw(data)


if __name__ == "__main__":
    write()

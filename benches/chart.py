"""Draws the ratios that have a target in docs/performance.md, from the table on that page."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def lines():
    """Each line's name, ratio and target."""
    for line in (DOCS / "performance.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) == 7 and cells[5].endswith("×"):
            yield f"{cells[0]} / {cells[2]}", float(cells[4][:-1]), float(cells[5][:-1])


def main():
    names, ratios, targets = zip(*lines(), strict=True)
    figure = Figure(figsize=(12, 1 + 0.16 * len(names)), layout="constrained")
    axes, rows = figure.subplots(), range(len(names))
    colours = [
        "tab:blue" if ratio >= target else "tab:red" for ratio, target in zip(ratios, targets, strict=True)
    ]
    axes.barh(rows, ratios, color=colours)
    axes.scatter(targets, rows, marker="|", color="black", label="target")
    axes.set_yticks(rows, names, fontsize=7, parse_math=False)
    axes.set(
        xscale="log", xlabel="the peer's time over that of rlrs; red misses its target", ylim=(len(names), -1)
    )
    axes.legend(loc="upper right")
    figure.savefig(DOCS / "img" / "performance.png", dpi=100)


if __name__ == "__main__":
    main()

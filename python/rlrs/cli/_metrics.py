"""Finds runs, and reads their settings and metrics without torch."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np


class PlotError(ValueError):
    """These runs cannot be plotted. The message is one line, for the user."""


def _folders(path: Path) -> Iterator[Path]:
    for folder, below, files in os.walk(path):
        is_run = "settings.json" in files
        below[:] = [] if is_run else sorted(name for name in below if not name.startswith("."))
        if is_run:
            yield Path(folder)
        # A link to a run is followed, but no other: it could lead in a circle.
        links = (Path(folder, name) for name in below if Path(folder, name).is_symlink())
        yield from (link for link in links if (link / "settings.json").exists())


def find(paths: Sequence[Path]) -> list[Path]:
    """The runs in and below ``paths``, each once. The files that ``runs/*`` also names are passed over."""
    found: dict[Path, Path] = {}
    paths = [path.parent if path.name == "metrics.csv" else path for path in paths]
    for path in [path for path in paths if not path.is_file()] or paths:
        if not (folders := list(_folders(path))):
            reason = "there is no settings.json in it or below it" if path.is_dir() else "it is no folder"
            raise PlotError(
                f"{str(path)!r} is not a run: {reason if path.exists() else 'it does not exist'}."
            )
        found |= {folder.resolve(): folder for folder in folders}
    return list(found.values())


def _settings(folder: Path) -> dict[str, Any]:
    try:
        saved = json.loads((folder / "settings.json").read_bytes())
    except (RecursionError, ValueError) as error:
        raise PlotError(f"The settings.json in {str(folder)!r} is damaged: {error}.") from error
    for name, kind in {"algorithm": str, "env": str, "seed": int, "frames": int}.items():
        if not (isinstance(saved, dict) and isinstance(saved.get(name), kind)):
            raise PlotError(f"The settings.json in {str(folder)!r} is damaged: it names no {name}.")
    return saved


class Metrics:
    """A metrics.csv, also as a spreadsheet saves it: with semicolons or tabs, and then decimal commas."""

    def __init__(self, path: Path) -> None:
        self._path, text = path, path.read_text("utf-8-sig", errors="replace")
        header = re.search(r"""^(?:.*[,;\t])?[ "]*frames[ "]*(?:[,;\t].*)?$""", text, re.I | re.M)
        if header is None:
            raise PlotError(f"{str(path)!r} has no column 'frames'. It must be CSV, in UTF-8, with a header.")
        self._delimiter = max(",;\t", key=header[0].count)
        reader = csv.reader(io.StringIO(text[header.start() :]), delimiter=self._delimiter)
        above = text.count("\n", 0, header.start())
        try:
            self.names = [name.strip() for name in next(reader)]
            self._rows = {line: row for line, row in enumerate(reader, above + 2) if "".join(row).strip()}
        except csv.Error as error:
            raise PlotError(f"{str(path)!r} is damaged: {error}.") from error
        for line, row in self._rows.items():
            if len(row) < len(self.names) or "".join(row[len(self.names) :]).strip():
                raise self._damaged(line, f"has {len(row)} cells, but the header has {len(self.names)}")
        cells = (cell for row in self._rows.values() for cell in row)
        self._has_commas = self._delimiter != "," and any(re.search(r"\d,(?!\d{3}\b)\d", c) for c in cells)
        self._frames = self._numbers("frames")
        seen = set()
        for line in self._rows:
            if (frames := self._frames.get(line, math.nan)) % 1 != 0 or frames in seen:
                raise self._damaged(line, "needs a whole number of frames that no other line has")
            seen.add(frames)

    def _damaged(self, line: int, how: str) -> PlotError:
        return PlotError(f"Line {line} of {str(self._path)!r} {how}.")

    def _numbers(self, name: str) -> dict[int, float]:
        """A column's filled cells by their lines. Letter case counts only where two names need it."""
        alike = [index for index, each in enumerate(self.names) if each.lower() == name.lower()]
        indices = [index for index in alike if self.names[index] == name] or alike
        if len(indices) > 1:
            raise PlotError(f"{str(self._path)!r} has several columns {name!r}. Keep one.")
        cells = {line: row[index].strip() for index in indices for line, row in self._rows.items()}
        return {line: self._number(line, name, cell) for line, cell in cells.items() if cell}

    def _number(self, line: int, name: str, cell: str) -> float:
        text = cell.replace("−", "-")
        if self._has_commas:
            text = text.translate(str.maketrans(",.", ".,"))
        try:
            if name == "frames" and re.fullmatch(r"\d{1,3}\.\d{3}", text):
                raise ValueError("The mark could separate thousands.")
            return number if math.isfinite(number := float(text)) else math.nan
        except ValueError:
            raise self._damaged(
                line, f"has {cell!r} as {name}. Write a plain number, such as 1234.5"
            ) from None

    def columns(self, *names: str) -> np.ndarray:
        """``[names, rows]``, in the order of frames, of the rows in which all these columns are filled."""
        numbers = [self._numbers(name) for name in names]
        lines = sorted(set(self._rows).intersection(*numbers), key=self._frames.__getitem__)
        return np.array([[column[line] for line in lines] for column in numbers])


@dataclasses.dataclass(frozen=True)
class Series:
    """One run's ``y`` over ``x``, and the ``frames`` of the last of them."""

    folder: Path
    settings: dict[str, Any]
    x: np.ndarray
    y: np.ndarray
    frames: int
    is_finished: bool
    #: It met its target before it had all its frames.
    stopped_early: bool


def read(folders: Sequence[Path], x: str, y: str) -> tuple[list[Series], list[str]]:
    """The runs that have a value of ``y``, and a note on each of the others."""
    runs, notes = [], []
    names: dict[str, None] = {}
    for folder in folders:
        settings, path = _settings(folder), folder / "metrics.csv"
        if not path.exists():
            notes.append(f"{str(folder)!r} is left out: it has no metrics.csv yet.")
            continue
        metrics = Metrics(path)
        names |= dict.fromkeys(metrics.names)
        frames, xs, ys = metrics.columns("frames", x, y)
        if not len(frames):
            notes.append(f"{str(folder)!r} is left out: it has no {y!r} over {x}.")
            continue
        if not (np.isfinite(xs).all() and (np.diff(xs) >= 0).all()):
            raise PlotError(f"In {str(path)!r}, the {x} do not rise with the frames.")
        is_finished = (folder / "result.json").exists()
        is_short = metrics.columns("frames").max() < settings["frames"]
        stopped_early = bool(is_finished and is_short and settings.get("target") is not None)
        runs.append(Series(folder, settings, xs, ys, int(frames[-1]), is_finished, stopped_early))
    if not runs:
        way_out = (
            f"The columns are {', '.join(map(repr, names))}." if names else "None has a metrics.csv yet."
        )
        raise PlotError(f"No run has a value of {y!r} over {x}. {way_out}")
    return runs, notes

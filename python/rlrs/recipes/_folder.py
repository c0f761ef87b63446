"""A run's folder. Each file in it is replaced whole, so a kill leaves the old one or the new one."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import fcntl
import itertools
import json
import os
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

from rlrs.recipes._settings import RunSettings, SettingsError

__all__ = ["claim", "draw_curve", "find", "loaded", "read_settings", "replacing", "write_metrics"]

_RUNS = Path("runs")
# These say how one command was given, not what the run is.
_NOT_SAVED = ("folder", "resume", "progress")


@contextlib.contextmanager
def replacing(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open(mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _stem(settings: RunSettings) -> str:
    return re.sub(r"[^\w.-]", "_", f"{settings.algorithm}-{settings.env}-seed{settings.seed}")


def find(settings: RunSettings) -> Path:
    """The folder of the run that ``settings`` resume."""
    if settings.folder is not None:
        return Path(settings.folder)
    found = _RUNS.glob(f"{_stem(settings)}-*/settings.json")
    numbered = {int(n): path.parent for path in found if (n := path.parent.name.split("-")[-1]).isdecimal()}
    if not numbered:
        raise SettingsError(f"There is no run {_RUNS / _stem(settings)}-N to resume. Name one with --folder.")
    return numbered[max(numbered)]


def read_settings(folder: Path) -> tuple[str, dict[str, Any]]:
    """The algorithm's name, and the arguments of its ``Settings``."""
    try:
        saved = json.loads((folder / "settings.json").read_text())
        algorithm = saved.pop("algorithm")
        return algorithm, {name: tuple(v) if isinstance(v, list) else v for name, v in saved.items()}
    except (FileNotFoundError, NotADirectoryError):
        raise SettingsError(f"{str(folder)!r} is not a run's folder: it has no settings.json.") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SettingsError(f"The settings.json in {str(folder)!r} is damaged: {error!r}.") from error


def _check_resumable(folder: Path, settings: RunSettings) -> None:
    algorithm, saved = read_settings(folder)
    for name, value in {"algorithm": algorithm, **{name: saved.get(name) for name in settings._kept}}.items():
        if value != getattr(settings, name):
            raise SettingsError(
                f"The run in {str(folder)!r} has {name}={value!r}, and cannot go on with "
                f"{getattr(settings, name)!r}. Keep it, or start a new run."
            )


def _new(settings: RunSettings) -> Path:
    if settings.folder is not None:
        folder = Path(settings.folder)
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    for number in itertools.count(1):
        folder = _RUNS / f"{_stem(settings)}-{number}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


@contextlib.contextmanager
def claim(settings: RunSettings) -> Iterator[Path]:
    """Makes or finds the folder, keeps other runs out of it, and saves the settings there."""
    folder = find(settings) if settings.resume else _new(settings)
    if settings.resume:
        _check_resumable(folder, settings)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(f"The run in {str(folder)!r} is still going. Stop it first.") from None
        if not settings.resume and any(folder.iterdir()):
            raise SettingsError(f"{str(folder)!r} is not empty. Add --resume, or choose another --folder.")
        saved = {name: v for name, v in dataclasses.asdict(settings).items() if name not in _NOT_SAVED}
        with replacing(folder / "settings.json") as file:
            json.dump({"algorithm": settings.algorithm, **saved}, file, indent=2)
        yield folder
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def loaded(path: Path) -> Iterator[Any]:
    """A file's tensors and plain data, so that it cannot run code, for a block that puts them in place."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (EOFError, KeyError, RuntimeError, pickle.UnpicklingError) as error:
        raise SettingsError(f"{str(path)!r} is damaged, or holds more than tensors and numbers.") from error
    try:
        yield state
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise SettingsError(f"{str(path)!r} does not fit the run's settings.") from error


def write_metrics(folder: Path, rows: list[dict[str, float]]) -> None:
    with replacing(folder / "metrics.csv") as file:
        columns = list(dict.fromkeys(name for row in rows for name in row))
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def draw_curve(folder: Path, rows: list[dict[str, float]], settings: RunSettings) -> None:
    """Draws curve.png, if matplotlib is installed."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([row["frames"] for row in rows], [row["return"] for row in rows], marker=".")
    if settings.target is not None:
        axes.axhline(settings.target, color="grey", linestyle="--", linewidth=1)
    axes.set_title(f"{settings.algorithm} on {settings.env}, seed {settings.seed}", parse_math=False)
    axes.set(xlabel="frames", ylabel="evaluation return")
    with replacing(folder / "curve.png", "wb") as file:
        figure.savefig(file, format="png", dpi=120)

"""A run's folder. Each file in it is replaced whole, so a kill leaves the old one or the new one."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import fcntl
import io
import itertools
import json
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rlrs._core import FILE_NAME, DamagedTableError, Table
from rlrs.recipes._settings import RunSettings, SettingsError, kinds_of

_RUNS = Path("runs")
# A file, since NFS locks only what is open for writing. It stays, or two runs could each lock their own.
_LOCK = ".lock"
# These say how one command was given, not what the run is.
NOT_SAVED = ("folder", "resume", "progress")


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def replace(path: Path, content: bytes | memoryview) -> None:
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise OSError(error.errno, f"Cannot write {str(path)!r}: {error.strerror or error}.") from error


def check_writable(path: Path) -> None:
    """Refuse an output that ``replace`` could not write, before the work of making it."""
    if path.is_dir():
        raise SettingsError(f"Cannot write {str(path)!r}: it is a folder.")
    try:
        _partial(path).touch()
        _partial(path).unlink()
    except OSError as error:
        reason = error.strerror if path.parent.is_dir() else f"there is no folder {str(path.parent)!r}"
        raise SettingsError(f"Cannot write {str(path)!r}: {reason}.") from error


def save(path: Path, state: Any) -> None:
    # Into a file, torch would report a full disk as a failed assertion of its own.
    content = io.BytesIO()
    torch.save(state, content)
    replace(path, content.getbuffer())


def as_json(figures: dict[str, Any], indent: int | None = None) -> str:
    """JSON, with ``null`` for the numbers that it cannot spell."""
    return json.dumps(json.loads(json.dumps(figures), parse_constant=lambda _: None), indent=indent)


def has_rows(directory: Path) -> bool:
    """Whether a row was ever written to a table there. One that cannot be read may have rows."""
    try:
        return (directory / FILE_NAME).exists() and Table.open(directory, False)[0].counts()[1] > 0
    except DamagedTableError:
        return True


def is_unused(folder: Path) -> bool:
    """Whether the folder holds at most what a run leaves that ends before it has saved its settings."""
    return folder.is_dir() and set(os.listdir(folder)) <= {_LOCK, _partial(folder / "settings.json").name}


def _may_start_afresh(folder: Path) -> bool:
    """Whether the folder is unused, or a run's that ended before it stored a row or a weight."""
    if is_unused(folder):
        return True
    try:
        read_settings(folder)
    except SettingsError:
        return False
    saved = any((folder / name).exists() for name in ("checkpoint.pt", "policy.pt", "metrics.csv"))
    return not (saved or has_rows(folder / "replay"))


def _stem(settings: RunSettings) -> str:
    return re.sub(r"[^\w.-]", "_", f"{settings.algorithm}-{settings.env}-seed{settings.seed}")


def find(settings: RunSettings) -> Path:
    """The folder of the run that ``settings`` resume."""
    if settings.folder is not None:
        return Path(settings.folder)
    found = _RUNS.glob(f"{_stem(settings)}-*")
    runs = (path for path in found if (path / "settings.json").exists() or is_unused(path))
    numbered = {int(n): path for path in runs if (n := path.name.split("-")[-1]).isdecimal()}
    if not numbered:
        raise SettingsError(f"There is no run {_RUNS / _stem(settings)}-N to resume. Name one with --folder.")
    return numbered[max(numbered)]


def _path_as_text(value: Any) -> str:
    if not isinstance(value, Path):
        raise SettingsError(f"JSON cannot hold {value!r}. Make that setting a number, a string or a tuple.")
    return str(value)


def _with_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def _damaged(folder: Path, how: str) -> SettingsError:
    return SettingsError(f"The settings.json in {str(folder)!r} is damaged{how}.")


def read_settings(folder: Path) -> dict[str, Any]:
    """The settings, with the ``algorithm`` and, unless the first release wrote them, the ``run_format``."""
    try:
        saved = json.loads((folder / "settings.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise SettingsError(f"{str(folder)!r} is not a run's folder: it has no settings.json.") from None
    except (RecursionError, ValueError) as error:
        raise _damaged(folder, f": {error}") from error
    if not (isinstance(saved, dict) and isinstance(saved.get("algorithm"), str)):
        raise _damaged(folder, ": it names no algorithm")
    return _with_tuples(saved)


def as_settings(kind: Any, saved: dict[str, Any], folder: Path) -> Any:
    """The ``saved`` settings as a ``kind``, on the CPU: this machine may lack the run's device."""
    saved = {name: value for name, value in saved.items() if name not in ("algorithm", "run_format")}
    if unknown := sorted(saved.keys() - kinds_of(kind).keys()):
        raise _damaged(folder, f", or another recipe's: this one has no setting {unknown[0]!r}")
    try:
        return kind(**saved | {"folder": folder, "device": "cpu"})
    except (SettingsError, TypeError) as error:
        raise _damaged(folder, f": {str(error).split('__init__() ')[-1].rstrip('.')}") from error


def write_settings(folder: Path, settings: RunSettings) -> None:
    saved = {name: v for name, v in dataclasses.asdict(settings).items() if name not in NOT_SAVED}
    saved = {"algorithm": settings.algorithm, "run_format": 2, **saved}
    path, content = folder / "settings.json", json.dumps(saved, indent=2, default=_path_as_text).encode()
    if path.exists() and path.read_bytes() != content:
        # It would say that the run has finished with the new settings.
        (folder / "result.json").unlink(missing_ok=True)
    replace(path, content)


def kept(settings: RunSettings) -> dict[str, Any]:
    """The settings that a resumed run must keep, as ``read_settings`` gives them."""
    values = {name: getattr(settings, name) for name in ("algorithm", *settings.kept_on_resume)}
    return _with_tuples(json.loads(json.dumps(values, default=_path_as_text)))


def check_usable(folder: Path, settings: RunSettings) -> None:
    if _may_start_afresh(folder):
        return
    if not settings.resume:
        way_out = "Add --resume, or choose" if (folder / "settings.json").exists() else "Choose"
        raise SettingsError(f"{str(folder)!r} is not empty. {way_out} another --folder.")
    saved = read_settings(folder)
    for name, value in kept(settings).items():
        # A setting that is newer than the run had its default.
        if (found := saved.get(name, getattr(type(settings), name, None))) != value:
            raise SettingsError(
                f"The run in {str(folder)!r} has {name}={found!r}, and cannot go on with "
                f"{value!r}. Keep it, or start a new run."
            )


def _new(settings: RunSettings) -> Path:
    if settings.folder is not None:
        folder = Path(settings.folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise SettingsError(f"{str(folder)!r} cannot be a folder: a file is in its way.") from None
        return folder
    for number in itertools.count(1):
        folder = _RUNS / f"{_stem(settings)}-{number}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


@contextlib.contextmanager
def claim(settings: RunSettings) -> Iterator[Path]:
    """Makes or finds the folder, and keeps other runs out of it."""
    folder = find(settings) if settings.resume else _new(settings)
    if not (folder / _LOCK).exists():
        # Someone else's folder gets no lock file.
        check_usable(folder, settings)
    with (folder / _LOCK).open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(f"The run in {str(folder)!r} is still going. Stop it first.") from None
        except OSError as error:
            raise OSError(error.errno, f"Cannot lock {lock.name!r}: {error.strerror}.") from error
        check_usable(folder, settings)
        yield folder


def read(path: Path) -> Any:
    content = io.BytesIO(path.read_bytes())
    try:
        # torch writes checksums, unless it is told not to, but never reads them.
        if content.read(2) == b"PK":
            archive = zipfile.ZipFile(content)
            for member in archive.infolist():
                if member.CRC:
                    archive.read(member)
        content.seek(0)
        return torch.load(content, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # The unpickler's errors are of every kind.
        raise SettingsError(
            f"{str(path)!r} is damaged, or holds more than tensors and numbers. Restore it, or delete it."
        ) from error


@contextlib.contextmanager
def fitting(path: Path) -> Iterator[None]:
    """For a block that puts a file's contents in place."""
    try:
        yield
    except SettingsError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise SettingsError(f"{str(path)!r} does not fit the run's settings.") from error


@contextlib.contextmanager
def loaded(path: Path) -> Iterator[Any]:
    """A file's tensors and plain data, so that it cannot run code, for a block that puts them in place."""
    state = read(path)
    with fitting(path):
        yield state


def write_metrics(folder: Path, rows: list[dict[str, Any]]) -> None:
    text, columns = io.StringIO(), list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    replace(folder / "metrics.csv", text.getvalue().encode())


def draw_curve(folder: Path, rows: list[dict[str, Any]], settings: RunSettings) -> None:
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
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    replace(folder / "curve.png", picture.getbuffer())

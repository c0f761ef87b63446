"""``rlrs inspect`` and ``rlrs verify``. They only read, and do not import torch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from json import dumps, loads
from pathlib import Path
from typing import Any

from rlrs._core import Table


def _look(directory: Path, method: Callable[[Table], str], json: bool) -> dict[str, Any] | None:
    try:
        return loads(method(Table.open(directory, False)[0]))
    except (MemoryError, OSError, RuntimeError, ValueError) as error:
        message = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        line = dumps({"error": message}) if json else f"rlrs: {message}"
        print(line, file=sys.stdout if json else sys.stderr)
        return None


def _size(count: int) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} bytes"


def _lines(summary: dict[str, Any]) -> list[tuple[str, str]]:
    settings, priorities = summary["settings"], summary["priorities"]
    kind = "heterogeneous rows" if settings["heterogeneous"] else "fixed fields"
    extras = [", linked into episodes"] * bool(settings["episodes"]) + [", with pickles"] * summary["pickles"]
    lines = [
        ("format", f"{summary['format']}, {kind}{''.join(extras)}"),
        ("rows", f"{summary['rows']:,} of {summary['capacity']:,}"),
        ("written", f"{summary['written']:,}"),
        ("sampled", f"{summary['sampled']:,}"),
        ("bytes", f"{_size(summary['row_bytes'])} of rows in a file of {_size(summary['file_bytes'])}"),
        ("live writers", str(summary["live_writers"])),
    ]
    if summary["dropped"]:
        lines.append(("dropped", f"{summary['dropped']:,} rows torn by a power loss"))
    if priorities is None:
        lines.append(("priorities", "none"))
    else:
        span = "" if priorities["min"] is None else f"{priorities['min']:.4g} to {priorities['max']:.4g}, "
        lines.append(("priorities", f"{span}alpha {priorities['alpha']}, eps {priorities['eps']}"))
    if compress := summary["settings"].get("compress"):
        keys = ", ".join(
            repr(key[0] if len(key) == 1 else tuple(key)) if key else "all" for key in compress["keys"]
        )
        lines.append(("compress", f"{keys}, at level {compress['level']}"))
    for field in summary["fields"]:
        # `repr` keeps a key's control characters away from the terminal.
        key = repr(field["path"][0] if len(field["path"]) == 1 else tuple(field["path"]))
        once = "" if field["follows"] is None else ", stored once"
        packed = ", compressed" if field.get("packed") else ""
        lines.append(("field", f"{key}: {field['dtype']} {field['shape']}{once}{packed}"))
    return lines


def inspect(directory: Path, json: bool = False) -> int:
    """Prints a table's fields, rows, bytes, priorities and live writers. Returns the exit status."""
    summary = _look(directory, Table.summary, json)
    if summary is None:
        return 1
    if json:
        settings = summary.pop("settings")
        summary |= {name: settings[name] for name in ("heterogeneous", "max_bytes", "episodes")}
        summary["compress"] = settings.get("compress")
        print(dumps(summary, indent=2))
    else:
        print("\n".join(f"{name:<13}{value}" for name, value in _lines(summary)))
    return 0


def verify(directory: Path, json: bool = False) -> int:
    """Checks every row of a table. Returns the exit status: 1 if it is damaged."""
    verdict = _look(directory, Table.verify, json)
    if verdict is None:
        return 1
    if json:
        print(dumps(verdict, indent=2))
    else:
        for fault in verdict["faults"]:
            print(f"damaged: {fault}")
        print(f"{verdict['rows']:,} whole rows, {verdict['fault_count']:,} faults")
        if verdict["dropped"]:
            print(f"{verdict['dropped']:,} rows torn by a power loss were dropped earlier")
    return int(verdict["fault_count"] > 0)

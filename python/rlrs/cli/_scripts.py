"""``rlrs run``: Python itself runs the program, on a path where ``torchrl`` is the alias."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from rlrs import _torchrl


def run(is_module: bool, words: list[str]) -> int:
    """Becomes ``python [-m] WORDS``. It returns only to refuse."""
    if words[:1] == ["--"]:
        words = words[1:]
    if not words or words[0].startswith("-"):
        return _refuse("Name a program: rlrs run SCRIPT [ARGS], or rlrs run -m MODULE [ARGS].")
    script = Path(words[0]).resolve()
    first_on_path = Path.cwd() if is_module else script if script.is_dir() else script.parent
    if copy := _torchrl.copy_in(str(first_on_path)):
        return _refuse(f"Python would import {copy} in place of rlrs. Move it, or run from another folder.")
    _torchrl.pass_on()
    os.execv(sys.executable, [sys.executable, *(["-m"] if is_module else []), *words])


def _refuse(message: str) -> int:
    print(f"rlrs: {message}", file=sys.stderr)
    return 2

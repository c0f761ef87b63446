"""Whose code a frame runs, and which line of the user's to name in a message."""

from __future__ import annotations

import enum
import functools
import os
import sys
import sysconfig
from types import FrameType

import numpy
import tensordict
import torch

from rlrs import _torch


class Author(enum.IntEnum):
    #: This package and the dispatcher's own Python, which are never watched.
    CAPTURE = 0
    #: torch and tensordict, whose objects keep no state out of Python's sight but tensors and generators.
    TORCH = 1
    #: Python, NumPy and the rest of rlrs. Nobody rebinds their functions or tables between two calls.
    LIBRARY = 2
    USER = 3


def _folder(file: str) -> str:
    return os.path.dirname(file) + os.sep


_OURS = _folder(__file__)
_FOLDERS = (
    ((_OURS, *_torch.DISPATCHER_FILES), Author.CAPTURE),
    ((_folder(torch.__file__), _folder(tensordict.__file__), _torch.__file__), Author.TORCH),
    ((_folder(os.path.dirname(__file__)), _folder(numpy.__file__)), Author.LIBRARY),
    (sysconfig.get_path("purelib"), Author.USER),
    ((_folder(os.__file__), "<frozen "), Author.LIBRARY),
)
DISTRIBUTIONS = _folder(torch.distributions.__file__)


@functools.cache
def author(file: str) -> Author:
    return next((found for folders, found in _FOLDERS if file.startswith(folders)), Author.USER)


def caller() -> FrameType | None:
    """The innermost frame outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame


def where() -> str:
    """The innermost line of the user's within the captured call; without one, of rlrs; or else of torch."""
    frame: FrameType | None = sys._getframe(1)
    best, line = Author.CAPTURE, "an unknown line"
    while frame is not None and best is not Author.USER and frame.f_code is not run_watched.__code__:
        found = author(frame.f_code.co_filename)
        if found > best:
            best, line = found, f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return line


def run_watched(function, args, kwargs, trace, profile):  # type: ignore[no-untyped-def]
    """Calls ``function`` with these as Python's trace and profile functions. Its frame bounds ``where``."""
    outer = sys.gettrace(), sys.getprofile()
    try:
        sys.setprofile(profile)
        sys.settrace(trace)
        return function(*args, **kwargs)
    finally:
        sys.settrace(outer[0])
        # cProfile shows itself as the profile function, but is not one.
        outer[1].enable() if hasattr(outer[1], "enable") else sys.setprofile(outer[1])

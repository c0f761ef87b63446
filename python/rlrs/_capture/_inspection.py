"""Looking at frames and objects without running their code: whose they are, and what they hold."""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import os
import random
import re
import sys
import sysconfig
import threading
import types
import weakref
from typing import Any

import numpy as np
import tensordict
import torch
from torch import Tensor, nn

from rlrs import _torch

#: An attribute or item that is absent, or that only running code could tell.
UNKNOWN: Any = object()

CONSTANTS = frozenset(
    [int, float, bool, str, bytes, complex, type(None), torch.dtype, torch.device, torch.Size]
)
CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)
CACHE = type(functools.cache(abs))
RANDOM = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
# Built-in kinds whose state is constant, or is guarded where they are used.
_TRANSPARENT: Any = (
    *(*CONSTANTS, *CODE, dict, list, tuple, set, frozenset, collections.deque, range, slice, Tensor),
    *(types.MethodType, types.CodeType, functools.partial, property),
    *(types.SimpleNamespace, types.MappingProxyType),
    *(threading.local, type(threading.Lock()), type(threading.RLock()), contextvars.ContextVar, weakref.ref),
    *(np.ndarray, np.generic, np.dtype, np.ufunc, re.Pattern, torch.finfo, torch.iinfo, torch.Generator),
)

_cached: Any = functools.lru_cache(maxsize=4096)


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
    ((_folder(os.path.dirname(__file__)), _folder(np.__file__)), Author.LIBRARY),
    (sysconfig.get_path("purelib"), Author.USER),
    ((_folder(os.__file__), "<frozen "), Author.LIBRARY),
)
DISTRIBUTIONS = _folder(torch.distributions.__file__)


@functools.cache
def author(file: str) -> Author:
    return next((found for folders, found in _FOLDERS if file.startswith(folders)), Author.USER)


def caller() -> types.FrameType | None:
    """The innermost frame outside this package."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame


def where() -> str:
    """The innermost line of the user's within the captured call; without one, of rlrs; or else of torch."""
    frame: types.FrameType | None = sys._getframe(1)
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


def slot_names(kind: type) -> list[str]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for items in members for name, each in items if isinstance(each, types.MemberDescriptorType)]


@_cached
def hides_state(kind: Any) -> bool:
    """Whether instances have memory that is none of their attributes, as an extension's objects do."""
    words = len(slot_names(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + 8 * words and not issubclass(kind, _TRANSPARENT)


@_cached
def is_users(kind: Any) -> bool:
    """Whether a class is one of the user's, or one that only holds what it is given."""
    methods = [each for each in vars(kind).values() if isinstance(each, types.FunctionType)]
    by_user = any(author(each.__code__.co_filename) is Author.USER for each in methods)
    return by_user or not issubclass(kind, (nn.Module, torch.optim.Optimizer))


def in_class(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return UNKNOWN


def own_attributes(value: Any) -> dict[str, Any] | None:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None

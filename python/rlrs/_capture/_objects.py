"""Looking at any Python object without running its code."""

from __future__ import annotations

import collections
import contextvars
import functools
import random
import re
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlrs._capture._places import Author, author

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

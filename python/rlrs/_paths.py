"""Each of our names, at every path from which TorchRL 0.15 imports it.

``_paths.txt`` says which module of TorchRL defines each name, and which others import it. We have a name if
our module at the defining path, or a package above that, lists it in ``__all__``. So a new name needs no line
here. A path that we have no file for is a module without one, provided that it leads to a name that we have.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from rlrs._moved import MOVED

TABLE = Path(__file__).with_suffix(".txt")
LACKING: Any = object()

#: Our module for each name that the rule above does not find.
_ELSEWHERE = {
    "_utils:implement_for": "pyvers",  # It is theirs in TorchRL too, and tensordict installs it.
    "envs.transforms._base:_apply_to_composite": "rlrs.envs.transforms._by_key",
    "envs.transforms._base:_apply_to_composite_inv": "rlrs.envs.transforms._by_key",
    "trainers.helpers.models:ACTIVATIONS": "rlrs.modules._activations",
}
#: The same for those that need an extra. They are imported by name only, never by ``import *`` or ``dir``.
OPTIONAL = {
    "collectors.distributed.ray:RayCollector": "rlrs.integrations.ray",
    "data.replay_buffers.ray_buffer:RayReplayBuffer": "rlrs.integrations.ray",
}


class Row(NamedTuple):
    """The names of one of TorchRL's modules. The last two map each to its origin, ``module:name``."""

    definitions: list[str]
    values: list[str]
    exports: dict[str, str]
    names: dict[str, str]


@functools.cache
def _lines() -> dict[str, list[str]]:
    lines = (line.split("|") for line in TABLE.read_text().splitlines() if not line.startswith("#"))
    return {path: fields for path, *fields in lines}


@functools.cache
def _homes() -> dict[str, str]:
    return {name: path for path, fields in _lines().items() for name in " ".join(fields[:2]).split()}


def is_path(path: str) -> bool:
    """Whether TorchRL has this module. Here and below, a path leaves out the package's own name."""
    return path in _lines()


@functools.cache
def row(path: str) -> Row:
    def origins(words: list[str]) -> dict[str, str]:
        pairs = (word.partition("=") for word in words)
        return {name: origin or f"{_homes()[name]}:{name}" for name, _, origin in pairs}

    definitions, values, exported, imported = (field.split() for field in _lines().get(path, [""] * 4))
    exports = {name: f"{path}:{name}" for name in definitions + values} | origins(exported)
    return Row(definitions, values, exports, exports | origins(imported))


def below(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


@functools.cache
def children(path: str) -> list[str]:
    return [each for each in _lines() if each and each.rpartition(".")[0] == path]


def has_file(path: str) -> bool:
    place = TABLE.parent.joinpath(*path.split("."))
    return (place / "__init__.py").exists() or place.with_suffix(".py").exists()


def listed(path: str, name: str) -> Any:
    """What our file at ``path`` makes public as ``name``, or ``LACKING``."""
    if not has_file(path):
        return LACKING
    members = vars(importlib.import_module(f"rlrs.{path}".rstrip(".")))
    return members.get(name, LACKING) if name in members.get("__all__", ()) else LACKING


def find(origin: str) -> Any:
    """Our counterpart of TorchRL's ``module:name``, or ``LACKING``."""
    path, _, name = origin.partition(":")
    if module := _ELSEWHERE.get(origin) or OPTIONAL.get(origin):
        return getattr(importlib.import_module(module), name)
    while path and (value := listed(path, name)) is LACKING:
        path = path.rpartition(".")[0]
    return value if path else LACKING


def starred(path: str) -> list[str]:
    """The names that ``import *`` may take from TorchRL's module."""
    exports = row(path).exports.items()
    return [name for name, origin in exports if not name.startswith("_") and origin not in OPTIONAL]


def _ours(path: str) -> list[str]:
    return [name for name in starred(path) if find(row(path).exports[name]) is not LACKING]


def _leads_to_a_name(path: str) -> bool:
    origins = row(path).exports.values()
    has_one = any(origin in OPTIONAL or find(origin) is not LACKING for origin in origins)
    return has_one or any(map(_leads_to_a_name, children(path)))


def attribute(path: str, name: str) -> Any:
    """The ``__getattr__`` of our module at ``path``."""
    if (origin := row(path).names.get(name)) and (value := find(origin)) is not LACKING:
        return value
    if place := MOVED.get(f"rlrs.{path}", {}).get(name):
        return pkgutil.resolve_name(place)
    child = below(path, name)
    if is_path(child) and (has_file(child) or _leads_to_a_name(child)):
        return importlib.import_module(f"rlrs.{child}")
    if name == "__all__" and not has_file(path):
        return _ours(path)
    if name == "__path__" and children(path):  # One file of ours may be a package of theirs.
        return []
    raise AttributeError(f"module {f'rlrs.{path}'.rstrip('.')!r} has no attribute {name!r}")


class _Loader:
    """Runs a module's file, if it has one, and then gives it the other names of its path."""

    def __init__(self, path: str, of_file: Any = None) -> None:
        self._path, self._of_file = path, of_file

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        if self._of_file:
            module.__loader__ = module.__spec__.loader = self._of_file
            self._of_file.exec_module(module)
        else:
            module.__dir__ = functools.partial(_ours, self._path)
        vars(module).setdefault("__getattr__", functools.partial(attribute, self._path))


class Finder:
    """Goes first in ``sys.meta_path``, to see our files being imported as well."""

    def find_spec(
        self, name: str, folders: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, path = name.partition(".")
        if package != "rlrs" or not path or not is_path(path):
            return None
        if has_file(path) and (spec := PathFinder.find_spec(name, folders)):
            spec.loader = _Loader(path, spec.loader)  # type: ignore[assignment]
            return spec
        return ModuleSpec(name, _Loader(path)) if _leads_to_a_name(path) else None  # type: ignore[arg-type]

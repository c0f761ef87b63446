"""Serving ``import torchrl`` from rlrs.

The alias has the modules, classes and functions of TorchRL 0.15 and no others besides ours, so a program that
probes for one takes the branch that it would take there. What we lack then raises where it is used.
"""

from __future__ import annotations

import abc
import functools
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from rlrs import _paths

#: The release whose names the alias has.
VERSION = "0.15.0"
#: Other processes inherit a path, not a finder. This folder holds a ``torchrl.py`` that installs the alias.
FOLDER = str(Path(__file__).with_name("_stand_in"))


class _Lacking(abc.ABCMeta):
    """A class that can be imported, subclassed and named in annotations, and has no instance."""

    _lacking: str

    def _refuse(cls) -> NoReturn:
        heir = "" if "_lacking" in vars(cls) else f"{cls.__qualname__} derives from a placeholder. "
        raise NotImplementedError(heir + cls._lacking)

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        cls._refuse()

    def __iter__(cls) -> NoReturn:
        cls._refuse()

    def __getattr__(cls, name: str) -> NoReturn:
        # Libraries probe any class for the first kind, and `dataclass` probes a subclass for its fields.
        if name.startswith("_") or "_lacking" not in vars(cls):
            raise AttributeError(f"{cls.__qualname__} has no attribute {name!r}. {cls._lacking}")
        cls._refuse()

    def __getitem__(cls, parameters: Any) -> _Lacking:
        return cls


@functools.cache
def _placeholder(origin: str, way_out: str = "Do without it, or run the program on TorchRL itself.") -> type:
    path, _, name = origin.partition(":")
    module = f"torchrl.{path}".rstrip(".")
    bases = (Warning,) if name.endswith(("Error", "Warning")) else ()  # For `except` and warning filters.
    message = f"rlrs, which serves `import torchrl` here, does not have {module}.{name}. {way_out}"
    return _Lacking(name, bases, {"__module__": module, "_lacking": message})


def _value(path: str, name: str) -> Any:
    if name.startswith("__"):  # `inspect` asks every module for these, even in the midst of an import.
        return _paths.LACKING
    origin = _paths.row(path).names.get(name)
    if origin is None:
        return _paths.LACKING if _paths.is_path(_paths.below(path, name)) else _paths.listed(path, name)
    try:
        value = _paths.find(origin)
    except ModuleNotFoundError as error:
        if origin not in _paths.OPTIONAL:
            raise
        return _placeholder(origin, str(error))
    home, _, defined_as = origin.partition(":")
    # A placeholder for a constant would be true, and unequal to everything.
    is_replaced = value is _paths.LACKING and defined_as in _paths.row(home).definitions
    return _placeholder(origin) if is_replaced else value


def _public_names(path: str) -> list[str]:
    return [name for name in _paths.starred(path) if _value(path, name) is not _paths.LACKING]


def _attribute(module: ModuleType, path: str, name: str) -> Any:
    if name == "__all__":
        return _public_names(path)
    if (value := _value(path, name)) is not _paths.LACKING:
        setattr(module, name, value)
        return value
    if _paths.is_path(_paths.below(path, name)):
        return importlib.import_module(f"{module.__name__}.{name}")
    reason = ": rlrs, which serves it, lacks that constant" if name in _paths.row(path).names else ""
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}{reason}")


class _Finder:
    """Its modules are not ours under a second name, since ours must not gain placeholders."""

    def find_spec(self, name: str, folders: Any, target: Any = None) -> ModuleSpec | None:
        package, _, path = name.partition(".")
        if package != "torchrl" or not _paths.is_path(path):
            return None
        return ModuleSpec(name, self, is_package=bool(_paths.children(path)))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        path = module.__name__.partition(".")[2]
        module.__getattr__ = functools.partial(_attribute, module, path)
        module.__dir__ = functools.partial(_public_names, path)
        if not path:
            module.__version__, module.__file__ = VERSION, str(Path(FOLDER, "torchrl.py"))


_FINDER = _Finder()


def copy_in(folder: str) -> str | None:
    """The file of a ``torchrl`` that ``folder`` holds, if it does."""
    spec = PathFinder.find_spec("torchrl", [folder])
    return None if spec is None else spec.origin


def pass_on() -> None:
    """Let every Python process that this one starts have the alias."""
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each != FOLDER]
    os.environ["PYTHONPATH"] = os.pathsep.join([FOLDER, *others]).rstrip(os.pathsep)


def alias_as_torchrl() -> None:
    """Serves every later import of ``torchrl`` from rlrs, here and in the processes that this one starts.

    ``torchrl.envs.GymEnv`` is then ``rlrs.envs.GymEnv``. A class or function of TorchRL 0.15 that rlrs lacks
    can be imported and subclassed, and raises ``NotImplementedError`` when it is used. TorchRL need not be
    installed. Calling this again does nothing more.

    Raises:
        RuntimeError: if TorchRL itself is already imported.
    """
    present = sys.modules.get("torchrl")
    if present is not None and getattr(present, "__loader__", None) is not _FINDER:
        raise RuntimeError(
            f"TorchRL is already imported ({present!r}), and its classes cannot be replaced. Call "
            "rlrs.alias_as_torchrl() before anything imports it, or start the program with `rlrs run`."
        )
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if FOLDER not in sys.path:
        # `multiprocessing` gives its children this path. The first entry stays the script's, if it can.
        sys.path.insert(0 if not sys.path or copy_in(sys.path[0]) else 1, FOLDER)
    pass_on()
    if present is None:
        sys.modules["torchrl"] = root = importlib.util.module_from_spec(_FINDER.find_spec("torchrl", None))  # type: ignore[arg-type]
        _FINDER.exec_module(root)

"""The public names, signatures, flags and keys. ``python -m tests.compatibility.surface`` records them."""

import dataclasses
import enum
import importlib
import importlib.metadata
import inspect
import json
import re
from pathlib import Path

import rlrs
from rlrs.cli._main import ALGORITHMS, _parser
from rlrs.collectors import BaseCollector

RECORD = Path(__file__).with_name("public_names.json")
WORDS = RECORD.with_name("public_words.json")
SPECIAL = {
    f"__{name}__" for name in ("init", "len", "iter", "getitem", "setitem", "contains", "call", "enter")
}


def public_modules():
    root = Path(rlrs.__file__).parent
    names = (
        ".".join(["rlrs", *file.relative_to(root).with_suffix("").parts]).removesuffix(".__init__")
        for file in root.rglob("*.py")
    )
    return [
        importlib.import_module(name) for name in sorted(names) if "._" not in name or name == "rlrs._utils"
    ]


def parameters(function):
    """Each as text: ``*`` or ``**`` if it is variadic, ``:`` if keyword-only, its name, and any default."""
    marks = {
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.VAR_KEYWORD: "**",
        inspect.Parameter.KEYWORD_ONLY: ":",
    }

    def default(value):
        if value is inspect.Parameter.empty:
            return ""
        # A class goes by its name alone, so that its private module may move.
        return "=" + (getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value)))

    return [
        marks.get(p.kind, "") + p.name + default(p.default)
        for p in inspect.signature(function).parameters.values()
    ]


def members(cls):
    """What a class has from rlrs itself."""
    if issubclass(cls, enum.Enum):
        return dict.fromkeys(cls.__members__)
    own = {name for base in cls.__mro__ if base.__module__.startswith("rlrs") for name in vars(base)}
    found = {name: getattr(cls, name, None) for name in own if not name.startswith("_") or name in SPECIAL}
    if cls is BaseCollector:
        del found["__init__"]
    return {
        name: parameters(member) if inspect.isfunction(member) or inspect.ismethod(member) else None
        for name, member in found.items()
    }


def surface():
    found, described = {}, set()
    for module in public_modules():
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = None
            if id(value) in described or not getattr(value, "__module__", "").startswith("rlrs"):
                continue
            described.add(id(value))
            if inspect.isclass(value):
                found |= {f"{path}.{member}": signature for member, signature in members(value).items()}
            elif inspect.isfunction(value):
                found[path] = parameters(value)
    return dict(sorted(found.items()))


def words():
    """What programs and shell scripts spell besides Python names: lists that may only grow."""
    commands = _parser()._subparsers._group_actions[0].choices
    found = {f"rlrs {name}": list(parser._option_string_actions) for name, parser in commands.items()}
    found["rlrs train"] += ALGORITHMS
    found["extras"] = importlib.metadata.metadata("rlrs").get_all("Provides-Extra")
    for path in surface():
        if path.endswith((".__init__", "Error")):
            cls = resolve(owner := path.removesuffix(".__init__"))
            if dataclasses.is_dataclass(keys := getattr(cls, "_AcceptedKeys", None)):
                found[f"{owner} keys"] = [f"{name}={key}" for name, key in dataclasses.asdict(keys()).items()]
            if inspect.isclass(cls) and issubclass(cls, Exception):
                found[f"{owner} bases"] = [base.__name__ for base in cls.__mro__]
    return {name: sorted(values) for name, values in found.items()}


def resolve(path):
    """What a recorded path names now."""
    value = rlrs
    for part in path.split(".")[1:]:
        value = (
            getattr(value, part)
            if hasattr(value, part)
            else importlib.import_module(f"{value.__name__}.{part}")
        )
    return value


def breaks(old, new):
    """Whether a call that fitted the ``old`` parameters fails, or changes its meaning, with the ``new``."""
    positional = [p for p in old if p[0] not in "*:"]
    kept = {p.lstrip(":") for p in new}
    required = {p.lstrip(":") for p in new if "=" not in p and p[0] != "*"}
    same = lambda before, after: after == before or after.startswith(before + "=")  # noqa: E731
    return (
        len(new) < len(positional)
        or not all(map(same, positional, new))
        or not all(any(same(p.lstrip(":"), after) for after in kept) for p in old)
        or not required <= {p.lstrip(":") for p in old}
    )


if __name__ == "__main__":
    for file, record in ((RECORD, surface()), (WORDS, words())):
        kept = json.loads(file.read_text()) | record  # What a class now inherits stays on record.
        lines = (f"{json.dumps(path)}: {json.dumps(value)}" for path, value in sorted(kept.items()))
        file.write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""No Rust module depends on itself through others, at any level of any crate."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

RUST = Path(__file__).parents[1] / "rust"
PATH = re.compile(r"\b(\w+(?:::\w+)*)::(\{[^;]*\}(?=;)|\w+|\*)")
IMPL = re.compile(r"^impl(?:<[^>]*>)? (\w+)(?:<[^>]*>)? \{$(.*?)^\}", re.MULTILINE | re.DOTALL)


def modules_of(source):
    """Each module's code, without comments, strings and tests, by its path from the crate's root."""
    modules = {}
    for file in source.rglob("*.rs"):
        parts = file.relative_to(source).with_suffix("").parts
        code = re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", file.read_text())[0]
        if parts[-1] != "tests":
            name = parts[:-1] if parts[-1] in ("lib", "mod") else parts
            modules[name] = re.sub(r'//[^\n]*|"(?:\\.|[^"\\])*"', "", code, flags=re.DOTALL)
    return modules


def named_by(module, modules):
    """The modules that its paths lead to. An item that a parent passes on counts as the parent's."""
    # `sync` is written inside the crate's root, and an inline module's `super` is its own file.
    code = re.sub(r"crate::sync\b|    use super::\*;", "", modules[module])
    for start, rest in PATH.findall(code):
        for item in re.findall(r"\w+(?:::\w+)*", rest) or [""]:
            first, *others = f"{start}::{item}".split("::")
            path = {"crate": (), "super": module[:-1]}.get(first, (*module, first))
            if path in modules:
                for name in others:
                    further = path[:-1] if name == "super" else (*path, name)
                    if further not in modules:
                        break
                    path = further
                yield path


def called_by(module, modules, methods):
    """The modules whose methods it calls: a type's methods may be in several files, and need no import.

    It sees the calls on ``self``, and on whatever is named after its type, such as ``ring`` or ``table``.
    """
    code = modules[module]
    calls = re.findall(r"\b(\w+)(?=\s*(?:\.|::)(\w+)\()", code)
    for owner, body in IMPL.findall(code):
        calls += [(owner, name) for name in re.findall(r"\b[sS]elf\s*(?:\.|::)(\w+)\(", body)]
    return {methods[key] for owner, name in calls if (key := (owner.lower(), name)) in methods}


def circles(modules):
    homes = defaultdict(set)
    for module, code in modules.items():
        for owner, body in IMPL.findall(code):
            for name in re.findall(r"\bfn (\w+)", body):
                homes[owner.lower(), name].add(module)
    methods = {key: found.pop() for key, found in homes.items() if len(found) == 1}
    # Two files meet in the folder that holds both, as its entries or as its own `mod.rs`.
    folders = defaultdict(lambda: defaultdict(set))
    for module in modules:
        for used in {*named_by(module, modules), *called_by(module, modules, methods)} - {module}:
            depth = next(at for at in range(len(module) + 1) if module[: at + 1] != used[: at + 1])
            folders[module[:depth]][module[: depth + 1]].add(used[: depth + 1])
    found = []
    for graph in folders.values():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            found.append(" -> ".join("::".join(("crate", *module)) for module in reversed(error.args[1])))
    return found


@pytest.mark.parametrize("crate", ["core", "python", "tape"])
def test_modules_depend_one_way(crate):
    modules = modules_of(RUST / crate / "src")
    assert len(modules) > 1
    assert circles(modules) == []


@pytest.mark.parametrize(
    "files",
    [
        {"a": "use crate::b::B;", "b": "use crate::{a::A, c};"},
        {"a": "pub use x::X;", "a/x": "use super::Y;"},
        {"a": "", "a/x": "struct X(crate::b::y::Y);", "b": "", "b/y": "use crate::a::Z;"},
        {"a": "fn f(ring: Ring) { ring.mend() }", "b": "use crate::a::Ring;\nimpl Ring {\nfn mend() {}\n}"},
    ],
    ids=["siblings", "parent and child", "folders", "a method in another file"],
)
def test_a_circle_is_found(files):
    assert len(circles({(): ""} | {tuple(name.split("/")): code for name, code in files.items()})) == 1

"""Imports point one way, and never at TorchRL."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "python" / "rlrs"
BELOW = {
    "_capture": set(),
    "data": set(),
    "modules": {"_capture", "data"},
    "objectives": {"_capture", "data", "modules"},
    "envs": {"_capture", "data", "modules"},
    "collectors": {"data", "modules", "envs"},
    "record": {"data", "envs"},
    "integrations": {"data", "modules", "objectives", "envs", "collectors", "record"},
    "recipes": {"data", "modules", "objectives", "envs", "collectors", "record"},
    "cli": {"data", "recipes"},
}


def imports(folder):
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


@pytest.mark.parametrize("name", BELOW)
def test_a_package_imports_only_those_below_it(name):
    found = list(imports(PACKAGE / name))
    used = {part for parts in found if parts[0] == "rlrs" for part in parts[1:2] if part in BELOW}
    assert used <= BELOW[name] | {name}
    assert not any(parts[0] == "torchrl" for parts in found)

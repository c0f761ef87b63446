"""What import-linter's contracts in pyproject.toml cannot say about the source."""

import ast
import graphlib
import re
from pathlib import Path

import grimp
import pytest
import torch
from tensordict import NonTensorData, TensorDict, lazy_stack
from tensordict.nn import TensorDictModule, TensorDictSequential

PACKAGE = Path(__file__).parent.parent / "python" / "rlrs"
ADAPTERS = {PACKAGE / "_tensordict.py", PACKAGE / "_torch.py"}
PRIVATE = re.compile(r"(^|\.)_[^_]")
LIBRARIES = re.compile(r"(torch|tensordict|nn)(\.|$)")


def test_no_file_is_in_a_circle_with_an_init():
    """The contracts compare siblings, and a package's ``__init__.py`` is nobody's sibling."""
    graph = grimp.build_graph("rlrs", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) - {name} for name in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


@pytest.fixture(scope="module")
def theirs():
    """The private names of the objects of torch and tensordict that rlrs handles."""
    layer, batch = torch.nn.Linear(1, 1), TensorDict(a=torch.zeros(1))
    module = TensorDictModule(layer, ["a"], ["b"])
    objects = [layer.weight, torch.optim.Adam(layer.parameters()), torch.autograd.forward_ad]
    objects += [batch, lazy_stack([batch]), NonTensorData(0), module, TensorDictSequential(module)]
    names = {name for each in objects for name in [*dir(each), *vars(each)] if PRIVATE.match(name)}
    return names - {"_is_all_true", "_is_any_true"}  # These are also operators, for which capture has rules.


def defined(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield ast.unparse(node).removeprefix("self.")


def private_members(source, theirs):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) and not node.level else ""
            paths = [start + alias.name for alias in node.names]
        else:
            paths = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        yield from (path for path in paths if LIBRARIES.match(path) and PRIVATE.search(path))
        if isinstance(node, ast.Attribute) and node.attr in theirs:
            yield node.attr
        elif isinstance(node, ast.Constant) and node.value in theirs:
            yield node.value


def test_private_members_of_torch_and_tensordict_are_only_in_the_adapters(theirs):
    found = []
    for part in sorted(set(PACKAGE.iterdir()) - ADAPTERS):
        files = [part] if part.suffix == ".py" else sorted(part.rglob("*.py"))
        # A name that a package defines is its own, or is a hook for subclasses.
        foreign = theirs - {name for file in files for name in defined(file.read_text())}
        for file in files:
            if members := sorted(set(private_members(file.read_text(), foreign))):
                found.append(f"{file.relative_to(PACKAGE)}: {', '.join(members)}")
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "line",
    [
        "from torch.utils import _pytree",
        "import tensordict._td",
        "torch._C.anything()",
        "batch._tensordict['a']",
        "self._modules['a']",
        "getattr(tensor, '_version')",
    ],
)
def test_a_private_member_would_be_found(line, theirs):
    assert list(private_members(line, theirs))

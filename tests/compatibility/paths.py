"""Which names each module of the installed TorchRL has. ``python -m tests.compatibility.paths`` records them.

The sources are parsed, since many of the modules cannot be imported without a simulator.
"""

import ast
import collections
import importlib.machinery
import sys
from pathlib import Path

from rlrs._paths import TABLE
from rlrs._torchrl import FOLDER

HEADER = """\
# Where TorchRL 0.15 has its names. Written by `python -m tests.compatibility.paths`, read by _paths.py.
# module | classes and functions that it defines | its other values | what it exports | what else it imports
# An imported name is followed by =module:name where several modules define it, or where it is renamed.
"""


def statements(body):
    """Those that run on import."""
    for node in body:
        if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
            continue
        if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
            yield from statements(node.orelse)
        elif isinstance(node, (ast.If, ast.Try, ast.With)):
            yield from statements(node.body + getattr(node, "orelse", []))
        else:
            yield node


class Source:
    """What one file binds. Its module's name has no ``torchrl.`` before it."""

    def __init__(self, file, root):
        parts = file.relative_to(root.parent).with_suffix("").parts
        self.is_package = parts[-1] == "__init__"
        self.name = ".".join(parts[1 : -1 if self.is_package else None])
        self.defined, self.values, self.imported, self.listed = set(), set(), {}, set()
        self.other_names = {}
        for node in statements(ast.parse(file.read_text()).body):
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                self.defined.add(node.name)
            elif isinstance(node, ast.ImportFrom):
                start = parts[: -node.level] if node.level else ()
                source = ".".join([*start, *filter(None, [node.module])])
                for each in node.names:
                    self.imported[each.asname or each.name] = (source, each.name)
            elif isinstance(node, (ast.Assign, ast.AnnAssign)):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                for name in (target.id for target in targets if isinstance(target, ast.Name)):
                    if name == "__all__":
                        self.listed = {n.value for n in ast.walk(node) if isinstance(n, ast.Constant)}
                    elif isinstance(node.value, ast.Name) and node.value.id in self.imported:
                        self.imported[name] = self.imported[node.value.id]
                    elif isinstance(node.value, ast.Name) and node.value.id in self.defined:
                        self.other_names[name] = node.value.id
                    else:
                        self.values.add(name)
        # What it lists and does not bind, its `__getattr__` imports on demand.
        on_demand = self.listed - self.names if "__getattr__" in self.defined else ()
        self.defined.update(name for name in on_demand if not name.isupper())

    @property
    def names(self):
        return {*self.defined, *self.values, *self.imported, *self.other_names}


def table():
    found = importlib.machinery.PathFinder.find_spec("torchrl", [p for p in sys.path if p != FOLDER])
    root = Path(found.origin).parent
    sources = {source.name: source for source in (Source(file, root) for file in root.rglob("*.py"))}
    for source in sources.values():
        if package := source.imported.pop("*", [None])[0]:
            starred = [name for name in sources[package.removeprefix("torchrl.")].defined if name[0] != "_"]
            source.imported |= {name: (package, name) for name in starred}

    def origin(module, name):
        """The last of TorchRL's modules that a name has come through, and its name there."""
        source = sources[module]
        if name in source.other_names:
            return module, source.other_names[name]
        package, before = source.imported.get(name, ("", ""))
        inner = package.removeprefix("torchrl").lstrip(".")
        if name in source.defined or not package.startswith("torchrl") or inner not in sources:
            return module, name
        if inner != module and before in sources[inner].names:
            return origin(inner, before)
        return None if f"{inner}.{before}".lstrip(".") in sources else (inner, before)  # None for a module.

    folders = {module.rpartition(".")[0] for module in sources}  # Not all have an __init__.py.
    rows = {module: ([], [], [], []) for module in sources.keys() | folders}
    origins = {}
    for module, source in sources.items():
        for name in source.names:
            exported = (
                source.is_package or name in {*source.listed, *source.other_names} or not source.defined
            )
            ours = source.imported.get(name, ("torchrl",))[0].startswith("torchrl")
            private = name.startswith("_") and name not in source.defined and not exported
            if not (ours or name in source.listed) or private or name.startswith("__"):
                continue
            if place := origin(module, name):
                origins[module, name] = place, exported
    homes = collections.defaultdict(set)
    for module, name in {place for place, _ in origins.values()}:
        homes[name].add(module)
        rows[module][name not in sources[module].defined].append(name)
    for (module, name), (place, exported) in origins.items():
        if place != (module, name):
            plain = homes[name] == {place[0]} and name == place[1]
            rows[module][2 if exported else 3].append(name if plain else f"{name}={place[0]}:{place[1]}")
    lines = ([module, *(" ".join(sorted(names)) for names in row)] for module, row in sorted(rows.items()))
    return HEADER + "".join("|".join(line) + "\n" for line in lines)


if __name__ == "__main__":
    TABLE.write_text(table())

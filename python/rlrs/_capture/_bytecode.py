"""What each line of a function may read or assign, from its bytecode.

A *chain* is a variable followed by attributes and constant subscripts, such as ``self.config["beta"]``. An
instruction that is not understood only ends a chain, which makes the watcher guard more.
"""

from __future__ import annotations

import collections
import dataclasses
import dis
import functools
from types import CodeType
from typing import Any, NamedTuple

_REFLECTION = {"getattr", "hasattr", "setattr", "delattr", "vars", "copy", "deepcopy"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_PADDING = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL"}


class Step(NamedTuple):
    key: Any
    is_item: bool = False
    is_method: bool = False


@dataclasses.dataclass
class Chain:
    #: None where the steps follow something else, such as a call.
    variable: str | None
    is_global: bool = False
    steps: list[Step] = dataclasses.field(default_factory=list)
    #: It is handed to ``getattr`` or the like, with a name that is not a constant.
    is_reflected: bool = False
    #: ``variable`` names a module that the line imports, with a dot for each level if it is relative.
    is_imported: bool = False
    #: It is the class of a ``case``, whose ``__match_args__`` are read from the subject.
    is_pattern: bool = False

    def __str__(self) -> str:
        steps = (f"[{step.key!r}]" if step.is_item else f".{step.key}" for step in self.steps)
        return (self.variable or "(...)") + "".join(steps)


def _ends_argument(following: list[dis.Instruction]) -> bool:
    """Whether a constant before these is a whole argument: the last, or the last but a default."""
    first, second = following[0].opname, following[1].opname
    return "CALL" in first or (first.startswith("LOAD_") and "CALL" in second)


def _is_subscript(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    return name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]")


@functools.lru_cache(maxsize=4096)
def chains_by_line(code: CodeType, file: str) -> dict[int | None, list[Chain]]:
    """``file`` is only a key: code objects of different files can be equal."""
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    instructions = list(dis.get_instructions(code))
    instructions = [each for each in instructions if each.opname not in _PADDING or each.is_jump_target]
    chains: dict[int | None, list[Chain]] = collections.defaultdict(list)
    assigned = collections.defaultdict(set)
    imported: dict[tuple[int | None, str | None], Chain] = {}
    chain: Chain | None = None
    module = ""
    reflects = skip = False
    for index, instruction in enumerate(instructions):
        name, value, line = instruction.opname, instruction.argval, lines.get(instruction.offset)
        following = [*instructions[index + 1 : index + 3], instruction, instruction]
        values = list(value) if "_FAST" in name and isinstance(value, tuple) else [value]
        if name.startswith(("STORE_FAST", "STORE_DEREF")):
            assigned[line].update(values)
            if chain is not None and chain.is_imported:
                imported[line, values[0]] = chain
        chain = None if instruction.is_jump_target else chain
        if skip:
            skip = False
        elif name in _GLOBALS or "LOAD_FAST" in name or name == "LOAD_DEREF":
            for variable in values[-1:] if name.startswith("STORE_FAST") else values:
                chain = Chain(variable, name in _GLOBALS, is_reflected=reflects)
                chains[line].append(chain)
                reflects = name == "LOAD_GLOBAL" and variable in _REFLECTION
        elif name == "IMPORT_NAME":
            level, names = (each.argval for each in instructions[index - 2 : index])
            module = "." * level + value
            chain = Chain(module if names else module.partition(".")[0], is_imported=True)
            chains[line].append(chain)
        elif name == "IMPORT_FROM":
            chains[line].append(chain := Chain(module, steps=[Step(value)], is_imported=True))
        elif name == "MATCH_CLASS":
            chains[line] += [dataclasses.replace(each, is_pattern=True) for each in chains[line][-1:]]
            chains[line] += [Chain(None, steps=[Step(key)]) for key in instructions[index - 1].argval]
            chain = None
        elif name in _ATTRIBUTES or (name in _CONSTANTS and _is_subscript(following[0])):
            if chain is None:
                chains[line].append(chain := Chain(None))
            skip = name in _CONSTANTS
            chain.steps.append(Step(value, skip, name == "LOAD_METHOD" or "|self" in instruction.argrepr))
            reflects = not skip and value in ("__setattr__", "__getattribute__", "copy", "deepcopy")
            if value in ("__setattr__", "__getattribute__"):
                chain.is_reflected = True
        elif chain is not None and name == "LOAD_CONST" and type(value) is str and _ends_argument(following):
            if chain.is_reflected:
                chain.steps.append(Step(value))
                chain.is_reflected = False
            elif chain.steps and chain.steps[-1] == Step("get", is_method=True):
                chain.steps[-1] = Step(value, is_item=True)
            chain = None
        elif name != "DUP_TOP" and (name, value) != ("COPY", 1):
            if reflects and chain is not None and chain.variable == "getattr":
                chains[line].append(Chain(None, is_reflected=True))
            chain, reflects = None, False
    for line, found in chains.items():
        # A line is looked at before it runs, when a variable that it assigns does not yet have its value.
        for each in [each for each in found if each.variable in assigned[line] and each.steps]:
            source = imported.get((line, each.variable), Chain(None))
            found.append(dataclasses.replace(source, steps=source.steps + each.steps))
    return dict(chains)

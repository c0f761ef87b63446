"""Taking arguments apart into tensors and the rest, and putting results together from new tensors."""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Callable, Sequence
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict, is_tensor_collection, is_tensorclass
from torch import Tensor, nn

from rlrs._capture._inspection import CONSTANTS
from rlrs._capture._trace import Unreplayable
from rlrs._tensordict import entries, make, metadata_of

_CONSTANTS: Any = (*CONSTANTS, enum.Enum, np.generic, range)
_ARRAYS = (Tensor, np.ndarray)
_DICTS = (dict, collections.OrderedDict)


def _is_record(value: Any) -> bool:
    """Whether it is a dataclass of tensors. Other objects are taken to be the same ones from call to call."""
    if isinstance(value, type) or not (dataclasses.is_dataclass(value) or type(value) is SimpleNamespace):
        return False
    fields = getattr(value, "__dict__", {}).values()
    are_tensors = bool(fields) and all(isinstance(each, (Tensor, TensorDict)) for each in fields)
    return are_tensors or is_tensorclass(value)


def _entries(container: Any) -> dict[Any, Any]:
    kind = type(container)
    if kind is TensorDict:
        return entries(container)
    return container if kind in _DICTS else dict(enumerate(container)) if kind is list else vars(container)


class Arguments:
    """The arguments of one call."""

    __slots__ = ("containers", "key", "objects", "tensors")

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        #: All that a recording depends on, but for the tensors and the state of the objects.
        self.key: list[Any] = [len(args), *kwargs]
        self.tensors: list[Tensor] = []
        #: Those that the function could change.
        self.containers: list[Any] = []
        self.objects: list[Any] = []
        self._add(args)
        self._add(kwargs.values())

    def _add(self, values: Any) -> None:
        key, tensors = self.key, self.tensors
        for value in values:
            kind = type(value)
            if kind is Tensor or kind is nn.Parameter:
                tensors.append(value)
                continue
            key += len(tensors), kind
            if kind is TensorDict:
                self.containers.append(value)
                key += metadata_of(value), tuple(parts := entries(value))
                self._add(parts.values())
            elif isinstance(value, _CONSTANTS):
                # As text, the two zeros differ and NaN equals itself.
                key.append(repr(value) if isinstance(value, (float, np.floating)) else value)
            elif isinstance(value, tuple):
                key.append(len(value))
                self._add(value)
            elif kind in _DICTS or kind is list or _is_record(value):
                self.containers.append(value)
                key.append(tuple(parts := _entries(value)))
                self._add(parts.values())
            elif kind is slice:
                self._add((value.start, value.stop, value.step))
            elif isinstance(value, _ARRAYS) or (is_tensor_collection(value) and not callable(value)):
                name = kind.__name__
                raise Unreplayable(f"it is given a {name}, where it needs a plain tensor or TensorDict")
            else:
                self.objects.append(value)
                key.append((id(value.__self__), value.__func__) if kind is MethodType else id(value))

    def snapshot(self) -> list[tuple[dict[Any, Any], Any]]:
        return [(dict(_entries(x)), type(x) is TensorDict and metadata_of(x)) for x in self.containers]


class Container(NamedTuple):
    """One of the arguments' containers."""

    number: int


class Constant(NamedTuple):
    value: Any


class Built(NamedTuple):
    kind: type
    parts: dict[Any, Any]
    metadata: Any = None


#: How to make a value again. A number is the place of a tensor among a replay's values.
Template = int | Container | Constant | Built
#: A container of the arguments, a key, and what is put there, or None to delete it.
Edit = tuple[int, Any, Template | None]


class Templates:
    """Describes what a call returned, and what it put into its arguments.

    Args:
        arguments: The call's.
        place: Gives a tensor's place among a replay's values.
        known: The objects that were there before the call, by id, so that each call returns that very one.
    """

    def __init__(self, arguments: Arguments, place: Callable[[Tensor], int], known: dict[int, Any]) -> None:
        self._containers, self._place, self._known = arguments.containers, place, known
        self._numbers = {id(container): number for number, container in enumerate(self._containers)}

    def of(self, value: Any) -> Template:
        kind = type(value)
        if isinstance(value, Tensor):
            return self._place(value)
        if id(value) in self._numbers:
            return Container(self._numbers[id(value)])
        if isinstance(value, _CONSTANTS) or (id(value) in self._known and kind is not tuple):
            return Constant(value)
        if isinstance(value, tuple):
            return Built(kind, {index: self.of(item) for index, item in enumerate(value)})
        if kind in (TensorDict, list, *_DICTS) or _is_record(value):
            parts = {key: self.of(item) for key, item in _entries(value).items()}
            return Built(kind, parts, metadata_of(value) if kind is TensorDict else None)
        raise Unreplayable(f"it returns a {kind.__name__}, which a replay cannot build")

    def edits(self, before: list[tuple[dict[Any, Any], Any]]) -> list[Edit]:
        edits: list[Edit] = []
        for number, (container, (old, metadata)) in enumerate(zip(self._containers, before, strict=True)):
            new = _entries(container)
            found: list[Edit] = [(number, key, None) for key in old if key not in new]
            put = [key for key, value in new.items() if key not in old or old[key] is not value]
            found += [(number, key, self.of(new[key])) for key in put]
            if (found and type(container) is list) or (metadata and metadata != metadata_of(container)):
                name = type(container).__name__
                raise Unreplayable(f"it changes a {name} that it is given, beyond its entries")
            edits += found
        return edits


def build(template: Any, values: list[Any], containers: list[Any]) -> Any:
    form = type(template)
    if form is int:
        return values[template]
    if form is Constant:
        return template.value
    if form is Container:
        return containers[template.number]
    kind, templates, metadata = template
    parts = {
        key: values[each] if type(each) is int else build(each, values, containers)
        for key, each in templates.items()
    }
    if kind is TensorDict:
        batch_size, device, names, locked = metadata
        new = make(parts, batch_size, device, names and list(names))
        return new.lock_() if locked else new
    if kind in _DICTS:
        return kind(parts)
    if issubclass(kind, (list, tuple)):
        return getattr(kind, "_make", kind)(list(parts.values()))
    new = kind.__new__(kind)
    vars(new).update(parts)
    return new


def apply(edits: list[Edit], values: list[Any], containers: list[Any]) -> None:
    for number, key, template in edits:
        if template is None:
            del _entries(containers[number])[key]
        else:
            _entries(containers[number])[key] = build(template, values, containers)

"""A TensorDict as flat entries that remember the dimensions of its groups.

A group with dimensions of its own, or with names, gets one more entry: zeros of its batch size, under a name
that spells the dimensions' names. That entry is carried, captured and stacked like any other.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor

from rlrs._tensordict import names_of, top_level
from rlrs.envs._frames import Key, nest, path

_MARK = "\0"


def flatten(tensordict: TensorDictBase) -> dict[Key, Any]:
    """The leaves by nested key, and the entries that describe groups."""
    found: dict[Key, Any] = {}
    _flatten(tensordict, (), tensordict.batch_size, found)
    return found


def _flatten(group: TensorDictBase, prefix: tuple[str, ...], size: torch.Size, found: dict[Key, Any]) -> None:
    names = names_of(group) if type(group) is TensorDict else None
    names = names if names and any(names) else None
    if names or (prefix and group.batch_size != size):
        name = _MARK + json.dumps(names)
        found[(*prefix, name) if prefix else name] = torch.zeros(group.batch_size, dtype=torch.bool)
    for name, value in top_level(group).items():
        if type(value) is TensorDict:
            _flatten(value, (*prefix, name), size, found)
        else:
            found[(*prefix, name) if prefix else name] = value


def describes_group(key: Key) -> bool:
    return (key if type(key) is str else key[-1]).startswith(_MARK)


def _shape_groups(tensordict: TensorDictBase, marks: Mapping[Key, Any], time: int | None) -> None:
    for key in sorted(marks, key=lambda key: len(path(key))):
        *where, name = path(key)
        group = tensordict
        for part in where:
            if group.get(part, None) is None:
                group.set(part, {})
            group = group.get(part)
        if group.batch_size != marks[key].shape:
            group.batch_size = marks[key].shape
        names = json.loads(name.removeprefix(_MARK))
        if names:
            group.names = names if time is None else [*names[:time], None, *names[time:]]


def unflatten(
    values: Mapping[Key, Any], batch_size: torch.Size, device: Any, *, stacked: bool = False
) -> TensorDictBase:
    """The inverse of ``flatten``. If ``stacked``, the values have gained ``batch_size``'s last dimension."""
    marks = {key: value for key, value in values.items() if describes_group(key)}
    if not marks:
        return nest(values, batch_size, device)
    tensordict = nest({key: value for key, value in values.items() if key not in marks}, batch_size, device)
    _shape_groups(tensordict, marks, len(batch_size) - 1 if stacked else None)
    return tensordict


def write(tensordict: TensorDictBase, values: Mapping[Key, Any]) -> TensorDictBase:
    """Set entries that came from ``flatten``."""
    marks = {}
    for key, value in values.items():
        if describes_group(key):
            marks[key] = value
        else:
            tensordict.set(key, value)
    if marks:
        _shape_groups(tensordict, marks, None)
    return tensordict


def blank(value: Any) -> Any:
    """What stands for an entry in a step that lacks it: zeros, an empty string or None."""
    if is_non_tensor(value):
        item = value.tolist()
        for _ in value.batch_size:
            item = item[0]
        return NonTensorData("" if isinstance(item, str) else None, batch_size=value.batch_size)
    return torch.zeros_like(value)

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


def flatten(group: TensorDictBase, prefix: tuple[str, ...] = (), size: Any = None) -> dict[Key, Any]:
    """The leaves by nested key, and the entries that describe groups. ``size`` is the root's batch size."""
    found: dict[Key, Any] = {}
    size = size if prefix else group.batch_size
    names = names_of(group) if type(group) is TensorDict else None
    names = names if names and any(names) else None
    if names or (prefix and group.batch_size != size):
        name = _MARK + json.dumps(names)
        found[(*prefix, name) if prefix else name] = torch.zeros(group.batch_size, dtype=torch.bool)
    for name, value in top_level(group).items():
        if type(value) is TensorDict:
            found |= flatten(value, (*prefix, name), size)
        else:
            found[(*prefix, name) if prefix else name] = value
    return found


def describes_group(key: Key) -> bool:
    return (key if type(key) is str else key[-1]).startswith(_MARK)


def write(tensordict: TensorDictBase, values: Mapping[Key, Any], time: int | None = None) -> TensorDictBase:
    """Set entries that came from ``flatten``, and have since been stacked along ``time`` if that is given."""
    marks = []
    for key, value in values.items():
        if describes_group(key):
            marks.append((path(key), value.shape))
        else:
            tensordict.set(key, value)
    if not marks:
        return tensordict
    for (*where, name), size in sorted(marks, key=lambda mark: len(mark[0])):
        group = tensordict
        for part in where:
            if group.get(part, None) is None:
                group.set(part, {})
            group = group.get(part)
        if group.batch_size != size:
            group.batch_size = size
        names = json.loads(name.removeprefix(_MARK))
        if names:
            group.names = names if time is None else [*names[:time], None, *names[time:]]
    return tensordict


def unflatten(values: Mapping[Key, Any], batch_size: torch.Size, device: Any, time: int | None = None) -> Any:
    """The inverse of ``flatten``. ``time`` is as in ``write``."""
    marks = {key: value for key, value in values.items() if describes_group(key)}
    if not marks:
        return nest(values, batch_size, device)
    tensordict = nest({key: value for key, value in values.items() if key not in marks}, batch_size, device)
    return write(tensordict, marks, time)


def blank(value: Any) -> Any:
    """What stands for an entry in a step that lacks it: zeros, an empty string or None."""
    if is_non_tensor(value):
        item = value.tolist()
        for _ in value.batch_size:
            item = item[0]
        return NonTensorData("" if isinstance(item, str) else None, batch_size=value.batch_size)
    return torch.zeros_like(value)

"""Calling networks without the wrappers that tensordict puts around each module.

Around the small networks of a policy or a loss, those wrappers make more Python calls than the layers. So a
sequence or a ``TensorDictModule`` that has no hook, override or option is opened, and what it holds is called
directly. Anything else is called as usual, as is everything under the compiler, which removes the wrappers.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    skip_existing,
)
from torch import Tensor

from rlrs import _tensordict, _torch
from rlrs.modules._exploration_mode import exploration_type
from rlrs.modules._probabilistic import ProbabilisticSequential

_GET_DIST = (ProbabilisticTensorDictSequential.get_dist, ProbabilisticSequential.get_dist)


def _may_open() -> bool:
    return not (torch.compiler.is_compiling() or skip_existing() or _torch.has_global_hooks())


def _opens(module: Any, wrapper: type) -> bool:
    return _tensordict.is_plain(module, wrapper) and _torch.is_unhooked(module)


def _children(sequence: Any) -> Any:
    return _torch.children_of(_torch.children_of(sequence)["module"]).values()


def wrapped_by(stage: Any) -> Any:
    """The module inside a ``TensorDictModule`` that adds nothing but its keys; otherwise None."""
    return stage.module if _may_open() and _opens(stage, TensorDictModule) else None


def members(network: Any) -> list[Any]:
    """The modules that calling ``network`` comes down to running in order: its own, or just itself."""
    return list(_children(network)) if _may_open() and _opens(network, TensorDictSequential) else [network]


def call(network: Any, data: TensorDictBase) -> TensorDictBase:
    """``network(data)``."""
    return _call(network, data) if _may_open() else network(data)


def _call(module: Any, data: TensorDictBase) -> TensorDictBase:
    if _opens(module, TensorDictModule):
        if type(data) is TensorDict and not data.is_locked:
            return _call_leaf(module, data)
    elif _opens(module, TensorDictSequential):
        for child in _children(module):
            data = _call(child, data)
        return data
    return module(data)


def _call_leaf(module: Any, data: TensorDictBase) -> TensorDictBase:
    entries, inputs = _tensordict.entries(data), []
    for key in module.in_keys:
        if key not in entries or type(entries[key]) is not Tensor:
            return module(data)
        inputs.append(entries[key])
    inner = _torch.children_of(module).get("module")
    results = (module.module if inner is None else inner)(*inputs)
    keys = module.out_keys_source
    if type(results) is Tensor:
        results = (results,)
    elif isinstance(results, (Mapping, TensorDictBase)) and all(key in results for key in keys):
        results = tuple(results[key] for key in keys)
    elif not isinstance(results, tuple):
        results = () if results is None else (results,)
    if len(keys) != len(results):
        return _tensordict.write_outputs(module, data, results)
    size, device = _tensordict.batch_size_of(data), _tensordict.device_of(data)
    for key, value in zip(keys, results, strict=True):
        fits = type(value) is Tensor and value.shape[: len(size)] == size
        if not (fits and type(key) is str and key != "_" and (device is None or device == value.device)):
            return _tensordict.write_outputs(module, data, results)
        entries[key] = value
    return data


def get_dist(actor: Any, data: TensorDictBase) -> Any:
    """``actor.get_dist(data)``."""
    if (
        _may_open()
        and getattr(type(actor), "get_dist", None) in _GET_DIST
        and _tensordict.is_plain(actor, ProbabilisticTensorDictSequential)
        and not actor.return_composite
        and "get_dist" not in actor.__dict__
        and exploration_type() is not None
    ):
        *body, head = _children(actor)
        if isinstance(head, ProbabilisticTensorDictModule):
            for module in body:
                data = _call(module, data)
            return head.get_dist(data)
    return actor.get_dist(data)

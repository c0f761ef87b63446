"""Calling networks without the wrappers that tensordict and torch put around each module.

Around the small networks of a policy or a loss, those wrappers make more Python calls than the layers. So a
sequence or a ``TensorDictModule`` that has no hook, override or option is opened, and what it holds is called
directly. Anything else is called as usual, as is everything under the compiler, which removes the wrappers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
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
from torch import Tensor, nn
from torch.nn.modules import module as torch_hooks

from rlrs.modules._exploration_mode import exploration_type
from rlrs.modules._probabilistic import ProbabilisticSequential

# Calls the module inside a ``TensorDictModule`` on its inputs.
Invoke = Callable[[Any, list[Tensor]], Any]

_GLOBAL_HOOKS = (
    torch_hooks._global_forward_hooks,
    torch_hooks._global_forward_pre_hooks,
    torch_hooks._global_backward_hooks,
    torch_hooks._global_backward_pre_hooks,
)
# The attributes of a module with no options. A tensordict that renames one merely loses the shortcut.
_UNHOOKED: dict[str, Any] = {
    "_forward_hooks": {},
    "_forward_pre_hooks": {},
    "_backward_hooks": {},
    "_backward_pre_hooks": {},
}
_LAYER = _UNHOOKED.items()
_SEQUENCE = (_UNHOOKED | {"inplace": None, "partial_tolerant": False, "_select_before_return": False}).items()
_LEAF: Any = (
    _UNHOOKED | {"inplace": True, "method": None, "method_kwargs": {}, "_kwargs": None, "_get_kwargs": {}}
).items()
# The layers that are only a function, with the ``forward`` that makes them so, unless someone patches it.
_FUNCTIONS: dict[type, tuple[Any, Callable[..., Tensor]]] = {
    nn.Linear: (nn.Linear.forward, nn.functional.linear),
    nn.Tanh: (nn.Tanh.forward, torch.tanh),
    nn.ReLU: (nn.ReLU.forward, torch.relu),
}
_GET_DIST = (ProbabilisticTensorDictSequential.get_dist, ProbabilisticSequential.get_dist)


def _keeps_methods(base: type, *names: str) -> Callable[[type], bool]:
    """A test of whether a class has ``base``'s own versions of these methods."""
    return functools.cache(lambda cls: all(getattr(cls, n, None) is getattr(base, n, None) for n in names))


_is_sequence_class = _keeps_methods(
    TensorDictSequential, "__call__", "forward", "_run_module", "_module_iter"
)
_is_leaf_class = _keeps_methods(
    TensorDictModule, "__call__", "forward", "_call_module", "_write_to_tensordict"
)
_is_actor_class = _keeps_methods(
    ProbabilisticTensorDictSequential, "get_dist_params", "build_dist_from_params", "_run_module"
)


def _may_open() -> bool:
    return not (torch.compiler.is_compiling() or skip_existing() or any(_GLOBAL_HOOKS))


def _is_plain(state: dict[str, Any], expected: Any) -> bool:
    return expected <= state.items() and "forward" not in state and "_compiled_call_impl" not in state


def is_unhooked(module: Any) -> bool:
    """Whether calling ``module`` only runs the ``forward`` of its class."""
    return _is_plain(module.__dict__, _LAYER)


def wrapped_by(stage: Any) -> Any:
    """The module inside a ``TensorDictModule`` that adds nothing but its keys; otherwise None."""
    if _may_open() and _is_leaf_class(type(stage)) and _is_plain(stage.__dict__, _LEAF):
        return stage.module
    return None


def _children(sequence: Any) -> Any:
    return sequence._modules["module"]._modules.values()


def members(network: Any) -> list[Any]:
    """The modules that calling ``network`` comes down to running in order: its own, or just itself."""
    if _may_open() and _is_sequence_class(type(network)) and _is_plain(network.__dict__, _SEQUENCE):
        return list(_children(network))
    return [network]


def call(network: Any, data: TensorDictBase, invoke: Invoke | None = None) -> TensorDictBase:
    """``network(data)``. The modules that are opened are called through ``invoke``, if it is given."""
    return _call(network, data, invoke) if _may_open() else network(data)


def _call(module: Any, data: TensorDictBase, invoke: Invoke | None = None) -> TensorDictBase:
    cls = type(module)
    if _is_leaf_class(cls):
        if type(data) is TensorDict and not data._is_locked and _is_plain(module.__dict__, _LEAF):
            return _call_leaf(module, data, invoke)
    elif _is_sequence_class(cls) and _is_plain(module.__dict__, _SEQUENCE):
        for child in _children(module):
            data = _call(child, data, invoke)
        return data
    return module(data)


def _call_leaf(module: Any, data: TensorDictBase, invoke: Invoke | None) -> TensorDictBase:
    entries, inputs = data._tensordict, []
    for key in module.in_keys:
        if key not in entries or type(entries[key]) is not Tensor:
            return module(data)
        inputs.append(entries[key])
    inner = module._modules.get("module")
    if inner is None:
        inner = module.module
    results = inner(*inputs) if invoke is None else invoke(inner, inputs)
    keys = module.out_keys_source
    if type(results) is Tensor:
        results = (results,)
    elif isinstance(results, (Mapping, TensorDictBase)) and all(key in results for key in keys):
        results = tuple(results[key] for key in keys)
    elif not isinstance(results, tuple):
        results = () if results is None else (results,)
    if len(keys) != len(results):
        return module._write_to_tensordict(data, results)
    size, device = data._batch_size, data._device
    for key, value in zip(keys, results, strict=True):
        fits = type(value) is Tensor and value.shape[: len(size)] == size
        if not (fits and type(key) is str and key != "_" and (device is None or device == value.device)):
            return module._write_to_tensordict(data, results)
        entries[key] = value
    return data


def call_layers(layers: Iterable[Any], x: Tensor) -> Tensor:
    """``x`` through each of ``layers`` in turn."""
    opens = type(x) is Tensor and not (torch.compiler.is_compiling() or any(_GLOBAL_HOOKS))
    for layer in layers:
        known = _FUNCTIONS.get(cls := type(layer)) if opens else None
        if known is None or cls.forward is not known[0] or not _is_plain(layer.__dict__, _LAYER):
            x = layer(x)
        elif cls is not nn.Linear:
            x = known[1](x)
        elif "weight" in (parameters := layer._parameters) and "bias" in parameters:
            x = known[1](x, parameters["weight"], parameters["bias"])
        else:  # A functional call has put other tensors in their place.
            x = layer(x)
    return x


def get_dist(actor: Any, data: TensorDictBase, invoke: Invoke | None = None) -> Any:
    """``actor.get_dist(data)``."""
    cls = type(actor)
    if (
        _may_open()
        and getattr(cls, "get_dist", None) in _GET_DIST
        and _is_actor_class(cls)
        and not actor.return_composite
        and "get_dist" not in actor.__dict__
        and exploration_type() is not None
    ):
        *body, head = _children(actor)
        if isinstance(head, ProbabilisticTensorDictModule):
            for module in body:
                data = _call(module, data, invoke)
            return head.get_dist(data)
    return actor.get_dist(data)

"""Copies of networks: ensembles and targets, and holding parameters out of a gradient."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rlrs import _torch
from rlrs.modules._actors import ValueOnSharedTrunk
from rlrs.modules._recurrent import RecurrentModule

# Where a parameter is kept: its layer and its name there. This outlives the parameter being replaced.
Slot = tuple[nn.Module, str]
# A target's layer, its online twin, and the name of a buffer of both. Or two stacked sets, and a key.
BufferPair = tuple[Any, Any, Any]

_MOST_COPIES = 10_000


class Ensemble(nn.ModuleList):
    """Networks that read and write the same keys."""

    #: Whether they are copies of one network, and so differ in their weights alone.
    replicated = False

    @property
    def in_keys(self: Any) -> list[NestedKey]:
        return list(dict.fromkeys(key for member in self for key in member.in_keys))

    @property
    def out_keys(self: Any) -> list[NestedKey]:
        return self[0].out_keys


def warn_of_overwritten_inputs(actor: Any, network: Any, name: str) -> None:
    """A critic reads what the actor wrote, so a trunk that overwrites its input in both is applied twice."""
    for critic in network if isinstance(network, nn.ModuleList) else [network]:
        sides = [getattr(each, keys, ()) for each in (actor, critic) for keys in ("in_keys", "out_keys")]
        if (both := set(sides[0]).intersection(*sides)) and not isinstance(critic, ValueOnSharedTrunk):
            return warnings.warn(
                f"The actor and {name} both overwrite their input {both.pop()!r}, so {name} will change what "
                "the actor has changed already. Give that output a key of its own.",
                stacklevel=4,
            )


def warn_of_borrowed_states(actor: nn.Module, network: nn.Module, name: str) -> None:
    """The state that a collector stored is the actor's, and means nothing to a module with other weights."""
    theirs, ours = (
        [part for part in each.modules() if isinstance(part, RecurrentModule)] for each in (actor, network)
    )
    stored, weights = {key for part in theirs for key, _ in part.state_keys}, set(actor.parameters())
    for part in ours:
        both = [key for key, _ in part.state_keys if key in stored]
        if both and weights.isdisjoint(part.parameters()):
            return warnings.warn(
                f"{name} has a recurrent module of its own, but reads the actor's state {both[0]!r}, so its "
                "sequences would start from the actor's memory. Give that module state keys of its own.",
                stacklevel=4,
            )


def require_keys(network: object, name: str) -> None:
    if not (isinstance(network, nn.Module) and hasattr(network, "in_keys")):
        raise TypeError(
            f"{name} must be a TensorDictModule, got {type(network).__name__}. "
            "Wrap a plain module as TensorDictModule(module, in_keys=..., out_keys=...)."
        )


def require_size(size: int, name: str) -> None:
    if not 1 <= size <= _MOST_COPIES:
        raise ValueError(f"{name} needs at least one network and at most {_MOST_COPIES}, got {size}.")


def require_count(networks: Sequence[nn.Module], size: int | None, name: str) -> None:
    if len(networks) != size:
        raise ValueError(
            f"{name} is a list of {len(networks)} networks, but the loss is set up for {size}. "
            "Make the two equal, or give one network to be replicated."
        )


def redraw(parameter: Tensor, copies: int) -> Tensor:
    """``[copies, *parameter.shape]`` values, uniform over the range that ``parameter`` spans."""
    values = parameter.detach()
    return values.new_empty(copies, *values.shape).uniform_(values.min().item(), values.max().item())


def make_ensemble(networks: Any, size: int, name: str, shared: Sequence[Tensor]) -> Ensemble:
    """A list as it is, or ``size`` copies of one network, with new weights apart from ``shared``."""
    require_size(size, name)
    if isinstance(networks, (list, tuple, nn.ModuleList)):
        require_count(list(networks), size, name)
        for network in networks:
            require_keys(network, name)
        return Ensemble(networks)
    require_keys(networks, name)
    kept: dict[int, Any] = {id(parameter): parameter for parameter in shared}
    # A layer that is shared whole stays one layer, with one set of buffers and one lazy initialization.
    for layer in networks.modules():
        parameters = list(layer.parameters())
        if parameters and all(id(parameter) in kept for parameter in parameters):
            kept[id(layer)] = layer
    members = Ensemble(copy.deepcopy(networks, dict(kept)) for _ in range(size))
    members.replicated = True
    with torch.no_grad():
        for original, *copies in zip(networks.parameters(), *(m.parameters() for m in members), strict=True):
            if id(original) in kept or is_lazy(original) or not original.requires_grad:
                continue
            for parameter, values in zip(copies, redraw(original, size), strict=True):
                parameter.copy_(values)
    return members


def _is_waiting(layer: nn.Module) -> bool:
    return any(is_lazy(tensor) for tensor in (*layer.parameters(False), *layer.buffers(False)))


def has_lazy_layers(network: nn.Module) -> bool:
    return any(_is_waiting(layer) for layer in network.modules())


class _CopyOnFirstCall:
    """Gives a lazy layer of a target the weights of its online twin, rather than random ones of its own."""

    def __init__(self, online: nn.Module, target: nn.Module) -> None:
        self.online = online
        self.handle = target.register_forward_pre_hook(self, prepend=True)

    def __call__(self, target: nn.Module, args: tuple[Any, ...]) -> None:
        if _is_waiting(target):
            if _is_waiting(self.online):
                self.online(*args)
            target.load_state_dict(self.online.state_dict())
        self.handle.remove()


def make_target(network: nn.Module) -> nn.Module:
    """A copy of ``network`` that takes no gradient."""
    target = copy.deepcopy(network)
    for parameter in target.parameters():
        parameter.requires_grad = False
    for online_layer, layer in zip(network.modules(), target.modules(), strict=True):
        if _is_waiting(layer):
            _CopyOnFirstCall(online_layer, layer)
    return target


def fill_lazy_layers(target: nn.Module, network: nn.Module) -> None:
    """Give weights to each lazy layer of ``target`` whose twin in ``network`` has some by now."""
    for online_layer, layer in zip(network.modules(), target.modules(), strict=True):
        if _is_waiting(layer) and not _is_waiting(online_layer):
            layer.load_state_dict(online_layer.state_dict())


def pair_buffers(target: nn.Module, network: nn.Module) -> list[BufferPair]:
    """Where the two keep each buffer; once for one that layers share. This outlives its being replaced."""
    pairs: dict[Any, BufferPair] = {}
    for online_layer, layer in zip(network.modules(), target.modules(), strict=True):
        for name, buffer in _torch.buffers_of(layer).items():
            identity = (id(layer), name) if buffer is None else id(buffer)
            pairs.setdefault(identity, (layer, online_layer, name))
    return list(pairs.values())


def slots(network: nn.Module, among: Iterable[Tensor] | None = None) -> list[Slot]:
    """Where ``network`` keeps its parameters, or those of them that are ``among`` the given ones."""
    found, layers = [], [network]
    while layers:  # Quicker than ``modules()``, which makes a name for each.
        layer = layers.pop()
        layers += [child for child in _torch.children_of(layer).values() if child is not None]
        found += [(layer, name) for name, value in _torch.parameters_of(layer).items() if value is not None]
    if among is None:
        return found
    wanted = set(among)
    return [(layer, name) for layer, name in found if _torch.parameters_of(layer)[name] in wanted]


def frozen(network: nn.Module) -> Frozen:
    """A context in which gradients pass through ``network`` to its inputs, but reach no parameter of it."""
    return Frozen(slots(network))


class Frozen:
    """While it is entered, gradients pass through these parameters' layers but do not reach them."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.held: list[tuple[nn.Module, str, Tensor]] = []

    def __enter__(self) -> None:
        self.held = []
        if not torch.is_grad_enabled():
            return
        tracing = torch.compiler.is_compiling()
        for layer, name in self.slots:
            parameter = _torch.parameters_of(layer).get(name)
            if parameter is not None and parameter.requires_grad:
                self.held.append((layer, name, parameter))
                # The compiler cannot trace a change of requires_grad, and a detach costs it nothing.
                # Nor can that flag change on a computed tensor, which a functional call may have put here.
                if tracing or not parameter.is_leaf:
                    _torch.put_parameter(layer, name, parameter.detach())
                else:
                    parameter.requires_grad = False

    def __exit__(self, *exception: object) -> None:
        tracing = torch.compiler.is_compiling()
        for layer, name, parameter in self.held:
            if tracing or not parameter.is_leaf:
                _torch.put_parameter(layer, name, parameter)
            else:
                parameter.requires_grad = True

"""Running a state encoder once, where several terms or several actions need it at the same states.

An encoder is a stage of a ``TensorDictSequential`` that does not read the action. Only a stage built from the
layers listed here counts, since only those are known to be a function of each row alone: dropout, batch
normalization, hooks and users' own classes run every time.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from rlrs.modules import _direct
from rlrs.modules._networks import MLP, Conv3dNet, ConvNet, SquashDims
from rlrs.objectives._shared_graph import SharedGraph, can_share

_Method = TypeVar("_Method", bound=Callable[..., Any])

_PURE_LAYERS = {
    *(MLP, ConvNet, Conv3dNet, SquashDims, nn.Sequential, nn.Identity, nn.Flatten),
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
    *(nn.Tanh, nn.Sigmoid, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
}


def _is_pure(module: Any, *, constant: bool = False) -> bool:
    """Whether equal rows give equal outputs and nothing else happens; if ``constant``, with no gradient."""
    if type(module) not in _PURE_LAYERS or not _direct.is_unhooked(module):
        return False
    # A functional call may leave a layer's tensors outside its parameters, where no check would see them.
    if "weight" in module.__dict__ or "bias" in module.__dict__ or module._buffers:
        return False
    if constant and any(value is not None and value.requires_grad for value in module._parameters.values()):
        return False
    return all(_is_pure(layer, constant=constant) for layer in module._modules.values())


class _Call(NamedTuple):
    # Holding the module and its inputs keeps their ids from being given to others.
    module: Any
    inputs: list[Tensor]
    output: Tensor
    versions: list[int]
    graph: SharedGraph | None


def _versions(inputs: list[Tensor], output: Tensor) -> list[int]:
    """Numbers that change when one of these tensors is changed in place."""
    return [tensor._version for tensor in (*inputs, output)]


class _Outputs:
    """Calls modules, and answers a call that repeats an earlier one from that one.

    Args:
        shared: The modules that are in several networks, whose gradient more than one term may want.
    """

    def __init__(self, shared: set[nn.Module]) -> None:
        self._shared = shared
        self._calls: dict[tuple[int, ...], _Call] = {}

    def __call__(self, module: Any, inputs: list[Tensor]) -> Any:
        key = id(module), *map(id, inputs)
        earlier = self._calls.get(key)
        if earlier is not None and earlier.versions == _versions(inputs, earlier.output):
            tracked = torch.is_grad_enabled()
            if not (tracked and any(x.requires_grad for x in inputs)) and _is_pure(module, constant=tracked):
                # A copy, because the stage that follows may work in place.
                return earlier.output.detach().clone()
            if earlier.graph is not None and earlier.graph.is_current():
                return earlier.graph.use()
        shares = type(module) in _PURE_LAYERS and module in self._shared and can_share(inputs)
        graph = SharedGraph(module, inputs) if shares and _is_pure(module) else None
        output = module(*inputs) if graph is None else graph.output
        if type(output) is not Tensor or any(map(Tensor.is_inference, (*inputs, output))):
            return output
        self._calls[key] = _Call(module, inputs, output, _versions(inputs, output), graph)
        return output if graph is None else graph.use()


class _Thread(threading.local):
    invoke: _direct.Invoke | None = None


_thread = _Thread()


def call(network: Any, data: TensorDictBase) -> TensorDictBase:
    """``network(data)``, with encoders' outputs used again if ``encoding_once`` is in force."""
    return network(data) if torch.compiler.is_compiling() else _direct.call(network, data, _thread.invoke)


def get_dist(actor: Any, data: TensorDictBase) -> Any:
    """``actor.get_dist(data)``, likewise."""
    return (
        actor.get_dist(data)
        if torch.compiler.is_compiling()
        else _direct.get_dist(actor, data, _thread.invoke)
    )


def encode(critic: Any, states: TensorDictBase, action_key: NestedKey) -> tuple[TensorDictBase, list[Any]]:
    """Run the critic's leading encoders on ``states``. Return what the other stages read, and them."""
    stages = _direct.members(critic)
    while len(stages) > 1 and _is_pure(_direct.wrapped_by(stages[0])):
        if action_key in (*stages[0].in_keys, *stages[0].out_keys):
            break
        states = call(stages.pop(0), states)
        if all(_direct.wrapped_by(stage) is not None for stage in stages):
            states = states.select(*[key for stage in stages for key in stage.in_keys], strict=False)
    return states, stages


def encoding_once(forward: _Method) -> _Method:
    """Within ``forward``, which must train its critics before it holds them frozen, encoders run once.

    It does nothing under the compiler, or in a user's subclass, which might change weights between two terms.
    """

    @functools.wraps(forward)
    def wrapper(loss: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not type(loss).__module__.startswith("rlrs."):
            return forward(loss, *args, **kwargs)
        outer, _thread.invoke = _thread.invoke, _Outputs(loss._shared_layers)
        try:
            return forward(loss, *args, **kwargs)
        finally:
            _thread.invoke = outer

    return wrapper  # type: ignore[return-value]

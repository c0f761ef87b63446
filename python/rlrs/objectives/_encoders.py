"""Running a critic's state encoder once, where a loss values several actions at the same states.

An encoder is a stage of a ``TensorDictSequential`` that does not read the action. Only a stage built from the
layers listed here counts, since only those are known to be a function of each row alone: dropout, batch
normalization, hooks and users' own classes run every time.
"""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from rlrs.modules import _direct
from rlrs.modules._networks import MLP, Conv3dNet, ConvNet, SquashDims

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
    if constant and any(value is not None and value.requires_grad for value in module._parameters.values()):
        return False
    return all(_is_pure(layer, constant=constant) for layer in module._modules.values())


class _Outputs:
    """Calls modules, and keeps their outputs for calls that repeat them and need no gradient.

    A call that needs one always runs: with a graph in common, two terms could not each have their own
    ``backward``.
    """

    def __init__(self) -> None:
        self._calls: dict[int, tuple[Any, list[Tensor], list[int]]] = {}

    def __call__(self, module: Any, inputs: list[Tensor]) -> Any:
        earlier = self._calls.get(id(module))
        if earlier is not None and self._repeats(inputs, module, *earlier[1:]):
            # A copy, because the stage that follows may work in place.
            return earlier[1][-1].detach().clone()
        output = module(*inputs)
        if type(output) is Tensor:
            tensors = [*inputs, output]
            if not any(map(Tensor.is_inference, tensors)):
                self._calls[id(module)] = module, tensors, [tensor._version for tensor in tensors]
        return output

    @staticmethod
    def _repeats(inputs: list[Tensor], module: Any, tensors: list[Tensor], versions: list[int]) -> bool:
        if len(tensors) != len(inputs) + 1 or not all(map(operator.is_, inputs, tensors)):
            return False
        tracked = torch.is_grad_enabled()
        return (
            versions == [tensor._version for tensor in tensors]
            and not (tracked and any(tensor.requires_grad for tensor in inputs))
            and _is_pure(module, constant=tracked)
        )


class _Thread(threading.local):
    invoke: _direct.Invoke | None = None


_thread = _Thread()


def call(network: Any, data: TensorDictBase) -> TensorDictBase:
    """``network(data)``, with encoders' outputs used again if ``encoding_once`` is in force."""
    return network(data) if torch.compiler.is_compiling() else _direct.call(network, data, _thread.invoke)


def encode(critic: Any, states: TensorDictBase, action_key: NestedKey) -> tuple[TensorDictBase, list[Any]]:
    """Run the critic's leading encoders on ``states``. Return what the other stages read, and them."""
    stages = _direct.members(critic)
    while len(stages) > 1 and _is_pure(_direct.wrapped_by(stages[0])):
        if action_key in (*stages[0].in_keys, *stages[0].out_keys):
            break
        states = call(stages.pop(0), states)
        if all(hasattr(stage, "in_keys") for stage in stages):
            states = states.select(*[key for stage in stages for key in stage.in_keys], strict=False)
    return states, stages


def encoding_once(forward: _Method) -> _Method:
    """Within ``forward``, which must train its critics before it holds them frozen, encoders run once.

    The compiler finds such repeats by itself.
    """

    @functools.wraps(forward)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        outer, _thread.invoke = _thread.invoke, _Outputs()
        try:
            return forward(*args, **kwargs)
        finally:
            _thread.invoke = outer

    return wrapper  # type: ignore[return-value]

"""Layers that hold a set of weights for each agent, on a leading dimension of every parameter.

They map ``[rows, agents, ...]`` to ``[rows, agents, ...]``. An input of one agent is given to them all.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from rlrs.modules._networks import SquashDims

# Layers that treat every leading dimension alike, so that agents are just more rows.
_ELEMENTWISE = {
    *(nn.Tanh, nn.Sigmoid, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU),
    *(nn.Mish, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Identity, nn.Dropout, SquashDims),
}


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    stacked = torch.stack([each.detach() for each in tensors])
    first = tensors[0]
    return nn.Parameter(stacked, first.requires_grad) if isinstance(first, nn.Parameter) else stacked


class Affine(nn.Module):
    """An ``nn.Linear`` for each agent as one batched product, or an ``nn.Conv2d`` as one grouped convolution.

    It is neither class, since ``nn.init`` would take the agents for a dimension of one layer's weight.
    """

    weight: Any
    bias: Any

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        first = layers[0]
        self.n_agents, self.convolution = len(layers), None
        if isinstance(first, nn.Conv2d):
            self.convolution = {name: getattr(first, name) for name in ("stride", "padding", "dilation")}
        for name in ("weight", "bias"):
            value = getattr(first, name)
            is_made = value is not None and not is_lazy(value)
            setattr(self, name, _stack([getattr(layer, name) for layer in layers]) if is_made else value)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if self.convolution is None:
            x = x.transpose(0, 1).expand(self.n_agents, -1, -1)
            y = torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)
            return y.transpose(0, 1)
        bias = None if bias is None else bias.flatten()
        y = torch.conv2d(x.flatten(1, 2), weight.flatten(0, 1), bias, groups=x.shape[1], **self.convolution)
        return y.unflatten(1, weight.shape[:2])

    def reset_parameters(self) -> None:
        """Draw each agent's weights as torch's own layer does."""
        if not is_lazy(self.weight):
            bound = self.weight[0, 0].numel() ** -0.5
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -bound, bound)

    def as_torch_layer(self) -> nn.Module:
        """torch's layer, holding these very parameters."""
        _, outputs, inputs, *kernel = self.weight.shape
        layer: Any
        if self.convolution is None:
            layer = nn.Linear(inputs, outputs, device="meta")
        else:
            layer = nn.Conv2d(inputs, outputs, kernel, **self.convolution, device="meta")
        layer.weight, layer.bias = self.weight, self.bias
        return layer

    def extra_repr(self) -> str:
        return "lazy" if is_lazy(self.weight) else f"weight={list(self.weight.shape)}"


class LazyAffine(LazyModuleMixin, Affine):
    """An ``Affine`` that takes the size of its input from the first call."""

    cls_to_become = Affine

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__(layers)
        first = layers[0]
        self.outputs = first.out_features if self.convolution is None else first.out_channels
        self.kernel = getattr(first, "kernel_size", ())

    def initialize_parameters(self, x: Tensor) -> None:
        if self.has_uninitialized_params():
            self.weight.materialize((self.n_agents, self.outputs, x.shape[2], *self.kernel))
            if self.bias is not None:
                self.bias.materialize((self.n_agents, self.outputs))
            self.reset_parameters()


def stacked(layers: Sequence[nn.Module]) -> nn.Module:
    """One layer with the weights of these, which are the agents' and are alike."""
    first = layers[0]
    if type(first) in (nn.Linear, nn.Conv2d):
        return Affine(layers)
    if type(first) in (nn.LazyLinear, nn.LazyConv2d):
        return LazyAffine(layers)
    for parts in zip(*(layer.modules() for layer in layers), strict=True):
        for name, value in [
            *parts[0].named_parameters(recurse=False),
            *parts[0].named_buffers(recurse=False),
        ]:
            if is_lazy(value):
                raise ValueError(
                    f"With share_params=False only linear and convolutional layers may be lazy, but got "
                    f"{type(parts[0]).__name__}. Use the form of it that takes its size."
                )
            setattr(parts[0], name, _stack([getattr(part, name) for part in parts]))
    return first


def apply_stacked(layer: nn.Module, x: Tensor, n_agents: int) -> Tensor:
    """Each agent's ``layer`` on that agent's part of ``x``."""
    if isinstance(layer, Affine) or type(layer) in _ELEMENTWISE:
        return layer(x)
    state = dict(itertools.chain(layer.named_parameters(), layer.named_buffers()))

    def one_agent(weights: dict[str, Tensor], rows: Tensor) -> Tensor:
        return torch.func.functional_call(layer, weights, (rows,))

    x = x.expand(-1, n_agents, *x.shape[2:])
    return torch.vmap(one_agent, (0, 1), 1, randomness="different")(state, x)


def reset(network: nn.Module) -> None:
    """Call ``reset_parameters`` on the outermost parts of ``network`` that have it."""
    if hasattr(network, "reset_parameters"):
        return network.reset_parameters()  # type: ignore[operator]
    for child in network.children():
        reset(child)


def reset_stacked(layer: nn.Module, n_agents: int) -> None:
    """``reset``, for a layer that came from ``stacked``."""
    if isinstance(layer, Affine):
        return layer.reset_parameters()
    weights, single = TensorDict.from_module(layer).data, copy.deepcopy(layer)
    weights.batch_size = [n_agents]
    for own in weights.unbind(0):
        own.to_module(single, preserve_module_state=False)
        reset(single)

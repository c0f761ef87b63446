"""Multi-layer perceptrons and convolutional networks."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rlrs.modules._layers import NoisyLazyLinear, NoisyLinear

Device = torch.device | str | int | None
Factory = Callable[..., Any]
LayerKwargs = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

_MOST_LAYERS = 10_000
_LAZY_FORMS: dict[Any, Factory] = {nn.Linear: nn.LazyLinear, NoisyLinear: NoisyLazyLinear}


class _Function(nn.Module):
    """A plain function as a layer."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class _SharedBias(nn.Module):
    def __init__(self, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


class SquashDims(nn.Module):
    """Flattens the last ``ndims_in`` dimensions."""

    def __init__(self, ndims_in: int = 3) -> None:
        super().__init__()
        self.ndims_in = ndims_in

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(-self.ndims_in)


class _Squeeze(nn.Module):
    def __init__(self, ndims: int) -> None:
        super().__init__()
        self.dims = tuple(range(-ndims, 0))

    def forward(self, x: Tensor) -> Tensor:
        if any(x.shape[dim] != 1 for dim in self.dims):
            raise ValueError(
                f"squeeze_output needs the last {len(self.dims)} sizes to be 1, but got {list(x.shape)}."
            )
        return x.squeeze(self.dims)


def _make(factory: Factory, device: Device, /, *args: Any, **kwargs: Any) -> nn.Module:
    if device is not None and "device" in inspect.signature(factory).parameters:
        return factory(*args, **{"device": device, **kwargs})
    layer = factory(*args, **kwargs)
    return layer.to(device) if isinstance(layer, nn.Module) else _Function(layer)


def _takes_ndims_in(factory: Factory) -> bool:
    """As ``SquashDims`` does, in any library."""
    return isinstance(factory, type) and "ndims_in" in inspect.signature(factory).parameters


def _per_layer(name: str, value: Any, layers: int) -> list[Any]:
    """``value`` for each layer, from one value or a list of them."""
    if layers > _MOST_LAYERS:
        raise ValueError(f"A network has at most {_MOST_LAYERS} layers, but its depth asks for {layers}.")
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * layers
    if len(value) != layers:
        raise ValueError(
            f"{name} has {len(value)} entries, but the network has {layers} such layers. "
            f"Give one value for all of them, or a list of {layers}."
        )
    return list(value)


def _kwargs_per_layer(name: str, value: LayerKwargs, layers: int) -> list[dict[str, Any]]:
    return [copy.deepcopy(dict(kwargs or {})) for kwargs in _per_layer(name, value, layers)]


class _Stack(nn.Sequential):
    def __getitem__(self, idx: Any) -> Any:
        # nn.Sequential would rebuild a slice with the subclass's constructor.
        return nn.Sequential(*list(self)[idx]) if isinstance(idx, slice) else super().__getitem__(idx)


class MLP(_Stack):
    """A multi-layer perceptron. Several inputs are joined along their last dimension.

    A hidden layer is: linear, dropout, norm, activation.

    Args:
        in_features: The size of the input. None takes it from the first call.
        out_features: The size of the output, or its shape.
        depth: The number of hidden layers; by default ``len(num_cells)``, or 0.
        num_cells: The size of each hidden layer, or with ``depth`` one size for all; by default 32.
        activation_class: Makes an activation.
        activation_kwargs: Its arguments: one dict, or a list with one for each activation.
        norm_class: Makes a normalization layer.
        norm_kwargs: Its arguments: one dict, or a list with one for each activation.
        dropout: The dropout probability.
        bias_last_layer: Whether the last linear layer has a bias.
        single_bias_last_layer: Whether that bias is one number, shared by all the outputs.
        layer_class: Makes a linear layer, from ``(in_features, out_features, bias=...)``.
        layer_kwargs: Its other arguments: one dict, or a list of ``depth + 1``.
        activate_last_layer: Whether dropout, norm and activation follow the last layer too.
        device: Where the parameters are made.

    >>> net = MLP(out_features=2, num_cells=[8, 4], norm_class=nn.LayerNorm,
    ...           norm_kwargs=[{"normalized_shape": 8}, {"normalized_shape": 4}])
    >>> net(torch.zeros(5, 7, 3), torch.zeros(5, 7, 1)).shape
    torch.Size([5, 7, 2])
    """

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | Sequence[int] | None = None,
        depth: int | None = None,
        num_cells: Sequence[int] | int | None = None,
        activation_class: Factory = nn.Tanh,
        activation_kwargs: LayerKwargs = None,
        norm_class: Factory | None = None,
        norm_kwargs: LayerKwargs = None,
        dropout: float | None = None,
        bias_last_layer: bool = True,
        single_bias_last_layer: bool = False,
        layer_class: Factory = nn.Linear,
        layer_kwargs: LayerKwargs = None,
        activate_last_layer: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__()
        if out_features is None:
            raise ValueError("MLP needs out_features.")
        if depth is None:
            if num_cells is not None and not isinstance(num_cells, Sequence):
                raise ValueError(f"num_cells={num_cells} needs a depth. Pass depth=, or a list of sizes.")
            depth = len(num_cells or ())
        if depth < 0:
            raise ValueError(f"depth counts the hidden layers, so it cannot be {depth}.")
        if in_features is None and layer_class not in _LAZY_FORMS:
            raise ValueError(
                f"Only nn.Linear and NoisyLinear have a lazy form. With {layer_class}, pass in_features."
            )
        self.in_features, self.out_features, self.depth = in_features, out_features, depth
        self.num_cells = _per_layer("num_cells", 32 if num_cells is None else num_cells, depth)
        self._out_shape = tuple(out_features) if isinstance(out_features, Sequence) else None
        width = math.prod(out_features) if isinstance(out_features, Sequence) else int(out_features)
        sizes = [in_features, *self.num_cells, width]
        activated = depth + activate_last_layer
        activations = _kwargs_per_layer("activation_kwargs", activation_kwargs, activated)
        norms = _kwargs_per_layer("norm_kwargs", norm_kwargs, activated)

        for i, kwargs in enumerate(_kwargs_per_layer("layer_kwargs", layer_kwargs, depth + 1)):
            bias = kwargs.pop("bias", i < depth or bias_last_layer)
            shared = bias and i == depth and single_bias_last_layer
            kwargs["bias"] = bias and not shared
            if sizes[i] is None:
                self.append(_make(_LAZY_FORMS[layer_class], device, sizes[i + 1], **kwargs))
            else:
                self.append(_make(layer_class, device, sizes[i], sizes[i + 1], **kwargs))
            if shared:
                self.append(_SharedBias(device, kwargs.get("dtype")))
            if i < activated:
                if dropout is not None:
                    self.append(nn.Dropout(dropout))
                if norm_class is not None:
                    self.append(_make(norm_class, device, **norms[i]))
                self.append(_make(activation_class, device, **activations[i]))

    def forward(self, *inputs: Tensor) -> Tensor:
        x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
        for layer in self:
            x = layer(x)
        return x if self._out_shape is None else x.reshape(*x.shape[:-1], *self._out_shape)


class _ConvStack(_Stack):
    _spatial_dims: ClassVar[int]
    _conv: ClassVar[type[nn.Module]]
    _lazy_conv: ClassVar[type[nn.Module]]

    def __init__(
        self,
        in_features: int | None = None,
        depth: int | None = None,
        num_cells: Sequence[int] | int | None = None,
        kernel_sizes: Sequence[Any] | int = 3,
        strides: Sequence[Any] | int = 1,
        paddings: Sequence[Any] | int | str = 0,
        activation_class: Factory = nn.ELU,
        activation_kwargs: LayerKwargs = None,
        norm_class: Factory | None = None,
        norm_kwargs: LayerKwargs = None,
        bias_last_layer: bool = True,
        aggregator_class: Factory | None = SquashDims,
        aggregator_kwargs: Mapping[str, Any] | None = None,
        squeeze_output: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__()
        if depth is None:
            given = (num_cells, kernel_sizes, strides, paddings)
            lists = [v for v in given if isinstance(v, Sequence) and not isinstance(v, str)]
            if not lists and num_cells is not None:
                raise ValueError(f"num_cells={num_cells} needs a depth. Pass depth=, or a list of sizes.")
            depth = len(lists[0]) if lists else 3
        if depth < 1:
            raise ValueError(f"{type(self).__name__} needs at least one layer, but got depth={depth}.")
        self.in_features, self.depth = in_features, depth
        self.num_cells = _per_layer("num_cells", 32 if num_cells is None else num_cells, depth)
        self.kernel_sizes = _per_layer("kernel_sizes", kernel_sizes, depth)
        self.strides = _per_layer("strides", strides, depth)
        self.paddings = _per_layer("paddings", paddings, depth)
        self.out_features = self.num_cells[-1]
        activations = _kwargs_per_layer("activation_kwargs", activation_kwargs, depth)
        norms = _kwargs_per_layer("norm_kwargs", norm_kwargs, depth)

        for i, channels in enumerate([in_features, *self.num_cells[:-1]]):
            sizes = (self.num_cells[i], self.kernel_sizes[i], self.strides[i], self.paddings[i])
            options = {"bias": i < depth - 1 or bias_last_layer, "device": device}
            if channels is None:
                self.append(self._lazy_conv(*sizes, **options))
            else:
                self.append(self._conv(channels, *sizes, **options))
            self.append(_make(activation_class, device, **activations[i]))
            if norm_class is not None:
                self.append(_make(norm_class, device, **norms[i]))
        if aggregator_class is not None:
            if aggregator_kwargs is None and _takes_ndims_in(aggregator_class):
                aggregator_kwargs = {"ndims_in": self._spatial_dims + 1}
            self.append(_make(aggregator_class, device, **(aggregator_kwargs or {})))
        if squeeze_output:
            self.append(_Squeeze(self._spatial_dims))

    def forward(self, inputs: Tensor) -> Tensor:
        batch_dims = inputs.ndim - self._spatial_dims - 1
        if batch_dims < 0:
            raise ValueError(
                f"{type(self).__name__} expects channels and {self._spatial_dims} spatial dimensions, "
                f"but got shape {list(inputs.shape)}."
            )
        if batch_dims == 1:
            return super().forward(inputs)
        out = super().forward(inputs.reshape(-1, *inputs.shape[batch_dims:]))
        return out.reshape(inputs.shape[:batch_dims] + out.shape[1:])


class ConvNet(_ConvStack):
    """A convolutional network over ``[*batch, channels, height, width]``.

    A layer is: convolution, activation, norm. By default the last layer's output is flattened.

    Args:
        in_features: The number of input channels. None takes it from the first call.
        depth: The number of layers; by default the length of the lists below, or 3.
        num_cells: The output channels: one number, or a list with one for each layer; by default 32.
        kernel_sizes: One size, or a list with a size or a tuple of sizes for each layer.
        strides, paddings: Likewise.
        activation_class, activation_kwargs, norm_class, norm_kwargs: As in ``MLP``.
        bias_last_layer: Whether the last convolution has a bias.
        aggregator_class: Makes the module that follows the last layer; None for none.
        aggregator_kwargs: Its arguments.
        squeeze_output: Whether to drop the spatial dimensions, which the aggregator has reduced to 1.
        device: Where the parameters are made.

    >>> net = ConvNet(num_cells=[4, 8], kernel_sizes=3, strides=[2, 1])
    >>> net(torch.zeros(5, 7, 3, 9, 9)).shape
    torch.Size([5, 7, 32])
    """

    _spatial_dims, _conv, _lazy_conv = 2, nn.Conv2d, nn.LazyConv2d

    @classmethod
    def default_atari_dqn(cls, num_actions: int) -> nn.Sequential:
        """The Q-network of Mnih et al. (2015)."""
        return nn.Sequential(
            cls(activation_class=nn.ReLU, **_ATARI_CONVOLUTIONS),
            MLP(out_features=num_actions, num_cells=[512], activation_class=nn.ReLU),
        )


class Conv3dNet(_ConvStack):
    """``ConvNet``, with the same arguments, over ``[*batch, channels, depth, height, width]``.

    >>> Conv3dNet(in_features=1, depth=2, num_cells=4)(torch.zeros(2, 1, 5, 5, 6)).shape
    torch.Size([2, 8])
    """

    _spatial_dims, _conv, _lazy_conv = 3, nn.Conv3d, nn.LazyConv3d


_ATARI_CONVOLUTIONS: dict[str, Any] = {
    "num_cells": [32, 64, 64],
    "kernel_sizes": [8, 4, 3],
    "strides": [4, 2, 1],
}


class DuelingCnnDQNet(nn.Module):
    """The dueling Q-network of Wang et al. (2016): ``Q = V + A - mean(A)``, on shared convolutions.

    Args:
        out_features: The number of actions.
        out_features_value: The size of ``V``.
        cnn_kwargs: Arguments of ``ConvNet``, over those of the Atari network.
        mlp_kwargs: Arguments of each head's ``MLP``, over one hidden layer of 512 with ELU.
        device: Where the parameters are made.

    >>> DuelingCnnDQNet(6)(torch.zeros(2, 4, 36, 36)).shape
    torch.Size([2, 6])
    """

    def __init__(
        self,
        out_features: int,
        out_features_value: int = 1,
        cnn_kwargs: Mapping[str, Any] | None = None,
        mlp_kwargs: Mapping[str, Any] | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        head: dict[str, Any] = {"num_cells": 512, "activation_class": nn.ELU, **(mlp_kwargs or {})}
        if not isinstance(head["num_cells"], Sequence):
            head.setdefault("depth", 1)
        self.out_features, self.out_features_value = out_features, out_features_value
        self.features = ConvNet(device=device, **{**_ATARI_CONVOLUTIONS, **(cnn_kwargs or {})})
        self.advantage = MLP(out_features=out_features, device=device, **head)
        self.value = MLP(out_features=out_features_value, device=device, **head)
        for name, parameter in self.named_parameters():
            if name.endswith(".bias") and not nn.parameter.is_lazy(parameter):
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x)
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(-1, keepdim=True)

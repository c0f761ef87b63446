"""The networks that several recipes use."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from rlrs.envs import EnvBase
from rlrs.modules import (
    MLP,
    AdditiveGaussianModule,
    ConvNet,
    GRUModule,
    IndependentNormal,
    NormalParamExtractor,
    ProbabilisticActor,
    TanhModule,
    TanhNormal,
    ValueOperator,
)
from rlrs.recipes._environments import action_bounds, image_keys, observation_keys
from rlrs.recipes._observations import STACKED_FRAMES
from rlrs.recipes._settings import RunSettings, SettingsError
from rlrs.recipes._statistics import NormalizedObservation

# The features of frames of 84 by 84, after the convolutions of Mnih et al. (2015).
_CONVOLVED = 64 * 7 * 7
_GAIN = math.sqrt(2)


def mlp(settings: RunSettings, inputs: int, outputs: int, activation: type[nn.Module] = nn.ReLU) -> MLP:
    """A network with the settings' hidden layers, on their device."""
    cells = list(settings.hidden)
    return MLP(inputs, outputs, num_cells=cells, activation_class=activation, device=settings.device)


class _FromBytes(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.is_cpu:
            # With the channels last in memory, a CPU's convolutions need not reorder each layer's input.
            pixels = pixels.movedim(-3, -1).contiguous().movedim(-1, -3)
        return pixels / 255


class _FromImages(nn.Sequential):
    """Convolves its first ``images`` inputs together, and gives ``head`` the result and the other inputs."""

    def __init__(self, images: int, head: Callable[[], nn.Module], device: Any) -> None:
        layers: dict[str, Any] = {"num_cells": [32, 64, 64], "kernel_sizes": [8, 4, 3], "strides": [4, 2, 1]}
        convolutions = ConvNet(images * STACKED_FRAMES, **layers, activation_class=nn.ReLU, device=device)
        super().__init__(_FromBytes(), convolutions, head())
        self._images = images

    def forward(self, *inputs: Tensor) -> Tensor:
        scale, convolutions, head = self
        pixels = inputs[0] if self._images == 1 else torch.cat(inputs[: self._images], -3)
        return head(convolutions(scale(pixels)), *inputs[self._images :])


class _Chain(nn.Sequential):
    def forward(self, *inputs: Tensor) -> Any:
        first, second = self
        return second(first(*inputs))


def _before(head: Callable[[int], nn.Module], env: EnvBase, device: Any) -> nn.Module:
    """``head(size)``, which reads the environment's vectors, and the features of any images."""
    images = image_keys(env)
    size = sum(env.observation_spec[key].shape[-1] for key in observation_keys(env) if key not in images)
    return _FromImages(len(images), lambda: head(_CONVOLVED + size), device) if images else head(size)


def network(
    settings: RunSettings,
    env: EnvBase,
    outputs: int,
    activation: type[nn.Module] = nn.ReLU,
    *,
    actions: int = 0,
    on_trunk: bool = False,
) -> nn.Module:
    """An ``mlp``, after convolutions if there are images. It takes ``observation_keys(env)``, then an action.

    With ``on_trunk`` it takes the features of a ``trunk`` instead, and has the hidden layers after the first.
    """
    if on_trunk:
        cells, device = list(settings.hidden[1:]), settings.device
        return MLP(
            _width(settings) + actions, outputs, num_cells=cells, activation_class=activation, device=device
        )
    return _before(lambda size: mlp(settings, size + actions, outputs, activation), env, settings.device)


def _width(settings: RunSettings) -> int:
    if not settings.hidden:
        raise SettingsError("This network needs a hidden layer. Give --hidden at least one size.")
    return settings.hidden[0]


def trunk(settings: RunSettings, env: EnvBase, normalize: bool = False) -> TensorDictSequential:
    """From the observations to ``"features"``: any convolutions, the first hidden layer, and any GRU.

    With ``normalize``, the vector goes through a ``NormalizedObservation`` first.
    """
    width, device, keys = _width(settings), settings.device, observation_keys(env)
    modules: list[Any] = []
    if normalize:
        if "observation" not in keys:
            raise SettingsError("--normalize-obs is for vectors, but this environment has only images.")
        statistics = NormalizedObservation(env.observation_spec["observation"].shape[-1], device)
        modules.append(TensorDictModule(statistics, ["observation"], ["encoded"]))
        keys[keys.index("observation")] = "encoded"
    layer: Any = {"num_cells": [], "activation_class": nn.ReLU, "activate_last_layer": True, "device": device}
    first = _before(lambda size: MLP(size, width, **layer), env, device)
    modules.append(TensorDictModule(first, keys, ["encoded" if settings.recurrent else "features"]))
    if settings.recurrent:
        modules.append(GRUModule(width, width, in_key="encoded", out_key="features", device=device))
    return TensorDictSequential(*modules)


def _input_keys(env: EnvBase, on_trunk: bool) -> list[str]:
    return ["features"] if on_trunk else observation_keys(env)


def critic(settings: RunSettings, env: EnvBase) -> ValueOperator:
    """``Q(s, a)``, for continuous actions."""
    values = network(settings, env, 1, actions=action_bounds(env).shape[-1])
    return ValueOperator(values, in_keys=[*observation_keys(env), "action"])


def deterministic_actor(settings: RunSettings, env: EnvBase) -> nn.Module:
    """``μ(s)``, squashed into the action's bounds."""
    spec = action_bounds(env).to(settings.device)
    return TensorDictSequential(
        TensorDictModule(network(settings, env, spec.shape[-1]), observation_keys(env), ["param"]),
        TanhModule(["param"], ["action"], spec=spec),
    )


def _normal_parameters(first: nn.Module, second: nn.Module, keys: list[str]) -> TensorDictModule:
    both = (nn.Sequential if len(keys) == 1 else _Chain)(first, second)
    return TensorDictModule(both, keys, ["loc", "scale"])


def gaussian_actor(
    settings: RunSettings, env: EnvBase, *, on_trunk: bool = False, **options: Any
) -> ProbabilisticActor:
    """``π(a|s)``: a normal distribution, squashed likewise. ``options`` go to ``ProbabilisticActor``."""
    spec = action_bounds(env).to(settings.device)
    if not (spec.space.low < spec.space.high).all():
        raise SettingsError("One of the environment's actions has equal bounds. Use td3 or ddpg.")
    both = network(settings, env, 2 * spec.shape[-1], on_trunk=on_trunk)
    return ProbabilisticActor(
        _normal_parameters(both, NormalParamExtractor(), _input_keys(env, on_trunk)),
        in_keys=["loc", "scale"],
        spec=spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        **options,
    )


class _FreeScale(nn.Module):
    """Gives means a standard deviation that is learned, and depends on no observation. It starts at 1."""

    def __init__(self, size: int, device: Any) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(size, device=device))

    def forward(self, loc: Tensor) -> tuple[Tensor, Tensor]:
        return loc, self.log_scale.exp().expand_as(loc)


class _ClippedNormal(IndependentNormal):
    """Its draws are for the environment to clip. Without exploration it clips its mean."""

    def __init__(self, loc: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> None:
        super().__init__(loc, scale, validate_args=False)
        self._low, self._high = low, high

    @property
    def deterministic_sample(self) -> Tensor:
        return self.mean.maximum(self._low).minimum(self._high)


def normal_actor(
    settings: RunSettings, env: EnvBase, *, on_trunk: bool = False, **options: Any
) -> ProbabilisticActor:
    """``π(a|s)``: a normal distribution, from tanh layers, for ``rollouts(clip_actions=True)``."""
    spec = action_bounds(env).to(settings.device)
    mean = network(settings, env, spec.shape[-1], nn.Tanh, on_trunk=on_trunk)
    return ProbabilisticActor(
        _normal_parameters(mean, _FreeScale(spec.shape[-1], settings.device), _input_keys(env, on_trunk)),
        in_keys=["loc", "scale"],
        distribution_class=_ClippedNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        **options,
    )


def init_orthogonal(module: nn.Module, last_gain: float = _GAIN) -> None:
    """Give the layers orthogonal weights of gain √2, the last one of ``last_gain``, and biases of 0."""
    layers = [each for each in module.modules() if isinstance(each, (nn.Linear, nn.Conv2d))]
    for layer in layers:
        gain = last_gain if layer is layers[-1] else _GAIN
        with torch.no_grad():
            layer.weight.copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape), gain))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def half_range(spec: Any) -> Tensor:
    """Half the width of each action's bounds: the unit of the recipes' noise."""
    return (spec.space.high - spec.space.low) / 2


def with_noise(actor: nn.Module, spec: Any, sigma: float) -> nn.Module:
    """``actor``, plus normal noise of ``sigma`` times half the action's range."""
    noise = AdditiveGaussianModule(spec, sigma, sigma, std=half_range(spec), device=spec.device)
    return TensorDictSequential(actor, noise)

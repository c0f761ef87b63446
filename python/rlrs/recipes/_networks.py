"""The networks that several recipes use."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from rlrs.envs import EnvBase
from rlrs.modules import (
    MLP,
    AdditiveGaussianModule,
    IndependentNormal,
    NormalParamExtractor,
    ProbabilisticActor,
    TanhModule,
    TanhNormal,
    ValueOperator,
)
from rlrs.recipes._environments import action_bounds, observation_size
from rlrs.recipes._settings import RunSettings, SettingsError


def mlp(settings: RunSettings, inputs: int, outputs: int, activation: type[nn.Module] = nn.ReLU) -> MLP:
    """A network with the settings' hidden layers, on their device."""
    cells = list(settings.hidden)
    return MLP(inputs, outputs, num_cells=cells, activation_class=activation, device=settings.device)


def critic(settings: RunSettings, env: EnvBase) -> ValueOperator:
    """``Q(s, a)``, for continuous actions."""
    inputs = observation_size(env) + action_bounds(env).shape[-1]
    return ValueOperator(mlp(settings, inputs, 1), in_keys=["observation", "action"])


def deterministic_actor(settings: RunSettings, env: EnvBase) -> nn.Module:
    """``μ(s)``, squashed into the action's bounds."""
    spec = action_bounds(env).to(settings.device)
    network = mlp(settings, observation_size(env), spec.shape[-1])
    return TensorDictSequential(
        TensorDictModule(network, ["observation"], ["param"]), TanhModule(["param"], ["action"], spec=spec)
    )


def gaussian_actor(settings: RunSettings, env: EnvBase, **options: Any) -> ProbabilisticActor:
    """``π(a|s)``: a normal distribution, squashed likewise. ``options`` go to ``ProbabilisticActor``."""
    spec = action_bounds(env).to(settings.device)
    if not (spec.space.low < spec.space.high).all():
        raise SettingsError("One of the environment's actions has equal bounds. Use td3 or ddpg.")
    network = nn.Sequential(mlp(settings, observation_size(env), 2 * spec.shape[-1]), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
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


def normal_actor(network: nn.Module, in_keys: list[str], spec: Any, **options: Any) -> ProbabilisticActor:
    """``π(a|s)``: a normal distribution around ``network``'s output, for ``rollouts(clip_actions=True)``."""
    return ProbabilisticActor(
        TensorDictModule(
            nn.Sequential(network, _FreeScale(spec.shape[-1], spec.device)), in_keys, ["loc", "scale"]
        ),
        in_keys=["loc", "scale"],
        distribution_class=_ClippedNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        **options,
    )


def init_orthogonal(network: nn.Module, last_gain: float) -> None:
    """Give the layers orthogonal weights of gain √2, the last one of ``last_gain``, and biases of 0."""
    layers = [each for each in network.modules() if isinstance(each, (nn.Linear, nn.Conv2d))]
    for layer in layers:
        gain = last_gain if layer is layers[-1] else math.sqrt(2)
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

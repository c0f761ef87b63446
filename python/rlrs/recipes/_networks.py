"""The networks that several recipes use."""

from __future__ import annotations

from typing import Any

from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from rlrs.envs import EnvBase
from rlrs.modules import (
    MLP,
    AdditiveGaussianModule,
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


def half_range(spec: Any) -> Tensor:
    """Half the width of each action's bounds: the unit of the recipes' noise."""
    return (spec.space.high - spec.space.low) / 2


def with_noise(actor: nn.Module, spec: Any, sigma: float) -> nn.Module:
    """``actor``, plus normal noise of ``sigma`` times half the action's range."""
    noise = AdditiveGaussianModule(spec, sigma, sigma, std=half_range(spec), device=spec.device)
    return TensorDictSequential(actor, noise)

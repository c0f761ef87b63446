"""TD3: DDPG with two critics, noisy target actions, and an actor that learns less often."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlrs import recipes
from rlrs.envs import EnvBase
from rlrs.objectives import SoftUpdate, TD3Loss

__all__ = ["Settings", "make_policy", "train"]


@dataclass(frozen=True, kw_only=True)
class Settings(recipes.ReplaySettings):
    """Train TD3: continuous actions."""

    algorithm = "td3"

    frames: int = 30_000
    lr: float = 2e-3
    gamma: float = 0.98
    eval_every: int = 500
    tau: float = 0.02
    """The share of a target network that each update replaces."""
    noise: float = 0.1
    """The actors' noise, as a share of half the action's range."""
    target_noise: float = 0.2
    """The noise of a target's action, likewise. It is clipped at 2.5 times this."""
    actor_every: int = 2
    """The critics' updates for each one of the actor and the targets."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0, 1, "tau", "noise", "target_noise")
        self.require(1, math.inf, "actor_every")


def make_policy(settings: Settings, env: EnvBase) -> nn.Module:
    """One action for each observation."""
    return recipes.deterministic_actor(settings, env)


def train(settings: Settings) -> recipes.Result:
    """Train a policy, and save it in the run's folder."""
    torch.manual_seed(settings.seed)
    with recipes.sized_env(settings) as env:
        policy, spec = make_policy(settings, env), recipes.action_bounds(env).to(settings.device)
        critics = [recipes.critic(settings, env), recipes.critic(settings, env)]
    noise: Any = settings.target_noise * recipes.half_range(spec)
    loss = TD3Loss(
        policy, critics, action_spec=spec, policy_noise=noise, noise_clip=2.5 * noise, loss_function="l2"
    )
    loss.make_value_estimator(gamma=settings.gamma)
    updater = SoftUpdate(loss, tau=settings.tau)
    # Adam leaves alone the parameters that have no gradient, so one optimizer serves both schedules.
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, fused=True)

    def update(batch: TensorDictBase, actors_turn: bool) -> Tensor:
        value, _ = loss.value_loss(batch)
        optimizer.zero_grad()
        (value + loss.actor_loss(batch)[0] if actors_turn else value).backward()
        optimizer.step()
        if actors_turn:
            updater.step()
        return value.detach()

    with recipes.Run(settings, policy, loss=loss, optimizer=optimizer) as run:
        step, explorer = run.captured(update), recipes.with_noise(policy, spec, settings.noise)
        for batch in recipes.replay(run, explorer, recipes.open_table(run)):
            run.updated(loss=step(batch, run.updates % settings.actor_every == 0))
        return run.finish()


if __name__ == "__main__":
    raise SystemExit(recipes.command(Settings, train))

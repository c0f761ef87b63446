"""Deep deterministic policy gradient."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlrs import recipes
from rlrs.envs import EnvBase
from rlrs.objectives import DDPGLoss, SoftUpdate

__all__ = ["Settings", "make_policy", "train"]


@dataclass(frozen=True, kw_only=True)
class Settings(recipes.ReplaySettings):
    """Train DDPG: continuous actions."""

    algorithm = "ddpg"

    frames: int = 30_000
    lr: float = 2e-3
    gamma: float = 0.98
    eval_every: int = 500
    tau: float = 0.02
    """The share of a target network that each update replaces."""
    noise: float = 0.1
    """The actors' noise, as a share of half the action's range."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0, 1, "tau", "noise")


def make_policy(settings: Settings, env: EnvBase) -> nn.Module:
    """One action for each observation."""
    return recipes.deterministic_actor(settings, env)


def train(settings: Settings) -> recipes.Result:
    """Train a policy, and save it in the run's folder."""
    torch.manual_seed(settings.seed)
    with recipes.sized_env(settings) as env:
        policy, spec = make_policy(settings, env), recipes.action_bounds(env).to(settings.device)
        loss = DDPGLoss(policy, recipes.critic(settings, env), delay_actor=True)
    loss.make_value_estimator(gamma=settings.gamma)
    updater = SoftUpdate(loss, tau=settings.tau)
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, fused=True)

    def update(batch: TensorDictBase) -> dict[str, Tensor]:
        terms = loss(batch)
        optimizer.zero_grad()
        (terms["loss_value"] + terms["loss_actor"]).backward()
        optimizer.step()
        updater.step()
        return {"loss": terms["loss_value"].detach(), "loss_actor": terms["loss_actor"].detach()}

    with recipes.Run(settings, policy, loss=loss, optimizer=optimizer) as run:
        step, explorer = run.captured(update), recipes.with_noise(policy, spec, settings.noise)
        for batch in recipes.replay(run, explorer, recipes.open_table(run)):
            run.updated(**step(batch))
        return run.finish()


if __name__ == "__main__":
    raise SystemExit(recipes.command(Settings, train))

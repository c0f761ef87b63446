"""rlrs/recipes/ppo.py, cut down to plain PPO, with residual blocks whose number is a new option.

    python examples/own_recipe.py CartPole-v1 --blocks 3
    rlrs eval runs/residual-ppo-CartPole-v1-seed0-1      # from anywhere, and without this file

The changes are the setting ``blocks``, the class ``Residual`` and ``make_policy``. Actions must be discrete.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from rlrs import recipes
from rlrs.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from rlrs.envs import EnvBase
from rlrs.modules import ProbabilisticActor, ValueOperator
from rlrs.objectives import ClipPPOLoss
from rlrs.objectives.value import GAE


@dataclass(frozen=True, kw_only=True)
class Settings(recipes.RunSettings):
    """Train PPO with a residual policy: discrete actions."""

    algorithm = "residual-ppo"
    kept_on_resume = (*recipes.RunSettings.kept_on_resume, "clip", "entropy", "blocks")

    frames: int = 300_000
    gamma: float = 0.98
    eval_every: int = 4_096
    batch_size: int = 256
    frames_per_batch: int = 512
    envs: int = 8
    """The environments in all. The actors share them equally."""
    epochs: int = 10
    """The passes over each batch of frames."""
    lmbda: float = 0.9
    """The λ of generalized advantage estimation."""
    clip: float = 0.2
    """How far the probability ratio may move from 1."""
    entropy: float = 0.0
    """The weight of the entropy bonus."""
    blocks: int = 2
    """The policy's residual blocks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0, 1, "lmbda", "clip", "entropy")
        self.require(1, 2**16, "envs")
        self.require(1, 2**16, "epochs")
        self.require(1, 64, "blocks")
        if self.envs % max(self.actors, 1) or self.frames_per_batch % self.envs:
            raise recipes.SettingsError(
                f"actors must divide envs, and envs frames_per_batch, but they are {self.actors}, "
                f"{self.envs} and {self.frames_per_batch}."
            )


class Residual(nn.Module):
    """``x + f(norm(x))``, where ``f`` has the settings' hidden layers."""

    def __init__(self, settings: Settings, width: int) -> None:
        super().__init__()
        self.norm, self.f = nn.LayerNorm(width), recipes.mlp(settings, width, width, nn.SiLU)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.f(self.norm(x))


def make_policy(settings: Settings, env: EnvBase) -> nn.Module:
    """A categorical distribution of actions."""
    width = 32
    network = nn.Sequential(
        nn.Linear(recipes.observation_size(env), width),
        *(Residual(settings, width) for _ in range(settings.blocks)),
        nn.Linear(width, recipes.action_count(env)),
    ).to(settings.device)
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


def train(settings: Settings) -> recipes.Result:
    """Train a policy, and save it in the run's folder."""
    torch.manual_seed(settings.seed)
    with recipes.sized_env(settings) as env:
        policy = make_policy(settings, env)
        value = ValueOperator(recipes.mlp(settings, recipes.observation_size(env), 1, nn.Tanh))
    advantage = GAE(gamma=settings.gamma, lmbda=settings.lmbda, value_network=value, device=settings.device)
    bonus = {"entropy_bonus": settings.entropy > 0, "entropy_coeff": settings.entropy}
    loss = ClipPPOLoss(policy, value, clip_epsilon=settings.clip, normalize_advantage=True, **bonus)
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, fused=True)
    table = TensorDictReplayBuffer(
        storage=LazyTensorStorage(settings.frames_per_batch, device=settings.device),
        sampler=SamplerWithoutReplacement(drop_last=True),
        batch_size=min(settings.batch_size, settings.frames_per_batch),
    )

    @torch.no_grad()
    def with_advantages(steps: TensorDictBase) -> TensorDictBase:
        return advantage(steps).reshape(-1)

    def update(batch: TensorDictBase) -> dict[str, Tensor]:
        terms = loss(batch)
        optimizer.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"] + terms.get("loss_entropy", 0)).backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 0.5, foreach=True)
        optimizer.step()
        return {"loss": terms["loss_critic"].detach(), "loss_actor": terms["loss_objective"].detach()}

    with recipes.Run(settings, policy, loss=loss, optimizer=optimizer) as run:
        step, estimate = run.captured(update), run.captured(with_advantages)
        for steps in recipes.rollouts(run, policy, settings.envs // max(settings.actors, 1)):
            table.extend(estimate(steps))
            for _ in range(settings.epochs):
                for batch in table:
                    run.updated(**step(batch))
        return run.finish()


if __name__ == "__main__":
    raise SystemExit(recipes.command(Settings, train))

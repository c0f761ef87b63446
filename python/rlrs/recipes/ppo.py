"""Proximal policy optimization with a clipped objective, for discrete or continuous actions."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from rlrs.data import Bounded, LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from rlrs.envs import EnvBase
from rlrs.modules import ProbabilisticActor, ValueOperator
from rlrs.objectives import ClipPPOLoss
from rlrs.objectives.value import GAE
from rlrs.recipes._environments import action_count, observation_size
from rlrs.recipes._experience import rollouts
from rlrs.recipes._networks import gaussian_actor, mlp
from rlrs.recipes._run import Result, Run
from rlrs.recipes._settings import MOST_COPIES, RunSettings, SettingsError
from rlrs.recipes._sizes import sized_env

__all__ = ["Settings", "make_policy", "train"]


@dataclass(frozen=True, kw_only=True)
class Settings(RunSettings):
    """Train PPO: discrete or continuous actions."""

    algorithm = "ppo"
    _kept = (*RunSettings._kept, "clip", "entropy")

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

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0, 1, "lmbda", "clip", "entropy")
        self._require(1, MOST_COPIES, "envs")
        self._require(1, 2**16, "epochs")
        if self.envs % max(self.actors, 1) or self.frames_per_batch % self.envs:
            raise SettingsError(
                f"actors must divide envs, and envs frames_per_batch, but they are {self.actors}, "
                f"{self.envs} and {self.frames_per_batch}."
            )


def make_policy(settings: Settings, env: EnvBase) -> nn.Module:
    """A categorical distribution of actions, or a squashed normal one."""
    if isinstance(env.full_action_spec.get("action", None), Bounded):
        return gaussian_actor(settings, env, return_log_prob=True)
    network = mlp(settings, observation_size(env), action_count(env), nn.Tanh)
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


def train(settings: Settings) -> Result:
    """Train a policy, and save it in the run's folder."""
    torch.manual_seed(settings.seed)
    with sized_env(settings) as env:
        policy = make_policy(settings, env)
        value = ValueOperator(mlp(settings, observation_size(env), 1, nn.Tanh))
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

    with Run(settings, policy, loss=loss, optimizer=optimizer) as run:
        step, estimate = run.captured(update), run.captured(with_advantages)
        for steps in rollouts(run, policy, settings.envs // max(settings.actors, 1)):
            table.extend(estimate(steps))
            for _ in range(settings.epochs):
                for batch in table:
                    run.updated(**step(batch))
        return run.finish()

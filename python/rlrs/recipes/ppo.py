"""Proximal policy optimization with a clipped objective, for discrete or continuous actions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from rlrs import recipes
from rlrs.data import Bounded, LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from rlrs.envs import EnvBase
from rlrs.modules import ProbabilisticActor, ValueOperator
from rlrs.objectives import ClipPPOLoss
from rlrs.objectives.value import GAE

__all__ = ["Settings", "make_policy", "train"]

# What CleanRL's ppo_continuous_action.py and ppo_atari.py agree on.
_PUBLISHED = {
    "gamma": 0.99,
    "lmbda": 0.95,
    "anneal_lr": True,
    "adam_eps": 1e-5,
    "orthogonal": True,
    "clip_all_grads": True,
}
_PUBLISHED |= {"clip_value": True, "value_loss": "squared", "value_weight": 0.5, "max_grad_norm": 0.5}
_MUJOCO = {
    "frames": 1_000_000,
    "envs": 1,
    "frames_per_batch": 2_048,
    "batch_size": 64,
    "epochs": 10,
    "lr": 3e-4,
    "clip": 0.2,
}
_MUJOCO |= {
    "hidden": (64, 64),
    "entropy": 0.0,
    "clip_actions": True,
    "normalize_obs": True,
    "normalize_reward": True,
}
_MUJOCO |= {"target": None, "eval_every": 20_480, "eval_episodes": 5, "final_episodes": 20}


@dataclass(frozen=True, kw_only=True)
class Settings(recipes.RunSettings):
    """Train PPO: discrete or continuous actions."""

    algorithm = "ppo"
    kept_on_resume = (*recipes.RunSettings.kept_on_resume, "clip", "entropy", "normalize_obs")
    kept_on_resume += ("normalize_reward", "anneal_lr", "adam_eps", "clip_actions", "clip_value")
    kept_on_resume += ("value_loss", "value_weight")
    presets: ClassVar[dict[str, dict[str, Any]]] = {"mujoco": _PUBLISHED | _MUJOCO}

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
    normalize_obs: bool = False
    """Standardize the vector of observations by its running statistics, and clip it to ±10."""
    normalize_reward: bool = False
    """Divide rewards by the running deviation of the discounted return, and clip them to ±10."""
    anneal_lr: bool = False
    """Lower the learning rate linearly, to 0 at the last frame."""
    adam_eps: float = 1e-8
    """Adam's ε."""
    orthogonal: bool = False
    """Start from orthogonal weights: of gain √2, but 0.01 for the actions and 1 for the value."""
    clip_actions: bool = False
    """Clip continuous actions, from a normal with a free log-deviation, rather than squash them."""
    clip_value: bool = False
    """Clip the change of a value as that of the ratio is."""
    value_loss: Literal["huber", "squared"] = "huber"
    """The value's loss. Both are half the square of a small error."""
    value_weight: float = 1.0
    """The weight of that loss."""
    max_grad_norm: float = 0.5
    """The norm that the policy's gradient is clipped to."""
    clip_all_grads: bool = False
    """Count the value network's gradient in that norm too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0, 1, "lmbda", "clip", "entropy")
        self.require(1e-12, math.inf, "adam_eps", "value_weight", "max_grad_norm")
        if self.value_loss not in ("huber", "squared"):
            raise recipes.SettingsError(
                f"value_loss must be 'huber' or 'squared', but got {self.value_loss!r}."
            )
        self.require(1, 2**16, "envs")
        self.require(1, 2**16, "epochs")
        if self.envs % max(self.actors, 1) or self.frames_per_batch % self.envs:
            raise recipes.SettingsError(
                f"actors must divide envs, and envs frames_per_batch, but they are {self.actors}, "
                f"{self.envs} and {self.frames_per_batch}."
            )


def make_policy(settings: Settings, env: EnvBase) -> nn.Module:
    """A categorical distribution of actions, or a normal one: squashed, or else clipped."""
    size, continuous = (
        recipes.observation_size(env),
        isinstance(env.full_action_spec.get("action", None), Bounded),
    )
    if continuous and not settings.clip_actions:
        actor = recipes.gaussian_actor(settings, env, return_log_prob=True)
    elif settings.clip_actions:
        spec = recipes.action_bounds(env).to(settings.device)
        network = recipes.mlp(settings, size, spec.shape[-1], nn.Tanh)
        actor = recipes.normal_actor(network, ["observation"], spec, return_log_prob=True)
    else:
        network = recipes.mlp(settings, size, recipes.action_count(env), nn.Tanh)
        actor = ProbabilisticActor(
            TensorDictModule(network, ["observation"], ["logits"]),
            in_keys=["logits"],
            distribution_class=torch.distributions.Categorical,
            # On a GPU its checks would wait in every update. The run finds a NaN in the loss and the weights.
            distribution_kwargs={} if settings.device.startswith("cpu") else {"validate_args": False},
            return_log_prob=True,
        )
    if settings.orthogonal:
        recipes.init_orthogonal(actor, 0.01)
    if settings.normalize_obs:
        actor[0].module = nn.Sequential(recipes.NormalizedObservation(size, settings.device), actor[0].module)
    return actor


def train(settings: Settings) -> recipes.Result:
    """Train a policy, and save it in the run's folder."""
    torch.manual_seed(settings.seed)
    with recipes.sized_env(settings) as env:
        policy = make_policy(settings, env)
        network = recipes.mlp(settings, recipes.observation_size(env), 1, nn.Tanh)
    statistics = [each for each in policy.modules() if isinstance(each, recipes.NormalizedObservation)]
    value = ValueOperator(nn.Sequential(*statistics, network) if statistics else network)
    if settings.orthogonal:
        recipes.init_orthogonal(value, 1.0)
    advantage = GAE(gamma=settings.gamma, lmbda=settings.lmbda, value_network=value, device=settings.device)
    loss = ClipPPOLoss(
        policy,
        value,
        clip_epsilon=settings.clip,
        clip_value=settings.clip_value,
        normalize_advantage=True,
        entropy_bonus=settings.entropy > 0,
        entropy_coeff=settings.entropy,
        loss_critic_type="l2" if settings.value_loss == "squared" else "smooth_l1",
        critic_coeff=settings.value_weight * (0.5 if settings.value_loss == "squared" else 1),
    )
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, eps=settings.adam_eps, fused=True)
    clipped = list((loss if settings.clip_all_grads else policy).parameters())
    rewards = {"rewards": recipes.NormalizedRewards(settings.gamma)} if settings.normalize_reward else {}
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
        nn.utils.clip_grad_norm_(clipped, settings.max_grad_norm, foreach=True)
        optimizer.step()
        return {"loss": terms["loss_critic"].detach(), "loss_actor": terms["loss_objective"].detach()}

    with recipes.Run(settings, policy, loss=loss, optimizer=optimizer, **rewards) as run:
        step, estimate = run.captured(update), run.captured(with_advantages)
        copies = settings.envs // max(settings.actors, 1)
        for steps in recipes.rollouts(run, policy, copies, clip_actions=settings.clip_actions):
            if settings.anneal_lr:
                optimizer.param_groups[0]["lr"] = settings.lr * (1 - run.frames / settings.frames)
            table.extend(estimate(rewards["rewards"](steps) if rewards else steps))
            for _ in range(settings.epochs):
                for batch in table:
                    run.updated(**step(batch))
            # Only now, so that the steps are learned from with the statistics that they were taken with.
            for each in statistics:
                each.update(steps["observation"])
        return run.finish()


if __name__ == "__main__":
    raise SystemExit(recipes.command(Settings, train))

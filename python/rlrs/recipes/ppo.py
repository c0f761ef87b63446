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
from rlrs.modules import (
    ActorValueOperator,
    ProbabilisticActor,
    SafeProbabilisticTensorDictSequential,
    ValueOperator,
)
from rlrs.objectives import ClipPPOLoss
from rlrs.objectives.value import GAE

__all__ = ["Settings", "make_policy", "train"]

# The settings of CleanRL's ppo_continuous_action.py and ppo_atari.py, and first those that they share.
_BOTH: dict[str, Any] = {"gamma": 0.99, "lmbda": 0.95, "anneal_lr": True, "adam_eps": 1e-5, "target": None}
_BOTH |= {"orthogonal": True, "clip_value": True, "value_loss": "squared", "value_weight": 0.5}
_BOTH |= {"max_grad_norm": 0.5, "clip_all_grads": True}
_MUJOCO = _BOTH | {"frames": 1_000_000, "envs": 1, "frames_per_batch": 2_048, "batch_size": 64, "epochs": 10}
_MUJOCO |= {"lr": 3e-4, "clip": 0.2, "entropy": 0.0, "hidden": (64, 64), "clip_actions": True}
_MUJOCO |= {"normalize_obs": True, "normalize_reward": True}
_MUJOCO |= {"eval_every": 20_480, "eval_episodes": 5, "final_episodes": 20}
_ATARI = _BOTH | {"envs": 8, "frames_per_batch": 1_024, "batch_size": 256, "epochs": 4}
_ATARI |= {"lr": 2.5e-4, "clip": 0.1, "entropy": 0.01, "hidden": (512,), **recipes.ATARI}


@dataclass(frozen=True, kw_only=True)
class Settings(recipes.RunSettings):
    """Train PPO: discrete or continuous actions."""

    algorithm = "ppo"
    kept_on_resume = (*recipes.RunSettings.kept_on_resume, "clip", "entropy", "normalize_obs")
    kept_on_resume += ("normalize_reward", "anneal_lr", "adam_eps", "clip_actions", "clip_value")
    kept_on_resume += ("value_loss", "value_weight")
    presets: ClassVar[dict[str, dict[str, Any]]] = {"mujoco": _MUJOCO, "atari": _ATARI}
    implements = ("recurrent",)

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
    sequence: int = 16
    """With recurrent: the steps that a gradient goes back through."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0, 1, "lmbda", "clip", "entropy")
        self.require(1e-12, math.inf, "adam_eps", "value_weight", "max_grad_norm")
        if self.value_loss not in ("huber", "squared"):
            raise recipes.SettingsError(
                f"value_loss must be 'huber' or 'squared', but got {self.value_loss!r}."
            )
        self.require(1, 2**16, "envs")
        self.require(1, 2**16, "epochs", "sequence")
        self.require_with("recurrent", "sequence")
        if self.envs % max(self.actors, 1) or self.frames_per_batch % self.envs:
            raise recipes.SettingsError(
                f"actors must divide envs, and envs frames_per_batch, but they are {self.actors}, "
                f"{self.envs} and {self.frames_per_batch}. Change --envs."
            )
        steps = self.frames_per_batch // self.envs
        if self.recurrent and (steps % self.sequence or self.batch_size % self.sequence):
            raise recipes.SettingsError(
                f"--sequence must divide --batch-size and each environment's steps in a batch, but they are "
                f"{self.sequence}, {self.batch_size} and {steps}."
            )


def _has_trunk(settings: Settings, env: EnvBase) -> bool:
    """Whether the policy and the value share their first layers: convolutions, or a memory."""
    return settings.recurrent or bool(recipes.image_keys(env))


def make_policy(settings: Settings, env: EnvBase) -> nn.Module:
    """A categorical distribution of actions, or a normal one: squashed, or else clipped."""
    on_trunk = _has_trunk(settings, env)
    if isinstance(env.full_action_spec.get("action", None), Bounded):
        make = recipes.normal_actor if settings.clip_actions else recipes.gaussian_actor
        actor = make(settings, env, on_trunk=on_trunk, return_log_prob=True)
    elif settings.clip_actions:
        raise recipes.SettingsError("--clip-actions, as in --preset mujoco, is for continuous actions alone.")
    else:
        network = _network(settings, env, recipes.action_count(env), nn.Tanh)
        actor = ProbabilisticActor(
            TensorDictModule(network, ["features" if on_trunk else "observation"], ["logits"]),
            in_keys=["logits"],
            distribution_class=torch.distributions.Categorical,
            # On a GPU its checks would wait in every update. The run finds a NaN in the loss and the weights.
            distribution_kwargs={} if settings.device.startswith("cpu") else {"validate_args": False},
            return_log_prob=True,
        )
    if on_trunk:
        trunk = recipes.trunk(settings, env, settings.normalize_obs)
        actor = SafeProbabilisticTensorDictSequential(trunk, *actor.module)
    elif settings.normalize_obs:
        statistics = recipes.NormalizedObservation(recipes.observation_size(env), settings.device)
        actor[0].module = nn.Sequential(statistics, actor[0].module)
    if settings.orthogonal:
        recipes.init_orthogonal(actor, 0.01)
    return actor


def _network(settings: Settings, env: EnvBase, outputs: int, activation: type[nn.Module]) -> nn.Module:
    return recipes.network(settings, env, outputs, activation, on_trunk=_has_trunk(settings, env))


def _make_value(settings: Settings, env: EnvBase, policy: Any) -> nn.Module:
    """``V(s)``, after the policy's trunk, or after its statistics of the observations."""
    network = _network(settings, env, 1, nn.Tanh)
    if settings.orthogonal:
        recipes.init_orthogonal(network, 1.0)
    if _has_trunk(settings, env):
        head = ValueOperator(network, in_keys=["features"])
        return ActorValueOperator(policy[0], policy[1:], head, share_trunk=True).get_value_operator()
    return ValueOperator(nn.Sequential(policy[0].module[0], network) if settings.normalize_obs else network)


def train(settings: Settings) -> recipes.Result:
    """Train a policy, and save it in the run's folder."""
    torch.manual_seed(settings.seed)
    with recipes.sized_env(settings) as env:
        policy = make_policy(settings, env)
        value = _make_value(settings, env, policy)
    statistics = [each for each in policy.modules() if isinstance(each, recipes.NormalizedObservation)]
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
    # A row of the table is a step, or a sequence of them.
    row = (settings.sequence,) if settings.recurrent else ()
    table = TensorDictReplayBuffer(
        storage=LazyTensorStorage(settings.frames_per_batch // math.prod(row), device=settings.device),
        sampler=SamplerWithoutReplacement(drop_last=True),
        batch_size=min(settings.batch_size, settings.frames_per_batch) // math.prod(row),
    )

    @torch.no_grad()
    def with_advantages(steps: TensorDictBase) -> TensorDictBase:
        return advantage(steps).reshape(-1, *row)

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

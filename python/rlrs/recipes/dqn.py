"""Double DQN with prioritized replay and n-step returns, from vectors or from pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn

from rlrs import recipes
from rlrs.data import PrioritizedSampler
from rlrs.envs import EnvBase
from rlrs.modules import ConvNet, EGreedyModule, QValueActor
from rlrs.objectives import DQNLoss, HardUpdate

__all__ = ["Settings", "make_policy", "train"]

_STORED_ONCE = {"store_once": ["pixels"], "frame_stack": {"pixels": recipes.STACKED_FRAMES}}


@dataclass(frozen=True, kw_only=True)
class Settings(recipes.ReplaySettings):
    """Train DQN: discrete actions, from vectors or pixels."""

    algorithm = "dqn"
    kept_on_resume = (*recipes.ReplaySettings.kept_on_resume, "alpha", "beta")

    frames: int = 150_000
    hidden: tuple[int, ...] = (128, 128)
    lr: float = 2e-3
    samples_per_frame: float = 32
    n_step: int = 5
    eps_end: float = 0.04
    """The last probability of a random action. The first is 1."""
    eps_frames: int = 8_000
    """The frames over which it falls."""
    target_every: int = 25
    """The updates between copies to the target network."""
    alpha: float = 0.5
    """A row is drawn in proportion to its absolute error to this power."""
    beta: float = 0.4
    """How much of that bias the importance weights undo."""

    @classmethod
    def defaults_for(cls, env: str) -> dict[str, Any]:
        if not env.startswith("ALE/"):
            return {}
        learning = {"hidden": (512,), "lr": 1e-4, "batch_size": 32, "samples_per_frame": 8, "n_step": 3}
        schedule = {"frames": 2_000_000, "random_frames": 20_000, "eps_frames": 250_000, "eps_end": 0.01}
        evaluation = {"eval_every": 50_000, "eval_episodes": 3, "final_episodes": 10, "eval_steps": 27_000}
        return {"target_every": 1_000, **learning, **schedule, **evaluation}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0, 1, "eps_end", "alpha", "beta")
        self.require(1, 2**63 - 1, "eps_frames", "target_every")


class _FromBytes(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return pixels / 255


def make_policy(settings: Settings, env: EnvBase) -> nn.Module:
    """The greedy policy."""
    actions, spec = recipes.action_count(env), env.action_spec.to(settings.device)
    if "pixels" not in env.observation_spec:
        return QValueActor(recipes.mlp(settings, recipes.observation_size(env), actions), spec=spec)
    layers: dict[str, Any] = {"num_cells": [32, 64, 64], "kernel_sizes": [8, 4, 3], "strides": [4, 2, 1]}
    trunk = ConvNet(recipes.STACKED_FRAMES, **layers, activation_class=nn.ReLU, device=settings.device)
    network = nn.Sequential(_FromBytes(), trunk, recipes.mlp(settings, 64 * 7 * 7, actions))
    return QValueActor(network, in_keys=["pixels"], spec=spec)


def _newest_frames(steps: TensorDictBase) -> TensorDictBase:
    """The table keeps each frame once, and stacks them again when it is sampled. Rewards are clipped."""
    for key in ("pixels", ("next", "pixels")):
        steps[key] = steps[key][:, -1]
    return steps.set(("next", "reward"), steps["next", "reward"].clamp(-1, 1))


def train(settings: Settings) -> recipes.Result:
    """Train a policy, and save it in the run's folder."""
    torch.manual_seed(settings.seed)
    with recipes.sized_env(settings) as env:
        policy, pixels = make_policy(settings, env), "pixels" in env.observation_spec
        greedy = EGreedyModule(
            env.action_spec, 1.0, settings.eps_end, settings.eps_frames, device=settings.device
        )
    loss = DQNLoss(policy, loss_function="smooth_l1", double_dqn=True)
    loss.make_value_estimator(gamma=settings.gamma)
    updater = HardUpdate(loss, value_network_update_interval=settings.target_every)
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, fused=True)

    def update(batch: TensorDictBase) -> Tensor:
        value = loss(batch)["loss"]
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        batch["td_error"].sqrt_()  # The loss writes the squared error.
        updater.step()
        return value.detach()

    with recipes.Run(settings, policy, loss=loss, optimizer=optimizer, updater=updater) as run:
        frames = _STORED_ONCE if pixels else {}
        sampler = PrioritizedSampler(settings.capacity, settings.alpha, settings.beta, eps=1e-3)
        table, step = recipes.open_table(run, sampler=sampler, **frames), run.captured(update)
        explorer, postproc = TensorDictSequential(policy, greedy), _newest_frames if pixels else None
        batches = recipes.replay(run, explorer, table, anneal=greedy.step, postproc=postproc, prioritize=True)
        for batch in batches:
            run.updated(loss=step(batch))
        return run.finish()


if __name__ == "__main__":
    raise SystemExit(recipes.command(Settings, train))

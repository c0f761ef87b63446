"""Double DQN with prioritized replay and n-step returns, from vectors or from pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from rlrs import recipes
from rlrs.data import PrioritizedSampler, PrioritizedSliceSampler
from rlrs.envs import EnvBase
from rlrs.envs.transforms import BurnInTransform
from rlrs.modules import EGreedyModule, QValueActor, QValueModule
from rlrs.objectives import DQNLoss, HardUpdate

__all__ = ["Settings", "make_policy", "train"]

_GAMES: dict[str, Any] = {"hidden": (512,), "lr": 1e-4, "batch_size": 32, "samples_per_frame": 8, "n_step": 3}
_GAMES |= {"target_every": 1_000, "random_frames": 20_000, "eps_frames": 250_000, "eps_end": 0.01}


@dataclass(frozen=True, kw_only=True)
class Settings(recipes.ReplaySettings):
    """Train DQN: discrete actions, from vectors or pixels."""

    algorithm = "dqn"
    kept_on_resume = (*recipes.ReplaySettings.kept_on_resume, "alpha", "beta", "sequence")
    presets: ClassVar[dict[str, dict[str, Any]]] = {"atari": _GAMES | {"capacity": 1_000_000} | recipes.ATARI}
    implements = ("hindsight", "recurrent")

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
    sequence: int = 16
    """With recurrent: the steps of a slice that is replayed."""
    burn_in: int = 4
    """With recurrent: its first steps, which only bring its stored memory up to date."""

    @classmethod
    def defaults_for(cls, env: str) -> dict[str, Any]:
        if not env.startswith("ALE/"):
            return {}
        evaluation = {"eval_every": 50_000, "eval_episodes": 3, "final_episodes": 10, "eval_steps": 27_000}
        return {"frames": 2_000_000, **_GAMES, **evaluation}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0, 1, "eps_end", "alpha", "beta")
        self.require(1, 2**63 - 1, "eps_frames", "target_every")
        self.require_with("recurrent", "sequence", "burn_in")
        if self.recurrent:
            self.require(1, 2**16, "sequence")
            self.require(0, self.sequence - 1, "burn_in")
            # With fewer rows, no actor might have written a whole slice.
            self.require((self.sequence + self.n_step) * max(self.actors, 1), 2**31, "random_frames")
            if self.batch_size % self.sequence:
                sizes = f"{self.sequence} and {self.batch_size}"
                raise recipes.SettingsError(f"--sequence must divide --batch-size, but they are {sizes}.")


def make_policy(settings: Settings, env: EnvBase) -> nn.Module:
    """The greedy policy."""
    actions, spec = recipes.action_count(env), env.action_spec.to(settings.device)
    network = recipes.network(settings, env, actions, on_trunk=settings.recurrent)
    if not settings.recurrent:
        return QValueActor(network, in_keys=recipes.observation_keys(env), spec=spec)
    head = TensorDictModule(network, ["features"], ["action_value"])
    return TensorDictSequential(recipes.trunk(settings, env), head, QValueModule(spec=spec))


def _with_clipped_rewards(steps: TensorDictBase) -> TensorDictBase:
    return steps.set(("next", "reward"), steps["next", "reward"].clamp(-1, 1))


def _sampler(settings: Settings) -> PrioritizedSampler | PrioritizedSliceSampler:
    priorities = settings.capacity, settings.alpha, settings.beta
    if not settings.recurrent:
        return PrioritizedSampler(*priorities, eps=1e-3)
    # Slices go on through resets, so that an episode's first steps are learned from and not only burnt in.
    return PrioritizedSliceSampler(
        *priorities, eps=1e-3, slice_len=settings.sequence, output_layout="batch_time", across_episodes=True
    )


def train(settings: Settings) -> recipes.Result:
    """Train a policy, and save it in the run's folder."""
    torch.manual_seed(settings.seed)
    with recipes.sized_env(settings) as env:
        policy: Any = make_policy(settings, env)
        clips = settings.clip_rewards is None and recipes.image_keys(env) == recipes.observation_keys(env)
        greedy = EGreedyModule(
            env.action_spec, 1.0, settings.eps_end, settings.eps_frames, device=settings.device
        )
    loss = DQNLoss(policy, loss_function="smooth_l1", double_dqn=True)
    loss.make_value_estimator(gamma=settings.gamma)
    updater = HardUpdate(loss, value_network_update_interval=settings.target_every)
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, fused=True)
    burn_in = BurnInTransform(policy[0], settings.burn_in) if settings.recurrent else None

    def update(batch: TensorDictBase) -> Tensor:
        learned = batch if burn_in is None else burn_in(batch)
        value = loss(learned)["loss"]
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        error = learned["td_error"].sqrt_()  # The loss writes the squared error.
        if burn_in is not None:
            batch["td_error"] = nn.functional.pad(error.reshape(learned.shape), (settings.burn_in, 0))
        updater.step()
        return value.detach()

    with recipes.Run(settings, policy, loss=loss, optimizer=optimizer, updater=updater) as run:
        table, step = recipes.open_table(run, sampler=_sampler(settings)), run.captured(update)
        explorer, postproc = TensorDictSequential(policy, greedy), _with_clipped_rewards if clips else None
        batches = recipes.replay(run, explorer, table, anneal=greedy.step, postproc=postproc, prioritize=True)
        for batch in batches:
            run.updated(loss=step(batch))
        return run.finish()


if __name__ == "__main__":
    raise SystemExit(recipes.command(Settings, train))

"""Recurrent PPO and recurrent DQN solve a task that needs memory, and their feed-forward forms do not.

    python examples/recurrent.py --seeds 0 1 2

An episode shows a cue at its first step, and asks for it 5 to 10 steps later. The right answer earns 1 and
the wrong one -1, so without memory the expected return is 0. The DQN replays prioritized slices as R2D2 does:
from their stored state, after a burn-in.
"""

import sys
from dataclasses import dataclass

import gymnasium
import numpy as np
import torch
import tyro
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

import rlrs
from rlrs.collectors import Collector
from rlrs.data import LazyTensorStorage, PrioritizedSliceSampler, TensorDictReplayBuffer
from rlrs.envs import (
    BurnInTransform,
    ExplorationType,
    GymWrapper,
    InitTracker,
    SerialEnv,
    set_exploration_type,
)
from rlrs.modules import MLP, EGreedyModule, GRUModule, LSTMModule, ProbabilisticActor, QValueModule
from rlrs.objectives import ClipPPOLoss, DQNLoss, SoftUpdate
from rlrs.objectives.value import GAE


@dataclass
class Settings:
    seeds: tuple[int, ...] = (0,)
    batches: int = 150
    environments: int = 16
    steps: int = 16
    """Of each environment in a batch, and of a replayed slice."""
    burn_in: int = 4
    updates: int = 4
    """For each batch."""
    width: int = 32
    learning_rate: float = 3e-3
    evaluation_steps: int = 300


class Recall(gymnasium.Env):
    """Observes ``[cue, noise, is the question]``. Only the answer to the question is rewarded."""

    observation_space = gymnasium.spaces.Box(-1, 1, (3,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def _observe(self, cue=0):
        return np.array([cue, self.np_random.uniform(-1, 1), self.wait == 0], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.wait = self.np_random.integers(2), self.np_random.integers(5, 11)
        return self._observe(2 * self.answer - 1), {}

    def step(self, action):
        is_over, self.wait = bool(self.wait == 0), self.wait - 1
        reward = (1.0 if action == self.answer else -1.0) if is_over else 0.0
        return self._observe(), reward, is_over, False, {}


def make_env(settings, seed):
    env = SerialEnv(settings.environments, lambda: GymWrapper(Recall(), categorical_action_encoding=True))
    env.set_seed(seed)
    return env.append_transform(InitTracker())


def make_trunk(kind, width, name):
    """From the observation to features at ``name``. A recurrent one keeps its state under that name too."""
    if kind is None:
        return TensorDictModule(
            MLP(3, width, num_cells=[width], activate_last_layer=True), ["observation"], [name]
        )
    states = [f"{name}_h", f"{name}_c"] if kind is LSTMModule else [f"{name}_h"]
    written = [name, *[("next", key) for key in states]]
    return kind(3, width, in_keys=["observation", *states], out_keys=written)


def make_collector(settings, seed, policy):
    frames = settings.environments * settings.steps
    return Collector(
        make_env(settings, seed), policy, frames_per_batch=frames, total_frames=frames * settings.batches
    )


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()


def train_ppo(settings, seed, kind):
    width = settings.width
    trunk = make_trunk(kind, width, "features")
    logits = TensorDictSequential(trunk, TensorDictModule(nn.Linear(width, 2), ["features"], ["logits"]))
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    critic = TensorDictSequential(trunk, TensorDictModule(nn.Linear(width, 1), ["features"], ["state_value"]))
    estimator, loss = GAE(gamma=0.95, lmbda=0.95, value_network=critic), ClipPPOLoss(actor, critic)
    optimizer = torch.optim.Adam(loss.parameters(), settings.learning_rate)

    @rlrs.capture(strict=True)
    def update(batch):
        terms = loss(batch)
        descend(optimizer, terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"])

    for batch in make_collector(settings, seed, actor):
        estimator(batch)
        for _ in range(settings.updates):
            update(batch)  # [environments, time]
    return actor


def train_dqn(settings, seed, kind):
    trunk = make_trunk(kind, settings.width, "features")
    head = TensorDictModule(
        MLP(settings.width, 2, num_cells=[settings.width]), ["features"], ["action_value"]
    )
    network = TensorDictSequential(trunk, head, QValueModule(action_space="categorical"))
    spec = make_env(settings, seed).action_spec
    explore = EGreedyModule(spec, eps_init=1.0, eps_end=0.1, annealing_num_steps=settings.batches)
    loss = DQNLoss(network, double_dqn=True).make_value_estimator(gamma=0.95)
    updater, optimizer = (
        SoftUpdate(loss, tau=0.05),
        torch.optim.Adam(loss.parameters(), settings.learning_rate),
    )

    capacity = 20_000
    # Slices go on through resets, so that an episode's first steps are learnt from and not only burnt in.
    sampler = PrioritizedSliceSampler(
        capacity,
        alpha=0.6,
        beta=0.4,
        slice_len=settings.steps,
        output_layout="batch_time",
        across_episodes=True,
    )
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(capacity, ndim=2),
        sampler=sampler,
        batch_size=32 * settings.steps,
        transform=None if kind is None else BurnInTransform(trunk, settings.burn_in),
    )

    @rlrs.capture(strict=True)
    def update(batch):
        descend(optimizer, loss(batch)["loss"])
        updater.step()

    for collected in make_collector(settings, seed, TensorDictSequential(network, explore)):
        buffer.extend(collected)
        explore.step()
        for _ in range(settings.updates):
            batch = buffer.sample()
            update(batch)
            buffer.update_slice_priority(batch, batch["td_error"].sqrt())
    return network


@torch.no_grad()
def mean_return(settings, seed, policy):
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        steps = make_env(settings, seed).rollout(settings.evaluation_steps, policy, break_when_any_done=False)
    return float(steps["next", "reward"].sum() / steps["next", "done"].sum())


RUNS = {
    "PPO, GRU": (train_ppo, GRUModule),
    "PPO, feed-forward": (train_ppo, None),
    "DQN, LSTM": (train_dqn, LSTMModule),
    "DQN, feed-forward": (train_dqn, None),
}


def main(settings):
    """Prints the returns. Gives the runs that are not above 0.9 with memory, or below 0.3 without."""
    torch.set_num_threads(1)
    print(f"{'seed':<20}" + "".join(f"{seed:>7}" for seed in settings.seeds))
    failed = []
    for name, (train, kind) in RUNS.items():
        returns = []
        for seed in settings.seeds:
            torch.manual_seed(seed)
            returns.append(mean_return(settings, seed + 1000, train(settings, seed, kind)))
        print(f"{name:<20}" + "".join(f"{each:>7.2f}" for each in returns), flush=True)
        if not (max(returns) < 0.3 if kind is None else min(returns) > 0.9):
            failed.append(name)
    return failed


if __name__ == "__main__":
    if failed := main(tyro.cli(Settings)):
        sys.exit(f"Not as claimed: {'; '.join(failed)}.")

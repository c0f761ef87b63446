"""Train IQL and CQL from a Minari dataset, without touching the environment except to score them.

    python examples/offline.py                       # records a small Pendulum dataset first
    python examples/offline.py --dataset mujoco/hopper/medium-v0 --download --steps 100000

Observations must be vectors and actions a bounded box. This needs ``rlrs[minari]``.
"""

import contextlib
import math
import os
import tempfile
import warnings
from dataclasses import dataclass
from typing import Literal

import gymnasium
import minari
import numpy as np
import torch
import tyro
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from rlrs.envs import ExplorationType, set_exploration_type
from rlrs.integrations.minari import load_replay_buffer
from rlrs.modules import MLP, NormalParamExtractor, ProbabilisticActor, TanhNormal, ValueOperator
from rlrs.objectives import CQLLoss, IQLLoss, SoftUpdate


@dataclass
class Common:
    dataset: str | None = None
    """The id of a Minari dataset. By default one is recorded in a temporary folder."""
    download: bool = False
    """Fetch the dataset if it is not on this machine."""
    steps: int = 3000
    """Updates from the dataset."""
    batch_size: int = 128
    cells: int = 64
    learning_rate: float = 1e-3
    reward_scale: float = 0.1
    recorded_episodes: int = 40
    recorded_noise: float = 0.3
    """The share of the recorded actions that are random."""
    scored_episodes: int = 10
    seed: int = 0


@dataclass
class Settings(Common):
    algorithms: tuple[Literal["iql", "cql"], ...] = ("iql", "cql")


def swing_up(observation):
    """Pumps energy into the pendulum, and balances it near the top."""
    cos, sin, speed = observation
    if cos > 0.85:
        return -10 * math.atan2(sin, cos) - 2 * speed
    return (15 - 15 * cos - speed**2 / 2) * math.copysign(0.5, speed)


def record(settings):
    """Episodes of a good controller, some of whose actions are random instead."""
    env, generator = minari.DataCollector(gymnasium.make("Pendulum-v1")), np.random.default_rng(settings.seed)
    for _ in range(settings.recorded_episodes):
        (observation, _), truncated = env.reset(seed=int(generator.integers(2**31))), False
        while not truncated:
            is_random = generator.random() < settings.recorded_noise
            torque = generator.uniform(-2, 2) if is_random else swing_up(observation)
            observation, _, _, truncated, _ = env.step(np.clip([torque], -2, 2).astype(np.float32))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Minari asks for an author, a link and so on.
        return env.create_dataset("pendulum/noisy-v0")


@contextlib.contextmanager
def open_dataset(settings):
    if settings.dataset is not None:
        yield minari.load_dataset(settings.dataset, download=settings.download)
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        yield record(settings)


def rescaler(low, high, reward_scale):
    """A transform that takes actions from their bounds to [-1, 1], and scales rewards."""
    low, high = (torch.as_tensor(bound, dtype=torch.float32) for bound in (low, high))

    def rescale(batch):
        # Just inside the bounds, where a TanhNormal's log-probability is finite.
        batch["action"] = (2 * (batch["action"] - low) / (high - low) - 1).clamp(-0.995, 0.995)
        batch["next", "reward"] *= reward_scale
        return batch

    return rescale


def load(dataset, settings):
    rb = load_replay_buffer(dataset, batch_size=settings.batch_size)
    print(f"dataset: {len(rb)} steps, mean return {rb['next', 'reward'].sum() / dataset.total_episodes:.0f}")
    return rb.append_transform(
        rescaler(dataset.action_space.low, dataset.action_space.high, settings.reward_scale)
    )


def simulator(dataset):
    """The dataset's environment, with actions in [-1, 1]."""
    return gymnasium.wrappers.RescaleAction(dataset.recover_environment(), np.float32(-1), np.float32(1))


def build(algorithm, dataset, cells):
    """An actor whose actions are in [-1, 1], and its loss."""
    (observations,), (actions,) = dataset.observation_space.shape, dataset.action_space.shape

    def mlp(inputs, outputs):
        return MLP(inputs, outputs, num_cells=[cells, cells], activation_class=torch.nn.ReLU)

    head = torch.nn.Sequential(mlp(observations, 2 * actions), NormalParamExtractor(scale_lb=0.05))
    actor = ProbabilisticActor(
        TensorDictModule(head, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=TanhNormal,
    )
    critic = ValueOperator(mlp(observations + actions, 1), in_keys=["observation", "action"])
    if algorithm == "iql":
        value = ValueOperator(mlp(observations, 1), in_keys=["observation"])
        return actor, IQLLoss(actor, critic, value, loss_function="l2", temperature=3.0, expectile=0.7)
    return actor, CQLLoss(actor, critic, loss_function="l2", target_entropy=-actions, num_random=4)


def updater(loss, settings):
    """A function that makes one update from a batch."""
    optimizer = torch.optim.Adam(loss.parameters(), settings.learning_rate)
    targets = SoftUpdate(loss, tau=0.01)

    def update(batch, imitate=False):
        terms = {key: value for key, value in loss(batch).items() if key.startswith("loss")}
        if "loss_actor_bc" in terms:
            del terms["loss_actor" if imitate else "loss_actor_bc"]
        optimizer.zero_grad()
        sum(terms.values()).backward()
        optimizer.step()
        targets.step()

    return update


@torch.no_grad()
def score(actor, dataset, episodes):
    """The mean return of the actor's deterministic actions."""
    env, total = simulator(dataset), 0.0
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        for seed in range(episodes):
            (observation, _), done = env.reset(seed=seed), False
            while not done:
                action = actor(TensorDict(observation=torch.tensor(observation, dtype=torch.float32)))[
                    "action"
                ]
                observation, reward, terminated, truncated, _ = env.step(action.numpy())
                total, done = total + float(reward), terminated or truncated
    env.close()
    return total / episodes


def run(dataset, settings):
    rb = load(dataset, settings)
    for algorithm in settings.algorithms:
        torch.manual_seed(settings.seed)
        actor, loss = build(algorithm, dataset, settings.cells)
        before = score(actor, dataset, settings.scored_episodes)
        update = updater(loss, settings)
        for step in range(settings.steps):
            # CQL's actor imitates the data until its critics are worth following.
            update(rb.sample(), imitate=step < settings.steps // 2)
        after = score(actor, dataset, settings.scored_episodes)
        print(
            f"{algorithm}: mean return {before:.0f} untrained, {after:.0f} after {settings.steps} updates",
            flush=True,
        )


def main(settings):
    with open_dataset(settings) as dataset:
        run(dataset, settings)


if __name__ == "__main__":
    main(tyro.cli(Settings))

"""Train IQL from a Minari dataset, and then fine-tune it online, with half of each batch from the dataset.

    python examples/offline_to_online.py             # records a small, poor Pendulum dataset first
    python examples/offline_to_online.py --dataset mujoco/hopper/medium-v0 --steps 100000 --frames 100000

The dataset, the networks and the update are those of offline.py, beside this file.
"""

from dataclasses import dataclass

import offline
import torch
import tyro

from rlrs.collectors import Collector
from rlrs.data import OfflineToOnlineReplayBuffer
from rlrs.envs import DoubleToFloat, GymWrapper, TransformedEnv


@dataclass
class Settings(offline.Common):
    recorded_episodes: int = 2
    recorded_noise: float = 0.7
    frames: int = 10_000
    """Online steps, each of which is followed by one update."""
    frames_per_batch: int = 50
    offline_fraction: float = 0.5


def run(dataset, settings):
    torch.manual_seed(settings.seed)
    actor, loss = offline.build("iql", dataset, settings.cells)
    update = offline.updater(loss, settings)
    rb = OfflineToOnlineReplayBuffer(
        offline.load(dataset, settings),
        online_capacity=settings.frames,
        offline_fraction=settings.offline_fraction,
        batch_size=settings.batch_size,
        exclude_keys=["loc", "scale"],  # The actor writes these, and the dataset has none.
    )
    rb.online_buffer.append_transform(offline.rescaler(-1, 1, settings.reward_scale))

    # Until something has been written, every batch is offline.
    for _ in range(settings.steps):
        update(rb.sample())
    before = offline.score(actor, dataset, settings.scored_episodes)
    print(f"offline: mean return {before:.0f} after {settings.steps} updates", flush=True)

    env = TransformedEnv(GymWrapper(offline.simulator(dataset)), DoubleToFloat())
    env.set_seed(settings.seed)
    collector = Collector(
        env, actor, frames_per_batch=settings.frames_per_batch, total_frames=settings.frames, replay_buffer=rb
    )
    for _ in collector:
        for _ in range(settings.frames_per_batch):
            update(rb.sample())
    collector.shutdown()
    after = offline.score(actor, dataset, settings.scored_episodes)
    print(f"fine-tuned: mean return {after:.0f} after {rb.write_count} online steps")
    return rb


def main(settings):
    with offline.open_dataset(settings) as dataset:
        return run(dataset, settings)


if __name__ == "__main__":
    main(tyro.cli(Settings))

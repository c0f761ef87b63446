"""A recurrent world model that keeps its latent states in the replay buffer, as Dreamer does.

    python examples/world_model.py

It predicts a pendulum's motion from its angle alone, so it must remember to know the speed. A slice is short,
and starts from the latent that an earlier update left in its first row. Meanwhile an actor process overwrites
the oldest rows, and a latent whose row has gone is dropped.
"""

import multiprocessing
from dataclasses import dataclass

import torch
import tyro
from torch import nn

from rlrs.collectors import Collector
from rlrs.data import (
    LazyTensorStorage,
    RateLimiter,
    SliceSampler,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
)
from rlrs.envs import GymEnv, InitTracker, StepCounter, TransformedEnv


@dataclass
class Settings:
    updates: int = 2000
    slices: int = 32
    slice_len: int = 8
    capacity: int = 2000
    episode_len: int = 50
    frames_per_update: int = 16
    """The actor and the learner wait for each other to keep to this."""
    latent_size: int = 32
    learning_rate: float = 3e-3
    seed: int = 0


class WorldModel(nn.Module):
    """``latent[t + 1] = GRU(latent[t], angle[t], action[t])``, from which it predicts the angle's change."""

    def __init__(self, latent_size):
        super().__init__()
        self.cell, self.head = nn.GRUCell(3, latent_size), nn.Linear(latent_size, 2)

    def forward(self, batch):
        """The loss of a batch ``[slices, time]``, and the latent before each of its steps."""
        angle, next_angle = batch["observation"][..., :2], batch["next", "observation"][..., :2]
        inputs = torch.cat([angle, batch["action"]], -1)
        latent, before, after = batch["latent"][:, 0], [], []
        for t in range(batch.shape[1]):
            if t:  # A new episode forgets the last. The latent in its first row is always zero.
                latent = latent * ~batch["is_init"][:, t]
            before.append(latent)
            latent = self.cell(inputs[:, t], latent)
            after.append(latent)
        loss = nn.functional.mse_loss(self.head(torch.stack(after, 1)), 10 * (next_angle - angle))
        return loss, torch.stack(before, 1).detach()


def make_buffer(settings):
    batch_size = settings.slices * settings.slice_len
    return TensorDictReplayBuffer(
        storage=LazyTensorStorage(settings.capacity),
        sampler=SliceSampler(slice_len=settings.slice_len, across_episodes=True, output_layout="batch_time"),
        writer=TensorDictRoundRobinWriter(track_generations=True),
        rate_limiter=RateLimiter(
            batch_size / settings.frames_per_update, min_size=batch_size, slack=batch_size
        ),
        batch_size=batch_size,
    )


def act(rb, settings):
    """Writes random steps, whose latents are not known yet, until it is ended."""
    torch.set_num_threads(1)
    torch.manual_seed(settings.seed)
    env = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(settings.episode_len))
    env.append_transform(InitTracker()).set_seed(settings.seed)
    for steps in Collector(env, None, frames_per_batch=settings.frames_per_update):
        rb.extend(steps.set("latent", torch.zeros(len(steps), settings.latent_size)))


def learn(rb, model, optimizer):
    """One update. Returns its loss, and what became of its latents."""
    batch = rb.sample(timeout=120)
    loss, latents = model(batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    # Only this field is written, and only to the rows that were drawn: not to new ones in their slots.
    later = batch[:, 1:]
    result = rb.update_if_present(
        index=later["index"], generation=later["index_generation"], patch={"latent": latents[:, 1:]}
    )
    return loss.item(), result


def train(rb, settings, context=multiprocessing.get_context("spawn")):  # noqa: B008
    torch.manual_seed(settings.seed)
    model = WorldModel(settings.latent_size)
    optimizer = torch.optim.Adam(model.parameters(), settings.learning_rate)
    actor = context.Process(target=act, args=(rb, settings), daemon=True)
    actor.start()
    losses, written, stale, period = [], 0, 0, max(settings.updates // 10, 1)
    try:
        for update in range(1, settings.updates + 1):
            loss, result = learn(rb, model, optimizer)
            losses.append(loss)
            written, stale = written + result.updated_count, stale + result.stale_count
            if update % period == 0:
                print(
                    f"update {update}: loss {sum(losses[-period:]) / period:.4f}, {rb.write_count} steps, "
                    f"{written} latents written back, {stale} dropped as stale",
                    flush=True,
                )
    finally:
        actor.kill()  # At any moment, this costs only the rows that it is writing.
        actor.join()
    return losses


if __name__ == "__main__":
    chosen = tyro.cli(Settings)
    train(make_buffer(chosen), chosen)

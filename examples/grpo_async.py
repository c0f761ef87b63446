"""Asynchronous GRPO on distilgpt2: a generating process, a queue of groups, and a limit on staleness.

The task and the model are those of ``grpo.py``. The generator writes each response with the number of its
group and the version of the weights that it used. The queue gives the learner each group once, whole, and
skips those that are more than ``max_staleness`` updates old. A generator that gets ahead waits for room.

    python examples/grpo_async.py --steps 100 --seed 0 --out runs/grpo

The mean reward of each batch goes to ``grpo_async.csv`` and ``grpo_async.png``. This needs
``rlrs[transformers,plot]``.
"""

import contextlib
import itertools
import signal
import time
from dataclasses import dataclass

import grpo
import torch
import torch.multiprocessing as mp
import tyro
from tensordict import lazy_stack
from torch.utils.data import DataLoader

from rlrs.data import LazyStackStorage, QueueSampler, TensorDictReplayBuffer
from rlrs.envs.llm import LLMEnv
from rlrs.objectives.llm import GRPOLoss, group_relative_advantage


@dataclass
class Settings(grpo.Settings):
    steps: int = 100
    """The number of updates."""
    max_staleness: int = 2
    """The most updates between generating a group and training on it."""


def generate(settings, queue, published, version, learner):
    """Write groups until the learner closes its end of the pipe, or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C goes to the learner, which stops this process.
    policy, weights = grpo.make_policy(settings, from_text=True)
    prompts = DataLoader(grpo.PROMPTS, settings.prompts, shuffle=True)
    env = LLMEnv(prompts, grpo.reward, repeats=settings.group)
    for first in itertools.count(0, settings.prompts):
        # A copy taken during an update may mix two versions. It goes by the older, which is read first.
        used = int(version)
        grpo.copy_weights(weights, published)
        steps = env.step(policy(env.reset()))
        steps["group"] = first + torch.arange(len(steps)) // settings.group
        steps["policy_version"] = torch.full(steps.shape, used)
        rows = lazy_stack([grpo.ragged_row(step, "group", "policy_version") for step in steps.unbind(0)])
        while not learner.poll():
            with contextlib.suppress(TimeoutError):  # Then nothing was written.
                queue.extend(rows, timeout=0.5)
                break
        else:
            return


@contextlib.contextmanager
def generating(*arguments):
    """Run ``generate`` in another process for as long as the block lasts."""
    context = mp.get_context("spawn")
    theirs, ours = context.Pipe(duplex=False)
    generator = context.Process(target=generate, args=(*arguments, theirs), name="generator", daemon=True)
    generator.start()
    try:
        yield generator
    finally:
        ours.close()
        generator.join(timeout=30)
        generator.kill()  # If it is stuck.


def next_batch(queue, generator):
    while generator.is_alive():
        with contextlib.suppress(TimeoutError):
            return queue.sample(layout="padded", wait=True, timeout=0.5)
    raise RuntimeError(f"The generator has died, with exit code {generator.exitcode}.")


def learn(settings):
    """Yield the step, the seconds so far and the batch, after each update."""
    size = settings.prompts * settings.group
    sampler = QueueSampler(group_key="group", group_size=settings.group, max_staleness=settings.max_staleness)
    queue = TensorDictReplayBuffer(storage=LazyStackStorage(2 * size), sampler=sampler, batch_size=size)
    policy, weights = grpo.make_policy(settings, from_text=False)
    loss, optimizer = GRPOLoss(policy, entropy_bonus=False), torch.optim.Adam(weights, settings.lr)
    published = [weight.detach().clone().share_memory_() for weight in weights]
    version = torch.tensor(0).share_memory_()
    with generating(settings, queue, published, version) as generator:
        start = time.monotonic()
        for step in range(1, settings.steps + 1):
            batch = next_batch(queue, generator)
            rewards = batch["reward"].reshape(settings.prompts, settings.group)
            batch["advantage"] = group_relative_advantage(rewards).flatten()
            grpo.update(loss, optimizer, weights, batch)
            grpo.copy_weights(published, weights)
            version.fill_(step)
            sampler.consumer_version = step
            yield step, round(time.monotonic() - start, 1), batch
    print(f"{queue.stats()['stale_count'] // settings.group} groups were skipped as too stale.")


if __name__ == "__main__":
    settings = tyro.cli(Settings)
    grpo.record(learn(settings), settings.out / "grpo_async")

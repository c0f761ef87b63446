"""Fine-tune distilgpt2 with GRPO to continue a sentence with as many numbers as it can.

An actor process draws groups of responses and writes them, each at its own length, into a shared table. The
learner samples padded batches and trains the model's last block. Each takes one core.

    python examples/grpo.py --steps 60 --seed 0 --out runs/grpo

The mean reward of each batch goes to ``grpo.csv`` and ``grpo.png``. This needs ``rlrs[transformers,plot]``.
"""

import csv
import re
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.multiprocessing as mp
import tyro
from matplotlib.figure import Figure
from tensordict import TensorDict, lazy_stack
from torch.utils.data import DataLoader
from transformers.utils.logging import disable_progress_bar

from rlrs.data import LazyStackStorage, RateLimiter, TensorDictReplayBuffer
from rlrs.envs.llm import LLMEnv
from rlrs.modules.llm import from_hf_transformers
from rlrs.objectives.llm import GRPOLoss, group_relative_advantage

MODEL = "distilbert/distilgpt2"
PROMPTS = [
    "The score was",
    "It costs",
    "She is about",
    "Page",
    "He was born in",
    "We waited for",
    "Top",
    "After",
]


@dataclass
class Settings:
    steps: int = 60
    """The number of updates."""
    seed: int = 0
    out: Path = Path("runs/grpo")
    """The folder for the curve."""
    prompts: int = 2
    """The number of prompts in a batch."""
    group: int = 8
    """The number of responses to each prompt."""
    tokens: int = 5
    """The most tokens in a response."""
    lr: float = 1e-3


def reward(prompt, response):
    """How many different numbers the response holds."""
    return len(set(re.findall(r"[0-9]+", response)))


def make_policy(settings, from_text):
    """The policy, and the parameters that are trained."""
    disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(settings.seed)
    # top_k=0 samples from the whole distribution. A full stop (13) ends a response, as the end of text does.
    sampling = {"max_new_tokens": settings.tokens, "do_sample": True, "top_k": 0, "eos_token_id": [50256, 13]}
    policy = from_hf_transformers(MODEL, from_text=from_text, kwargs=sampling)
    last_block = policy.requires_grad_(False).model.transformer.h[-1]
    return policy, list(last_block.requires_grad_().parameters())


@torch.no_grad()
def copy_weights(into, weights):
    for destination, weight in zip(into, weights, strict=True):
        destination.copy_(weight)


def ragged_row(step, *keys):
    """A step's prompt, response and reward, without padding, and its entries at ``keys``."""
    asked, answered = step["attention_mask"], step["attention_mask_response"]
    return TensorDict(
        tokens=step["tokens"][asked],
        tokens_response=step["tokens_response"][answered],
        log_probs=step["log_probs"][answered],
        reward=step["next", "reward"],
        **{key: step[key] for key in keys},
    )


def update(loss, optimizer, weights, batch):
    optimizer.zero_grad()
    loss(batch)["loss_objective"].backward()
    torch.nn.utils.clip_grad_norm_(weights, 1.0)
    optimizer.step()


def act(settings, table, published):
    policy, weights = make_policy(settings, from_text=True)
    env = LLMEnv(DataLoader(PROMPTS, settings.prompts, shuffle=True), reward, repeats=settings.group)
    while True:
        # A copy taken during an update may mix two versions. The stored log-probabilities are still its own.
        copy_weights(weights, published)
        steps = env.step(policy(env.reset()))
        rewards = steps["next", "reward"].reshape(settings.prompts, settings.group)
        steps["advantage"] = group_relative_advantage(rewards).flatten()
        table.extend(lazy_stack([ragged_row(step, "advantage") for step in steps.unbind(0)]), timeout=300)


def learn(settings):
    """Yield the step, the seconds so far and the batch, after each update."""
    size = settings.prompts * settings.group
    table = TensorDictReplayBuffer(
        storage=LazyStackStorage(2 * size),
        batch_size=size,
        rate_limiter=RateLimiter(samples_per_insert=1, min_size=size, slack=size // 2),
    )
    policy, weights = make_policy(settings, from_text=False)
    loss, optimizer = GRPOLoss(policy, entropy_bonus=False), torch.optim.Adam(weights, settings.lr)
    published = [weight.detach().clone().share_memory_() for weight in weights]
    actor = mp.get_context("spawn").Process(target=act, args=(settings, table, published), daemon=True)
    actor.start()
    start = time.monotonic()
    try:
        for step in range(1, settings.steps + 1):
            batch = table.sample(layout="padded", wait=True, timeout=300)
            update(loss, optimizer, weights, batch)
            copy_weights(published, weights)
            yield step, round(time.monotonic() - start, 1), batch
    finally:
        actor.terminate()
        actor.join()


def record(updates, path):
    """Print each update's mean reward, and write the curve to ``path`` as CSV and PNG."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rewards = []
    with open(path.with_suffix(".csv"), "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["step", "seconds", "mean_reward"])
        for step, seconds, batch in updates:
            mean = batch["reward"].mean().item()
            writer.writerow([step, seconds, mean])
            rewards.append(mean)
            print(f"step {step:4}  {seconds:6.1f} s  mean reward {mean:.2f}", flush=True)
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(rewards) + 1), rewards)
    axes.set(xlabel="update", ylabel="numbers in a response", title="GRPO on distilgpt2: mean reward")
    figure.savefig(path.with_suffix(".png"), dpi=120)


if __name__ == "__main__":
    settings = tyro.cli(Settings)
    record(learn(settings), settings.out / "grpo")

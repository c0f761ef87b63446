"""MAPPO learns VMAS's navigation task: three agents must each reach a goal without running into each other.

The agents share a policy that reads one agent's observation, and a critic that reads those of all three.
The program fails unless the return rises.

    python examples/mappo.py --seeds 0 1 2
"""

import argparse
import sys

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

import rlrs
from rlrs.collectors import Collector
from rlrs.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from rlrs.envs import ExplorationType, VmasEnv, set_exploration_type
from rlrs.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal
from rlrs.objectives import ClipPPOLoss

AGENTS, EPOCHS, MINIBATCHES = 3, 10, 10
# The return of an agent that reaches its goal is about 1.
LEAST_GAIN = 0.5


def of_agents(*names):
    return [("agents", name) for name in names]


def make_env(args, seed):
    options = {"n_agents": AGENTS, "shared_rew": False, "terminated_truncated": True}
    return VmasEnv("navigation", num_envs=args.envs, max_steps=args.steps, seed=seed, **options)


def mean_return(actor, args):
    """Of an agent, over the first episode of each of the same worlds."""
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        after = make_env(args, seed=1000).rollout(args.steps, actor, break_when_any_done=False)["next"]
    is_first = after["done"].cumsum(1) == after["done"]
    return (after["agents", "reward"].mean(-2) * is_first).sum(1).mean().item()


def train(seed, args):
    """The mean return before and after training."""
    torch.manual_seed(seed)
    inputs = make_env(args, seed).observation_spec["agents", "observation"].shape[-1]
    sizes = {"n_agents": AGENTS, "share_params": True, "num_cells": [64, 64]}
    body = nn.Sequential(MultiAgentMLP(inputs, 4, centralized=False, **sizes), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(body, of_agents("observation"), of_agents("loc", "scale")),
        in_keys=of_agents("loc", "scale"),
        out_keys=of_agents("action"),
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
    values = MultiAgentMLP(inputs, 1, centralized=True, **sizes)
    critic = TensorDictModule(values, of_agents("observation"), of_agents("state_value"))
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False, normalize_advantage=True)
    keys = {name: ("agents", name) for name in ("reward", "done", "terminated")}
    loss.set_keys(value=("agents", "state_value"), **keys)
    loss.make_value_estimator(gamma=0.99, lmbda=0.9)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3)

    @rlrs.capture
    def update(batch):
        terms = loss(batch)
        optimizer.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"]).backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
        optimizer.step()

    before, frames = mean_return(actor, args), args.envs * args.steps
    rb = TensorDictReplayBuffer(
        storage=LazyTensorStorage(frames),
        sampler=SamplerWithoutReplacement(),
        batch_size=frames // MINIBATCHES,
    )
    collector = Collector(
        make_env(args, seed), actor, frames_per_batch=frames, total_frames=frames * args.batches
    )
    for batch in collector:
        after = batch["next"]
        for flag in ("done", "terminated"):  # A world's end is that of each of its agents.
            after["agents", flag] = after[flag].unsqueeze(-2).expand_as(after["agents", "reward"])
        with torch.no_grad():
            rb.extend(loss.value_estimator(batch).reshape(-1))
        for _ in range(EPOCHS * MINIBATCHES):
            update(rb.sample())
    collector.shutdown()
    return before, mean_return(actor, args)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--batches", type=int, default=15)
    parser.add_argument("--envs", type=int, default=60, help="worlds that are simulated together")
    parser.add_argument("--steps", type=int, default=100, help="the length of an episode, and of a batch")
    args = parser.parse_args(argv)
    returns = []
    for seed in args.seeds:
        returns.append(train(seed, args))
        print(
            "seed {}: the return was {:.2f} before training, and is {:.2f} after".format(seed, *returns[-1])
        )
    return returns


if __name__ == "__main__":
    torch.set_num_threads(1)
    if any(after < before + LEAST_GAIN for before, after in main()):
        sys.exit(f"A return rose by less than {LEAST_GAIN}.")

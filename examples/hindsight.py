"""SAC with hindsight learns a reaching task from a sparse reward. Without hindsight it does not.

The tip of an arm must end an episode within 0.05 of a random target. The reward is 0 there and -1 everywhere
else, and an arm that moves at random almost never sees a 0. Hindsight replays its steps as if it had wanted
to go where it went.

    python examples/hindsight.py --seeds 0 1 2
    python examples/hindsight.py --seeds 0 1 2 --no-hindsight
"""

import argparse

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn

import rlrs
from rlrs.collectors import Collector
from rlrs.data import (
    Bounded,
    Composite,
    HERReplayBuffer,
    LazyTensorStorage,
    TensorDictReplayBuffer,
    Unbounded,
)
from rlrs.envs import EnvBase, ExplorationType, StepCounter, TransformedEnv, set_exploration_type
from rlrs.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from rlrs.objectives import SACLoss, SoftUpdate

JOINTS, STEPS, ENVS, TOLERANCE = 3, 20, 8, 0.05
SEEN = ["observation", "achieved_goal", "desired_goal"]


def sparse_reward(achieved, desired):
    return -((achieved - desired).norm(dim=-1, keepdim=True) > TOLERANCE).float()


def tip(angles):
    """Where the arm ends. It turns on its base, and its two links bend in the upright plane."""
    turn, shoulder, elbow = angles.unbind(-1)
    forearm = shoulder + elbow + 1.5
    out, up = (shoulder.sin() + forearm.sin()) / 2, (shoulder.cos() + forearm.cos()) / 2
    return torch.stack([out * turn.cos(), out * turn.sin(), up], -1)


class Reach(EnvBase):
    """A batch of arms. An action turns each joint by up to 0.2 radians, within a radian of its rest."""

    def __init__(self, count):
        super().__init__(batch_size=[count])
        self.observation_spec = Composite({key: Unbounded((count, 3)) for key in SEEN}, shape=[count])
        self.action_spec = Bounded(-1, 1, (count, JOINTS))
        self.reward_spec = Unbounded((count, 1))

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _observe(self, angles, goal):
        return TensorDict(dict(zip(SEEN, (angles, tip(angles), goal), strict=True)), self.batch_size)

    def _reset(self, tensordict=None):
        start, target = torch.rand(2, *self.batch_size, JOINTS) * 2 - 1
        return self._observe(start, tip(target))

    def _step(self, tensordict):
        angles = (tensordict["observation"] + 0.2 * tensordict["action"]).clamp(-1, 1)
        after = self._observe(angles, tensordict["desired_goal"])
        after["reward"] = sparse_reward(after["achieved_goal"], after["desired_goal"])
        after["done"] = torch.zeros(*self.batch_size, 1, dtype=torch.bool)
        return after


def success_rate(actor, episodes=500):
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        last = Reach(episodes).rollout(STEPS, actor)[:, -1]
    return (last["next", "reward"] == 0).float().mean().item()


def train(seed, frames, hindsight):
    """The share of episodes that the trained policy ends at their target."""
    torch.manual_seed(seed)
    env = TransformedEnv(Reach(ENVS), StepCounter(STEPS))
    sizes = {"num_cells": [64, 64], "activation_class": nn.ReLU}
    body = TensorDictSequential(
        TensorDictModule(MLP(9, 2 * JOINTS, **sizes), SEEN, ["parameters"]),
        TensorDictModule(NormalParamExtractor(), ["parameters"], ["loc", "scale"]),
    )
    actor = ProbabilisticActor(
        body,
        in_keys=["loc", "scale"],
        spec=env.action_spec_unbatched,
        distribution_class=TanhNormal,
        default_interaction_type=InteractionType.RANDOM,
    )
    critics = [ValueOperator(MLP(9 + JOINTS, 1, **sizes), in_keys=[*SEEN, "action"]) for _ in range(2)]
    loss = SACLoss(actor, critics, loss_function="l2", alpha_init=0.05)
    loss.make_value_estimator(gamma=0.9)
    optimizer, updater = torch.optim.Adam(loss.parameters(), 3e-3, fused=True), SoftUpdate(loss, tau=0.05)

    @rlrs.capture
    def update(batch):
        terms = loss(batch)
        optimizer.zero_grad()
        (terms["loss_qvalue"] + terms["loss_actor"] + terms["loss_alpha"]).backward()
        optimizer.step()
        updater.step()

    storage = LazyTensorStorage(frames, ndim=2)
    if hindsight:
        rb = HERReplayBuffer(
            lambda steps: sparse_reward(steps["next", "achieved_goal"], steps["desired_goal"]),
            achieved_goal_key=("next", "achieved_goal"),
            storage=storage,
            batch_size=256,
        )
    else:
        rb = TensorDictReplayBuffer(storage=storage, batch_size=256)

    collector = Collector(env, actor, frames_per_batch=ENVS * STEPS, total_frames=frames)
    for count, episodes in enumerate(collector, 1):
        rb.extend(episodes)
        for _ in range(episodes.numel() // 2):
            update(rb.sample())
        if count % 20 == 0:
            print(f"seed {seed}, {rb.write_count:,} frames: {success_rate(actor):.0%} reach the target")
    collector.shutdown()
    return success_rate(actor)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--frames", type=int, default=16_000)
    parser.add_argument("--hindsight", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args(argv)
    rates = [train(seed, args.frames, args.hindsight) for seed in args.seeds]
    print(f"Success {'with' if args.hindsight else 'without'} hindsight:", *(f"{rate:.0%}" for rate in rates))
    return rates


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()

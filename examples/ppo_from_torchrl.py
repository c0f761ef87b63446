"""PPO on CartPole, written as a TorchRL script. Only the imports name rlrs.

Run it with ``python examples/ppo_from_torchrl.py``; ``--help`` lists the options.
"""

import argparse

import torch
from tensordict.nn import TensorDictModule
from torch import nn

from rlrs.collectors import Collector
from rlrs.data.replay_buffers import ReplayBuffer
from rlrs.data.replay_buffers.samplers import SamplerWithoutReplacement
from rlrs.data.replay_buffers.storages import LazyTensorStorage
from rlrs.data.tensor_specs import Composite
from rlrs.envs import Compose, DoubleToFloat, ObservationNorm, RewardSum, StepCounter, TransformedEnv
from rlrs.envs.libs.gym import GymEnv
from rlrs.envs.utils import ExplorationType, check_env_specs, set_exploration_type
from rlrs.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from rlrs.objectives.ppo import ClipPPOLoss
from rlrs.objectives.value.advantages import GAE
from rlrs.record.loggers.csv import CSVLogger


def make_env(name, norm):
    env = TransformedEnv(GymEnv(name, device="cpu"), Compose(norm, DoubleToFloat(), StepCounter()))
    env.append_transform(RewardSum())
    return env


def make_networks(env):
    inputs = env.observation_spec["observation"].shape[-1]
    sizes = {"in_features": inputs, "num_cells": [64, 64], "activation_class": nn.Tanh}
    logits, value = MLP(out_features=env.action_spec.space.n, **sizes), MLP(out_features=1, **sizes)
    for layer in (*logits.modules(), *value.modules()):
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, 1.0)
            layer.bias.data.zero_()
    actor = ProbabilisticActor(
        module=TensorDictModule(logits, in_keys=["observation"], out_keys=["logits"]),
        spec=Composite(action=env.action_spec),
        in_keys=["logits"],
        distribution_class=OneHotCategorical,
        return_log_prob=True,
        default_interaction_type=ExplorationType.RANDOM,
    )
    return actor, ValueOperator(value, in_keys=["observation"])


def main(args):
    torch.manual_seed(args.seed)
    logger = CSVLogger(exp_name="ppo", log_dir=args.logs)

    env = make_env(args.env, ObservationNorm(in_keys=["observation"], standard_normal=True))
    env.set_seed(args.seed)
    env.transform[0].init_stats(num_iter=200, reduce_dim=0, cat_dim=0)
    check_env_specs(env)
    eval_env = make_env(args.env, env.transform[0].clone())
    actor, critic = make_networks(env)

    collector = Collector(
        env,
        actor,
        frames_per_batch=args.frames_per_batch,
        total_frames=args.frames,
        split_trajs=False,
        device="cpu",
        max_frames_per_traj=-1,
    )
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(max_size=args.frames_per_batch),
        sampler=SamplerWithoutReplacement(),
        batch_size=args.batch_size,
    )
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=False, device="cpu")
    loss_module = ClipPPOLoss(
        actor_network=actor,
        critic_network=critic,
        clip_epsilon=0.2,
        entropy_bonus=True,
        entropy_coeff=0.01,
        critic_coeff=0.5,
        loss_critic_type="smooth_l1",
        normalize_advantage=True,
    )
    optimizer = torch.optim.Adam(loss_module.parameters(), lr=1e-3, eps=1e-5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(collector))

    frames = 0
    for iteration, data in enumerate(collector):
        frames += data.numel()
        history = []
        for _ in range(args.epochs):
            with torch.no_grad():
                advantage(data)
            buffer.extend(data.reshape(-1))
            for batch in buffer:
                losses = loss_module(batch)
                (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
                nn.utils.clip_grad_norm_(loss_module.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                history.append(losses.detach().select("loss_objective", "loss_critic", "kl_approx"))
        scheduler.step()
        loss_module.clip_epsilon.copy_(0.2 * (1 - 0.5 * frames / args.frames))
        collector.update_policy_weights_()

        for name, values in torch.stack(history).items():
            logger.log_scalar(f"train/{name}", values.mean().item(), step=frames)
        returns = data["next", "episode_reward"][data["next", "done"]]
        if len(returns):
            logger.log_scalar("train/reward", returns.mean().item(), step=frames)
        if iteration % 5 == 4 or frames >= args.frames:
            with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
                reward = eval_env.rollout(500, actor)["next", "reward"].sum().item()
            logger.log_scalar("eval/reward", reward, step=frames)
            print(f"{frames} frames: return {reward:.1f}")

    collector.shutdown()
    eval_env.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--frames", type=int, default=50_000)
    parser.add_argument("--frames-per-batch", type=int, default=1_000)
    parser.add_argument("--batch-size", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", default="runs", help="the folder for the CSV files")
    main(parser.parse_args())

"""SAC on Pendulum, written as a TorchRL script. Only the imports name rlrs.

Run it with ``python examples/sac_from_torchrl.py``; ``--help`` lists the options.
"""

import argparse
import functools

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule
from tensordict.nn.distributions import NormalParamExtractor
from torch import nn, optim

from rlrs._utils import compile_with_warmup, get_available_device, timeit
from rlrs._utils import logger as console
from rlrs.collectors import Collector
from rlrs.data import TensorDictPrioritizedReplayBuffer
from rlrs.data.replay_buffers.storages import LazyMemmapStorage
from rlrs.envs import Compose, DoubleToFloat, EnvCreator, ParallelEnv, TransformedEnv
from rlrs.envs.libs.gym import GymEnv, set_gym_backend
from rlrs.envs.transforms import InitTracker, RewardSum, StepCounter
from rlrs.envs.utils import ExplorationType, set_exploration_type
from rlrs.modules import MLP, ProbabilisticActor, ValueOperator
from rlrs.modules.distributions import TanhNormal
from rlrs.objectives import SoftUpdate, group_optimizers
from rlrs.objectives.sac import SACLoss
from rlrs.record.loggers import generate_exp_name, get_logger

EPISODE_STEPS = 200


def make_simulator(name):
    with set_gym_backend("gymnasium"):
        return GymEnv(name, device="cpu", from_pixels=False, pixels_only=False)


def make_envs(args):
    maker = EnvCreator(functools.partial(make_simulator, args.env))
    transforms = Compose(InitTracker(), StepCounter(EPISODE_STEPS), DoubleToFloat(), RewardSum())
    train_env = TransformedEnv(ParallelEnv(args.envs, maker, serial_for_single=True), transforms)
    train_env.set_seed(args.seed)
    eval_env = TransformedEnv(ParallelEnv(1, maker, serial_for_single=True), train_env.transform.clone())
    return train_env, eval_env


def make_networks(env, device):
    spec = env.action_spec_unbatched.to(device)
    sizes = {"num_cells": [256, 256], "activation_class": nn.ReLU, "device": device}
    body = nn.Sequential(
        MLP(out_features=2 * spec.shape[-1], **sizes),
        NormalParamExtractor(scale_mapping="biased_softplus_1.0", scale_lb=0.1),
    )
    actor = ProbabilisticActor(
        module=TensorDictModule(body, in_keys=["observation"], out_keys=["loc", "scale"]),
        spec=spec,
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high, "tanh_loc": False},
        default_interaction_type=InteractionType.RANDOM,
        return_log_prob=False,
    )
    critic = ValueOperator(module=MLP(out_features=1, **sizes), in_keys=["action", "observation"])
    # The first layers are lazy: one call gives them their sizes.
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        critic(actor(env.fake_tensordict().to(device)))
    return actor, critic


def main(args):
    device = get_available_device()
    torch.manual_seed(args.seed)
    logger = get_logger("csv", logger_name=args.logs, experiment_name=generate_exp_name("SAC", args.env))
    logger.log_hparams(vars(args))

    train_env, eval_env = make_envs(args)
    actor, critic = make_networks(train_env, device)
    loss_module = SACLoss(
        actor_network=actor,
        qvalue_network=critic,
        num_qvalue_nets=2,
        loss_function="l2",
        delay_actor=False,
        delay_qvalue=True,
        alpha_init=1.0,
    )
    loss_module.make_value_estimator(gamma=0.99)
    target_updater = SoftUpdate(loss_module, eps=0.995)
    optimizer = group_optimizers(
        optim.Adam(loss_module.actor_network_params.flatten_keys().values(), lr=1e-3),
        optim.Adam(loss_module.qvalue_network_params.flatten_keys().values(), lr=1e-3),
        optim.Adam([loss_module.log_alpha], lr=1e-3),
    )

    collector = Collector(
        train_env,
        actor,
        frames_per_batch=args.frames_per_batch,
        total_frames=args.frames,
        init_random_frames=args.frames // 10,
        policy_device=device,
    )
    collector.set_seed(args.seed)
    replay_buffer = TensorDictPrioritizedReplayBuffer(
        alpha=0.7,
        beta=0.5,
        storage=LazyMemmapStorage(args.frames, device="cpu"),
        batch_size=256,
        pin_memory=False,
        prefetch=3,
    )
    replay_buffer.append_transform(lambda batch: batch.to(device))

    def update(batch):
        losses = loss_module(batch)
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        target_updater.step()
        return losses.detach()

    if args.compile:
        update = compile_with_warmup(update, warmup=1)

    frames, batches = 0, iter(collector)
    for iteration in range(len(collector)):
        with timeit("collect"):
            data = next(batches).reshape(-1)
        collector.update_policy_weights_()
        replay_buffer.extend(data.cpu())
        frames += data.numel()

        metrics = {}
        if frames >= collector.init_random_frames:
            with timeit("train"):
                history = TensorDict(batch_size=[args.updates])
                for step in range(args.updates):
                    batch = replay_buffer.sample()
                    history[step] = update(batch).select("loss_actor", "loss_qvalue", "alpha", "entropy")
                    replay_buffer.update_tensordict_priority(batch)
            metrics |= {f"train/{name}": values.mean().item() for name, values in history.items()}
        ended = data["next", "done"]
        if ended.any():
            metrics["train/reward"] = data["next", "episode_reward"][ended].mean().item()
            metrics["train/episode_length"] = data["next", "step_count"][ended].float().mean().item()
        if iteration % 20 == 19 or frames >= args.frames:
            with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad(), timeit("eval"):
                episode = eval_env.rollout(
                    EPISODE_STEPS, actor, auto_cast_to_device=True, break_when_any_done=True
                )
            metrics["eval/reward"] = episode["next", "reward"].sum(-2).mean().item()
            console.info("%d frames: return %.1f", frames, metrics["eval/reward"])
        for name, value in (metrics | timeit.todict(prefix="time")).items():
            logger.log_scalar(name, value, step=frames)

    collector.shutdown()
    for env in (train_env, eval_env):
        if not env.is_closed:
            env.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Pendulum-v1")
    parser.add_argument("--envs", type=int, default=1, help="environments; more than one run in processes")
    parser.add_argument("--frames", type=int, default=10_000)
    parser.add_argument("--frames-per-batch", type=int, default=100)
    parser.add_argument("--updates", type=int, default=100, help="gradient steps after each batch")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", default="runs", help="the folder for the CSV files")
    parser.add_argument("--compile", action="store_true")
    main(parser.parse_args())

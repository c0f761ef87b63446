"""A whole DQN run on CartPole-v1: one script, in which only the imported package differs."""

import functools
import importlib

import torch
from tensordict.nn import TensorDictSequential

FRAMES = 4_000
RANDOM_FRAMES = 1_000
FRAMES_PER_BATCH = 40
UPDATES_PER_BATCH = 10
BATCH_SIZE = 128


def train(package):
    """The DQN recipe's networks, sampler and replay ratio, with one-step targets and no evaluation."""
    collectors, data, envs, modules, objectives = (
        importlib.import_module(f"{package}.{name}")
        for name in ("collectors", "data", "envs", "modules", "objectives")
    )
    torch.manual_seed(0)
    env = envs.GymEnv("CartPole-v1", categorical_action_encoding=True)
    env.set_seed(0)
    network = modules.MLP(4, 2, num_cells=[128, 128], activation_class=torch.nn.ReLU)
    policy = modules.QValueActor(network, spec=env.action_spec)
    greedy = modules.EGreedyModule(env.action_spec, eps_end=0.04, annealing_num_steps=FRAMES)
    loss = objectives.DQNLoss(policy, loss_function="smooth_l1", double_dqn=True, action_space="categorical")
    loss.make_value_estimator(gamma=0.99)
    updater = objectives.HardUpdate(loss, value_network_update_interval=25)
    optimizer = torch.optim.Adam(loss.parameters(), 2e-3, fused=True)
    buffer = data.TensorDictPrioritizedReplayBuffer(
        alpha=0.5, beta=0.4, storage=data.LazyTensorStorage(100_000), batch_size=BATCH_SIZE
    )
    collector = collectors.Collector(
        env, TensorDictSequential(policy, greedy), frames_per_batch=FRAMES_PER_BATCH, total_frames=FRAMES
    )
    updates = 0
    for steps in collector:
        buffer.extend(steps)
        greedy.step(FRAMES_PER_BATCH)
        for _ in range(UPDATES_PER_BATCH if len(buffer) > RANDOM_FRAMES else 0):
            batch = buffer.sample()
            optimizer.zero_grad()
            loss(batch)["loss"].backward()
            optimizer.step()
            updater.step()
            buffer.update_tensordict_priority(batch)
            updates += 1
    collector.shutdown()
    assert len(buffer) == FRAMES
    assert updates == (FRAMES - RANDOM_FRAMES) // FRAMES_PER_BATCH * UPDATES_PER_BATCH


def test_dqn_on_cartpole(race):
    calls = {"rlrs": functools.partial(train, "rlrs"), "TorchRL": functools.partial(train, "torchrl")}
    race(
        "a DQN script on CartPole-v1 with only its import changed, a frame",
        calls,
        targets={"TorchRL": 2},
        per=FRAMES,
        rounds=7,
    )

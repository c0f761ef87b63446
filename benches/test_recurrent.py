"""Recurrent modules beside TorchRL's: sequences, collecting, and a whole update, eager and captured."""

import importlib

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

import rlrs

LIBRARIES = ("rlrs", "torchrl")
WIDTH = 64


def parts(library, *names):
    return [importlib.import_module(f"{library}.{name}") for name in names]


def q_network(library, kind):
    (modules,) = parts(library, "modules")
    torch.manual_seed(0)
    return TensorDictSequential(
        getattr(modules, kind)(4, WIDTH, in_key="observation", out_key="features"),
        TensorDictModule(torch.nn.Linear(WIDTH, 2), ["features"], ["action_value"]),
        modules.QValueModule(action_space="one_hot"),
    )


def collector(library, network):
    envs, collectors = parts(library, "envs", "collectors")
    transforms = envs.Compose(envs.InitTracker(), network[0].make_tensordict_primer())
    env = envs.TransformedEnv(envs.GymEnv("CartPole-v1"), transforms)
    env.set_seed(0)
    return collectors.Collector(env, network, frames_per_batch=512, total_frames=-1)


@pytest.mark.parametrize("kind", ["LSTMModule", "GRUModule"])
@pytest.mark.parametrize("resets", [0, 0.03])
def test_sequences(race, kind, resets):
    torch.manual_seed(0)
    steps = TensorDict(
        observation=torch.randn(32, 64, 4), is_init=torch.rand(32, 64, 1) < resets, batch_size=[32, 64]
    )

    def contestant(library):
        module, mode = q_network(library, kind)[0], parts(library, "modules")[0].set_recurrent_mode(True)
        return mode(lambda: module(steps.copy())["features"].sum().backward())

    label = f"{kind}, forward and backward over 32 x 64 steps, {'with' if resets else 'no'} resets"
    race(label, {library: contestant(library) for library in LIBRARIES}, {"torchrl": 1})


@pytest.mark.parametrize("kind", ["LSTMModule", "GRUModule"])
def test_collecting(race, kind):
    batches = {library: iter(collector(library, q_network(library, kind))) for library in LIBRARIES}
    contestants = {library: each.__next__ for library, each in batches.items()}
    race(f"{kind}, a collected step of CartPole", contestants, {"torchrl": 1}, per=512)


@pytest.mark.parametrize("kind", ["LSTMModule", "GRUModule"])
@pytest.mark.parametrize("captured", [False, True])
def test_dqn_update(race, kind, captured):
    batch = collector("rlrs", q_network("rlrs", kind)).next().reshape(16, 32)

    def contestant(library):
        (objectives,) = parts(library, "objectives")
        loss = objectives.DQNLoss(q_network(library, kind), action_space="one_hot")
        updater, optimizer = objectives.SoftUpdate(loss, tau=0.01), torch.optim.Adam(loss.parameters())

        def update(steps):
            optimizer.zero_grad()
            loss(steps)["loss"].backward()
            optimizer.step()
            updater.step()

        if captured and library == "rlrs":
            update = rlrs.capture(update, strict=True)
            for _ in range(40):
                update(batch.copy())
        return lambda: update(batch.copy())

    label = f"{kind}, a DQN update on 16 x 32 steps, {'captured' if captured else 'eager'}"
    race(label, {library: contestant(library) for library in LIBRARIES}, {"torchrl": 1})

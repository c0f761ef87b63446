"""Collectors with 100 frames a batch, per frame: with a network for a policy, and with random actions."""

import contextlib
import functools
import importlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from simulators import Bare, make_env, run_bare, start_bare
from tensordict.nn import TensorDictModule, TensorDictSequential

BATCH = 100
FRAMES = 20 * BATCH
PONG = "ALE/Pong-v5"
KINDS = {
    "Collector": "one process",
    "MultiSyncCollector": "2 synchronous",
    "MultiAsyncCollector": "2 asynchronous",
}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def collecting(stack, package, kind, name, counted, make_policy=None, **options):
    """A function that collects more frames, by default FRAMES."""
    make = functools.partial(make_env, package, name, counted)
    build = getattr(importlib.import_module(f"{package}.collectors"), kind)
    policy = make_policy and make_policy(importlib.import_module(f"{package}.modules"), make().action_spec)
    collector = build(
        make if kind == "Collector" else [make, make], policy, frames_per_batch=BATCH, **options
    )
    stack.callback(collector.shutdown)
    batches = iter(collector)

    def run(frames=FRAMES):
        for _ in range(frames // BATCH):
            next(batches)

    return run


def bare(stack, kind, name, counted):
    """A function that takes FRAMES bare steps, in as many processes as the collector has."""
    if kind == "Collector":
        return functools.partial(Bare(name, counted).run, FRAMES)
    spawn = multiprocessing.get_context("spawn")
    pools = [
        stack.enter_context(ProcessPoolExecutor(1, spawn, start_bare, (name, counted))) for _ in range(2)
    ]
    return lambda: [future.result() for future in [pool.submit(run_bare, FRAMES // 2) for pool in pools]]


def greedy(modules, spec):
    network = modules.MLP(4, 2, num_cells=[120, 84], activation_class=torch.nn.ReLU)
    return TensorDictSequential(
        modules.QValueActor(network, spec=spec), modules.EGreedyModule(spec, 0.1, 0.1)
    )


def gaussian(modules, spec):
    network = torch.nn.Sequential(modules.MLP(3, 2, num_cells=[64, 64]), modules.NormalParamExtractor())
    return modules.ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=spec,
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        return_log_prob=True,
    )


@pytest.mark.parametrize(
    ("name", "policy", "label"),
    [
        ("CartPole-v1", greedy, "ε-greedy Q-network (120, 84)"),
        ("Pendulum-v1", gaussian, "TanhNormal actor (64, 64) with log-probability"),
    ],
    ids=["CartPole", "Pendulum"],
)
def test_network(race, stack, name, policy, label):
    arguments = ("Collector", name, False)
    calls = {
        "rlrs": collecting(stack, "rlrs", *arguments, policy),
        "TorchRL": collecting(stack, "torchrl", *arguments, policy),
        "bare": bare(stack, *arguments),
    }
    race(f"Collector, {name}, {label}, a frame", calls, targets={"TorchRL": 15}, per=FRAMES, rounds=9)


def test_cartpole(race, stack):
    arguments = ("Collector", "CartPole-v1", False)
    calls = {
        "rlrs": collecting(stack, "rlrs", *arguments),
        "TorchRL": collecting(stack, "torchrl", *arguments),
        "bare": bare(stack, *arguments),
    }
    race(
        "Collector, CartPole-v1, random actions, a frame", calls, targets={"TorchRL": 8}, per=FRAMES, rounds=7
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "targets"),
    [("cheetah", {"TorchRL": 4}), (PONG, {"TorchRL": 1.25, "bare": 0.85})],
    ids=["cheetah", "Pong"],
)
def test_short_episodes(race, stack, kind, name, targets):
    arguments = (kind, name, True)
    calls = {
        "rlrs": collecting(stack, "rlrs", *arguments),
        "TorchRL": collecting(stack, "torchrl", *arguments),
        "bare": bare(stack, *arguments),
    }

    def steady(contestant):
        """Asynchronous workers collect ahead: let the last contestant's stop, and use up this one's lead."""
        if kind == "MultiAsyncCollector":
            time.sleep(0.5)
            if contestant != "bare":
                calls[contestant](6 * BATCH)

    label = f"collect {name} with StepCounter(50), {KINDS[kind]}, a frame"
    race(label, calls, targets=targets, per=FRAMES, rounds=9, before=steady)

"""Rollouts with a random policy, per step of the batch; and step_mdp."""

import functools
import importlib
import itertools

import pytest
import torch
from simulators import Bare, make_env
from tensordict import TensorDict

STEPS = 1000
PACKAGES = {"rlrs": "rlrs", "TorchRL": "torchrl"}


@pytest.mark.parametrize("kind", ["plain", "transformed", "SerialEnv", "ParallelEnv"])
def test_cheetah_rollout(race, kind):
    count, envs = 3 if kind.endswith("Env") else 1, {}
    for name, package in PACKAGES.items():
        make = functools.partial(make_env, package, "cheetah", kind == "transformed")
        envs[name] = (
            make() if count == 1 else getattr(importlib.import_module(f"{package}.envs"), kind)(3, make)
        )
    calls = {
        name: functools.partial(env.rollout, STEPS, break_when_any_done=False) for name, env in envs.items()
    }
    if kind != "ParallelEnv":
        calls["bare"] = functools.partial(Bare("cheetah", kind == "transformed").run, STEPS * count)
    label = f"{kind}(3)" if count > 1 else kind
    try:
        race(f"cheetah rollout, {label}, a step", calls, targets={"TorchRL": 5}, per=STEPS, rounds=7)
    finally:
        for env in envs.values():
            env.close(raise_if_closed=False)


def step_mdp_cases():
    """A step, flat and with its keys in a group, under each combination of the four flags."""
    flags = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")
    for group, values in itertools.product([(), ("data",)], itertools.product((False, True), repeat=4)):
        root = {(*group, name): torch.zeros(1) for name in ("obs", "action", "reward", "done", "other")}
        after = {("next", *group, name): torch.zeros(1) for name in ("obs", "reward", "done")}
        keys = {f"{name}_keys": (*group, name) if group else name for name in ("reward", "done", "action")}
        yield TensorDict({**root, **after}), {**dict(zip(flags, values, strict=True)), **keys}


def test_step_mdp(race):
    cases = list(step_mdp_cases())

    def run(step_mdp):
        for step, options in cases:
            step_mdp(step, **options)

    calls = {
        name: functools.partial(run, importlib.import_module(f"{package}.envs").step_mdp)
        for name, package in PACKAGES.items()
    }
    race("step_mdp, mean of 32 combinations", calls, targets={"TorchRL": 1.5}, per=len(cases))

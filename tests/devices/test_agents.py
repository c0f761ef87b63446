"""Groups of agents: on the device their environments give the CPU's steps."""

import pytest
import torch

from tests.devices.device import CPU, DEVICE
from tests.devices.twins import assert_same


def steps_of(env, action):
    def policy(tensordict):
        return tensordict.set(env.action_key, action(tensordict))

    return env.rollout(5, policy, break_when_any_done=False)


def test_pettingzoo_delivers_to_the_device():
    pytest.importorskip("pettingzoo")
    from tests.envs.test_pettingzoo import relay

    def allowed(tensordict):
        return tensordict["runner", "action_mask"].long().argmax(-1)

    assert_same(*(steps_of(relay(device=device, return_state=True), allowed) for device in (DEVICE, CPU)))


def test_vmas_runs_on_the_device():
    pytest.importorskip("vmas")
    from tests.envs.test_vmas import race

    def push(tensordict):
        return torch.full_like(tensordict["agents", "observation", "position"], 0.5)

    assert_same(*(steps_of(race(device=device), push) for device in (DEVICE, CPU)))

"""Recurrent modules, their state in an environment, and their sequences in a loss."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential

from rlrs import modules
from rlrs.envs import BurnInTransform, InitTracker, RandomCropTensorDict
from rlrs.modules import get_primers_from_module
from rlrs.objectives import DQNLoss
from rlrs.objectives.value import GAE
from tests.devices.device import CPU, DEVICE, assert_on, syncs
from tests.devices.twins import assert_same, gradients
from tests.devices.worlds import MaskedFleet, assert_matches, run
from tests.recurrent.plain import KINDS, collected, core, critic, q_network


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_primer", [False, True])
def test_acting_equals_the_cpus_and_waits_no_more_for_more_steps(kind, has_primer):
    torch.manual_seed(0)
    policy = TensorDictSequential(
        core(kind, inputs=3), TensorDictModule(torch.nn.Linear(5, 1), ["features"], ["action"])
    )
    results, waits = [], []
    for device, steps in ((CPU, 7), (DEVICE, 7), (DEVICE, 3)):
        env, moved = MaskedFleet(device).append_transform(InitTracker()), copy.deepcopy(policy).to(device)
        env = env.append_transform(get_primers_from_module(policy)) if has_primer else env
        with syncs() as found:
            results.append(run(env, moved, steps))
        waits.append(len(found))
    assert_matches(results[1], results[0])
    assert waits[1] <= waits[2]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("python_based", [False, True])
def test_burn_in_losses_and_estimates_equal_the_cpus(kind, python_based):
    torch.manual_seed(0)
    networks = [make(kind, python_based=python_based) for make in (q_network, critic)]
    steps, results = collected(networks[0], 6, 2), []
    for device in (CPU, DEVICE):
        network, value = (copy.deepcopy(each).to(device) for each in networks)
        loss, batch = DQNLoss(network, delay_value=False), steps.to(device)
        with syncs() as found:
            batch = BurnInTransform(network, 2)(batch)
            loss(batch)["loss"].backward()
        assert len(found) <= (0 if python_based else 3)
        results.append([GAE(gamma=0.9, lmbda=0.9, value_network=value)(batch), gradients(network)])
    assert_same(results[1], results[0])
    assert_on(RandomCropTensorDict(2)(batch))


@pytest.mark.parametrize("kind", [modules.LSTMCell, modules.GRUCell, modules.LSTM, modules.GRU])
def test_layers_made_on_the_device_equal_the_cpus(kind):
    ours, theirs, x = kind(3, 4), kind(3, 4, device=DEVICE), torch.randn(2, 5, 3)
    theirs.load_state_dict(ours.state_dict())
    assert_same(theirs(x.to(DEVICE)), ours(x))

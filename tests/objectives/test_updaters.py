"""Target updates, and grouped optimizers."""

import copy
import warnings

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn.utils import parameters_to_vector

from rlrs.modules import MLP
from rlrs.objectives import DQNLoss, HardUpdate, LossModule, SoftUpdate, group_optimizers
from tests.capture.twins import CALLS, replayed, snapshot

from .algorithms import WITH_TARGETS, make_batch, make_loss, nudge, total


def vectors(loss):
    """All target parameters as one vector, and their online twins as another."""
    names = [name for name, _ in loss.named_children() if name.startswith("target_")]
    return [
        torch.cat([parameters_to_vector(getattr(loss, name[start:]).parameters()) for name in names]).detach()
        for start in (0, len("target_"))
    ]


@pytest.mark.parametrize("name", WITH_TARGETS)
@pytest.mark.parametrize("rate", [{"eps": 0.75}, {"tau": 0.25}])
def test_soft_update_is_a_moving_average(name, rate):
    loss = make_loss(name, trunk="shared")
    updater = SoftUpdate(loss, **rate)
    for _ in range(2):
        nudge(loss.parameters())
        target, online = vectors(loss)
        updater.step()
        torch.testing.assert_close(vectors(loss), [0.75 * target + 0.25 * online, online])


def test_the_target_of_a_borrowed_trunk_follows_the_actor():
    loss = make_loss("sac", trunk="shared", separate_losses=True)
    updater = SoftUpdate(loss, tau=0.25)
    online, target = loss.actor_network[0].module[0].bias, loss.target_qvalue_network[1][0].module[0].bias
    expected = target + 0.25
    online.data += 1
    updater.step()
    torch.testing.assert_close(target, expected)


def test_hard_update_copies_on_every_nth_step_and_resumes():
    loss = make_loss("td3")
    updater, copied = HardUpdate(loss, value_network_update_interval=3), []
    for step in range(7):
        if step == 4:
            state, updater = updater.state_dict(), HardUpdate(loss, value_network_update_interval=3)
            updater.load_state_dict(state)
        nudge(loss.parameters())
        updater.step()
        copied.append(torch.equal(*vectors(loss)))
    assert copied == [False, False, True, False, False, True, False]


def test_making_an_updater_resets_the_targets():
    loss = make_loss("ddpg")
    nudge(loss.parameters())
    SoftUpdate(loss, tau=0.1)
    assert torch.equal(*vectors(loss))


def test_updates_continue_after_loading_by_assignment():
    loss, other = make_loss("dqn"), make_loss("dqn")
    updater = HardUpdate(loss, value_network_update_interval=1)
    nudge(other.parameters())
    loss.load_state_dict(other.state_dict(), assign=True)
    assert not torch.equal(*vectors(loss))
    updater.step()
    assert torch.equal(*vectors(loss))


@pytest.mark.parametrize("name", ["dqn", "ddpg", "sac", "td3"])
@pytest.mark.parametrize("copied", [False, True])
def test_a_lazy_networks_target_starts_equal_to_it(name, copied):
    if name == "dqn":
        loss = DQNLoss(MLP(out_features=3, num_cells=[4]), action_space="categorical")
    else:
        critic = MLP(out_features=1, num_cells=[4])
        loss = make_loss(
            name, nets={"q": TensorDictModule(critic, ["observation", "action"], ["state_action_value"])}
        )
    loss = copy.deepcopy(loss) if copied else loss
    updater = SoftUpdate(loss, tau=0.5)
    total(loss(make_batch(name))).backward()
    assert torch.equal(*vectors(loss))
    assert all(parameter.grad is not None for parameter in loss.parameters())
    nudge(loss.parameters())
    target, online = vectors(loss)
    updater.step()
    torch.testing.assert_close(vectors(loss)[0], (target + online) / 2)


def test_targets_without_an_updater_warn_once():
    forgotten, updated = make_loss("dqn"), make_loss("dqn")
    SoftUpdate(updated, tau=0.1)
    with pytest.warns(UserWarning, match="no updater"):
        forgotten(make_batch("dqn"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        forgotten(make_batch("dqn"))
        updated(make_batch("dqn"))


def test_bad_updaters_are_refused():
    for rate in ({}, {"eps": 0.9, "tau": 0.1}, {"tau": 2.0}, {"eps": float("nan")}):
        with pytest.raises(ValueError, match="eps"):
            SoftUpdate(make_loss("dqn"), **rate)
    with pytest.warns(UserWarning, match="share that is kept"):
        SoftUpdate(make_loss("dqn"), eps=0.005)
    with pytest.raises(RuntimeError, match="no target network"):
        HardUpdate(make_loss("dqn", delay_value=False))
    with pytest.raises(TypeError, match="LossModule"):
        HardUpdate(nn.Linear(1, 1))


def test_grouped_optimizers_step_as_they_would_apart():
    results = []
    for grouped in (False, True):
        parameters = [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(3))]
        optimizers = [torch.optim.Adam([p], lr=lr) for p, lr in zip(parameters, (0.1, 0.3), strict=True)]
        for step in range(4):
            if grouped and step == 2:
                optimizers = [group_optimizers(optimizers[0], None, optimizers[1])]
            for parameter in parameters:
                parameter.grad = parameter.detach() - step
            for optimizer in optimizers:
                optimizer.step()
        results.append(parameters)
    torch.testing.assert_close(*results)


def test_optimizers_of_two_classes_are_not_grouped():
    parameters = [nn.Parameter(torch.ones(1))]
    with pytest.raises(ValueError, match=r"\['Adam', 'SGD'\]"):
        group_optimizers(torch.optim.Adam(parameters), torch.optim.SGD(parameters))


@pytest.mark.parametrize("loaded", ["value_network", "target_value_network"])
def test_updates_continue_after_one_network_is_given_new_parameters(loaded):
    loss = make_loss("dqn")
    updater, network = HardUpdate(loss, value_network_update_interval=1), getattr(loss, loaded)
    network.load_state_dict({key: value + 1 for key, value in network.state_dict().items()}, assign=True)
    assert not torch.equal(*vectors(loss))
    updater.step()
    assert torch.equal(*vectors(loss))


class Tracking(nn.Module):
    """Batch normalization, and buffers that are infinite, replaced at each call, or made by the first."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3))
        self.register_buffer("limit", torch.tensor([-torch.inf, 2.0]))
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.register_buffer("last", None)

    def forward(self, x):
        self.total, self.last = self.total + 1, x[0]
        return self.layers(x)


def test_a_hard_update_copies_every_buffer():
    loss = DQNLoss(Tracking(), action_space="categorical")
    updater, batch = HardUpdate(loss, value_network_update_interval=1), make_batch("dqn")
    for _ in range(2):
        loss.value_network(batch.copy())
        updater.step()
        networks = loss.target_value_network, loss.value_network
        torch.testing.assert_close(*(dict(network.named_buffers()) for network in networks))
    loss.eval()
    torch.testing.assert_close(*(network(batch.copy())["action_value"] for network in networks))


def test_a_soft_update_averages_statistics_and_copies_counts():
    loss = copy.deepcopy(DQNLoss(Tracking(), action_space="categorical"))
    updater = SoftUpdate(loss, tau=0.25)
    online, target = loss.value_network[0].module, loss.target_value_network[0].module
    online(torch.randn(8, 5) + 3)
    updater.step()
    torch.testing.assert_close(target.layers[0].running_mean, 0.25 * online.layers[0].running_mean)
    assert (target.layers[0].num_batches_tracked, target.total) == (1, 0.25)
    assert torch.equal(target.limit, online.limit)


def test_stacked_targets_get_their_counts_too():
    loss = LossModule()
    loss.convert_to_functional(nn.BatchNorm1d(2), "net", expand_dim=2, create_target_params=True)
    updater = SoftUpdate(loss, tau=0.25)
    for value in loss.net_params.values():
        value.data += 4
    updater.step()
    assert loss.target_net_params["num_batches_tracked"].tolist() == [4, 4]
    assert loss.target_net_params["running_mean"].eq(1).all()
    assert loss.target_net_params["bias"].eq(1).all()


def test_a_captured_soft_update_moves_the_statistics():
    def program(wrap):
        loss = DQNLoss(nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3)), action_space="categorical")
        step = wrap(SoftUpdate(loss, tau=0.25).step)
        for seed in range(CALLS):
            loss.value_network(make_batch("dqn", seed=seed))
            step()
        assert loss.target_value_network[0].module[0].num_batches_tracked == CALLS
        return snapshot(loss)

    assert replayed(program).in_torch == {}

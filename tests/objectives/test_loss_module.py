"""What every loss does: exploration mode, keys, parameter sets, checkpoints and custom subclasses."""

import copy
import dataclasses
import io
import pickle
import threading

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rlrs.modules._exploration_mode import ExplorationType, exploration_type, set_exploration_type
from rlrs.objectives import (
    DQNLoss,
    LossModule,
    SoftUpdate,
    ValueEstimators,
    default_value_kwargs,
    distance_loss,
    hold_out_net,
)
from rlrs.objectives.value import TD0Estimator, TDLambdaEstimator

from .algorithms import (
    ALL,
    OFF_POLICY,
    ON_POLICY,
    WITH_TARGETS,
    loss_terms,
    make_batch,
    make_loss,
    networks,
    nudge,
    total,
)


def seeded(call, *args, **kwargs):
    torch.manual_seed(3)
    return call(*args, **kwargs)


def assert_same_outputs(first, second):
    torch.testing.assert_close(first.to_dict(), second.to_dict())


def watch_mode(network):
    seen = []
    layer = next(module for module in network.modules() if isinstance(module, nn.Linear))
    layer.register_forward_hook(lambda *_: seen.append(exploration_type()))
    return seen


@pytest.mark.parametrize("name", ALL)
def test_networks_run_deterministic_and_the_callers_mode_returns(name):
    loss = make_loss(name)
    critic = next(
        network
        for attribute in ("qvalue_network", "critic_network", "value_network")
        if (network := getattr(loss, attribute, None)) is not None
    )
    seen = watch_mode(critic)
    with set_exploration_type(ExplorationType.RANDOM):
        loss(make_batch(name))
        assert exploration_type() is ExplorationType.RANDOM
        with pytest.raises(KeyError):
            loss(make_batch(name).exclude("observation"))
        assert exploration_type() is ExplorationType.RANDOM
    assert exploration_type() is None
    assert set(seen) == {ExplorationType.DETERMINISTIC}


def test_sac_samples_its_actor_whatever_the_mode():
    loss = make_loss("sac")
    seen = watch_mode(loss.actor_network)
    with set_exploration_type(ExplorationType.MEAN):
        loss(make_batch("sac"))
    assert set(seen) == {ExplorationType.RANDOM}


class ReportsMode:
    def forward(self, tensordict):
        return exploration_type()


class Custom(ReportsMode, LossModule):
    def actor_loss(self):
        return exploration_type()

    def loss_value(self):
        return exploration_type()

    def act(self):
        return exploration_type()


def test_a_subclass_gets_the_mode_for_nothing():
    loss = Custom()
    with set_exploration_type(ExplorationType.RANDOM):
        assert {loss(None), loss.actor_loss(), loss.loss_value()} == {ExplorationType.DETERMINISTIC}
        assert loss.act() is ExplorationType.RANDOM
        loss.deterministic_sampling_mode = ExplorationType.MEAN
        assert loss(None) is ExplorationType.MEAN


def test_another_thread_keeps_exploring_during_a_loss():
    class AsksAnotherThread(LossModule):
        def forward(self, seen):
            thread = threading.Thread(target=lambda: seen.append(exploration_type()))
            thread.start()
            thread.join()
            return [*seen, exploration_type()]

    with set_exploration_type(ExplorationType.RANDOM):
        assert AsksAnotherThread()([]) == [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC]


@pytest.mark.parametrize("name", ALL)
def test_only_td_error_is_written_to_the_batch(name):
    batch = make_batch(name).exclude("advantage")
    before = batch.clone()
    make_loss(name, trunk="shared")(batch)
    if name in OFF_POLICY:
        assert not batch.pop("td_error").requires_grad
    assert_same_outputs(batch, before)


@pytest.mark.parametrize("name", ALL)
def test_renamed_keys(name):
    expected = seeded(make_loss(name), make_batch(name).exclude("advantage"))
    loss, batch = make_loss(name), make_batch(name).exclude("advantage")
    loss.set_keys(reward=("team", "r"), done="over", terminated="dead")
    for old, new in (("reward", ("team", "r")), ("done", "over"), ("terminated", "dead")):
        batch["next"].rename_key_(old, new)
    if name in OFF_POLICY:
        loss.set_keys(priority="surprise")
    assert_same_outputs(seeded(loss, batch), expected)
    assert ("surprise" in batch) == (name in OFF_POLICY)
    assert ("next", "team", "r") in loss.in_keys
    loss.set_keys(reward=None)
    assert loss.value_estimator.tensor_keys.reward == "reward"


def test_critic_with_a_value_key_of_its_own():
    expected = make_loss("ppo")(make_batch("ppo").exclude("advantage"))
    torch.manual_seed(0)
    critic = TensorDictModule(networks()["v"][0].module, ["observation"], [("critic", "v")])
    loss = make_loss("ppo", nets={"v": critic})
    with pytest.raises(KeyError, match="did not write 'state_value'"):
        loss(make_batch("ppo"))
    loss.set_keys(value=("critic", "v"))
    assert_same_outputs(loss(make_batch("ppo").exclude("advantage")), expected)


def test_unknown_key_changes_nothing():
    loss = make_loss("dqn")
    with pytest.raises(ValueError, match="no key named 'rewrd'"):
        loss.set_keys(action="move", rewrd="r")
    assert loss.tensor_keys.action == "action"


@pytest.mark.parametrize("name", ALL)
def test_call_with_tensors_by_keyword(name):
    loss, batch = make_loss(name), make_batch(name)
    tensors = batch.flatten_keys("_").to_dict()
    loss.select_out_keys(loss.out_keys[0])
    torch.testing.assert_close(seeded(loss, **tensors), seeded(loss, batch)[loss.out_keys[0]])


def test_parameter_sets_build_optimizers():
    loss = make_loss("sac")
    for network in ("actor_network", "qvalue_network"):
        params, expected = getattr(loss, f"{network}_params"), set(getattr(loss, network).parameters())
        assert set(params.flatten_keys().values()) == expected
        assert set(params.values(True, True)) == expected
        assert set(params.parameters()) == expected
    trained = {*loss.actor_network.parameters(), *loss.qvalue_network.parameters(), loss.log_alpha}
    assert set(loss.parameters()) == trained
    assert not loss.target_qvalue_network_params.requires_grad
    assert not loss.target_actor_network_params.requires_grad


def test_a_borrowed_trunk_is_not_among_the_critics_parameters():
    loss = make_loss("td3", trunk="shared", separate_losses=True)
    assert not set(loss.qvalue_network_params.parameters()) & set(loss.actor_network_params.parameters())


def test_a_network_can_be_replaced():
    loss, critic = make_loss("ddpg", delay_value=False), networks()["q"]
    loss.value_network = critic
    loss.loss_actor(make_batch("ddpg"))[0].backward()
    assert set(loss.value_network_params.parameters()) == set(critic.parameters())
    assert all(parameter.grad is None for parameter in critic.parameters())


def test_replicated_critics_differ_and_listed_ones_are_the_users():
    first, second = (
        torch.nn.utils.parameters_to_vector(q.parameters()) for q in make_loss("sac").qvalue_network
    )
    assert not torch.allclose(first, second)
    critics = [networks()["q"], networks()["q"]]
    assert list(make_loss("sac", nets={"q": critics}).qvalue_network) == critics
    with pytest.raises(ValueError, match=r"list of 2 networks, but the loss is set up for 3"):
        make_loss("sac", nets={"q": critics}, num_qvalue_nets=3)


@pytest.mark.parametrize("name", ALL)
def test_state_dict_holds_everything_with_the_targets(name):
    trained, fresh = make_loss(name), make_loss(name)
    trained.make_value_estimator(gamma=0.5)
    nudge(nn.Module.parameters(nn.ModuleList([trained])))
    file = io.BytesIO()
    torch.save(trained.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    batch = make_batch(name).exclude("advantage")
    assert_same_outputs(seeded(fresh, batch), seeded(trained, batch))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loss: pickle.loads(pickle.dumps(loss))])
@pytest.mark.parametrize("name", ["dqn", "sac", "clip_ppo"])
def test_a_copy_is_independent(name, duplicate):
    loss = make_loss(name)
    twin, batch = duplicate(loss), make_batch(name).exclude("advantage")
    expected = seeded(loss, batch)
    nudge(loss.parameters())
    assert_same_outputs(seeded(twin, batch), expected)
    params = twin.value_network_params if name == "dqn" else twin.actor_network_params
    assert set(params.parameters()) <= set(twin.parameters())


@pytest.mark.parametrize("name", ALL)
def test_to_moves_every_tensor(name):
    loss = make_loss(name, trunk="shared")
    updater = SoftUpdate(loss, tau=0.5) if name in WITH_TARGETS else None
    outputs = loss.to(torch.float64)(
        make_batch(name).apply(lambda x: x.double() if x.is_floating_point() else x)
    )
    assert {term.dtype for term in loss_terms(outputs).values()} == {torch.float64}
    if updater is not None:
        updater.step()
    assert {tensor.device.type for tensor in loss.to("meta").state_dict().values()} == {"meta"}


@pytest.mark.parametrize("name", ALL)
def test_lazily_stacked_batch(name):
    loss, batch = make_loss(name), make_batch(name)
    expected = seeded(loss, batch.clone())
    assert_same_outputs(seeded(loss, TensorDict.lazy_stack(list(batch.unbind(0)))), expected)


def test_every_way_to_choose_an_estimator():
    batch, results = make_batch("dqn"), []
    for arguments, settings in [
        ((ValueEstimators.TDLambda,), {"gamma": 0.5}),
        (("tdlambda",), {"gamma": 0.5}),
        ((TDLambdaEstimator,), {"gamma": 0.5, "lmbda": 0.95}),
        ((TDLambdaEstimator(gamma=0.5, lmbda=0.95, value_network=None),), {}),
    ]:
        results.append(make_loss("dqn").make_value_estimator(*arguments, **settings)(batch)["loss"].item())
    assert len(set(results)) == 1
    assert results[0] != make_loss("dqn")(batch)["loss"].item()
    with pytest.raises(NotImplementedError, match=r"DQNLoss cannot use ValueEstimators\.GAE"):
        make_loss("dqn").make_value_estimator(ValueEstimators.GAE)
    with pytest.raises(ValueError, match="Unknown value estimator 'td7'"):
        make_loss("dqn").make_value_estimator("td7")


@pytest.mark.parametrize("name", ON_POLICY)
def test_the_losss_estimator_can_be_called_first(name):
    loss, batch = make_loss(name), make_batch(name).exclude("advantage", "value_target")
    expected = loss(batch)
    loss.value_estimator(
        batch, params=loss.critic_network_params, target_params=loss.target_critic_network_params
    )
    assert_same_outputs(loss(batch), expected)


class SwappingDDPG(LossModule):
    """A custom loss as TorchRL's users write one."""

    @dataclasses.dataclass
    class _AcceptedKeys:
        reward: str = "reward"

    default_keys = _AcceptedKeys
    default_value_estimator = ValueEstimators.TD0

    def __init__(self, actor, critic):
        self.loss_function = "l2"
        super().__init__()
        self.convert_to_functional(actor, "actor_network", create_target_params=True)
        self.convert_to_functional(
            critic, "value_network", create_target_params=True, compare_against=list(actor.parameters())
        )
        self.actor_critic = TensorDictSequential(actor, critic)

    def make_value_estimator(self, value_type, **hyperparams):
        settings = {**default_value_kwargs(value_type), **hyperparams}
        self._value_estimator = TD0Estimator(value_network=self.actor_critic, **settings)
        self._value_estimator.set_keys(value="state_action_value")

    def forward(self, tensordict):
        with self.value_network_params.to_module(self.value_network):
            q = self.value_network(tensordict.copy())["state_action_value"]
        targets = {"0": self.target_actor_network_params, "1": self.target_value_network_params}
        target = self.value_estimator.value_estimate(tensordict, target_params=TensorDict(module=targets))
        with self.actor_network_params.to_module(self.actor_network):
            acted = self.actor_network(tensordict.copy())
        with self.value_network_params.detach().to_module(self.value_network, preserve_module_state=False):
            loss_actor = -self.value_network(acted)["state_action_value"].mean()
        return TensorDict(
            loss_value=distance_loss(q, target, self.loss_function).mean(), loss_actor=loss_actor
        )


def test_a_custom_loss_that_swaps_parameters_trains_as_the_built_in_one():
    torch.manual_seed(0)
    nets = networks()
    custom, built_in = SwappingDDPG(nets["deterministic"], nets["q"]), make_loss("ddpg", delay_actor=True)
    for loss in (custom, built_in):
        optimizer, updater = torch.optim.SGD(loss.parameters(), lr=0.1), SoftUpdate(loss, tau=0.2)
        for step in range(3):
            optimizer.zero_grad()
            total(loss(make_batch("ddpg", seed=step))).backward()
            optimizer.step()
            updater.step()
    for name in ("actor_network", "value_network", "target_actor_network", "target_value_network"):
        assert_same_outputs(getattr(custom, f"{name}_params").data, getattr(built_in, f"{name}_params").data)


@pytest.mark.parametrize("listed", [False, True])
def test_a_custom_loss_can_stack_its_critics(listed):
    class Twins(LossModule):
        def __init__(self, critic):
            super().__init__()
            self.convert_to_functional(critic, "critic", expand_dim=2, create_target_params=True)

        def value(self, tensordict, params):
            with params.to_module(self.critic, preserve_module_state=False):
                return self.critic(tensordict.copy())["state_action_value"]

        def forward(self, tensordict):
            return torch.vmap(self.value, (None, 0))(tensordict, self.critic_params)

    loss, batch = Twins([networks()["q"], networks()["q"]] if listed else networks()["q"]), make_batch("sac")
    updater, values = SoftUpdate(loss, tau=0.5), loss(batch)
    torch.testing.assert_close(values[1], loss.value(batch, loss.target_critic_params[1]))
    values.sum().backward()
    assert [p.grad.shape[0] for p in loss.parameters()] == [2] * 4
    before = loss.target_critic_params.data.clone()
    loss.critic_params.data.add_(1)
    updater.step()
    assert_same_outputs(loss.target_critic_params.data, before + 0.5)


def test_a_subclass_of_a_built_in_loss_extends_it():
    class Doubled(DQNLoss):
        def forward(self, tensordict):
            return super().forward(tensordict) * 2

    plain = make_loss("dqn")
    batch = make_batch("dqn")
    assert_same_outputs(Doubled(plain.value_network)(batch), plain(batch) * 2)


def test_an_assigned_estimator_is_used():
    assigned, made = make_loss("dqn"), make_loss("dqn").make_value_estimator(gamma=0.5)
    assigned.value_estimator = TD0Estimator(gamma=0.5, value_network=None)
    assert assigned(make_batch("dqn"))["loss"] == made(make_batch("dqn"))["loss"]


@pytest.mark.parametrize("estimator", ["GAE", "VTrace"])
def test_the_estimator_follows_replaced_networks(estimator):
    nets = networks()
    replaced = make_loss("ppo").make_value_estimator(estimator)
    replaced.actor_network, replaced.critic_network = nets["stochastic"], nets["v"]
    built = make_loss("ppo", nets=nets).make_value_estimator(estimator)
    batch = make_batch("ppo").exclude("advantage")
    assert replaced(batch)["loss_objective"] == built(batch)["loss_objective"]


@pytest.mark.parametrize("name", ["cql", "sac_v1"])
def test_a_loss_that_rearranges_rows_asks_for_a_batch_size(name):
    batch = make_batch(name)
    batch.batch_size = []
    with pytest.raises(ValueError, match=r"batch_size is \[\]"):
        make_loss(name)(batch)


def test_a_network_that_is_held_out_passes_gradients_on_and_is_as_it_was_afterwards():
    layer, x = nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    layer.bias.requires_grad = False
    held = hold_out_net(layer)
    with held, held:
        y = layer(x)
    (y + held(layer.forward)(x)).backward()
    torch.testing.assert_close(x.grad, 2 * layer.weight[0].detach())
    assert layer.weight.grad is None
    assert (layer.weight.requires_grad, layer.bias.requires_grad) == (True, False)


def test_crossq_leaves_each_layer_of_its_critics_in_its_mode():
    loss = make_loss("crossq")
    loss.qvalue_network[1][0].eval()
    before = [layer.training for layer in loss.modules()]
    loss(make_batch("crossq"))
    assert [layer.training for layer in loss.modules()] == before

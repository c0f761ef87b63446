"""A trunk in the actor and a critic: each term has a graph of its own, unless it is declared as shared."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.autograd import forward_ad

from rlrs.modules import ActorValueOperator
from tests.capture.twins import CALLS, replayed, snapshot

from .algorithms import ON_POLICY, loss_terms, make_batch, make_loss, networks, total


def build(name, share_trunk=False, **options):
    torch.manual_seed(3)
    nets = networks("shared")
    trunk, *policy = nets["stochastic"].module
    head = type(nets["stochastic"])(*policy)
    model = ActorValueOperator(trunk, head, nets["v"][1], share_trunk=share_trunk)
    nets |= {"stochastic": model.get_policy_operator(), "v": model.get_value_operator()}
    if name == "sac":
        nets["q"] = [nets["q"], type(nets["q"])(trunk, copy.deepcopy(nets["q"][1]))]
    return make_loss(name, nets=nets, **options)


def trunk(loss):
    return loss.actor_network[0].module


def results(loss, batch):
    outputs = loss(batch)
    total(outputs).backward()
    return outputs.to_dict(), {key: value.grad for key, value in loss.named_parameters()}


@pytest.mark.parametrize("name", [*ON_POLICY, "ddpg", "iql", "sac"])
def test_each_term_can_have_its_own_backward(name):
    loss = build(name)
    terms = loss_terms(loss(make_batch(name)))
    # The entropy and the objective share the actor's head, in any library.
    if "loss_entropy" in terms:
        terms["loss_objective"] = terms["loss_objective"] + terms.pop("loss_entropy")
    for term in terms.values():
        term.backward()
    gradients = {key: value.grad for key, value in loss.named_parameters()}
    torch.testing.assert_close(gradients, results(build(name), make_batch(name))[1])


@pytest.mark.parametrize("name", ["ddpg", "td3", "sac", "redq"])
def test_the_actor_can_step_before_the_critics_backward(name):
    loss, whole = make_loss(name), make_loss(name)
    critic = "loss_value" if name == "ddpg" else "loss_qvalue"
    torch.manual_seed(4)
    outputs = loss(make_batch(name))
    outputs["loss_actor"].backward()
    torch.optim.SGD(loss.actor_network.parameters(), lr=0.1).step()
    outputs[critic].backward()
    torch.manual_seed(4)
    expected = results(whole, make_batch(name))[1]
    for key, parameter in loss.named_parameters():
        assert key == "log_alpha" or torch.allclose(parameter.grad, expected[key])


@pytest.mark.parametrize("name", ON_POLICY)
@pytest.mark.parametrize("separate_losses", [False, True])
def test_a_declared_trunk_runs_once_and_gives_the_same_numbers(name, separate_losses):
    found, runs = [], []
    for share_trunk in (False, True):
        loss = build(name, share_trunk, separate_losses=separate_losses)
        trunk(loss).register_forward_hook(lambda *_, shared=share_trunk: runs.append(shared))
        # A collector stores features too, which are out of date by now.
        batch = make_batch(name).set("hidden", torch.zeros(8, 6))
        found.append((results(loss, batch), loss.state_dict()))
    assert runs == [False, False, True]
    torch.testing.assert_close(*found)


def test_a_declared_value_operator_runs_whole_without_its_own_actor():
    def outputs(loss):
        batch = make_batch("ppo").set("hidden", torch.zeros(8, 6))
        alone, estimated = loss.loss_critic(batch)[0], loss(batch.exclude("advantage")).to_dict()
        loss.actor_network = networks("shared")["stochastic"]
        return alone, estimated, loss(batch).to_dict()

    torch.testing.assert_close(outputs(build("ppo", True)), outputs(build("ppo", False)))


def test_a_declared_trunks_features_are_not_taken_from_an_actor_that_overwrites_them():
    def outputs(loss):
        trunk, *head = loss.actor_network.module
        loss.actor_network = type(loss.actor_network)(
            trunk, TensorDictModule(torch.neg, "hidden", "hidden"), *head
        )
        return loss(make_batch("ppo")).to_dict()

    torch.testing.assert_close(outputs(build("ppo", True)), outputs(build("ppo", False)))


def test_a_declared_trunk_is_replayed_and_compiled():
    def program(wrap):
        loss = build("clip_ppo", True)
        step = wrap(lambda batch: total(loss(batch)).backward())
        for seed in range(CALLS):
            step(make_batch("clip_ppo", seed=seed))
        return snapshot(loss)

    replayed(program)
    compiled = torch.compile(build("a2c", True), fullgraph=True, backend="eager")
    torch.testing.assert_close(*(f(make_batch("a2c")).to_dict() for f in (compiled, build("a2c"))))


def test_swapped_weights_are_frozen_too():
    loss = make_loss("ddpg")
    weights = TensorDict.from_module(loss.value_network) * 2
    with weights.to_module(loss.value_network):
        loss.loss_actor(make_batch("ddpg"))[0].backward()
    assert all(parameter.grad is None for parameter in loss.value_network.parameters())


def test_function_transforms_and_forward_mode():
    loss, batch = build("reinforce", True, loss_critic_type="l2"), make_batch("reinforce")
    key, weight = "actor_network.module.0.module.0.weight", trunk(loss)[0].weight
    observation = batch["observation"].requires_grad_()
    expected = torch.autograd.grad(total(loss(batch)), [weight, observation])
    batch = batch.detach()
    backward = torch.func.grad(lambda w: total(torch.func.functional_call(loss, {key: w}, batch)))(
        weight.data
    )
    with forward_ad.dual_level():
        batch["observation"] = forward_ad.make_dual(observation.data, torch.ones_like(observation))
        forward = forward_ad.unpack_dual(total(loss(batch))).tangent
    torch.testing.assert_close((backward, forward), (expected[0], expected[1].sum()))


def test_two_threads_may_call_one_loss():
    loss, batch = build("reinforce", True), make_batch("reinforce")
    parameters = list(loss.parameters())

    def gradient(_):
        return torch.autograd.grad(total(loss(batch.copy())), parameters)

    expected = gradient(0)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(gradient, range(100))), [expected] * 100)


def test_replicated_critics_keep_a_borrowed_trunk_whole():
    loss = make_loss("sac", trunk="shared", separate_losses=True)
    assert all(critic[0] is loss.actor_network[0] for critic in loss.qvalue_network)


@pytest.mark.parametrize("name", ["ppo", "ddpg", "sac"])
def test_a_trunk_that_overwrites_its_input_in_actor_and_critic_is_named(name):
    trunk = TensorDictModule(torch.nn.Tanh(), ["observation"], ["observation"])
    nets = {role: type(net)(trunk, *net.module) for role, net in networks().items()}
    with pytest.warns(UserWarning, match="both overwrite their input 'observation'"):
        make_loss(name, nets=nets)

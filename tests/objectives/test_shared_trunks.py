"""A trunk that the actor and a critic share runs once, and autograd cannot tell."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from rlrs.modules import ActorValueOperator, ValueOperator
from rlrs.objectives import ClipPPOLoss

from .algorithms import HIDDEN, OBSERVATION, loss_terms, make_batch, make_loss, networks, total
from .test_encoders import Unknown

NAMES = ["a2c", "clip_ppo", "reinforce", "ddpg", "iql", "sac"]


def build(name, container=nn.Sequential, **options):
    torch.manual_seed(3)
    nets = networks("shared")
    nets["v"][0].module = container(nn.Linear(OBSERVATION, 7), nn.Tanh(), nn.Linear(7, HIDDEN), nn.Tanh())
    if name == "sac":
        nets["q"] = [nets["q"], type(nets["q"])(nets["q"][0], copy.deepcopy(nets["q"][1]))]
    return make_loss(name, nets=nets, **options)


def trunk(loss):
    return loss.actor_network[0].module


def gradients(loss):
    return {key: value.grad for key, value in loss.named_parameters()}


def summed(loss, batch):
    total(loss(batch)).backward()


def one_term_at_a_time(loss, batch):
    terms = loss_terms(loss(batch))
    # The entropy and the objective share the actor's head, in any library.
    if "loss_entropy" in terms:
        terms["loss_objective"] = terms["loss_objective"] + terms.pop("loss_entropy")
    for term in terms.values():
        term.backward()


def retained(loss, batch):
    value = total(loss(batch))
    value.backward(retain_graph=True)
    value.backward()


def some_parameters(loss, batch):
    total(loss(batch)).backward(inputs=[trunk(loss)[2].weight])


def second_order(loss, batch):
    first = torch.autograd.grad(total(loss(batch)), list(trunk(loss).parameters()), create_graph=True)
    sum(each.square().sum() for each in first).backward()


def hook_on_a_parameter(loss, batch):
    trunk(loss)[0].weight.register_hook(lambda gradient: gradient / 2)
    summed(loss, batch)


def hook_added_after_the_call(loss, batch):
    value = total(loss(batch))
    trunk(loss)[0].weight.register_hook(lambda gradient: gradient / 2)
    value.backward()


def partly_frozen(loss, batch):
    trunk(loss)[0].requires_grad_(False)
    summed(loss, batch)


def through_observations(loss, batch):
    observation = batch["observation"].requires_grad_()
    summed(loss, batch)
    return observation.grad


def swapped_weights(loss, batch):
    weights = TensorDict.from_module(trunk(loss)) * 2
    with weights.to_module(trunk(loss)):
        value = total(loss(batch))
    value.backward()


def some_swapped_weights(loss, batch):
    weights = TensorDict.from_module(trunk(loss)[0]) * 2
    with weights.to_module(trunk(loss)[0]):
        value = total(loss(batch))
    value.backward()


def weight_as_an_attribute(loss, batch):
    layer = trunk(loss)[0]
    weight = layer._parameters.pop("weight")
    layer.weight = 2 * weight
    summed(loss, batch)
    return weight.grad


def tied_layers(loss, batch):
    layer = trunk(loss)[2]
    trunk(loss).extend([nn.Linear(HIDDEN, 7, bias=False), layer])
    nn.init.constant_(trunk(loss)[4].weight, 0.1)
    second_order(loss, batch)


def unused_parameter(loss, batch):
    trunk(loss).spare = nn.Parameter(torch.zeros(2))
    summed(loss, batch)


def only_an_unused_parameter(loss, batch):
    trunk(loss).requires_grad_(False)
    unused_parameter(loss, batch)


def checkpointed(loss, batch):
    checkpoint(lambda: total(loss(batch.copy())), use_reentrant=False).backward()


def copied(loss, batch):
    twin = copy.deepcopy(loss)
    summed(twin, batch)
    return gradients(twin)


USES = [
    *(summed, one_term_at_a_time, retained, some_parameters, second_order, hook_on_a_parameter),
    *(hook_added_after_the_call, partly_frozen, through_observations, swapped_weights, some_swapped_weights),
    *(weight_as_an_attribute, tied_layers, checkpointed, copied),
    *(unused_parameter, only_an_unused_parameter),
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("use", USES)
def test_same_gradients_as_when_it_runs_for_each_network(name, use):
    losses = [build(name, container) for container in (nn.Sequential, Unknown)]
    torch.testing.assert_close(*((use(loss, make_batch(name)), gradients(loss)) for loss in losses))


@pytest.mark.parametrize("name", NAMES)
def test_separate_losses_still_train_the_trunk_by_the_actor_alone(name):
    losses = [build(name, container, separate_losses=True) for container in (nn.Sequential, Unknown)]
    torch.testing.assert_close(*((summed(loss, make_batch(name)), gradients(loss)) for loss in losses))


def test_function_transforms_and_forward_mode():
    def derivatives(loss):
        batch, key = make_batch("reinforce"), "actor_network.module.0.module.0.weight"
        weight = trunk(loss)[0].weight.detach()
        backward = torch.func.grad(lambda w: total(torch.func.functional_call(loss, {key: w}, batch)))(weight)
        with forward_ad.dual_level():
            batch["observation"] = forward_ad.make_dual(batch["observation"], batch["observation"].cos())
            return backward, forward_ad.unpack_dual(loss(batch)["loss_actor"]).tangent

    losses = [build("reinforce", container, loss_critic_type="l2") for container in (nn.Sequential, Unknown)]
    torch.testing.assert_close(*map(derivatives, losses))


def test_autocast():
    def result(loss):
        with torch.autocast("cpu", torch.bfloat16):
            value = total(loss(make_batch("reinforce")))
        value.backward()
        return value, gradients(loss)

    losses = [build("reinforce", container) for container in (nn.Sequential, Unknown)]
    torch.testing.assert_close(*map(result, losses), atol=0.02, rtol=0.02)


@pytest.fixture
def activations(monkeypatch):
    """A weak reference to the memory of each output of a Tanh of width 7."""
    found = []

    def tanh(_, x):
        y = x.tanh()
        if y.shape[-1] == 7:
            found.append(StorageWeakRef(y.untyped_storage()))
        return y

    monkeypatch.setattr(nn.Tanh, "forward", tanh)
    return found


def test_the_operators_of_an_actor_value_operator_run_their_trunk_once(activations):
    nets = networks("shared")
    common = nets["v"][0]
    common.module = nn.Sequential(nn.Linear(OBSERVATION, 7), nn.Tanh(), nn.Linear(7, HIDDEN))
    head = type(nets["stochastic"])(*list(nets["stochastic"].module)[1:])
    both = ActorValueOperator(common, head, ValueOperator(nn.Linear(HIDDEN, 1), in_keys=["hidden"]))
    summed(ClipPPOLoss(both.get_policy_operator(), both.get_value_operator()), make_batch("clip_ppo"))
    assert len(activations) == 1


def test_a_loss_that_is_kept_after_its_backward_holds_no_activation_or_batch(activations):
    loss, batch = build("reinforce"), make_batch("reinforce")
    observation, outputs = weakref.ref(batch["observation"]), loss(batch)
    del batch
    gc.disable()
    try:
        outputs["loss_actor"].backward()
        assert [each.expired() for each in activations] == [False]
        outputs["loss_value"].backward()
        assert activations[0].expired()
        assert observation() is None
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="second time"):
        outputs["loss_value"].backward()


def test_weights_changed_between_two_backward_calls_are_noticed():
    loss = build("reinforce")
    outputs = loss(make_batch("reinforce"))
    outputs["loss_actor"].backward()
    torch.optim.SGD(trunk(loss).parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs["loss_value"].backward()


def test_two_threads_may_call_one_loss():
    loss, batch = build("reinforce"), make_batch("reinforce")
    parameters = list(loss.parameters())

    def gradient(_):
        return torch.autograd.grad(total(loss(batch.copy())), parameters)

    expected = gradient(0)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(gradient, range(100))), [expected] * 100)
    assert list(map(id, loss.parameters())) == list(map(id, parameters))


def test_replicated_critics_keep_a_borrowed_trunk_whole():
    loss = make_loss("sac", trunk="shared", separate_losses=True)
    assert all(critic[0] is loss.actor_network[0] for critic in loss.qvalue_network)

"""A critic's encoder runs less often, and nothing else changes."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rlrs.objectives import DDPGLoss

from .algorithms import ACTION, HIDDEN, OBSERVATION, ROWS, Joined, loss_terms, make_batch, make_loss, total

# How often each critic's encoder has to run at the current states, and how often it would without reuse.
RUNS = {
    "ddpg": (1, 2),
    "td3": (1, 2),
    "sac": (1, 2),
    "redq": (1, 2),
    "redq_deprecated": (1, 2),
    "cql": (2, 32),
}
WIDE = 11


class Unknown(nn.Sequential):
    """The same layers, in a class that a loss knows nothing about."""


def build(name, container=nn.Sequential, middle=nn.Tanh, before_head=nn.Identity, **options):
    torch.manual_seed(3)
    encoder = container(nn.Linear(OBSERVATION, WIDE), middle(), nn.Linear(WIDE, HIDDEN))
    critic = TensorDictSequential(
        TensorDictModule(encoder, ["observation"], ["features"]),
        TensorDictModule(before_head(), ["features"], ["features"]),
        TensorDictModule(Joined(HIDDEN + ACTION, 1), ["features", "action"], ["state_action_value"]),
    )
    return make_loss(name, nets={"q": critic}, **options)


def first_layer(name, loss):
    return (loss.value_network if name == "ddpg" else loss.qvalue_network[0])[0].module[0]


def results(loss, batch):
    torch.manual_seed(4)
    outputs = loss(batch)
    total(outputs).backward()
    gradients = {key: value.grad for key, value in loss.named_parameters()}
    return outputs.to_dict(), gradients, dict(loss.named_buffers())


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize(
    "layers",
    [
        {},
        {"middle": lambda: nn.Dropout(0.5)},
        {"middle": lambda: nn.BatchNorm1d(WIDE)},
        {"before_head": lambda: nn.LeakyReLU(0.5, inplace=True)},
    ],
    ids=["plain", "dropout", "batch norm", "in place"],
)
def test_same_outputs_gradients_and_statistics_as_when_it_runs_every_time(name, layers):
    torch.testing.assert_close(
        *(results(build(name, kind, **layers), make_batch(name)) for kind in (nn.Sequential, Unknown))
    )


@pytest.mark.parametrize("shape", [(ROWS,), (2, 3)])
@pytest.mark.parametrize("max_q_backup", [False, True])
def test_cql_gives_each_state_its_own_actions(shape, max_q_backup):
    losses = [build("cql", kind, max_q_backup=max_q_backup) for kind in (nn.Sequential, Unknown)]
    torch.testing.assert_close(*(results(loss, make_batch("cql", shape)) for loss in losses))


@pytest.mark.parametrize("name", RUNS)
def test_the_encoder_is_spared_its_repeats(name, monkeypatch):
    def runs(container):
        loss, rows = build(name, container), []
        first, forward = first_layer(name, loss), nn.Linear.forward
        with monkeypatch.context() as patch:
            patch.setattr(
                nn.Linear, "forward", lambda m, x: (m is first and rows.append(len(x)), forward(m, x))[1]
            )
            loss(make_batch(name))
        return sum(rows) // ROWS

    assert (runs(nn.Sequential), runs(Unknown)) == RUNS[name]


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("everywhere", [False, True])
def test_hooks_see_every_call(name, everywhere):
    loss, rows = build(name), []
    first = first_layer(name, loss)
    register = nn.modules.module.register_module_forward_hook if everywhere else first.register_forward_hook
    with register(lambda module, _, output: rows.append(len(output)) if module is first else None):
        loss(make_batch(name))
    assert sum(rows) == RUNS[name][1] * ROWS


@pytest.mark.parametrize("name", ["ddpg", "td3", "sac", "redq"])
def test_each_term_can_have_its_own_backward(name):
    separately, together = build(name), build(name)
    torch.manual_seed(4)
    for term in loss_terms(separately(make_batch(name))).values():
        term.backward()
    gradients = {key: value.grad for key, value in separately.named_parameters()}
    torch.testing.assert_close(gradients, results(together, make_batch(name))[1])


def test_a_gradient_still_reaches_the_observations():
    def gradient(container):
        batch = make_batch("ddpg")
        batch["observation"].requires_grad_()
        build("ddpg", container)(batch)["loss_actor"].backward()
        return batch["observation"].grad

    torch.testing.assert_close(gradient(nn.Sequential), gradient(Unknown))


def test_nothing_is_kept_from_one_call_to_the_next():
    loss, batch = build("ddpg"), make_batch("ddpg")
    with torch.no_grad():
        before = loss(batch)["pred_value"]
        loss.value_network[0].module[0].weight.data.mul_(2)
        assert not torch.allclose(loss(batch)["pred_value"], before)


def test_inference_mode():
    loss = build("ddpg")
    expected = loss(make_batch("ddpg")).detach()
    with torch.inference_mode():
        torch.testing.assert_close(loss(make_batch("ddpg")).to_dict(), expected.to_dict())


class AddsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.action, self.last = nn.Linear(ACTION, HIDDEN), nn.Linear(HIDDEN, 1)

    def forward(self, features, action):
        features += self.action(action)
        return self.last(features.tanh())


def add_observation(data):
    return data.set("features", data["features"] + data["observation"].sum(-1, keepdim=True))


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("between", [[], [add_observation]])
def test_later_stages_may_work_in_place_or_read_undeclared_entries(name, between):
    def loss(container):
        torch.manual_seed(3)
        critic = TensorDictSequential(
            TensorDictModule(container(nn.Linear(OBSERVATION, HIDDEN)), ["observation"], ["features"]),
            *between,
            TensorDictModule(AddsInPlace(), ["features", "action"], ["state_action_value"]),
        )
        return make_loss(name, nets={"q": critic})

    torch.testing.assert_close(*(results(loss(kind), make_batch(name)) for kind in (nn.Sequential, Unknown)))


def test_a_subclass_may_change_weights_between_its_terms():
    class Stepping(DDPGLoss):
        def loss_actor(self, tensordict):
            first_layer("ddpg", self).weight.data.mul_(2)
            return super().loss_actor(tensordict)

    def loss_actor(container):
        plain = build("ddpg", container)
        return Stepping(plain.actor_network, plain.value_network)(make_batch("ddpg"))["loss_actor"]

    assert loss_actor(nn.Sequential) == loss_actor(Unknown)

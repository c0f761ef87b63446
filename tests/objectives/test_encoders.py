"""REDQ and CQL run a critic's encoder less often, and nothing else changes."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from .algorithms import ACTION, HIDDEN, OBSERVATION, ROWS, Joined, loss_terms, make_batch, make_loss, total

# How often each critic's encoder has to run at the current states, and how often it would without reuse.
RUNS = {
    "redq": (1, 2),
    "redq_deprecated": (1, 2),
    "cql": (3, 32),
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


def first_layer(loss):
    return loss.qvalue_network[0][0].module[0]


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
        first, forward = first_layer(loss), nn.Linear.forward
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
    first = first_layer(loss)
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
        batch = make_batch("redq")
        batch["observation"].requires_grad_()
        build("redq", container)(batch)["loss_actor"].backward()
        return batch["observation"].grad

    torch.testing.assert_close(gradient(nn.Sequential), gradient(Unknown))


def test_inference_mode():
    loss = build("redq")
    torch.manual_seed(4)
    expected = loss(make_batch("redq")).detach()
    torch.manual_seed(4)
    with torch.inference_mode():
        torch.testing.assert_close(loss(make_batch("redq")).to_dict(), expected.to_dict())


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


def test_redq_spares_an_encoder_that_writes_a_key_that_the_actor_writes_too(monkeypatch):
    loss, seen, forward = make_loss("redq", trunk="shared"), [], nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda layer, x: (seen.append(layer), forward(layer, x))[1])
    loss(make_batch("redq"))
    assert seen.count(first_layer(loss)) == 1

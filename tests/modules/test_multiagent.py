"""Networks for groups of agents, against a loop over the agents and against TorchRL."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

from rlrs.modules import MLP, ConvNet, MultiAgentConvNet, MultiAgentMLP, QMixer, VDNMixer
from tests.capture.twins import replayed, snapshot

AGENTS = 3
FORMS = pytest.mark.parametrize(("centralized", "shared"), list(itertools.product((False, True), repeat=2)))
CONVOLUTIONS = {"num_cells": [2, 3], "kernel_sizes": [3, (2, 1)], "strides": [2, 1], "paddings": 1}
close = torch.testing.assert_close


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


OPTIONS = {
    "plain": {},
    "no bias": {"bias_last_layer": False, "activation_class": nn.ReLU},
    "one bias": {"single_bias_last_layer": True, "activation_class": nn.PReLU},
    "layer norm": {"norm_class": nn.LayerNorm, "norm_kwargs": {"normalized_shape": 5}},
    "own layer": {"layer_class": Doubled, "activation_class": lambda: torch.sin},
}


def mlp(centralized=False, shared=False, inputs=4, library=None, **options):
    make = MultiAgentMLP if library is None else library.MultiAgentMLP
    return make(inputs, 2, AGENTS, centralized=centralized, share_params=shared, num_cells=[5, 5], **options)


def in_a_loop(net, single, x):
    """Each agent's output from ``single``, a network for one agent, with that agent's weights."""
    dim, outputs = net.agent_dim, []
    for agent in range(AGENTS):
        weights = dict((net.params if net.share_params else net.params[agent]).flatten_keys(".").items())
        own = torch.cat(x.unbind(dim), dim + 1) if net.centralized else x.select(dim, agent)
        outputs.append(torch.func.functional_call(single, weights, (own,)))
    return torch.stack(outputs, -2)


def with_gradients(output, *tensors):
    weights = torch.linspace(-1, 2, output.numel()).view(output.shape)
    return output, torch.autograd.grad((output * weights).sum(), tensors)


@FORMS
@pytest.mark.parametrize("options", OPTIONS.values(), ids=list(OPTIONS))
def test_each_agent_gets_what_its_own_mlp_would_give(centralized, shared, options):
    net = mlp(centralized, shared, **options)
    single = MLP(4 * AGENTS if centralized else 4, 2, num_cells=[5, 5], **options)
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.5)
    for batch in [(), (AGENTS,), (2, 1, 4), (0,)]:
        x = torch.randn(*batch, 4, AGENTS, requires_grad=True).mT
        ours, loop = (with_gradients(y, x, *net.parameters()) for y in (net(x), in_a_loop(net, single, x)))
        close(ours, loop, rtol=1e-4, atol=1e-5)


@FORMS
@pytest.mark.parametrize("channels", [2, None])
def test_each_agent_gets_what_its_own_convolutions_would_give(centralized, shared, channels):
    net = MultiAgentConvNet(AGENTS, centralized, shared, in_features=channels, **CONVOLUTIONS)
    single = ConvNet(2 * AGENTS if centralized else 2, **CONVOLUTIONS)
    for batch in [(2,), (), (2, AGENTS)]:
        x = torch.randn(*batch, AGENTS, 2, 6, 5, requires_grad=True)
        ours, loop = (with_gradients(y, x, *net.parameters()) for y in (net(x), in_a_loop(net, single, x)))
        close(ours, loop, rtol=1e-4, atol=1e-4)


@FORMS
def test_a_seed_gives_torchrls_weights_and_outputs(centralized, shared, same_as_torchrl):
    def run(modules, _):
        net = mlp(centralized, shared, library=modules, **OPTIONS["layer norm"])
        conv = modules.MultiAgentConvNet(AGENTS, centralised=centralized, share_params=shared, in_features=1)
        outputs = (
            net(torch.randn(7, AGENTS, 1), torch.randn(7, AGENTS, 3)),
            conv(torch.randn(AGENTS, 1, 29, 29)),
        )
        return outputs, net.params.to_dict(), conv.params.to_dict(), list(net.params.batch_size)

    same_as_torchrl(run)


@pytest.mark.parametrize("shared", [False, True])
def test_torchrls_checkpoint_loads(shared):
    theirs = nn.Sequential(mlp(shared=shared, library=pytest.importorskip("torchrl.modules")))
    ours, x = nn.Sequential(mlp(shared=shared)), torch.randn(2, AGENTS, 4)
    ours.load_state_dict(theirs.state_dict())
    close(ours(x), theirs(x))


@FORMS
def test_a_lazy_network_is_trained_by_an_earlier_optimizer_and_loads(centralized, shared):
    net, x = mlp(centralized, shared, None), torch.randn(6, AGENTS, 4)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net(x).sum().backward()
    before = net.params["0", "weight"].detach().clone()
    assert 0.8 < before.abs().max() * before.shape[-1] ** 0.5 <= 1
    optimizer.step()
    assert (net.params["0", "weight"] != before).all()
    other = mlp(centralized, shared, None)
    other.load_state_dict(net.state_dict())
    for twin in (other, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        close(twin(x), net(x))


def test_agents_keep_batch_statistics_and_dropout_masks_of_their_own():
    norm = {"norm_class": nn.BatchNorm1d, "norm_kwargs": {"num_features": 5, "momentum": 1.0}}
    net, x = mlp(**norm), torch.randn(16, AGENTS, 4)
    net(x)
    first = net.params["0"]
    close(net.params["1", "running_mean"], (first["weight"] @ x.mean(0)[..., None])[..., 0] + first["bias"])
    net = mlp(True, dropout=0.5)
    net.params.data.apply_(lambda each: each[:1].expand_as(each).clone())
    assert not torch.equal(*net(x).unbind(1)[:2])
    close(*net.eval()(x).unbind(1)[:2])


@pytest.mark.parametrize("shared", [False, True])
def test_weights_are_set_through_a_stateful_network_and_drawn_again(shared):
    net = mlp(shared=shared, layer_class=nn.Linear, **OPTIONS["layer norm"])
    layers = [layer for layer in net.get_stateful_net().modules() if isinstance(layer, nn.Linear)]
    assert [layer.weight for layer in layers] == [net.params[name, "weight"] for name in "036"]
    changed = copy.deepcopy(net.get_stateful_net())
    for parameter in changed.parameters():
        nn.init.constant_(parameter, 7)
    net.from_stateful_net(changed)
    assert all((parameter == 7).all() for parameter in net.parameters())
    net.reset_parameters()
    assert (net.params["1", "weight"] == 1).all()
    weight = net.params["0", "weight"]
    assert 0.3 < weight.abs().max() <= 0.5
    assert len(weight.unique()) == weight.numel()


def test_a_layer_of_ones_own_is_drawn_again_by_one_agents_sizes():
    net = mlp(layer_class=Doubled)
    before = net.params["0", "weight"].detach().clone()
    net.reset_parameters()
    assert (net.params["0", "weight"] != before).all()
    assert 0.4 < net.params["0", "weight"].abs().max() <= 0.5


def test_mixers_follow_their_equations_and_torchrl(same_as_torchrl):
    def run(modules, _):
        mixer = modules.QMixer((AGENTS, 2), 4, AGENTS, "cpu")
        q, state = torch.randn(5, 2, AGENTS, 1, requires_grad=True), torch.randn(5, 2, AGENTS, 2)
        mixed = with_gradients(mixer(q, state), q, *mixer.parameters())
        return mixed, mixer.state_dict(), modules.VDNMixer(AGENTS, "cpu")(q)

    same_as_torchrl(run)
    mixer, q, state = QMixer([2], 4, AGENTS), torch.randn(AGENTS, 1), torch.randn(2)
    hidden = nn.functional.elu(q.T @ mixer.hyper_w_1(state).abs().view(AGENTS, 4) + mixer.hyper_b_1(state))
    close(mixer(q, state), hidden @ mixer.hyper_w_final(state).abs() + mixer.V(state))
    q = torch.randn(100, AGENTS, 1, requires_grad=True)
    assert (torch.autograd.grad(mixer(q, torch.randn(2, 100).T).sum(), q)[0] >= 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MultiAgentMLP(4, 2, 3, share_params=True), "needs centralized=True or"),
        (
            lambda: MultiAgentMLP(4, 2, 3, centralized=True, share_params="no"),
            "share_params=False, but got 'no'",
        ),
        (lambda: MultiAgentMLP(4, 2, 0, centralized=True, share_params=True), "n_agents must be a positive"),
        (lambda: mlp(shared=True)(torch.zeros(3, 2, 4)), r"3 agents along dimension -2.*\[3, 2, 4\]"),
        (lambda: MultiAgentConvNet(3, False, False)(torch.zeros(3, 9, 9)), "along dimension -4"),
        (lambda: mlp(norm_class=nn.LazyBatchNorm1d), "LazyBatchNorm1d. Use the form"),
        (lambda: mlp(inputs=None).get_stateful_net(), "is lazy"),
        (lambda: VDNMixer(3)(torch.zeros(5, 3)), r"\[\*batch, 3, 1\], but got shape \[5, 3\]"),
        (lambda: QMixer([2], 4, 3)(torch.zeros(6, 3, 1), torch.zeros(2, 3, 2)), r"state of shape \[6, 2\]"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()


@pytest.mark.parametrize("kind", ["layer norm", "convolutions"])
def test_training_steps_of_other_unshared_layers_are_replayed(kind):
    def program(wrap):
        if kind == "layer norm":
            net, shape = mlp(**OPTIONS[kind]), (4,)
        else:
            net, shape = MultiAgentConvNet(AGENTS, False, False, in_features=2, **CONVOLUTIONS), (2, 6, 5)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)

        @wrap
        def update(x):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()

        for _ in range(8):
            update(torch.randn(5, AGENTS, *shape))
        return snapshot(net)

    replayed(program, at_least=3)

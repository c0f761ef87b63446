"""What changes between calls is followed."""

import copy
import types

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

import rlrs
from rlrs.data import Categorical
from rlrs.envs import ExplorationType, set_exploration_type
from rlrs.modules import EGreedyModule
from tests.capture.twins import CALLS, data, network, replayed, snapshot

OPTIMIZERS = [
    (Adam, {}),
    (Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True, "betas": (0.0, 0.9999)}),
    (AdamW, {"weight_decay": 0.1, "eps": 1e-3}),
    (RMSprop, {}),
    (RMSprop, {"centered": True, "momentum": 0.5, "weight_decay": 0.1, "eps": 0.01}),
    (SGD, {}),
    (SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    (SGD, {"momentum": 0.9, "nesterov": True}),
]


def updater(wrap, net, optimizer):
    @wrap
    def update(x):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()

    return update


def state_of(optimizer):
    return copy.deepcopy(list(optimizer.state_dict()["state"].values()))


@pytest.mark.parametrize(
    ("kind", "options", "form"),
    [
        (*each, form)
        for each in OPTIMIZERS
        for form in ("plain", "foreach", "fused")
        if (each[0], form) != (RMSprop, "fused")
    ],
)
def test_an_optimizer_follows_its_scheduler_with_one_recording(kind, options, form):
    def program(wrap):
        net = network()
        groups = [{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.003}]
        optimizer = kind(groups, lr=0.01, **options, **{} if form == "plain" else {form: True})
        scheduler, update = lr_scheduler.CosineAnnealingLR(optimizer, 60), updater(wrap, net, optimizer)
        for i in range(50):
            update(data(i))
            scheduler.step()
            yield snapshot(net), state_of(optimizer)

    report = replayed(program, at_least=40)
    assert (report.recordings, report.in_torch) == (1, {})


@pytest.mark.parametrize("eps", [1e-8, 1e-10, 1e-22, 0.0])
def test_moments_that_fade_away_move_no_weight_otherwise_than_eagerly(eps):
    def trained(wrap):
        weight = torch.ones(40, requires_grad=True)
        optimizer = Adam([weight], 0.01, (0.5, 0.75), eps)

        @wrap
        def update(gradient):
            optimizer.zero_grad()
            (weight * gradient).sum().backward()
            optimizer.step()

        for i in range(400):
            update(torch.logspace(-21, 0, 40) * (i < 20))
        state = optimizer.state[weight]
        return weight.detach(), torch.cat([state["exp_avg"], state["exp_avg_sq"]])

    def subnormal(x):
        return (x != 0) & (x.abs() < torch.finfo(x.dtype).tiny)

    expected, theirs = trained(lambda function: function)
    weight, ours = trained(lambda function: rlrs.capture(function, strict=True))
    torch.testing.assert_close(weight, expected, equal_nan=True)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1.2e-38)
    assert subnormal(theirs).any()
    assert subnormal(ours).any() == (eps < 1e-10)


@pytest.mark.parametrize("kind", [Adam, SGD])
def test_a_cycle_of_momentum_needs_one_recording(kind):
    def program(wrap):
        net = network()
        optimizer = kind(net.parameters(), lr=0.01)
        scheduler, update = lr_scheduler.OneCycleLR(optimizer, 0.05, 41), updater(wrap, net, optimizer)
        for i in range(40):
            update(data(i))
            scheduler.step()
        return snapshot(net)

    assert replayed(program).recordings == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_learning_rate_in_a_tensor_can_change_inside_and_outside(dtype):
    def program(wrap):
        net, lr = network().to(dtype), torch.tensor(0.01)
        step = updater(lambda each: each, net, Adam(net.parameters(), lr))

        @wrap
        def update(x):
            lr.mul_(0.95)
            step(x)

        for i in range(CALLS):
            update(data(i).to(dtype))
            lr.add_(0.001)
        return snapshot(net)

    assert replayed(program).recordings == 1


def test_a_learning_rate_that_the_function_reads_itself_is_not_frozen():
    def program(wrap):
        net = network()
        optimizer = Adam(net.parameters(), 0.01)
        step = updater(lambda each: each, net, optimizer)

        @wrap
        def update(x):
            step(x)
            return x * max([group["lr"] for group in optimizer.param_groups])

        for i in range(2 * CALLS):
            optimizer.param_groups[0]["lr"] = 0.01 * (1 + i // 13)
            yield update(data(i))

    replayed(program)


def test_an_optimizers_hooks_and_its_subclass_are_replayed():
    class Clipped(Adam):
        def step(self):
            super().step()
            with torch.no_grad():
                self.param_groups[0]["params"][0].clamp_(-0.2, 0.2)

    def program(wrap):
        net = network()
        optimizer = Clipped(net.parameters(), 0.05)
        optimizer.register_step_pre_hook(lambda *_: net[2].bias.grad.zero_() is None or None)
        update = updater(wrap, net, optimizer)
        for i in range(CALLS):
            update(data(i))
        return snapshot(net)

    replayed(program)


def _load_module(s):
    s.net.load_state_dict(network(nn.BatchNorm1d(8), nn.Dropout(0.3)).state_dict())


def _assign_module(s):
    s.net.load_state_dict(network(nn.BatchNorm1d(8), nn.Dropout(0.3)).state_dict(), assign=True)
    s.optimizer.param_groups[0]["params"] = list(s.net.parameters())
    s.optimizer.state.clear()


def _load_optimizer(s):
    state = copy.deepcopy(s.optimizer.state_dict())
    state["state"][0]["exp_avg"].add_(1)
    state["state"][0]["step"].fill_(2)
    s.optimizer.load_state_dict(state)


def _move(s):
    s.net[0].weight.data = s.net[0].weight.data * 2


def _transpose_memory(s):
    s.net[0].weight.data = s.net[0].weight.data.t().contiguous().t()


def _flatten(s):
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(s.net.parameters()).detach(), s.net.parameters()
    )


CHANGES = {
    "module state": _load_module,
    "assigned state": _assign_module,
    "optimizer state": _load_optimizer,
    "moved": _move,
    "other layout": _transpose_memory,
    "views of one vector": _flatten,
    "shared memory": lambda s: s.net.share_memory(),
    "there and back": lambda s: s.net.double().float(),
    "replaced": lambda s: setattr(s.net[0], "bias", nn.Parameter(torch.randn(8))),
    "another layer": lambda s: s.net.__setitem__(3, nn.ELU(torch.rand(()).item())),
    "one more layer": lambda s: s.net.append(nn.Softsign()),
    "mode": lambda s: s.net.train(not s.net.training),
    "dropout": lambda s: setattr(s.net[2], "p", s.net[2].p / 2),
    "frozen": lambda s: s.net[0].weight.requires_grad_(not s.net[0].weight.requires_grad),
    "weight decay": lambda s: s.optimizer.param_groups[0].update(weight_decay=torch.rand(()).item()),
    "cleared state": lambda s: s.optimizer.state.clear(),
    "module hook": lambda s: s.net[3].register_forward_hook(lambda _, __, y: y + 0.1),
    "tensor hook": lambda s: s.net[4].bias.register_hook(lambda grad: grad + 1),
    "patched forward": lambda s: setattr(s.net[3], "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_network_or_the_optimizer_takes_effect_at_once(change):
    def program(wrap):
        net = network(nn.BatchNorm1d(8), nn.Dropout(0.3))
        state = types.SimpleNamespace(net=net, optimizer=Adam(net.parameters(), 0.01, eps=1e-3))
        update = updater(wrap, net, state.optimizer)
        for i in range(45):
            if i in (10, 15, 24, 36):
                CHANGES[change](state)
            update(data(i))
            yield snapshot(net), state_of(state.optimizer)

    replayed(program, at_least=20, atol=1e-4)


def test_a_hook_that_is_removed_stops():
    def program(wrap):
        net = network().requires_grad_(False)
        work, handle = wrap(net), net[1].register_forward_hook(lambda _, __, y: -y)
        for i in range(CALLS):
            if i == 11:
                handle.remove()
            yield work(data(i))

    replayed(program)


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_exploration_follows_its_mode_and_its_schedule(where):
    def program(wrap):
        greedy = EGreedyModule(Categorical(9), 1.0, 0.0, 40)

        @wrap
        def act(td):
            if where == "inside":
                greedy.step()
            return greedy(td)["action"]

        for i in range(2 * CALLS):
            if where == "outside":
                greedy.step()
            with set_exploration_type(ExplorationType.RANDOM if i % 3 else ExplorationType.DETERMINISTIC):
                yield (
                    act(TensorDict(action=torch.zeros(20, dtype=torch.int64), batch_size=[20])),
                    greedy.eps.clone(),
                )

    assert replayed(program).recordings == 2

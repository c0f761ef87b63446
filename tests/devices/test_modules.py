"""Networks, actors, distributions and exploration modules."""

import copy
import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from rlrs import modules
from rlrs.data import Bounded, Categorical, MultiOneHot, OneHot
from rlrs.envs import ExplorationType, set_exploration_type
from rlrs.modules import (
    MLP,
    Actor,
    ActorValueOperator,
    AdditiveGaussianModule,
    Conv3dNet,
    ConvNet,
    DuelingCnnDQNet,
    EGreedyModule,
    NormalParamExtractor,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    QValueModule,
    RandomPolicy,
    TanhModule,
    TanhNormal,
    ValueOperator,
)
from tests.devices.device import CPU, DEVICE, assert_on, copies, syncs
from tests.devices.twins import assert_same, gradients, same_noise

LOW, HIGH = torch.tensor([-1.0, -2.0]), torch.tensor([0.5, 3.0])
CONVOLUTIONS = {"num_cells": [3, 4], "kernel_sizes": 2, "strides": 1}
NETWORKS = {
    MLP: ((3,), {"in_features": 3, "out_features": 2, "norm_class": nn.LayerNorm, "num_cells": [4]}),
    ConvNet: ((2, 5, 5), {"in_features": 2, **CONVOLUTIONS}),
    Conv3dNet: ((2, 4, 4, 4), {"in_features": 2, **CONVOLUTIONS}),
    DuelingCnnDQNet: (
        (2, 5, 5),
        {"out_features": 3, "cnn_kwargs": CONVOLUTIONS, "mlp_kwargs": {"num_cells": 4}},
    ),
}
NETWORKS[modules.NoisyLinear] = (3,), {"in_features": 3, "out_features": 2, "use_exploration_type": False}
NETWORKS[modules.NoisyLazyLinear] = (3,), {"out_features": 2, "use_exploration_type": False}
NETWORKS[modules.MultiAgentMLP] = (
    (2, 3),
    {"n_agent_inputs": 3, "n_agent_outputs": 2, "n_agents": 2, "centralized": True, "share_params": False},
)
NETWORKS[modules.MultiAgentConvNet] = (
    (2, 2, 5, 5),
    {"n_agents": 2, "centralized": False, "share_params": True, "in_features": 2, **CONVOLUTIONS},
)
NETWORKS[MLP][1]["norm_kwargs"] = {"normalized_shape": 4}


def bounded(device):
    return Bounded(LOW, HIGH, device=device)


def gaussian(device, key="observation", **options):
    network = nn.Sequential(MLP(3, 4, num_cells=[4], device=device), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, [key], ["loc", "scale"]),
        ["loc", "scale"],
        spec=bounded(device),
        distribution_class=TanhNormal,
        distribution_kwargs={"low": LOW.to(device), "high": HIGH.to(device)},
        return_log_prob=True,
        **options,
    )


def shared(device):
    trunk = TensorDictModule(nn.Linear(3, 3, device=device), ["observation"], ["hidden"])
    return ActorValueOperator(
        trunk, gaussian(device, "hidden"), ValueOperator(nn.Linear(3, 1, device=device), ["hidden"])
    )


def linear(outputs, device):
    return nn.Linear(3, outputs, device=device)


def drawing(kind, keys, outputs, device, **options):
    network = modules.SafeModule(linear(outputs, device), ["observation"], keys[:1])
    head = modules.SafeProbabilisticModule(
        keys, ["action"], distribution_class=kind, distribution_kwargs=options
    )
    return modules.SafeProbabilisticTensorDictSequential(network, head)


def distributional(device):
    support = torch.linspace(-1, 1, 5, device=device)
    return modules.DistributionalQValueActor(
        MLP(3, (5, 3), device=device), support, spec=OneHot(3, device=device), action_mask_key="mask"
    )


def correlated(device):
    return modules.OrnsteinUhlenbeckProcessModule(bounded(device), x0=LOW, sigma_min=0.1, is_init_key="mask")


def mixing(mixer, *state):
    values = nn.Unflatten(-1, (2, 1))
    return modules.SafeSequential(
        TensorDictModule(values, ["action"], ["values"]),
        TensorDictModule(mixer, ["values", *state], ["mixed"]),
    )


# Each makes its module on a device.
POLICIES = [
    (Actor, lambda d: Actor(linear(2, d), spec=bounded(d), safe=True)),
    (ValueOperator, lambda d: ValueOperator(MLP(5, 1, num_cells=[4], device=d), ["observation", "action"])),
    (ProbabilisticActor, gaussian),
    (ProbabilisticActor, lambda d: gaussian(d, safe=True)),
    (ActorValueOperator, shared),
    (TanhModule, lambda d: TanhModule(["action"], spec=bounded(d), clamp=True)),
    (QValueActor, lambda d: QValueActor(linear(3, d), spec=Categorical(3, device=d), action_mask_key="mask")),
    (QValueActor, lambda d: QValueActor(linear(3, d), spec=OneHot(3, device=d), safe=True)),
    (QValueActor, lambda d: QValueActor(linear(5, d), spec=MultiOneHot([2, 3], device=d))),
    (QValueModule, lambda d: QValueModule("one_hot", "observation")),
    (AdditiveGaussianModule, lambda d: AdditiveGaussianModule(bounded(d), 0.5, std=HIGH, mean=0.1)),
    (AdditiveGaussianModule, lambda d: AdditiveGaussianModule(bounded(CPU), 0.5, safe=True, device=d)),
    (modules.OrnsteinUhlenbeckProcessModule, correlated),
    (modules.DistributionalQValueActor, distributional),
    (modules.VDNMixer, lambda d: mixing(modules.VDNMixer(2, d))),
    (modules.QMixer, lambda d: mixing(modules.QMixer((3,), 4, 2, d), "observation")),
    (modules.Delta, lambda d: drawing(modules.Delta, ["param"], 2, d)),
    (
        modules.TanhDelta,
        lambda d: drawing(modules.TanhDelta, ["param"], 2, d, low=LOW.to(d), high=HIGH.to(d)),
    ),
    (modules.BatchRenorm1d, lambda d: Actor(modules.BatchRenorm1d(3, warmup_steps=0)).to(d)),
]


def rows(device, count=6):
    torch.manual_seed(1)
    mask = torch.tensor([True, False, True]).repeat(count, 1)
    entries = {"observation": 3 * torch.randn(count, 3), "action": torch.randn(count, 2), "mask": mask}
    # Without a device of its own, it would keep a stray output where it is.
    return TensorDict({key: each.to(device) for key, each in entries.items()}, [count])


def test_no_module_is_left_out():
    by_themselves = [EGreedyModule, NormalParamExtractor, OneHotCategorical, RandomPolicy, TanhNormal]
    by_themselves += [modules.IndependentNormal, modules.MaskedCategorical, modules.MaskedOneHotCategorical]
    parts = {type(part) for _, make in POLICIES for part in make(CPU).modules()}
    tested = {*NETWORKS, *(kind for kind, _ in POLICIES), *by_themselves, modules.reset_noise, *parts}
    elsewhere = modules._recurrent.__all__  # In test_recurrent.py.
    assert {getattr(modules, name) for name in modules.__all__ if name not in elsewhere} <= tested


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_network_made_on_the_device(kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    shape, options = NETWORKS[kind]
    ours, theirs, inputs = kind(**options), kind(**options, device=DEVICE), torch.randn(2, 3, *shape)
    on_device = inputs.to(DEVICE)
    expected = ours(inputs)
    expected.square().sum().backward()
    theirs(on_device)  # Lazy layers get their weights.
    theirs.load_state_dict(ours.state_dict())
    with syncs() as waits:
        found = theirs(on_device)
        found.square().sum().backward()
        theirs.apply(modules.reset_noise)
    assert waits == []
    assert_same([found, gradients(theirs)], [expected, gradients(ours)])


@pytest.mark.parametrize("mode", [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC], ids=str)
@pytest.mark.parametrize(("kind", "make"), POLICIES, ids=lambda each: each.__name__)
def test_a_policy_gives_the_cpus_outputs_and_nothing_crosses(kind, make, mode):
    ours = make(CPU)
    with set_exploration_type(mode):
        given = rows(CPU)
        with same_noise():
            expected = copy.deepcopy(ours)(given)
        for policy in (make(DEVICE), copy.deepcopy(ours).to(DEVICE)):
            policy.load_state_dict(ours.state_dict())
            first, second = rows(DEVICE), rows(DEVICE)
            with same_noise():
                assert_same(policy(first), expected)
            with copies() as crossed, syncs() as waits:
                policy(second)
            assert (waits, dict(crossed)) == ([], {})
        given = rows(CPU)
        policy.load_state_dict(ours.state_dict())
        with same_noise():
            assert_same(policy.to(CPU)(given), expected, CPU)


@pytest.mark.parametrize(("home", "device"), [(CPU, DEVICE), (DEVICE, CPU)], ids=["host", "device"])
@pytest.mark.parametrize(
    "make",
    [
        lambda d: AdditiveGaussianModule(bounded(d), 0.5),
        lambda d: AdditiveGaussianModule(bounded(d), 0.5, mean=LOW, std=HIGH, safe=True),
        correlated,
        lambda d: TanhModule(["action"], spec=bounded(d)),
        lambda d: TanhModule(["action"], low=-2.0, high=0.5).to(d),
    ],
)
def test_a_module_that_was_left_behind_acts_where_the_action_is(make, home, device):
    results = []
    for module, given in ((make(CPU), rows(CPU)), (make(home), rows(device))):
        with same_noise():
            results.append(module(given))
    assert_same(results[1], results[0], device)
    assert_on(module, home)


@pytest.mark.parametrize("home", [CPU, DEVICE], ids=["host", "device"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kind", [Categorical, OneHot])
def test_epsilon_greedy_explores_as_often_as_it_should(kind, masked, home):
    module = EGreedyModule(kind(3), 1.0, 0.0, 10, action_mask_key="mask" if masked else None).to(home)
    first = kind(3).encode(torch.tensor(0)).to(DEVICE)
    given = rows(DEVICE, 4000).set("action", first.expand(4000, *first.shape))
    with syncs() as waits:
        module.step(4)
        action = module(given)["action"]
    assert waits == []
    assert_on(action)
    assert (action.dtype, module.eps.item()) == (first.dtype, pytest.approx(0.6))
    index = action.cpu() if kind is Categorical else action.cpu().long().argmax(-1)
    shares = (index.bincount(minlength=3) / 4000).tolist()
    assert shares == pytest.approx([0.7, 0, 0.3] if masked else [0.6, 0.2, 0.2], abs=0.04)
    assert not (masked and shares[1])


@pytest.mark.parametrize("home", [CPU, DEVICE], ids=["host", "device"])
def test_a_random_policy_fills_a_batch_on_the_device(home):
    action = RandomPolicy(bounded(home))(TensorDict(batch_size=[50], device=DEVICE))["action"]
    assert_on(action)
    assert bounded(CPU).is_in(action.cpu())
    assert len(action.cpu().unique()) > 90


@pytest.mark.parametrize(
    "options",
    [
        lambda d: {},
        lambda d: {"low": LOW.to(d), "high": HIGH.to(d), "event_dims": 0},
        lambda d: {"low": LOW, "high": HIGH, "tanh_loc": True, "upscale": HIGH},
        lambda d: {"low": [-1.0, -2.0], "high": torch.tensor(3.0), "safe_tanh": False},
    ],
    ids=["numbers", "device", "host", "list"],
)
def test_tanh_normal(options):
    results = []
    for device in (CPU, DEVICE):
        given, more = rows(device), options(device)
        loc, scale = given["action"].requires_grad_(), given["observation"][:, :2].sigmoid().requires_grad_()
        with same_noise(), syncs() as waits:
            dist = TanhNormal(loc, scale, **more)
            found = [*dist.rsample_and_log_prob((3,)), *dist.sample_and_log_prob(), dist.sample()]
            found += [dist.deterministic_sample, dist.log_prob(loc.detach().tanh() * 0.4)]
            results.append([found, torch.autograd.grad(sum(each.sum() for each in found), [loc, scale])])
        assert waits == []
    assert_same(results[1], results[0], tolerance=1e-3)


def test_the_divergence_of_two_tanh_normals():
    results = []
    for device in (CPU, DEVICE):
        loc, bounds = rows(device)["action"], {"low": LOW.to(device), "high": HIGH.to(device)}
        with syncs() as waits:
            p, q = TanhNormal(loc, 0.5, **bounds), TanhNormal(-loc, 2.0, **bounds)
            results.append(torch.distributions.kl_divergence(p, q))
        assert waits == []
    assert_same(results[1], results[0])


def test_bad_bounds_are_refused_on_the_device_too():
    def actor(device):
        bounds = {"low": HIGH.to(device), "high": LOW.to(device)}
        network = TensorDictModule(nn.Identity(), ["action"], ["loc"])
        return ProbabilisticActor(
            network, ["loc"], distribution_class=TanhNormal, distribution_kwargs={"scale": 1.0, **bounds}
        )

    for make in (
        lambda: TanhNormal(torch.zeros(2, device=DEVICE), 1.0, low=HIGH, high=LOW),
        lambda: actor(DEVICE),
        lambda: actor(CPU).to(DEVICE),
    ):
        with pytest.raises(ValueError, match="low < high"):
            make()


@pytest.mark.parametrize("name", ["logits", "probs"])
def test_one_hot_categorical_waits_only_to_act(name):
    results = []
    for device in (CPU, DEVICE):
        given = rows(device)["observation"].sigmoid().requires_grad_()
        action = torch.eye(3).repeat(2, 1).to(device)
        with syncs() as waits:
            dist = OneHotCategorical(**{name: given})
            found, drawn = [dist.log_prob(action), dist.entropy()], dist.rsample((2000,))
            cost = sum(each.sum() for each in found) + (drawn * action).mean(0).sum()
            results.append([found, torch.autograd.grad(cost, given)])
        assert waits == []
        results[-1].append(dist.mode)
        for draws in (drawn, dist.sample((2000,))):
            assert_same(draws.float().mean(0), dist.probs, device, tolerance=0.06)
    assert_same(results[1], results[0])


@pytest.mark.parametrize(("name", "bad"), [("logits", math.nan), ("probs", -0.1)])
def test_one_hot_categorical_lets_no_bad_parameter_pass(name, bad):
    given = {name: torch.tensor([[0.5, 0.5], [bad, 1.0]], device=DEVICE)}
    dist, action = OneHotCategorical(**given), torch.tensor([0, 1], device=DEVICE)
    for found in (dist.log_prob(action), dist.entropy(), dist.rsample().sum(-1)):
        assert found.isnan().tolist() == [False, True]
    for act in (dist.sample, lambda: dist.mode, lambda: OneHotCategorical(**given, validate_args=True)):
        with pytest.raises(ValueError, match=r"logits|probs"):
            act()


@pytest.mark.parametrize(
    "make",
    [
        lambda x, mask: modules.IndependentNormal(x, 0.5, tanh_loc=True),
        lambda x, mask: modules.MaskedCategorical(x, mask=mask),
        lambda x, mask: modules.MaskedOneHotCategorical(x, indices=2 * mask[:, :2].long()),
    ],
    ids=["normal", "mask", "indices"],
)
def test_scoring_an_action_never_waits(make):
    results = []
    for device in (CPU, DEVICE):
        given = rows(device)
        x = given["observation"].requires_grad_()
        action = make(x.detach(), given["mask"]).mode
        with syncs() as waits:
            dist = make(x, given["mask"])
            found = dist.log_prob(action) + dist.entropy()
            results.append([action, found, torch.autograd.grad(found.sum(), x)])
        assert waits == []
        assert_on(dist.sample(), device)
    assert_same(results[1], results[0])

"""Every loss and target updater: on the device they give the CPU's numbers, and the host does not wait."""

import copy
import weakref

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule, TensorDictSequential
from torch import nn

import rlrs
from rlrs import objectives
from rlrs.data import Bounded
from rlrs.modules import (
    NormalParamExtractor,
    OneHotCategorical,
    ProbabilisticActor,
    QMixer,
    QValueModule,
    TanhModule,
    TanhNormal,
)
from rlrs.objectives import DQNLoss, HardUpdate, LossModule, QMixerLoss, SoftUpdate, TargetNetUpdater
from rlrs.objectives.llm import GRPOLoss
from tests.devices.device import CPU, DEVICE, IS_CUDA, assert_on, syncs
from tests.devices.twins import assert_same, gradients, same_noise, subclasses
from tests.objectives.algorithms import (
    ACTION,
    ALL,
    OBSERVATION,
    OFF_POLICY,
    ON_POLICY,
    Joined,
    loss_class,
    make_batch,
    make_loss,
    networks,
    nudge,
    total,
)

SPEC = Bounded(torch.tensor([-1.0, -2.0]), torch.tensor([1.0, 3.0]))
NOISE = {"policy_noise": torch.tensor([0.1, 0.6]), "noise_clip": torch.tensor([0.05, 0.5])}

# Beside a loss's arguments: its "actor", its "trunk", its "estimator", and "extras" in the batch.
CASES = [(name, {}) for name in ALL]
CASES += [(name, {"extras": True, "trunk": "shared"}) for name in ALL]
CASES += [
    ("dqn", {"double_dqn": True, "action_space": "one_hot", "estimator": "tdlambda", "reduction": "none"}),
    ("ddpg", {"actor": "bounded", "delay_actor": True, "estimator": "td1", "loss_function": "l1"}),
    ("td3", {"actor": "bounded", "action_spec": SPEC, **NOISE}),
    ("td3", {"policy_noise": torch.tensor(0.3), "noise_clip": torch.tensor(0.2), "reduction": "sum"}),
    ("sac", {"actor": "bounded", "target_entropy": "auto", "min_alpha": 0.8, "max_alpha": 2.0}),
    ("sac", {"skip_done_states": True, "fixed_alpha": True, "trunk": "shared", "separate_losses": True}),
    ("sac", {"reduction": "none", "scalar_output_mode": "non_tensor"}),
    ("redq", {"actor": "bounded", "target_entropy": "auto", "sub_sample_len": 3}),
    ("cql", {"actor": "bounded", "with_lagrange": True, "deterministic_backup": False, "num_random": 3}),
    ("cql", {"max_q_backup": True, "num_random": 3, "trunk": "shared"}),
    ("iql", {"actor": "one_hot", "expectile": 0.8, "temperature": 3.0}),
    ("discrete_sac", {"action_space": "one_hot", "skip_done_states": True, "min_alpha": 0.8}),
    ("td3_bc", {"actor": "bounded", "action_spec": SPEC, **NOISE}),
    ("c51", {"action_space": "one_hot", "reduction": "none"}),
    ("a2c", {"actor": "one_hot", "clip_value": 0.1, "estimator": "td0"}),
    ("ppo", {"actor": "heads", "entropy_coeff": {"action_entropy": 0.1, "choice_entropy": 0.2}}),
    ("ppo", {"estimator": "vtrace", "samples_mc_entropy": 3}),
    ("clip_ppo", {"actor": "bounded", "estimator": "gae", "normalize_advantage": True, "clip_value": True}),
    ("clip_ppo", {"clip_epsilon": (0.1, 0.3), "delay_actor": True, "max_importance_ratio": 1.5}),
    ("clip_ppo", {"actor": "one_hot", "normalize_advantage": True, "extras": True}),
    ("reinforce", {"delay_value": True, "clip_value": 0.1, "estimator": "gae"}),
]


def describe(value):
    return value if isinstance(value, str) else "-".join(value) or "defaults"


def actors(kind, device):
    """Networks of rlrs's own, made on ``device``, in place of the usual ones."""

    def layer(outputs, keys, *after):
        return TensorDictModule(
            nn.Sequential(Joined(OBSERVATION, outputs).to(device), *after), "observation", keys
        )

    spec, normal = SPEC.to(device), layer(2 * ACTION, ["loc", "scale"], NormalParamExtractor())
    options = {"in_keys": ["loc", "scale"], "distribution_class": TanhNormal, "return_log_prob": True}
    bounds = {"low": spec.space.low, "high": spec.space.high}
    if kind == "bounded":
        return {
            "stochastic": ProbabilisticActor(normal, spec=spec, distribution_kwargs=bounds, **options),
            "deterministic": TensorDictSequential(
                layer(ACTION, ["action"]), TanhModule(["action"], spec=spec)
            ),
        }
    if kind == "one_hot":
        options |= {"in_keys": ["logits"], "distribution_class": OneHotCategorical}
        return {"stochastic": ProbabilisticActor(layer(ACTION, ["logits"]), **options)}
    heads = TensorDictSequential(
        layer(
            2 * ACTION, [("params", "action", "loc"), ("params", "action", "scale")], NormalParamExtractor()
        ),
        layer(3, [("params", "choice", "logits")]),
    )
    kinds = {"action": TanhNormal, "choice": OneHotCategorical}
    options |= {"in_keys": ["params"], "distribution_class": CompositeDistribution}
    options["distribution_kwargs"] = {"distribution_map": kinds, "extra_kwargs": {"action": bounds}}
    return {"stochastic": ProbabilisticActor(heads, **options)}


def build(name, device, actor=None, trunk="separate", estimator=None, extras=False, **options):
    """The loss, from networks that are on ``device``. Its other arguments are on the CPU."""
    torch.manual_seed(0)
    nets = {key: each.to(device) for key, each in networks(trunk, TanhNormal).items()}
    loss = make_loss(name, nets=nets | (actors(actor, device) if actor else {}), **options)
    if estimator:
        loss.make_value_estimator(estimator, gamma=0.9)
    return loss


def batch_for(name, actor=None, estimator=None, extras=False, action_space="categorical", **_):
    batch = make_batch(name, (2, 4), action_space=action_space)
    if actor == "one_hot":
        batch["action"] = nn.functional.one_hot(batch["action"].argmax(-1), ACTION).float()
    if actor == "heads":
        batch["choice"] = nn.functional.one_hot(batch["observation"][..., :3].argmax(-1), 3)
        batch["choice_log_prob"] = batch["action_log_prob"] / 2
    if estimator and name in ON_POLICY:
        del batch["advantage"], batch["value_target"]
    if extras:
        batch["collector", "mask"] = batch["observation"][..., 0] > -0.5
        batch["shifted_valid"] = batch["observation"][..., 1] > -1
        if name in OFF_POLICY:
            batch["priority_weight"] = batch["observation"][..., 2].sigmoid()
            batch["steps_to_next_obs"] = 1 + (batch["observation"][..., 3:4] > 0).long()
    return batch


def updater_of(loss):
    has_targets = any(key.startswith("target_") and "network" in key for key in loss.state_dict())
    return SoftUpdate(loss, tau=0.25) if has_targets else None


def update(loss, batch, optimizer, updater):
    outputs = loss(batch)
    optimizer.zero_grad()
    total(outputs).backward()
    found = gradients(loss)
    nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
    optimizer.step()
    if updater is not None:
        updater.step()
    return {"outputs": outputs, "gradients": found, "batch": batch, "state": loss.state_dict()}


@pytest.fixture(autouse=True)
def _no_n_step_buffers(monkeypatch):
    """With one alive, an estimator reads its gamma once. ``test_estimators`` counts that."""
    monkeypatch.setattr("rlrs.objectives.value._checks.DISCOUNTS", weakref.WeakKeyDictionary())


def test_no_loss_and_no_updater_is_left_out():
    # GRPO is in test_llm.py.
    assert subclasses(LossModule, objectives) == {
        GRPOLoss,
        QMixerLoss,
        *(loss_class(name) for name, _ in CASES),
    }
    assert subclasses(TargetNetUpdater, objectives) == {SoftUpdate, HardUpdate}


@pytest.mark.parametrize(("name", "options"), CASES, ids=describe)
def test_an_update_equals_the_cpus_and_never_waits(name, options):
    ours, batch = build(name, CPU, **options), batch_for(name, **options)
    losses = [ours]
    # Where the loss was built has no bearing on what a batch holds, and the simulated device is slow.
    if IS_CUDA or "extras" not in options:
        losses.append(build(name, DEVICE, **options))
    if IS_CUDA or options:
        losses.append(build(name, CPU, **options).to(DEVICE))
    updaters = [updater_of(loss) for loss in losses]
    nudge(ours.parameters())
    start = copy.deepcopy(ours.state_dict())
    for loss, updater in zip(losses, updaters, strict=True):
        loss.load_state_dict(start)
        optimizer, rows = torch.optim.SGD(loss.parameters(), 0.1), batch.clone().to(loss.parameter_device())
        with same_noise(), syncs() as waits:
            found = update(loss, rows, optimizer, updater)
        if loss is ours:
            expected = found
            continue
        assert_on(loss)
        assert_same(found, expected)
        assert waits == []


@pytest.mark.parametrize("name", ALL)
def test_an_update_with_the_devices_own_noise_and_adam_never_waits(name):
    loss, rows = build(name, DEVICE), batch_for(name).to(DEVICE)
    optimizer, updater = torch.optim.Adam(loss.parameters(), fused=True), updater_of(loss)
    with syncs() as waits:
        found = update(loss, rows, optimizer, updater)
    assert waits == []
    assert total(found["outputs"]).isfinite()


def test_qmix_equals_the_cpus_and_never_waits():
    keys = [("agents", key) for key in ("action", "action_value", "chosen_action_value")]
    values = TensorDictModule(Joined(OBSERVATION, 3), [("agents", "observation")], [keys[1]])
    local = TensorDictSequential(values, QValueModule("categorical", keys[1], out_keys=keys))
    mixer = TensorDictModule(
        QMixer((OBSERVATION,), 4, 2, CPU), [keys[2], "observation"], ["chosen_action_value"]
    )
    ours, batch, agents = QMixerLoss(local, mixer), make_batch("dqn"), make_batch("dqn", (8, 2))
    batch.update(TensorDict(next={"agents": agents.pop("next")}, agents=agents))
    results = []
    for loss in (copy.deepcopy(ours), ours.to(DEVICE)):
        optimizer, rows = torch.optim.SGD(loss.parameters(), 0.1), batch.clone().to(loss.parameter_device())
        updater = updater_of(loss)
        with syncs() as waits:
            results.append(update(loss, rows, optimizer, updater))
    assert waits == []
    assert_same(results[1], results[0])


@pytest.mark.parametrize("name", ["td3", "sac", "cql"])
def test_a_loss_comes_back_from_the_device(name):
    options = {"actor": "bounded", **({"action_spec": SPEC, **NOISE} if name == "td3" else {})}
    ours, back = build(name, CPU, **options), build(name, DEVICE, **options).to(CPU)
    results = []
    for loss in (ours, back):
        updater_of(loss)
        loss.load_state_dict(ours.state_dict())
        with same_noise():
            results.append(loss(batch_for(name)))
    assert_on(back, CPU)
    assert_same(*results, device=CPU)


def test_td3s_noise_may_be_assigned_and_is_not_stored():
    given = torch.tensor([0.1, 0.6])
    loss, plain = build("td3", CPU, policy_noise=given), build("td3", CPU)
    assert loss.state_dict().keys() == plain.state_dict().keys()
    loss.policy_noise = 0.3
    assert (loss.policy_noise, given.tolist()) == (0.3, pytest.approx([0.1, 0.6]))
    loss.to(DEVICE).noise_clip = given
    assert_same(loss.noise_clip, given)


@pytest.mark.parametrize("kept_on", [CPU, DEVICE], ids=["host", "device"])
def test_coefficients_are_scheduled_without_a_wait(kept_on):
    results = []
    for device in (CPU, DEVICE):
        loss = build("clip_ppo", device, clip_value=0.5)
        rows, epsilon = batch_for("clip_ppo").to(device), torch.tensor(0.05, device=kept_on)
        epsilon = epsilon.cpu() if device == CPU else epsilon
        with same_noise(), syncs() as waits:
            loss.clip_epsilon = loss.clip_value = epsilon
            loss.entropy_coeff, loss.max_importance_ratio, loss.gamma = 0.5, 2.0, 0.5
            results.append(loss(rows))
        assert waits == []
    assert_same(results[1], results[0])


@pytest.mark.parametrize(
    "make",
    [lambda loss: SoftUpdate(loss, tau=0.25), lambda loss: HardUpdate(loss, value_network_update_interval=2)],
)
def test_an_updater_made_before_the_move_updates_weights_and_buffers(make):
    states = []
    for device in (CPU, DEVICE):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(OBSERVATION, 3), nn.BatchNorm1d(3))
        loss = DQNLoss(network, action_space="categorical")
        updater = make(loss)
        nudge(loss.parameters())
        network(torch.randn(8, OBSERVATION))
        before = copy.deepcopy(loss.target_value_network.state_dict())
        loss.to(device)
        with syncs() as waits:
            updater.step()
            updater.step()
        assert waits == []
        states.append(loss.target_value_network.state_dict())
    assert not any(torch.equal(before[key], each) for key, each in states[0].items())
    assert_same(states[1], states[0])


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "options"), CASES[: len(ALL)] + CASES[2 * len(ALL) :], ids=describe)
def test_an_update_is_replayed_as_a_graph(name, options):
    if "scalar_output_mode" in options:
        options = options | {"scalar_output_mode": None}
    loss, batch = build(name, DEVICE, **options), batch_for(name, **options).to(DEVICE)
    updater, optimizer = updater_of(loss), torch.optim.Adam(loss.parameters(), fused=True)

    @rlrs.capture(strict=True)
    def step(rows):
        value = total(loss(rows))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        if updater is not None:
            updater.step()
        return value.detach()

    values = torch.stack([step(batch.clone()) for _ in range(12)])
    assert step.report().replays >= 4
    assert "CUDA graphs" in step.report()
    assert values.isfinite().all()
    assert len(values.unique()) == len(values)

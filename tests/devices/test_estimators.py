"""The value estimators, as functions and as modules."""

import copy
import inspect
import weakref

import pytest
import torch

from rlrs import objectives
from rlrs.data import LazyTensorStorage, TensorDictReplayBuffer
from rlrs.modules import TanhNormal
from rlrs.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace, functional
from rlrs.objectives.value.advantages import ValueEstimatorBase
from tests.devices.device import CPU, DEVICE, assert_on, syncs
from tests.devices.twins import assert_same, subclasses
from tests.objectives.algorithms import make_batch, networks

SHAPE = (3, 7, 2)
FUNCTIONS = list(dict.fromkeys(getattr(functional, name) for name in functional.__all__))
FACTORS = {"gamma": 0.9, "lmbda": 0.8, "rho_thresh": 1.2, "c_thresh": 0.7}
FORMS = {
    "number": lambda number, device: number,
    "host": lambda number, device: torch.tensor(number),
    "device": lambda number, device: torch.tensor(number, device=device),
    "each_step": lambda number, device: (number * torch.linspace(0.8, 1, SHAPE[1])[:, None]).to(device),
}
CASES = [
    (TD0Estimator, {}),
    (TD0Estimator, {"average_rewards": True, "differentiable": True}),
    (TD1Estimator, {}),
    (TDLambdaEstimator, {"lmbda": 0.8, "num_chunks": 2}),
    (TDLambdaEstimator, {"lmbda": torch.linspace(0.5, 1, 5)[:, None], "differentiable": True}),
    (GAE, {"lmbda": 0.8}),
    (GAE, {"lmbda": 0.8, "average_gae": True, "auto_reset_env": True, "differentiable": True}),
    (GAE, {"lmbda": 0.8, "shifted": True}),
    (VTrace, {"rho_thresh": 1.2, "c_thresh": 0.7}),
    (VTrace, {"average_adv": True, "differentiable": True}),
]


@pytest.fixture(autouse=True)
def discounts(monkeypatch):
    """Those of the n-step buffers that are alive, without any that other tests have left."""
    table = weakref.WeakKeyDictionary()
    monkeypatch.setattr("rlrs.objectives.value._checks.DISCOUNTS", table)
    return table


def arguments(function, device, form, dtype=torch.float32):
    torch.manual_seed(0)
    names = "state_value", "next_state_value", "reward", "log_pi", "log_mu"
    given = {name: torch.randn(SHAPE).to(dtype) for name in names}
    given["terminated"] = torch.rand(SHAPE) < 0.15
    given["done"] = given["terminated"] | (torch.rand(SHAPE) < 0.15)
    given = {name: each.to(device) for name, each in given.items()}
    given |= {name: FORMS[form](number, device) for name, number in FACTORS.items()}
    return {name: each for name, each in given.items() if name in inspect.signature(function).parameters}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda each: each.__name__)
def test_a_function_gives_the_cpus_values_and_gradients_without_a_wait(function, form):
    results = []
    for device in (CPU, DEVICE):
        given = arguments(function, device, form)
        leaves = [each for name, each in given.items() if name in ("reward", "next_state_value", "log_pi")]
        with syncs() as waits:
            plain = function(**given)
            for each in leaves:
                each.requires_grad_()
            tracked = function(**given)
            cost = sum(each.square().sum() for each in (tracked if isinstance(tracked, tuple) else [tracked]))
            results.append([plain, tracked, torch.autograd.grad(cost, leaves)])
        assert waits == []
    assert_same(results[1], results[0])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float16, 1e-2), (torch.bfloat16, 5e-2)]
)
def test_other_dtypes_and_another_time_dimension(dtype, tolerance):
    gae = functional.generalized_advantage_estimate
    expected, found = (gae(**arguments(gae, each, "number", dtype), time_dim=0) for each in (CPU, DEVICE))
    assert_same(found, expected, tolerance=tolerance)


def test_tensors_on_two_devices_are_refused():
    given = arguments(functional.reward2go, DEVICE, "number")
    with pytest.raises(ValueError, match="done is on cpu"):
        functional.reward2go(**given | {"done": given["done"].cpu()})


def test_no_estimator_is_left_out():
    assert subclasses(ValueEstimatorBase, objectives) == {kind for kind, _ in CASES}


def steps(device, extras):
    batch = make_batch("ppo", (3, 5)).exclude("advantage", "value_target", "state_value")
    batch["next", "truncated"] = batch["next", "done"] & ~batch["next", "terminated"]
    if extras:
        batch["steps_to_next_obs"] = 1 + (batch["observation"][..., :1] > 0).long()
        batch["collector", "mask"] = (torch.arange(5) < torch.tensor([[5], [3], [4]])).clone()
    return batch.to(device)


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "n_steps_and_padding"])
@pytest.mark.parametrize(
    ("kind", "options"), CASES, ids=lambda each: "-".join(each) if isinstance(each, dict) else each.__name__
)
def test_a_module_gives_the_cpus_values_wherever_its_constants_are(kind, options, extras):
    torch.manual_seed(0)
    on_host = networks(distribution=TanhNormal)
    on_device = {name: copy.deepcopy(each).to(DEVICE) for name, each in on_host.items()}

    def make(nets, **more):
        actor = {"actor_network": nets["stochastic"]} if kind is VTrace else {}
        estimator = kind(gamma=0.9, value_network=nets["v"], **actor, **options, **more)
        if kind is GAE and extras:
            estimator.set_keys(valid=("collector", "mask"))
        return estimator

    def run(estimator, device):
        batch = steps(device, extras)
        reward = batch["next", "reward"].requires_grad_(estimator.differentiable)
        with syncs() as waits:
            estimator(batch)
            cost = batch["value_target"].square().sum()
            slope = torch.autograd.grad(cost, reward) if estimator.differentiable else ()
        # The length of a shifted sequence depends on the number of truncations.
        assert len(waits) == (estimator.shifted and device != CPU)
        return batch, slope

    expected = run(make(on_host), CPU)
    built, moved, left = make(on_device, device=DEVICE), make(on_device).to(DEVICE), make(on_device)
    assert_on([built, moved])
    for estimator in (built, moved, left):
        assert_same(run(estimator, DEVICE), expected)


def test_gamma_is_read_once_to_compare_it_with_an_n_step_buffers(discounts):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(8))
    discounts[buffer] = 0.5
    estimator = TD0Estimator(gamma=0.9, value_network=networks()["v"].to(DEVICE), device=DEVICE)
    batch = steps(DEVICE, extras=True)
    with pytest.warns(UserWarning, match=r"gamma=0\.5"):
        estimator(batch)
    with syncs() as waits:
        estimator(batch)
    assert waits == []

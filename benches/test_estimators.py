"""The value estimators beside TorchRL's looped and vectorised functions, and beside a plain copy.

The "floor" copies, within memory that it already has, as many bytes as the estimator reads and writes.
"""

import functools
import importlib

import pytest
import torch

from rlrs.objectives.value import functional

# The function, its tensors, and how many tensors it returns.
ESTIMATORS = {
    "GAE": ("generalized_advantage_estimate", ["state_value", "next_state_value", "reward"], 2),
    "TD(λ)": ("td_lambda_return_estimate", ["next_state_value", "reward"], 1),
    "TD(1)": ("td1_return_estimate", ["next_state_value", "reward"], 1),
    "TD(0)": ("td0_return_estimate", ["next_state_value", "reward"], 1),
}
PAGE = 4096
WORKLOADS = [
    ("GAE", (300, 500, 1), "number", 40),
    ("TD(1)", (300, 500, 1), "number", 40),
    ("TD(λ)", (300, 500, 1), "number", 40),
    ("GAE", (32, 512, 1), "number", 100),
    ("GAE", (32, 512, 1), "tensor", 100),
    ("GAE", (32, 512, 1), "per-step", 100),
    ("GAE", (1, 512, 1), "number", 20),
    ("GAE", (1, 512, 1), "tensor", 20),
    ("GAE", (1, 512, 1), "per-step", 20),
    ("TD(0)", (300, 500, 1), "number", 1.5),
]


def _contestants(estimator, shape, gamma, device, peers):
    name, floats, outputs = ESTIMATORS[estimator]
    torch.manual_seed(0)
    done = torch.rand(shape, device=device) < 0.1
    tensors = {key: torch.randn(shape, device=device) for key in floats}
    tensors["terminated"] = done & (torch.rand(shape, device=device) < 0.5)
    if estimator != "TD(0)":
        tensors["done"] = done
    if gamma != "number":
        tensors["gamma"] = torch.full(shape if gamma == "per-step" else (), 0.99, device=device)
    arguments = {"gamma": 0.99} | ({"lmbda": 0.95} if estimator in ("GAE", "TD(λ)") else {}) | tensors

    functions = {"rlrs": getattr(functional, name)}
    if peers:
        theirs = importlib.import_module("torchrl.objectives.value.functional")
        functions["TorchRL"] = getattr(theirs, name)
        if estimator != "TD(0)":
            functions["TorchRL vec_"] = getattr(theirs, f"vec_{name}")
    calls = {key: functools.partial(function, **arguments) for key, function in functions.items()}

    moved = sum(x.nbytes for x in tensors.values()) + outputs * tensors["reward"].nbytes
    # Half a page apart: some processors copy ten times more slowly between nearly equal page offsets.
    size, start = moved // 2, moved // 2 // PAGE * PAGE + PAGE * 3 // 2
    memory = torch.ones(start + size, dtype=torch.uint8, device=device)
    source, destination = memory[:size], memory[start:]
    if device == "cpu":
        calls["floor"] = functools.partial(destination.numpy().__setitem__, ..., source.numpy())
    else:
        calls["floor"] = functools.partial(destination.copy_, source)
    return calls


def _targets(calls, ratio):
    """The target is over the faster of TorchRL's two functions, so it must be met over both."""
    return {name: ratio for name in calls if name.startswith("TorchRL")}


@pytest.fixture
def peers(request):
    return not request.config.getoption("--no-peers")


@pytest.mark.parametrize(("estimator", "shape", "gamma", "target"), WORKLOADS, ids=str)
def test_cpu(race, peers, estimator, shape, gamma, target):
    calls = _contestants(estimator, shape, gamma, "cpu", peers)
    race(f"{estimator} {list(shape)}, {gamma} γ", calls, targets=_targets(calls, target))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("estimator", "shape", "gamma"),
    [*(workload[:3] for workload in WORKLOADS), ("GAE", (4096, 1024, 1), "number")],
    ids=str,
)
def test_cuda(race, peers, estimator, shape, gamma):
    def to_the_end(call):
        call()
        torch.cuda.synchronize()

    calls = _contestants(estimator, shape, gamma, "cuda", peers)
    calls = {name: functools.partial(to_the_end, call) for name, call in calls.items()}
    targets = _targets(calls, 10) if estimator == "GAE" else None
    race(f"CUDA {estimator} {list(shape)}, {gamma} γ", calls, targets=targets, rounds=7)

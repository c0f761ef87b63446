import inspect
import math
import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.testing import assert_close

from rlrs.objectives.value import functional as F
from rlrs.objectives.value._checks import checked
from rlrs.objectives.value._equations import evaluate
from rlrs.objectives.value._operator import estimate

from .reference import KINDS, assert_agrees, cases, random_operands, seeded


def arguments(name, shape, dtype=torch.float32, **options):
    """Keyword arguments for the function ``name``."""
    o = random_operands("vtrace", shape, dtype, **options)
    every = {"lmbda": o.trace, "state_value": o.value, "next_state_value": o.next_value, **o._asdict()}
    every |= {"rho_thresh": 1.2, "c_thresh": 0.9}
    return {key: every[key] for key in inspect.signature(getattr(F, name)).parameters if key in every}


def column(*values, dtype=None):
    return torch.tensor(values, dtype=dtype).unsqueeze(-1)


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("torchrl.objectives.value.functional")


@seeded(300)
@given(cases())
def test_rust_agrees_with_a_plain_loop(case):
    assert_agrees(estimate(*case), *case)


@seeded(150)
@given(cases())
def test_log_depth_scan_agrees_with_a_plain_loop(case):
    kind, dim, _ = case
    assert_agrees(evaluate(kind, dim, checked(*case)), *case)


@seeded(100)
@given(cases())
def test_differentiable_path_agrees_with_a_plain_loop(case):
    case[2].reward.requires_grad_()
    assert_agrees([x.detach() for x in estimate(*case)], *case)


@pytest.mark.parametrize("name", F.__all__)
def test_parameters_are_those_of_torchrl(theirs, name):
    ours, expected = (inspect.signature(getattr(module, name)).parameters for module in (F, theirs))
    assert [(p.name, p.default) for p in ours.values()] == [(p.name, p.default) for p in expected.values()]


@pytest.mark.parametrize("name", F.__all__)
@pytest.mark.parametrize(("shape", "time_dim"), [((4, 30, 1), -2), ((2, 3, 20, 2), -2), ((20, 3, 1), 0)])
def test_agrees_with_torchrl(theirs, name, shape, time_dim):
    kwargs = arguments(name, shape) | ({} if name.startswith("td0") else {"time_dim": time_dim})
    assert_close(getattr(F, name)(**kwargs), getattr(theirs, name)(**kwargs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "generalized_advantage_estimate",
        "td0_return_estimate",
        "td1_return_estimate",
        "td_lambda_return_estimate",
    ],
)
def test_agrees_with_torchrl_on_a_discount_for_each_step(theirs, name):
    kwargs = arguments(name, (3, 25, 1), factors="per step")
    assert_close(getattr(F, name)(**kwargs), getattr(theirs, name)(**kwargs))


@pytest.mark.parametrize("name", [name for name in F.__all__ if name != "reward2go"])
def test_terminated_defaults_to_done(name):
    kwargs, function = arguments(name, (3, 25, 1)), getattr(F, name)
    assert_close(
        function(**kwargs | {"terminated": None}), function(**kwargs | {"terminated": kwargs["done"]})
    )


@pytest.mark.parametrize(("terminated", "target"), [(False, 10.0), (True, 1.0)])
def test_a_truncated_step_bootstraps_and_a_terminated_one_does_not(terminated, target):
    zero, reward, next_value = column(0.0), column(1.0), column(10.0)
    steps = (next_value, reward, column(True), column(terminated))
    for got in (
        F.td0_return_estimate(0.9, next_value, reward, column(terminated)),
        F.td1_return_estimate(0.9, *steps),
        F.td_lambda_return_estimate(0.9, 0.5, *steps),
        F.generalized_advantage_estimate(0.9, 0.5, zero, *steps)[1],
        F.vtrace_advantage_estimate(0.9, zero, zero, zero, *steps)[1],
    ):
        assert got.item() == pytest.approx(target)


@pytest.mark.parametrize("differentiable", [False, True])
def test_next_value_of_a_terminated_step_is_ignored_even_if_nan(differentiable):
    next_value = column(0, math.nan, 0, math.nan).requires_grad_(differentiable)
    done = column(False, True, False, True)
    advantage, _ = F.generalized_advantage_estimate(
        0.9, 0.9, torch.zeros(4, 1), next_value, torch.ones(4, 1), done
    )
    assert_close(advantage.detach(), column(1.81, 1, 1.81, 1))


@pytest.mark.parametrize("back_end", [estimate, evaluate])
def test_one_episode_of_100_000_steps_is_finite_and_equals_the_plain_loop(back_end):
    operands = random_operands("gae", (100_000, 1), ends=0)._replace(gamma=1.0, trace=0.5)
    outputs = back_end("gae", -2, operands)
    assert outputs[0].isfinite().all()
    assert_agrees(outputs, "gae", -2, operands)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_accumulate_in_float32(dtype):
    ones = torch.ones(4096, 1, dtype=dtype)
    assert F.reward2go(ones, torch.zeros(4096, 1, dtype=torch.bool), 1)[0].item() == 4096


@pytest.mark.parametrize("shape", [(0, 5, 1), (3, 0, 1), (3, 5, 0)])
@pytest.mark.parametrize("kind", KINDS)
def test_empty_input_gives_empty_output(kind, shape):
    operands = random_operands(kind, shape)
    assert estimate(kind, -2, operands)[0].shape == shape
    assert evaluate(kind, -2, operands)[0].shape == shape


def test_td0_needs_no_dimensions():
    got = F.td0_return_estimate(0.5, torch.tensor(4.0), torch.tensor(1.0), torch.tensor(False))
    assert_close(got, torch.tensor(3.0))


@pytest.mark.parametrize(
    "reward",
    [
        torch.tensor(1.0).expand(2),
        torch._neg_view(-torch.ones(2)),
        torch.frombuffer(bytearray(b"\0" + np.ones(2, np.float32).tobytes()), dtype=torch.float32, offset=1),
        torch.nn.Parameter(torch.ones(2), requires_grad=False),
    ],
    ids=["expanded", "lazily negated", "unaligned", "parameter"],
)
def test_unusual_memory_is_read_by_its_values(reward):
    assert F.reward2go(reward, torch.zeros(2, dtype=torch.bool), 0.5, time_dim=0).tolist() == [1.5, 1]


@pytest.mark.parametrize(
    "gamma", [1, np.float32(1), torch.tensor(1), torch.ones(1), torch.ones(1, 1, 1).double()]
)
def test_one_discount_comes_in_many_types(gamma):
    assert_close(F.reward2go(column(1.0, 1.0), column(False, False), gamma), column(2.0, 1.0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"reward": torch.ones(4, 4)},
            RuntimeError,
            r"done has shape \[4, 4, 1\], but reward has shape \[4, 4\]",
        ),
        ({"state_value": torch.ones(4, 5, 1)}, ValueError, "^state_value has shape"),
        ({"next_state_value": torch.ones(4, 4, 1).double()}, ValueError, "next_state_value.*float64.*reward"),
        ({"reward": torch.ones(4, 4, 1).long()}, ValueError, "reward has dtype torch.int64"),
        ({"terminated": torch.ones(4, 4, 1)}, ValueError, "terminated has dtype torch.float32"),
        (
            {"state_value": torch.ones(4, 4, 1, device="meta")},
            ValueError,
            "state_value is on meta, but reward",
        ),
        ({"gamma": torch.ones(4, 4, 1, device="meta")}, ValueError, "gamma is on meta"),
        ({"gamma": torch.ones(4, 4)}, ValueError, r"gamma has shape \[4, 4\]"),
        ({"lmbda": "0.9"}, TypeError, "lmbda must be a number"),
        ({"done": np.zeros((4, 4, 1), bool)}, TypeError, "done must be a tensor"),
        ({"state_value": torch.ones(4, 4, 1).to_sparse()}, TypeError, "state_value must be a dense tensor"),
        ({"time_dim": 3}, ValueError, "time_dim=3"),
        ({"time_dim": -4}, ValueError, "time_dim=-4"),
    ],
)
def test_bad_input_is_refused_by_name(change, error, message):
    with pytest.raises(error, match=message):
        F.generalized_advantage_estimate(**arguments("generalized_advantage_estimate", (4, 4, 1)) | change)


@pytest.mark.parametrize("name", F.__all__)
def test_no_tensor_may_be_none_and_no_reward_is_broadcast(name):
    kwargs = arguments(name, (4, 4, 1))
    with pytest.raises(ValueError, match="reward has shape"):
        getattr(F, name)(**kwargs | {"reward": torch.ones(4, 4)})
    for key in kwargs.keys() & {"reward", "state_value", "next_state_value", "log_pi"}:
        with pytest.raises(TypeError, match=f"^{key} must be a tensor"):
            getattr(F, name)(**kwargs | {key: None})


def test_rolling_gamma_false_is_refused():
    with pytest.raises(NotImplementedError, match="rolling_gamma"):
        F.td1_return_estimate(**arguments("td1_return_estimate", (4, 1)), rolling_gamma=False)


def test_a_tensor_without_memory_is_refused():
    reward = torch.ones(8, 1)
    reward.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"(?i)storage"):
        F.reward2go(reward, torch.zeros(8, 1, dtype=torch.bool), 0.5)


def test_works_with_a_torch_that_has_no_dlpack_exchange_table():
    script = """
import torch
torch.Tensor.__dlpack_c_exchange_api__ = None
from rlrs.objectives.value.functional import reward2go
done = torch.zeros(2, 1, dtype=torch.bool)
for reward in (torch.ones(3, 1)[1:], torch.ones(2, 2)[:, :1], torch.ones(2, 1, requires_grad=True)):
    assert reward2go(reward, done, torch.tensor(0.5)).tolist() == [[1.5], [1]]
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def _exit_with_whether_equal(operands, expected):
    # NumPy compares, because torch's own thread pool does not survive a fork.
    raise SystemExit(0 if np.array_equal(estimate("gae", -2, operands)[0].numpy(), expected) else 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_give_the_same_result_and_survive_a_fork():
    operands, before = random_operands("gae", (601, 1000, 1)), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = estimate("gae", -2, operands)[0].numpy()
        torch.set_num_threads(2)
        assert np.array_equal(estimate("gae", -2, operands)[0].numpy(), expected)
        context = multiprocessing.get_context("fork")
        child = context.Process(target=_exit_with_whether_equal, args=(operands, expected), daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
    finally:
        torch.set_num_threads(before)

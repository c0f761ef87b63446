import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given

from rlrs.objectives.value import _operator
from rlrs.objectives.value._checks import checked
from rlrs.objectives.value._operator import estimate

from .reference import KINDS, assert_agrees, cases, random_operands, seeded

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


def run_check(name, **environment):
    """Triton chooses between its interpreter and its compiler on import, so each needs a process."""
    command = [sys.executable, "-m", f"{__package__}.triton_checks", name]
    root = Path(__file__).parents[3]
    result = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_interpreted_kernel_agrees_with_a_plain_loop():
    run_check("interpret", TRITON_INTERPRET="1")


def test_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    run_check("compile", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))


def test_a_triton_that_fails_gives_one_warning_and_the_scan_in_torch(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(_operator, "_launcher", lambda: fail)
    monkeypatch.setattr(_operator, "_without_triton", set())
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    operands = random_operands("gae", (3, 20, 1))
    with pytest.warns(UserWarning, match="Failed to find C compiler") as caught:
        found = [_operator._on_cuda("gae", -2, checked("gae", -2, operands)) for _ in range(2)]
    assert len(caught) == 1
    assert_agrees(found[1], "gae", -2, operands)


@pytest.mark.cuda
def test_gpu_without_a_c_compiler(tmp_path):
    run_check("without a compiler", CC=str(tmp_path / "cc"), TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.cuda
@seeded(60)
@given(cases(longest=300, device="cuda"))
def test_gpu_agrees_with_a_plain_loop(case):
    assert_agrees(estimate(*case), *case)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "ends"), [((1, 300_000, 1), 0), ((300, 1500, 1), 0.1), ((1, 500, 300), 0.1)]
)
def test_gpu_agrees_on_large_input(kind, shape, ends):
    operands = random_operands(kind, shape, torch.float64, ends=ends, device="cuda")
    assert_agrees(estimate(kind, -2, operands), kind, -2, operands)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_gpu_gradients_match_finite_differences(kind):
    operands = random_operands(kind, (2, 6, 1), torch.float64, factors="per step", device="cuda")

    def function(gamma, reward):
        return tuple(estimate(kind, -2, operands._replace(gamma=gamma, reward=reward)))

    assert torch.autograd.gradcheck(
        function, (operands.gamma.requires_grad_(), operands.reward.requires_grad_())
    )


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("factors", ["number", "tensor", "per step"])
def test_gpu_call_is_one_launch_and_no_sync(kind, factors):
    operands = random_operands(kind, (32, 512, 1), factors=factors, device="cuda")
    estimate(kind, -2, operands)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            estimate(kind, -2, operands)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()) == 1

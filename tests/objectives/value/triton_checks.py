"""Checks of the Triton kernel that need no GPU. Each runs as a process of its own, from test_triton.py."""

import math
import sys
import warnings

import torch
import triton
from hypothesis import given
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from rlrs.objectives.value import _triton
from rlrs.objectives.value._checks import checked
from rlrs.objectives.value._operator import estimate

from .reference import KINDS, assert_agrees, cases, random_operands, seeded


def _check(kind, dim, operands):
    # Small tiles make short inputs span several tiles and segments.
    assert_agrees(_triton.launch(kind, dim, checked(kind, dim, operands), tile=32), kind, dim, operands)


def interpret():
    @seeded(40)
    @given(cases(longest=40))
    def agrees_with_a_plain_loop(case):
        _check(*case)

    agrees_with_a_plain_loop()
    _triton._PROGRAMS = 3
    for kind in KINDS:
        # Three segments of two tiles: reading ahead to the lane's end, and to an episode's.
        for ends in (0, 0.03):
            _check(kind, 0, random_operands(kind, (190, 1), torch.float64, ends=ends))
        # Several lanes in a tile, in both layouts.
        for shape in ((3, 20, 1), (2, 35, 3)):
            operands = random_operands(kind, shape, factors="per step")
            assert_agrees(_triton.launch(kind, 1, operands, tile=128), kind, 1, operands)
    operands = random_operands("gae", (190, 1), ends=0, factors="per step")
    operands.gamma[100] = math.nan
    _check("gae", 0, operands)


def compile_for_gpus():
    variants = [
        ("gae", (300, 500, 1), torch.float32, "number"),
        ("gae", (1, 100_000, 1), torch.float64, "tensor"),
        ("td0", (30, 50, 1), torch.float16, "number"),
        ("td_lambda", (3, 50, 4), torch.bfloat16, "per step"),
        ("vtrace", (3, 500, 1), torch.float32, "number"),
        ("reward_to_go", (1, 1, 1), torch.float32, "per step"),
    ]
    for kind, shape, dtype, factors in variants:
        operands = random_operands(kind, shape, dtype, factors=factors)
        _, arguments, constants = _triton.plan(kind, -2, operands, [operands.reward] * 2)
        named = dict(zip(_triton.kernel.arg_names, arguments, strict=False))
        # A launch turns a size of 1 into a constant, so this does too.
        constants |= {name: 1 for name in ("lanes", "steps", "width", "segment") if named[name] == 1}
        signature = {name: mangle_type(x) for name, x in named.items()} | dict.fromkeys(
            constants, "constexpr"
        )
        for capability in (80, 90):
            source = ASTSource(_triton.kernel, signature, constants)
            compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
            assert compiled.asm["cubin"]
            assert f"sm_{capability}" in compiled.asm["ptx"]


def without_a_compiler():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kind in KINDS:
            operands = random_operands(kind, (3, 40, 1), device="cuda")
            assert_agrees(estimate(kind, -2, operands), kind, -2, operands)
    assert sum("Triton cannot run" in str(each.message) for each in caught) == 1


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_gpus, "without a compiler": without_a_compiler}[
        sys.argv[1]
    ]()

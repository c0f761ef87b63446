"""Comparing one replay of a function of tensors with eager torch."""

import math

import pytest
import torch
from torch.nn import functional as N
from torch.utils._pytree import tree_leaves

import rlrs

F, I, B = torch.float32, torch.int64, torch.bool  # noqa: E741
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 3.0, -3.0, 6.0, 30.0, -30.0, 100.0, -100.0]
SPECIAL += [math.inf, -math.inf, math.nan]
LAYOUTS = ["contiguous", "transposed", "sliced", "expanded"]


def tensor(*shape, dtype=F, layout="contiguous", values=None, low=None, high=None):
    """A function that draws such a tensor: from ``values``, between the bounds, or else around zero."""

    def fill(shape):
        if values is not None:
            return torch.tensor(values, dtype=dtype)[torch.randint(len(values), shape)]
        if dtype is B:
            return torch.rand(shape) < 0.5
        if not dtype.is_floating_point:
            return torch.randint(-4 if low is None else low, 5 if high is None else high, shape).to(dtype)
        return (2 * torch.randn(shape) if low is None else torch.rand(shape) * (high - low) + low).to(dtype)

    def make():
        if not shape or layout == "contiguous":
            return fill(shape)
        if layout == "transposed":
            return fill(shape[::-1]).permute(*reversed(range(len(shape))))
        if layout == "sliced":
            return fill([2 * size + 1 for size in shape])[(slice(1, None, 2),) * len(shape)]
        return fill((1, *shape[1:])).expand(shape)

    return make


def _strides(each):
    """Those that tell elements apart."""
    pairs = zip(each.shape, each.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and each.numel()]


def check(function, *makers, in_torch=(), exact=False, replays=1, atol=1e-5):
    """Compares results, arguments and the generator's state after replays on fresh arguments.

    ``in_torch`` names the operators that must be left to torch. None allows any.
    """
    captured, call = rlrs.capture(function, strict=True), 0

    def outcome(function):
        torch.manual_seed(call)
        arguments = [make() for make in makers]
        return tree_leaves([function(*arguments), arguments]), torch.get_rng_state()

    while captured._replays < replays:
        call += 1
        assert call < 2 * replays + 8, captured.report()
        before, (ours, state) = captured._replays, outcome(captured)
        if captured._replays > before:
            theirs, wanted_state = outcome(function)
            tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 2e-5, "atol": atol}
            torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
            assert [_strides(each) for each in ours] == [_strides(each) for each in theirs]
            assert torch.equal(state, wanted_state)
    report = captured.report()
    assert report.replays == replays
    if in_torch is not None:
        assert set(report.in_torch) == {f"aten.{name}" for name in in_torch}, report


def with_gradients(function, parameters=()):
    """Also returns the gradients of the floating-point arguments and ``parameters``, for uneven weights."""

    def differentiated(*arguments):
        leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in arguments]
        results = tree_leaves(function(*leaves))
        outputs = [each for each in results if each.requires_grad]
        weights = [torch.arange(1.0, each.numel() + 1).sin().view(each.shape).to(each) for each in outputs]
        inputs = [each for each in (*leaves, *parameters) if each.requires_grad]
        gradients = torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if outputs else ()
        # Some of autograd's formulas choose another layout under any dispatch mode, such as a recorder.
        gradients = [each.contiguous() for each in gradients if each is not None]
        return [each.detach() for each in (*results, *gradients)]

    return differentiated


def accepted(function, *makers):
    """Whether eager torch takes such arguments."""
    try:
        function(*(make() for make in makers))
    except (RuntimeError, TypeError, IndexError):
        return False
    return True


X, FLAGS, INTS = tensor(4, 5), tensor(4, 5, dtype=B), tensor(4, 5, dtype=I)
CUBE, ODD = tensor(3, 4, 5), tensor(9, 40, values=SPECIAL)
UNIT, POSITIVE = tensor(4, 5, low=0.05, high=0.95), tensor(4, 5, low=0.2, high=3)
CLASSES = tensor(4, dtype=I, low=0, high=5)


def cases(name, **named):
    return pytest.mark.parametrize(name, list(named.values()), ids=list(named))


def methods(names):
    return {name: getattr(torch, name, None) or getattr(N, name) for name in names.split()}


def together(*functions):
    return lambda *arguments: [function(*arguments) for function in functions]


def index(*shape, size, negative=False):
    return tensor(*shape, dtype=I, low=-size if negative else 0, high=size)

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from rlrs.objectives.value._equations import evaluate
from rlrs.objectives.value._operator import estimate

from .reference import KINDS, random_operands

every_kind = pytest.mark.parametrize("kind", KINDS)


def as_function(kind, operands, dim=-2):
    """The estimator as a function of its floating tensors, and those tensors."""
    floats = {k: x for k, x in operands._asdict().items() if torch.is_tensor(x) and x.is_floating_point()}

    def function(*tensors):
        return tuple(estimate(kind, dim, operands._replace(**dict(zip(floats, tensors, strict=True)))))

    return function, tuple(floats.values())


@every_kind
@pytest.mark.parametrize(("factors", "shape", "dim"), [("tensor", (2, 5, 1), -2), ("per step", (5, 2), 0)])
def test_gradients_match_finite_differences(kind, factors, shape, dim):
    function, inputs = as_function(
        kind, random_operands(kind, shape, torch.float64, ends=0.3, factors=factors), dim
    )
    inputs = [x.requires_grad_() for x in inputs]
    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@every_kind
def test_an_ignored_nan_reaches_no_gradient(kind):
    operands = random_operands(kind, (3, 20, 1), ends=0.4, factors="tensor")
    if operands.next_value is not None:
        operands.next_value[operands.terminated] = math.nan
    function, inputs = as_function(kind, operands)
    total = sum(x.sum() for x in function(*(x.requires_grad_() for x in inputs)))
    assert all(x.isfinite().all() for x in torch.autograd.grad(total, inputs, materialize_grads=True))


@every_kind
@pytest.mark.parametrize("differentiable", [False, True])
def test_opcheck(kind, differentiable):
    operands = random_operands(kind, (2, 9, 1), factors="per step")
    operands.reward.requires_grad_(differentiable)
    arguments = (kind, -2, [0.0, 0.9, 1.0], operands.gamma, None, None, *operands[3:])
    assert set(torch.library.opcheck(torch.ops.rlrs.estimate, arguments).values()) == {"SUCCESS"}


def test_the_operator_checks_its_own_arguments():
    operands = random_operands("gae", (2, 9, 1))._replace(value=torch.ones(2, 8, 1))
    with pytest.raises(ValueError, match="state_value has shape"):
        torch.ops.rlrs.estimate("gae", -2, [0.9, 0.9, 1.0], None, None, None, *operands[3:])


@every_kind
def test_compiles_to_one_graph_with_gradients(kind):
    torch._dynamo.reset()
    operands = random_operands(kind, (3, 11, 1))
    operands.reward.requires_grad_()
    compiled = torch.compile(lambda *x: estimate(kind, -2, x)[0], fullgraph=True, backend="aot_eager")
    got, expected = compiled(*operands), evaluate(kind, -2, operands)[0]
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(x.square().sum(), operands.reward) for x in (got, expected)))


def test_a_compiled_call_follows_changing_shapes_and_discounts():
    torch._dynamo.reset()
    compiled = torch.compile(lambda *x: estimate("gae", -2, x), fullgraph=True, backend="aot_eager")
    for steps in (5, 6, 7):
        operands = random_operands("gae", (3, steps, 1), seed=steps)
        assert_close(compiled(*operands), estimate("gae", -2, operands))


@every_kind
@pytest.mark.parametrize("dim", [0, -2])
def test_vmap_over_rewards_and_discounts(kind, dim):
    operands = random_operands(kind, (6, 2))
    gammas, rewards = torch.tensor([0.5, 0.7, 0.9]), torch.linspace(-1, 1, 36).view(6, 3, 2)

    def function(gamma, reward):
        return estimate(kind, dim, operands._replace(gamma=gamma, reward=reward))[0]

    expected = torch.stack([function(gammas[i], rewards[:, i]) for i in range(3)])
    assert_close(torch.vmap(function, (0, 1))(gammas, rewards), expected)


@every_kind
def test_torch_func_and_forward_mode_agree_with_autograd(kind):
    operands = random_operands(kind, (7, 1))

    def function(reward):
        return estimate(kind, -2, operands._replace(reward=reward))[0]

    jacobian = torch.autograd.functional.jacobian(function, operands.reward)
    assert_close(torch.func.jacrev(function)(operands.reward), jacobian)
    assert_close(torch.func.jacfwd(function)(operands.reward), jacobian)
    with forward_ad.dual_level():
        result = function(forward_ad.make_dual(operands.reward, torch.ones(7, 1)))
        assert_close(forward_ad.unpack_dual(result).tangent, jacobian.sum((2, 3)))


def test_fake_and_meta_tensors_get_shapes():
    operands = random_operands("gae", (3, 5, 1))
    with FakeTensorMode() as mode:
        fakes = [mode.from_tensor(x) if torch.is_tensor(x) else x for x in operands]
        assert [x.shape for x in estimate("gae", -2, fakes)] == [(3, 5, 1)] * 2
    assert estimate("gae", -2, random_operands("gae", (3, 5, 1), device="meta", factors="tensor"))[0].is_meta


def test_a_tracer_records_the_call_instead_of_its_result():
    function, inputs = as_function("gae", random_operands("gae", (3, 5, 1)))
    others = [x + 1 for x in inputs]
    assert_close(make_fx(function)(*inputs)(*others), function(*others))


def test_a_subclass_stays_a_subclass():
    class Tagged(torch.Tensor):
        pass

    operands = random_operands("gae", (3, 5, 1))
    got = estimate("gae", -2, operands._replace(reward=operands.reward.as_subclass(Tagged)))[0]
    assert type(got) is Tagged
    assert_close(got.as_subclass(torch.Tensor), estimate("gae", -2, operands)[0])


def test_plain_tensors_run_no_torch_operator_but_allocation():
    operands = random_operands("gae", (3, 5, 1))
    with torch.autograd.profiler.profile() as profile:
        estimate("gae", -2, operands)
    assert {event.name for event in profile.function_events} <= {"aten::empty_like", "aten::empty_strided"}

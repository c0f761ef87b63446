"""Distributions, losses, layers and estimators leave nothing to torch, and match it."""

import copy
import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import distributions as D
from torch import nn
from torch.nn import functional as N

import rlrs
from rlrs.modules import ProbabilisticActor, ValueOperator
from rlrs.objectives import value
from rlrs.objectives.value import functional

from .operators import (
    CLASSES,
    CUBE,
    POSITIVE,
    UNIT,
    B,
    I,
    X,
    cases,
    check,
    index,
    methods,
    tensor,
    with_gradients,
)


def normal(x, y):
    return D.Normal(x, y, validate_args=True)


DISTRIBUTIONS = {
    "normal": normal,
    "independent": lambda x, y: D.Independent(normal(x, y), 1, validate_args=True),
    "categorical": lambda x, y: D.Categorical(logits=x, validate_args=True),
    "categorical_of_probabilities": lambda x, y: D.Categorical(probs=y, validate_args=True),
    "one_hot": lambda x, y: D.OneHotCategorical(logits=x, validate_args=True),
    "straight_through": lambda x, y: D.OneHotCategoricalStraightThrough(logits=x, validate_args=True),
    "bernoulli": lambda x, y: D.Bernoulli(logits=x, validate_args=True),
    "bernoulli_of_probabilities": lambda x, y: D.Bernoulli(probs=x.sigmoid(), validate_args=True),
    "uniform": lambda x, y: D.Uniform(x, x + y, validate_args=True),
    "tanh": lambda x, y: D.TransformedDistribution(
        normal(x / 8, y / 8), [D.TanhTransform(), D.AffineTransform(1.0, 2.0)], validate_args=True
    ),
}


@cases("make", **DISTRIBUTIONS)
def test_a_distribution_leaves_nothing_to_torch(make):
    def used(x, y):
        p, q = make(x, y), make(x * 0.5, y + 1)
        drawn = [p.sample(), p.rsample() if p.has_rsample else p.sample()[None]]
        results = [*drawn, *map(p.log_prob, drawn)]
        if not isinstance(p, D.TransformedDistribution):
            results += [p.entropy(), p.mean.nan_to_num(), p.mode.nan_to_num(), D.kl_divergence(p, q)]
        return results

    check(with_gradients(used), X, POSITIVE, atol=1e-4)


LOSSES = {
    **{name: (loss, X, X) for name, loss in methods("mse_loss l1_loss smooth_l1_loss huber_loss").items()},
    "wide_smooth_l1": (lambda x, y, **r: N.smooth_l1_loss(x, y, beta=2.5, **r), X, X),
    "sharp_smooth_l1": (lambda x, y, **r: N.smooth_l1_loss(x, y, beta=0.0, **r), X, X),
    "narrow_huber": (lambda x, y, **r: N.huber_loss(x, y, delta=0.3, **r), X, X),
    "empty_mse": (N.mse_loss, tensor(0, 2), tensor(0, 2)),
    "cross_entropy": (N.cross_entropy, X, CLASSES),
    "one_cross_entropy": (N.cross_entropy, tensor(5), index(size=5)),
    "soft_cross_entropy": (N.cross_entropy, X, UNIT),
    "sequence_cross_entropy": (N.cross_entropy, CUBE, index(3, 5, size=4)),
    "ignoring_cross_entropy": (N.cross_entropy, X, tensor(4, dtype=I, values=[-100, 1, 2])),
    "all_ignored": (N.cross_entropy, X, tensor(4, dtype=I, values=[-100])),
    "weighted_cross_entropy": (
        lambda x, y, w, **r: N.cross_entropy(x, y, w.detach(), ignore_index=2, label_smoothing=0.1, **r),
        *(X, CLASSES, tensor(5, low=0.5, high=2)),
    ),
    "bce": (N.binary_cross_entropy, UNIT, UNIT),
    "certain_bce": (
        lambda x, y, **r: N.binary_cross_entropy(x, y.detach(), **r),
        *[tensor(4, 5, values=[0.0, 1.0, 0.5])] * 2,
    ),
    "weighted_bce": (
        lambda x, y, w, **r: N.binary_cross_entropy(x, y, w.detach(), **r),
        UNIT,
        UNIT,
        POSITIVE,
    ),
    "bce_with_logits": (N.binary_cross_entropy_with_logits, X, UNIT),
    "weighted_bce_with_logits": (
        lambda x, y, w, **r: N.binary_cross_entropy_with_logits(
            x, y, w.detach(), pos_weight=w[0].detach(), **r
        ),
        *(X, UNIT, POSITIVE),
    ),
    "kl_div": (lambda x, y, **r: N.kl_div(x, y, **r), X, UNIT),
}


@pytest.mark.filterwarnings("ignore:reduction")
@cases("case", **LOSSES)
def test_a_loss_and_its_gradients_leave_nothing_to_torch(case):
    loss, *makers = case
    for reduction in ("none", "mean", "sum"):
        check(with_gradients(lambda *tensors, how=reduction: loss(*tensors, reduction=how)), *makers)


LAYERS = {
    "layer_norm": (lambda: nn.LayerNorm(5), CUBE),
    "wide_layer_norm": (lambda: nn.LayerNorm((4, 5), elementwise_affine=False), CUBE),
    "unbiased_layer_norm": (lambda: nn.LayerNorm(5, bias=False), tensor(3, 4, 5, layout="transposed")),
    "rms_norm": (lambda: nn.RMSNorm(5), CUBE),
    "group_norm": (lambda: nn.GroupNorm(2, 4), CUBE),
    "flat_group_norm": (lambda: nn.GroupNorm(2, 8, affine=False), tensor(3, 8)),
    "batch_norm": (lambda: nn.BatchNorm1d(5), X),
    "sequence_batch_norm": (lambda: nn.BatchNorm1d(4, momentum=0.3, affine=False), CUBE),
    "untracked_batch_norm": (lambda: nn.BatchNorm1d(5, track_running_stats=False), X),
    "instance_norm": (lambda: nn.InstanceNorm1d(4, affine=True), CUBE),
    "dropout": (lambda: nn.Dropout(0.3), CUBE),
    "even_dropout": (lambda: nn.Dropout(0.5), tensor(3, 4, 5, layout="transposed")),
    "prelu": (lambda: nn.PReLU(4), CUBE),
    "glu": (lambda: nn.GLU(1), CUBE),
    "embedding": (lambda: nn.Embedding(6, 3), index(4, 5, size=6)),
    "padded_embedding": (lambda: nn.Embedding(3, 4, padding_idx=1), index(9, size=3)),
    "gru_cell": (lambda: nn.GRUCell(5, 6), X, tensor(4, 6)),
    "lstm_cell": (lambda: nn.LSTMCell(5, 6), X),
}


@cases("case", **LAYERS)
@pytest.mark.parametrize("training", [True, False])
def test_a_layer_with_its_gradients_and_statistics_leaves_nothing_to_torch(case, training):
    build, *makers = case
    torch.manual_seed(0)
    ours = build().train(training)
    for each in (*ours.parameters(), *(each for each in ours.buffers() if each.is_floating_point())):
        each.detach().uniform_(0.5, 1.5)
    theirs = copy.deepcopy(ours)
    captured = rlrs.capture(with_gradients(ours, list(ours.parameters())), strict=True)
    for call in range(6):
        outcomes = []
        for layer, step in ((ours, captured), (theirs, with_gradients(theirs, list(theirs.parameters())))):
            torch.manual_seed(call)
            outcomes.append([step(*(make() for make in makers)), list(layer.buffers())])
        torch.testing.assert_close(*outcomes, rtol=1e-4, atol=2e-5)
    assert captured.report().replays == 3
    assert captured.report().in_torch == {}


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("limit", [0.5, 1e3])
def test_clipping_gradients_leaves_nothing_to_torch(foreach, limit):
    def clipped(*gradients):
        parameters = [torch.zeros_like(each) for each in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        norms = [nn.utils.clip_grad_norm_(parameters, limit, p, foreach=foreach) for p in (2, math.inf, 1)]
        nn.utils.clip_grad_value_(parameters, limit / 99, foreach=foreach)
        return norms

    check(clipped, X, tensor(), tensor(7))


ESTIMATES = {
    "gae": lambda g, v, n, r, d, t, **o: functional.generalized_advantage_estimate(
        g, 0.8, v, n, r, d, t, **o
    ),
    "td0": lambda g, v, n, r, d, t, **o: functional.td0_advantage_estimate(g, v, n, r, d, t),
    "td1": lambda g, v, n, r, d, t, **o: functional.td1_advantage_estimate(g, v, n, r, d, t, **o),
    "td_lambda": lambda g, v, n, r, d, t, **o: functional.td_lambda_return_estimate(g, 0.7, n, r, d, t, **o),
    "vtrace": lambda g, v, n, r, d, t, **o: functional.vtrace_advantage_estimate(
        g, v / 4, n / 4, v, n, r, d, t, 1.2, 0.9, **o
    ),
    "reward2go": lambda g, v, n, r, d, t, **o: functional.reward2go(r, d, g, **o),
}


@cases("estimate", **ESTIMATES)
@pytest.mark.parametrize(("shape", "time_dim"), [((3, 9, 1), -2), ((9, 3, 2), 0), ((2, 1, 1), -2)])
def test_an_estimator_and_its_gradients_leave_nothing_to_torch(estimate, shape, time_dim):
    def estimated(gamma, values, following, reward, truncated, terminated):
        steps = values, following, reward, truncated | terminated, terminated
        return [estimate(each, *steps, time_dim=time_dim) for each in (0.9, gamma)]

    flags = tensor(*shape, dtype=B, values=[True] + [False] * 5)
    makers = [
        tensor(*shape, low=0.5, high=1),
        tensor(*shape),
        tensor(*shape, layout="sliced"),
        tensor(*shape),
    ]
    check(estimated, *makers, flags, flags)
    check(with_gradients(estimated), *makers, flags, flags)


@cases(
    "build",
    gae=lambda **options: value.GAE(lmbda=0.8, average_gae=True, **options),
    td0=value.TD0Estimator,
    td1=value.TD1Estimator,
    td_lambda=lambda **options: value.TDLambdaEstimator(lmbda=0.8, **options),
)
@pytest.mark.parametrize("differentiable", [False, True])
def test_an_estimator_module_leaves_nothing_to_torch(build, differentiable):
    torch.manual_seed(0)
    critic = ValueOperator(nn.Linear(4, 1), in_keys=["observation"])
    module = build(gamma=0.9, value_network=critic, differentiable=differentiable)

    def estimated(observations, reward, done):
        following = {"observation": observations[:, 1:], "reward": reward, "done": done, "terminated": done}
        steps = module(TensorDict({"observation": observations[:, :-1], "next": following}, [3, 6]))
        return steps["advantage"], steps["value_target"]

    flags = tensor(3, 6, 1, dtype=B, values=[True, False, False])
    check(with_gradients(estimated, list(critic.parameters())), tensor(3, 7, 4), tensor(3, 6, 1), flags)


def test_the_vtrace_module_leaves_nothing_to_torch():
    torch.manual_seed(0)
    critic = ValueOperator(nn.Linear(4, 1), in_keys=["observation"])
    logits = TensorDictModule(nn.Linear(4, 3), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, in_keys=["logits"], distribution_class=D.Categorical, return_log_prob=True
    )
    module = value.VTrace(gamma=0.9, actor_network=actor, value_network=critic, differentiable=True)

    def estimated(observations, reward, done, action):
        following = {"observation": observations[:, 1:], "reward": reward, "done": done, "terminated": done}
        taken = {"action": action, "action_log_prob": torch.full((3, 6), -1.0)}
        steps = module(TensorDict({"observation": observations[:, :-1], "next": following, **taken}, [3, 6]))
        return steps["advantage"], steps["value_target"]

    makers = tensor(3, 7, 4), tensor(3, 6, 1), tensor(3, 6, 1, dtype=B), index(3, 6, size=3)
    check(with_gradients(estimated, list(critic.parameters())), *makers)


@cases(
    "case",
    float64=(lambda x: (x.double().exp() * x).float() + 1, ["_to_copy", "exp", "mul"]),
    uint8=(lambda x: (x.abs() * 9).byte().add(200) / 255 + x, ["_to_copy", "add", "div"]),
    int32_index=(lambda x: x[(x[0] > 0).int()] * 2, ["_to_copy", "index"]),
    convolution=(lambda x: N.conv1d(x[None] + 1, x.view(1, 4, 5)[..., :2]).relu(), ["convolution"]),
    sort=(lambda x: [each * 2 for each in (x + 1).sort(0)], ["sort"]),
    in_place=(lambda x: (x + 1).t().tril_().sum(0), ["tril_"]),
    floor_division=(lambda x: torch.div(x, 0.3, rounding_mode="floor"), ["div"]),
    decimals=(lambda x: x.round(decimals=1), ["round"]),
    other_norm=(lambda x: torch.linalg.vector_norm(x, 3), ["linalg_vector_norm"]),
    bits=(lambda x: (x * 9).long() & 5, ["bitwise_and"]),
    scaled_index_add=(lambda x: x.index_add(0, torch.arange(4), x, alpha=2), ["index_add"]),
    multiplying_scatter=(lambda x: x.scatter(0, (x > 0).long(), 2.0, reduce="multiply"), ["scatter"]),
    separate_indices=(lambda x: x.view(2, 2, 5)[torch.arange(2), :, torch.arange(2)], ["index"]),
    no_product=(lambda x: torch.addmm(x, x[:, :4] * math.nan, x, alpha=0), ["addmm"]),
    integer_product=(lambda x: x.long() @ x.long().t(), ["mm"]),
    counted_embedding=(
        with_gradients(lambda x: N.embedding((x > 0).long(), x, scale_grad_by_freq=True)),
        ["embedding_dense_backward"],
    ),
)
def test_other_dtypes_and_operators_are_left_to_torch(case):
    check(case[0], X, in_torch=case[1], replays=2)

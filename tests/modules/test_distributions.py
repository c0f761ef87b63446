import pytest
import torch
from torch import distributions

from rlrs.modules.distributions import IndependentNormal, OneHotCategorical, TanhDelta, TanhNormal

OPTIONS = [
    {},
    {"low": 0.0, "high": 4.0},
    {"low": torch.tensor([-1.0, -2.0, 0.0]), "high": torch.tensor([1.0, 3.0, 0.5])},
    {"tanh_loc": True, "upscale": 2.0, "low": -2.0, "high": 2.0},
    {"event_dims": 0},
    {"event_dims": 2, "safe_tanh": False},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_tanh_normal_has_torchrls_values_and_gradients(same_as_torchrl, options):
    def run(modules, _):
        loc = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
        scale = (torch.rand(5, 3, dtype=torch.float64) * 0.5 + 0.2).requires_grad_()
        dist = modules.TanhNormal(loc, scale, **options)
        action = dist.rsample((2,))
        outputs = [action, dist.deterministic_sample, dist.log_prob(action), dist.log_prob(dist.sample())]
        outputs += [*dist.rsample_and_log_prob(), *dist.sample_and_log_prob()]
        gradients = [
            torch.autograd.grad(x.square().sum(), (loc, scale), retain_graph=True, materialize_grads=True)
            for x in outputs
            if x.requires_grad
        ]
        return outputs, gradients, tuple(dist.batch_shape), tuple(dist.event_shape)

    same_as_torchrl(run, atol=1e-5, rtol=1e-5)


def test_a_saturated_tanh_normal_has_torchrls_gradient(same_as_torchrl):
    def run(modules, _):
        loc = torch.tensor([[30.0], [-30.0]], requires_grad=True)
        dist = modules.TanhNormal(loc, torch.ones(2, 1))
        log_prob = dist.log_prob(dist.rsample())
        return log_prob, torch.autograd.grad(log_prob.sum(), loc)

    same_as_torchrl(run, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tanh_loc", [False, True])
@pytest.mark.parametrize("bound", [float, torch.tensor])
def test_other_bounds_only_move_and_stretch_the_action(tanh_loc, bound):
    loc = torch.tensor([0.0, -0.7, 1.2])
    unit = TanhNormal(loc, 1.0, tanh_loc=tanh_loc)
    moved = TanhNormal(loc, 1.0, low=bound(35.0), high=bound(45.0), tanh_loc=tanh_loc)
    assert moved.deterministic_sample[0] == 40
    torch.testing.assert_close(moved.deterministic_sample, 40 + 5 * unit.deterministic_sample)
    action = torch.tensor([0.5, -0.25, 0.0])
    expected = unit.log_prob(action) - 3 * torch.tensor(5.0).log()
    torch.testing.assert_close(moved.log_prob(40 + 5 * action), expected)


def test_a_saturated_draw_is_scored_exactly_outside_acting():
    dist = TanhNormal(torch.full((1000, 1), 30.0), 1.0)
    # log N(x) - log(1 - tanh(x)²) is close to log N(x) + 2x - log 4.
    assert dist.rsample_and_log_prob()[1].mean() == pytest.approx(60 - 1.386 - 1.419, abs=0.3)


def test_the_density_integrates_to_one():
    grid = torch.linspace(1, 4, 20_001, dtype=torch.float64)
    dist = TanhNormal(torch.tensor([0.3], dtype=torch.float64), 0.7, low=1.0, high=4.0)
    assert torch.trapezoid(dist.log_prob(grid[:, None]).exp(), grid) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_everything_is_finite_at_the_bounds(dtype):
    loc = torch.tensor([-50.0, 0.0, 50.0], dtype=dtype, requires_grad=True)
    bounds = torch.tensor([[-2.0] * 3, [2.0] * 3], dtype=dtype, requires_grad=True)
    dist = TanhNormal(loc, 1.0, low=-2.0, high=2.0)
    total = dist.log_prob(bounds).sum() + dist.log_prob(dist.rsample()) + dist.rsample_and_log_prob()[1]
    assert all(x.isfinite().all() for x in (total, *torch.autograd.grad(total, (loc, bounds))))
    assert (dist.sample((50,)).abs() < 2).all()


def test_kl_is_that_of_the_normals():
    p, q = TanhNormal(torch.zeros(2), 1.0), TanhNormal(torch.ones(2), 1.0)
    assert distributions.kl_divergence(p, q) == 1
    with pytest.raises(NotImplementedError, match="equal bounds"):
        distributions.kl_divergence(p, TanhNormal(torch.ones(2), 1.0, high=2.0))


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: TanhNormal(torch.zeros(2), 1.0, low=1.0), "low < high"),
        (lambda: TanhNormal(torch.zeros(2), 1.0, low=torch.tensor([0.0, 2.0])), "low < high"),
        (lambda: TanhNormal(torch.zeros(2), 1.0, high=torch.inf), "finite"),
        (lambda: TanhNormal(torch.zeros(2), 1.0, high=torch.tensor([1, torch.inf])), "finite"),
        (lambda: TanhNormal(torch.zeros(2), 1.0, event_dims=2), "event_dims"),
        (lambda: TanhNormal(torch.zeros(4, 1), 1.0).log_prob(torch.zeros(4)), r"\[4\].*\[1\]"),
        (lambda: OneHotCategorical(torch.zeros(4, 3)).log_prob(torch.zeros(4)), "length 3"),
    ],
)
def test_bad_input_is_named(call, match):
    with pytest.raises(ValueError, match=match):
        call()


def test_tanh_normal_works_under_vmap():
    loc, action = torch.randn(4, 2), torch.rand(2)
    mapped = torch.vmap(lambda row: TanhNormal(row, 1.0, high=torch.ones(2)).log_prob(action))(loc)
    torch.testing.assert_close(mapped, TanhNormal(loc, 1.0).log_prob(action))


def test_one_hot_categorical_is_torchrls(same_as_torchrl):
    def run(modules, _):
        logits = torch.randn(5, 3, requires_grad=True)
        dist = modules.OneHotCategorical(logits)
        action, relaxed = dist.sample((2,)), dist.rsample()
        gradient = torch.autograd.grad(relaxed[:, 0].sum(), logits)
        return action, dist.log_prob(action), dist.entropy(), dist.mode, relaxed, gradient

    same_as_torchrl(run)


def test_one_hot_categorical_breaks_ties_and_reads_bools():
    dist = OneHotCategorical(probs=torch.tensor([0.2, 0.4, 0.4]))
    assert dist.deterministic_sample.tolist() == [0, 1, 0]
    assert dist.log_prob(torch.tensor([True, False, False])).exp() == pytest.approx(0.2)


def test_bounds_with_more_dimensions_than_loc_widen_the_batch():
    dist = TanhNormal(torch.zeros(2), torch.ones(2), low=-torch.ones(3, 2), high=torch.ones(3, 2))
    action = dist.sample()
    assert (dist.batch_shape, action.shape, dist.log_prob(action).shape) == ((3,), (3, 2), (3,))
    assert not torch.equal(action[0], action[1])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("IndependentNormal", {"scale": 0.5}),
        ("IndependentNormal", {"scale": torch.exp, "event_dim": 2}),
        ("Delta", {}),
        ("Delta", {"batch_shape": (4,), "event_shape": (3, 2)}),
        ("TanhDelta", {}),
        ("TanhDelta", {"low": -torch.tensor([1.0, 3.0]), "high": torch.tensor([1.0, 3.0]), "event_dims": 2}),
    ],
)
def test_normal_and_deterministic_distributions_are_torchrls(same_as_torchrl, name, options):
    def run(modules, data):
        given = torch.randn(4, 3, 2, requires_grad=True)
        dist = getattr(modules, name)(given, **options)
        action = dist.rsample((2,))
        scores = [dist.log_prob(action / 2), *([] if name == "TanhDelta" else [dist.log_prob(action)])]
        shapes = list(dist.batch_shape), list(dist.event_shape)
        return (
            action,
            dist.mode,
            dist.deterministic_sample,
            scores,
            shapes,
            torch.autograd.grad(action.sum(), given),
        )

    same_as_torchrl(run)


def test_tanh_delta_is_centred_between_its_bounds_and_checks_them():
    dist = TanhDelta(torch.tensor([0.0, 1.0, 50.0]), low=0.0, high=100.0)
    torch.testing.assert_close(dist.sample(), 50 + 50 * torch.tensor([0.0, 1.0, 50.0]).tanh())
    assert dist.sample().max() < 100
    assert dist.log_prob(dist.sample()) == torch.inf
    with pytest.raises(ValueError, match="TanhDelta needs finite bounds"):
        TanhDelta(torch.zeros(2), low=1.0, high=0.0)


def test_tanh_loc_bounds_the_mean_of_an_independent_normal():
    assert IndependentNormal(torch.tensor([99.0]), 1.0, upscale=2.0, tanh_loc=True).mean.item() == 2

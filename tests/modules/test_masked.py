"""Categorical distributions with forbidden actions."""

import math

import pytest
import torch

from rlrs.modules import MaskedCategorical, MaskedOneHotCategorical

MASK = torch.tensor([[1, 0, 1, 1], [0, 1, 1, 0], [0, 0, 0, 1]]).bool()
CHOICES = {
    "mask": {"mask": MASK},
    "finite": {"mask": MASK, "neg_inf": -30.0},
    "indices": {"indices": torch.tensor([[3, 0], [1, 2], [2, 3]])},
    "padded": {"indices": torch.tensor([[3, 0], [1, 2], [-1, 3]]), "padding_value": -1},
}


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("choices", CHOICES)
def test_draws_and_gradients_are_torchrls(same_as_torchrl, choices, one_hot):
    def run(modules, data):
        logits = torch.randn(3, 4, requires_grad=True)
        kind = modules.MaskedOneHotCategorical if one_hot else modules.MaskedCategorical
        dist, any_action = kind(logits=logits, **CHOICES[choices]), torch.tensor([1, 1, 0])
        action, any_action = dist.sample(), torch.eye(4)[any_action] if one_hot else any_action
        scores = [dist.log_prob(action), dist.probs]
        if one_hot and choices != "padded":  # TorchRL's raises on the padding.
            scores.append(dist.rsample())
        gradients = [torch.autograd.grad(each.sin().sum(), logits, retain_graph=True) for each in scores]
        return (
            action,
            dist.sample((5,)),
            dist.deterministic_sample,
            dist.log_prob(any_action),
            scores,
            gradients,
        )

    same_as_torchrl(run)


@pytest.mark.parametrize("name", ["logits", "probs"])
@pytest.mark.parametrize("choices", ["mask", "padded"])
def test_it_is_the_distribution_of_the_allowed_actions_alone(name, choices):
    given = torch.rand(3, 4, requires_grad=True)
    dist = MaskedCategorical(**{name: given}, **CHOICES[choices])
    allowed = [[0, 2, 3] if choices == "mask" else [0, 3], [1, 2], [3]]
    parts = [torch.distributions.Categorical(**{name: given[i, row]}) for i, row in enumerate(allowed)]
    found = 100 * dist.entropy() + dist.log_prob(torch.tensor([0, 1, 3]))
    expected = torch.stack([100 * part.entropy() + part.log_prob(torch.tensor(0)) for part in parts])
    both = [(each, torch.autograd.grad(each.sum(), given)) for each in (found, expected)]
    torch.testing.assert_close(*both, atol=1e-3, rtol=1e-4)
    assert [sorted(set(draws)) for draws in dist.sample((300,)).T.tolist()] == allowed


@pytest.mark.parametrize("kind", [MaskedCategorical, MaskedOneHotCategorical])
def test_a_row_that_allows_nothing_can_be_scored_but_not_played(kind):
    logits = torch.randn(3, 4, requires_grad=True)
    dist = kind(logits, mask=MASK & torch.tensor([[True], [False], [True]]))
    assert dist.entropy()[1].item() == pytest.approx(math.log(4))
    (gradient,) = torch.autograd.grad(dist.entropy().sum(), logits)
    assert gradient.isfinite().all()
    assert not gradient[1].any()
    for act in (dist.sample, lambda: dist.mode):
        with pytest.raises(ValueError, match="allows no action"):
            act()


@pytest.mark.parametrize("shape", [(3, 4), (4,)])
def test_the_entropy_is_among_the_allowed_actions_and_rows_may_share_logits(same_as_torchrl, shape):
    def run(modules, data):
        logits = torch.randn(shape, requires_grad=True)
        dist = modules.MaskedCategorical(logits, mask=MASK, neg_inf=-2.0)
        return dist.probs, dist.entropy(), torch.autograd.grad(dist.entropy().sum(), logits)

    same_as_torchrl(run)


def test_a_mask_may_be_of_integers_and_shared_by_the_rows():
    logits = torch.randn(3, 4)
    expected = MaskedCategorical(logits, mask=MASK[0].expand(3, 4)).probs
    assert torch.equal(MaskedCategorical(logits, mask=MASK[0].to(torch.int8)).probs, expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": MASK, "indices": MASK.long()},
        {"mask": MASK.float()},
        {"mask": MASK[:, :1]},
        {"mask": MASK[:, None]},
        {"mask": MASK, "probs": MASK / 2},
    ],
)
def test_what_is_no_mask_is_refused(options):
    with pytest.raises(ValueError, match=r"exactly one|bools or integers"):
        MaskedCategorical(torch.zeros(3, 4), **options)

"""The pure functions, on numbers worked out by hand and on shapes that they must refuse."""

import math

import pytest
import torch

from rlrs.objectives import functional as F

t = torch.tensor
ROW, COLUMN = torch.ones(3), torch.ones(3, 1)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: F.td_loss(t([[1.0], [4.0]]), t([2.0]), "l2", stacked=True), [[1.0], [4.0]]),
        (lambda: F.soft_value(t([1.0]), t([-2.0]), 0.5), [2.0]),
        (lambda: F.temperature_loss(t(2.0), t([1.0]), -3.0), [4.0]),
        (lambda: F.advantage_weighted_loss(t([-1.0, -1.0]), t([0.5, 9.0]), 2.0, 20.0), [math.e, 20.0]),
        (lambda: F.conservative_penalty(t([1.0]), t([[3.0, 4.0]]), t([[0.0, 1.0]]), 2.0), [2 + math.log(4)]),
        (lambda: F.state_value_loss(t([3.0]), t([3.0]), "l2", t([0.0]), 1.0)[0], [4.0]),
        (lambda: F.normalized_advantage(t([1.0, 3.0, 9.0]), [0], t([True, True, False])), [-1.0, 1.0, 7.0]),
        (lambda: F.kl_estimate(t([0.0]), t([1.0])), [math.e - 2]),
        (lambda: F.explained_variance(t([0.0, 1.0]), t([0.0, 2.0])), 0.75),
        (lambda: F.effective_sample_size(t([1.0, 3.0]).log()), 0.8),
        (lambda: F.reduce_loss(t([1.0, math.nan, 4.0]), "mean", t([True, False, True]), t([2.0, 5, 1])), 2.0),
    ],
)
def test_values(call, expected):
    torch.testing.assert_close(call(), t(expected))


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.td_loss(COLUMN, ROW, "l2"),
        lambda: F.td_loss(torch.ones(2, 3), COLUMN, "l2", stacked=True),
        lambda: F.chosen_value(torch.ones(3, 2), COLUMN, "one_hot"),
        lambda: F.soft_value(torch.ones(2, 3), ROW, 1.0),
        lambda: F.advantage_weighted_loss(ROW, COLUMN, 1.0, 1.0),
        lambda: F.conservative_penalty(ROW, torch.ones(3, 4), COLUMN, 1.0),
        lambda: F.policy_gradient_loss(ROW, COLUMN),
        lambda: F.clipped_surrogate_loss(ROW, COLUMN, 0.5, 1.5),
        lambda: F.state_value_loss(ROW, ROW, "l2", COLUMN, 1.0),
        lambda: F.normalized_advantage(ROW, [0], COLUMN.bool()),
        lambda: F.kl_estimate(ROW, COLUMN),
        lambda: F.explained_variance(ROW, COLUMN),
        lambda: F.reduce_loss(COLUMN, weights=ROW),
    ],
)
def test_shapes_that_would_broadcast_are_refused(call):
    with pytest.raises(ValueError, match="does not broadcast"):
        call()

"""The arithmetic of the losses, as pure functions on tensors.

A value or a log-probability is ``[*batch]``, and those of an ensemble are ``[critics, *batch]``. Each loss is
one number for each row. Nothing is broadcast, and nothing is detached unless its docstring says so. Returns
and advantages are in ``rlrs.objectives.value.functional``.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rlrs._transfer import beside

__all__ = [
    "advantage_weighted_loss",
    "categorical_projection",
    "chosen_value",
    "clipped_surrogate_loss",
    "conservative_penalty",
    "distance_loss",
    "effective_sample_size",
    "expected_value",
    "expectile_loss",
    "explained_variance",
    "kl_estimate",
    "normalized_advantage",
    "policy_gradient_loss",
    "reduce_loss",
    "require_same_shape",
    "soft_value",
    "state_value_loss",
    "td_loss",
    "temperature_loss",
]

DISTANCES = {
    "l1": nn.functional.l1_loss,
    "l2": nn.functional.mse_loss,
    "smooth_l1": nn.functional.smooth_l1_loss,
}


def require_same_shape(first: Tensor, first_name: object, second: Tensor, second_name: object) -> None:
    """Refuse two tensors that would broadcast, or fail, in elementwise arithmetic."""
    if first.shape != second.shape:
        raise ValueError(
            f"{first_name} has shape {list(first.shape)}, but {second_name} has shape {list(second.shape)}. "
            "They must be equal: a loss does not broadcast one over the other."
        )


def checked_distance(name: str) -> str:
    if name not in DISTANCES:
        raise ValueError(f"Unknown loss function {name!r}. Choose one of {list(DISTANCES)}.")
    return name


def distance_loss(v1: Tensor, v2: Tensor, loss_function: str, strict_shape: bool = True) -> Tensor:
    """The elementwise ``"l1"``, ``"l2"`` (squared) or ``"smooth_l1"`` distance.

    The shapes must be equal, unless ``strict_shape`` is false.

    >>> distance_loss(torch.tensor([0.0, 3.0]), torch.ones(2), "l2")
    tensor([1., 4.])
    """
    if strict_shape:
        require_same_shape(v1, "v1", v2, "v2")
    return DISTANCES[checked_distance(loss_function)](v1, v2, reduction="none")


def td_loss(value: Tensor, target: Tensor, loss_function: str, *, stacked: bool = False) -> Tensor:
    """``distance(value, target)``. Both are ``[*batch]``, but a ``stacked`` value is an ensemble's."""
    if value.shape[int(stacked) :] != target.shape:
        require_same_shape(value[0] if stacked else value, "The predicted value", target, "its target")
    return distance_loss(value, target.expand_as(value) if stacked else target, loss_function)


def chosen_value(
    values: Tensor, action: Tensor, encoding: str, name: object = "action", *, stacked: bool = False
) -> Tensor:
    """``Q(s, a)``, ``[*batch]``, from ``Q(s, ·)``, ``[*batch, actions]``. Errors call the action ``name``.

    A ``"categorical"`` action is an index, ``[*batch]`` or ``[*batch, 1]``. Any other has the shape of
    ``values``, and picks the sum of those at which it is 1. ``stacked`` values, and so the result, have a
    first dimension that the action lacks.

    >>> chosen_value(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([1, 0]), "categorical")
    tensor([2., 3.])
    """
    one = values[0] if stacked else values
    if encoding != "categorical":
        require_same_shape(action, f"The {encoding} {name!r}", one, "the action value")
        return (values * action).sum(-1)
    index = action if action.ndim == one.ndim else action.unsqueeze(-1)
    if index.shape != (*one.shape[:-1], 1):
        raise ValueError(
            f"{name!r} has shape {list(action.shape)}, but categorical actions for these values "
            f"have shape {list(one.shape[:-1])}. For one-hot actions, pass action_space='one_hot'."
        )
    index = index.expand(len(values), *index.shape) if stacked else index
    return values.gather(-1, index.long()).squeeze(-1)


def expected_value(probs: Tensor, values: Tensor) -> Tensor:
    """``Σ_a probs * values``, from two ``[*batch, actions]``. An impossible action may have any value.

    >>> expected_value(torch.tensor([0.5, 0.5, 0.0]), torch.tensor([1.0, 2.0, -torch.inf]))
    tensor(1.5000)
    """
    require_same_shape(probs, "The policy's probabilities", values, "the action value")
    return (probs * torch.where(probs > 0, values, 0.0)).sum(-1)


def categorical_projection(probs: Tensor, returns: Tensor, support: Tensor) -> Tensor:
    """The distribution with ``probs`` at ``returns``, both ``[*batch, atoms]``, moved onto ``support``.

    ``support``, ``[atoms]``, rises in even steps. The two atoms around a return share its mass, the nearer
    taking more, so the mean is kept. A return beyond them all goes to the last on its side.

    >>> categorical_projection(torch.tensor([0.5, 0.25, 0.25]), torch.tensor([0.5, 1, 9]), torch.arange(3.0))
    tensor([0.2500, 0.5000, 0.2500])
    """
    require_same_shape(probs, "The distribution", returns, "its returns")
    last = len(support) - 1
    position = ((returns - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    below = position.long().clamp(0, last - 1)
    upper = probs * (position - below)
    return torch.zeros_like(upper).scatter_add(-1, below, probs - upper).scatter_add(-1, below + 1, upper)


def soft_value(q: Tensor, log_prob: Tensor, alpha: Tensor | float, *, stacked: bool = False) -> Tensor:
    """``q - α * log π``. Both are ``[*batch]``, but a ``stacked`` ``q`` is ``[critics, *batch]``."""
    if q.shape[int(stacked) :] != log_prob.shape:
        require_same_shape(log_prob, "The action's log-probability", q[0] if stacked else q, "its value")
    return q - alpha * log_prob


def temperature_loss(weight: Tensor, log_prob: Tensor, target_entropy: Tensor | float) -> Tensor:
    """``-weight * (log π + target_entropy)``, with ``log π`` detached. ``weight`` is α or its logarithm."""
    return -weight * (log_prob.detach() + target_entropy)


def expectile_loss(difference: Tensor, expectile: float) -> Tensor:
    """``|expectile - 1[u < 0]| * u²`` for each element ``u`` of ``difference``.

    >>> expectile_loss(torch.tensor([-2.0, 2.0]), 0.75)
    tensor([1., 3.])
    """
    return torch.where(difference > 0, expectile, 1 - expectile) * difference.square()


def advantage_weighted_loss(log_prob: Tensor, advantage: Tensor, beta: float, max_weight: float) -> Tensor:
    """``-min(exp(β * advantage), max_weight) * log π``. All are ``[*batch]``."""
    require_same_shape(log_prob, "The action's log-probability", advantage, "its value")
    return -(beta * advantage).exp().clamp_max(max_weight) * log_prob


def conservative_penalty(q: Tensor, sampled_q: Tensor, log_density: Tensor, temperature: float) -> Tensor:
    """``T * logsumexp_k((Q(s, a_k) - log p(a_k)) / T) - Q(s, a)``, of the shape of ``q``.

    ``q`` is ``[*batch]`` or ``[critics, *batch]``, and ``sampled_q`` has a last dimension of draws too.
    ``log_density``, ``[*batch, draws]``, is that of the distribution that drew each ``a_k``.
    """
    if log_density.shape not in (sampled_q.shape, sampled_q.shape[1:]):
        require_same_shape(log_density, "The log-density of the draws", sampled_q, "their value")
    soft_maximum = temperature * ((sampled_q - log_density) / temperature).logsumexp(-1)
    require_same_shape(q, "The predicted value", soft_maximum, "its soft maximum")
    return soft_maximum - q


def policy_gradient_loss(score: Tensor, advantage: Tensor) -> Tensor:
    """``-score * advantage``, of one shape. ``score`` is ``log π(a|s)``, or ``π(a|s) / π_old(a|s)``."""
    require_same_shape(score, "The action's score", advantage, "its advantage")
    return -score * advantage


def clipped_surrogate_loss(
    ratio: Tensor, advantage: Tensor, lower: Tensor | float, upper: Tensor | float
) -> tuple[Tensor, Tensor]:
    """``-min(ratio * advantage, clip(ratio, lower, upper) * advantage)``, and where the ratio was clipped.

    All have one shape, but the bounds may be numbers.

    >>> clipped_surrogate_loss(torch.tensor([1.0, 2.0]), torch.ones(2), 0.5, 1.5)
    (tensor([-1.0000, -1.5000]), tensor([False,  True]))
    """
    require_same_shape(ratio, "The ratio", advantage, "its advantage")
    clipped = ratio.clamp(beside(lower, ratio), beside(upper, ratio))
    return -torch.minimum(ratio * advantage, clipped * advantage), clipped != ratio


def state_value_loss(
    value: Tensor,
    target: Tensor,
    loss_function: str,
    old_value: Tensor | None = None,
    clip: Tensor | float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """``distance(value, target)``, and the share of rows that were clipped, if any may be. One shape for all.

    With ``clip``, it is at least ``distance(old_value + clip(value - old_value, ±clip), target)``.
    """
    loss = td_loss(value, target, loss_function)
    if clip is None:
        return loss, None
    if old_value is None:
        raise TypeError("clip bounds the change from old_value, which is None. Pass both, or neither.")
    require_same_shape(old_value, "The old value", value, "the predicted value")
    change, limit = value - old_value, beside(clip, value)
    allowed = change.clamp(-limit, limit)
    loss = torch.maximum(loss, distance_loss(old_value + allowed, target, loss_function))
    return loss, (allowed != change).to(value.dtype).mean()


def normalized_advantage(advantage: Tensor, dims: list[int], valid: Tensor | None = None) -> Tensor:
    """``(advantage - mean) / std`` over ``dims``; those of the ``valid`` elements, given such a mask."""
    if not dims:
        return advantage
    if valid is None:
        std, mean = torch.std_mean(advantage, dims, keepdim=True)
        return (advantage - mean) / std.clamp_min(1e-6)
    require_same_shape(valid, "The mask", advantage, "the advantage")
    count = valid.sum(dims, keepdim=True).clamp_min(1)
    centred = advantage - (advantage * valid).sum(dims, keepdim=True) / count
    return centred / ((centred.square() * valid).sum(dims, keepdim=True) / count).sqrt().clamp_min(1e-4)


def kl_estimate(log_prob: Tensor, other_log_prob: Tensor) -> Tensor:
    """``q - 1 - log q`` with ``q = other / π``: KL(π ‖ other) on average over π, and never negative."""
    require_same_shape(log_prob, "The log-probability", other_log_prob, "the other")
    difference = other_log_prob - log_prob
    return difference.expm1() - difference


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """``1 - var(target - value) / var(target)`` over the first dimension."""
    require_same_shape(value, "The predicted value", target, "its target")
    unexplained = (target - value).var(0, correction=0)
    return 1 - unexplained / (target.var(0, correction=0) + torch.finfo(target.dtype).eps)


def effective_sample_size(log_ratio: Tensor) -> Tensor:
    """``(Σ ratio)² / Σ ratio²`` over the first dimension, as a share of its size."""
    shares = log_ratio.softmax(0)
    return (shares.square().sum(0) * shares.shape[0]).reciprocal()


def reduce_loss(
    loss: Tensor, reduction: str = "mean", mask: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """``Σ w * loss / Σ w`` where ``mask`` is true; with ``"sum"`` the numerator, with ``"none"`` its terms.

    ``mask`` and ``weights`` may be repeated to the shape of ``loss``, but not the other way round.

    >>> reduce_loss(torch.tensor([1.0, 4.0]), weights=torch.tensor([2.0, 1.0]))
    tensor(2.)
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
    weighted = loss
    if mask is not None:
        weighted = torch.where(mask, loss, 0.0)
        weights = mask.to(weighted.dtype) if weights is None else weights * mask
    if weights is not None:
        weighted = weighted * weights
        require_same_shape(weighted, "The weighted loss", loss, "the loss")
    if reduction != "mean":
        return weighted if reduction == "none" else weighted.sum()
    if weights is None:
        return loss.mean()
    return weighted.sum() / weights.expand_as(loss).sum().clamp_min(torch.finfo(weighted.dtype).tiny)

"""A stochastic policy over a few actions, and critics that value all of them at once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, distributions

from rlrs.objectives.batches import output, run
from rlrs.objectives.critics import action_encoding

__all__ = ["action_values", "choice_encoding", "policy_encoding", "probabilities"]


def policy_encoding(given: Any, actor: Any) -> str:
    """``choice_encoding``, or ``"one_hot"`` if nothing is ``given`` and the actor's spec does not tell."""
    if given is None:
        try:
            given = action_encoding(None, actor)
        except ValueError:
            given = "one_hot"
    return choice_encoding(given, actor)


def choice_encoding(given: Any, network: Any) -> str:
    """``critics.action_encoding`` of actions that are one choice: ``"categorical"`` or ``"one_hot"``."""
    encoding = action_encoding(given, network)
    if encoding not in ("categorical", "one_hot"):
        raise ValueError(f'This loss takes "categorical" or "one_hot" actions, but these are {encoding!r}.')
    return encoding


def probabilities(dist: Any) -> tuple[Tensor, Tensor]:
    """``π(·|s)`` and its logarithm, ``[*batch, actions]``. Both are 0 for an action that is forbidden."""
    if not isinstance(dist, (distributions.Categorical, distributions.OneHotCategorical)):
        raise TypeError(f"The actor's distribution must be categorical, but it is a {type(dist).__name__}.")
    probs = dist.probs
    log_probs = torch.where(probs > 0, dist.logits, 0.0)
    if (indices := getattr(dist, "indices", None)) is not None:  # It lists the allowed actions alone.
        zeros = probs.new_zeros(*dist.batch_shape, dist.num_samples)  # type: ignore[union-attr]
        return zeros.scatter_add(-1, indices, probs), zeros.scatter_add(-1, indices, log_probs)
    return probs, log_probs


def action_values(
    critics: Iterable[Any],
    key: NestedKey,
    batch: TensorDictBase,
    given: TensorDictBase | None = None,
    *,
    at_next: bool = False,
) -> Tensor:
    """What each of ``critics`` writes under ``key``: ``[critics, *batch, actions]``. See ``batches.run``."""
    return torch.stack([output(run(critic, batch, given, at_next=at_next), key) for critic in critics])

"""Where a policy acts, when it learns on another device than its simulator's."""

from __future__ import annotations

import copy

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rlrs.recipes._settings import RunSettings

HOST = torch.device("cpu")
# About the multiplications that one core makes during a step's trip to a GPU and back. Reading a weight
# from memory takes as long as using it for several rows.
_ROUND_TRIP, _ROWS_PER_READ = 2**23, 7


def learns_on_host(settings: RunSettings) -> bool:
    return torch.device(settings.device).type == "cpu"


def acts_as_copy(settings: RunSettings, policy: nn.Module, rows: int, in_actor: bool = False) -> bool:
    """Whether a copy of ``policy`` on the CPU is to act, on ``rows`` observations at once.

    An actor process on a GPU would need a context of its own there, and take turns with the learner.
    """
    if learns_on_host(settings) or settings.act_on == "device":
        return False
    if settings.act_on == "cpu" or in_actor:
        return True
    weights = list(policy.parameters())
    # A lazy layer has no size yet, and a convolution uses each weight many times.
    if any(is_lazy(weight) or weight.ndim > 2 for weight in weights):
        return False
    return sum(weight.numel() for weight in weights) * (rows + _ROWS_PER_READ) <= _ROUND_TRIP


def on_host(policy: nn.Module) -> nn.Module:
    """A copy of ``policy`` on the CPU."""
    return copy.deepcopy(policy).to(HOST)

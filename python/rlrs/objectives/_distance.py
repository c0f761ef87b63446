"""The distances that ``loss_function`` and ``loss_critic_type`` name."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from rlrs.objectives._batch import require_same_shape

_DISTANCES = {"l1": functional.l1_loss, "l2": functional.mse_loss, "smooth_l1": functional.smooth_l1_loss}


def checked_distance(name: str) -> str:
    if name not in _DISTANCES:
        raise ValueError(f"Unknown loss function {name!r}. Choose one of {list(_DISTANCES)}.")
    return name


def distance_loss(v1: Tensor, v2: Tensor, loss_function: str, strict_shape: bool = True) -> Tensor:
    """The elementwise ``"l1"``, ``"l2"`` (squared) or ``"smooth_l1"`` distance.

    The shapes must be equal, unless ``strict_shape`` is false.

    >>> import torch
    >>> distance_loss(torch.tensor([0.0, 3.0]), torch.ones(2), "l2")
    tensor([1., 4.])
    """
    if strict_shape:
        require_same_shape(v1, "v1", v2, "v2")
    return _DISTANCES[checked_distance(loss_function)](v1, v2, reduction="none")

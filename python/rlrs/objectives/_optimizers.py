"""Joining optimizers."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer


def group_optimizers(*optimizers: Optimizer | None) -> Optimizer:
    """One optimizer with the parameter groups and state of all of these, which must be of one class.

    Each group keeps its own settings, such as its learning rate. ``None`` is skipped.
    """
    present = [optimizer for optimizer in optimizers if optimizer is not None]
    classes: list[Any] = list(dict.fromkeys(type(optimizer) for optimizer in present))
    if len(classes) != 1:
        raise ValueError(
            f"group_optimizers needs optimizers of one class, got {[cls.__name__ for cls in classes]}."
        )
    grouped = classes[0]([group for optimizer in present for group in optimizer.param_groups])
    for optimizer in present:
        grouped.state.update(optimizer.state)
    return grouped

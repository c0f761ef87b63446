"""Runs of steps, side by side."""

from __future__ import annotations

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor


def pad_runs(
    steps: TensorDictBase, lengths: Tensor, order: Tensor | None = None
) -> tuple[TensorDictBase, Tensor]:
    """The runs of flat ``steps[order]`` as ``[runs, longest]``, with zeros after each; and a mask."""
    if isinstance(steps, LazyStackedTensorDict):
        try:
            steps = steps.contiguous()
        except RuntimeError as error:
            raise ValueError(
                'Steps whose entries differ in shape cannot be padded. Collect them with traj_format="cat".'
            ) from error
    offsets = torch.arange(int(lengths.max()), device=lengths.device)
    mask = offsets < lengths[:, None]
    index = ((lengths.cumsum(0) - lengths)[:, None] + offsets) * mask
    padded = steps[index if order is None else order[index]]
    return padded.apply(lambda value: value.masked_fill(expand_as_right(~mask, value), 0)), mask

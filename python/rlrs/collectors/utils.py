"""Splitting a batch into its trajectories."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from rlrs._arguments import require_defaults
from rlrs.envs._frames import Key, path, sibling, widen

__all__ = ["split_trajectories"]


def split_trajectories(
    rollout_tensordict: TensorDictBase,
    *,
    prefix: Key | None = None,
    trajectory_key: Key | None = None,
    done_key: Key | None = None,
    as_nested: bool = False,
) -> TensorDictBase:
    """The steps as ``[trajectories, longest]``, padded with zeros, and with a ``"mask"`` beside the ids.

    Args:
        rollout_tensordict: Steps, with time as the last batch dimension.
        prefix: The group that holds ``"traj_ids"``; by default ``"collector"``, if there is one.
        trajectory_key: The key of the ids, instead of ``prefix``.
        done_key: Where there are no ids, the flag under ``"next"`` that ends a trajectory; by default "done".
        as_nested: Not implemented.

    >>> from tensordict import TensorDict
    >>> split_trajectories(TensorDict(traj_ids=[4, 4, 7], batch_size=3))["mask"].tolist()
    [[True, True], [True, False]]
    """
    require_defaults("split_trajectories", as_nested=(as_nested, False))
    steps = rollout_tensordict.copy()
    if trajectory_key is None:
        prefix = "collector" if prefix is None and "collector" in steps else prefix
        trajectory_key = "traj_ids" if prefix is None else (*path(prefix), "traj_ids")
    ids = steps.get(trajectory_key, None)
    if ids is None:
        starts = steps["next", done_key or "done"].reshape(*steps.batch_size, -1).any(-1).roll(1, -1)
    else:
        starts = ids != ids.roll(1, -1)
    starts[..., 0] = True
    which = starts.flatten().cumsum(0) - 1
    if ids is None:
        steps.set(trajectory_key, which.reshape(steps.batch_size))
    lengths = which.bincount()
    offsets = torch.arange(int(lengths.max()), device=lengths.device)
    mask = offsets < lengths[:, None]
    index = ((lengths.cumsum(0) - lengths)[:, None] + offsets) * mask
    padded = steps.reshape(-1)[index].apply(lambda value: value.masked_fill(widen(~mask, value.ndim), 0))
    return padded.set(sibling(trajectory_key, "mask"), mask)

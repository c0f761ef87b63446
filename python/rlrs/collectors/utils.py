"""Splitting a batch into its trajectories."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlrs._tensordict import make
from rlrs.data._padding import pad_runs
from rlrs.envs._frames import Key, path, sibling
from rlrs.envs._time_order import flag, testimony, twins

__all__ = ["split_trajectories"]


def _trajectories(steps: TensorDictBase, ids: Tensor | None, done: Tensor | None) -> tuple[Tensor, Tensor]:
    """An order of the flat steps in which each trajectory lies together, and which of them start one."""
    device = next(each for each in (ids, done) if each is not None).device
    places = torch.arange(steps.numel(), device=device)
    rows = places // steps.shape[-1]
    names, order = (rows if ids is None else ids.reshape(len(places))).sort(stable=True)
    ended = (torch.zeros_like(places, dtype=torch.bool) if done is None else done.flatten())[order][:-1]
    links = names[1:] == names[:-1]
    first = flag(steps, "is_init")
    if first is not None:
        links &= ~first.flatten()[order][1:]
    pairs = (pair.flatten(1, -2)[:, order] for pair in twins(steps))
    denied, ordered = testimony(pairs, links & ~ended)
    # An id outlasts an end that only marks where a batch was cut, but it may also have been used again.
    beside = (order.diff() == 1) & (rows[order].diff() == 0)
    links &= ~denied & (~ended if ids is None else ~ended | beside | ordered)
    return order, torch.cat([links.new_ones(1), ~links])


def _nested(steps: TensorDictBase, lengths: list[int], layout: torch.layout) -> TensorDictBase:
    entries = {}
    for key, value in steps.items():
        if isinstance(value, Tensor):
            entries[key] = torch.nested.as_nested_tensor(value.split(lengths), layout=layout)
        elif isinstance(value, TensorDictBase) and not is_non_tensor(value):
            entries[key] = _nested(value, lengths, layout)
        else:
            raise TypeError(
                f"{key!r} is no tensor, so it cannot be nested. Exclude it, or leave out as_nested."
            )
    return make(entries, [len(lengths), -1, *steps.shape[1:]], steps.device)


def split_trajectories(
    rollout_tensordict: TensorDictBase,
    *,
    prefix: Key | None = None,
    trajectory_key: Key | None = None,
    done_key: Key | None = None,
    as_nested: bool | torch.layout = False,
) -> TensorDictBase:
    """The steps as ``[trajectories, longest]``, padded with zeros, and with a ``"mask"`` beside the ids.

    The steps of one id come together wherever they lie, unless their values show that they do not follow
    each other. Trajectories are in the order of their first steps.

    Args:
        rollout_tensordict: Steps, with time as the batch dimension of that name, or else the last.
        prefix: The group that holds ``"traj_ids"``; by default ``"collector"``, if there is one.
        trajectory_key: The key of the ids, instead of ``prefix``.
        done_key: Where there are no ids, the flag under ``"next"`` that ends a trajectory; by default "done".
        as_nested: Return nested tensors, ``[trajectories, -1]``, with no padding and no mask. It may be
            their layout, which is otherwise ``torch.strided``.

    >>> from tensordict import TensorDict
    >>> split_trajectories(TensorDict(traj_ids=[4, 4, 7], batch_size=3))["mask"].tolist()
    [[True, True], [True, False]]
    """
    steps = rollout_tensordict.copy()
    if trajectory_key is None:
        prefix = "collector" if prefix is None and "collector" in steps else prefix
        trajectory_key = "traj_ids" if prefix is None else (*path(prefix), "traj_ids")
    if "time" in steps.names[:-1]:
        time = steps.names.index("time")
        steps = steps.permute(*(dim for dim in range(steps.ndim) if dim != time), time)
    ids, done = steps.get(trajectory_key, None), flag(steps, ("next", *path(done_key or "done")))
    if ids is None and done is None:
        raise KeyError(
            f"split_trajectories needs {trajectory_key!r}, or {done_key or 'done'!r} under 'next'."
        )
    order, starts = _trajectories(steps, ids, done)
    which = starts.cumsum(0) - 1
    if ids is None:
        steps.set(trajectory_key, which.reshape(steps.batch_size))
    first_steps = order[starts]
    lengths = which.bincount()[first_steps.argsort()]
    order = order[first_steps[which].argsort(stable=True)]
    if as_nested:
        layout = as_nested if isinstance(as_nested, torch.layout) else torch.strided
        return _nested(steps.reshape(-1)[order], lengths.tolist(), layout)
    padded, mask = pad_runs(steps.reshape(-1), lengths, order)
    return padded.set(sibling(trajectory_key, "mask"), mask)

"""Whole episodes out of a collector's batches."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase

from rlrs._arguments import positive
from rlrs.collectors._batches import TRAJECTORY_KEY
from rlrs.data._padding import pad_runs
from rlrs.envs._frames import name_time, sibling
from rlrs.envs._time_order import flag

#: The pieces of one episode, in order.
Episode = list[TensorDictBase]
OPTIONS = ("trajs_per_batch", "traj_format", "replay_write_mode")


def _joined(episodes: Sequence[Episode]) -> TensorDictBase:
    return torch.cat([piece for episode in episodes for piece in episode])


class Assembler:
    """Keeps the steps of each episode until it has ended.

    Args:
        count: The episodes in a batch.
        is_padded: Whether a batch is ``[episodes, longest]``, or flat.
        workers: An id's remainder by this is the worker that it comes from.
    """

    def __init__(self, count: int, is_padded: bool, workers: int) -> None:
        self.count, self._is_padded, self._workers = count, is_padded, workers
        self.running: dict[int, Episode] = {}
        self.ended: list[Episode] = []

    def add(self, batch: TensorDictBase) -> None:
        steps = batch.reshape(-1)
        ids, done = steps.get(TRAJECTORY_KEY, None), flag(steps, ("next", "done"))
        if ids is None or done is None:
            raise KeyError(
                f"Whole trajectories are found by {TRAJECTORY_KEY} and ('next', 'done'), but a batch has "
                f"only {sorted(map(str, steps.keys(True, True)))}. A postproc must keep both."
            )
        ids, order = ids.flatten().sort(stable=True)
        ids, lengths = ids.unique_consecutive(return_counts=True)
        ends = done[order][lengths.cumsum(0) - 1].tolist()
        pieces = dict(zip(ids.tolist(), steps[order].split(lengths.tolist()), strict=True))
        # An episode that its worker does not go on with was cut off by a reset, or by that worker's death.
        heard = {each % self._workers for each in pieces}
        self.running = {
            each: episode
            for each, episode in self.running.items()
            if each in pieces or each % self._workers not in heard
        }
        for (each, piece), has_ended in zip(pieces.items(), ends, strict=True):
            self.running.setdefault(each, []).append(piece)
            if has_ended:
                self.ended.append(self.running.pop(each))

    def take_all(self) -> TensorDictBase | None:
        """The episodes that have ended, one after another."""
        episodes, self.ended = self.ended, []
        return _joined(episodes) if episodes else None

    def take_batch(self) -> TensorDictBase:
        episodes = self.ended[: self.count]
        del self.ended[: self.count]
        batch = _joined(episodes)
        if self._is_padded:
            device = batch.get(TRAJECTORY_KEY).device
            lengths = torch.tensor([sum(map(len, episode)) for episode in episodes], device=device)
            batch, mask = pad_runs(batch, lengths)
            batch.set(sibling(TRAJECTORY_KEY, "mask"), mask)
        name_time(batch)
        return batch


def assembler_for(
    trajs_per_batch: int | None,
    traj_format: str | None,
    replay_write_mode: str | None,
    *,
    has_buffer: bool,
    has_ids: bool,
    workers: int = 1,
) -> Assembler | None:
    """The one that these arguments of a collector ask for, if they do."""
    if traj_format not in (None, "padded", "cat"):
        raise ValueError(f'traj_format must be "padded" or "cat", but got {traj_format!r}.')
    if traj_format == "cat" and trajs_per_batch is None:
        raise ValueError("traj_format lays out whole trajectories. Say how many with trajs_per_batch.")
    if replay_write_mode not in (None, "rollout", "trajectory"):
        raise ValueError(
            f'replay_write_mode must be "rollout" or "trajectory", but got {replay_write_mode!r}.'
        )
    if replay_write_mode is not None and (not has_buffer or trajs_per_batch is not None):
        raise ValueError("replay_write_mode needs a replay_buffer, and takes the place of trajs_per_batch.")
    if trajs_per_batch is None and replay_write_mode != "trajectory":
        return None
    if not has_ids:
        raise ValueError("Whole trajectories cannot be collected with split_trajs or track_traj_ids=False.")
    count = 1 if trajs_per_batch is None else positive("trajs_per_batch", trajs_per_batch)
    return Assembler(count, traj_format != "cat", workers)

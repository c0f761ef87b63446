"""A collector in a worker process, and the parent's record of it."""

from __future__ import annotations

import copy
import functools
import logging
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from rlrs._transfer import CPU
from rlrs.collectors._batches import KEPT_BLOCKS, TrajectoryIds, as_arrays
from rlrs.collectors._single import Collector
from rlrs.collectors._weights import SharedWeights
from rlrs.data.replay_buffers._clocks import Clock, Tick
from rlrs.envs._frames import Frame, Key, is_host, to_tensordict
from rlrs.envs._processes import Worker, WorkerDied, seed_everything, stop
from rlrs.envs._shared_memory import Block, Layout
from rlrs.envs._specs import home_of
from rlrs.envs.batched_envs import ParallelEnv

# A worker that dies this often in a row, with no batch between, would die for ever.
_RESTARTS_IN_A_ROW = 3


def check_on_host(buffer: Any) -> None:
    device = getattr(getattr(buffer, "storage", None), "device", None)
    if device not in (None, "auto") and torch.device(device).type != "cpu":
        raise ValueError(
            f"This replay buffer keeps its rows on {device}, so each worker would fill a copy of its own. "
            "Leave out replay_buffer, and extend it with the batches that the collector yields."
        )


def with_own_workers(env: Any) -> Any:
    """A fork would inherit the pipes of a ``ParallelEnv``. A pickle of one starts workers of its own."""
    if isinstance(env, nn.Module) and any(isinstance(part, ParallelEnv) for part in env.modules()):
        return functools.partial(cloudpickle.loads, cloudpickle.dumps(env))
    return env


class Board:
    """Numbers that the parent and its workers share: each worker's count of episodes, the version of a policy
    that has no weights, and a flag to stop.
    """

    def __init__(self, workers: int) -> None:
        self.workers, self._block = workers, Block.shared(8 * (workers + 2))

    def episodes(self, worker: int) -> np.ndarray:
        return self._block.lease().view(np.int64)[worker, ...]

    @property
    def version(self) -> np.ndarray:
        return self.episodes(-2)

    @property
    def stopping(self) -> np.ndarray:
        return self.episodes(-1)

    def close(self) -> None:
        """Let go of the shared memory."""
        self._block = Block(self._block.size)


class RemoteCollector(Collector):
    """What a worker serves. Its weights, trajectory ids and batches are in its parent's shared memory."""

    def __init__(
        self, index: int, policy: bytes, options: dict[str, Any], weights: SharedWeights | None, board: Board
    ) -> None:
        super().__init__(**pickle.loads(policy), **options)
        self._weights = copy.copy(weights)
        self._ids = TrajectoryIds(index, board.workers, board.episodes(index))
        self._gives_up = board.stopping.item
        self._columns: dict[int, Frame] = {}
        self._board_version = board.version
        if self.replay_buffer is None and not is_host(home_of(self.env)):
            self.storing_device = CPU

    def _relabel(self) -> None:
        """The parent counts the versions."""

    def _take_weights(self) -> int:
        self._policy_version = int(self._board_version) if self._weights is None else super()._take_weights()
        return self._policy_version

    def next_version(self) -> int | None:
        self._take_weights()
        return self.policy_version

    def describe(self) -> tuple[int, torch.device | None]:
        """The frames of a batch, and the accelerator that it is made on, if any."""
        home = home_of(self.env)
        return self.frames_per_batch, None if is_host(home) else home

    def collect_into(self, block: Block, layout: Layout, row: int, frames: int, number: int) -> Any:
        """``collect``, into a block that this worker has not seen."""
        self._columns[number] = {key: column[row] for key, column in layout.view(block.lease()).items()}
        return self.collect(frames, number)

    def collect(self, frames: int, number: int | None) -> TensorDictBase | bool:
        """Collect into the replay buffer or a shared block and say whether it worked; or return the batch."""
        columns = {} if number is None else self._columns[number]
        placed = set()

        def allocate(key: Key, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            column = columns.get(key)
            if column is None or column.shape != shape or column.dtype != dtype:
                return self._recycler(key, shape, dtype)
            placed.add(key)
            return column

        before = self._batches
        if self._unwritten is not None:
            self._write(*self._unwritten)
            return self._batches > before
        batch = self._deliver(self._gather(frames, allocate))
        if batch is None:
            return self._batches > before
        arrays = as_arrays(batch) if columns else None
        if arrays is None or Layout.of(arrays) != Layout.of(columns):
            return batch
        for key, array in arrays.items():
            if not (key in placed and np.may_share_memory(array, columns[key])):
                columns[key][...] = array
        return True

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        seed_everything(seed)
        return super().set_seed(seed, static_seed)

    def state_dict(self) -> dict[str, Any]:
        """With the weights that the next batch would use."""
        self._take_weights()
        state = super().state_dict()
        if self._weights is not None:
            state["policy_state_dict"] = self._actor.state_dict()
        return state

    def close(self) -> None:
        self.shutdown()


@dataclass
class Place:
    """Where workers write a batch: one row each of a shared block."""

    number: int
    block: Block
    layout: Layout
    columns: Frame
    # Whether the user may be handed the block itself. If many are held already, it is copied.
    lent: bool


class SharedBatches:
    """Shared blocks for batches, each used again once nothing refers to the batch in it.

    Their layout is that of the first batch, which therefore comes through the pipe.
    """

    def __init__(self, rows: int, in_progress: int) -> None:
        self._rows, self._lendable = rows, in_progress + KEPT_BLOCKS
        self.layout: Layout | None = None
        self.blocks: list[Block] = []

    def learn(self, batch: TensorDictBase) -> None:
        arrays = as_arrays(batch) if self.layout is None else None
        if arrays is not None:
            self.layout = Layout.of(arrays).repeated(self._rows)
            self._size, self._device = tuple(batch.batch_size), batch.device

    def reserve(self) -> Place | None:
        if self.layout is None:
            return None
        free = [number for number, block in enumerate(self.blocks) if not block.in_use]
        if not free:
            free.append(len(self.blocks))
            self.blocks.append(Block.shared(self.layout.size))
        number, block = free[0], self.blocks[free[0]]
        return Place(number, block, self.layout, self.layout.view(block.lease()), number < self._lendable)

    def read(self, place: Place, row: int | None) -> TensorDictBase:
        """One worker's batch, or with None, all of them stacked."""
        columns, size = place.columns, (self._rows, *self._size)
        if row is not None:
            columns, size = {key: column[row] for key, column in columns.items()}, self._size
        if not place.lent:
            columns = {key: column.copy() for key, column in columns.items()}
        return to_tensordict(columns, torch.Size(size), self._device)


class Answer(NamedTuple):
    actor: Actor
    #: The batch, or whether it has gone to its place or to the replay buffer.
    batch: TensorDictBase | bool
    place: Place | None
    tick: Tick


class Actor:
    """A worker as its parent sees it, with the orders that it has not answered. It can be replaced."""

    def __init__(
        self,
        index: int,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        processes: list[Worker],
        restart: bool,
    ) -> None:
        self.index, self.restarts, self.frames_per_batch = index, 0, 0
        self.orders: list[tuple[int, Place | None, int]] = []
        self._make = functools.partial(RemoteCollector, index, *arguments)
        self._options, self._processes, self._restart = options, processes, restart
        self._deaths_in_a_row = 0
        self._launch()

    def _launch(self) -> None:
        self.worker = Worker(self._make, f"Collector worker {self.index}", **self._options)
        self._processes.append(self.worker)
        self._attached: set[int] = set()
        self._clock = Clock()

    def _replace(self, death: WorkerDied) -> None:
        while True:
            self._deaths_in_a_row += 1
            if not self._restart or self._deaths_in_a_row > _RESTARTS_IN_A_ROW:
                raise death
            logging.getLogger("rlrs").warning("%s Starting another in its place.", str(death))
            self._processes.remove(self.worker)
            stop([self.worker], 0.0)
            self.restarts += 1
            self._launch()
            try:
                self.worker.receive()
                for order in self.orders:
                    self._send(*order)
                return
            except WorkerDied as again:
                death = again

    def _send(self, frames: int, place: Place | None, row: int) -> None:
        if place is not None and place.number not in self._attached:
            self.worker.call("collect_into", place.layout, row, frames, place.number, block=place.block)
            self._attached.add(place.number)
        else:
            self.worker.call("collect", frames, None if place is None else place.number)

    def order(self, frames: int, place: Place | None, row: int) -> None:
        """Ask for a batch, which follows ``frames`` others, in a row of ``place``."""
        self.orders.append((frames, place, row))
        self._send(frames, place, row)

    def take(self) -> Answer | None:
        """The answer to the oldest order. None if the worker had died and is now replaced."""
        try:
            answer = self.worker.receive()
        except WorkerDied as death:
            self._replace(death)
            return None
        self._deaths_in_a_row = 0
        return Answer(self, answer, self.orders.pop(0)[1], self._clock.tick())

    def close(self) -> None:
        """Let go of what a replacement would be made from, and of the places of unanswered orders."""
        self._restart, self.orders = False, []
        vars(self).pop("_make", None)

    def ask(self, method: str, *args: Any) -> Any:
        """Call a method of a worker that has no orders."""
        while True:
            try:
                self.worker.call(method, *args)
                return self.worker.receive()
            except WorkerDied as death:
                self._replace(death)

"""Several environments as one batch, stepped in turn or in worker processes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rlrs.envs._batch import Batch, Calls
from rlrs.envs._members import Member
from rlrs.envs._processes import TICK, Worker, receive_all, stop, stop_with
from rlrs.envs._shared_memory import Block, Layout

__all__ = ["ParallelEnv", "SerialEnv"]


class SerialEnv(Batch):
    """A batch of environments stepped in turn, in this process. Its arguments are those of ``ParallelEnv``.

    >>> from rlrs.envs import GymEnv
    >>> SerialEnv(3, lambda: GymEnv("Pendulum-v1")).rollout(5).batch_size
    torch.Size([3, 5])
    """

    def _start(self) -> None:
        self._members: list[Member] = []
        for maker, kwargs in zip(self._makers, self._maker_kwargs, strict=True):
            self._members.append(Member(maker, kwargs))
        if len({id(member.env) for member in self._members}) < self.num_workers:
            self._members.clear()
            raise ValueError(
                "The same environment is in the batch twice. Pass a function that makes a new one."
            )

    def _stop(self, grace: float) -> None:
        self.is_closed = True
        for member in self._members:
            member.close()

    def _attach(self, layout: Layout) -> Block:
        block = Block(layout.size)
        self._on("attach", {index: (block, layout, index) for index in range(self.num_workers)})
        return block

    def _on(self, method: str, calls: Calls) -> list[Any]:
        self._check_open()
        return [getattr(self._members[index], method)(*args) for index, args in calls.items()]

    def _tick(self) -> None:
        self._check_open()
        for member in self._members:
            member.tick()


class ParallelEnv(Batch):
    """A batch of environments, each in its own process. Actions and outputs pass through shared memory.

    If a worker raises or dies, or Ctrl-C interrupts a step, all workers are ended and the error is raised.

    Args:
        num_workers: The number of environments: at most 1,024, or 65,536 in a ``SerialEnv``.
        create_env_fn: A function that makes one, or a list of them. Lambdas will do.
        create_env_kwargs: Its arguments, or a list of them.
        device: Where outputs are put.
        num_threads: If given, torch's number of threads in this process.
        num_sub_threads: torch's number of threads in each worker.
        serial_for_single: With one worker, return a ``SerialEnv`` instead.
        mp_start_method: "fork", "spawn" or "forkserver". By default the one given to
            ``set_start_method``; or else the last on Linux without CUDA, and otherwise "spawn".
        use_buffers: If False, pass whole TensorDicts, with any entries that have no spec. That is the default
            where the specs do not describe arrays.
        metadata_from_workers: The specs always come from the workers, so both values are accepted.
        daemon: Whether the workers are daemons, which cannot start processes.
        shutdown_timeout: The seconds that ``close`` waits before it kills the workers.
    """

    _MOST_WORKERS = 2**10
    _is_remote = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("serial_for_single") and (args[0] if args else kwargs.get("num_workers")) == 1:
            return SerialEnv(*args, **kwargs)
        return super().__new__(cls)

    def _start(self) -> None:
        options = self._options
        self._workers: list[Worker] = []
        stop_with(self, self._workers)
        for index, (maker, kwargs) in enumerate(zip(self._makers, self._maker_kwargs, strict=True)):
            worker = Worker(
                functools.partial(Member, maker, kwargs),
                f"Environment worker {index}",
                method=options["mp_start_method"],
                threads=options["num_sub_threads"],
                daemon=options["daemon"],
            )
            self._workers.append(worker)
        receive_all(self._workers)

    def _stop(self, grace: float) -> None:
        self.is_closed = True
        stop(self._workers, grace)
        if vars(self).get("_columns"):  # Let go of the shared memory.
            self._use_columns({key: np.empty_like(column) for key, column in self._columns.items()})

    def _attach(self, layout: Layout) -> Block:
        block = Block.shared(layout.size)
        for index, worker in enumerate(self._workers):
            worker.call("attach", layout, index, block=block)
            worker.receive()
        return block

    def _on(self, method: str, calls: Calls) -> list[Any]:
        self._check_open()
        try:
            for index, args in calls.items():
                self._workers[index].call(method, *args)
            return receive_all([self._workers[index] for index in calls])
        except BaseException:
            self._stop(0.5)
            raise

    def _tick(self) -> None:
        self._check_open()
        try:
            for worker in self._workers:
                worker.send(TICK)
            receive_all(self._workers)
        except BaseException:
            self._stop(0.5)
            raise

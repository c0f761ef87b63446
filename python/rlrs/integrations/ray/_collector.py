"""A collector whose workers are Ray actors."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import ray
import torch
from ray.exceptions import ActorUnschedulableError, RayActorError, RayError
from tensordict import TensorDictBase
from torch import nn

from rlrs._arguments import positive, require_defaults
from rlrs.collectors import Collector
from rlrs.collectors._base import BaseCollector
from rlrs.collectors._batches import TrajectoryIds
from rlrs.collectors._placement import bound_for, first_device, first_given, stored_on
from rlrs.collectors._single import one_policy
from rlrs.collectors._weights import SharedWeights, weights_of
from rlrs.envs._processes import register_ids, registered_ids, seed_everything
from rlrs.envs.env_creator import one_each
from rlrs.integrations.ray._buffer import RayReplayBuffer
from rlrs.integrations.ray._cluster import LostNodeWarning, connect, pinned_to
from rlrs.integrations.ray._wire import pack, unpack

_RESTARTS = 3
_POLL_SECONDS = 0.1
# TorchRL's arguments that ``Collector`` does not know, at the values that are accepted.
_NOT_IMPLEMENTED = {
    "collector_class": Collector,
    "num_workers_per_collector": 1,
    "max_weight_update_interval": -1,
    "use_env_creator": False,
}


class _Actor:
    """It is told the latest weights and counts with every call, so that a restart needs nothing else."""

    def __init__(self, index: int, workers: int, arguments: dict[str, Any], ids: dict[str, Any]) -> None:
        torch.set_num_threads(1)
        register_ids(ids)
        self._collector, self._taken = Collector(**arguments), 0
        self._collector._ids = TrajectoryIds(index, workers)

    def frames_per_batch(self) -> int:
        return self._collector.frames_per_batch

    def set_seed(self, seed: int, static_seed: bool) -> int:
        seed_everything(seed)
        return self._collector.set_seed(seed, static_seed)

    def collect(self, weights: tuple[int, Any, int], frames: int, issued: int) -> tuple[bytes, int]:
        collector, (sent, reference, version) = self._collector, weights
        if sent != self._taken:
            collector.update_policy_weights_(unpack(ray.get(reference)))
            self._taken = sent
        collector._frames, collector._policy_version = frames, version
        collector._relabel()
        collector._ids.issued[...] = max(issued, int(collector._ids.issued))
        return pack(collector._next_batch()), int(collector._ids.issued)

    def shutdown(self) -> None:
        self._collector.shutdown()


@dataclass(eq=False)
class _Worker:
    index: int
    actor: Any
    frames: int = 0
    #: The trajectory ids that it has given out.
    issued: int = 0
    #: The batch that it is collecting.
    pending: Any = None


class RayCollector(BaseCollector):
    """Runs a ``Collector`` in each of several Ray actors.

    With a ``RayReplayBuffer`` the workers are dealt out over the nodes of its shards, write there through
    shared memory, and None is yielded for each batch. Otherwise they are spread over the cluster, and their
    batches come here. A worker that dies is restarted, three times at most. One that is lost is reported with
    a ``LostNodeWarning``, and the others go on.

    Args:
        create_env_fn: A function that makes an environment, or a list with one for each worker.
        policy: As in ``Collector``. Each worker gets a copy.
        policy_factory: A function that makes the policy, instead. It runs here and in each worker.
        frames_per_batch: With ``sync``, the steps of all workers together; otherwise those of one.
        total_frames: Stop after the batch that reaches this many; -1 never stops.
        sync: Wait for all workers and yield their batches concatenated, instead of each one's as it comes.
        num_collectors: The number of workers; by default the length of the list, or else one.
        replay_buffer: A ``RayReplayBuffer`` to write to.
        update_after_each_batch: Call ``update_policy_weights_`` whenever the next batch is asked for.
        postproc: A function to apply to each batch. With a replay buffer it runs in the workers.
        split_trajs: As in ``Collector``.
        ray_init_config: The arguments of ``ray.init``, if Ray has not been started.
        remote_configs: Ray's options for the actors, or a list of them; by default one CPU each.
        collector_kwargs: More arguments of ``Collector``, or a list of them.
        **kwargs: The other arguments of ``Collector``. A list gives one value to each worker.
            ``storing_device`` is a device of this process, and the other devices are the workers'.
    """

    def __init__(
        self,
        create_env_fn: Any,
        policy: Any = None,
        *,
        policy_factory: Callable[[], Any] | None = None,
        frames_per_batch: int,
        total_frames: int = -1,
        sync: bool = False,
        num_collectors: int | None = None,
        replay_buffer: RayReplayBuffer | None = None,
        update_after_each_batch: bool = False,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
        split_trajs: bool = False,
        ray_init_config: Mapping[str, Any] | None = None,
        remote_configs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        collector_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        refused = {name: (kwargs.pop(name, default), default) for name, default in _NOT_IMPLEMENTED.items()}
        require_defaults("RayCollector", **refused)
        if replay_buffer is not None and not isinstance(replay_buffer, RayReplayBuffer):
            raise TypeError(
                f"Ray's workers cannot reach a {type(replay_buffer).__name__}. Pass a RayReplayBuffer as "
                "replay_buffer, or extend yours with the batches that the collector yields."
            )
        super().__init__(frames_per_batch, total_frames, replay_buffer, postproc, split_trajs)
        if num_collectors is None:
            num_collectors = len(create_env_fn) if isinstance(create_env_fn, Sequence) else 1
        count = self.num_collectors = positive("num_collectors", num_collectors)
        if sync and frames_per_batch % count:
            raise ValueError(f"With sync, {count} workers must divide frames_per_batch={frames_per_batch}.")
        self.policy, self.sync = one_policy(policy, policy_factory), sync
        self.update_after_each_batch = update_after_each_batch
        self._latest = SharedWeights(self.policy) if isinstance(self.policy, nn.Module) else None
        # How many have been sent, the last, and their version: one value, since another thread may read it.
        self._weights: tuple[int, Any, int] = (0, None, 0)
        self._workers: list[_Worker] = []

        common = {
            "policy": policy,
            "policy_factory": policy_factory,
            "frames_per_batch": frames_per_batch // count if sync else frames_per_batch,
            "replay_buffer": replay_buffer,
            "postproc": None if replay_buffer is None else postproc,
        }
        own = {
            name: one_each(name, value, count)
            for name, value in (kwargs | {"create_env_fn": create_env_fn}).items()
        }
        extras = one_each("collector_kwargs", collector_kwargs or {}, count)
        arguments = [common | {name: own[name][at] for name in own} | dict(extras[at]) for at in range(count)]
        if replay_buffer is None:
            for each in arguments:
                require_defaults(
                    "RayCollector with no buffer", trajs_per_batch=(each.get("trajs_per_batch"), None)
                )
        self._track_version(any(each.get("track_policy_version") for each in arguments))
        self._devices = [self._place(each) for each in arguments]
        options = one_each("remote_configs", remote_configs or {}, count)
        connect(ray_init_config)
        try:
            self._start(arguments, options)
        except BaseException:
            self.shutdown(0)
            raise
        if policy_factory is not None:
            self._publish(None)

    def _place(self, arguments: dict[str, Any]) -> torch.device | None:
        """Fit a worker's arguments to the wire, which carries host memory. Return where its batches go."""
        device = arguments.get("device")
        arguments["policy"] = bound_for(
            arguments["policy"], first_given(arguments.get("policy_device"), device)
        )
        storing = first_given(arguments.get("storing_device"), device)
        if storing is not None and arguments["postproc"] is None:
            arguments["storing_device"] = "cpu"
        return first_device(storing) if self.replay_buffer is None else None

    def _start(self, arguments: list[dict[str, Any]], options: list[Mapping[str, Any]]) -> None:
        buffer, count, actor = self.replay_buffer, self.num_collectors, ray.remote(_Actor)
        ids = registered_ids(cloudpickle.dumps)
        shards = () if buffer is None else zip(buffer.nodes, buffer.shard_lengths(), strict=True)
        nodes = [node for node, rows in shards if rows is not None]
        defaults = {"num_cpus": 1, "max_restarts": _RESTARTS, "max_task_retries": _RESTARTS}
        for index in range(count):
            place = pinned_to(nodes[index % len(nodes)]) if nodes else {"scheduling_strategy": "SPREAD"}
            placed = actor.options(**{**defaults, **place, **options[index]})
            self._workers.append(_Worker(index, placed.remote(index, count, arguments[index], ids)))
        sizes = ray.get([worker.actor.frames_per_batch.remote() for worker in self._workers])
        for worker, frames in zip(self._workers, sizes, strict=True):
            worker.frames = frames
        self.frames_per_batch = sum(sizes) if self.sync else sizes[0]

    def _publish(self, weights: Any) -> None:
        if self._latest is None:
            if weights is not None:
                raise TypeError(
                    "This collector's policy is not an nn.Module, so it has no weights to replace."
                )
            return self._relabel()
        source = self.policy if weights is None else weights
        self._latest.publish(source)  # It refuses weights that do not fit, before any worker meets them.
        tensors = {name: value.detach() for name, value in weights_of(source).items()}
        self._weights = (self._weights[0] + 1, ray.put(pack(tensors)), self._policy_version)

    def _relabel(self) -> None:
        self._weights = (*self._weights[:2], self._policy_version)

    def _launch(self) -> None:
        """Sets idle workers to collect, while more frames are wanted than are under way."""
        frames = self._frames + sum(worker.frames for worker in self._workers if worker.pending is not None)
        for worker in self._workers:
            if worker.pending is None and (self.sync or self._wants_more(frames)):
                before = self._frames if self.sync else frames
                worker.pending = worker.actor.collect.remote(self._weights, before, worker.issued)
                frames += worker.frames

    def _receive(self, everyone: bool) -> list[tuple[_Worker, Any]]:
        """The batches of all busy workers, or of the first that finishes. A lost worker gives none."""
        busy = {worker.pending: worker for worker in self._workers if worker.pending is not None}
        needed = len(busy) if everyone else 1
        ready: list[Any] = []
        while len(ready) < needed:
            if self._stopping.is_set():
                raise RuntimeError("This collector has been shut down. Make a new one.")
            ready = ray.wait(list(busy), num_returns=needed, timeout=_POLL_SECONDS)[0]
        received = []
        for reference in ready:
            worker, busy[reference].pending = busy[reference], None
            try:
                batch, worker.issued = ray.get(reference)
            except (RayActorError, ActorUnschedulableError) as error:
                self._lose(worker, error)
            else:
                received.append((worker, unpack(batch)))
        return sorted(received, key=lambda each: each[0].index)

    def _lose(self, worker: _Worker, error: Exception) -> None:
        self._workers.remove(worker)
        ray.kill(worker.actor)
        if not self._workers:
            raise ConnectionError("The last of this collector's workers is lost.") from error
        warnings.warn(
            f"Worker {worker.index} is lost ({type(error).__name__}). The other {len(self._workers)} go on.",
            LostNodeWarning,
            stacklevel=2,
        )

    def _next_batch(self) -> TensorDictBase | None:
        if not self._workers:
            raise ConnectionError("All of this collector's workers are lost. Make a new one.")
        if self.update_after_each_batch and self._batches:
            self.update_policy_weights_()
        received: list[tuple[_Worker, Any]] = []
        while not received:
            self._launch()
            received = self._receive(self.sync)
        self._count(sum(worker.frames for worker, _ in received))
        if not self.sync:
            # It goes to the back, so that a quick worker cannot keep the others' batches waiting.
            self._workers.sort(key=lambda worker: worker is received[0][0])
            self._launch()
        if self.replay_buffer is not None:
            return None
        batches = [batch for _, batch in received]
        batch = torch.cat(batches) if len(batches) > 1 else batches[0]
        return self._postprocess(stored_on(batch, self._devices[received[0][0].index]))

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self._check_idle()
        for worker in sorted(self._workers, key=lambda worker: worker.index):
            if self.replay_buffer is None:
                worker.pending = None
            seed = ray.get(worker.actor.set_seed.remote(seed, static_seed))
        return seed

    def _release(self, timeout: float | None, close_env: bool) -> None:
        workers, self._workers = self._workers, []
        if not workers or not ray.is_initialized():
            return
        with contextlib.suppress(RayError):
            ends = [worker.actor.shutdown.remote() for worker in workers]
            ray.wait(ends, num_returns=len(ends), timeout=5.0 if timeout is None else timeout)
        for worker in workers:
            ray.kill(worker.actor)

"""Collectors whose workers are processes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import torch
from tensordict import TensorDictBase
from torch import nn

from rlrs._arguments import positive
from rlrs.collectors._base import BaseCollector, refuse_others
from rlrs.collectors._placement import bound_for, first_device, first_given, stored_on
from rlrs.collectors._single import Collector, one_policy
from rlrs.collectors._trajectories import OPTIONS
from rlrs.collectors._weights import SharedWeights
from rlrs.collectors._workers import (
    Actor,
    Answer,
    Board,
    Place,
    SharedBatches,
    check_on_host,
    with_own_workers,
)
from rlrs.data import ReplayBuffer
from rlrs.data.replay_buffers._clocks import mark
from rlrs.envs._frames import stack
from rlrs.envs._processes import (
    WithSharedTensors,
    Worker,
    receive_all,
    start_method,
    stop,
    stop_with,
    with_news,
)
from rlrs.envs.env_creator import one_each

_FOR_EACH_WORKER = ("device", "storing_device", "policy_device", "env_device", "create_env_kwargs")
_CHOOSING = {"backend", "backend_options", "num_collectors"}
# Of workers, and of the threads of one process.
_MOST = 4096


class MultiCollector(BaseCollector):
    """Orders batches from workers, and takes each as soon as it is ready.

    With ``sync=True`` it makes a ``MultiSyncCollector``, and otherwise a ``MultiAsyncCollector``.
    """

    _in_step = False

    def __init__(
        self,
        create_env_fn: Any,
        policy: Any = None,
        *,
        num_workers: int | None = None,
        policy_factory: Callable[[], Any] | None = None,
        frames_per_batch: int,
        total_frames: int = -1,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
        split_trajs: bool | None = None,
        update_at_each_batch: bool = False,
        num_threads: int | None = None,
        num_sub_threads: int = 1,
        cat_results: str | int | None = None,
        replay_buffer: Any = None,
        restart_workers: bool = False,
        sync: bool | None = None,
        **kwargs: Any,
    ) -> None:
        known = inspect.signature(Collector.__init__).parameters.keys() - _CHOOSING
        refuse_others(type(self).__name__, {name: kwargs[name] for name in kwargs if name not in known})
        if sync not in (None, self._in_step):
            raise ValueError(f"sync is {self._in_step} for a {type(self).__name__}, but got {sync!r}.")
        if isinstance(frames_per_batch, Sequence):
            raise NotImplementedError(f"frames_per_batch must be one number, but got {frames_per_batch}.")
        if not (cat_results in (None, "stack") or (self._in_step and isinstance(cat_results, int))):
            raise ValueError(
                f'cat_results must be "stack" or, in step, a dimension, but got {cat_results!r}.'
            )
        super().__init__(frames_per_batch, total_frames, replay_buffer, postproc, split_trajs)
        self._track_version(kwargs.get("track_policy_version"))
        if num_workers is None:
            num_workers = len(create_env_fn) if isinstance(create_env_fn, Sequence) else 1
        if num_workers < 1:
            raise ValueError("A collector needs at least one worker.")
        self.num_workers = num_workers = positive("num_workers", num_workers, _MOST)
        positive("num_sub_threads", num_sub_threads, _MOST)
        episodes = [(kwargs.pop if replay_buffer is None else kwargs.get)(name, None) for name in OPTIONS]
        has_ids = kwargs.get("track_traj_ids", True) and not split_trajs
        self._assemble(*episodes, has_ids=has_ids, workers=num_workers)
        self.cat_results: Any = cat_results
        self.update_at_each_batch = update_at_each_batch
        # TorchRL's workers read the learner's own tensors, so some scripts never send weights.
        self._follows_policy = policy is not None
        self.policy = one_policy(policy, policy_factory)
        if num_threads is not None:
            torch.set_num_threads(positive("num_threads", num_threads, _MOST))

        each = {name: one_each(name, kwargs.pop(name, None), num_workers) for name in _FOR_EACH_WORKER}
        each["create_env_fn"] = one_each("create_env_fn", create_env_fn, num_workers)
        share = self.requested_frames_per_batch
        kwargs["frames_per_batch"] = -(-share // num_workers) if self._in_step else share
        if replay_buffer is not None:
            # Other libraries' buffers keep their rows in tensors, and count on being shared as those are.
            if not isinstance(replay_buffer, ReplayBuffer):
                check_on_host(replay_buffer)
                replay_buffer = WithSharedTensors(replay_buffer)
            kwargs |= {"replay_buffer": replay_buffer, "postproc": postproc}
        # Batches cross in host memory, and are moved here. Before a buffer, only a postproc would notice.
        storing = list(map(first_given, each["storing_device"], each["device"]))
        self._devices = [first_device(device) if replay_buffer is None else None for device in storing]
        if (replay_buffer is None or postproc is None) and first_given(*storing) is not None:
            each["storing_device"] = ["cpu"] * num_workers

        has_weights = isinstance(self.policy, nn.Module)
        self._weights = SharedWeights(self.policy, num_workers) if has_weights else None
        self._board = Board(num_workers)
        self._shared = SharedBatches(*((num_workers, 1) if self._in_step else (1, num_workers)))
        self._ordered, self._turn, self._orders_each = 0, 0, 1
        # Batches that came while the workers were asked for something else, and are yielded next.
        self._early: list[Answer] = []
        self._processes: list[Worker] = []
        self._actors: list[Actor] = []
        stop_with(self, self._processes)
        # A pickle of its own makes the policy a copy, even if its tensors are in shared memory.
        places = list(map(first_given, each["policy_device"], each["device"]))
        copies = {
            place: cloudpickle.dumps({"policy": bound_for(policy, place), "policy_factory": policy_factory})
            for place in set(places)
        }
        method = start_method(may_fork=not isinstance(replay_buffer, WithSharedTensors))
        if method == "fork":
            each["create_env_fn"] = list(map(with_own_workers, each["create_env_fn"]))
        starting = {"method": method, "threads": num_sub_threads}
        with self._ending_on_failure():
            for index in range(num_workers):
                options = kwargs | {name: values[index] for name, values in each.items()}
                arguments = (copies[places[index]], options, self._weights, self._board)
                actor = Actor(index, arguments, starting, self._processes, restart_workers)
                self._actors.append(actor)
            receive_all(self._processes)
            for actor in self._actors:
                actor.frames_per_batch, made_on = actor.ask("describe")
                self._devices[actor.index] = self._devices[actor.index] or made_on
        sizes = [actor.frames_per_batch for actor in self._actors]
        self._set_frames_per_batch(sum(sizes) if self._in_step else max(sizes), "The environments")

    def __new__(cls, *args: Any, sync: bool | None = None, **kwargs: Any) -> Any:
        if cls is not MultiCollector:
            return super().__new__(cls)
        return super().__new__(MultiSyncCollector if sync else MultiAsyncCollector)

    functools.update_wrapper(__new__, __init__, assigned=())  # For the signature.

    @property
    def procs(self) -> list[Any]:
        """The workers' processes."""
        return [actor.worker.process for actor in self._actors]

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """After an error, or Ctrl-C, requests and replies no longer match, so no worker is kept."""
        try:
            yield
        except BaseException:
            self.closed = True
            self._board.stopping[...] = 1
            self._release(0.5, True)
            raise

    def _order(self, actor: Actor, before: int, place: Place | None, row: int) -> None:
        self._ordered += actor.frames_per_batch
        actor.order(before, place, row)

    def _order_more(self) -> None:
        if self._early:
            return
        for depth in range(self._orders_each):
            for actor in self._actors:
                if len(actor.orders) <= depth and self._wants_more(self._frames + self._ordered):
                    self._order(actor, self._frames + self._ordered, self._shared.reserve(), 0)

    def _next_answer(self) -> Answer | None:
        """The first answer to come, taking the workers in turn. None if the collector is being shut down."""
        while not self._stopping.is_set():
            in_turn = self._actors[self._turn :] + self._actors[: self._turn]
            busy = [actor for actor in in_turn if actor.orders]
            ready = with_news([actor.worker for actor in busy])
            actor = next((actor for actor in busy if actor.worker in ready), None)
            if actor is not None and (answer := actor.take()) is not None:
                self._turn = actor.index + 1
                self._ordered -= actor.frames_per_batch
                return answer
        return None

    def _received(self, answer: Any, place: Place | None, row: int) -> TensorDictBase:
        if answer is True and place is not None:
            return self._shared.read(place, row)
        self._shared.learn(answer)
        return answer

    def _finish(self, batch: TensorDictBase, device: Any, has_time: bool = True) -> TensorDictBase:
        if has_time:
            batch.names = [*[None] * (batch.ndim - 1), "time"]
        return self._postprocess(stored_on(batch, device))

    def _next_batch(self) -> TensorDictBase | None:
        if self._thread is None:
            self._follow_policy()
        with self._ending_on_failure():
            self._order_more()
            found = self._early.pop(0) if self._early else self._next_answer()
            if found is None or found.batch is False:
                return None
            actor, answer, place, tick = found
            self._count(actor.frames_per_batch)
            batch = None if self.replay_buffer is not None else self._received(answer, place, 0)
            self._order_more()
        if batch is None:
            return None
        mark(batch, [(tick, batch.shape)])
        return self._finish(batch, self._devices[actor.index])

    def _prepare_background(self) -> None:
        if self.update_at_each_batch:
            raise ValueError(
                "update_at_each_batch would read the policy while the learner changes it. After start(), "
                "call update_policy_weights_ instead."
            )
        # With an order in reserve, a worker does not wait while the learner holds the GIL.
        self._orders_each = 2

    def _interrupt(self) -> None:
        super()._interrupt()
        self._board.stopping[...] = 1

    def _release(self, timeout: float | None, close_env: bool) -> None:
        for actor in self._actors:
            actor.close()
        stop(self._processes, 5.0 if timeout is None else timeout)
        self._board.close()
        self._shared.blocks.clear()
        self._weights, self._early = None, []

    def _follow_policy(self) -> None:
        if self._weights is not None and self.update_at_each_batch:
            self.update_policy_weights_()
        elif self._weights is not None and self._follows_policy:
            self._weights.publish(self.policy, self._policy_version)
            # A version must name one set of weights.
            self._follows_policy = not self._tracks_version

    def _relabel(self) -> None:
        self._board.version[...] = self._policy_version
        if self._weights is not None:
            self._weights.relabel(self._policy_version)

    def worker_policy_versions(self) -> dict[int, int | None]:
        """The version that each worker will act with next, as it reports it."""
        with self._settled(restarting=False):
            return {actor.index: actor.ask("next_version") for actor in self._actors}

    def _publish(self, weights: Any) -> None:
        self._follows_policy = False
        if self.closed:
            return
        if self._weights is not None:
            self._weights.publish(self.policy if weights is None else weights, self._policy_version)
        elif weights is not None:
            raise TypeError("This collector's policy is not an nn.Module, so it has no weights to replace.")
        elif inspect.isfunction(self.policy) or inspect.ismethod(self.policy):
            warnings.warn(
                "The policy is a function, so the workers keep the networks that it used when they started. "
                "Make it an nn.Module to update them.",
                stacklevel=3,
            )
        self._relabel()

    @contextlib.contextmanager
    def _settled(self, restarting: Sequence[bool] | bool = True) -> Iterator[None]:
        """Wait for the batches ordered ahead. Those of ``restarting`` workers are never yielded."""
        self._check_idle()
        dropped = one_each("reset_idx", restarting, self.num_workers)
        with self._ending_on_failure():
            # Nobody samples meanwhile, so a worker must not wait for a rate limiter. It keeps its batch.
            self._board.stopping[...] = 1
            while self._ordered and (found := self._next_answer()):
                if self.replay_buffer is None:
                    self._early.append(found)
                elif found.batch:
                    self._count(found.actor.frames_per_batch)
            self._board.stopping[...] = self._stopping.is_set()
            self._early = [found for found in self._early if not dropped[found.actor.index]]
            yield

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        with self._settled():
            self._forget_episodes()
            for actor in self._actors:
                seed = actor.ask("set_seed", seed, static_seed)
        return seed

    def reset(self, reset_idx: Sequence[bool] | None = None) -> None:
        """Start new episodes with the next batch, in all workers or in those marked in ``reset_idx``."""
        chosen = one_each("reset_idx", True if reset_idx is None else list(reset_idx), self.num_workers)
        with self._settled(chosen):
            self._forget_episodes(running=all(chosen))
            for actor in self._actors:
                if chosen[actor.index]:
                    actor.ask("reset")

    def state_dict(self) -> dict[str, Any]:
        """The counts, and each worker's ``state_dict``."""
        with self._settled(restarting=False):
            self._follow_policy()
            workers = {f"worker{actor.index}": actor.ask("state_dict") for actor in self._actors}
        return {**workers, **self._version_state(), "frames": self._frames, "iter": self._batches - 1}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a ``state_dict``, with new episodes."""
        self._check_idle()
        states = [state_dict[f"worker{actor.index}"] for actor in self._actors]
        self._load_version(state_dict)
        if "policy_state_dict" in states[0]:
            self.policy.load_state_dict(states[0]["policy_state_dict"])
            self._weights.publish(self.policy, self._policy_version)  # type: ignore[union-attr]
        self._relabel()
        with self._settled():
            self._forget_episodes()
            for actor, state in zip(self._actors, states, strict=True):
                actor.ask("load_state_dict", state)
        self._frames, self._batches = state_dict["frames"], state_dict["iter"] + 1

    def stats(self, workers: str = "aggregate") -> dict[str, int | bool]:
        """Also the numbers of ``workers``, and of their ``restarts``."""
        restarts = sum(actor.restarts for actor in self._actors)
        return super().stats(workers) | {"workers": self.num_workers, "restarts": restarts}


class MultiSyncCollector(MultiCollector):
    """Workers that each collect a share of every batch, and wait while it is used. Suits on-policy learning.

    Workers write into shared memory, which becomes the batch with no copy. Each runs a copy of the policy:
    call ``update_policy_weights_`` after changing it. Until the first such call, iteration makes it before
    each batch; with ``track_policy_version``, only before the first. If a worker raises or dies, all are
    ended and the error is raised here. After ``start``, they do not wait for each other.

    Args:
        create_env_fn: A list with a function, or an environment, for each worker. Lambdas will do.
        policy: As in ``Collector``.
        num_workers: The number of workers, if ``create_env_fn`` is one function for all. At most 4,096.
        frames_per_batch: The steps in a batch, over all workers.
        cat_results: By default, batches are ``[workers, *envs, time]``. A number is a dimension to
            concatenate the workers' batches along instead.
        update_at_each_batch: Call ``update_policy_weights_`` before each batch.
        replay_buffer: The workers extend it themselves, after ``postproc``.
        restart_workers: Replace a worker that dies, and collect its batch again. Exceptions are still raised.
        num_threads: If given, torch's number of threads in this process.
        num_sub_threads: torch's number of threads in each worker.
        **kwargs: The other arguments of ``Collector``. The devices and ``create_env_kwargs`` may be lists,
            with an item for each worker. The hooks run in the workers.
    """

    _in_step = True

    def _next_batch(self) -> TensorDictBase | None:
        if self._thread is not None:
            return super()._next_batch()
        self._follow_policy()
        answers: dict[int, Answer] = {}
        with self._ending_on_failure():
            place = self._shared.reserve()
            for actor in self._actors:
                self._order(actor, self._frames, place, actor.index)
            while self._ordered and (found := self._next_answer()):
                answers[found.actor.index] = found
        if len(answers) < self.num_workers:
            return None
        self._count(self.frames_per_batch)
        if self.replay_buffer is not None:
            return None
        stacks = self.cat_results in (None, "stack")
        if place is not None and all(answer.batch is True for answer in answers.values()):
            batch = self._shared.read(place, None)
            shapes = [batch.shape[1:]] * self.num_workers
            if self.cat_results in (0, 1 - batch.ndim):
                batch = batch.flatten(0, 1)
            elif not stacks:
                batch = torch.cat(batch.unbind(0), self.cat_results)
        else:
            parts = [self._received(answers[row].batch, place, row) for row in range(self.num_workers)]
            batch = stack(parts, 0) if stacks else torch.cat(parts, self.cat_results)
            shapes = [part.shape for part in parts]
        ticks = [answers[row].tick for row in range(self.num_workers)]
        mark(batch, list(zip(ticks, shapes, strict=True)), None if stacks else self.cat_results)
        return self._finish(batch, self._devices[0], stacks or self.cat_results == -1)


class MultiAsyncCollector(MultiCollector):
    """Workers that each collect whole batches, yielded in the order in which they are ready.

    A worker starts its next batch while the last is being used, so its weights may be one update old. Suits
    off-policy learning. The arguments are those of ``MultiSyncCollector``, less ``cat_results``.
    """


class AsyncCollector(MultiAsyncCollector):
    """A ``MultiAsyncCollector`` with one worker, which collects while this process learns."""

    def __init__(self, create_env_fn: Any, policy: Any = None, **kwargs: Any) -> None:
        super().__init__([create_env_fn], policy, **kwargs)

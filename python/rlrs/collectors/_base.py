"""What all collectors share: counting frames, iteration, and running in the background."""

from __future__ import annotations

import abc
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from multiprocessing import util
from typing import Any

from tensordict import TensorDictBase
from torch.utils.data import IterableDataset

from rlrs._arguments import require_defaults
from rlrs.collectors._trajectories import Assembler, assembler_for
from rlrs.collectors.utils import split_trajectories
from rlrs.data.replay_buffers._clocks import pass_on
from rlrs.envs._processes import current_gpu, use_gpu

# TorchRL's other arguments, and the values at which they are accepted.
_NOT_IMPLEMENTED = {
    **dict.fromkeys(("backend", "backend_options", "num_collectors", "collector_class")),
    **dict.fromkeys(("weight_updater", "weight_sync_schemes", "weight_recv_schemes")),
    **dict.fromkeys(("trajs_per_write", "interruptor", "preemptive_threshold", "worker_idx", "init_fn")),
    "use_buffers": None,
    **dict.fromkeys(("return_same_td", "compact_obs"), False),
    **dict.fromkeys(("reset_when_done", "extend_buffer"), True),
}


def refuse_others(owner: str, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _NOT_IMPLEMENTED:
            raise TypeError(f"{owner} got an unexpected argument, {name!r}.")
        require_defaults(owner, **{name: (value, _NOT_IMPLEMENTED[name])})


class BaseCollector(IterableDataset, metaclass=abc.ABCMeta):
    """An iterable of batches. With a replay buffer, each goes there, and None is yielded in its place.

    It is public for annotations and ``isinstance``. To change a collector, subclass one of the others.
    """

    frames_per_batch: int
    #: How often the weights have been replaced, and whether batches say so.
    _policy_version, _tracks_version = 0, False
    trajs_per_batch: int | None = None
    _assembler: Assembler | None = None

    def __init__(
        self,
        frames_per_batch: int,
        total_frames: float | None,
        replay_buffer: Any,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None,
        split_trajs: bool | None,
    ) -> None:
        if frames_per_batch < 1 or frames_per_batch != int(frames_per_batch):
            raise ValueError(f"frames_per_batch must be a positive whole number, but got {frames_per_batch}.")
        if split_trajs and replay_buffer is not None:
            raise ValueError(
                "split_trajs would write padding into the replay buffer. Use a SliceSampler there."
            )
        endless = total_frames is None or total_frames < 0 or total_frames == float("inf")
        self.total_frames = -1 if endless else int(total_frames)  # type: ignore[arg-type]
        self.requested_frames_per_batch = int(frames_per_batch)
        self.replay_buffer, self.postproc, self.split_trajs = replay_buffer, postproc, bool(split_trajs)
        self.closed = False
        self._frames = self._batches = 0
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._failure: BaseException | None = None

    @abc.abstractmethod
    def _next_batch(self) -> TensorDictBase | None:
        """Collect a batch and count it."""

    @abc.abstractmethod
    def _release(self, timeout: float | None, close_env: bool) -> None: ...

    @abc.abstractmethod
    def _publish(self, weights: Any) -> None: ...

    @abc.abstractmethod
    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the environments, each differently unless ``static_seed``, and start new episodes.

        Return the next seed.
        """

    def _track_version(self, wanted: Any) -> None:
        if wanted not in (True, False, None):
            raise TypeError(f"track_policy_version must be True or False, but got {wanted!r}.")
        self._tracks_version = bool(wanted)

    def _assemble(self, trajs_per_batch: int | None, *options: Any, **facts: Any) -> None:
        self.trajs_per_batch, has_buffer = trajs_per_batch, self.replay_buffer is not None
        self._assembler = assembler_for(trajs_per_batch, *options, has_buffer=has_buffer, **facts)
        ndim = getattr(getattr(self.replay_buffer, "storage", None), "ndim", 1)
        if self._assembler is not None and ndim != 1:
            raise ValueError(f"Whole trajectories are written flat, so the storage needs ndim=1, not {ndim}.")

    def _forget_episodes(self, running: bool = True) -> None:
        """Drop the whole trajectories that have not been yielded, and those that are ``running``."""
        if self._assembler is not None:
            self._assembler.ended.clear()
            if running:
                self._assembler.running.clear()

    def _relabel(self) -> None:
        """Give the newest weights the current version."""

    def _prepare_background(self) -> None:
        """Called before the background thread starts."""

    def _interrupt(self) -> None:
        """Make whoever waits for the replay buffer give up."""
        self._stopping.set()

    def _set_frames_per_batch(self, frames: int, environments: str) -> None:
        self.frames_per_batch = frames
        if frames != self.requested_frames_per_batch:
            warnings.warn(
                f"{environments} do not divide frames_per_batch={self.requested_frames_per_batch}. "
                f"Batches will have {frames} frames.",
                stacklevel=3,
            )

    def _count(self, frames: int) -> None:
        self._frames += frames
        self._batches += 1

    def _wants_more(self, frames: int) -> bool:
        return self.total_frames < 0 or frames < self.total_frames

    def _postprocess(self, batch: TensorDictBase) -> TensorDictBase:
        if self.split_trajs:
            batch = split_trajectories(batch)
        return batch if self.postproc is None else pass_on(batch, self.postproc)

    def _check_idle(self) -> None:
        self._raise_failure()
        if self.closed:
            raise RuntimeError("This collector has been shut down. Make a new one.")
        if self._thread is not None and self._thread is not threading.current_thread() and self.is_running():
            raise RuntimeError("This collector is running in the background, until it is shut down.")

    def iterator(self) -> Iterator[TensorDictBase | None]:
        """The batches that remain."""
        if self._assembler is not None and self.replay_buffer is None:
            yield from self._whole_episodes(self._assembler)
        while self._wants_more(self._frames):
            self._check_idle()
            yield self._next_batch()

    def _whole_episodes(self, assembler: Assembler) -> Iterator[TensorDictBase]:
        while len(assembler.ended) >= assembler.count or self._wants_more(self._frames):
            self._check_idle()
            if len(assembler.ended) >= assembler.count:
                yield assembler.take_batch()
            elif (batch := self._next_batch()) is not None:
                assembler.add(batch)

    def __iter__(self) -> Iterator[Any]:
        return self.iterator()

    def next(self) -> TensorDictBase | None:
        """The next batch, or None after the last."""
        return next(self.iterator(), None)

    def __len__(self) -> int:
        """The number of batches in all."""
        if self.total_frames < 0:
            raise TypeError("This collector has no end, so it has no length. Pass total_frames.")
        if self._assembler is not None and self.replay_buffer is None:
            raise TypeError("With trajs_per_batch, the number of batches is not known until the last.")
        return -(-self.total_frames // self.frames_per_batch)

    def __bool__(self) -> bool:
        return True

    def start(self) -> None:
        """Fill the replay buffer in the background, until ``total_frames`` or ``shutdown``.

        A failure there is logged at once, and raised by the next ``update_policy_weights_`` or ``shutdown``.
        """
        if self.replay_buffer is None:
            raise RuntimeError(
                "start() needs somewhere to put the batches. Pass replay_buffer= to the collector."
            )
        if self.is_running():
            return
        self._check_idle()
        self._prepare_background()
        self._thread = threading.Thread(
            target=self._run, args=[current_gpu()], name="rlrs collector", daemon=True
        )
        # At exit, this comes before the workers are stopped: the thread must not replace them.
        self._at_exit = util.Finalize(None, self._halt, (5.0,), exitpriority=20)
        self._thread.start()

    def _run(self, gpu: int) -> None:
        try:
            use_gpu(gpu)
            for _ in self.iterator():
                if self._stopping.is_set():
                    break
        except BaseException as error:
            if not self._stopping.is_set():
                logging.getLogger("rlrs").error("A collector failed in the background.", exc_info=error)
                self._failure = error
        finally:
            self._at_exit.cancel()

    def _halt(self, timeout: float) -> None:
        self._interrupt()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def is_running(self) -> bool:
        """Whether it is collecting in the background."""
        return self._thread is not None and self._thread.is_alive()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def update_policy_weights_(
        self,
        policy_or_weights: Any = None,
        *,
        worker_ids: Any = None,
        weights: Any = None,
        policy: Any = None,
        model_id: str | None = None,
        weights_dict: Any = None,
    ) -> None:
        """Hand the actors new parameters and buffers. Each takes them whole, before its next batch.

        Args:
            policy_or_weights: A module, a TensorDict or a state dict; by default, the collector's policy as
                it is now. ``weights`` and ``policy`` are other names for it.
            worker_ids, model_id, weights_dict: Not implemented.
        """
        require_defaults(
            "update_policy_weights_",
            worker_ids=(worker_ids, None),
            model_id=(model_id, None),
            weights_dict=(weights_dict, None),
        )
        given = [source for source in (policy_or_weights, weights, policy) if source is not None]
        if len(given) > 1:
            raise TypeError("Pass only one of policy_or_weights, weights and policy.")
        self._raise_failure()
        self._policy_version += 1
        try:
            self._publish(given[0] if given else None)
        except Exception:
            self._policy_version -= 1
            raise

    @property
    def policy_version(self) -> int | None:
        """That of the newest weights, from 0. None without ``track_policy_version``."""
        return self._policy_version if self._tracks_version else None

    def get_policy_version(self) -> int | None:
        return self.policy_version

    def increment_version(self) -> None:
        """Count a change that the policy has had without ``update_policy_weights_``. It sends no weights."""
        self._policy_version += 1
        self._relabel()

    def _version_state(self) -> dict[str, int]:
        return {"policy_version": self._policy_version} if self._tracks_version else {}

    def _load_version(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("policy_version") is not None:
            self._policy_version = int(state_dict["policy_version"])

    def stats(self, workers: str = "aggregate") -> dict[str, int | bool]:
        """The ``frames`` and ``batches`` so far; given ``total_frames``, that and ``completed`` too."""
        require_defaults("stats", workers=(workers, "aggregate"))
        found: dict[str, int | bool] = {"frames": self._frames, "batches": self._batches}
        if self.total_frames >= 0:
            found |= {"total_frames": self.total_frames, "completed": not self._wants_more(self._frames)}
        return found

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        """Stop collecting, end the workers and close the environments. Doing it again does nothing.

        Args:
            timeout: The seconds that a batch in progress is given to finish; by default, 5.
            close_env: Close the environment. Those in workers are closed in any case.
            raise_on_error: Raise a failure from the background that has not been raised yet.
        """
        if not self.closed:
            self._halt(5.0 if timeout is None else timeout)
            self.closed = True
            self._release(timeout, close_env)
        if raise_on_error:
            self._raise_failure()

    def async_shutdown(self, timeout: float | None = None, close_env: bool = True) -> None:
        """The same as ``shutdown``."""
        self.shutdown(timeout, close_env)

    def __repr__(self) -> str:
        sizes = f"frames_per_batch={self.frames_per_batch}, total_frames={self.total_frames}"
        return f"{type(self).__name__}({sizes})"

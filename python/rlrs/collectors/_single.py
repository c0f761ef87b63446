"""The collector that runs in this process. Each worker of the others runs one too."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import secrets
import threading
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.nn import CudaGraphModule
from torch import nn

from rlrs._arguments import require_defaults
from rlrs._capture._branches import GRAPHING
from rlrs._utils import compile_with_warmup
from rlrs.collectors._backends import backend_named, build, only_one
from rlrs.collectors._base import BaseCollector, refuse_others
from rlrs.collectors._batches import (
    TRAJECTORY_KEY,
    Recycler,
    TrajectoryIds,
    fields_of_emptied,
    fitted,
    frames_written,
)
from rlrs.collectors._placement import as_current, first_device, stored_on
from rlrs.collectors._private import Paths, private_state, without
from rlrs.collectors._weights import SharedWeights
from rlrs.data.replay_buffers._clocks import Clock, Tick, mark
from rlrs.data.replay_buffers._episodes import writing_as
from rlrs.envs._columns import Allocator
from rlrs.envs._frames import Key, name_time, path, to_array
from rlrs.envs._policies import Policy, RandomActions, as_tensordict_policy, device_of, prepare, stand_in
from rlrs.envs._specs import home_of
from rlrs.envs._steppable import episode_ends
from rlrs.envs._steppers import make_stepper, truncate_last_step
from rlrs.envs.env_creator import make_env
from rlrs.envs.transforms import StepCounter, TransformedEnv
from rlrs.envs.transforms._recurrent import with_policy_transforms
from rlrs.envs.utils import ExplorationType, set_exploration_type

# How long a write waits for a rate limiter before it looks whether the collector is being shut down.
_WRITE_SECONDS = 0.1


def _is_elsewhere(policy: Any, device: torch.device | None) -> bool:
    """Whether the policy's parameters or, if it has none, its buffers are not on ``device``."""
    if device is None or not isinstance(policy, nn.Module):
        return False
    return (device_of(policy) or next((each.device for each in policy.buffers()), device)) != device


def _graphed(policy: Any, device: torch.device, settings: dict[str, Any]) -> Policy:
    """A ``CudaGraphModule`` takes its streams from the current GPU, both when it is made and when it runs."""
    with as_current(device):
        graph = CudaGraphModule(policy, **{"in_keys": [], "out_keys": [], **settings})

    def call(tensordict: TensorDictBase) -> TensorDictBase:
        with as_current(device):
            return graph(tensordict)

    return call


def _settings(option: bool | dict[str, Any]) -> dict[str, Any]:
    return option if isinstance(option, dict) else {}


def _takes_timeout(extend: Callable[..., Any]) -> bool:
    try:
        return "timeout" in inspect.signature(extend).parameters
    except ValueError:  # A built-in has no signature.
        return False


def one_policy(policy: Any, policy_factory: Callable[[], Any] | None) -> Any:
    if policy is not None and policy_factory is not None:
        raise TypeError("Pass a policy or a policy_factory, not both.")
    return policy if policy_factory is None else policy_factory()


class Collector(BaseCollector):
    """Runs a policy in an environment, in this process, and yields batches of size ``[*envs, time]``.

    Episodes continue from one batch into the next. ``("collector", "traj_ids")`` numbers them. A batch is
    its holder's: nothing overwrites it while any of its tensors is alive. What a ``TensorDictPrimer`` adds
    under a name that starts with an underscore is for the policy alone, and is left out.

    Args:
        create_env_fn: An environment, or a function that makes one.
        policy: As in ``EnvBase.rollout``. It runs without gradients.
        policy_factory: A function that makes the policy, instead.
        frames_per_batch: The steps in a batch, over all environments.
        total_frames: Stop after the batch that reaches this many; -1 never stops.
        device: The default of the next three. A simulator on the host stays there.
        storing_device: Where batches are put.
        policy_device: Where the policy runs. If it is elsewhere, a copy runs.
        env_device: Where the environment runs.
        create_env_kwargs: The arguments of ``create_env_fn``.
        max_frames_per_traj: Truncate episodes at this length, with a ``StepCounter``.
        init_random_frames: Act at random in the batches that start before this many frames have been
            collected, or written to the replay buffer by anyone. The policy's other outputs are zeros there.
        reset_at_each_iter: Start new episodes with every batch.
        postproc: A function to apply to each batch.
        split_trajs: Yield ``[trajectories, longest]``, padded, with a ``("collector", "mask")``.
        track_traj_ids: Add the trajectory ids.
        exploration_type: The mode in which the policy runs.
        set_truncated: Mark each batch's last step as truncated.
        replay_buffer: Extend this with each batch, and yield None.
        trust_policy: Hand the policy a TensorDict, whatever its signature suggests.
        compile_policy: True, or the arguments of ``torch.compile`` and a number of eager calls, "warmup".
        cudagraph_policy: True, or the arguments of ``tensordict.nn.CudaGraphModule``.
        capture_policy: Replay the policy's steps, as ``rlrs.capture`` does. By default only a policy on
            the CPU that is made of known modules is.
        track_policy_version: Put the version of the weights that acted at ``"policy_version"``, also under
            ``"next"``. It starts at 0, and each ``update_policy_weights_`` adds one.
        auto_register_policy_transforms: Give the environment the ``InitTracker`` and the primers that a
            recurrent policy needs, where it lacks them.
        pre_collect_hook: Called before each batch.
        post_collect_hook: Called with each batch.
        trajs_per_batch: Yield this many whole episodes at a time, instead. Steps are still taken, counted and
            given to ``postproc`` by ``frames_per_batch``. A replay buffer gets each episode as it ends.
        traj_format: Those episodes are "padded", as with ``split_trajs``; or with "cat", one after another.
        replay_write_mode: With "trajectory", write only whole episodes to the replay buffer.
        backend: "process" makes a ``MultiCollector`` instead, and "ray" a ``RayCollector``.
        num_collectors: Its workers. Given alone, the backend is "process".
        sync: Whether they all share in each batch.
        backend_options: More of its arguments.
        no_cuda_sync: No effect: a collector waits only for the values that it needs.

    >>> from rlrs.envs import GymEnv
    >>> collector = Collector(GymEnv("CartPole-v1"), frames_per_batch=50, total_frames=100)
    >>> [batch["action"].shape for batch in collector]
    [torch.Size([50, 2]), torch.Size([50, 2])]
    """

    def __init__(
        self,
        create_env_fn: Any,
        policy: Any = None,
        *,
        policy_factory: Callable[[], Any] | None = None,
        frames_per_batch: int,
        total_frames: int = -1,
        device: Any = None,
        storing_device: Any = None,
        policy_device: Any = None,
        env_device: Any = None,
        create_env_kwargs: dict[str, Any] | None = None,
        max_frames_per_traj: int | None = None,
        init_random_frames: int | None = None,
        reset_at_each_iter: bool = False,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
        split_trajs: bool | None = None,
        track_traj_ids: bool = True,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
        set_truncated: bool = False,
        replay_buffer: Any = None,
        trust_policy: bool | None = None,
        compile_policy: bool | dict[str, Any] | None = None,
        cudagraph_policy: bool | dict[str, Any] | None = None,
        pre_collect_hook: Callable[[], Any] | None = None,
        post_collect_hook: Callable[[TensorDictBase], Any] | None = None,
        capture_policy: bool | None = None,
        track_policy_version: bool = False,
        auto_register_policy_transforms: bool | None = None,
        trajs_per_batch: int | None = None,
        traj_format: str | None = None,
        replay_write_mode: str | None = None,
        backend: str | None = None,
        backend_options: dict[str, Any] | None = None,
        num_collectors: int | None = None,
        sync: bool | None = None,
        no_cuda_sync: bool = False,
        **kwargs: Any,
    ) -> None:
        refuse_others("Collector", kwargs)
        if backend_named(backend, backend_options, num_collectors, sync) != "direct":
            raise TypeError(
                f"{type(self).__name__} runs in this process. Only Collector itself has backends."
            )
        super().__init__(frames_per_batch, total_frames, replay_buffer, postproc, split_trajs)
        self._track_version(track_policy_version)
        has_ids = track_traj_ids and not split_trajs
        self._assemble(trajs_per_batch, traj_format, replay_write_mode, has_ids=has_ids)
        self.policy = one_policy(policy, policy_factory)
        self.storing_device = first_device(storing_device, device)
        self.env_device = first_device(env_device, device)
        self.policy_device = first_device(policy_device, device, device_of(self.policy))
        self.max_frames_per_traj = max(int(max_frames_per_traj or 0), 0)
        self.init_random_frames = max(int(init_random_frames or 0), 0)
        self.reset_at_each_iter, self.set_truncated = reset_at_each_iter, set_truncated
        self.track_traj_ids, self.exploration_type = track_traj_ids, exploration_type
        self.pre_collect_hook, self.post_collect_hook = pre_collect_hook, post_collect_hook
        if capture_policy and (compile_policy or cudagraph_policy):
            raise ValueError("Pass capture_policy=True, or compile_policy and cudagraph_policy, not both.")
        self._policy_options = (trust_policy, compile_policy, cudagraph_policy, capture_policy)

        env = make_env(only_one(create_env_fn), create_env_kwargs)
        if env_device is not None or not env._has_arrays():
            env = env.to(self.env_device)
        if self.max_frames_per_traj:
            if any(path(key)[-1] == "step_count" for key in env.observation_keys):
                raise ValueError(
                    "The environment has a StepCounter already. Set its max_steps, not max_frames_per_traj."
                )
            env = TransformedEnv(env, StepCounter(self.max_frames_per_traj), auto_unwrap=False)
        self.env = with_policy_transforms(env, self.policy) if auto_register_policy_transforms else env
        self._steps = -(-self.requested_frames_per_batch // env.numel())
        self._set_frames_per_batch(self._steps * env.numel(), f"{env.numel()} environments")

        self._weights: SharedWeights | None = None
        self._adopt_policy(own_copy=_is_elsewhere(self.policy, self.policy_device))
        self._ids, self._recycler, self._clock = TrajectoryIds(), Recycler(), Clock()
        self._stepper: Any = None
        # Of the last batch, and of the last that went to make whole trajectories.
        self._tick = self._assembled = Tick(0, -1)
        self._observed: set[Key] = set()
        self._private: Paths = set()
        # The frames that the buffer was last seen to have, which tells nothing once postproc has added some.
        self._buffered, self._adds_frames = 0, False
        # A batch that a rate limiter held back, and its number of frames. It is written before any other.
        self._unwritten: tuple[TensorDictBase, int] | None = None
        # It keeps this collector's episodes apart from those of others that write to the same buffer.
        self._source, self._has_restarted = secrets.randbits(63) + 1, False
        self._gives_up: Callable[[], Any] = self._stopping.is_set
        self._fields = fields_of_emptied(replay_buffer)
        self._write_waits = replay_buffer is not None and _takes_timeout(replay_buffer.extend)

    def __new__(
        cls,
        *args: Any,
        backend: str | None = None,
        backend_options: dict[str, Any] | None = None,
        num_collectors: int | None = None,
        sync: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        choices = (backend_options, num_collectors, sync)
        if cls is Collector and (name := backend_named(backend, *choices)) != "direct":
            return build(name, args, kwargs, *choices)
        return super().__new__(cls)

    functools.update_wrapper(__new__, __init__, assigned=())  # For the signature.

    def _adopt_policy(self, own_copy: bool) -> None:
        trusted, compile_policy, cudagraph_policy, capture = self._policy_options
        self._actor = self.policy
        if own_copy:
            self._weights = SharedWeights(self.policy)
            self._relabel()
            self._actor = copy.deepcopy(self.policy).to(self.policy_device)
        act, compiled = self._actor, self._actor is not None and bool(compile_policy or cudagraph_policy)
        if compiled:
            act, trusted = as_tensordict_policy(act, self.env, trusted), True
            act = compile_with_warmup(act, **_settings(compile_policy)) if compile_policy else act
            if cudagraph_policy:
                act = _graphed(act, self.policy_device or home_of(self.env), _settings(cudagraph_policy))
        options = {"device": self.policy_device, "copy_outputs": compiled, "capture": capture}
        self._act = prepare(act, self.env, trusted=trusted, **options)  # type: ignore[arg-type]
        self._stand_in: RandomActions | None = None

    def _prepare_background(self) -> None:
        # The learner will change the policy's weights at any moment, so the thread needs its own.
        if self._actor is self.policy and isinstance(self.policy, nn.Module):
            self._adopt_policy(own_copy=True)
        cudagraph_policy = self._policy_options[2]
        if cudagraph_policy and (self.policy_device or home_of(self.env)).type == "cuda":
            # While a graph is being captured, no other thread may use the GPU freely. So that is done here.
            with torch.no_grad(), set_exploration_type(self.exploration_type, thread_local=True):
                if self._stepper is None:
                    self._start_episodes()
                for _ in range(_settings(cudagraph_policy).get("warmup", 2)):
                    self._act(self._stepper.current.clone())

    def _start_episodes(self) -> None:
        self._ids.restart()
        self._has_restarted = True
        start = self.env.reset()
        self._observed, self._private = set(start.keys(include_nested=True)), private_state(self.env)
        self._stepper = make_stepper(self.env, start)

    def _publish(self, weights: Any) -> None:
        if weights is None or weights is self.policy:
            if self._actor is self.policy:
                return self._relabel()
            weights = self.policy
        if not isinstance(self.policy, nn.Module):
            raise TypeError("This collector's policy is not an nn.Module, so it has no weights to replace.")
        shared = self._weights or SharedWeights(self.policy)
        shared.publish(weights, self._policy_version)
        self._weights = shared
        if not self.is_running():
            shared.take(self._actor)

    def _relabel(self) -> None:
        if self._weights is not None:
            self._weights.relabel(self._policy_version)

    def _take_weights(self) -> int:
        """Give the actor the newest weights, and return their version."""
        return self._policy_version if self._weights is None else self._weights.take_version(self._actor)

    def _policy_for(self, frames: int) -> Policy:
        if not self.init_random_frames or isinstance(self._act, RandomActions):
            return self._act
        if max(frames, self._buffered) < self.init_random_frames and not self._adds_frames:
            self._buffered = frames_written(self.replay_buffer)
        if max(frames, self._buffered) >= self.init_random_frames:
            return self._act
        if self._stand_in is None:
            self._stand_in = stand_in(self._act, self._actor, self.env, self._stepper.current, self._observed)
        return self._stand_in

    @torch.no_grad()
    def _gather(self, frames: int, allocate: Allocator) -> TensorDictBase:
        """The next steps. ``frames`` have been collected before them, here or by other workers."""
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        version, self._tick = self._take_weights(), self._clock.tick()
        with set_exploration_type(self.exploration_type, thread_local=True):
            if self._stepper is None or self.reset_at_each_iter or self._stepper.is_stale():
                self._start_episodes()
            stepper, policy, self._stepper = self._stepper, self._policy_for(frames), None
            with self._clear_of_graphs():
                batch = stepper.run(policy, self._steps, allocate=allocate)
            self._stepper = stepper  # After a failure, the environment is reset before it is used again.
        if self._private:
            batch = without(batch, self._private)
        if self.track_traj_ids:
            batch.set(TRAJECTORY_KEY, self._ids.label(self._ends(batch)))
        if self.set_truncated:
            truncate_last_step(batch, self.env.done_keys)
        if self._tracks_version:
            for key in ("policy_version", ("next", "policy_version")):
                batch.set(key, torch.full(batch.shape, version, device=home_of(self.env)))
        name_time(batch)
        mark(batch, [(self._tick, batch.shape)])
        return batch

    def _clear_of_graphs(self) -> Any:
        """In the background on a GPU, it takes turns with a learner that is making a CUDA graph."""
        is_beside = self._thread is threading.current_thread() and torch.cuda.is_initialized()
        return GRAPHING if is_beside else contextlib.nullcontext()

    def _ends(self, batch: TensorDictBase) -> Any:
        """Whether each step ends an episode."""
        if self.env._has_arrays():
            done = to_array(batch.get(("next", "done"))).reshape(*batch.shape, -1)
            return done[..., 0] if done.shape[-1] == 1 else done.any(-1)
        ends = episode_ends(self.env, batch.get("next"))
        return to_array(ends) if ends.is_cpu else ends

    def rollout(self) -> TensorDictBase:
        """The next steps, neither counted, post-processed nor written to the replay buffer."""
        self._check_idle()
        return self._gather(self._frames, self._recycler)

    def _deliver(self, batch: TensorDictBase) -> TensorDictBase | None:
        frames = batch.numel()
        batch = self._postprocess(stored_on(batch, self.storing_device))
        if self.post_collect_hook is not None:
            self.post_collect_hook(batch)
        if self.replay_buffer is None:
            self._count(frames)
            return batch
        self._adds_frames |= is_tensor_collection(batch) and batch.numel() > frames
        if self._assembler is not None:
            self._assembler.add(batch)
            if (batch := self._assembler.take_all()) is None:
                self._count(frames)
                return None
        self._write(fitted(batch, self._fields) if self._fields else batch, frames)
        return None

    def _write(self, batch: TensorDictBase, frames: int) -> None:
        """Write and count the batch; or keep it, if told to give up while a rate limiter holds it back."""
        self._unwritten = None
        options = {"timeout": _WRITE_SECONDS} if self._write_waits else {}
        while True:
            try:
                with writing_as(self._source):
                    if self._has_restarted and hasattr(self.replay_buffer, "end_episode"):
                        self.replay_buffer.end_episode()
                    self._has_restarted = False
                    self.replay_buffer.extend(batch, **options)
            except TimeoutError:
                if not self._write_waits:
                    raise
                if self._gives_up():
                    self._unwritten = batch, frames
                    return
            else:
                self._count(frames)
                return

    def _next_batch(self) -> TensorDictBase | None:
        if self._assembler is None:
            return self._deliver(self.rollout())
        if self._assembled != self._tick:
            self._stepper = None  # A call of `rollout` has taken steps out of the running episodes.
        batch = self.rollout()
        self._assembled = self._tick
        return self._deliver(batch)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self.reset()
        return self.env.set_seed(seed, static_seed=static_seed)  # type: ignore[return-value]

    def reset(self, index: Any = None) -> None:
        """Start new episodes with the next batch. ``index`` is not implemented."""
        require_defaults("Collector.reset", index=(index, None))
        self._check_idle()
        self._stepper = self._unwritten = None
        self._forget_episodes()

    def state_dict(self) -> dict[str, Any]:
        """The counts, the policy's weights and the transforms' state. Not the episodes in progress."""
        state = {"frames": self._frames, "iter": self._batches - 1, "trajectories": int(self._ids.issued)}
        policy = {"policy_state_dict": self.policy.state_dict()} if isinstance(self.policy, nn.Module) else {}
        return {**state, **policy, **self._version_state(), "env_state_dict": self.env.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any], **kwargs: Any) -> None:
        """Go on from a ``state_dict``, with new episodes. ``kwargs`` go to the modules."""
        self.reset()
        self.env.load_state_dict(state_dict["env_state_dict"], **kwargs)
        self._load_version(state_dict)
        if "policy_state_dict" in state_dict:
            self.policy.load_state_dict(state_dict["policy_state_dict"], **kwargs)
            self._publish(None)
        self._frames, self._batches = state_dict["frames"], state_dict["iter"] + 1
        self._ids.issued[...] = state_dict["trajectories"]

    def _release(self, timeout: float | None, close_env: bool) -> None:
        if close_env and not self.is_running():
            self.env.close()

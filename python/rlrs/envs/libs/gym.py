"""Gymnasium environments, single and vector."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rlrs._arguments import require_defaults
from rlrs.data.tensor_specs import Composite, Unbounded
from rlrs.envs._frames import Frame, path, set_end_flags
from rlrs.envs.libs._simulator import BASE_ARGUMENTS, Simulator, check_frame_skip
from rlrs.envs.libs._spaces import gym_codec, numbers

__all__ = ["GymEnv", "GymWrapper", "set_gym_backend"]

_RESERVED = {"reward", "done", "terminated", "truncated", "next"}


class set_gym_backend(contextlib.ContextDecorator):
    """Names the Gym library, as a context, a decorator or with ``.set()``. Only Gymnasium is accepted."""

    def __init__(self, backend: str | ModuleType) -> None:
        name = backend if isinstance(backend, str) else backend.__name__
        if name != "gymnasium":
            raise NotImplementedError(f'The only backend is "gymnasium", but got backend={name!r}.')

    def __enter__(self) -> None:
        """Gymnasium is always in use."""

    def __exit__(self, *exception: object) -> None:
        """Gymnasium stays in use."""

    set = __enter__


class _FrameSkip(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, frames: int) -> None:
        super().__init__(env)
        self._frames = frames

    def step(self, action: Any) -> Any:
        total: Any = 0.0
        for _ in range(self._frames):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total = total + reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class _CopyFinal(gymnasium.Wrapper):
    """Keeps a final observation from being overwritten by the reset that SAME_STEP mode makes at once."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        kept = copy.deepcopy(observation) if terminated or truncated else observation
        return kept, reward, terminated, truncated, info


def _is_image(space: gymnasium.Space) -> bool:
    return (
        isinstance(space, gymnasium.spaces.Box)
        and len(space.shape) == 3
        and space.shape[-1] == 3
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


class InTurn(SyncVectorEnv):
    """A ``SyncVectorEnv`` for ``GymWrapper`` alone, which resets each episode that ends and ignores infos.

    Without the bookkeeping for those, a step of CartPoles takes a fifth less time.
    """

    def __init__(self, make: Callable[[], gymnasium.Env], count: int) -> None:
        super().__init__([make] * count, copy=False)

    def step(self, actions: Any) -> Any:
        pairs = zip(self.envs, iterate(self.action_space, actions), strict=True)
        observations, rewards, terminated, truncated, _ = zip(
            *[env.step(each) for env, each in pairs], strict=True
        )
        self._env_obs, space = list(observations), self.single_observation_space
        if type(space) is not gymnasium.spaces.Box:
            out: Any = create_empty_array(space, self.num_envs)
            joined = concatenate(space, observations, out)
        else:
            joined = np.array(observations).astype(space.dtype, casting="same_kind", copy=False)
        return joined, rewards, terminated, truncated, {}


class _Vector:
    """Makes a vector environment in any autoreset mode return final observations, and reset when asked."""

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self.mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._ended = np.zeros(env.num_envs, bool)
        # In SAME_STEP mode, the observations that the last step returned: after the resets that it made.
        self._restarted: Any = None
        self._resets_some: bool | None = None
        if isinstance(env.unwrapped, (SyncVectorEnv, AsyncVectorEnv)) or self.mode is AutoresetMode.DISABLED:
            self._resets_some = True
        elif self.mode is AutoresetMode.NEXT_STEP:
            self._probe_reset_mask()
        if isinstance(env.unwrapped, SyncVectorEnv) and self.mode is AutoresetMode.SAME_STEP:
            env.unwrapped.envs = [_CopyFinal(each) for each in env.unwrapped.envs]

    def _flat(self, observations: Any) -> list[Any]:
        space = self.env.single_observation_space
        return [
            gymnasium.spaces.flatten(space, each)
            for each in iterate(self.env.observation_space, observations)
        ]

    def _probe_reset_mask(self) -> None:
        self.env.reset()
        before = self._flat(self.env.step(self.env.action_space.sample())[0])
        mask = np.arange(self.env.num_envs) == 0
        after = self._flat(self.env.reset(options={"reset_mask": mask})[0])
        self._resets_some = all(map(np.array_equal, before[1:], after[1:]))
        if not self._resets_some:
            raise NotImplementedError(
                f"{type(self.env.unwrapped).__name__} ignores options['reset_mask'], so an ended episode "
                "cannot be restarted without a false step. Make it with vectorization_mode='sync' or 'async'."
            )

    def reset(self, mask: np.ndarray | None, **kwargs: Any) -> Any:
        wanted = np.ones_like(self._ended) if mask is None else mask
        if self._restarted is not None and not kwargs and not (wanted & ~self._ended).any():
            self._ended = self._ended & ~wanted
            return self._restarted
        if self._restarted is not None and not kwargs and self._resets_some:
            mask = wanted & ~self._ended
        if mask is not None and not mask.all():
            if not self._resets_some:
                raise NotImplementedError(
                    f"{type(self.env.unwrapped).__name__} cannot reset only some episodes."
                )
            kwargs["options"] = {**(kwargs.get("options") or {}), "reset_mask": mask.copy()}
        self._ended = self._ended & ~wanted
        observations, _ = self.env.reset(**kwargs)
        if self._restarted is not None:
            self._restarted = observations
        return observations

    def step(self, actions: Any, running: np.ndarray | None) -> tuple[Any, Any, Any, Any]:
        if 1 in self._ended.tobytes():
            if running is None or (self._ended & running).any():
                raise RuntimeError(
                    f"The episodes of environments {np.flatnonzero(self._ended).tolist()} have ended. Reset "
                    "them before the next step, as step_and_maybe_reset does."
                )
            self.reset(self._ended)
        observations, reward, terminated, truncated, info = self.env.step(actions)
        self._ended = np.logical_or(terminated, truncated)
        if self.mode is AutoresetMode.SAME_STEP:
            self._restarted = observations
            if self._ended.any():
                observations = self._with_finals(observations, info["final_obs"])
        return observations, reward, terminated, truncated

    def _with_finals(self, observations: Any, finals: Any) -> Any:
        space, count = self.env.single_observation_space, self.env.num_envs
        each = iterate(self.env.observation_space, observations)
        chosen = [finals[i] if self._ended[i] else observation for i, observation in enumerate(each)]
        out: Any = create_empty_array(space, count)
        return concatenate(space, chosen, out)


class GymWrapper(Simulator):
    """A Gymnasium environment, or vector environment, as an environment.

    Args:
        env: The environment. A vector environment gives the batch size ``[num_envs]``.
        categorical_action_encoding: Store discrete actions and observations as indices, not one-hot.
        from_pixels: Add the rendered frame as ``"pixels"``. ``env`` must have ``render_mode="rgb_array"``.
            Observations that are images already are stored under that key in any case.
        pixels_only: With ``from_pixels``, leave out the other observations.
        frame_skip: Repeat each action this many times, or until the episode ends, and sum the rewards.
        convert_actions_to_numpy: Not implemented.
        **kwargs: ``device`` and the other arguments of ``EnvBase``.
    """

    def __init__(
        self,
        env: Any = None,
        categorical_action_encoding: bool = False,
        *,
        from_pixels: bool = False,
        pixels_only: bool = False,
        frame_skip: int = 1,
        convert_actions_to_numpy: bool = True,
        **kwargs: Any,
    ) -> None:
        require_defaults(type(self).__name__, convert_actions_to_numpy=(convert_actions_to_numpy, True))
        if not isinstance(env, (gymnasium.Env, VectorEnv)):
            raise TypeError(
                f"GymWrapper takes a Gymnasium environment, but got {env!r}. For a name, use GymEnv."
            )
        if isinstance(env, VectorEnv):
            if check_frame_skip(frame_skip) > 1:
                raise NotImplementedError(
                    "A vector environment takes no frame_skip. Use GymEnv(num_envs=...)."
                )
            batch: tuple[int, ...] = (env.num_envs,)
            observed, acted = env.single_observation_space, env.single_action_space
        else:
            env = env if check_frame_skip(frame_skip) == 1 else _FrameSkip(env, frame_skip)
            batch, observed, acted = (), env.observation_space, env.action_space
        super().__init__(env, batch, **kwargs)
        self._vector = _Vector(env) if batch else None
        self.frame_skip, self.pixels_only = frame_skip, pixels_only

        has_pixels = _is_image(observed) or "pixels" in getattr(observed, "spaces", ())
        self.from_pixels = from_pixels or has_pixels
        self._pixels = self._pixel_codec(batch) if from_pixels and not has_pixels else None
        key = "pixels" if _is_image(observed) else "observation"
        self._observations = None
        if self._pixels is None or not pixels_only:
            self._observations = gym_codec(observed, key, batch, categorical_action_encoding)
        self._actions = gym_codec(acted, "action", batch, categorical_action_encoding)

        specs = {
            k: v for codec in (self._observations, self._pixels) if codec for k, v in codec.specs().items()
        }
        observations, actions = ({path(key)[0] for key in each} for each in (specs, self._actions.specs()))
        clashes = (observations | actions) & _RESERVED | specs.keys() & self._actions.specs().keys()
        if clashes:
            raise ValueError(
                f"The observations or actions {sorted(clashes, key=path)} have the names of other entries. "
                "Rename them."
            )
        self.observation_spec_unbatched = Composite(specs)
        self.action_spec_unbatched = Composite(self._actions.specs())
        self.reward_spec = Unbounded((*batch, 1), dtype=np.float32)

    def _pixel_codec(self, batch: tuple[int, ...]) -> Any:
        if self._env.render_mode != "rgb_array":
            raise ValueError(
                f'from_pixels needs render_mode="rgb_array", but it is {self._env.render_mode!r}.'
            )
        if self._vector is not None and self._vector.mode is AutoresetMode.SAME_STEP:
            raise NotImplementedError("from_pixels cannot render an episode's last frame in SAME_STEP mode.")
        self._env.reset()
        return numbers("pixels", 0, 255, np.shape(self._env.render())[len(batch) :], np.uint8, batch)

    def _observe(self, observation: Any) -> Frame:
        frame: Frame = {}
        if self._observations is not None:
            self._observations.write(observation, frame)
        if self._pixels is not None:
            self._pixels.write(self._env.render(), frame)
        return frame

    def _reset_arrays(self, mask: np.ndarray | None, **kwargs: Any) -> Frame:
        if self._vector is None:
            return set_end_flags(self._observe(self._env.reset(**kwargs)[0]), False, False)
        frame = self._observe(self._vector.reset(mask, **kwargs))
        return frame | {key: np.zeros((*self.batch_size, 1), bool) for key in self.done_keys}

    def _step_arrays(self, now: Frame) -> Frame:
        action = self._actions.read(now)
        if self._vector is None:
            observation, reward, terminated, truncated, _ = self._env.step(action)
            frame = self._observe(observation)
            reward = np.array((reward,), np.float32)
            frame["reward"] = reward if reward.ndim == 1 else reward.reshape(1)
            return set_end_flags(frame, terminated, truncated)
        observation, reward, terminated, truncated = self._vector.step(action, now.get("_step"))
        frame = self._observe(observation)
        frame["reward"] = np.array(reward, np.float32).reshape(*self.batch_size, 1)
        frame["terminated"] = np.array(terminated, bool)[:, None]
        frame["truncated"] = np.array(truncated, bool)[:, None]
        frame["done"] = frame["terminated"] | frame["truncated"]
        return frame

    def _set_seed(self, seed: int | None) -> None:
        self._reset_arrays(None, seed=seed)


def _is_atari(name: str) -> bool:
    """Whether ``name`` is an Atari game. Their names are registered when ``ale_py`` is imported."""
    name = name.rpartition(":")[2]
    if name not in gymnasium.registry:
        if importlib.util.find_spec("ale_py") is not None:
            importlib.import_module("ale_py")
        elif name.startswith("ALE/"):
            raise ImportError(f"{name} needs ale-py: pip install 'rlrs[atari]'.")
    spec = gymnasium.registry.get(name)
    return name.startswith("ALE/") or (spec is not None and str(spec.entry_point).startswith("ale_py"))


def _make(name: str, frame_skip: int, kwargs: dict[str, Any]) -> gymnasium.Env:
    if _is_atari(name) and "frameskip" not in kwargs:
        return gymnasium.make(name, frameskip=frame_skip, **kwargs)
    env = gymnasium.make(name, **kwargs)
    return env if frame_skip == 1 else _FrameSkip(env, frame_skip)


class GymEnv(GymWrapper):
    """A Gymnasium environment, by name.

    Args:
        env_name: A registered name, such as "CartPole-v1" or "ALE/Pong-v5".
        num_envs: If given, a batch of that many, stepped in turn in this process.
        frame_skip: As in ``GymWrapper``. It replaces an Atari game's own ``frameskip``.
        from_pixels: As in ``GymWrapper``, and likewise ``pixels_only`` and ``categorical_action_encoding``.
        **kwargs: ``device`` and the other arguments of ``EnvBase``; the rest go to ``gymnasium.make``.

    >>> GymEnv("Pendulum-v1").rollout(5)["next", "observation"].shape
    torch.Size([5, 3])
    """

    def __init__(
        self,
        env_name: str,
        *,
        categorical_action_encoding: bool = False,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int = 1,
        num_envs: int = 0,
        num_workers: int = 1,
        backend: str | None = None,
        **kwargs: Any,
    ) -> None:
        require_defaults("GymEnv", num_workers=(num_workers, 1))
        set_gym_backend(backend or "gymnasium")
        ours = {
            name: kwargs.pop(name) for name in (*BASE_ARGUMENTS, "convert_actions_to_numpy") if name in kwargs
        }
        if from_pixels:
            kwargs.setdefault("render_mode", "rgb_array")
        make = functools.partial(_make, env_name, check_frame_skip(frame_skip), kwargs)
        env = InTurn(make, num_envs) if num_envs else make()
        super().__init__(
            env, categorical_action_encoding, from_pixels=from_pixels, pixels_only=pixels_only, **ours
        )
        self.env_name, self.frame_skip = env_name, frame_skip

    def extra_repr(self) -> str:
        return f"{self.env_name!r}, {super().extra_repr()}"

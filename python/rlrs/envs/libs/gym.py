"""Gymnasium environments, single and vector."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rlrs._arguments import positive, require_defaults
from rlrs.data.tensor_specs import Composite
from rlrs.envs._casts import shaped
from rlrs.envs._frames import Frame, path, set_end_flags, to_array, widen
from rlrs.envs._masks import MASK, Path, mask_parts, stack_masks
from rlrs.envs.common import MOST_ENVIRONMENTS
from rlrs.envs.gym_like import default_info_dict_reader
from rlrs.envs.libs._reading import ReadsInfo
from rlrs.envs.libs._simulator import BASE_ARGUMENTS, Listed, check_frame_skip
from rlrs.envs.libs._spaces import gym_codec, numbers
from rlrs.envs.libs._vector import CopyFinal, InTurn, Vector, layers
from rlrs.envs.transforms._recurrent import needs_transforms, with_policy_transforms

__all__ = ["GymEnv", "GymWrapper", "gym_backend", "set_gym_backend"]

_RESERVED = {"reward", "done", "terminated", "truncated", "next"}
# Rewards that ``cast`` would accept, and that are quicker to store without it.
_FLOATS, _EXACT_IN_FLOAT32 = (float, np.float64, np.float32), 2**24
# The first release's pickles look for them here.
_Vector, _CopyFinal = Vector, CopyFinal


def gym_backend(submodule: str | None = None) -> ModuleType:
    """Gymnasium, or one of its modules."""
    return importlib.import_module("." + submodule.lstrip("."), "gymnasium") if submodule else gymnasium


class set_gym_backend(contextlib.nullcontext, contextlib.ContextDecorator):
    """Names the Gym library, as a context, a decorator or with ``.set()``.

    It is always Gymnasium, for which "gym" stands too: with a warning, if the old Gym is installed.
    """

    def __init__(self, backend: str | ModuleType | Callable[[], ModuleType]) -> None:
        name = backend if isinstance(backend, str) else (backend() if callable(backend) else backend).__name__
        if name not in ("gymnasium", "gym"):
            raise NotImplementedError(f'The only backend is "gymnasium", but got backend={name!r}.')
        if name == "gym" and importlib.util.find_spec("gym") is not None:
            warnings.warn(
                'The backend "gym" runs Gymnasium, and not the old Gym that is installed.', stacklevel=2
            )
        super().__init__()

    def set(self) -> None:
        """Gymnasium is always in use."""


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


def _is_image(space: gymnasium.Space) -> bool:
    return (
        isinstance(space, gymnasium.spaces.Box)
        and len(space.shape) == 3
        and space.shape[-1] == 3
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def _may_change_rewards(wrapper: Any) -> bool:
    changers = (gymnasium.RewardWrapper, gymnasium.vector.VectorRewardWrapper)
    known = [_FrameSkip, *vars(gymnasium.wrappers).values(), *vars(gymnasium.wrappers.vector).values()]
    return isinstance(wrapper, changers) or not any(type(wrapper) is each for each in known)


def _reward_shape(env: Any, batch: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one environment's reward, which a ``reward_space`` may declare."""
    if isinstance(env, InTurn):
        return _reward_shape(env.envs[0], ())
    above: list[Any] = []
    for layer in layers(env):
        space = getattr(layer, "single_reward_space", getattr(layer, "reward_space", None))
        shape = tuple(getattr(space, "shape", None) or ())
        if math.prod(shape) > 1:
            if any(map(_may_change_rewards, above)):  # It may have made one number of them.
                env.reset()
                return np.shape(env.step(env.action_space.sample())[1])[len(batch) :] or (1,)
            is_batched = batch and shape[:1] == batch and len(shape) > 1
            return shape[1:] if is_batched else shape
        if space is not None:
            break
        above.append(layer)
    return (1,)


class GymWrapper(ReadsInfo):
    """A Gymnasium environment, or vector environment, as an environment.

    Args:
        env: The environment. A vector environment gives the batch size ``[num_envs]``.
        categorical_action_encoding: Store discrete actions and observations as indices, not one-hot.
        from_pixels: Add the rendered frame as ``"pixels"``. ``env`` must have ``render_mode="rgb_array"``.
            Observations that are images already are stored under that key in any case.
        pixels_only: With ``from_pixels``, leave out the other observations.
        frame_skip: Repeat each action this many times, or until the episode ends, and sum the rewards.
        convert_actions_to_numpy: Not implemented.
        info_keys: Entries of ``info`` to store as observations: a list of keys, or a dict of their specs.
        policy: If it is recurrent, the result is a ``TransformedEnv`` with its ``InitTracker`` and primers.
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
        info_keys: Any = None,
        policy: Any = None,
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
        self._vector = Vector(env) if batch else None
        self.frame_skip, self.pixels_only = frame_skip, pixels_only

        has_pixels = _is_image(observed) or "pixels" in getattr(observed, "spaces", ())
        self.from_pixels = from_pixels or has_pixels
        self._pixels = self._pixel_codec(batch) if from_pixels and not has_pixels else None
        key = "pixels" if _is_image(observed) else "observation"
        self._observations = None
        if self._pixels is None or not pixels_only:
            self._observations = gym_codec(observed, key, batch, categorical_action_encoding)
        self._actions = gym_codec(acted, "action", batch, categorical_action_encoding)

        codecs = filter(None, (self._observations, self._pixels))
        specs = {key: spec for codec in codecs for key, spec in codec.specs().items()}
        observations, actions = ({path(key)[0] for key in each} for each in (specs, self._actions.specs()))
        clashes = (observations | actions) & _RESERVED | specs.keys() & self._actions.specs().keys()
        if clashes:
            raise ValueError(
                f"The observations or actions {sorted(clashes, key=path)} have the names of other entries. "
                "Rename them."
            )
        self.observation_spec_unbatched = Composite(specs)
        self.action_spec_unbatched = Composite(self._actions.specs())
        shape = _reward_shape(env, batch)
        self._rewards = numbers("reward", -np.inf, np.inf, shape, np.float32, batch)
        self.reward_spec_unbatched = self._rewards.spec
        self._prepare_steps()
        if info_keys:
            named = isinstance(info_keys, (Mapping, Composite))
            self.set_info_dict_reader(
                default_info_dict_reader(*((None, info_keys) if named else (info_keys,)))
            )

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        env: Any = super().__new__(cls)
        if not needs_transforms(kwargs.get("policy")):
            return env
        env.__init__(*args, **kwargs)
        return with_policy_transforms(env, kwargs["policy"])

    functools.update_wrapper(__new__, __init__, assigned=())  # For the signature.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_latest" not in state:  # The first release pickled it.
            self._prepare_steps()

    def _prepare_steps(self) -> None:
        self._has_one_reward = self._rewards.spec.shape == (1,)
        self._mask_keys = [key for key in self.observation_spec.keys(True, True) if path(key)[0] == MASK]
        # The masks among the latest observations, and a single environment's latest info.
        self._latest: dict[str, Any] = {}

    def _latest_masks(self) -> dict[Path, Any] | None:
        if "info" not in self._latest:
            return None
        if self._mask_keys:
            return self._latest["masks"]
        if self._vector is not None:
            return stack_masks([mask_parts(mask) for mask in self._vector.masks or ()])
        info = self._latest["info"]
        return mask_parts(info.get(MASK)) if isinstance(info, dict) else {}

    def _keep_infos(self) -> None:
        if self._vector is not None:
            self._vector.keep_infos()

    def _latest_infos(self) -> list[Any]:
        return [self._latest["info"]] if self._vector is None else self._vector.infos

    def _info_joiner(self) -> Callable[[list[Any]], Any]:
        return operator.itemgetter(0) if self._vector is None else self._vector.joined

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
            if self._mask_keys:
                self._latest["masks"] = {path(key): frame[key] for key in self._mask_keys}
        if self._pixels is not None:
            self._pixels.write(self._env.render(), frame)
        return frame

    def _reset_arrays(self, mask: np.ndarray | None, **kwargs: Any) -> Frame:
        if isinstance(kwargs.get("seed"), np.integer):
            kwargs["seed"] = int(kwargs["seed"])
        if self._vector is None:
            observation, self._latest["info"] = self._env.reset(**kwargs)
            frame = set_end_flags(self._observe(observation), False, False)
        else:
            self._latest["info"] = None
            frame = self._observe(self._vector.reset(mask, **kwargs))
            frame |= {key: np.zeros((*self.batch_size, 1), bool) for key in self.done_keys}
        return self._read_info(frame) if self._info_writers else frame

    def _for_all(self, vector: Vector, now: Frame, running: np.ndarray) -> Frame:
        """Most vectors step all or none. Those not ``running`` get an episode, and actions that it allows."""
        if (idle := vector.idle(running)).any():
            self._observe(vector.reset(idle))
        now = dict(now)
        for key, drawn in self._action_masks().draw(None).items():
            allowed = to_array(drawn)
            now[key] = np.where(widen(running, allowed.ndim), shaped(key, now[key], allowed.shape), allowed)
        return now

    def _step_arrays(self, now: Frame) -> Frame:
        if self._vector is None:
            action = self._actions.read(now)
            observation, reward, terminated, truncated, self._latest["info"] = self._env.step(action)
            frame = self._observe(observation)
            if self._has_one_reward and (
                type(reward) in _FLOATS or (type(reward) is int and abs(reward) <= _EXACT_IN_FLOAT32)
            ):
                frame["reward"] = np.array((reward,), np.float32)
            else:
                self._rewards.write(reward, frame)
            set_end_flags(frame, terminated, truncated)
        else:
            running = now.get("_step")
            if running is not None and not isinstance(self._env, InTurn):
                now, running = self._for_all(self._vector, now, running), None
            observation, reward, terminated, truncated = self._vector.step(self._actions.read(now), running)
            frame = self._observe(observation)
            self._rewards.write(reward, frame)
            frame["terminated"], frame["truncated"] = terminated[:, None], truncated[:, None]
            frame["done"] = frame["terminated"] | frame["truncated"]
        return self._read_info(frame) if self._info_writers else frame

    def _set_seed(self, seed: int | None) -> None:
        self._last_seed = seed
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
        from_pixels: As in ``GymWrapper``, and likewise ``pixels_only``, ``categorical_action_encoding``,
            ``info_keys`` and ``policy``.
        **kwargs: ``device`` and the other arguments of ``EnvBase``; the rest go to ``gymnasium.make``.

    >>> GymEnv("Pendulum-v1").rollout(5)["next", "observation"].shape
    torch.Size([5, 3])
    """

    available_envs = Listed(lambda: sorted(gymnasium.registry))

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
        info_keys: Any = None,
        policy: Any = None,
        **kwargs: Any,
    ) -> None:
        require_defaults("GymEnv", num_workers=(num_workers, 1))
        set_gym_backend(backend or "gymnasium")
        names = (*BASE_ARGUMENTS, "convert_actions_to_numpy")
        ours = {name: kwargs.pop(name) for name in names if name in kwargs}
        if from_pixels:
            kwargs.setdefault("render_mode", "rgb_array")
        make = functools.partial(_make, env_name, check_frame_skip(frame_skip), kwargs)
        env = InTurn(make, positive("num_envs", num_envs, MOST_ENVIRONMENTS)) if num_envs else make()
        super().__init__(
            env,
            categorical_action_encoding,
            from_pixels=from_pixels,
            pixels_only=pixels_only,
            info_keys=info_keys,
            **ours,
        )
        self.env_name, self.frame_skip = env_name, frame_skip

    def extra_repr(self) -> str:
        return f"{self.env_name!r}, {super().extra_repr()}"

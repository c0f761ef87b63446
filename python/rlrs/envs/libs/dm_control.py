"""dm_control environments."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlrs.data.tensor_specs import Composite
from rlrs.envs._frames import Frame, Key, path, set_end_flags
from rlrs.envs.libs._simulator import BASE_ARGUMENTS, Listed, Simulator, check_frame_skip
from rlrs.envs.libs._spaces import Codec, Group, Strings, numbers

__all__ = ["DMControlEnv", "DMControlWrapper"]

_LAST = 2  # dm_env.StepType.LAST


def _codec(spec: Any, key: Key, root: bool = True) -> Codec:
    if isinstance(spec, Mapping):
        return Group({name: _codec(spec[name], name if root else (*path(key), name), False) for name in spec})
    if hasattr(spec, "string_type"):
        return Strings(key, spec)
    low, high = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
    return numbers(key, low, high, spec.shape, spec.dtype)


class DMControlWrapper(Simulator):
    """A dm_control environment as an environment.

    An episode that ends with discount 1, as at the time limit, is truncated; any other end is a termination.

    Args:
        env: The environment.
        from_pixels: Add the rendered frame as ``"pixels"``.
        pixels_only: With ``from_pixels``, leave out the other observations.
        camera_id: The camera to render from.
        render_kwargs: More arguments of ``physics.render``, such as ``height`` and ``width``.
        frame_skip: Repeat each action this many times, or until the episode ends, and sum the rewards.
        **kwargs: ``device`` and the other arguments of ``EnvBase``.
    """

    def __init__(
        self,
        env: Any = None,
        *,
        from_pixels: bool = False,
        pixels_only: bool = False,
        camera_id: int | str = 0,
        render_kwargs: dict[str, Any] | None = None,
        frame_skip: int = 1,
        **kwargs: Any,
    ) -> None:
        if not hasattr(env, "observation_spec"):
            raise TypeError(f"DMControlWrapper takes a dm_control environment, but got {env!r}.")
        if from_pixels:
            from dm_control.suite.wrappers import pixels

            render_kwargs = {"camera_id": camera_id, **(render_kwargs or {})}
            env = pixels.Wrapper(env, pixels_only=pixels_only, render_kwargs=render_kwargs)
        super().__init__(env, (), **kwargs)
        self.from_pixels, self.pixels_only = from_pixels, pixels_only
        self.frame_skip = check_frame_skip(frame_skip)
        self._observations = _codec(env.observation_spec(), "observation")
        self._actions = _codec(env.action_spec(), "action")
        self.observation_spec = Composite(self._observations.specs())
        self.action_spec = Composite(self._actions.specs())
        self._rewards = _codec(env.reward_spec(), "reward")
        self.reward_spec = Composite(self._rewards.specs())

    def _generator(self) -> Any:
        """A composer environment has the generator; in the suite, the task does."""
        for owner, name in ((self._env, "random_state"), (getattr(self._env, "task", None), "random")):
            if hasattr(owner, name):
                return getattr(owner, name)
        raise NotImplementedError(
            f"{type(self._env).__name__} has neither random_state nor task.random to seed. "
            "Seed it when it is made."
        )

    def _reset_arrays(self, mask: np.ndarray | None, seed: int | None = None) -> Frame:  # type: ignore[override]
        if seed is not None:
            self._generator().seed(seed)
        frame: Frame = {}
        self._observations.write(self._env.reset().observation, frame)
        return set_end_flags(frame, False, False)

    def _step_arrays(self, now: Frame) -> Frame:
        action = self._actions.read(now)
        kind, reward, discount, observation = self._env.step(action)
        if reward is None:
            raise RuntimeError(
                "No episode is running. Call reset before the first step, and after a last one."
            )
        taken = 1
        while taken < self.frame_skip and kind != _LAST:
            kind, more, discount, observation = self._env.step(action)
            reward, taken = reward + more, taken + 1
        frame: Frame = {}
        self._rewards.write(reward, frame)
        self._observations.write(observation, frame)
        last = kind == _LAST
        return set_end_flags(frame, last and discount != 1, last and discount == 1)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._reset_arrays(None, seed)


def _tasks() -> list[tuple[str, list[str]]]:
    if importlib.util.find_spec("dm_control") is None:
        return []
    from dm_control import suite

    return [(domain, list(tasks)) for domain, tasks in suite.TASKS_BY_DOMAIN.items()]


class DMControlEnv(DMControlWrapper):
    """A task of the dm_control suite, such as ``DMControlEnv("cheetah", "run")``.

    Args:
        env_name: The domain.
        task_name: The task.
        **kwargs: The arguments of ``DMControlWrapper``; the rest go to the task, as ``time_limit`` does.
    """

    available_envs = Listed(_tasks)

    def __init__(self, env_name: str, task_name: str, **kwargs: Any) -> None:
        try:
            from dm_control import suite
        except ImportError as error:
            raise ImportError(
                f"DMControlEnv needs dm_control: pip install 'rlrs[dm-control]' ({error})."
            ) from error
        names = (*BASE_ARGUMENTS, "from_pixels", "pixels_only", "camera_id", "render_kwargs", "frame_skip")
        ours = {name: kwargs.pop(name) for name in names if name in kwargs}
        super().__init__(suite.load(env_name, task_name, task_kwargs=kwargs), **ours)
        self.env_name, self.task_name = env_name, task_name

    def extra_repr(self) -> str:
        return f"{self.env_name!r}, {self.task_name!r}, {super().extra_repr()}"

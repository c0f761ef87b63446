"""An rlrs table as the replay buffer of Stable-Baselines3's off-policy algorithms."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rlrs._arguments import positive, require_defaults
from rlrs.data import LazyMemmapStorage, LazyTensorStorage, NothingToSampleError, ReplayBuffer
from rlrs.integrations._extras import require

require("stable_baselines3", "sb3")

from stable_baselines3.common import buffers, type_aliases  # noqa: E402

__all__ = ["SB3ReplayBuffer"]


class SB3ReplayBuffer(buffers.ReplayBuffer):
    """Pass it as ``replay_buffer_class``, and its last four arguments as ``replay_buffer_kwargs``.

    Args:
        buffer_size, observation_space, action_space, device, n_envs: given by the algorithm. The observation
            space may be a ``Dict``.
        optimize_memory_usage: not implemented; see ``store_once``.
        handle_timeout_termination: a step that hit a time limit is not done, so its target bootstraps.
        n_steps: sample n-step transitions, discounted by ``gamma``.
        store_once: keep a next observation only where it is not the following step's observation.
        scratch_dir: keep the rows in this directory, where ``rlrs.open`` finds them.
    """

    pos: int
    full: bool
    # The environments whose episodes go on, and the observations that their next steps must start from.
    _open: tuple[np.ndarray, list[bytes]] | None = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        store_once: bool = False,
        scratch_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        require_defaults(type(self).__name__, optimize_memory_usage=(optimize_memory_usage, False))
        # Not the parent's constructor, which would allocate its own arrays.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage, self.handle_timeout_termination = False, handle_timeout_termination
        self.n_steps, self.gamma = positive("n_steps", n_steps), gamma
        self._action_dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype
        self._is_dict = isinstance(observation_space, spaces.Dict)
        self._store_once, self._scratch_dir = store_once, scratch_dir
        self._streams = np.arange(n_envs) if n_steps > 1 or store_once else None

    @functools.cached_property
    def rows(self) -> ReplayBuffer:
        """The rlrs buffer. It is made on first use, as a loaded model still has its old ``scratch_dir``."""
        keys: list[Any] = (
            [("observation", key) for key in self.obs_shape] if self._is_dict else ["observation"]
        )
        size, folder, windows = self.buffer_size * self.n_envs, self._scratch_dir, self.n_steps > 1
        return ReplayBuffer(
            storage=LazyTensorStorage(size)
            if folder is None
            else LazyMemmapStorage(size, scratch_dir=folder),
            output="numpy",
            n_step=self.n_steps if windows else None,
            gamma=self.gamma if windows else None,
            store_once=keys if self._store_once else None,
        )

    def _shaped(self, observation: Any) -> Any:
        space, shape = self.observation_space, self.obs_shape
        if self._is_dict:
            return {
                key: np.asarray(observation[key], space[key].dtype).reshape(-1, *shape[key]) for key in shape
            }
        return np.asarray(observation, space.dtype).reshape(-1, *shape)

    def _bytes(self, observation: Any, envs: np.ndarray) -> list[bytes]:
        return [part[envs].tobytes() for part in (observation.values() if self._is_dict else [observation])]

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]
    ) -> None:
        done = np.asarray(done, bool).reshape(-1, 1)
        terminated = done
        if self.handle_timeout_termination:
            terminated = done & np.array([[not info.get("TimeLimit.truncated", False)] for info in infos])
        obs, next_obs = self._shaped(obs), self._shaped(next_obs)
        step = {
            "observation": obs,
            "action": np.asarray(action, self._action_dtype).reshape(self.n_envs, self.action_dim),
            "next": {
                "observation": next_obs,
                "reward": np.asarray(reward, np.float32).reshape(-1, 1),
                "done": done,
                "terminated": terminated,
            },
        }
        # An algorithm restarts all its environments at once, and does not tell its buffer.
        if self._open is not None and self._bytes(obs, self._open[0]) != self._open[1]:
            self.rows.end_episode()
        self.rows.extend(step, stream=self._streams)
        if self.n_steps > 1:
            going = ~done[:, 0]
            self._open = going, self._bytes(next_obs, going)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def reset(self) -> None:
        super().reset()
        self.rows.empty()

    def _tensors(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._tensors(each) for key, each in value.items()}
        return torch.from_numpy(value).to(self.device)

    def _draw(self, batch_size: int) -> Any:
        try:
            return self.rows.sample(batch_size)
        except NothingToSampleError:
            if not len(self.rows):
                raise
        # No window is complete yet, so each step stands alone.
        steps = self.rows[np.random.randint(len(self.rows), size=batch_size)]
        return steps | {"steps_to_next_obs": np.ones(batch_size, np.int64)}

    def _normalized_return(self, total: np.ndarray, steps: np.ndarray, env: Any) -> np.ndarray:
        """``VecNormalize`` clips single rewards, so it is given their weighted mean."""
        weight = np.cumsum(self.gamma ** np.arange(steps.max()), dtype=np.float32)[steps - 1]
        return self._normalize_reward(total / weight, env) * weight

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A batch as Stable-Baselines3's own buffers give it, normalized by a ``VecNormalize`` ``env``."""
        batch = self._draw(batch_size)
        after = batch["next"]
        fields = {
            "observations": self._normalize_obs(batch["observation"], env),
            "actions": batch["action"],
            "next_observations": self._normalize_obs(after["observation"], env),
            "dones": after["terminated"].astype(np.float32),
            "rewards": self._normalize_reward(after["reward"], env),
        }
        if self.n_steps > 1:
            steps = batch["steps_to_next_obs"].reshape(-1, 1)
            fields["discounts"] = (self.gamma**steps).astype(np.float32)
            if env is not None:
                fields["rewards"] = self._normalized_return(after["reward"], steps, env)
        samples = type_aliases.DictReplayBufferSamples if self._is_dict else type_aliases.ReplayBufferSamples
        return samples(**self._tensors(fields))

"""An rlrs table as the replay buffer of Stable-Baselines3's off-policy algorithms."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rlrs._arguments import require_defaults
from rlrs.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from rlrs.data.replay_buffers._keys import positive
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

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]
    ) -> None:
        done = np.asarray(done, bool).reshape(-1, 1)
        terminated = done
        if self.handle_timeout_termination:
            terminated = done & np.array([[not info.get("TimeLimit.truncated", False)] for info in infos])
        step = {
            "observation": self._shaped(obs),
            "action": np.asarray(action, self._action_dtype).reshape(self.n_envs, self.action_dim),
            "next": {
                "observation": self._shaped(next_obs),
                "reward": np.asarray(reward, np.float32).reshape(-1, 1),
                "done": done,
                "terminated": terminated,
            },
        }
        self.rows.extend(step, stream=self._streams)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def reset(self) -> None:
        super().reset()
        self.rows.empty()

    def _tensors(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._tensors(each) for key, each in value.items()}
        return torch.from_numpy(value).to(self.device)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A batch as Stable-Baselines3's own buffers give it, normalized by a ``VecNormalize`` ``env``."""
        batch = self.rows.sample(batch_size)
        after = batch["next"]
        fields = {
            "observations": self._normalize_obs(batch["observation"], env),
            "actions": batch["action"],
            "next_observations": self._normalize_obs(after["observation"], env),
            "dones": after["terminated"].astype(np.float32),
            "rewards": self._normalize_reward(after["reward"], env),
        }
        if self.n_steps > 1:
            fields["discounts"] = (self.gamma ** batch["steps_to_next_obs"]).astype(np.float32).reshape(-1, 1)
        samples = type_aliases.DictReplayBufferSamples if self._is_dict else type_aliases.ReplayBufferSamples
        return samples(**self._tensors(fields))

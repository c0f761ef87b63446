"""Minari's offline datasets as episodes, and as a replay buffer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict

from rlrs.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from rlrs.data.datasets._minari import episode_steps
from rlrs.envs._frames import Frame, Key, path
from rlrs.envs.libs._spaces import gym_codec
from rlrs.envs.libs.gym import _RESERVED, _is_image
from rlrs.integrations._extras import require

require("minari", "minari")

import minari  # noqa: E402

__all__ = ["load_episodes", "load_replay_buffer"]


def _open(dataset: str | minari.MinariDataset, download: bool) -> minari.MinariDataset:
    return minari.load_dataset(dataset, download=download) if isinstance(dataset, str) else dataset


def _as_in_env(values: Any, space: Any, key: str, count: int) -> dict[Key, Any]:
    """``count`` values of a space, under the keys and in the shapes that ``GymEnv`` gives them."""
    frame: Frame = {}
    gym_codec(space, key, (count,), True).write(values, frame)
    return frame


def _episode(episode: Any, dtype: torch.dtype | None, spaces: tuple[Any, Any] | None) -> TensorDict:
    length = len(episode.rewards)
    observations: dict[Key, Any] = {"observation": episode.observations}
    actions: dict[Key, Any] = {"action": episode.actions}
    if spaces is not None:
        key = "pixels" if _is_image(spaces[0]) else "observation"
        observations = _as_in_env(episode.observations, spaces[0], key, length + 1)
        actions = _as_in_env(episode.actions, spaces[1], "action", length)
        names = {path(key)[0] for key in (*observations, *actions)}
        clashes = names & {"episode", *_RESERVED} | observations.keys() & actions.keys()
        if clashes:
            raise ValueError(
                f"The observations or actions {sorted(clashes, key=path)} have the names of other entries. "
                "Load them with env_keys=False."
            )
    return episode_steps(episode, observations, actions, dtype)


def load_episodes(
    dataset: str | minari.MinariDataset,
    *,
    download: bool = False,
    dtype: torch.dtype | None = torch.float32,
    env_keys: bool = False,
) -> Iterator[TensorDict]:
    """The episodes in turn, each a TensorDict ``[steps]`` with a rollout's keys and ``"episode"``.

    Args:
        dataset: a dataset, or its id.
        download: fetch a dataset that is not on this machine.
        dtype: what floats become; None keeps them as they are, with rewards in float64.
        env_keys: use the keys and shapes of ``GymEnv(..., categorical_action_encoding=True)``, such as a
            ``Dict``'s entries at the root. Otherwise everything is under ``"observation"`` and ``"action"``.
    """
    opened = _open(dataset, download)
    spaces = (opened.observation_space, opened.action_space) if env_keys else None
    return (_episode(episode, dtype, spaces) for episode in opened.iterate_episodes())


def load_replay_buffer(
    dataset: str | minari.MinariDataset,
    *,
    download: bool = False,
    dtype: torch.dtype | None = torch.float32,
    env_keys: bool = False,
    replay_buffer_cls: type[ReplayBuffer] = TensorDictReplayBuffer,
    **kwargs: Any,
) -> ReplayBuffer:
    """A buffer that holds every step of ``load_episodes``.

    ``kwargs`` are the arguments of ``replay_buffer_cls``. The storage is by default in memory, and just large
    enough.
    """
    opened = _open(dataset, download)
    if "storage" not in kwargs:
        kwargs["storage"] = LazyTensorStorage(int(opened.total_steps))
    buffer = replay_buffer_cls(**kwargs)
    if buffer.storage.max_size < opened.total_steps:
        raise ValueError(
            f"The dataset has {opened.total_steps} steps, but max_size is only {buffer.storage.max_size}. "
            "Give a larger one, or none."
        )
    for episode in load_episodes(opened, dtype=dtype, env_keys=env_keys):
        buffer.extend(episode)
    return buffer

"""Minari's data sets."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict

from rlrs.data.datasets._base import BaseDatasetExperienceReplay, Folder, as_tensor, check_download
from rlrs.data.replay_buffers import Sampler, Writer
from rlrs.data.tensor_specs import Bounded, Categorical, Composite, Unbounded


def _steps(name: str, values: Any, steps: slice, dtype: torch.dtype | None, text: bool) -> Any:
    if isinstance(values, (dict, tuple)):
        items = values.items() if isinstance(values, dict) else enumerate(values)
        return {str(key): _steps(f"{name}.{key}", each, steps, dtype, text) for key, each in items}
    array = np.asarray(values)
    if text and array.dtype.kind == "U":
        return NonTensorStack(*list(values)[steps])
    if array.dtype.kind not in "biuf":
        raise TypeError(f"The dataset's {name} hold {array.dtype}, but only numbers can be loaded.")
    return as_tensor(array[steps], dtype)


def episode_steps(
    episode: Any,
    observations: Mapping[Any, Any],
    actions: Mapping[Any, Any],
    dtype: torch.dtype | None = None,
    text: bool = False,
) -> TensorDict:
    """An episode with a rollout's keys. There is one more of each of ``observations`` than of ``actions``."""
    length = len(episode.rewards)
    terminated = torch.tensor(episode.terminations, dtype=torch.bool).reshape(length, 1)
    truncated = torch.tensor(episode.truncations, dtype=torch.bool).reshape(length, 1)
    # An episode whose recording just stops must not run on into the next.
    truncated[-1:] |= ~terminated[-1:]

    def entries(name: str, values: Mapping[Any, Any], steps: slice) -> dict[Any, Any]:
        return {key: _steps(name, each, steps, dtype, text) for key, each in values.items()}

    steps = {
        **entries("observations", observations, slice(length)),
        **entries("actions", actions, slice(length)),
        "episode": torch.full((length,), int(episode.id)),
        "next": {
            **entries("observations", observations, slice(1, None)),
            "reward": torch.tensor(episode.rewards, dtype=dtype or torch.float64).reshape(length, -1),
            "terminated": terminated,
            "truncated": truncated,
            "done": terminated | truncated,
        },
    }
    return TensorDict(steps, [length])


def _infos(
    infos: Mapping[str, Any], length: int, above: tuple[str, ...] = ("info",)
) -> dict[Any, np.ndarray]:
    """Those that are numbers, with one for each observation. One that the reset lacks is zero there."""
    found: dict[Any, np.ndarray] = {}
    for name, values in infos.items():
        if isinstance(values, Mapping):
            found |= _infos(values, length, (*above, name))
        elif isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.ndim:
            if len(values) == length:
                values = np.concatenate([np.zeros_like(values[:1]), values])
            if len(values) == length + 1:
                found[(*above, name)] = values
    return found


def _all_steps(dataset: Any) -> TensorDict:
    episodes = [episode for episode in dataset.iterate_episodes() if len(episode.rewards)]
    if not episodes:
        raise ValueError(f"The data set at {dataset.spec.data_path} has no steps.")
    infos = [_infos(episode.infos or {}, len(episode.rewards)) for episode in episodes]
    common = set.intersection(*({(key, each.shape[1:]) for key, each in info.items()} for info in infos))
    parts = []
    while episodes:  # Each is let go of once it has been copied.
        episode, info = episodes.pop(), infos.pop()
        observations = {"observation": episode.observations} | {key: info[key] for key, _ in sorted(common)}
        parts.append(episode_steps(episode, observations, {"action": episode.actions}, text=True))
    return torch.cat(parts[::-1])


def _spec(space: Any) -> Any:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return Composite({key: _spec(each) for key, each in space.items()})
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n))
    if not isinstance(space, spaces.Box):
        return None
    low, high = as_tensor(space.low), as_tensor(space.high)
    is_free = not space.bounded_below.any() and not space.bounded_above.any()
    return (
        Unbounded(space.shape, dtype=low.dtype)
        if is_free
        else Bounded(low, high, space.shape, dtype=low.dtype)
    )


def _find(dataset_id: Folder, root: Folder | None) -> Path:
    """The folder that holds the data set's ``metadata.json``."""
    own = os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")
    name = Path(dataset_id).expanduser()
    places = [Path(folder).expanduser() / name for folder in (root, own) if folder is not None]
    for place in [*places, name]:
        for folder in (place.parent,) if place.is_file() else (place / "data", place):
            if (folder / "metadata.json").is_file():
                return folder
    raise FileNotFoundError(
        f"There is no Minari data set at {' or '.join(dict.fromkeys(map(str, places)))}, and rlrs downloads "
        f"nothing. Get it with `minari download {dataset_id}`, or pass the folder above its id as root=."
    )


class MinariExperienceReplay(BaseDatasetExperienceReplay):
    """A Minari data set that is on this machine. It needs the ``minari`` extra.

    Rows have ``"observation"``, ``"action"``, ``"episode"``, the numbers among the infos under ``"info"``,
    and ``"next"``, in the file's own dtypes. ``metadata`` describes the data set, with its spaces as specs.

    Args:
        dataset_id: Minari's id, or the data set's folder.
        batch_size, sampler, collate_fn, pin_memory, prefetch, transform: As in ``ReplayBuffer``.
        root: Where to look for the id, before Minari's own folder.
        download, load_from_local_minari: No effect: only local files are read.
        writer: Lets new rows overwrite the data set's.
        split_trajs: A row is a whole episode, padded with zeros, with ``"mask"`` and ``"traj_ids"``.
    """

    def __init__(
        self,
        dataset_id: Folder,
        batch_size: int,
        *,
        root: Folder | None = None,
        download: bool | str = True,
        sampler: Sampler | None = None,
        writer: Writer | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        transform: Any = None,
        split_trajs: bool = False,
        load_from_local_minari: bool = False,
    ) -> None:
        check_download("MinariExperienceReplay", download)
        self.dataset_id, self.data_path = dataset_id, _find(dataset_id, root)
        import minari

        dataset = minari.MinariDataset(self.data_path)
        spaces = {name: _spec(getattr(dataset, name)) for name in ("observation_space", "action_space")}
        self.metadata = vars(dataset.spec) | spaces
        parts = {"sampler": sampler, "writer": writer, "collate_fn": collate_fn}
        delivery = {"batch_size": batch_size, "pin_memory": pin_memory, "prefetch": prefetch}
        self._fill(_all_steps(dataset), split_trajs, transform, **parts, **delivery)

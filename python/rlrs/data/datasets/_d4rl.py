"""D4RL's data sets: one HDF5 file of flat columns each."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.utils import expand_as_right
from torch import Tensor

from rlrs._arguments import require_defaults
from rlrs.data.datasets._base import BaseDatasetExperienceReplay, Folder, as_tensor, check_download
from rlrs.data.replay_buffers import Sampler, Writer

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_SUFFIXES = (".hdf5", ".h5")
#: The published files whose names are not their ids: a pattern for the id, and the name.
_PUBLISHED = {
    r"(maze2d-(?:eval-)?(?:umaze|medium|large))-v1": r"\1-sparse-v1",
    r"(pen|hammer|door|relocate)-human-v0": r"\1-v0_demos_clipped",
    r"(pen|hammer|door|relocate)-cloned-v0": r"\1-demos-v0-bc-combined",
    r"(pen|hammer|door|relocate)-expert-v0": r"\1-v0_expert_clipped",
    r"((?:halfcheetah|hopper|walker2d|ant)-(?:random|medium|expert|medium-expert))-v0": r"\1",
    "kitchen-complete-v0": "mini_kitchen_microwave_kettle_light_slider-v0",
    "kitchen-partial-v0": "kitchen_microwave_kettle_light_slider-v0",
    "kitchen-mixed-v0": "kitchen_microwave_kettle_bottomburner_light-v0",
    **{
        f"antmaze-{task}-{version}": f"Ant_maze_{maze}-maze_noisy_multistart_{starts}_multigoal_{goals}_{end}"
        for version, end in (("v0", "sparse"), ("v2", "sparse_fixed"))
        for task, maze, starts, goals in (
            ("umaze", "u", False, False),
            ("umaze-diverse", "u", True, True),
            ("medium-play", "big", True, False),
            ("medium-diverse", "big", True, True),
            ("large-play", "hardest", True, False),
            ("large-diverse", "hardest", True, True),
        )
    },
}


def _spelling(name: str) -> str:
    return name.lower().replace("_", "-")


def file_names(dataset_id: str) -> list[str]:
    """What the file of an id may be called, without its suffix, as ``_spelling`` spells it."""
    name = _spelling(dataset_id)
    found = (match.expand(file) for form, file in _PUBLISHED.items() if (match := re.fullmatch(form, name)))
    return [name, *map(_spelling, found)]


def _find(dataset_id: Folder, root: Folder | None) -> Path:
    own = os.environ.get("D4RL_DATASET_DIR", "~/.d4rl/datasets")
    folders = [Path(each).expanduser() for each in (root or "~/.cache/torchrl/d4rl", own)]
    given = Path(dataset_id).expanduser()
    files = [
        file for folder in folders for file in sorted(folder.glob("*")) if file.suffix.lower() in _SUFFIXES
    ]
    named = [file for file in files if _spelling(file.stem) in file_names(str(dataset_id))]
    for file in [folders[0] / given, given, *named]:
        if file.is_file():
            return file
    raise FileNotFoundError(
        f"There is no file of {str(dataset_id)!r} in {folders[0]} or {folders[1]}, and rlrs downloads "
        "nothing. Get it from the address in d4rl/infos.py of github.com/Farama-Foundation/D4RL. Then "
        f"save it as {folders[0] / given.name.removesuffix('.hdf5')}.hdf5, or pass its path as dataset_id."
    )


def _read(file: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The columns by their paths in the file, and all that is not a number for each step, as metadata."""
    import h5py

    if not h5py.is_hdf5(file):
        raise ValueError(f"{file} is not an HDF5 file. If its download broke off, get it again.")
    found: dict[str, Any] = {}

    def take(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            found[name] = item[()]

    with h5py.File(file, "r") as opened:
        opened.visititems(take)
    if missing := [name for name in _REQUIRED if name not in found]:
        raise ValueError(f"{file} lacks D4RL's {missing}. It has {sorted(found)[:20]}.")
    metadata: dict[str, Any] = {}
    columns, count = {}, len(np.atleast_1d(found["rewards"]))
    for name in list(found):
        value = found.pop(name)
        fits = isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.shape[:1] == (count,)
        if fits and not name.startswith("metadata/"):
            columns[name] = as_tensor(value)
        elif name in (*_REQUIRED, "timeouts", "next_observations"):
            raise ValueError(
                f"{file} has {count} rewards, so {name!r} must have numbers for as many steps, but it is "
                f"{np.asarray(value).dtype} of shape {list(np.shape(value))}."
            )
        else:
            *groups, last = name.removeprefix("metadata/").split("/")
            place = metadata
            for group in groups:
                place = place.setdefault(group, {})
            place[last] = value.decode() if isinstance(value, bytes) else value
    return columns, metadata


def _flag(name: str, column: Tensor) -> Tensor:
    if column.numel() != len(column) or not ((column == 0) | (column == 1)).all():
        raise ValueError(f"{name!r} must be one flag a step, 0 or 1, but starts with {column[:3].tolist()}.")
    return column.flatten().bool()


def _shifted(column: Tensor, by: int, unknown: Tensor) -> Tensor:
    return column.roll(by, 0).masked_fill_(expand_as_right(unknown, column), 0)


def _transitions(columns: dict[str, Tensor], truncated_is_done: bool) -> TensorDict:
    observation, reward = columns.pop("observations"), columns.pop("rewards")
    following, timeouts = columns.pop("next_observations", None), columns.pop("timeouts", None)
    terminated = _flag("terminals", columns.pop("terminals"))
    truncated = torch.zeros_like(terminated) if timeouts is None else _flag("timeouts", timeouts)
    truncated[-1:] |= ~terminated[-1:]
    if following is not None:
        if following.shape != observation.shape:
            shapes = f"{list(following.shape)}, and not {list(observation.shape)}"
            raise ValueError(f"'next_observations' has the shape {shapes} as 'observations'.")
        following = following.to(observation.dtype)
        is_same = following.isclose(observation.roll(-1, 0), atol=1e-6, equal_nan=True)
        truncated |= ~is_same[..., None].flatten(1).all(1) & ~terminated
    elif timeouts is None:
        warnings.warn(
            "The file has neither 'timeouts' nor 'next_observations', so an episode that ran out of time is "
            "joined to the next one.",
            stacklevel=3,
        )
    is_last, kept = terminated | truncated, torch.ones_like(terminated)
    if following is None:
        # A step that ran out of time needs a next observation to bootstrap from, and the file has none.
        following, kept = _shifted(observation, -1, is_last), terminated | ~truncated
        truncated |= ~kept.roll(-1) & ~terminated
    if not kept.any():
        raise ValueError("The file has no step whose next observation is known.")

    reward = reward.reshape(len(reward), -1)
    flags = {
        "terminated": terminated,
        "truncated": truncated,
        "done": terminated | truncated & truncated_is_done,
    }
    steps = TensorDict(
        observation=observation,
        action=columns.pop("actions"),
        reward=_shifted(reward, 1, is_last.roll(1)),
        next={"observation": following, "reward": reward},
        batch_size=len(reward),
    )
    for name, flag in flags.items():
        steps.set(name, torch.zeros_like(flag[:, None])).set(("next", name), flag[:, None])
    for name, column in columns.items():
        key = tuple(re.sub("^infos/", "info/", name).split("/"))
        if key[0] in (*flags, "observation", "action", "reward", "next"):
            raise ValueError(
                f"The file's own {name!r} has the name of an entry that is made from the others."
            )
        steps.set(key, column)
        if key[0] == "info":
            steps.set(("next", *key), _shifted(column, -1, is_last))
    return steps if kept.all() else steps[kept]


class D4RLExperienceReplay(BaseDatasetExperienceReplay):
    """A file in D4RL's format that is on this machine. It needs h5py, and not the ``d4rl`` package.

    An episode ends at a terminal or a timeout, and wherever the following row does not start from the next
    observation. In a file without next observations, that of a terminal step is zeros, and a step that ran
    out of time is left out: the one before it is the truncated one. ``metadata`` has what is not a column.

    Args:
        dataset_id: D4RL's id, or the file's path.
        batch_size, sampler, collate_fn, pin_memory, prefetch, transform: As in ``ReplayBuffer``.
        writer: Lets new rows overwrite the data set's.
        split_trajs: A row is a whole episode, padded with zeros, with ``"mask"`` and ``"traj_ids"``.
        use_truncated_as_done: If False, ``"done"`` is ``"terminated"`` alone.
        root: Where to look for the id's file, before D4RL's own folder; by default ``~/.cache/torchrl/d4rl``.
        download, direct_download: No effect: only local files are read.
        from_env, terminate_on_end, **env_kwargs: Not implemented.
    """

    #: Only D4RL's own environments could give them.
    specs = None

    def __init__(
        self,
        dataset_id: Folder,
        batch_size: int,
        sampler: Sampler | None = None,
        writer: Writer | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        transform: Any = None,
        split_trajs: bool = False,
        from_env: bool = False,
        use_truncated_as_done: bool = True,
        direct_download: bool | None = None,
        terminate_on_end: bool | None = None,
        download: bool | str = True,
        root: Folder | None = None,
        **env_kwargs: Any,
    ) -> None:
        require_defaults(
            "D4RLExperienceReplay",
            from_env=(from_env, False),
            terminate_on_end=(terminate_on_end, None),
            **{name: (value, None) for name, value in env_kwargs.items()},
        )
        check_download("D4RLExperienceReplay", download)
        self.dataset_id, self.data_path = dataset_id, _find(dataset_id, root)
        self.use_truncated_as_done = use_truncated_as_done
        columns, self.metadata = _read(self.data_path)
        parts = {"sampler": sampler, "writer": writer, "collate_fn": collate_fn}
        delivery = {"batch_size": batch_size, "pin_memory": pin_memory, "prefetch": prefetch}
        self._fill(
            _transitions(columns, bool(use_truncated_as_done)), split_trajs, transform, **parts, **delivery
        )

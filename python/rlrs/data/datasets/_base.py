"""A buffer that is filled once."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_leaf_nontensor
from torch import Tensor

from rlrs.data._padding import pad_runs
from rlrs.data.replay_buffers import LazyStackStorage, LazyTensorStorage, TensorDictReplayBuffer

Folder = str | os.PathLike[str]


def as_tensor(array: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
    """A copy of an array of numbers in either byte order. Floats become ``dtype``, if it is given."""
    native = array.astype(array.dtype.newbyteorder("="), copy=False)
    return torch.tensor(native, dtype=dtype if array.dtype.kind == "f" else None)


def check_download(owner: str, download: bool | str) -> None:
    if download not in (True, False):
        raise NotImplementedError(f"{owner} reads local files only, so it cannot do download={download!r}.")


def _by_episode(steps: TensorDictBase) -> TensorDictBase:
    ends = (steps["next", "terminated"] | steps["next", "truncated"]).flatten()
    ids = ends.cumsum(0) - ends.long()
    episodes, mask = pad_runs(steps.set("traj_ids", ids), ids.bincount())
    return episodes.set("mask", mask)


class BaseDatasetExperienceReplay(TensorDictReplayBuffer):
    """A buffer that holds a data set. Unless it is given a ``writer``, it takes no more rows.

    It is public for annotations and ``isinstance``.
    """

    #: What was read. It may be deleted afterwards.
    data_path: Path
    metadata: dict[str, Any]
    _is_sealed = False

    def _fill(self, steps: TensorDictBase, split_trajs: bool, transform: Any, **options: Any) -> None:
        rows = _by_episode(steps) if split_trajs else steps
        is_dense = all(
            isinstance(each, Tensor) for each in rows.values(True, True, is_leaf=is_leaf_nontensor)
        )
        storage = (LazyTensorStorage if is_dense else LazyStackStorage)(len(rows))
        TensorDictReplayBuffer.__init__(self, storage=storage, **options)
        self.extend(rows)
        self.split_trajs, self._is_sealed = split_trajs, options["writer"] is None
        if transform is not None:  # Only now, since its inverse is for what is written later.
            self.append_transform(transform)

    def _write(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_sealed:
            raise RuntimeError(
                "New rows would overwrite the data set. Pass writer=RoundRobinWriter() to allow that, or "
                "keep them beside it in an OfflineToOnlineReplayBuffer."
            )
        return super()._write(*args, **kwargs)

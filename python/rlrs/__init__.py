"""Shared replay, value estimators, losses and collectors for reinforcement learning in PyTorch."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlrs import _moved, _paths, _start_method  # noqa: F401 (the last must see the default unused)
from rlrs._core import __version__
from rlrs._torchrl import alias_as_torchrl

if TYPE_CHECKING:
    from rlrs._capture import CaptureError, CaptureWarning, capture
    from rlrs.data import ReplayBuffer
    from rlrs.recipes._deployment import Policy

__all__ = ["CaptureError", "CaptureWarning", "__version__", "alias_as_torchrl", "capture", "open"]
__all__ += ["load_policy"]

sys.meta_path.insert(0, _paths.Finder())
sys.meta_path.append(_moved.Finder())


def open(
    path: str | os.PathLike[str], *, allow_pickle: bool = False, device: Any = None, **kwargs: Any
) -> ReplayBuffer:
    """Attaches to the table in a directory, beside its other processes or after they have all died.

    The buffer has the class, sampler and settings of the first one that was built on the table. A Python
    sampler, a transform or a ``collate_fn`` is not stored: pass it again.

    Args:
        path: the ``scratch_dir`` of a storage.
        allow_pickle: needed where rows hold arbitrary objects, whose unpickling can run any code.
        device: where batches arrive.
        **kwargs: arguments of the buffer, such as ``batch_size``, in place of the stored ones.
    """
    from rlrs.data.replay_buffers._open import open_buffer

    return open_buffer(path, allow_pickle, device, kwargs)


def load_policy(run: str | os.PathLike[str], *, last: bool = False, env: str | None = None) -> Policy:
    """A run's policy, as a callable from the simulator's own observation to an action for its ``step``.

    The run's normalization, image processing and frame stack are inside. It acts on the CPU, without
    exploration. Call its ``reset()`` at each episode's start. Its ``make_simulator()`` gives the simulator
    as the run evaluated in it. No code is run that the folder holds.

    Args:
        run: the run's folder.
        last: take the policy as training left it, rather than the best.
        env: the environment's name, in place of the run's. It is made once, to read its spaces.
    """
    from rlrs.recipes import _deployment, _saved

    return _deployment.Policy(_saved.read(Path(run).expanduser(), last, env))


def __getattr__(name: str) -> Any:
    if name == "integrations":
        return importlib.import_module(f"rlrs.{name}")
    if name in ("CaptureError", "CaptureWarning", "capture"):
        return getattr(importlib.import_module("rlrs._capture"), name)
    return _paths.attribute("", name)

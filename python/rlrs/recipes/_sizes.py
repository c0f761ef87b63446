"""Refusing sizes that this machine cannot hold, before anything is allocated."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from rlrs.envs import EnvBase
from rlrs.recipes._environments import image_keys, make_env, observation_keys
from rlrs.recipes._observations import STACKED_FRAMES
from rlrs.recipes._settings import ReplaySettings, RunSettings, SettingsError

# An actor and two critics, each with a gradient, two moments and a target; and a checkpoint's bytes.
_COPIES_OF_A_WEIGHT = 20
# The same networks' values before and after the activation, and their gradients.
_COPIES_OF_A_CELL = 12
_ACTOR_BYTES = 50e6
# Frames of Atari games shrink by more. A table whose frames do not finds the disk full later.
_COMPRESSION = 8


def _memory() -> int:
    """The machine's bytes, or its container's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def _refuse_over(room: int, what: str, needs: dict[str, float], settings: RunSettings) -> None:
    if sum(needs.values()) > room:
        name = max(needs, key=needs.__getitem__)
        raise SettingsError(
            f"With {name}={getattr(settings, name)}, the run needs about {sum(needs.values()) / 1e9:,.1f} GB "
            f"of {what}, but there are {room / 1e9:,.1f} GB. Lower --{name.replace('_', '-')}."
        )


def _check(settings: RunSettings, env: EnvBase) -> None:
    sizes = {key: math.prod(env.observation_spec[key].shape) for key in observation_keys(env)}
    inputs, pixels = sum(sizes.values()), sum(sizes[key] for key in image_keys(env))
    step_bytes = 2 * (pixels + 4 * (inputs - pixels)) + 32
    rows = min(settings.batch_size, settings.frames_per_batch)
    if isinstance(settings, ReplaySettings):
        rows, folder = settings.batch_size, Path(settings.folder or "runs").absolute()
        disk = shutil.disk_usage(next(filter(os.path.exists, (folder, *folder.parents)))).total
        row_bytes = step_bytes - 2 * pixels + pixels // STACKED_FRAMES // _COMPRESSION
        # Some network file systems report no size.
        if disk:
            _refuse_over(disk, "disk", {"capacity": settings.capacity * row_bytes}, settings)
    needs = {
        "actors": settings.actors * _ACTOR_BYTES,
        "frames_per_batch": settings.frames_per_batch * 2 * step_bytes,
        "batch_size": rows * 2 * step_bytes,
    }
    # An accelerator refuses what it cannot hold. The host may grant it, and then kill the process.
    if settings.device.startswith("cpu"):
        weights = sum(a * b for a, b in itertools.pairwise((inputs, *settings.hidden)))
        cells = 4 * _COPIES_OF_A_CELL * (inputs + sum(settings.hidden))
        needs["hidden"] = 4 * _COPIES_OF_A_WEIGHT * weights
        needs["batch_size" if rows > sum(settings.hidden) else "hidden"] += rows * cells
        if not isinstance(settings, ReplaySettings):
            # The advantages of all the frames are estimated at once, without gradients.
            needs["frames_per_batch"] += settings.frames_per_batch * 16 * max((pixels, *settings.hidden))
    _refuse_over(_memory(), "memory", needs, settings)


@contextlib.contextmanager
def sized_env(settings: RunSettings) -> Iterator[EnvBase]:
    """An environment to build the networks from. Raises ``SettingsError`` if the run would not fit here."""
    for flag, others in (("recurrent", "dqn and ppo"), ("hindsight", "dqn, sac, td3 and ddpg")):
        if getattr(settings, flag) and flag not in settings.implements:
            raise SettingsError(f"{settings.algorithm} cannot use --{flag}. {others} can.")
    with contextlib.closing(make_env(settings)) as env:
        _check(settings, env)
        yield env

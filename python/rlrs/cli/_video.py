"""``rlrs eval --video``."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlrs.envs import ExplorationType, set_exploration_type
from rlrs.envs._policies import device_of, prepare
from rlrs.envs._steppers import make_stepper
from rlrs.recipes import SettingsError, _folder, make_env
from rlrs.recipes._saved import Saved
from rlrs.record.loggers.common import _require, _write_gif
from rlrs.record.loggers.csv import _write_mp4

_FORMATS = {".gif": (_write_gif, "PIL.Image"), ".mp4": (_write_mp4, "imageio_ffmpeg")}
# A GIF can be no faster. The frames are held in memory, so a longer episode keeps only some of them.
_MOST_FPS, _LEAST_FPS, _MOST_FRAMES = 50, 10, 600


def check(path: Path) -> None:
    """Refuse a video that cannot be written, before anything is played."""
    if path.suffix.lower() not in _FORMATS:
        raise SettingsError(f"The video's name must end in .gif or .mp4, but got {str(path)!r}.")
    try:
        _require(_FORMATS[path.suffix.lower()][1], "rlrs[video]", f"A {path.suffix.lower()} video")
    except ImportError as error:
        raise SettingsError(str(error)) from error
    _folder.check_writable(path)


def _fps(env: Any, name: str) -> float:
    if name.startswith("dm_control/"):
        return 1 / (env.control_timestep()[0] * env.frame_skip[0])
    return env.metadata.get("render_fps") or 30


def _frame(env: Any, name: str) -> Tensor:
    try:
        (image,) = [env.physics[0].render(camera_id=0)] if name.startswith("dm_control/") else env.render()
    except Exception as error:  # Each simulator has its own, for a missing package or display.
        reason = str(error).rstrip(".") or type(error).__name__
        hint = " Without a display, MuJoCo needs MUJOCO_GL=egl." * ("OpenGL" in reason)
        raise SettingsError(f"Cannot render {name!r}: {reason}.{hint}") from error
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)):
        raise SettingsError(f"Cannot render {name!r}: its render_mode 'rgb_array' gives no RGB image.")
    return torch.from_numpy(image.copy())


@torch.no_grad()
@set_exploration_type(ExplorationType.DETERMINISTIC)
def _film(saved: Saved, seed: int) -> tuple[Tensor, float]:
    settings, name = saved.settings, saved.settings.env
    policy = copy.deepcopy(saved.policy)  # Acting may change its buffers.
    if not name.startswith("dm_control/"):
        keywords = settings.keywords() | {"render_mode": "rgb_array"}
        settings = dataclasses.replace(settings, env_kwargs=json.dumps(keywords))
    with contextlib.closing(make_env(settings, 1)) as env:
        act = prepare(policy, env, trusted=True, device=device_of(policy), capture=False)
        fps = _fps(env, name)
        env.set_seed(seed)
        stepper, every = make_stepper(env, env.reset()), math.ceil(fps / _MOST_FPS)
        frames = [_frame(env, name)]
        for step in range(1, settings.eval_steps + 1):
            done = stepper.run(act, 1)["next", "done"].item()
            if len(frames) > _MOST_FRAMES:
                frames, every = frames[::2], 2 * every
            if done or step % every == 0 or step == settings.eval_steps:
                frames.append(_frame(env, name))
            if done:
                break
    return torch.stack(frames), max(fps / every, min(fps, _LEAST_FPS))


def write(saved: Saved, seed: int, path: Path) -> None:
    """Film the episode that an evaluation with ``seed`` plays first."""
    frames, fps = _film(saved, seed)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, f"video{path.suffix.lower()}")
        _FORMATS[file.suffix][0](file, frames, fps, {})
        _folder.replace(path, file.read_bytes())

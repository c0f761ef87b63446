"""The logger that writes plain files."""

from __future__ import annotations

import collections
import os
from pathlib import Path
from typing import Any

import torch
from tensordict import MemoryMappedTensor
from torch import Tensor

from rlrs.record.loggers.common import (
    Logger,
    _check_video,
    _experiment_folder,
    _inside,
    _number,
    _plain_settings,
    _require,
    _write_gif,
)

__all__ = ["CSVLogger"]

_VIDEO_FORMATS = ("pt", "memmap", "mp4", "gif")


class _Files:
    """An experiment's folder."""

    def __init__(self, log_dir: str) -> None:
        # Files are opened at each call, and the working directory may have changed by then.
        self.log_dir = os.path.abspath(log_dir)
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        for kind in ("scalars", "videos", "texts"):
            Path(log_dir, kind).mkdir(parents=True, exist_ok=True)

    def step(self, kind: str, name: str, given: int | None) -> int:
        """``given``, or else the number of earlier entries of this name."""
        step = self._counts[kind, name] if given is None else int(given)
        self._counts[kind, name] += 1
        return step

    def path(self, kind: str, name: str) -> Path:
        path = Path(_inside(Path(self.log_dir, kind), name, "Use a name such as 'train/loss'."))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _write_mp4(path: Path, frames: Tensor, fps: float, options: dict[str, Any]) -> None:
    ffmpeg = _require("imageio_ffmpeg", "imageio-ffmpeg", "An MP4 video")
    # H.264 needs even sides.
    frames = torch.nn.functional.pad(frames, (0, 0, 0, frames.shape[2] % 2, 0, frames.shape[1] % 2))
    size = frames.shape[2], frames.shape[1]
    writer = ffmpeg.write_frames(str(path.absolute()), size, fps=fps, **{"macro_block_size": 2, **options})
    writer.send(None)
    for frame in frames:
        writer.send(frame.contiguous().numpy())
    writer.close()


class CSVLogger(Logger):
    """Writes under ``log_dir/exp_name``: ``scalars/NAME.csv`` with rows ``step,value``, and videos and texts.

    Each value is in its file when the call returns. Without a step, a name's entries count from 0.

    Args:
        exp_name: The experiment's name. It may have subfolders, but must stay inside ``log_dir``.
        log_dir: By default, "csv_logs".
        video_format: "pt" (``torch.save``), "memmap", "mp4" (needs imageio-ffmpeg) or "gif" (needs Pillow).
        video_fps: The frames a second of the last two.
    """

    def __init__(
        self,
        exp_name: str,
        log_dir: str | os.PathLike[str] | None = None,
        video_format: str = "pt",
        video_fps: int = 30,
    ) -> None:
        if video_format not in _VIDEO_FORMATS:
            raise ValueError(f"video_format must be one of {_VIDEO_FORMATS}, but got {video_format!r}.")
        self.video_format, self.video_fps = video_format, video_fps
        super().__init__(exp_name, "csv_logs" if log_dir is None else log_dir)

    def _create_experiment(self) -> _Files:
        return _Files(_experiment_folder(self.log_dir, self.exp_name))

    def log_scalar(self, name: str, value: float, step: int | None = None) -> None:
        number = _number(name, value)
        row = f"{self.experiment.step('scalars', name, step)},{number}\n"
        with self.experiment.path("scalars", f"{name}.csv").open("a") as file:
            file.write(row)

    def log_video(self, name: str, video: Tensor, step: int | None = None, **kwargs: Any) -> None:
        """Write ``videos/NAME_STEP.FORMAT``. ``fps`` and the encoder's options apply to "mp4" and "gif"."""
        video, fps = _check_video(video), kwargs.pop("fps", self.video_fps)
        encode = {"mp4": _write_mp4, "gif": _write_gif}.get(self.video_format)
        if kwargs and encode is None:
            raise TypeError(f"The {self.video_format!r} format has no options, but got {sorted(kwargs)}.")
        if encode is not None and video.dtype != torch.uint8:
            raise ValueError(f"The {self.video_format!r} format needs uint8 frames, but got {video.dtype}.")
        step = self.experiment.step("videos", name, step)
        path = self.experiment.path("videos", f"{name}_{step}.{self.video_format}")
        if encode is not None:
            encode(path, video.flatten(0, 1).expand(-1, 3, -1, -1).permute(0, 2, 3, 1), fps, kwargs)
        elif self.video_format == "pt":
            torch.save(video, path)
        else:
            MemoryMappedTensor.from_tensor(video, filename=path, existsok=True)

    def log_hparams(self, cfg: Any) -> None:
        """Write ``texts/hparamsN.txt``, with a line ``name: value`` for each setting."""
        lines = (f"{name}: {value}" for name, value in sorted(_plain_settings(cfg).items()))
        number = self.experiment.step("texts", "hparams", None)
        self.experiment.path("texts", f"hparams{number}.txt").write_text("\n".join(lines), encoding="utf-8")

    def print_log_dir(self) -> None:
        """Print the path of each file under ``log_dir``."""
        print(*sorted(path for path in Path(self.log_dir).rglob("*") if path.is_file()), sep="\n")

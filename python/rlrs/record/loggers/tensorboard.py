"""The logger for TensorBoard."""

from __future__ import annotations

import io
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlrs._torch import event_writer
from rlrs.record.loggers.common import (
    Logger,
    _check_video,
    _experiment_folder,
    _grid,
    _number,
    _plain_settings,
    _require,
    _write_gif,
)

__all__ = ["TensorboardLogger"]


class TensorboardLogger(Logger):
    """Writes events under ``log_dir/exp_name``. ``experiment`` is torch's ``SummaryWriter``."""

    def __init__(self, exp_name: str, log_dir: str | os.PathLike[str] = "tb_logs") -> None:
        super().__init__(exp_name, _experiment_folder(log_dir, exp_name))

    def _create_experiment(self) -> Any:
        module = _require("torch.utils.tensorboard", "rlrs[tensorboard]", "TensorboardLogger")
        return module.SummaryWriter(self.log_dir)

    def log_scalar(self, name: str, value: float, step: int | None = None) -> None:
        self.experiment.add_scalar(name, _number(name, value), step)

    def log_video(self, name: str, video: Tensor, step: int | None = None, **kwargs: Any) -> None:
        """Log a GIF of bytes, or of floats from 0 to 1, with several videos tiled. ``fps`` defaults to 4."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        video, fps, walltime = _check_video(video), kwargs.pop("fps", 4), kwargs.pop("walltime", None)
        if kwargs:
            raise TypeError(f"A video in TensorBoard takes fps and walltime, but got {sorted(kwargs)}.")
        if video.dtype != torch.uint8:
            video = (video * 255).clamp(0, 255).byte()
        frames = torch.stack([_grid(images) for images in video.unbind(1)]).expand(-1, 3, -1, -1)
        # torch's own add_video needs moviepy 1, and with any other it only prints a note.
        gif = io.BytesIO()
        _write_gif(gif, frames.permute(0, 2, 3, 1), fps, {})
        height, width = frames.shape[2:]
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif.getvalue())
        summary = Summary(value=[Summary.Value(tag=name, image=image)])
        event_writer(self.experiment).add_summary(summary, step, walltime)

    def log_hparams(self, cfg: Any) -> None:
        """Values that are not numbers or strings are logged as text."""
        plain = {
            name: value if isinstance(value, (bool, int, float, str)) else str(value)
            for name, value in _plain_settings(cfg).items()
        }
        self.experiment.add_hparams(plain, {})

    def log_histogram(self, name: str, data: Any, **kwargs: Any) -> None:
        values = data if isinstance(data, Tensor) else np.asarray(data)
        self.experiment.add_histogram(name, values, kwargs.pop("step", None), **kwargs)

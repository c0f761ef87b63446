"""The logger for TensorBoard."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from torch import Tensor

from rlrs.record.loggers.common import (
    Logger,
    _check_video,
    _experiment_folder,
    _number,
    _plain_settings,
    _require,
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
        video = _check_video(video)
        # Without it, torch only prints a note and logs nothing.
        _require("moviepy", "moviepy", "A video in TensorBoard")
        self.experiment.add_video(name, video, step, **kwargs)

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

"""What all loggers share."""

from __future__ import annotations

import abc
import importlib
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import pad

__all__ = ["Logger"]


def _require(module: str, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs a package: pip install '{package}'.") from error


def _inside(folder: str | os.PathLike[str], name: str, remedy: str) -> str:
    """``folder/name``. A name may have subfolders, but does not lead out."""
    if Path(name).anchor or ".." in Path(name).parts:
        raise ValueError(f"{os.fspath(name)!r} would be outside {os.fspath(folder)!r}. {remedy}")
    return os.path.join(folder, name)


def _experiment_folder(log_dir: str | os.PathLike[str], exp_name: str) -> str:
    return _inside(log_dir, exp_name, "Pass the folder as log_dir, and only a name as exp_name.")


def _number(name: str, value: Any) -> float:
    if isinstance(value, (Tensor, np.ndarray, list, tuple)):
        value = value if isinstance(value, Tensor) else np.asarray(value)
        if math.prod(value.shape) != 1:
            raise ValueError(f"{name!r} must be one number, but has shape {list(value.shape)}. Log its mean.")
        value = value.item()
    return float(value)


def _check_video(video: Tensor) -> Tensor:
    if video.ndim != 5 or video.shape[2] not in (1, 3):
        raise ValueError(
            f"A video must be [videos, time, 1 or 3 channels, height, width], but got {list(video.shape)}."
        )
    return video.detach().cpu()


def _grid(images: Tensor) -> Tensor:
    """``[n, channels, height, width]`` as one image, row by row, about as wide as high."""
    columns = math.ceil(math.sqrt(len(images)))
    filled = pad(images, (0, 0, 0, 0, 0, 0, 0, -len(images) % columns))
    return filled.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4).flatten(3, 4).flatten(1, 2)


def _write_gif(file: Path | BinaryIO, frames: Tensor, fps: float, options: dict[str, Any]) -> None:
    image = _require("PIL.Image", "pillow", "A GIF")
    first, *rest = (image.fromarray(frame.numpy()) for frame in frames)
    first.save(
        file, "GIF", save_all=True, append_images=rest, **{"duration": 1000 / fps, "loop": 0, **options}
    )


def _plain_settings(cfg: Any) -> dict[str, Any]:
    omegaconf = sys.modules.get("omegaconf")  # Whoever has one of its configs has imported it.
    if omegaconf is not None and omegaconf.OmegaConf.is_config(cfg):
        return omegaconf.OmegaConf.to_container(cfg, resolve=True)
    return dict(cfg)


def _plain_metrics(metrics: Mapping[str, Any] | TensorDictBase, separator: str) -> dict[str, Any]:
    if isinstance(metrics, TensorDictBase):
        metrics = dict(metrics.flatten_keys(separator).items())
    return {
        name: (value.item() if value.numel() == 1 else value.tolist()) if isinstance(value, Tensor) else value
        for name, value in metrics.items()
    }


class Logger(abc.ABC):
    """A logger of one experiment. ``experiment`` is what ``_create_experiment`` returns: the writer."""

    def __init__(self, exp_name: str, log_dir: Any) -> None:
        self.exp_name, self.log_dir = exp_name, log_dir
        self.experiment = self._create_experiment()

    @abc.abstractmethod
    def _create_experiment(self) -> Any: ...

    @abc.abstractmethod
    def log_scalar(self, name: str, value: float, step: int | None = None) -> None:
        """Log one number."""

    @abc.abstractmethod
    def log_video(self, name: str, video: Tensor, step: int | None = None, **kwargs: Any) -> None:
        """Log uint8 ``[videos, time, channels, height, width]``, with 1 or 3 channels."""

    @abc.abstractmethod
    def log_hparams(self, cfg: Any) -> None:
        """Log the settings: a dict, or an OmegaConf one."""

    def log_histogram(self, name: str, data: Any, **kwargs: Any) -> None:
        """Log the distribution of ``data``, with ``step`` and ``bins``."""
        raise NotImplementedError(f"{type(self).__name__} has no histograms. Use TensorBoard or wandb.")

    def log_metrics(
        self, metrics: Mapping[str, Any] | TensorDictBase, step: int | None = None, *, keys_sep: str = "/"
    ) -> dict[str, Any]:
        """Log several numbers, and return them as Python's. ``keys_sep`` joins a TensorDict's nested keys."""
        plain = _plain_metrics(metrics, keys_sep)
        for name, value in plain.items():
            if value is not None:  # As a progress bar's rate is, until it has first been drawn.
                self.log_scalar(name, value, step=step)
        return plain

    def _tell_writer(self, method: str) -> None:
        if hasattr(self.experiment, method):
            getattr(self.experiment, method)()

    def flush(self) -> None:
        """Write out what has been logged."""
        self._tell_writer("flush")

    def close(self) -> None:
        """Flush, and end the experiment."""
        self.flush()
        self._tell_writer("finish" if hasattr(self.experiment, "finish") else "close")

    def shutdown(self) -> None:
        """The same as ``close``."""
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(exp_name={self.exp_name!r}, log_dir={self.log_dir!r})"

"""The logger for Weights & Biases."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from rlrs._arguments import require_defaults
from rlrs.record.loggers.common import Logger, _check_video, _plain_metrics, _plain_settings, _require

__all__ = ["WandbLogger"]


class WandbLogger(Logger):
    """Logs to a wandb run, which is ``experiment``.

    wandb drops values whose global step goes back. So ``"train/loss"`` is plotted against a ``"train/step"``
    that is logged with it, and each group of names has its own steps.

    Args:
        exp_name: The run's name.
        offline: Keep the run on this machine.
        save_dir: Where wandb keeps its files. ``log_dir`` is another name for it.
        id: The run to resume.
        project: The run's project.
        video_fps: The frames a second of videos.
        base_url: Not implemented, nor is ``log_env_packages``.
        **kwargs: The other arguments of ``wandb.init``.
    """

    def __init__(
        self,
        exp_name: str,
        offline: bool = False,
        save_dir: str | os.PathLike[str] | None = None,
        id: str | None = None,
        project: str | None = None,
        base_url: str | None = None,
        *,
        video_fps: int = 32,
        log_env_packages: bool = False,
        **kwargs: Any,
    ) -> None:
        require_defaults("WandbLogger", base_url=(base_url, None), log_env_packages=(log_env_packages, False))
        log_dir = kwargs.pop("log_dir", None)
        if log_dir and save_dir:
            raise ValueError("save_dir and log_dir are the same setting. Pass one of them.")
        self._wandb = _require("wandb", "wandb", "WandbLogger")
        folder = save_dir or log_dir
        self.save_dir = os.path.expanduser(folder) if folder else None
        self.video_fps = video_fps
        self._options = {"name": exp_name, "dir": self.save_dir, "id": id, "project": project}
        self._options |= {"resume": "allow", **kwargs, **({"mode": "offline"} if offline else {})}
        self._last_steps: dict[str, int] = {}
        self._defined: set[str] = set()
        super().__init__(exp_name, self.save_dir)

    def _create_experiment(self) -> Any:
        if self.save_dir is not None:
            os.makedirs(self.save_dir, exist_ok=True)
        return self._wandb.init(**self._options)

    def _log(
        self, values: dict[str, Any], step: int | None, override_global_step: bool = False, **options: Any
    ) -> None:
        if override_global_step:
            self.experiment.log(values, step=step, **options)
            return
        row = dict(values)
        for name in values:
            axis = "".join(name.rpartition("/")[:2]) + "step"
            last = self._last_steps.get(axis, -1)
            self._last_steps[axis] = max(last, row.setdefault(axis, last + 1 if step is None else step))
            if axis not in self._defined:
                self.experiment.define_metric(axis)
            if name != axis and name not in self._defined:
                self.experiment.define_metric(name, step_metric=axis)
            self._defined |= {axis, name}
        self.experiment.log(row, **options)

    def log_scalar(
        self,
        name: str,
        value: float,
        step: int | None = None,
        commit: bool = True,
        *,
        override_global_step: bool = False,
    ) -> None:
        """With ``override_global_step``, here and below, ``step`` is wandb's own global step."""
        self._log({name: value}, step, override_global_step, commit=commit)

    def log_metrics(
        self,
        metrics: Mapping[str, Any] | TensorDictBase,
        step: int | None = None,
        *,
        keys_sep: str = "/",
        override_global_step: bool = False,
    ) -> dict[str, Any]:
        plain = _plain_metrics(metrics, keys_sep)
        self._log(plain, step, override_global_step)
        return plain

    def log_video(self, name: str, video: Tensor, step: int | None = None, **kwargs: Any) -> None:
        encoding = {"fps": kwargs.pop("fps", self.video_fps), "format": kwargs.pop("format", "mp4")}
        self._log({name: self._wandb.Video(_check_video(video).numpy(), **encoding)}, step, **kwargs)

    def log_hparams(self, cfg: Any) -> None:
        self.experiment.config.update(_plain_settings(cfg), allow_val_change=True)

    def log_histogram(self, name: str, data: Any, **kwargs: Any) -> None:
        histogram = self._wandb.Histogram(data, num_bins=kwargs.pop("bins", 64))
        self._log({name: histogram}, kwargs.pop("step", None), **kwargs)

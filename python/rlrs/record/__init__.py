"""Loggers, and the transforms that render and record videos."""

from rlrs.record._render import PixelRenderTransform
from rlrs.record.loggers import CSVLogger, TensorboardLogger, WandbLogger
from rlrs.record.recorder import VideoRecorder

__all__ = ["CSVLogger", "PixelRenderTransform", "TensorboardLogger", "VideoRecorder", "WandbLogger"]

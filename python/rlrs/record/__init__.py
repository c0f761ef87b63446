"""Loggers, and the transform that records videos."""

from rlrs.record.loggers import CSVLogger, TensorboardLogger, WandbLogger
from rlrs.record.recorder import VideoRecorder

__all__ = ["CSVLogger", "TensorboardLogger", "VideoRecorder", "WandbLogger"]

"""Loggers of numbers, settings and videos."""

from rlrs.record.loggers.common import Logger
from rlrs.record.loggers.csv import CSVLogger
from rlrs.record.loggers.tensorboard import TensorboardLogger
from rlrs.record.loggers.utils import generate_exp_name, get_logger
from rlrs.record.loggers.wandb import WandbLogger

__all__ = ["CSVLogger", "Logger", "TensorboardLogger", "WandbLogger", "generate_exp_name", "get_logger"]

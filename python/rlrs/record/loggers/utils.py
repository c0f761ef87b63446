"""Loggers and experiment names, as a script's settings ask for them."""

from __future__ import annotations

import secrets
import time
from typing import Any

from rlrs._arguments import require_defaults
from rlrs.record.loggers.common import Logger
from rlrs.record.loggers.csv import CSVLogger
from rlrs.record.loggers.tensorboard import TensorboardLogger
from rlrs.record.loggers.wandb import WandbLogger

__all__ = ["generate_exp_name", "get_logger"]


def generate_exp_name(model_name: str, experiment_name: str) -> str:
    """The two names, eight random hexadecimal digits, and the local time, joined by underscores."""
    return f"{model_name}_{experiment_name}_{secrets.token_hex(4)}_{time.strftime('%y_%m_%d-%H_%M_%S')}"


def get_logger(
    logger_type: str | None,
    logger_name: str,
    experiment_name: str,
    *,
    state_dict: Any = None,
    service_backend: str = "direct",
    service_backend_options: Any = None,
    use_ray_service: bool = False,
    ray_actor_options: Any = None,
    wandb_kwargs: dict[str, Any] | None = None,
    mlflow_kwargs: Any = None,
    trackio_kwargs: Any = None,
) -> Logger | None:
    """A logger of the given type; or None, if that is None or empty.

    Args:
        logger_type: "csv" (with MP4 videos), "tensorboard" or "wandb".
        logger_name: The folder of the logs.
        experiment_name: The experiment's name.
        wandb_kwargs: Arguments of ``WandbLogger``. Scripts pass these, and those for other types, whichever
            type is chosen; they apply to their own type only.
        state_dict: Not implemented, nor are loggers in other processes.
    """
    require_defaults(
        "get_logger",
        state_dict=(state_dict, None),
        service_backend=(service_backend, "direct"),
        service_backend_options=(service_backend_options or None, None),
        use_ray_service=(use_ray_service, False),
        ray_actor_options=(ray_actor_options, None),
    )
    if not logger_type:
        return None
    if logger_type == "csv":
        return CSVLogger(experiment_name, logger_name, video_format="mp4")
    if logger_type == "tensorboard":
        return TensorboardLogger(experiment_name, logger_name)
    if logger_type == "wandb":
        return WandbLogger(experiment_name, log_dir=logger_name, **(wandb_kwargs or {}))
    raise NotImplementedError(
        f"logger_type must be 'csv', 'tensorboard' or 'wandb', but got {logger_type!r}."
    )

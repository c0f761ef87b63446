"""What training scripts and custom losses import from ``objectives.utils``."""

from rlrs.objectives._estimator_choice import ValueEstimators, default_value_kwargs
from rlrs.objectives._optimizers import group_optimizers
from rlrs.objectives._updaters import HardUpdate, SoftUpdate, TargetNetUpdater
from rlrs.objectives.functional import distance_loss

__all__ = [
    "HardUpdate",
    "SoftUpdate",
    "TargetNetUpdater",
    "ValueEstimators",
    "default_value_kwargs",
    "distance_loss",
    "group_optimizers",
]

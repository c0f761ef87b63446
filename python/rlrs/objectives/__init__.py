"""Losses, target updaters and value estimators."""

from rlrs.objectives.a2c import A2CLoss
from rlrs.objectives.common import LossModule, ValueEstimators, default_value_kwargs
from rlrs.objectives.cql import CQLLoss
from rlrs.objectives.ddpg import DDPGLoss
from rlrs.objectives.dqn import DQNLoss
from rlrs.objectives.functional import distance_loss
from rlrs.objectives.iql import IQLLoss
from rlrs.objectives.ppo import ClipPPOLoss, PPOLoss
from rlrs.objectives.redq import REDQLoss
from rlrs.objectives.reinforce import ReinforceLoss
from rlrs.objectives.sac import SACLoss
from rlrs.objectives.td3 import TD3Loss
from rlrs.objectives.utils import HardUpdate, SoftUpdate, TargetNetUpdater, group_optimizers

__all__ = [
    "A2CLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "DDPGLoss",
    "DQNLoss",
    "HardUpdate",
    "IQLLoss",
    "LossModule",
    "PPOLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "SoftUpdate",
    "TD3Loss",
    "TargetNetUpdater",
    "ValueEstimators",
    "default_value_kwargs",
    "distance_loss",
    "group_optimizers",
]

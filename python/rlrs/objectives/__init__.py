"""Losses, target updaters and value estimators."""

from rlrs.objectives import multiagent, utils
from rlrs.objectives.a2c import A2CLoss
from rlrs.objectives.common import LossModule
from rlrs.objectives.cql import CQLLoss
from rlrs.objectives.crossq import CrossQLoss
from rlrs.objectives.ddpg import DDPGLoss
from rlrs.objectives.discrete_cql import DiscreteCQLLoss
from rlrs.objectives.discrete_iql import DiscreteIQLLoss
from rlrs.objectives.discrete_sac import DiscreteSACLoss
from rlrs.objectives.distributional_dqn import DistributionalDQNLoss
from rlrs.objectives.dqn import DQNLoss
from rlrs.objectives.iql import IQLLoss
from rlrs.objectives.multiagent import *  # noqa: F403
from rlrs.objectives.ppo import ClipPPOLoss, PPOLoss
from rlrs.objectives.redq import REDQLoss
from rlrs.objectives.reinforce import ReinforceLoss
from rlrs.objectives.sac import SACLoss
from rlrs.objectives.td3 import TD3Loss
from rlrs.objectives.td3_bc import TD3BCLoss
from rlrs.objectives.utils import *  # noqa: F403

__all__ = [
    "A2CLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "CrossQLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteCQLLoss",
    "DiscreteIQLLoss",
    "DiscreteSACLoss",
    "DistributionalDQNLoss",
    "IQLLoss",
    "LossModule",
    "PPOLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "TD3BCLoss",
    "TD3Loss",
    *multiagent.__all__,
    *utils.__all__,
]

"""Environments, batches of them, and transforms."""

from rlrs.envs import libs, transforms, utils
from rlrs.envs._spec_of import make_composite_from_td
from rlrs.envs.batched_envs import ParallelEnv, SerialEnv
from rlrs.envs.common import EnvBase
from rlrs.envs.env_creator import EnvCreator
from rlrs.envs.gym_like import default_info_dict_reader
from rlrs.envs.libs import *  # noqa: F403
from rlrs.envs.libs.gym import gym_backend
from rlrs.envs.transforms import *  # noqa: F403
from rlrs.envs.utils import *  # noqa: F403

__all__ = [
    "EnvBase",
    "EnvCreator",
    "ParallelEnv",
    "SerialEnv",
    "default_info_dict_reader",
    "gym_backend",
    "make_composite_from_td",
]
__all__ += libs.__all__
__all__ += transforms.__all__
__all__ += utils.__all__

"""Simulators as environments."""

from rlrs.envs.libs.dm_control import DMControlEnv, DMControlWrapper
from rlrs.envs.libs.gym import GymEnv, GymWrapper, set_gym_backend
from rlrs.envs.libs.pettingzoo import PettingZooEnv, PettingZooWrapper
from rlrs.envs.libs.vmas import VmasEnv, VmasWrapper

__all__ = [
    "DMControlEnv",
    "DMControlWrapper",
    "GymEnv",
    "GymWrapper",
    "PettingZooEnv",
    "PettingZooWrapper",
    "VmasEnv",
    "VmasWrapper",
    "set_gym_backend",
]

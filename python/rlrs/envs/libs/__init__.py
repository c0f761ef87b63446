"""Simulators as environments."""

from rlrs.envs.libs.dm_control import DMControlEnv, DMControlWrapper
from rlrs.envs.libs.gym import GymEnv, GymWrapper, set_gym_backend

__all__ = ["DMControlEnv", "DMControlWrapper", "GymEnv", "GymWrapper", "set_gym_backend"]

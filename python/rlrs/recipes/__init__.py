"""One short trainer for each algorithm, and the parts that they share.

Each of ``dqn``, ``sac``, ``td3``, ``ddpg`` and ``ppo`` has ``Settings``, ``make_policy`` and ``train``.
"""

from rlrs.recipes._environments import action_bounds, action_count, make_env, observation_size
from rlrs.recipes._evaluation import evaluate
from rlrs.recipes._experience import open_table, replay, rollouts
from rlrs.recipes._networks import critic, deterministic_actor, gaussian_actor, mlp, with_noise
from rlrs.recipes._run import Result, Run
from rlrs.recipes._settings import ReplaySettings, RunSettings, SettingsError

__all__ = [
    "ReplaySettings",
    "Result",
    "Run",
    "RunSettings",
    "SettingsError",
    "action_bounds",
    "action_count",
    "critic",
    "deterministic_actor",
    "evaluate",
    "gaussian_actor",
    "make_env",
    "mlp",
    "observation_size",
    "open_table",
    "replay",
    "rollouts",
    "with_noise",
]

"""One short trainer for each algorithm.

Each of ``dqn``, ``sac``, ``td3``, ``ddpg`` and ``ppo`` has ``Settings``, ``make_policy`` and ``train``.
"""

from rlrs.recipes._divergence import DivergedError
from rlrs.recipes._environments import make_env
from rlrs.recipes._evaluation import evaluate
from rlrs.recipes._run import Result
from rlrs.recipes._settings import SettingsError

__all__ = ["DivergedError", "Result", "SettingsError", "evaluate", "make_env"]

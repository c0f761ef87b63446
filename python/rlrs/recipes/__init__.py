"""One short trainer for each algorithm, and the parts that they are made of.

Each of ``dqn``, ``sac``, ``td3``, ``ddpg`` and ``ppo`` has ``Settings``, ``make_policy`` and ``train``. It
uses public names alone, so a copy of its file works anywhere.
"""

from rlrs.recipes._atari import ATARI
from rlrs.recipes._command import command
from rlrs.recipes._divergence import DivergedError
from rlrs.recipes._environments import (
    action_bounds,
    action_count,
    image_keys,
    make_env,
    observation_keys,
    observation_size,
)
from rlrs.recipes._evaluation import evaluate
from rlrs.recipes._experience import open_table, replay, rollouts
from rlrs.recipes._networks import (
    critic,
    deterministic_actor,
    gaussian_actor,
    half_range,
    init_orthogonal,
    mlp,
    network,
    normal_actor,
    trunk,
    with_noise,
)
from rlrs.recipes._observations import STACKED_FRAMES
from rlrs.recipes._run import Result, Run
from rlrs.recipes._settings import ReplaySettings, RunSettings, SettingsError
from rlrs.recipes._sizes import sized_env
from rlrs.recipes._statistics import NormalizedObservation, NormalizedRewards

__all__ = ["DivergedError", "ReplaySettings", "Result", "Run", "RunSettings", "SettingsError", "command"]
__all__ += ["STACKED_FRAMES", "action_bounds", "action_count", "make_env", "observation_size", "sized_env"]
__all__ += ["critic", "deterministic_actor", "gaussian_actor", "half_range", "mlp", "with_noise"]
__all__ += ["NormalizedObservation", "NormalizedRewards", "init_orthogonal", "normal_actor"]
__all__ += ["ATARI", "image_keys", "network", "observation_keys", "trunk"]
__all__ += ["evaluate", "open_table", "replay", "rollouts"]

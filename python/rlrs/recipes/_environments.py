"""Environments by name, in the one form that the recipes' networks read."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary
from gymnasium.wrappers import ClipReward, DtypeObservation, FlattenObservation, TransformAction

from rlrs.data import Bounded, Categorical
from rlrs.envs import (
    CatFrames,
    CatTensors,
    Compose,
    DMControlEnv,
    DoubleToFloat,
    EnvBase,
    GymWrapper,
    InitTracker,
    SerialEnv,
    TransformedEnv,
)
from rlrs.envs.libs.gym import InTurn, _is_atari
from rlrs.recipes._atari import EndsAtLifeLoss, game
from rlrs.recipes._divergence import DivergedError, FiniteSteps
from rlrs.recipes._episodes import NotesEpisodes, note_episode
from rlrs.recipes._observations import GOALS, STACKED_FRAMES, AsInputs, Inputs, has_flat_images
from rlrs.recipes._settings import MOST_COPIES, EnvSettings, SettingsError, env_settings


@dataclasses.dataclass(frozen=True)
class Training:
    """What only a training environment does: note its episodes in a file, and perhaps clip its actions."""

    episodes: Path
    clip_actions: bool = False


def _refuse_atari_flags(settings: EnvSettings) -> None:
    for name in ("sticky_actions", "noops", "max_pool", "life_loss"):
        if getattr(settings, name) != getattr(EnvSettings, name):
            raise ValueError(f"--{name.replace('_', '-')}, as in --preset atari, is for Atari games alone.")


def simulator(settings: EnvSettings) -> gymnasium.Env:
    """The Gymnasium environment, with the observations that ``Inputs`` takes."""
    module, _, name = settings.env.rpartition(":")
    if module.startswith(".") or module.endswith(".py"):
        raise ValueError("Name its module as `import` would, not by a path, as in my_envs:Reach-v0.")
    if module:
        importlib.import_module(module)
    if _is_atari(name):
        return game(settings)
    _refuse_atari_flags(settings)
    return gymnasium.make(settings.env, **settings.keywords())


def with_every_image(settings: Any) -> Any:
    """For a new run. In Python, programs of the first release rely on images that are flat unless told."""
    if settings.flat_images is None and not settings.env.startswith("dm_control/"):
        # The recipe says why an environment cannot be made.
        with contextlib.suppress(Exception), simulator(settings) as env:
            if has_flat_images(env.observation_space):
                return dataclasses.replace(settings, flat_images=False)
    return settings


def _require_goals(env: gymnasium.Env) -> None:
    entries = env.observation_space.spaces if isinstance(env.observation_space, Dict) else {}
    goals: list[Any] = [entries.get(key) for key in GOALS]
    if not all(isinstance(each, (Box, MultiBinary)) and each.shape == goals[0].shape for each in goals):
        raise ValueError(
            "--hindsight needs a Dict observation whose achieved_goal and desired_goal are arrays of one "
            f"shape, but it has {list(entries) or type(env.observation_space).__name__}."
        )
    if not env.has_wrapper_attr("compute_reward"):
        raise ValueError("--hindsight needs its compute_reward(achieved_goal, desired_goal, info).")


def _gymnasium(settings: EnvSettings, finite: bool, training: Training | None) -> gymnasium.Env:
    env = simulator(settings)
    space = env.observation_space
    if not space.is_np_flattenable:
        raise ValueError("Its observations do not fit in a vector, which the recipes need.")
    if settings.hindsight:
        _require_goals(env)
    inputs = Inputs(space, settings.hindsight, settings.flat_images)
    if inputs.images or settings.hindsight:
        env = AsInputs(env, inputs)
    else:
        if not (isinstance(space, Box) and len(space.shape) == 1):
            env = FlattenObservation(env)
        if env.observation_space.dtype != np.float32:
            env = DtypeObservation(env, np.float32)
    if finite:
        env = FiniteSteps(env, settings.env)
    if training is None:
        return env
    # What is noted lies beneath all that changes a reward or an episode's end.
    env = NotesEpisodes(env, training.episodes, settings.log_info)
    if training.clip_actions:
        bounds: Any = env.action_space
        env = TransformAction(env, lambda action: action.clip(bounds.low, bounds.high), None)
    if settings.clip_rewards:
        env = ClipReward(env, -1, 1)
    return EndsAtLifeLoss(env) if settings.life_loss else env


class _TrainingControl(DMControlEnv):
    """Notes each episode's return. MuJoCo itself keeps actions within their bounds."""

    episodes: Path
    clips_rewards: bool | None

    def _reset_arrays(self, mask: Any, seed: int | None = None) -> Any:  # type: ignore[override]
        self._total = 0.0
        return super()._reset_arrays(mask, seed)

    def _step_arrays(self, now: Any) -> Any:
        frame = super()._step_arrays(now)
        self._total += frame["reward"].item()
        if frame["done"]:
            note_episode(self.episodes, self._total, {}, ())
        if self.clips_rewards:
            frame["reward"] = frame["reward"].clip(-1, 1)
        return frame


def _dm_control(settings: EnvSettings, training: Training | None) -> EnvBase:
    _refuse_atari_flags(settings)
    if settings.log_info or settings.hindsight or settings.keywords().get("from_pixels"):
        raise ValueError("--log-info, --hindsight and from_pixels need a Gymnasium environment.")
    domain, _, task = settings.env.removeprefix("dm_control/").partition("-")
    env: Any = (DMControlEnv if training is None else _TrainingControl)(domain, task, **settings.keywords())
    if training is not None:
        env.episodes, env.clips_rewards = training.episodes, settings.clip_rewards
    joined = CatTensors(list(env.observation_spec.keys()), "observation")
    return TransformedEnv(env, Compose(joined, DoubleToFloat(in_keys_inv=["action"])))


def _batch(settings: EnvSettings, copies: int, finite: bool, training: Training | None) -> EnvBase:
    if settings.env.startswith("dm_control/"):
        control = functools.partial(_dm_control, settings, training)
        return SerialEnv(copies, control) if copies else control()
    make = functools.partial(_gymnasium, settings, finite, training)
    return GymWrapper(InTurn(make, copies) if copies else make(), True)


def build_env(settings: EnvSettings, copies: int, finite: bool, training: Training | None) -> EnvBase:
    if not 0 <= copies <= MOST_COPIES:
        raise SettingsError(f"copies must be 0 or more, and at most {MOST_COPIES}, but got {copies}.")
    # Whatever an environment makes of the arguments that it is given is the user's to correct.
    refusals = Exception if settings.keywords() else (gymnasium.error.Error, ImportError, ValueError)
    try:
        env = _batch(settings, copies, finite, training)
    except DivergedError:
        raise
    except refusals as error:
        reason = " ".join(str(error).partition(" was raised from the environment creator")[0].split())
        given = f" with --env-kwargs {settings.env_kwargs}" if settings.keywords() else ""
        raise SettingsError(f"Cannot make the environment {settings.env!r}{given}: {reason}") from error
    if images := image_keys(env):
        env = env.append_transform(CatFrames(STACKED_FRAMES, dim=-3, in_keys=images))
    return env.append_transform(InitTracker()) if settings.recurrent else env


def make_env(name: str | EnvSettings, copies: int = 0, *, finite: bool = False) -> EnvBase:
    """The environment of a name or of a run's settings, or a batch of ``copies``, as evaluations play it.

    It gives the last four frames of an image as ``"pixels"``, uint8 ``[4, 84, 84]`` in grey, those of more as
    ``"pixels_2"`` and so on, and all else as the float32 vector ``"observation"``. Discrete actions are
    indices. With ``finite``, a Gymnasium reward or observation that is not finite raises ``DivergedError``.
    Unless settings say ``flat_images=False``, the only image is an observation that is uint8 ``[h, w, 3]``.

    >>> make_env("FrozenLake-v1", 2).reset()["observation"].shape
    torch.Size([2, 16])
    """
    return build_env(env_settings(name), copies, finite, None)


def image_keys(env: EnvBase) -> list[str]:
    """The keys of the environment's stacks of frames."""
    return sorted(key for key, _ in env.observation_spec.items() if key.startswith("pixels"))


def observation_keys(env: EnvBase) -> list[str]:
    """The keys that a ``network`` reads: those of images, then those of vectors."""
    return image_keys(env) + [key for key in ("observation", *GOALS) if key in env.observation_spec]


def observation_size(env: EnvBase) -> int:
    """The length of an observation that is one vector. Raises ``SettingsError`` for any other."""
    if (keys := observation_keys(env)) != ["observation"]:
        raise SettingsError(
            f"This recipe reads one vector, but the environment's observations are {keys}: images or goals. "
            "recipes.network reads those."
        )
    return env.observation_spec["observation"].shape[-1]


def interface(env: EnvBase) -> dict[str, Any]:
    """What a policy for ``env`` is built from, as plain data."""
    found = {key: list(spec.shape) for key, spec in env.observation_spec.items(True, True)}
    for key, spec in env.full_action_spec.items(True, True):
        bounds = [spec.space.low.tolist(), spec.space.high.tolist()] if isinstance(spec, Bounded) else None
        found[key] = bounds or (spec.space.n if type(spec) is Categorical else list(spec.shape))
    return found


def _unsuited(env: EnvBase, wanted: str) -> SettingsError:
    specs = list(env.full_action_spec.values(True, True))
    if len(specs) == 1 and type(specs[0]) is Categorical:
        got = "are discrete. Use dqn or ppo"
    elif len(specs) == 1 and _is_bounded_vector(specs[0]):
        got = "are continuous. Use sac, td3, ddpg or ppo"
    else:
        kinds = ", ".join(f"{type(spec).__name__} {list(spec.shape)}" for spec in specs)
        return SettingsError(
            f"The environment's actions are {kinds}, but the recipes need one discrete action or a bounded "
            "vector of continuous ones."
        )
    return SettingsError(f"This algorithm needs {wanted}, but the environment's actions {got}.")


def _is_bounded_vector(spec: Any) -> bool:
    is_vector = isinstance(spec, Bounded) and spec.ndim == 1 and spec.dtype.is_floating_point
    return is_vector and bool((spec.space.high - spec.space.low).isfinite().all())


def action_count(env: EnvBase) -> int:
    """The number of discrete actions. Raises ``SettingsError`` for other kinds."""
    spec = env.full_action_spec.get("action", None)
    if type(spec) is not Categorical:
        raise _unsuited(env, "one discrete action")
    return spec.space.n


def action_bounds(env: EnvBase) -> Bounded:
    """The float32 spec of bounded, continuous actions. Raises ``SettingsError`` for other kinds."""
    spec = env.full_action_spec.get("action", None)
    if not _is_bounded_vector(spec):
        raise _unsuited(env, "a bounded vector of continuous actions")
    return Bounded(spec.space.low.float(), spec.space.high.float(), spec.shape)

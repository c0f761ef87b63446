"""Environments by name, in the one form that the recipes' networks read."""

from __future__ import annotations

import functools
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.wrappers import DtypeObservation, FlattenObservation

from rlrs.data import Bounded, Categorical
from rlrs.envs import (
    CatFrames,
    CatTensors,
    Compose,
    DMControlEnv,
    DoubleToFloat,
    EnvBase,
    GrayScale,
    GymEnv,
    GymWrapper,
    Resize,
    SerialEnv,
    ToTensorImage,
    TransformedEnv,
)
from rlrs.envs.libs.gym import InTurn
from rlrs.recipes._divergence import DivergedError, FiniteSteps
from rlrs.recipes._settings import MOST_COPIES, SettingsError

#: The frames in an observation of images.
STACKED_FRAMES = 4


def _gymnasium(name: str, finite: bool) -> gymnasium.Env:
    env = gymnasium.make(name)
    space = env.observation_space
    if not space.is_np_flattenable:
        raise SettingsError(f"The observations of {name!r} do not fit in a vector, which the recipes need.")
    is_image = isinstance(space, Box) and space.dtype == np.uint8 and space.shape[2:] == (3,)
    if not (is_image or (isinstance(space, Box) and len(space.shape) == 1)):
        env = FlattenObservation(env)
    if not (is_image or env.observation_space.dtype == np.float32):
        env = DtypeObservation(env, np.float32)
    return FiniteSteps(env, name) if finite else env


def _dm_control(name: str) -> EnvBase:
    domain, _, task = name.removeprefix("dm_control/").partition("-")
    env = DMControlEnv(domain, task)
    joined = CatTensors(list(env.observation_spec.keys()), "observation")
    return TransformedEnv(env, Compose(joined, DoubleToFloat(in_keys_inv=["action"])))


def _simulator(name: str, copies: int, finite: bool) -> EnvBase:
    if name.startswith("dm_control/"):
        return SerialEnv(copies, functools.partial(_dm_control, name)) if copies else _dm_control(name)
    if name.startswith("ALE/"):
        return GymEnv(name, num_envs=copies, frame_skip=4, categorical_action_encoding=True)
    make = functools.partial(_gymnasium, name, finite)
    return GymWrapper(InTurn(make, copies) if copies else make(), True)


def make_env(name: str, copies: int = 0, *, finite: bool = False) -> EnvBase:
    """The environment, or a batch of ``copies``. Discrete actions are indices.

    It gives a float32 vector as ``"observation"``; or, if its observations are images, the last four as
    ``"pixels"``: uint8 ``[4, 84, 84]``, in grey. Atari games repeat each action four times. With
    ``finite``, a Gymnasium reward or observation that is NaN or infinite raises ``DivergedError``.

    >>> make_env("FrozenLake-v1", 2).reset()["observation"].shape
    torch.Size([2, 16])
    """
    if not 0 <= copies <= MOST_COPIES:
        raise SettingsError(f"copies must be 0 or more, and at most {MOST_COPIES}, but got {copies}.")
    try:
        env = _simulator(name, copies, finite)
    except DivergedError:
        raise
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise SettingsError(f"Cannot make the environment {name!r}: {reason}") from error
    if "pixels" in env.observation_spec:
        grey = ToTensorImage(from_int=False, dtype=torch.uint8), GrayScale()
        env = TransformedEnv(env, Compose(*grey, Resize(84), CatFrames(STACKED_FRAMES, dim=-3)))
    return env


def observation_size(env: EnvBase) -> int:
    """The length of an observation. Raises ``SettingsError`` for images."""
    if "observation" not in env.observation_spec:
        raise SettingsError("This environment's observations are images, and only dqn takes those.")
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

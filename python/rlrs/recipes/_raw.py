"""A simulator's own observations and actions, as tensors that are checked against its spaces."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Env
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from torch import Tensor

from rlrs._torch import assert_in_graph
from rlrs.recipes._environments import make_env, simulator
from rlrs.recipes._settings import EnvSettings, SettingsError

ARRAYS = (Box, Discrete, MultiBinary, MultiDiscrete)


class _Repeats:
    """A dm_control environment that repeats each action, and sums the rewards."""

    def __init__(self, env: Any, repeats: int) -> None:
        self._env, self._repeats = env, repeats

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)

    def step(self, action: Any) -> Any:
        step = self._env.step(action)
        for _ in range(self._repeats - 1):
            if not step.mid():
                break
            following = self._env.step(action)
            step = following._replace(reward=step.reward + following.reward)
        return step


def simulator_of(settings: EnvSettings) -> Any:
    """Gymnasium's environment, or dm_control's."""
    if settings.env.startswith("dm_control/"):
        wrapped: Any = make_env(settings)
        env, repeats = wrapped.base_env._env, wrapped.base_env.frame_skip
        return _Repeats(env, repeats) if repeats > 1 else env
    return simulator(settings)


def spaces_of(settings: EnvSettings) -> tuple[Space, Space]:
    """The simulator's observation and action spaces. dm_control's entries are joined in sorted order."""
    with contextlib.closing(simulator_of(settings)) as env:
        if isinstance(env, Env):
            return env.observation_space, env.action_space
        entries, action = sorted(env.observation_spec().items()), env.action_spec()
    observations = Dict([(key, Box(-np.inf, np.inf, spec.shape, np.float64)) for key, spec in entries])
    low, high = (np.broadcast_to(bound, action.shape) for bound in (action.minimum, action.maximum))
    return observations, Box(low, high, dtype=action.dtype)


def map_arrays(
    function: Callable[[Any, Any, str], Any], space: Space, value: Any, name: str = "observation"
) -> Any:
    """``function(space, value, name)`` of each array in ``value``, arranged as ``space`` is."""
    if isinstance(space, ARRAYS):
        return function(space, value, name)
    if isinstance(space, Dict):
        if not (isinstance(value, Mapping) and set(value.keys()) == set(space.keys())):
            got = f"the keys {list(value.keys())}" if isinstance(value, Mapping) else reprlib.repr(value)
            raise ValueError(f"{name} must be a dict with the keys {list(space.keys())}, but got {got}.")
        return {
            key: map_arrays(function, part, value[key], f"{name}[{key!r}]") for key, part in space.items()
        }
    if isinstance(space, Tuple):
        is_sequence = isinstance(value, (tuple, list)) or np.ndim(value) > 0
        if not (is_sequence and len(value) == len(space)):
            raise ValueError(f"{name} must be a tuple of {len(space)}, but got {reprlib.repr(value)}.")
        return tuple(map_arrays(function, part, value[i], f"{name}[{i}]") for i, part in enumerate(space))
    raise SettingsError(
        f"{name} is a {type(space).__name__} space, but a policy to deploy takes only numbers."
    )


def _choices(space: Any) -> tuple[Any, Any] | None:
    """The least and the most of a space of choices."""
    if isinstance(space, Box):
        return None
    if isinstance(space, MultiBinary):
        return np.int64(0), np.int64(1)
    return space.start, space.start + ((space.n if isinstance(space, Discrete) else space.nvec) - 1)


def as_row(space: Any, value: Any, name: str) -> Tensor:
    """A batch of one, in the space's dtype. The bounds of a Box are not enforced: simulators exceed them."""
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except ValueError:  # It is ragged.
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        hint = " Gymnasium's reset returns (observation, info)." if isinstance(value, tuple) else ""
        raise ValueError(
            f"{name} must be numbers of shape {space.shape}, but got {reprlib.repr(value)}.{hint}"
        )
    if array.shape != space.shape:
        hint = " Pass one at a time." if array.ndim and array.shape[1:] == space.shape else ""
        raise ValueError(f"{name} must have shape {space.shape}, but got {array.shape}.{hint}")
    if array.dtype.kind == "f" and space.dtype == np.uint8 and array.ndim > 1:
        raise ValueError(
            f"{name} must be bytes from 0 to 255, as the simulator's are, but got {array.dtype}."
        )
    # An image that is read as a vector does not reach ``refuse_bytes``.
    is_bytes = array.dtype == np.uint8 and array.ndim > 1 and isinstance(space, Box)
    if is_bytes and array.max() > space.high.max():
        raise ValueError(f"{name} must be at most {space.high.max()}, but got bytes up to {array.max()}.")
    with np.errstate(all="ignore"):
        row = np.array(array[None], space.dtype, order="C")
        if not np.isfinite(array.astype(np.float32)).all():
            raise ValueError(f"{name} must be finite in float32, but got {reprlib.repr(value)}.")
    if space.dtype.kind != "f" and (row != array).any():
        raise ValueError(
            f"{name} must be whole numbers that fit {space.dtype}, but got {reprlib.repr(value)}."
        )
    if (span := _choices(space)) and ((row < span[0]) | (row > span[1])).any():
        raise ValueError(f"{name} must be from {span[0]} to {span[1]}, but got {reprlib.repr(value)}.")
    return torch.from_numpy(row)


def refuse_bytes(camera: Any, observation: Any) -> None:
    """Shades from 0 to 255, in whatever dtype, would all be clipped to white in an image from 0 to 1."""
    if (high := camera.space.high.max().item()) >= 255:
        return
    image, name = camera.of(observation).float(), "".join(f"[{key!r}]" for key in camera.path)
    fits = (image <= high).all() | (image % 1 != 0).any()
    message = f"observation{name} must be at most {high}, but got whole numbers above that. Scale them."
    if torch.compiler.is_exporting():
        assert_in_graph(fits, message)
    elif not fits:
        raise ValueError(message)


def checked_in_graph(space: Any, batch: Tensor, name: str) -> Tensor:
    """The checks of ``as_row`` for an exported file, which checks shapes and structure by itself."""
    batch = batch.to(batch.dtype)  # torch.export records a check of the dtype here.
    if batch.is_floating_point():
        assert_in_graph(batch.float().isfinite().all(), f"{name} must be finite.")
    elif span := _choices(space):
        least, most = (torch.tensor(each.tolist()) for each in span)
        assert_in_graph(
            ((batch >= least) & (batch <= most)).all(), f"{name} must be from {span[0]} to {span[1]}."
        )
    return batch.clone(memory_format=torch.contiguous_format)


def as_action(space: Any, batch: Tensor) -> Tensor:
    """The policy's actions in the space's shape and dtype. Choices count from the space's start."""
    batch = batch.reshape(batch.shape[0], *space.shape)
    if isinstance(space, (Discrete, MultiDiscrete)):
        batch = batch + torch.tensor(space.start.tolist())
    return batch.to(torch.from_numpy(np.zeros(0, space.dtype)).dtype)

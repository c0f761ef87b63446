"""From a simulator's observation to a policy's inputs: in training, and in torch alone for an export."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlrs.envs import GrayScale, Resize
from rlrs.recipes._divergence import DivergedError
from rlrs.recipes._settings import SettingsError

#: The frames in an observation of images.
STACKED_FRAMES = 4
SIDE = 84
GOALS = ("achieved_goal", "desired_goal")
# Other numbers than bytes from 0 to 255 are a picture from this height and width: with channels, and without.
_LEAST_SIDES = 8, 32
_MOST_PLANES = 16


@dataclasses.dataclass(frozen=True)
class _Part:
    """An entry of an observation, and the keys and indices that lead to it."""

    path: tuple[Any, ...]
    space: Any

    def of(self, observation: Any) -> Any:
        return functools.reduce(operator.getitem, self.path, observation)


def _parts(space: Any, path: tuple[Any, ...] = ()) -> Iterator[_Part]:
    """In the order in which Gymnasium flattens them."""
    if not isinstance(space, (spaces.Dict, spaces.Tuple)):
        yield _Part(path, space)
        return
    for name, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        yield from _parts(inner, (*path, name))


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and (shape[-1] == 3 or shape[-1] < shape[-3] >= _LEAST_SIDES[0] > shape[-1] / 2)


def _planar(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape as ``[..., channels, height, width]``."""
    if _has_channels_last(shape) or (len(shape) > 2 and shape[-1] == 1):
        return (*shape[:-3], shape[-1], *shape[-3:-1])
    return shape if len(shape) > 2 else (1, *shape)


def _planes(shape: tuple[int, ...]) -> int:
    *stacked, channels, _, _ = _planar(shape)
    return math.prod(stacked) * (1 if channels == 3 else channels)


def _is_image(space: Any) -> bool:
    if not (isinstance(space, spaces.Box) and 2 <= len(space.shape) <= 4):
        return False
    is_bytes = _is_rgb(space) or (space.dtype == np.uint8 and space.high.max() == 255)
    if not (is_bytes or min(_planar(space.shape)[-2:]) >= _LEAST_SIDES[len(space.shape) == 2]):
        return False
    if space.is_bounded() and space.low.min() < space.high.max() and _planes(space.shape) <= _MOST_PLANES:
        return True
    warnings.warn(
        f"An observation of shape {list(space.shape)} is flattened. To be read as an image, it needs finite "
        f"bounds and at most {_MOST_PLANES} channels.",
        stacklevel=1,
    )
    return False


def _is_rgb(space: Any) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.shape[2:] == (3,)


def _is_convolved(part: _Part, flat: bool | None) -> bool:
    if flat or not _is_image(part.space):
        return False
    if flat is None and (part.path or not _is_rgb(part.space)):
        warnings.warn(
            f"An image of shape {list(part.space.shape)} is flattened, as in the first release. For a new "
            "run with convolutions, give the settings flat_images=False. True keeps it flat.",
            stacklevel=1,
        )
        return False
    return True


def has_flat_images(space: gymnasium.Space) -> bool:
    """Whether it has images that the first release flattened."""
    return not _is_rgb(space) and any(_is_image(part.space) for part in _parts(space))


def _flattened(space: Any, value: Tensor) -> Tensor:
    """``gymnasium.spaces.flatten`` as float32, for any leading dimensions."""
    if not isinstance(space, (spaces.Box, spaces.MultiBinary, spaces.Discrete, spaces.MultiDiscrete)):
        raise SettingsError(f"Observations of {space} cannot be given as tensors.")
    shape = space.shape or ()
    flat = value.reshape(*value.shape[: value.ndim - len(shape)], math.prod(shape))
    if isinstance(space, (spaces.Box, spaces.MultiBinary)):
        return flat.float()
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    choices = enumerate(zip(np.ravel(space.start).tolist(), counts, strict=True))
    hot = [flat[..., i, None] == torch.arange(low, low + n, device=flat.device) for i, (low, n) in choices]
    return torch.cat(hot, -1).float()


class Inputs(nn.Module):
    """One step's entries for a policy, from tensors that are nested as ``space`` is, with any batch size.

    Each image in colour, and each channel of any other, becomes uint8 ``[1, 84, 84]`` in grey, under a key of
    ``images``: "pixels", "pixels_2" and so on. A policy reads the last ``STACKED_FRAMES`` of each. All else
    is flattened as by Gymnasium into the float32 "observation"; with ``goals``, except for the two goals.
    With ``flat`` the images are too; and with None, all but an observation that is one RGB image.
    """

    def __init__(self, space: gymnasium.Space, goals: bool = False, flat: bool | None = False) -> None:
        super().__init__()
        self.cameras: list[_Part] = []
        self.vectors: dict[str, list[_Part]] = {}
        for part in _parts(space):
            if goals and part.path[0] in GOALS:
                self.vectors[part.path[0]] = [part]
            elif _is_convolved(part, flat):
                self.cameras.append(part)
            else:
                self.vectors.setdefault("observation", []).append(part)
        count = sum(_planes(part.space.shape) for part in self.cameras)
        self.images = [f"pixels_{index + 1}" if index else "pixels" for index in range(count)]
        self._grey, self._resize = GrayScale()._apply_transform, Resize(SIDE)._apply_transform

    def frames(self, cameras: list[Tensor]) -> dict[str, Tensor]:
        """The entries of ``images``, from the value of each of ``self.cameras``."""
        planes: list[Tensor] = []
        for part, image in zip(self.cameras, cameras, strict=True):
            shape, low, high = part.space.shape, float(part.space.low.min()), float(part.space.high.max())
            batch = image.shape[: image.ndim - len(shape)]
            if (low, high) != (0, 255) or image.is_floating_point():
                image = ((image.float() - low) * (255 / (high - low))).round().clamp(0, 255)
            if len(shape) > 2 and _planar(shape) != shape:
                image = image.movedim(-1, -3)
            image = image.to(torch.uint8).contiguous().reshape(*batch, *_planar(shape))
            grey = self._grey(image) if image.shape[-3] == 3 else image
            planes += self._resize(grey.flatten(len(batch), -3)).split(1, -3)
        return dict(zip(self.images, planes, strict=True))

    def forward(self, observation: Any) -> dict[str, Tensor]:
        vectors = {
            key: torch.cat([_flattened(part.space, part.of(observation)) for part in parts], -1)
            for key, parts in self.vectors.items()
        }
        return vectors | self.frames([part.of(observation) for part in self.cameras])


class AsInputs(gymnasium.ObservationWrapper):
    """Observes what ``inputs`` gives, as arrays."""

    def __init__(self, env: gymnasium.Env, inputs: Inputs) -> None:
        super().__init__(env)
        self._inputs = inputs
        entries: dict[str, Any] = {}
        for key, parts in inputs.vectors.items():
            size = sum(spaces.flatdim(part.space) for part in parts)
            entries[key] = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        entries |= {key: spaces.Box(0, 255, (1, SIDE, SIDE), np.uint8) for key in inputs.images}
        self.observation_space = spaces.Dict(entries)

    def observation(self, observation: Any) -> dict[str, np.ndarray]:
        found = {}
        for key, parts in self._inputs.vectors.items():
            flat: list[Any] = [spaces.flatten(part.space, part.of(observation)) for part in parts]
            found[key] = np.concatenate(flat, dtype=np.float32)
        cameras = [torch.from_numpy(np.array(part.of(observation))) for part in self._inputs.cameras]
        # As bytes, such a number would pass for a shade.
        if not all(each.isfinite().all() for each in cameras if each.is_floating_point()):
            raise DivergedError("The environment gave an image with NaN or infinity. Correct it.")
        return found | {key: frame.numpy() for key, frame in self._inputs.frames(cameras).items()}

"""Random actions that an action mask allows."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlrs.data.tensor_specs import Binary, Categorical, MultiCategorical, MultiOneHot, OneHot
from rlrs.envs._frames import Key, is_group, path, sibling, to_array
from rlrs.envs._specs import EnvSpecs, leaf_specs

MASK = "action_mask"
Path = tuple[str, ...]


def mask_parts(mask: Any, where: Path = (MASK,)) -> dict[Path, Any]:
    """The arrays of a mask by path. Gymnasium gives one for each choice, in tuples and dicts."""
    if isinstance(mask, Mapping) or is_group(mask):
        named = list(mask.items())
    elif isinstance(mask, (tuple, list)) and not all(map(np.isscalar, mask)):
        named = list(enumerate(mask))
    else:
        return {} if mask is None else {where: mask}
    return {key: part for name, each in named for key, part in mask_parts(each, (*where, str(name))).items()}


def stack_masks(each: list[dict[Path, Any]]) -> dict[Path, Any]:
    """The masks of a batch, from those of its environments. One that gives none allows everything."""
    each = [{key: to_array(x) if isinstance(x, Tensor) else x for key, x in parts.items()} for parts in each]
    like = {key: part for parts in each for key, part in parts.items()}
    return {
        key: np.stack([parts.get(key, np.ones_like(part)) for parts in each]) for key, part in like.items()
    }


def _place_of(action: Key) -> Path:
    own = tuple(MASK if name == "action" else name for name in path(action))
    return own if MASK in own else (MASK, *own)


def with_masks(parts: Mapping[Path, Any], by_action: Mapping[Key, Tensor]) -> dict[Path, Any]:
    """``parts``, in which these actions have these masks instead."""
    own = {_place_of(key): mask for key, mask in by_action.items()}
    return {key: part for key, part in parts.items() if all(key[: len(at)] != at for at in own)} | own


def _counts(spec: Any, ndim: int) -> list[int]:
    """The number of options of each of one environment's choices."""
    if isinstance(spec, MultiCategorical):
        return [box.n for box in np.array(spec.space)[(0,) * ndim + (...,)].flat]
    if isinstance(spec, Categorical):
        return [spec.space.n] * spec.shape[ndim:].numel()
    return (spec.nvec if isinstance(spec, MultiOneHot) else [spec.n]) * spec.shape[ndim:-1].numel()


def _pick(allowed: Tensor) -> Tensor:
    """A true index of the last dimension, uniformly. With none it is the first, as in Gymnasium."""
    return torch.where(allowed, torch.rand(allowed.shape, device=allowed.device), -1).argmax(-1)


def _draw(spec: Any, mask: Tensor, ndim: int) -> Tensor | None:
    """An action from ``mask``, which is ``[*batch, options]``. None if it is no mask for ``spec``."""
    counts, batch, width = _counts(spec, ndim), mask.shape[:-1], mask.shape[-1]
    shape = batch + spec.shape[ndim:]
    if isinstance(spec, Binary) and width == len(counts):  # Gymnasium's rule: 0 and 1 are fixed, 2 is free.
        if mask.dtype is torch.bool:  # It says which may be set.
            return (torch.randint(2, mask.shape, device=mask.device) * mask).reshape(shape)
        return torch.where(mask == 2, torch.randint(2, mask.shape, device=mask.device), mask).reshape(shape)
    if spec._mask_key is not None:  # ``ActionMask`` keeps it, and the spec's may be another step's.
        mask = mask != 0
    allowed = mask == 1
    if mask.dtype is not torch.bool and not (allowed | (mask == 0)).all():
        return None
    if width == sum(counts) or set(counts) == {width}:
        allowed = allowed.tile(sum(counts) // width)
        if spec.mask is not None and spec._mask_key is None:
            allowed = allowed & spec.mask.reshape(*spec.shape[:ndim], -1).to(mask.device)
        indices = [_pick(part) for part in allowed.split(counts, -1)]
    elif width == math.prod(counts):  # One option for each combination.
        indices = list(torch.unravel_index(_pick(allowed), counts))
    else:
        return None
    if isinstance(spec, (OneHot, MultiOneHot)):
        return torch.cat(list(map(torch.nn.functional.one_hot, indices, counts)), -1).reshape(shape)
    return torch.stack(indices, -1).reshape(shape)


def _under(parts: Mapping[Path, Any], where: Path) -> list[Any]:
    """The parts at or below ``where``, with a tuple's in their order."""
    keys = [key for key in parts if key[: len(where)] == where]
    return [parts[key] for key in sorted(keys, key=lambda key: [(len(name), name) for name in key])]


class ActionMasks:
    """Finds the masks of an environment's discrete actions: in a step, or else in the simulator.

    Args:
        env: The environment.
        named: For some actions, the key of the mask, where a policy has its own name for it.
        compute: If a step lacks those masks until the policy has run, a function that runs it on a copy.
    """

    def __init__(
        self,
        env: EnvSpecs,
        named: Mapping[Key, Key] | None = None,
        compute: Callable[[Any], Any] | None = None,
    ) -> None:
        self._env = weakref.proxy(env)  # The environment keeps this, and ends its workers when it is dropped.
        self._compute = compute
        kinds = (Categorical, OneHot, MultiCategorical, MultiOneHot)
        self._specs = {
            key: spec for key, spec in leaf_specs(env, "action").items() if isinstance(spec, kinds)
        }
        self._places: dict[Key, list[Path]] = {}
        named = named or {}
        for key, spec in self._specs.items():
            places = [_place_of(key)] if spec._mask_key is None else [path(spec._mask_key), _place_of(key)]
            if len(self._specs) == 1:
                places += [path(sibling(key, MASK)), (MASK,)]
            self._places[key] = list(dict.fromkeys([path(named[key])] if key in named else places))

    def exist(self, keys: Any) -> bool:
        """Whether a step with these ``keys`` has a mask."""
        if not self._specs:
            return False
        if self._compute is not None:
            return True
        known = dict.fromkeys(map(path, keys)) | (self._env._latest_masks() or {})
        return any(_under(known, place) for places in self._places.values() for place in places)

    def _find(self, step: Any, places: list[Path]) -> tuple[list[Any], torch.Size]:
        for place in places if step is not None else ():
            if (mask := step.get(place, None)) is not None:
                return _under(mask_parts(mask, place), place), step.batch_size
        latest = self._env._latest_masks()
        found = (_under(latest, place) for place in places) if latest else ()
        return next(filter(None, found), []), self._env.batch_size

    def draw(self, step: Any) -> dict[Key, Tensor]:
        """An allowed value for each action that has a mask. ``step`` is a TensorDict, or None."""
        actions, step = {}, step if self._compute is None else self._compute(step)
        for key, spec in self._specs.items():
            parts, batch = self._find(step, self._places[key])
            if not parts or any(isinstance(part, str) for part in parts):
                continue
            tensors = (part if isinstance(part, Tensor) else torch.tensor(np.array(part)) for part in parts)
            mask = torch.cat([part.reshape(*batch, -1) for part in tensors], -1)
            action = _draw(spec, mask, self._env.ndim)
            if action is None:
                warnings.warn(
                    f"Random actions ignore the mask of {key!r}. It has {mask.shape[-1]} entries, and "
                    f"needs a 0 or a 1 for each of {_counts(spec, self._env.ndim)} options.",
                    stacklevel=1,
                )
            else:
                actions[key] = action.to(spec.device, spec.dtype)
        return actions

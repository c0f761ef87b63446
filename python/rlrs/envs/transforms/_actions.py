"""Transforms that forbid actions, and that repeat them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlrs._arguments import positive
from rlrs.data.tensor_specs._choices import Choice
from rlrs.envs._frames import Key, choose, is_group, widen
from rlrs.envs._masks import mask_parts
from rlrs.envs._steppable import episode_ends
from rlrs.envs.transforms._arrays import reset_mask
from rlrs.envs.transforms._episodes import _EpisodeTransform


class ActionMask(_EpisodeTransform, arrays=True):
    """Keeps the environment's action spec masked by an observation, so that ``spec.rand()`` obeys it.

    Args:
        action_key: A discrete action.
        mask_key: The observation: 1 for each allowed option, with those of several choices end to end.
            Where it allows nothing, as at an episode's end, the spec allows the first option.
    """

    _mask: Tensor | None = None

    def __init__(self, action_key: Key = "action", mask_key: Key = "action_mask") -> None:
        for name, key in (("action_key", action_key), ("mask_key", mask_key)):
            if not isinstance(key, (str, tuple)):
                raise ValueError(f"{name} must be a string or a tuple of strings, but got {key!r}.")
        super().__init__([action_key, mask_key], [])

    @property
    def action_spec(self) -> Any:
        """The spec that is masked."""
        self._env()
        spec = self.container.full_action_spec[self.in_keys[0]]
        if not isinstance(spec, Choice):
            raise ValueError(
                f"ActionMask needs a Categorical, OneHot, MultiCategorical or MultiOneHot spec, but "
                f"{self.in_keys[0]!r} has {spec}."
            )
        return spec

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_mask": None}  # A clone must not write into this one's.

    def _latest_masks(self) -> dict[Key, Tensor | None]:
        return {self.in_keys[0]: self._mask}

    def _read(self, data: Any, spec: Any) -> Tensor:
        given, shape = self._entry(data, self.in_keys[1]), spec._mask_shape()
        if is_group(given):
            given = torch.cat(list(mask_parts(given).values()), -1)
        mask = torch.from_numpy(given != 0) if type(given) is np.ndarray else given != 0
        if mask.numel() not in (shape[-1], np.prod(shape)):
            raise ValueError(
                f"{self.in_keys[1]!r} has shape {list(mask.shape)}, but the options of {self.in_keys[0]!r} "
                f"need {list(shape)}."
            )
        mask = mask.reshape(-1 if mask.numel() == shape[-1] else shape).to(spec.device).expand(shape)
        parts = mask.split(spec._counts(), -1)
        filled = [(part[..., :1] | ~part.any(-1, keepdim=True), part[..., 1:]) for part in parts]
        return torch.cat([piece for pair in filled for piece in pair], -1)

    def _update(self, data: Any, among: Tensor | None) -> Any:
        spec = self.action_spec
        mask = self._read(data, spec)
        if among is not None and self._mask is not None:
            mask = torch.where(widen(among, mask.ndim).to(mask.device), mask, self._mask.to(mask.device))
        if self._mask is None or (self._mask.shape, self._mask.device) != (mask.shape, mask.device):
            with torch.inference_mode(False):
                self._mask = torch.empty_like(mask)
        # In place, so that a captured policy follows it, and so does one that holds an earlier spec.
        spec.mask = self._mask.copy_(mask)
        return data

    def _call(self, next_tensordict: Any) -> Any:
        return self._update(next_tensordict, None)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._update(tensordict_reset, reset_mask(tensordict, self.parent))


class FrameSkipTransform(_EpisodeTransform):
    """Takes each action ``frame_skip`` times, or until the episode ends, and sums the rewards.

    The transforms before it see every frame, and those after it only the last.
    """

    def __init__(self, frame_skip: int = 1) -> None:
        super().__init__()
        self.frame_skip = positive("frame_skip", frame_skip)

    def _inv_call(self, tensordict: Any) -> Any:
        # What ``_step`` is given has also been through the inverses of the transforms before this one.
        self.__dict__["_given"] = tensordict.copy()
        return tensordict

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        env, now = self._env(), self.__dict__.pop("_given", tensordict)
        actions, wanted = now.select(*env.action_keys), now.get("_step", None)
        for _ in range(self.frame_skip - 1):
            running = ~episode_ends(env, next_tensordict)
            running = running if wanted is None else running & wanted
            is_read = running.is_cpu or running.numel() == 1  # A batch on a device is not waited for.
            if is_read and not running.any():
                break
            so_far = next_tensordict.clone()  # An environment may hand out its own state.
            now = env.step_mdp(now.copy().set("next", so_far)).update(actions)
            is_partial = not (is_read and running.all())
            next_tensordict = env.step(now.set("_step", running) if is_partial else now).pop("next")
            for key in env.reward_keys:
                next_tensordict.set(key, so_far.get(key) + next_tensordict.get(key))
            if is_partial:
                next_tensordict = choose(running, next_tensordict, so_far)
        return next_tensordict

    def extra_repr(self) -> str:
        return f"frame_skip={self.frame_skip}"

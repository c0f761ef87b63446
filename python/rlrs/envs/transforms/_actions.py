"""Transforms that forbid actions, and that repeat them."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from rlrs._arguments import positive
from rlrs.data.tensor_specs import Composite
from rlrs.data.tensor_specs._choices import Choice, unmasked
from rlrs.envs._frames import Key, choose, widen
from rlrs.envs._steppable import episode_ends
from rlrs.envs.transforms._arrays import reset_mask
from rlrs.envs.transforms._episodes import _EpisodeTransform


class ActionMask(_EpisodeTransform, arrays=True):
    """Keeps the environment's action spec masked by an observation, so that ``spec.rand()`` obeys it.

    Modules that are given that spec, or any copy, read the mask from their input. A forbidden action warns.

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

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        if isinstance(spec := action_spec.get(self.in_keys[0], None), Choice):
            spec._mask_key = self.in_keys[1]
        return action_spec

    def _inv_call(self, tensordict: Any) -> Any:
        action = tensordict.get(self.in_keys[0], None)
        if action is not None and self._mask is not None and self._mask.is_cpu:  # No device is waited for.
            self._check(torch.as_tensor(action), self._mask, tensordict.get("_step", None))
        return tensordict

    def _check(self, action: Tensor, mask: Tensor, running: Any) -> None:
        spec = self.action_spec
        if action.numel() != spec.shape.numel():  # The environment says what is wrong with it.
            return
        counts = spec._counts()
        chosen = spec.to_categorical(action.cpu().reshape(spec.shape)).reshape(*mask.shape[:-1], len(counts))
        pairs = zip(chosen.unbind(-1), mask.split(counts, -1), strict=True)
        allowed = torch.stack([unmasked(index, part) for index, part in pairs], -1)
        if not (allowed if running is None else allowed[torch.as_tensor(running)]).all():
            warnings.warn(
                f"The policy chose an {self.in_keys[0]!r} that {self.in_keys[1]!r} forbids. Give its modules "
                "the mask, as with action_mask_key or MaskedCategorical.",
                stacklevel=1,
            )

    def _update(self, data: Any, among: Tensor | None) -> Any:
        spec, key = self.action_spec, self.in_keys[1]
        mask = spec._observed_mask(self._entry(data, key), key)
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

"""Single steps and resets, on TensorDicts or frames: the part of an environment that a rollout runs."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection

from rlrs._arguments import require_defaults
from rlrs._transfer import CPU
from rlrs._utils import seed_generator
from rlrs.data.tensor_specs import TensorSpec
from rlrs.envs._casts import wrong_shape
from rlrs.envs._frames import (
    Frame,
    Key,
    any_flag_set,
    choose_some,
    is_dense,
    leaves,
    moved,
    path,
    sibling,
    to_array,
    to_frame,
    to_tensordict,
    widen,
)
from rlrs.envs._groups import write
from rlrs.envs._masks import ActionMasks
from rlrs.envs._overrides import MayTakeArrays, overrides
from rlrs.envs._policy_state import check_primed, forget
from rlrs.envs._specs import EnvSpecs, leaf_specs
from rlrs.envs.utils import step_mdp

NUMPY_DTYPES = {torch.from_numpy(np.empty(0, code)).dtype for code in (*"?bBhHiIefd", "i8", "u8")}
ENDED_AT_RESET = "The episode has ended at its reset. If that is meant, pass allow_done_after_reset=True."


def fits_numpy(spec: Any) -> bool:
    """Whether the values of a leaf spec are tensors of one shape that NumPy can view."""
    return (
        isinstance(spec, TensorSpec)
        and spec.dtype in NUMPY_DTYPES
        and spec.device.type == "cpu"
        and all(size >= 0 for size in spec.shape)
    )


def episode_ends(env: EnvSpecs, tensordict: TensorDictBase) -> torch.Tensor:
    """For each environment, whether the root of ``tensordict`` says that its episode has ended."""
    ended = any_flag_set(tensordict, [sibling(key, "done") for key in env.reset_keys])
    if ended is None:
        return torch.zeros(tensordict.batch_size, dtype=torch.bool, device=tensordict.device)
    return ended


class Steppable(EnvSpecs, metaclass=abc.ABCMeta):
    """The part of ``EnvBase`` that steps and resets."""

    _batch_locked = True
    _allow_done_after_reset = False
    _supports_set_state = False
    run_type_checks = False
    resets_by_mask = False
    is_closed = False

    def __init__(
        self,
        *,
        device: Any = None,
        batch_size: Any = None,
        run_type_checks: bool = False,
        allow_done_after_reset: bool = False,
        spec_locked: bool = True,
        auto_reset: bool = False,
    ) -> None:
        require_defaults(type(self).__name__, auto_reset=(auto_reset, False))
        super().__init__()
        if device is not None:
            self.device = device
        if batch_size is not None:
            self.batch_size = batch_size
        self.run_type_checks = run_type_checks
        self._allow_done_after_reset = allow_done_after_reset

    @abc.abstractmethod
    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        """The first observations. If there is a ``"_reset"``, only the environments it marks start again."""

    @abc.abstractmethod
    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The observations, reward and end flags that follow the action in ``tensordict``."""

    @abc.abstractmethod
    def _set_seed(self, seed: int | None) -> Any:
        """Seed the environment's random numbers."""

    def _has_arrays(self) -> bool:
        """Whether steps can be taken on frames instead, with the same results: see ``ArrayEnv``."""
        return False

    def _ask_simulators(self, function: Callable[[Any], Any]) -> Any:
        """``function`` of the environment beneath any transforms. A batch gives a list of its members'."""
        return function(self)

    def _lasting_input_spec(self) -> Any:
        """``input_spec``, for another environment to copy: without masks that hold for this step only."""
        return self.input_spec

    def _action_masks(self) -> ActionMasks:
        return self._derived_value("action_masks", lambda: ActionMasks(self))

    @property
    def batch_locked(self) -> bool:
        """Whether inputs must have exactly the environment's batch size."""
        return self._batch_locked

    @batch_locked.setter
    def batch_locked(self, locked: bool) -> None:
        self.__dict__["_batch_locked"] = locked

    def _check_given(self, tensordict: TensorDictBase) -> None:
        if not is_tensor_collection(tensordict):
            raise TypeError(f"An environment takes a TensorDict, but got {type(tensordict).__name__}.")
        if self.batch_locked and tensordict.batch_size != self.batch_size:
            raise RuntimeError(
                f"The TensorDict has batch size {list(tensordict.batch_size)}, but the environment has "
                f"{list(self.batch_size)}."
            )

    def _check_returned(self, method: str, given: Any, out: Any) -> TensorDictBase:
        if not is_tensor_collection(out) or (out is given and method == "_reset"):
            got = "its input" if out is given else type(out).__name__
            raise RuntimeError(
                f"{type(self).__name__}.{method} must return a new TensorDict, but returned {got}."
            )
        device = self._device
        if device is not None and out.device != device and (device.type != "cpu" or out.device is not None):
            out = moved(out, device)
        return self._complete_done(out.copy() if out is given else out)

    def _fit_to_spec(self, out: TensorDictBase, key: Key, spec: Any) -> torch.Tensor | None:
        """Give a reward or flag the shape of its spec, which an environment may leave a dimension off."""
        value = out.get(key, None)
        if is_dense(value):
            shape = out.batch_size[: out.ndim - self.ndim] + spec.shape
            if value.shape != shape:
                if value.numel() != shape.numel():
                    raise RuntimeError(wrong_shape(key, value.shape, shape))
                value = value.reshape(shape)
                out.set(key, value)
        return value

    def _complete_done(self, out: TensorDictBase) -> TensorDictBase:
        """Fill in the end flags that the spec has and ``out`` lacks."""
        specs = self._derived_value("done_leaves", lambda: leaf_specs(self, "done"))
        flags = {key: self._fit_to_spec(out, key, specs[key]) for key in specs}
        for key in flags:
            if flags[key] is not None:
                continue
            near = [sibling(key, name) for name in ("done", "terminated", "truncated")]
            done, terminated, truncated = [flags.get(each, out.get(each, None)) for each in near]
            name = path(key)[-1]
            value = specs[key].zero(out.batch_size[: out.ndim - self.ndim])
            if name == "done":
                for flag in (terminated, truncated):
                    value = value if flag is None else value | flag.reshape(value.shape)
            elif name == "terminated" and done is not None:
                if truncated is not None:
                    raise RuntimeError(
                        'The environment returned "done" and "truncated", which do not tell whether the '
                        'episode terminated too. Return "terminated" as well.'
                    )
                value = done.clone()
            out.set(key, value)
        return out

    def _complete_step(self, given: TensorDictBase, out: Any) -> TensorDictBase:
        out = self._check_returned("_step", given, out)
        for key, spec in self._derived_value("reward_leaves", lambda: leaf_specs(self, "reward")).items():
            if spec is not None:
                self._fit_to_spec(out, key, spec)
        if self.run_type_checks:
            for key, spec in leaf_specs(self, "observation", "reward", "done").items():
                if (dtype := out.get(key).dtype) != spec.dtype:
                    raise TypeError(f"{key!r} has dtype {dtype}, but its spec says {spec.dtype}.")
        return out

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Take the action in ``tensordict``, write the outcome under its ``"next"``, and return it."""
        self._check_given(tensordict)
        preset = tensordict.get("next", None)
        after = self._complete_step(tensordict, self._step(tensordict))
        if preset is not None:
            after = self._with_policy_state(tensordict, preset, after)
        tensordict.set("next", after)
        return tensordict

    def _with_policy_state(self, step: TensorDictBase, preset: Any, after: TensorDictBase) -> TensorDictBase:
        """What the environment returned has precedence over what the policy wrote, but for primed entries."""
        joined, known = preset.copy().update(after), self._derived_value("leaves", lambda: leaf_specs(self))
        for key in self._primed_keys():
            if (value := preset.get(key, None)) is not None:
                check_primed(key, value, step.get(key))
                joined.set(key, value)
        self._policy_state().update(key for key in leaves(preset) if key not in known)
        return joined

    def _primed_keys(self) -> list[Key]:
        """The entries that a ``TensorDictPrimer`` keeps for a policy."""
        return []

    def _policy_state(self) -> set[Key]:
        """The other keys that a policy has been seen to write under ``"next"``. A reset makes them zeros."""
        return self._derived_value("policy_state", set)

    def reset(
        self, tensordict: TensorDictBase | None = None, *, set_state: bool = False, **kwargs: Any
    ) -> TensorDictBase:
        """Start an episode, and return its first observations together with the rest of ``tensordict``.

        A boolean ``"_reset"`` entry limits the reset to some of a batch's environments. ``kwargs`` go to the
        simulator, as in ``reset(seed=0)``.
        """
        return self._start_episodes(tensordict, set_state, kwargs, not self._allow_done_after_reset)

    def _start_episodes(
        self, tensordict: TensorDictBase | None, set_state: bool, kwargs: dict[str, Any], checks: bool
    ) -> TensorDictBase:
        """``reset``. Unless it ``checks`` that no new episode has ended, it need not wait for a device."""
        if tensordict is not None:
            self._check_given(tensordict)
        if self._supports_set_state:
            kwargs["set_state"] = set_state
        else:
            require_defaults(f"{type(self).__name__}.reset", set_state=(set_state, False))
        given = tensordict
        if kwargs.pop("select_reset_only", False) and tensordict is not None:
            given = tensordict.select(*self.reset_keys, strict=False)
        mask = None if tensordict is None else any_flag_set(tensordict, self.reset_keys)
        fresh = self._check_returned("_reset", given, self._reset(given, **kwargs))
        if checks:
            ended = episode_ends(self, fresh)
            if (ended if mask is None else ended & mask).any():
                raise RuntimeError(ENDED_AT_RESET)
        if tensordict is None:
            self._derived_value(
                "absent_at_reset", lambda: [key for key in self.observation_keys if key not in fresh]
            )
            return fresh
        # Without a flag at the root, each group resets alone, and so does each of its agents.
        nested = [] if "_reset" in tensordict else [key for key in self.reset_keys if key in tensordict]
        groups = {key[:-1]: tensordict.get(key) for key in nested}
        tensordict.exclude(*self.reset_keys, inplace=True)
        fresh = fresh.exclude(*self.reset_keys)
        for group, flags in groups.items():
            if group in fresh:
                old = tensordict[group]
                fresh[group] = choose_some(flags.reshape(*old.batch_size, -1).any(-1), fresh[group], old)
        if mask is not None:
            fresh = choose_some(mask, fresh, tensordict)
        if type(fresh) is not type(tensordict) or fresh.batch_size != tensordict.batch_size:
            return fresh if mask is not None or tensordict.is_empty() else tensordict.copy().update(fresh)
        return tensordict.update(fresh)

    def _absent_at_reset(self) -> list[Key]:
        """Observations that only steps return. A new episode has zeros for them, and not the last one's."""
        return self._derived_values.get("absent_at_reset", [])

    def _reset_as_part(self, given: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        """A reset inside a batch or under transforms, which do the rest of what ``reset`` does."""
        if not overrides(self, Steppable, "reset"):
            return self._check_returned("_reset", given, self._reset(given, **kwargs))
        if given is None:
            return self.reset(None, **kwargs)
        # `reset` joins its input to the first observations, but the input has been through transforms.
        is_partial = any(key in given for key in self.reset_keys)
        stale = set(self.observation_keys).difference(self.state_keys) if is_partial else ()
        before, own = leaves(given), leaf_specs(self, "observation", "state", "done")
        fresh = self.reset(given.exclude(*stale).copy(), **kwargs)
        passed_on = [key for key, value in leaves(fresh).items() if value is before.get(key)]
        return fresh.exclude(*[key for key in passed_on if key not in own])

    def any_done(self, tensordict: TensorDictBase) -> bool:
        """Whether the root of ``tensordict`` says that an episode has ended."""
        return bool(episode_ends(self, tensordict).any())

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Reset the environments whose episodes have ended at the root of ``tensordict``."""
        if not self.any_done(tensordict):
            return tensordict
        return self.reset(self._with_reset_flags(tensordict), select_reset_only=True)

    def _with_reset_flags(self, tensordict: TensorDictBase) -> TensorDictBase:
        tensordict = tensordict.copy()
        for key in self.reset_keys:
            done = tensordict.get(sibling(key, "done"), None)
            if done is not None:
                tensordict.set(key, done.clone())
        forget(tensordict, [*self._policy_state(), *self._absent_at_reset()], self.reset_keys)
        return tensordict

    def step_mdp(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        """``step_mdp`` with this environment's keys."""
        return step_mdp(next_tensordict, reward_keys=self.reward_keys, action_keys=self.action_keys)

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """A step, with its true final observations; and the input of the next, after any reset."""
        step = self.step(tensordict)
        following = self.step_mdp(step)
        if self.any_done(following):  # An environment may hand out its own state, which a reset changes.
            step.set("next", step.get("next").clone())
        return step, self.maybe_reset(following)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Write a random action into ``tensordict``, or into a new one. An ``"action_mask"`` is obeyed."""
        if tensordict is None:
            return write(self.full_action_spec.rand(), self._action_masks().draw(None))
        tensordict.update(self.full_action_spec.rand(tensordict.batch_size[: tensordict.ndim - self.ndim]))
        return write(tensordict, self._action_masks().draw(tensordict))

    def rand_step(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Take a random action."""
        return self.step(self.rand_action(tensordict))

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed the environment. Return a seed for the next one: the same with ``static_seed``."""
        self._set_seed(seed)
        return seed if seed is None or static_seed else seed_generator(seed)


class ArrayEnv(MayTakeArrays, Steppable):
    """Comes before ``EnvBase`` in an environment whose steps are frames. Its end flags are at the root."""

    # What steps on frames do not call.
    _HOOKS = (
        *("_step", "step", "step_mdp", "step_and_maybe_reset", "rand_action"),
        *("_reset", "reset", "maybe_reset", "any_done"),
    )

    @abc.abstractmethod
    def _reset_arrays(self, mask: np.ndarray | None, **kwargs: Any) -> Frame:
        """Reset the environments where ``mask`` is true, or all. The others' values mean nothing."""

    @abc.abstractmethod
    def _step_arrays(self, now: Frame) -> Frame:
        """The frame that follows. Of ``now``, it only reads the actions, the state and ``"_step"``."""

    def _fits_arrays(self) -> bool:
        return True

    def _has_arrays(self) -> bool:
        def find() -> bool:
            on_host = self.device is None or self.device.type == "cpu"
            plain = on_host and not self.run_type_checks and self._has_array_hooks()
            return plain and self.reset_keys == ["_reset"] and self._fits_arrays()

        return self._derived_value("has_arrays", find)

    def _reset_ended(self, now: Frame) -> Frame:
        """``now``, with new episodes in the environments that are done."""
        mask: Any = now["done"].reshape(*self.batch_size, -1).any(-1) if self.batch_size else None
        if mask is None or mask.all():
            return {**now, **self._reset_arrays(None)}
        fresh = self._reset_arrays(mask)
        return {**now, **{key: np.where(widen(mask, new.ndim), new, now[key]) for key, new in fresh.items()}}

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs = self._derived_value("input_keys", lambda: [*self.action_keys, *self.state_keys, "_step"])
        if self._device is not None and self._device.type != "cpu":
            now = to_frame(moved(tensordict.select(*inputs, strict=False), CPU), inputs)
        else:
            now = to_frame(tensordict, inputs)
        for key in self.action_keys:
            if key not in now:
                raise KeyError(f"A step needs {key!r}, but the keys are {list(tensordict.keys(True, True))}.")
        return to_tensordict(self._step_arrays(now), self.batch_size, self.device)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        flags = None if tensordict is None else any_flag_set(tensordict, self.reset_keys)
        mask = None if flags is None else to_array(flags)
        if mask is not None and not mask.any():
            return self.full_observation_spec.zero()
        frame = self._reset_arrays(None if mask is None or mask.all() else mask, **kwargs)
        return to_tensordict(frame, self.batch_size, self.device)

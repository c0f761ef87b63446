"""The base class of environments."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Sized
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection

from rlrs._arguments import require_defaults
from rlrs.envs._frames import Key, choose, is_dense, path, sibling
from rlrs.envs._groups import write
from rlrs.envs._masks import ActionMasks, Path
from rlrs.envs._policies import Policy, device_of, is_trained, prepare
from rlrs.envs._specs import EnvSpecs
from rlrs.envs._steppers import TensorDictStepper, make_stepper
from rlrs.envs.utils import check_env_specs, step_mdp

__all__ = ["EnvBase"]


def _next_seed(seed: int) -> int:
    return int.from_bytes(np.random.default_rng(seed).bytes(8), "big") % (2**32 - 1)


def _truncate_last_step(steps: TensorDictBase, done_keys: list[Key]) -> None:
    keys = [key for key in done_keys if path(key)[-1] == "truncated"]
    if not keys:
        raise RuntimeError(
            'set_truncated=True needs a "truncated" entry in the done spec. Call env.add_truncated_keys().'
        )
    last = (*[slice(None)] * (steps.ndim - 1), -1)
    for key in keys:
        for name in ("truncated", "done"):
            full = ("next", *path(sibling(key, name)))
            flags = steps.get(full).clone()
            flags[last] = True
            steps.set(full, flags)


class EnvBase(EnvSpecs, metaclass=abc.ABCMeta):
    """An environment that reads and writes TensorDicts.

    A subclass sets ``observation_spec`` and ``action_spec`` (``reward_spec`` and ``done_spec`` have
    defaults), and writes ``_reset(tensordict)``, ``_step(tensordict)`` and ``_set_seed(seed)``. The first two
    return a new TensorDict. With ``batch_locked = False`` it accepts inputs of any batch size.

    Args:
        device: Where outputs are put.
        batch_size: One index for each environment; by default, a single one.
        run_type_checks: Compare the dtypes of every step's outputs with the specs.
        allow_done_after_reset: Accept a reset that returns an episode that has already ended.
        spec_locked: Specs are never locked, so both values are accepted.
        auto_reset: Not implemented.
    """

    _batch_locked = True
    _allow_done_after_reset = False
    _supports_set_state = False
    run_type_checks = False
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

    def _latest_masks(self) -> dict[Path, Any] | None:
        """The action masks that a simulator gave last, stored or not. None before its first reset."""
        return {}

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
        return self._complete_done(out.copy() if out is given else out)

    def _fit_to_spec(self, out: TensorDictBase, key: Key, spec: Any) -> torch.Tensor | None:
        """Give a reward or flag the shape of its spec, which an environment may leave a dimension off."""
        value = out.get(key, None)
        if is_dense(value):
            shape = out.batch_size[: out.ndim - self.ndim] + spec.shape
            if value.shape != shape:
                if value.numel() != shape.numel():
                    raise RuntimeError(
                        f"{key!r} has shape {list(value.shape)}, but its spec says {list(shape)}."
                    )
                value = value.reshape(shape)
                out.set(key, value)
        return value

    def _complete_done(self, out: TensorDictBase) -> TensorDictBase:
        """Fill in the end flags that the spec has and ``out`` lacks."""
        specs = self._derived_value("done_leaves", lambda: self._leaf_specs("done"))
        flags = {key: self._fit_to_spec(out, key, spec) for key, spec in specs.items()}
        for key in [key for key, value in flags.items() if value is None]:
            done, terminated, truncated = (
                flags.get(near, out.get(near, None))
                for near in (sibling(key, name) for name in ("done", "terminated", "truncated"))
            )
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
        for key, spec in self._derived_value("reward_leaves", lambda: self._leaf_specs("reward")).items():
            if spec is not None:
                self._fit_to_spec(out, key, spec)
        if self.run_type_checks:
            for key, spec in self._leaf_specs("observation", "reward", "done").items():
                if out.get(key).dtype != spec.dtype:
                    raise TypeError(
                        f"{key!r} has dtype {out.get(key).dtype}, but its spec says {spec.dtype}."
                    )
        return out

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Take the action in ``tensordict``, write the outcome under its ``"next"``, and return it."""
        self._check_given(tensordict)
        preset = tensordict.get("next", None)
        after = self._complete_step(tensordict, self._step(tensordict))
        if preset is not None:
            after = preset.copy().update(after)
        tensordict.set("next", after)
        return tensordict

    def reset(
        self, tensordict: TensorDictBase | None = None, *, set_state: bool = False, **kwargs: Any
    ) -> TensorDictBase:
        """Start an episode, and return its first observations together with the rest of ``tensordict``.

        A boolean ``"_reset"`` entry limits the reset to some of a batch's environments. ``kwargs`` go to the
        simulator, as in ``reset(seed=0)``.
        """
        if tensordict is not None:
            self._check_given(tensordict)
        if self._supports_set_state:
            kwargs["set_state"] = set_state
        else:
            require_defaults(f"{type(self).__name__}.reset", set_state=(set_state, False))
        given = tensordict
        if kwargs.pop("select_reset_only", False) and tensordict is not None:
            given = tensordict.select(*self.reset_keys, strict=False)
        mask = None if tensordict is None else self._any_flag_set(tensordict, self.reset_keys)
        fresh = self._check_returned("_reset", given, self._reset(given, **kwargs))
        if not self._allow_done_after_reset:
            ended = self._episode_ends(fresh)
            if (ended if mask is None else ended & mask).any():
                raise RuntimeError(
                    "The episode has ended at its reset. If that is meant, pass allow_done_after_reset=True."
                )
        if tensordict is None:
            return fresh
        # Without a flag at the root, each group resets alone, and so does each of its agents.
        nested = [] if "_reset" in tensordict else [key for key in self.reset_keys if key in tensordict]
        groups = {key[:-1]: tensordict.get(key) for key in nested}
        tensordict.exclude(*self.reset_keys, inplace=True)
        fresh = fresh.exclude(*self.reset_keys)
        for group, flags in groups.items():
            if group in fresh and not flags.all():
                old = tensordict[group]
                fresh[group] = choose(flags.reshape(*old.batch_size, -1).any(-1), fresh[group], old)
        if mask is not None and not mask.all():
            fresh = choose(mask, fresh, tensordict)
        if type(fresh) is not type(tensordict) or fresh.batch_size != tensordict.batch_size:
            return fresh if mask is not None or tensordict.is_empty() else tensordict.copy().update(fresh)
        return tensordict.update(fresh)

    @staticmethod
    def _any_flag_set(tensordict: TensorDictBase, keys: list[Key]) -> torch.Tensor | None:
        """For each environment, whether a flag among the outermost of ``keys`` is set. None without any."""
        found, depth = None, None
        for key in keys:
            flags = tensordict.get(key, None)
            if flags is None or depth not in (None, len(path(key))):
                continue
            flags, depth = flags.reshape(*tensordict.batch_size, -1).any(-1), len(path(key))
            found = flags if found is None else found | flags
        return found

    def _episode_ends(self, tensordict: TensorDictBase) -> torch.Tensor:
        ended = self._any_flag_set(tensordict, [sibling(key, "done") for key in self.reset_keys])
        return torch.zeros(tensordict.batch_size, dtype=torch.bool) if ended is None else ended

    def any_done(self, tensordict: TensorDictBase) -> bool:
        """Whether the root of ``tensordict`` says that an episode has ended."""
        return bool(self._episode_ends(tensordict).any())

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Reset the environments whose episodes have ended at the root of ``tensordict``."""
        if not self.any_done(tensordict):
            return tensordict
        tensordict = tensordict.copy()
        for key in self.reset_keys:
            done = tensordict.get(sibling(key, "done"), None)
            if done is not None:
                tensordict.set(key, done.clone())
        return self.reset(tensordict, select_reset_only=True)

    def step_mdp(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        """``step_mdp`` with this environment's keys."""
        return step_mdp(next_tensordict, reward_keys=self.reward_keys, action_keys=self.action_keys)

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """A step, with its true final observations; and the input of the next, after any reset."""
        step = self.step(tensordict)
        return step, self.maybe_reset(self.step_mdp(step))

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
        return seed if seed is None or static_seed else _next_seed(seed)

    def rollout(
        self,
        max_steps: int,
        policy: Any = None,
        callback: Callable[[Any, TensorDictBase], Any] | None = None,
        *,
        actions: Iterable[Any] | None = None,
        auto_reset: bool = True,
        auto_cast_to_device: bool = False,
        break_when_any_done: bool | None = None,
        break_when_all_done: bool | None = None,
        return_contiguous: bool | None = False,
        tensordict: TensorDictBase | None = None,
        set_truncated: bool = False,
        out: TensorDictBase | None = None,
        trust_policy: bool = False,
        storing_device: Any = None,
        set_state: bool = False,
        capture_policy: bool | None = None,
    ) -> TensorDictBase:
        """Run a policy, and return its steps with batch size ``[*batch_size, time]``.

        Args:
            max_steps: The most steps to take.
            policy: A function of a TensorDict, or a network that takes the observations. None acts at random.
            callback: Called as ``callback(env, tensordict)`` between steps.
            actions: Actions to take in order, instead of a policy's.
            auto_reset: Reset first. Otherwise go on from ``tensordict``.
            auto_cast_to_device: Move the policy's inputs to the device of its parameters.
            break_when_any_done: Stop when an episode ends (the default). If False, reset and go on.
            break_when_all_done: Stop when every environment has ended; early ones repeat their last step.
            return_contiguous: Raise rather than return a lazy stack when the steps differ in shape.
            tensordict: The input of the reset or, without ``auto_reset``, of the first step.
            set_truncated: Mark the last step as truncated.
            out: A TensorDict to write the steps into.
            trust_policy: Hand the policy a TensorDict, whatever its signature suggests.
            storing_device: Where the result is put.
            set_state: Passed to ``reset``.
            capture_policy: Replay the policy's steps, as ``rlrs.capture`` does. By default only a policy
                made of known modules is, where no gradient is wanted, as under ``torch.no_grad()``.
        """
        if break_when_any_done and break_when_all_done:
            raise TypeError("Pass break_when_any_done or break_when_all_done, not both.")
        if actions is not None:
            if policy is not None:
                raise ValueError("Pass a policy or actions, not both.")
            max_steps = min(max_steps, len(actions)) if isinstance(actions, Sized) else max_steps
            policy = self._replaying(actions)
        if max_steps < 1:
            raise ValueError(f"A rollout needs at least one step, but got max_steps={max_steps}.")
        if not auto_reset and tensordict is None:
            raise RuntimeError("With auto_reset=False, pass the tensordict to go on from.")
        device = device_of(policy) if auto_cast_to_device else None
        if capture_policy is None and torch.is_grad_enabled() and is_trained(policy):
            capture_policy = False
        act = prepare(policy, self, trusted=trust_policy, device=device, capture=capture_policy)
        if auto_reset:
            start = self.reset(tensordict, set_state=True) if set_state else self.reset(tensordict)
        else:
            start = self.maybe_reset(tensordict).exclude("next")

        max_steps, stop = int(max_steps), break_when_any_done is not False or bool(break_when_all_done)
        if break_when_all_done and start.numel() > 1:
            steps = TensorDictStepper(self, start).run_until_all_done(act, max_steps, callback)
        elif callback is not None:
            steps = TensorDictStepper(self, start).run(act, max_steps, stop_at_done=stop, callback=callback)
        else:
            steps = make_stepper(self, start).run(act, max_steps, stop_at_done=stop)

        if return_contiguous:
            steps = steps.contiguous()
        if set_truncated:
            _truncate_last_step(steps, self.done_keys)
        if storing_device is not None:
            steps = steps.to(storing_device)
        if out is not None:
            steps = out.update(steps, inplace=True)
        return steps.refine_names(..., "time")

    def _replaying(self, actions: Iterable[Any]) -> Policy:
        remaining, key = iter(actions), self.action_key

        def policy(tensordict: TensorDictBase) -> TensorDictBase:
            action = next(remaining, None)
            if action is None:
                raise ValueError("The actions ran out before max_steps.")
            return tensordict.set(key, action if isinstance(action, str) else torch.as_tensor(action))

        return policy

    def add_truncated_keys(self) -> EnvBase:
        """Give the done spec a ``"truncated"`` entry beside each ``"done"``."""
        spec = self.full_done_spec.clone()
        for key in self.reset_keys:
            spec[sibling(key, "truncated")] = spec[sibling(key, "done")].clone()
        self.full_done_spec = spec
        return self

    def append_transform(self, transform: Any) -> EnvBase:
        """This environment, seen through ``transform``."""
        from rlrs.envs.transforms import TransformedEnv

        return TransformedEnv(self, transform)

    def check_env_specs(self, *args: Any, **kwargs: Any) -> None:
        """The same as the function ``check_env_specs``."""
        check_env_specs(self, *args, **kwargs)

    def set_spec_lock_(self, mode: bool = True) -> EnvBase:
        """Specs are never locked, so there is nothing to change."""
        return self

    def to(self, device: Any) -> EnvBase:  # type: ignore[override]
        """Move the environment's outputs, specs and parameters to ``device``."""
        if device is not None:
            self.device = device
            super().to(device)
        return self

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError("An environment is not called. Use step or rollout.")

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Release the simulator. Closing again does nothing."""
        self.is_closed = True

    def extra_repr(self) -> str:
        return f"batch_size={list(self.batch_size)}, device={self.device}"

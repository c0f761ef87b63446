"""``EnvBase`` and ``TransformedEnv``. They share a file since each is made from the other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sized
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs.data.tensor_specs import Composite
from rlrs.data.tensor_specs._base import as_device
from rlrs.envs._frames import Frame, Key, moved, path, sibling
from rlrs.envs._masks import with_masks
from rlrs.envs._overrides import overrides
from rlrs.envs._policies import device_of, is_trained, prepare, replaying
from rlrs.envs._specs import leaf_specs
from rlrs.envs._steppable import ArrayEnv, Steppable, fits_numpy
from rlrs.envs._steppers import AllDoneStepper, Stepper, make_stepper, truncate_last_step
from rlrs.envs._transform import Compose, Transform, as_transform, taken_apart
from rlrs.envs.utils import check_env_specs

__all__ = ["EnvBase"]

# A larger batch is refused at once, since trying it would hang or exhaust the machine.
MOST_ENVIRONMENTS = 2**16


class EnvBase(Steppable):
    """An environment that reads and writes TensorDicts.

    A subclass sets ``observation_spec`` and ``action_spec`` (``reward_spec`` and ``done_spec`` have
    defaults), and writes ``_reset(tensordict)``, ``_step(tensordict)`` and ``_set_seed(seed)``. The first two
    return a new TensorDict. With ``batch_locked = False`` it accepts inputs of any batch size.

    On a device, ``resets_by_mask = True`` promises that ``_reset`` changes only the environments that
    ``"_reset"`` marks, even if that is none. It is then called after every step, and the host reads no flag.

    Args:
        device: Where outputs are put.
        batch_size: One index for each environment; by default, a single one.
        run_type_checks: Compare the dtypes of every step's outputs with the specs.
        allow_done_after_reset: Accept a reset that returns an episode that has already ended.
        spec_locked: Specs are never locked, so both values are accepted.
        auto_reset: Not implemented.
    """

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
            policy = replaying(actions, self.action_key)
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

        if break_when_all_done and start.numel() > 1:
            stepper: Stepper = AllDoneStepper(self, start)
        else:
            stepper = make_stepper(self, start) if callback is None else Stepper(self, start)
        stop = break_when_any_done is not False or bool(break_when_all_done)
        steps = stepper.run(act, int(max_steps), stop_at_done=stop, callback=callback)

        if return_contiguous:
            steps = steps.contiguous()
        if set_truncated:
            truncate_last_step(steps, self.done_keys)
        if storing_device is not None:
            steps = moved(steps, as_device(storing_device))
        if out is not None:
            steps = out.update(steps, inplace=True)
        return steps.refine_names(..., "time")

    def add_truncated_keys(self) -> EnvBase:
        """Give the done spec a ``"truncated"`` entry beside each ``"done"``."""
        spec = self.full_done_spec.clone()
        for key in self.reset_keys:
            spec[sibling(key, "truncated")] = spec[sibling(key, "done")].clone()
        self.full_done_spec = spec
        return self

    def append_transform(self, transform: Any) -> EnvBase:
        """This environment, seen through ``transform``."""
        return TransformedEnv(self, transform)

    @property
    def batch_dims(self) -> int:
        """The same as ``ndim``, as is ``ndimension()``."""
        return self.ndim

    def ndimension(self) -> int:
        return self.ndim

    @property
    def input_spec_unbatched(self) -> Composite:
        return self.input_spec[(0,) * self.ndim]

    @property
    def output_spec_unbatched(self) -> Composite:
        return self.output_spec[(0,) * self.ndim]

    def cardinality(self, tensordict: TensorDictBase | None = None) -> int:
        """The number of actions."""
        return self.full_action_spec.cardinality()

    def all_actions(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Every action that the spec and its mask allow; after a reset from ``tensordict``, if given."""
        if tensordict is not None:
            self.reset(tensordict)
        return self.full_action_spec.enumerate(use_mask=True)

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


class TransformedEnv(ArrayEnv, EnvBase, arrays=True):
    """``base_env``, with ``transform`` applied to what it returns and inverted on what it is given.

    Args:
        base_env: The environment. Its public attributes are this one's too.
        transform: A ``Transform``, or a function of a TensorDict. It is put in evaluation mode.
        cache_specs: Compute the specs once. If False, they are computed whenever they are read.
        auto_unwrap: Unless False, a ``TransformedEnv`` as the base gives its own base and clones of its
            transforms.
        device: Moves the base.
        **kwargs: The other arguments of ``EnvBase``.

    >>> from rlrs.envs import GymEnv, StepCounter
    >>> env = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(3))
    >>> env.rollout(10)["next", "step_count"].flatten()
    tensor([1, 2, 3])
    """

    base_env: Any
    transform: Any

    def __init__(
        self,
        base_env: EnvBase,
        transform: Any = None,
        cache_specs: bool = True,
        *,
        auto_unwrap: bool | None = None,
        device: Any = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(base_env, EnvBase):
            raise TypeError(
                f"TransformedEnv takes an environment from rlrs.envs, but got {type(base_env).__module__}."
                f"{type(base_env).__name__}. Wrap a Gymnasium environment in GymWrapper."
            )
        kwargs.setdefault("allow_done_after_reset", base_env._allow_done_after_reset)
        super().__init__(batch_size=base_env.batch_size, **kwargs)
        transform = Compose() if transform is None else as_transform(transform)
        unwrap = type(base_env) is type(self) is TransformedEnv and auto_unwrap is not False
        # Specs that were assigned to the base belong to none of its transforms, and would be lost.
        if unwrap and not base_env._declared_specs:
            inner: Any = base_env
            transform = Compose(*taken_apart(inner.transform.clone()), *taken_apart(transform))
            base_env = inner.base_env
        self.base_env, self.cache_specs = base_env, cache_specs
        self.__dict__["_device"] = base_env.device
        self.transform = transform
        self.to(device)

    def _part(self, name: str) -> Any:
        """The base or the transform; or None, before it is there."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return None

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "transform":
            return super().__setattr__(name, value)
        value = as_transform(value)
        value.set_container(self)
        value.eval()
        previous = self._part("transform")
        if isinstance(previous, Transform) and previous is not value and previous._container is self:
            previous.reset_parent()
        super().__setattr__(name, value)
        self.empty_cache()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            base = self._part("base_env")
            if hasattr(type(self), name):  # A property raised it: let that error through.
                return object.__getattribute__(self, name)
            if name.startswith("_") or base is None:
                raise
            return getattr(base, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.transform.__dict__["_container"] = self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for key in self.transform.state_dict():  # TorchRL and ``EnvCreator`` give just the transform's.
            if prefix + key in state_dict:
                state_dict.setdefault(f"{prefix}transform.{key}", state_dict.pop(prefix + key))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _seen_by(self, predecessors: list[Transform]) -> TransformedEnv:
        """The base through some of the transforms. They are the same objects, and stay this environment's."""
        view = TransformedEnv(self.base_env, auto_unwrap=False)
        view.transform.transforms.extend(predecessors)
        return view

    def empty_cache(self) -> None:
        super().empty_cache()
        transform = self._part("transform")
        if transform is not None:
            transform.empty_cache()

    def _assemble_specs(self, group: str) -> Composite:
        inner = self.base_env._lasting_input_spec() if group == "input_spec" else self.base_env.output_spec
        specs = getattr(self.transform, f"transform_{group}")(inner.clone())
        for kind, spec in self._declared_specs.items():
            if f"full_{kind}_spec" in specs:
                specs[f"full_{kind}_spec"] = spec
        return specs

    def _derived_value(self, name: str, compute: Any) -> Any:
        if name in ("input_spec", "output_spec") and not self.cache_specs:
            return compute()
        return super()._derived_value(name, compute)

    @property  # type: ignore[misc]
    def batch_locked(self) -> bool:
        return self.base_env.batch_locked

    @property
    def is_closed(self) -> bool:  # type: ignore[override]
        return self.base_env.is_closed

    @property
    def resets_by_mask(self) -> bool:  # type: ignore[override]
        parts = self.transform._leaf_transforms()
        return self.base_env.resets_by_mask and all(part._resets_by_mask() for part in parts)

    @property
    def _supports_set_state(self) -> bool:  # type: ignore[override]
        return self.base_env._supports_set_state

    def _latest_masks(self) -> Any:
        inner, own = self.base_env._latest_masks(), self.transform._latest_masks()
        if not own:
            return inner
        if any(mask is None for mask in own.values()):
            return None
        return with_masks(inner or {}, own)

    def _lasting_input_spec(self) -> Composite:
        masked = self.transform._latest_masks()
        specs = self.input_spec.clone() if masked else self.input_spec
        for key in masked:
            specs["full_action_spec"][key].update_mask(None)
        return specs

    def _primed_keys(self) -> list[Key]:
        def find() -> list[Key]:
            keys = [*self.base_env._primed_keys(), *self.transform._primed_keys()]
            return [key for key in keys if key in self.full_observation_spec]

        return self._derived_value("primed_keys", find)

    def _ask_simulators(self, function: Callable[[Any], Any]) -> Any:
        return self.base_env._ask_simulators(function)

    def _fits_arrays(self) -> bool:
        parts = self.transform._leaf_transforms()
        if not (self.base_env._has_arrays() and all(part._has_array_hooks() for part in parts)):
            return False
        specs = [leaf_specs(env) for env in (self, *[part.parent for part in parts])]
        groups = {path(key)[:depth] for each in specs for key in each for depth in range(1, len(path(key)))}
        named = {path(key) for part in parts for key in part._named_keys()}
        return not named & groups and all(fits_numpy(spec) for each in specs for spec in each.values())

    def _make_plan(self) -> tuple[Any, ...]:
        parts = self.transform._leaf_transforms()
        inverses = [part._inv_call for part in reversed(parts) if part._has_inverse()]
        return inverses, self.base_env._step_arrays, [part._step for part in parts]

    def _step_arrays(self, now: Frame) -> Frame:
        plan = self._derived_values.get("plan") or self._derived_value("plan", self._make_plan)
        inverses, base_step, steps = plan
        if inverses:
            now = dict(now)
            for inverse in inverses:
                now = inverse(now)
        after = base_step(now)
        for step in steps:
            after = step(now, after)
        return after

    def _reset_arrays(self, mask: np.ndarray | None, **kwargs: Any) -> Frame:
        given = {} if mask is None else {"_reset": mask}
        return self.transform._reset(given, self.base_env._reset_arrays(mask, **kwargs))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._has_arrays():
            return super()._step(tensordict)
        inner = self.transform.inv(tensordict)
        return self.transform._step(inner, self.base_env.step(inner.copy()).get("next"))

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        if self._has_arrays():
            return super()._reset(tensordict, **kwargs)
        given = self.transform._reset_env_preprocess(None if tensordict is None else tensordict.copy())
        fresh = self.base_env._reset_as_part(given, **kwargs)
        return self.transform._reset(fresh.empty() if given is None else given, fresh)

    def _set_seed(self, seed: int | None) -> None:
        self.base_env._set_seed(seed)

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        return self.base_env.set_seed(seed, static_seed=static_seed)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        own = overrides(self.base_env, EnvBase, "rand_action")
        if own and self._derived_value(
            "same_actions", lambda: self.full_action_spec == self.base_env.full_action_spec
        ):
            return self.base_env.rand_action(tensordict)
        return super().rand_action(tensordict)

    def set_info_dict_reader(
        self, info_dict_reader: Any = None, ignore_private: bool = True
    ) -> TransformedEnv:
        """The base's method. The specs follow, and this environment is returned."""
        self.base_env.set_info_dict_reader(info_dict_reader, ignore_private)
        self.empty_cache()
        return self

    def auto_register_info_dict(
        self, ignore_private: bool = True, *, info_dict_reader: Any = None
    ) -> TransformedEnv:
        """The base's method. The specs follow, and this environment is returned."""
        self.base_env.auto_register_info_dict(ignore_private, info_dict_reader=info_dict_reader)
        self.empty_cache()
        return self

    def _composed(self) -> Compose:
        single = self.transform
        if not isinstance(single, Compose):
            single.reset_parent()
            self.transform = Compose(single)
        return self.transform

    def append_transform(self, transform: Any) -> TransformedEnv:
        """Add a transform after the others, or each of a ``Compose``'s, and return this environment."""
        self._composed().append(transform)
        return self

    def insert_transform(self, index: int, transform: Any) -> TransformedEnv:
        """Add a transform before position ``index``, and return this environment."""
        self._composed().insert(index, transform)
        return self

    def to(self, device: Any) -> TransformedEnv:  # type: ignore[override]
        if device is not None:
            self.base_env.to(device)
            self.transform.to(torch.device(device))
            self.device = device
        return self

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            self.transform.close()
            self.base_env.close()

"""An environment seen through transforms."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs.data.tensor_specs import Composite
from rlrs.envs._array_env import ArrayEnv, fits_numpy
from rlrs.envs._frames import Frame, path
from rlrs.envs.common import EnvBase
from rlrs.envs.transforms._arrays import ArrayTransform
from rlrs.envs.transforms._base import Transform
from rlrs.envs.transforms._compose import Compose, as_transform, taken_apart

__all__ = ["TransformedEnv"]

# One of these that is set on an instance is a user's, and expects tensors.
_HOOKS = ("_step", "_call", "_reset", "_inv_call", "_apply_transform", "_inv_apply_transform")


def _takes_arrays(transform: Transform) -> bool:
    return (
        isinstance(transform, ArrayTransform)
        and type(transform).__module__.startswith("rlrs.envs.transforms.")
        and vars(transform).keys().isdisjoint(_HOOKS)
        and transform._fits_arrays()
    )


class TransformedEnv(ArrayEnv):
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
        if unwrap and not base_env._lazy_dict("_declared_specs"):
            inner: Any = base_env
            transform = Compose(*taken_apart(inner.transform.clone()), *taken_apart(transform))
            base_env = inner.base_env
        self.base_env, self.cache_specs = base_env, cache_specs
        self.__dict__["_device"] = base_env.device
        self.transform = transform
        self.to(device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "transform":
            return super().__setattr__(name, value)
        value = as_transform(value)
        value.set_container(self)
        value.eval()
        previous = self._modules.get("transform")
        if isinstance(previous, Transform) and previous is not value and previous._container is self:
            previous.reset_parent()
        super().__setattr__(name, value)
        self.empty_cache()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            base = self.__dict__.get("_modules", {}).get("base_env")
            if hasattr(type(self), name):  # A property raised it: let that error through.
                return object.__getattribute__(self, name)
            if name.startswith("_") or base is None:
                raise
            return getattr(base, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.transform.__dict__["_container"] = self

    def _seen_by(self, predecessors: list[Transform]) -> TransformedEnv:
        """The base through some of the transforms. They are the same objects, and stay this environment's."""
        view = TransformedEnv(self.base_env, auto_unwrap=False)
        view.transform.transforms.extend(predecessors)
        return view

    def empty_cache(self) -> None:
        super().empty_cache()
        transform = self.__dict__.get("_modules", {}).get("transform")
        if transform is not None:
            transform.empty_cache()

    def _assemble_specs(self, group: str) -> Composite:
        specs = getattr(self.transform, f"transform_{group}")(getattr(self.base_env, group).clone())
        for kind, spec in self._lazy_dict("_declared_specs").items():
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
    def _supports_set_state(self) -> bool:  # type: ignore[override]
        return self.base_env._supports_set_state

    def _fits_arrays(self) -> bool:
        parts = self.transform._leaf_transforms()
        if not (self.base_env._has_arrays() and all(map(_takes_arrays, parts))):
            return False
        specs = [env._leaf_specs() for env in (self, *[part.parent for part in parts])]
        groups = {path(key)[:depth] for each in specs for key in each for depth in range(1, len(path(key)))}
        named = {path(key) for part in parts for key in part._named_keys()}
        return not named & groups and all(fits_numpy(spec) for each in specs for spec in each.values())

    def _make_plan(self) -> tuple[Any, ...]:
        parts = self.transform._leaf_transforms()
        inverses = [part._inv_call for part in reversed(parts) if part._has_inverse()]
        return inverses, self.base_env._step_arrays, [part._step for part in parts]

    def _step_arrays(self, now: Frame) -> Frame:
        inverses, base_step, steps = self._derived_values.get("plan") or self._derived_value(
            "plan", self._make_plan
        )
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
        base = self.base_env
        given = self.transform._reset_env_preprocess(None if tensordict is None else tensordict.copy())
        fresh = base._check_returned("_reset", given, base._reset(given, **kwargs))
        return self.transform._reset(fresh.empty() if given is None else given, fresh)

    def _set_seed(self, seed: int | None) -> None:
        self.base_env._set_seed(seed)

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        return self.base_env.set_seed(seed, static_seed=static_seed)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        own = type(self.base_env).rand_action is not EnvBase.rand_action
        if own and self._derived_value(
            "same_actions", lambda: self.full_action_spec == self.base_env.full_action_spec
        ):
            return self.base_env.rand_action(tensordict)
        return super().rand_action(tensordict)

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

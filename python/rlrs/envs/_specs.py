"""The specs of an environment, and the keys that follow from them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from rlrs._transfer import CPU
from rlrs.data.tensor_specs import Categorical, Composite, Unbounded
from rlrs.data.tensor_specs._base import as_device
from rlrs.envs._frames import Key, path, sibling

_GROUPS = {
    "observation": "output_spec",
    "reward": "output_spec",
    "done": "output_spec",
    "action": "input_spec",
    "state": "input_spec",
}


def flag_spec(shape: Any, device: Any = None) -> Categorical:
    return Categorical(2, shape=shape, dtype=torch.bool, device=device)


def leaf_specs(env: EnvSpecs, *kinds: str) -> dict[Key, Any]:
    """The specs of single entries by key: of these kinds, such as "action", or of all."""
    specs = (getattr(env, f"full_{kind}_spec") for kind in kinds or _GROUPS)
    return {key: leaf for spec in specs for key, leaf in spec.items(True, True)}


def _device_of(spec: Composite | None) -> torch.device | None:
    leaves = [] if spec is None else spec.values(True, True)
    return next((leaf.device for leaf in leaves if leaf is not None), None)


def home_of(env: EnvSpecs) -> torch.device:
    """Where the environment wants its inputs: on its device or, without one, on that of its action spec."""
    return env.device or env._derived_value("home", lambda: _device_of(env.full_action_spec) or CPU)


def _with_both_flags(spec: Composite) -> Composite:
    for key in spec.keys(True, True):
        for name in ("done", "terminated"):
            if path(key)[-1] in ("done", "terminated") and sibling(key, name) not in spec:
                spec[sibling(key, name)] = spec[key].clone()
    return spec


def _spec_property(kind: str, *, full: bool, unbatched: bool = False) -> Any:
    """``<kind>_spec`` is the leaf where the only key is "action" or "reward"; otherwise the Composite."""

    def getter(env: EnvSpecs) -> Any:
        spec = getattr(env, _GROUPS[kind])[f"full_{kind}_spec"]
        if not full and kind in ("action", "reward") and spec.keys(True, True) == [kind]:
            spec = spec[kind]
        return spec[(0,) * len(env.batch_size)] if unbatched and env.batch_size else spec

    def setter(env: EnvSpecs, spec: Any) -> None:
        env._declare_spec(kind, spec.expand(*env.batch_size, *spec.shape) if unbatched else spec)

    return property(getter, setter, doc=f"The {kind} spec{' of one environment' if unbatched else ''}.")


def _group_property(group: str, doc: str) -> Any:
    def getter(env: EnvSpecs) -> Composite:
        return env._derived_value(group, lambda: env._assemble_specs(group))

    def setter(env: EnvSpecs, specs: Composite) -> None:
        for name, spec in specs.items():
            env._declare_spec(name.removeprefix("full_").removesuffix("_spec"), spec)

    return property(getter, setter, doc=doc)


def _keys_property(kind: str) -> Any:
    def getter(env: EnvSpecs) -> list[Key]:
        def find() -> list[Key]:
            keys = getattr(env, f"full_{kind}_spec").keys(True, True)
            return sorted(keys, key=lambda key: (len(path(key)), path(key)))

        # Scripts add observations and state to a spec in place, and no step asks for their keys.
        return find() if kind in ("observation", "state") else env._derived_value(kind, find)

    return property(getter, doc=f"The keys of the {kind} spec, outermost first.")


def _key_property(kind: str) -> Any:
    def getter(env: EnvSpecs) -> Key:
        keys = getattr(env, f"{kind}_keys")
        if len(keys) != 1:
            raise KeyError(f"There is no single {kind} key: the keys are {keys}. Use {kind}_keys.")
        return keys[0]

    return property(getter, doc=f"The only {kind} key.")


class EnvSpecs(nn.Module):
    """The part of ``EnvBase`` that describes its inputs and outputs."""

    input_spec = _group_property("input_spec", "The full action and state specs.")
    output_spec = _group_property("output_spec", "The full observation, reward and done specs.")
    observation_spec = _spec_property("observation", full=False)
    action_spec = _spec_property("action", full=False)
    reward_spec = _spec_property("reward", full=False)
    done_spec = _spec_property("done", full=False)
    state_spec = _spec_property("state", full=False)
    full_observation_spec = _spec_property("observation", full=True)
    full_action_spec = _spec_property("action", full=True)
    full_reward_spec = _spec_property("reward", full=True)
    full_done_spec = _spec_property("done", full=True)
    full_state_spec = _spec_property("state", full=True)
    observation_spec_unbatched = _spec_property("observation", full=False, unbatched=True)
    action_spec_unbatched = _spec_property("action", full=False, unbatched=True)
    reward_spec_unbatched = _spec_property("reward", full=False, unbatched=True)
    done_spec_unbatched = _spec_property("done", full=False, unbatched=True)
    state_spec_unbatched = _spec_property("state", full=False, unbatched=True)
    full_observation_spec_unbatched = _spec_property("observation", full=True, unbatched=True)
    full_action_spec_unbatched = _spec_property("action", full=True, unbatched=True)
    full_reward_spec_unbatched = _spec_property("reward", full=True, unbatched=True)
    full_done_spec_unbatched = _spec_property("done", full=True, unbatched=True)
    full_state_spec_unbatched = _spec_property("state", full=True, unbatched=True)
    observation_keys = _keys_property("observation")
    action_keys = _keys_property("action")
    reward_keys = _keys_property("reward")
    done_keys = _keys_property("done")
    state_keys = _keys_property("state")
    action_key = _key_property("action")
    reward_key = _key_property("reward")
    done_key = _key_property("done")

    _batch_size = torch.Size()
    _device: torch.device | None = None

    # These two are made when they are first used: a subclass may set specs before `super().__init__()`.
    @functools.cached_property
    def _declared_specs(self) -> dict[str, Composite]:
        return {}

    @functools.cached_property
    def _derived_values(self) -> dict[str, Any]:
        return {}

    def _derived_value(self, name: str, compute: Callable[[], Any]) -> Any:
        if name not in self._derived_values:
            self._derived_values[name] = compute()
        return self._derived_values[name]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_derived_values": {}}

    def empty_cache(self) -> None:
        """Forget what was derived from the specs."""
        self._derived_values.clear()

    @property
    def batch_size(self) -> torch.Size:
        """The leading dimensions of every input and output: one index for each environment."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, batch_size: Any) -> None:
        self.__dict__["_batch_size"] = torch.Size(batch_size)
        for spec in self._declared_specs.values():
            spec.shape = self._batch_size
        self.empty_cache()

    @property
    def device(self) -> torch.device | None:
        """Where outputs are put. None leaves them where they are made."""
        return self._device

    @device.setter
    def device(self, device: Any) -> None:
        self.__dict__["_device"] = None if device is None else as_device(device)
        for kind, spec in self._declared_specs.items():
            self._declared_specs[kind] = spec.to(self._device)
        self.empty_cache()

    @property
    def shape(self) -> torch.Size:
        return self.batch_size

    @property
    def ndim(self) -> int:
        return len(self.batch_size)

    def numel(self) -> int:
        """The number of environments."""
        return self.batch_size.numel()

    def _declare_spec(self, kind: str, spec: Any) -> None:
        if not hasattr(spec, "is_in"):
            raise TypeError(f"The {kind} spec must be a spec from rlrs.data, but got {type(spec).__name__}.")
        if spec.shape[: self.ndim] != self.batch_size:
            raise ValueError(
                f"The {kind} spec has shape {list(spec.shape)}, which does not begin with the environment's "
                f"batch size, {list(self.batch_size)}. Expand it first."
            )
        if hasattr(spec, "keys") and not isinstance(spec, Composite):
            raise TypeError(
                f"The {kind} spec is a {type(spec).__module__} Composite. Import it from rlrs.data."
            )
        if not isinstance(spec, Composite):
            spec = Composite({kind: spec}, shape=self.batch_size)
        spec = spec.to(self.device)
        self._declared_specs[kind] = _with_both_flags(spec) if kind == "done" else spec
        self.empty_cache()

    def _default_spec(self, kind: str) -> Composite:
        spec = Composite(shape=self.batch_size, device=self.device)
        device = self.device or _device_of(self._declared_specs.get("action"))
        if kind == "reward":
            spec["reward"] = Unbounded((*self.batch_size, 1), device=device)
        elif kind == "done":
            spec["done"] = flag_spec((*self.batch_size, 1), device)
            _with_both_flags(spec)
        else:
            self._declared_specs[kind] = spec
        return spec

    def _assemble_specs(self, group: str) -> Composite:
        declared = self._declared_specs
        parts = {
            f"full_{kind}_spec": declared[kind] if kind in declared else self._default_spec(kind)
            for kind, where in _GROUPS.items()
            if where == group
        }
        return Composite(parts, shape=self.batch_size, device=self.device)

    @property
    def specs(self) -> Composite:
        """``input_spec`` and ``output_spec``."""
        return Composite(output_spec=self.output_spec, input_spec=self.input_spec, shape=self.batch_size)

    @property
    def reset_keys(self) -> list[Key]:
        """A ``"_reset"`` key beside each ``"done"`` key, outermost first."""
        return self._derived_value(
            "reset", lambda: [sibling(key, "_reset") for key in self.done_keys if path(key)[-1] == "done"]
        )

    def _latest_masks(self) -> dict[tuple[str, ...], Any] | None:
        """The action masks that a simulator gave last, stored or not. None before its first reset."""
        return {}

    def fake_tensordict(self) -> TensorDictBase:
        """Zeros with the keys, shapes and dtypes of one step."""
        fake = self.full_state_spec.zero().update(self.full_action_spec.zero())
        fake.update(self.full_observation_spec.zero()).update(self.full_done_spec.zero())
        after = self.full_observation_spec.zero().update(self.full_reward_spec.zero())
        return fake.set("next", after.update(self.full_done_spec.zero()))

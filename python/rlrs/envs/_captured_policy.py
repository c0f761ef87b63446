"""A policy whose steps are replayed, where that is known to be safe or the user asks for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensordict.nn
import torch
from tensordict import TensorDictBase
from torch import nn

from rlrs import modules
from rlrs._capture import Captured
from rlrs.envs._frames import Frame, Key, leaves, nest
from rlrs.modules import _networks, _output_specs, _probabilistic

__all__: list[str] = []

Policy = Callable[[TensorDictBase], TensorDictBase]


def _classes(*namespaces: Any) -> set[type]:
    return {each for namespace in namespaces for each in vars(namespace).values() if isinstance(each, type)}


# These exact classes have no Python state, and no effect but their outputs.
_KNOWN = frozenset(
    _classes(nn, torch.distributions, tensordict.nn, modules, _networks, _probabilistic, _output_specs)
)
# Attributes at which they keep a function or a class that they call.
_CALLED = ("module", "function", "distribution_class", "scale_mapping")


def _is_known(module: Any) -> bool:
    state = vars(module)
    hooks = [*state["_forward_pre_hooks"].values(), *state["_forward_hooks"].values()]
    called = [state[name] for name in _CALLED if name in state and state[name] is not nn.functional.softplus]
    return (
        type(module) in _KNOWN
        and all(hook is _output_specs._project_outputs for hook in hooks)
        and all(isinstance(each, type) and each in _KNOWN for each in called)
        and not {"forward", "_compiled_call_impl"}
        & {name for name, value in state.items() if value is not None}
    )


def has_only_known_modules(policy: Any) -> bool:
    """Whether ``policy`` is on the CPU, and is made of torch's layers, tensordict's wrappers and ours, unhooked."""
    return (
        isinstance(policy, nn.Module)
        and not (nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
        and all(map(_is_known, policy.modules()))
        and all(each.is_cpu for each in policy.parameters())
    )


def other_entries(
    policy: Policy, batch_size: torch.Size, device: Any, carried: dict[Key, Any], observed: dict[Key, Any]
) -> dict[Key, Any]:
    """The entries of a step after ``policy`` has run on it, but for those that are still as ``observed``."""
    found = leaves(policy(nest({**carried, **observed}, batch_size, device)))
    return {key: value for key, value in found.items() if value is not observed.get(key)}


class CapturedPolicy:
    """Calls ``policy`` through ``rlrs.capture``, on TensorDicts or on frames.

    Args:
        policy: It returns the TensorDict that it is given.
        source: The user's module, which is captured only while it is known to be safe, and without a warning where
            it is not. None captures ``policy`` whatever it is made of.
    """

    # A recording costs as much as some fifty steps, so a few steps alone are not worth one.
    _EAGER_STEPS = 8

    def __init__(self, policy: Policy, source: Any) -> None:
        self._policy, self._eager_steps = policy, 0 if source is None else self._EAGER_STEPS
        admits = None if source is None else functools.partial(has_only_known_modules, source)
        self.on_tensordicts, self.on_entries = (
            Captured(each, "warn" if source is None else "ignore", admits, name="The policy")
            for each in (policy, functools.partial(other_entries, policy))
        )
        self._recording: Any = None

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._eager_steps -= 1
        return (self._policy if self._eager_steps >= 0 else self.on_tensordicts)(tensordict)

    def other_entries(
        self, batch_size: torch.Size, device: Any, carried: dict[Key, Any], observed: dict[Key, Any]
    ) -> dict[Key, Any]:
        self._eager_steps -= 1
        if self._eager_steps >= 0:
            return other_entries(self._policy, batch_size, device, carried, observed)
        others = self.on_entries(batch_size, device, carried, observed)
        self._recording, self._keys = self.on_entries.replayed_flat(), [*carried, *observed]
        return others

    def begin(self) -> None:
        """Called before each stretch of steps, between two of which the thread or torch's modes may differ."""
        if self._recording is not None and not self._recording.suits_thread():
            self._recording = None

    def replay(self, carried: dict[Key, Any], frame: Frame) -> dict[Key, Any] | None:
        """``other_entries`` as arrays, with no tensor made; or None, if that method has to be called."""
        if self._recording is None or [*carried, *frame] != self._keys:
            return None
        return self.on_entries.replay_arrays(self._recording, [*carried.values(), *frame.values()])

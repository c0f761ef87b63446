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
from rlrs._torch import forward_hooks
from rlrs.envs._frames import Frame, Key, nest
from rlrs.envs._groups import describes_group, flatten, unflatten
from rlrs.modules import _base, _multiagent_layers, _networks, _probabilistic

Policy = Callable[[TensorDictBase], TensorDictBase]


def _classes(*namespaces: Any) -> set[type]:
    return {each for namespace in namespaces for each in vars(namespace).values() if isinstance(each, type)}


# These exact classes have no Python state, and no effect but their outputs.
_KNOWN = frozenset(
    _classes(
        nn, torch.distributions, tensordict.nn, modules, _multiagent_layers, _networks, _probabilistic, _base
    )
)
# Attributes at which they keep a function or a class that they call.
_CALLED = ("module", "function", "distribution_class", "scale_mapping")


def _is_known(module: Any) -> bool:
    state = vars(module)
    called = [state[name] for name in _CALLED if name in state and state[name] is not nn.functional.softplus]
    return (
        type(module) in _KNOWN
        and all(hook is _base._project_outputs for hook in forward_hooks(module))
        and all(isinstance(each, type) and each in _KNOWN for each in called)
        and state.get("forward") is None
    )


def has_only_known_modules(policy: Any) -> bool:
    """Whether ``policy`` is on the CPU, and is only torch's, tensordict's and our modules, unhooked."""
    return (
        isinstance(policy, nn.Module)
        and all(map(_is_known, policy.modules()))
        and all(each.is_cpu for each in policy.parameters())
    )


def other_entries(
    policy: Policy, batch_size: torch.Size, device: Any, carried: dict[Key, Any], observed: dict[Key, Any]
) -> dict[Key, Any]:
    """The entries of a step after ``policy`` has run on it, but for those that are still as ``observed``."""
    build = unflatten if any(map(describes_group, carried)) else nest
    found = flatten(policy(build({**carried, **observed}, batch_size, device)))
    return {key: value for key, value in found.items() if value is not observed.get(key)}


class CapturedPolicy:
    """Calls ``policy`` through ``rlrs.capture``, on TensorDicts or on frames.

    Args:
        policy: It returns the TensorDict that it is given.
        module: The user's policy, which ``policy`` calls.
        insists: Capture whatever ``module`` is made of, and warn if that fails. Otherwise it is captured
            only while it is known to be safe, and quietly.
    """

    # A recording costs as much as some fifty steps, so a few steps alone are not worth one.
    _EAGER_STEPS = 8

    def __init__(self, policy: Policy, module: Any, insists: bool) -> None:
        self._policy, self._eager_steps = policy, 0 if insists else self._EAGER_STEPS
        self._is_known = functools.partial(has_only_known_modules, module)
        capture = functools.partial(
            Captured,
            on_refusal="warn" if insists else "ignore",
            admits=None if insists else self._is_known,
            name="The policy",
        )
        self.on_tensordicts = capture(policy)
        self.on_entries = capture(functools.partial(other_entries, policy), copies=True)
        self._shortcut: Any = None

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._eager_steps -= 1
        return (self._policy if self._eager_steps >= 0 else self.on_tensordicts)(tensordict)

    def other_entries(
        self, batch_size: torch.Size, device: Any, carried: dict[Key, Any], observed: dict[Key, Any]
    ) -> dict[Key, Any]:
        self._eager_steps -= 1
        if self._eager_steps >= 0:
            return other_entries(self._policy, batch_size, device, carried, observed)
        self._shortcut = None
        others = self.on_entries(batch_size, device, carried, observed)
        self._shortcut, self._keys = self.on_entries.shortcut(), [*carried, *observed]
        # Nothing that an environment does changes a known module, so that is looked at once a batch.
        self._each_step = self._shortcut is not None and not self._is_known()
        return others

    def begin(self) -> None:
        """Called before each batch of steps."""
        if self._shortcut is not None and not self._shortcut.is_current():
            self._shortcut = None

    def replay(self, carried: dict[Key, Any], frame: Frame) -> dict[Key, Any] | None:
        """``other_entries`` as arrays, with no tensor made; or None, if that method has to be called."""
        shortcut = self._shortcut
        if (
            shortcut is None
            or [*carried, *frame] != self._keys
            or (self._each_step and not shortcut.is_current())
        ):
            return None
        return shortcut([*carried.values(), *frame.values()])

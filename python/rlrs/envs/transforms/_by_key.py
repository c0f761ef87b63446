"""Decorators with which a user's transform describes one entry, and not a whole Composite."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rlrs.data.tensor_specs import Composite
from rlrs.envs._frames import Key

_Method = Callable[[Any, Any], Any]


def _changed(transform: Any, method: _Method, specs: Composite, ins: list[Key], outs: list[Key]) -> Composite:
    specs = specs.clone()
    for source, target in zip(ins, outs, strict=True):
        if source in specs.keys(True, True):
            specs[target] = method(transform, specs[source].clone())
    return specs


def _apply_to_composite(function: _Method) -> _Method:
    """Calls a ``transform_*_spec`` method on the spec of each of ``in_keys``, for that of ``out_keys``."""

    @functools.wraps(function)
    def method(self: Any, observation_spec: Any) -> Any:
        if not isinstance(observation_spec, Composite):
            return function(self, observation_spec)
        return _changed(self, function, observation_spec, self.in_keys, self.out_keys)

    return method


def _apply_to_composite_inv(function: _Method) -> _Method:
    """The same for ``transform_input_spec``, where ``out_keys_inv`` take the place of ``in_keys_inv``."""

    @functools.wraps(function)
    def method(self: Any, input_spec: Composite) -> Composite:
        if "full_action_spec" in input_spec:
            parts = {name: method(self, spec) for name, spec in input_spec.items()}
            return Composite(parts, shape=input_spec.shape, device=input_spec.device)
        specs = _changed(self, function, input_spec, self.in_keys_inv, self.out_keys_inv)
        return specs.exclude(*[key for key in self.in_keys_inv if key not in self.out_keys_inv])

    return method

"""A shortcut for writing a transform's specs. Scripts import it as ``_apply_to_composite``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rlrs.data import Composite, TensorSpec

SpecMethod = Callable[[Any, Any], TensorSpec]


def apply_to_composite(function: SpecMethod) -> SpecMethod:
    """Lets a ``transform_*_spec`` method be written for one leaf.

    It gets a copy of the spec of each of ``in_keys``, and returns the spec of the matching out key.
    """

    @functools.wraps(function)
    def for_each_key(self: Any, spec: TensorSpec) -> TensorSpec:
        if not isinstance(spec, Composite):
            return function(self, spec)
        result = spec.clone()
        for in_key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            if in_key in result.keys(include_nested=True, leaves_only=True):
                result[out_key] = function(self, result[in_key].clone())
        return result

    return for_each_key

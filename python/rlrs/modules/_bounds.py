"""The bounds of an action, from a spec that may describe a batch of environments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def repeated_dims(*bounds: Tensor) -> int:
    """How many leading dimensions of ``bounds``, short of the last, only repeat their first entry."""
    dims = 0
    while all(b.ndim > 1 and len(b) and torch.equal(b, b[0].expand_as(b)) for b in bounds):
        dims, bounds = dims + 1, tuple(bound[0] for bound in bounds)
    return dims


def without_repeats(bound: Any) -> Any:
    """One environment's bound, where all have the same. It broadcasts over a batch of any size."""
    if type(bound) is not Tensor or bound.is_meta:
        return bound
    dims = repeated_dims(bound)
    return bound[(0,) * dims] if dims else bound


def fitted(bound: Tensor, repeats: int, action: Tensor) -> Tensor:
    """``bound``, less its ``repeated_dims`` unless ``action`` has them too."""
    return bound[(0,) * repeats] if repeats and action.shape[-bound.ndim :] != bound.shape else bound


def has_bounds(spec: Any) -> bool:
    """Whether a spec has a ``low`` and a ``high`` other than the limits of its dtype."""
    space: Any = getattr(spec, "space", None)
    if not hasattr(space, "low"):
        return False
    limits = (torch.finfo if space.low.is_floating_point() else torch.iinfo)(space.low.dtype)
    return bool(((space.low != limits.min) | (space.high != limits.max)).any())


def enclosing_bounds(spec: Any) -> tuple[Tensor, Tensor] | None:
    """``low`` and ``high``, ``[actions]``, around those of every row of a spec; None unless finite."""
    if not has_bounds(spec):
        return None
    low, high = (torch.atleast_2d(bound).flatten(0, -2) for bound in (spec.space.low, spec.space.high))
    return (low.amin(0), high.amax(0)) if (high - low).isfinite().all() else None

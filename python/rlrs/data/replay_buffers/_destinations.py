"""Sampling into ``out`` where a GPU may have it: in the device's memory, or pinned and still being read."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlrs._transfer import Pair, carry, mapped, wait_for_gpus
from rlrs.data.replay_buffers._indexing import is_batch, leaves_in


def about_to_change(out: Any) -> list[Tensor]:
    """Returns its tensors. A pending ``backward`` that needs them raises, as after any change in place."""
    tensors = leaves_in(out)
    torch.autograd.graph.increment_version(tensors)
    # Nothing tells which stream a copy from pinned memory is on.
    if torch.cuda.is_initialized() and any(each.is_cpu and each.is_pinned() for each in tensors):
        wait_for_gpus()
    return tensors


def _require_apart(tensors: list[Tensor]) -> None:
    """Refuses an ``out`` whose entries are not each a block of memory of its own, on one device."""
    if len({each.device for each in tensors}) > 1:
        raise ValueError("Cannot sample into out: its entries are on different devices.")
    if not all(each.is_contiguous() for each in tensors):
        raise ValueError("Cannot sample into out: an entry is not contiguous. Pass an earlier batch.")
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors if each.nbytes)
    if any(start < end for (_, end), (start, _) in itertools.pairwise(spans)):
        raise ValueError(
            "Cannot sample into out: two of its entries share memory. Pass an earlier batch, or a clone."
        )


def _pairs(batch: Any, out: Any, lengths: set[int], path: tuple[Any, ...] = ()) -> Iterator[Pair]:
    name = repr(path[0] if len(path) == 1 else path) if path else "the rows"
    if isinstance(batch, Tensor) and isinstance(out, Tensor):
        fits = out.ndim and len(out) in (*lengths, len(batch)) and len(out) >= len(batch)
        if not fits or (out.dtype, out.shape[1:]) != (batch.dtype, batch.shape[1:]):
            raise ValueError(
                f"out has {name} as {out.dtype} of shape {list(out.shape)}, but the batch needs "
                f"{batch.dtype} of shape {list(batch.shape)}."
            )
        yield batch, out.detach()[: len(batch)]
    elif (parts := _parts(batch)) is not None and (places := _parts(out)) is not None:
        for key, part in parts.items():
            yield from _pairs(part, places.get(key), lengths, (*path, key))
    elif batch is not None:
        raise ValueError(f"out lacks a tensor for {name}. Pass an earlier batch of this buffer.")


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    is_mapping = isinstance(value, dict) or (is_batch(value) and not is_non_tensor(value))
    return dict(value.items()) if is_mapping else None


def fill(out: Any, batch: Any, info: dict[Any, Any], lengths: set[int]) -> dict[Any, Any]:
    """Copies ``batch`` to the start of ``out``, or changes none of it. Returns ``info`` on the same device.

    Other entries of ``out`` stay. ``lengths`` are those that it may have where the batch is short.
    """
    _require_apart(tensors := leaves_in(out))
    pairs, device = list(_pairs(batch, out, lengths)), tensors[0].device

    def along(tensor: Tensor) -> Tensor:
        if tensor.device == device:
            return tensor
        pairs.append((tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device=device)))
        return pairs[-1][1]

    info = mapped(along, info, device)
    if on_host := [pair for pair in pairs if pair[0].is_cpu and not pair[1].is_cpu]:
        carry(on_host)
    for source, target in pairs:
        if not source.is_cpu or target.is_cpu:
            target.copy_(source)
    return info

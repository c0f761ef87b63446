"""Sampling into ``out`` where a GPU may have it: in the device's memory, or pinned and still being read."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from rlrs._transfer import CPU, carry, mapped, wait_for_gpus
from rlrs.data.replay_buffers._indexing import leaves_in, trim


def about_to_change(out: Any) -> list[Tensor]:
    """Returns its tensors. A pending ``backward`` that needs them raises, as after any change in place."""
    tensors = leaves_in(out)
    torch.autograd.graph.increment_version(tensors)
    # Nothing tells which stream a copy from pinned memory is on.
    if torch.cuda.is_initialized() and any(each.is_cpu and each.is_pinned() for each in tensors):
        wait_for_gpus()
    return tensors


def require_apart(tensors: list[Tensor]) -> None:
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


def host_twin(out: Any, tensors: list[Tensor]) -> Any:
    """Empty tensors on the host that are laid out as ``out``, which is on a device."""
    require_apart(tensors)
    return mapped(lambda each: torch.empty(each.shape, dtype=each.dtype, device=CPU), out, CPU)


def fill(out: Any, twin: Any, info: dict[Any, Any], own_keys: bool) -> dict[Any, Any]:
    """Copies the rows in ``twin`` to ``out``, and ``info`` with them. Returns that on the device."""
    # An earlier batch's index is replaced, never overwritten.
    own = ("index", "index_generation", "priority_weight") if own_keys else ()
    is_short = isinstance(info["index"], Tensor) and len(info["index"]) < len(leaves_in(twin)[0])
    sources, targets = (leaves_in(trim(x, len(info["index"])) if is_short else x, own) for x in (twin, out))
    pairs, device = list(zip(sources, (each.detach() for each in targets), strict=True)), targets[0].device

    def along(tensor: Tensor) -> Tensor:
        pairs.append((tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device=device)))
        return pairs[-1][1]

    info = mapped(along, info, device)
    carry(pairs)
    return info

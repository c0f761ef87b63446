"""Running a value network on a batch of steps and on the steps that follow them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey, expand_right
from torch import Tensor

from rlrs._capture import is_recording
from rlrs.objectives._networks import frozen

from ._equations import trace_ends


def held_out(network: Any, inputs: TensorDictBase) -> Any:
    """``frozen(network)``; or, if no gradient is wanted for ``inputs``, a context with no graph at all."""
    tracked = torch.is_grad_enabled() and any(
        isinstance(leaf, Tensor) and leaf.requires_grad for leaf in inputs.values(True, True)
    )
    if tracked and isinstance(network, torch.nn.Module):
        return frozen(network)
    return torch.set_grad_enabled(tracked)


def network_inputs(
    tensordict: TensorDictBase, after: TensorDictBase, in_keys: list[NestedKey], value_key: NestedKey
) -> tuple[TensorDictBase, TensorDictBase]:
    """What the network reads of each step, and of what came ``after`` it. Writing to these changes no batch.

    A stored value comes along, for a network that skips existing outputs.
    """
    now = tensordict.select(*in_keys, value_key, strict=False)
    following = after.select(*in_keys, value_key, strict=False)
    for key in in_keys:
        current, later = now.get(key, None), following.get(key, None)
        if not (isinstance(current, Tensor) and isinstance(later, Tensor)) or current.shape != later.shape:
            continue
        if later.is_floating_point():
            # NaN marks a next observation that was not kept; the step's own is the nearest one.
            following.set(key, torch.where(later.isnan(), current, later))
    return now, following


def shifted_values(
    run: Callable[[TensorDictBase], Tensor],
    now: TensorDictBase,
    following: TensorDictBase,
    apart: Tensor,
    dim: int,
) -> tuple[Tensor, Tensor]:
    """The values of ``now`` and ``following`` from one call of ``run``.

    A step's next observation is the following step's observation, except at the last step and where
    ``apart``, of the batch's shape, is true. There it is put into the sequence, after its step.
    """
    steps = apart.shape[dim]
    extra = trace_ends(apart, dim).long()
    time = torch.arange(steps, device=apart.device).view([steps] + [1] * (apart.ndim - 1 - dim))
    slot = time + extra.cumsum(dim) - extra
    shape = list(apart.shape)
    # A graph cannot take its shapes from the data, so it makes room for an extra entry after every step.
    static = torch.compiler.is_compiling() or is_recording()
    static = static or (apart.is_cuda and torch.cuda.is_current_stream_capturing())
    shape[dim] = 2 * steps if static or apart.numel() == 0 else int(slot.max()) + 2
    # Each slot's index into `now` and `following` laid end to end. Spare slots repeat the first step.
    time = time.expand(apart.shape)
    source = slot.new_zeros(shape).scatter(dim, slot + 1, time + steps).scatter(dim, slot, time)

    def take(values: Tensor, index: Tensor) -> Tensor:
        return values.gather(dim, expand_right(index, [*index.shape, *values.shape[index.ndim :]]))

    sequence = TensorDict(batch_size=shape, device=now.device)
    for key, current in now.items(True, True):
        sequence.set(key, take(torch.cat([current, following.get(key, current)], dim), source))
    values = run(sequence)
    return take(values, slot), take(values, slot + 1)

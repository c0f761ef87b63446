"""What a CUDA graph does in place of a recorded operation that would wait for the device, or be slow."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from rlrs import _torch
from rlrs._capture._optimizers import Members, adam
from rlrs._capture._trace import Op, Trace, Unreplayable

aten = torch.ops.aten


def _normal(mean: Any, std: Tensor, *, generator: Any = None) -> Tensor:
    _torch.ASSERT((std >= 0).all())
    shape = torch.broadcast_shapes(torch.as_tensor(mean).shape, std.shape)
    return std.new_empty(shape).normal_(generator=generator) * std + mean


def _put_where(target: Tensor, masks: list[Tensor], value: Tensor, accumulate: bool = False) -> Tensor:
    if len(masks) > 1 or value.numel() > 1 or accumulate:
        raise Unreplayable("its shapes depend on a mask")
    mask = masks[0].reshape(*masks[0].shape, *[1] * (target.ndim - masks[0].ndim))
    return target.copy_(torch.where(mask, value.reshape(()), target))


def _fused_adam(
    numbers: list[float], rate: Tensor | None, schedule: Tensor, members: Members, **form: bool
) -> None:
    """``adam`` in one kernel, which takes all but the learning rate as fixed ``numbers``."""
    decay, eps, rest1, _, rest2, *_ = numbers
    parameters, grads, steps, means, squares, *largest = map(list, zip(*members, strict=True))
    _torch.foreach_add_(steps, 1)
    if steps[0].device != parameters[0].device:
        steps = list(torch.stack(steps).to(parameters[0].device).unbind())
    (_torch.fused_adamw_ if form["decoupled"] else _torch.fused_adam_)(
        *(parameters, grads, means, squares, largest[0] if largest else [], steps),
        lr=schedule[0] if rate is None else rate.reshape(()).float(),
        beta1=1 - rest1,
        beta2=1 - rest2,
        weight_decay=decay,
        eps=eps,
        amsgrad=form["amsgrad"],
        maximize=form["maximize"],
    )


def can_fuse(op: Op, trace: Trace) -> bool:
    """Whether it is a step of Adam whose tensors torch's fused kernel takes."""
    if op.func is not adam:
        return False
    members = op.args[2]
    alike = [(parameter, ref) for parameter, grad, _, *state in members for ref in (grad, *state)]
    devices = [{trace.buffers[member[at].buffer].device for member in members} for at in (0, 2)]
    return (
        all(len(each) == 1 for each in devices)
        and all(ref.dtype is torch.float32 for member in members for ref in member)
        and all(x.strides == y.strides and x.end - x.offset == math.prod(x.shape) for x, y in alike)
    )


def form_of(op: Op, fixed: dict[int, list[float]]) -> Any:
    """A function of tensors, or None for ``op`` itself. ``fixed`` is that of ``Stages``."""
    if op.func in (aten.normal.Tensor_Tensor, aten.normal.float_Tensor):
        return _normal
    if op.func is aten.index_put_.default and any(each and each.dtype is torch.bool for each in op.args[1]):
        return _put_where
    if op.func is adam and op.args[1].buffer in fixed:
        return functools.partial(_fused_adam, fixed[op.args[1].buffer])
    return op.equations

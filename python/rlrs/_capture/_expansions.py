"""Operations that are replayed as the simpler ones that they come down to.

The simpler ones are found by recording a function of tensors once more, on zeros of the same layouts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlrs import _torch
from rlrs._capture import _recorder
from rlrs._capture._trace import Op, Ref, Trace, Unreplayable, flat

aten = torch.ops.aten

# torch's own decompositions of these are as exact as its kernels, and no slower once they are fused.
_DECOMPOSED = """
    binary_cross_entropy_backward binary_cross_entropy_with_logits celu elu_backward gelu_backward glu
    glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh_backward
    huber_loss_backward leaky_relu_backward log_sigmoid_backward log_sigmoid_forward logit mish_backward
    native_batch_norm native_batch_norm_backward native_dropout_backward native_group_norm
    native_group_norm_backward native_layer_norm_backward nll_loss_backward nll_loss_forward
    nll_loss2d_backward nll_loss2d_forward _prelu_kernel _prelu_kernel_backward silu_backward softshrink
"""
_EXPANSIONS: dict[Any, Callable[..., Any]] = {}


def expand_as(operator: Any, function: Callable[..., Any]) -> None:
    """Has replays on the CPU do what ``function`` does, where they can, in place of ``operator``."""
    _EXPANSIONS[operator] = function


def expansion_of(op: Op) -> Callable[..., Any] | None:
    if op.aten and op.aten.name.removesuffix("_") in _DECOMPOSED.split():
        return _torch.decomposition_table.get(op.func)
    return op.equations or _EXPANSIONS.get(op.func)


def linear_scan(a: Tensor, b: Tensor, ends: Tensor, dim: int) -> Tensor:
    """For expansions: ``x[t] = a[t] + b[t] * x[t+1]``, or ``a[t]`` at ``ends``. Here it returns zeros."""
    recorder = _recorder.current()
    with recorder.pause():
        out = a.new_zeros(a.shape)
        recorder.add(linear_scan, [a, b, ends, dim], results=out)
    return out


def expand(op: Op, function: Callable[..., Any], trace: Trace) -> list[Op] | None:
    """What ``function`` does with the arguments of ``op``, and then copies into the results of ``op``.

    ``trace`` gains buffers.
    """
    made = [ref for ref in op.results if ref is not None and ref not in op.written]
    stand_ins: dict[Ref, Tensor] = {}
    for ref in dict.fromkeys([*op.inputs(), *made]):
        buffer = trace.buffers[ref.buffer]
        zeros = torch.zeros(ref._replace(offset=0).end, dtype=ref.dtype, device=buffer.device)
        stand_ins[ref] = zeros.as_strided(ref.shape, ref.strides)
    recorder = _recorder.Recorder(lambda tensor: False)
    outer = {recorder.add_input(tensor): ref for ref, tensor in stand_ins.items()}
    args, kwargs = op.mapped(stand_ins.__getitem__)
    try:
        with torch.no_grad(), recorder.recording():
            results = list(flat(function(*args, **kwargs)))
        pairs = zip(op.results, results, strict=False)
        copies = [(ref, recorder.ref(tensor)) for ref, tensor in pairs if ref and ref in made and ref.end]
    except (Unreplayable, RuntimeError, AttributeError):
        return None
    if recorder.refusal or any(ref.shape != source.shape for ref, source in copies):
        return None
    inner = recorder.trace.buffers
    numbers = {number: trace.add_buffer(buffer) for number, buffer in enumerate(inner) if number not in outer}

    def outside(ref: Ref) -> Ref:
        if ref.buffer in numbers:
            return ref._replace(buffer=numbers[ref.buffer])
        return ref._replace(buffer=outer[ref.buffer].buffer, offset=outer[ref.buffer].offset + ref.offset)

    ops = [each.translated(outside, op.where) for each in recorder.trace.ops]
    for ref, source in copies:
        ops.append(Op(aten.copy_.default, [ref, outside(source)], {}, [ref], [ref], op.where))
    return ops

"""The torch operator ``rlrs::estimate``, its back ends and gradient, and a way around the dispatcher."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rlrs import _capture, _core, _torch

from ._checks import checked
from ._equations import Operands, empty_outputs, evaluate, log_depth_scan

_library = torch.library.Library("rlrs", "FRAGMENT")
# A factor is the tensor if one is given, and otherwise its entry in `numbers`.
_library.define(
    "estimate(str kind, int time_dim, float[] numbers, Tensor? gamma, Tensor? trace, Tensor? rho_max, "
    "Tensor reward, Tensor done, Tensor terminated, Tensor? value, Tensor? next_value, Tensor? log_pi, "
    "Tensor? log_mu) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_operator = torch.ops.rlrs.estimate.default


def estimate(kind: str, time_dim: int, operands: tuple[Any, ...]) -> Sequence[Tensor]:
    """The outputs of estimator ``kind``; ``operands`` are the fields of ``Operands``, unchecked."""
    # The dispatcher costs more than a short scan, so it is left out when nothing is there to observe the
    # call. The extension makes its own checks, and answers None to anything but plain CPU tensors.
    observed = is_compiling() or _torch.is_intercepted()
    if not observed:
        outputs = _core.estimate(kind, time_dim, operands)
        if outputs is not None:
            return outputs
    valid = checked(kind, time_dim, operands)
    if not observed and _is_plain(valid):
        if valid.reward.is_cpu:
            return _on_cpu(kind, time_dim, valid)
        if valid.reward.is_cuda:
            return _on_cuda(kind, time_dim, valid)
    if kind == "td0" and is_compiling():
        # It has no scan, so the compiler can fuse it with its neighbours.
        return evaluate(kind, time_dim, valid)
    return _dispatch(kind, time_dim, valid)


def _is_plain(operands: Operands) -> bool:
    """Whether the dispatcher would do nothing but choose the back end."""
    grad_enabled = torch.is_grad_enabled()
    return not any(
        type(x) is not Tensor or (grad_enabled and x.requires_grad) or x.is_neg()
        for x in operands
        if isinstance(x, Tensor)
    )


def _dispatch(kind: str, time_dim: int, operands: Sequence[Any]) -> list[Tensor]:
    numbers = [0.0 if isinstance(factor, Tensor) else factor for factor in operands[:3]]
    tensors = [factor if isinstance(factor, Tensor) else None for factor in operands[:3]]
    return _operator(kind, time_dim, numbers, *tensors, *operands[3:])


def _unpack(numbers: Sequence[float], tensors: Sequence[Any]) -> list[Any]:
    factors = [number if x is None else x for number, x in zip(numbers, tensors[:3], strict=True)]
    return [*factors, *tensors[3:]]


def _register(key: str, back_end: Callable[[str, int, Operands], list[Tensor]]) -> None:
    def kernel(kind: str, time_dim: int, numbers: list[float], *tensors: Tensor | None) -> list[Tensor]:
        operands = _unpack(numbers, tensors)
        if key == "CPU" and (outputs := _core.estimate(kind, time_dim, operands)) is not None:
            return list(outputs)
        # The operator can be called directly, and a back end trusts its shapes.
        return back_end(kind, time_dim, checked(kind, time_dim, operands))

    _library.impl("estimate", kernel, key)


def _on_cpu(kind: str, time_dim: int, operands: Operands) -> list[Tensor]:
    dtype = operands.reward.dtype
    if operands.reward.numel() == 0:
        return empty_outputs(kind, operands.reward)
    wide = torch.float64 if dtype == torch.float64 else torch.float32

    def plain(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if x.dtype != wide and x.dtype != torch.bool:
            x = x.to(wide, memory_format=torch.contiguous_format)
        readable = type(x) is Tensor and x.is_contiguous() and x.data_ptr() % x.element_size() == 0
        return x if readable else torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)

    with torch.no_grad():
        outputs = _core.estimate(kind, time_dim, [plain(x) for x in operands])
    if outputs is None:
        raise RuntimeError("The estimator was given a tensor that has no memory. Was its storage freed?")
    return [x if dtype == wide else x.to(dtype) for x in outputs]


#: The devices on which Triton has failed.
_without_triton: set[torch.device] = set()


@functools.cache
def _launcher() -> Any:
    from ._triton import launch

    return launch


def _on_cuda(kind: str, time_dim: int, operands: Operands) -> list[Tensor]:
    device = operands.reward.device
    if device not in _without_triton:
        try:
            with torch.cuda.device(device):
                return _launcher()(kind, time_dim, operands)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:  # Each tool that Triton lacks has an error of its own.
            _without_triton.add(device)
            warnings.warn(
                f"Triton cannot run on {device} ({type(error).__name__}: {error}). It needs a C compiler and "
                "Python.h. The value estimators use a slower scan in torch instead.",
                stacklevel=2,
            )
    return evaluate(kind, time_dim, operands)


class _Scan(torch.autograd.Function):
    """``x[t] = a[t] + b[t] * x[t+1]``, which is the reward-to-go of ``a`` with discounts ``b``."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, ends: Tensor, dim: int) -> Tensor:
        (x,) = _dispatch("reward_to_go", dim, (b, 1.0, 1.0, a, ends, ends, None, None, None, None))
        # Only the gradient of b needs x, and saving it would forbid changing the result in place.
        ctx.save_for_backward(b, ends, x if ctx.needs_input_grad[1] else None)
        ctx.dim = dim
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (b, ends, x), dim = ctx.saved_tensors, ctx.dim
        # y[t] = grad[t] + b[t-1] * y[t-1]: the same scan, with time reversed. The roll brings the last
        # step, which is an end, to the first.
        y = _Scan.apply(grad.flip(dim), b.roll(1, dim).flip(dim), ends.roll(1, dim).flip(dim), dim).flip(dim)
        return y, None if x is None else y * torch.where(ends, 0, x.roll(-1, dim)), None, None


def _with_autograd(kind: str, time_dim: int, numbers: list[float], *tensors: Tensor | None) -> list[Tensor]:
    # torch.func and forward mode cannot see into an operator, so they get plain torch throughout.
    transformed = _torch.is_transforming()
    if transformed or (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)):
        operands = checked(kind, time_dim, _unpack(numbers, tensors))
        return evaluate(kind, time_dim, operands, log_depth_scan if transformed else _Scan.apply)
    with _torch.skip_autograd():
        return _operator(kind, time_dim, numbers, *tensors)


def _in_replays(kind: str, time_dim: int, numbers: list[float], *tensors: Tensor | None) -> list[Tensor]:
    operands = checked(kind, time_dim, _unpack(numbers, tensors))
    return evaluate(kind, time_dim, operands, _capture.linear_scan)


def _fake(kind: str, time_dim: int, numbers: list[float], *tensors: Any) -> list[Tensor]:
    return empty_outputs(kind, tensors[3])


def _batched(
    info: Any, in_dims: Sequence[Any], kind: str, time_dim: int, numbers: list[float], *tensors: Any
) -> tuple[list[Tensor], list[int]]:
    """The rule for ``torch.vmap``: the mapped dimension becomes the first batch dimension."""
    dims = in_dims[3:]
    shape = [info.batch_size, *(size for dim, size in enumerate(tensors[3].shape) if dim != dims[3])]

    def leading(x: Tensor | None, dim: int | None) -> Tensor | None:
        if x is not None and dim is not None:
            x = x.movedim(dim, 0)
            x = x.reshape(*x.shape, *[1] * (len(shape) - x.ndim))
        return x if x is None or (x.ndim == 0 and len(shape) > 1) else x.expand(shape)

    outputs = _operator(kind, time_dim + (time_dim >= 0), numbers, *map(leading, tensors, dims))
    return outputs, [0] * len(outputs)


_register("CPU", _on_cpu)
_register("CUDA", _on_cuda)
_register("CompositeExplicitAutograd", evaluate)
_library.impl("estimate", _with_autograd, "Autograd")
_capture.expand_as(_operator, _in_replays)
torch.library.register_fake("rlrs::estimate", _fake, lib=_library)
torch.library.register_vmap("rlrs::estimate", _batched, lib=_library)

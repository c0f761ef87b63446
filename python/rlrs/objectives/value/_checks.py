"""What the estimators require of their arguments, and the errors and warnings that say so."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from rlrs import _torch
from rlrs._capture._recorder import current, is_recording
from rlrs.data.replay_buffers._episodes import DISCOUNTS

from ._equations import Operands

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_NAMES = ("reward", "done", "terminated", "state_value", "next_state_value", "log_pi", "log_mu")
_REQUIRED = {
    "reward_to_go": _NAMES[:3],
    "td0": (*_NAMES[:3], "next_state_value"),
    "td_lambda": (*_NAMES[:3], "next_state_value"),
    "gae": _NAMES[:5],
    "vtrace": _NAMES,
}


class MismatchError(ValueError, RuntimeError):
    """Tensors that do not fit together. Code written for torch or TorchRL catches a ``RuntimeError``."""


def checked(kind: str, time_dim: int, operands: Sequence[Any]) -> Operands:
    """``operands``, with each factor a float, a 0-dimensional tensor or a tensor of the rewards' shape."""
    reward = operands[3]
    for name, tensor in zip(_NAMES, operands[3:], strict=True):
        if tensor is not None or name in _REQUIRED[kind]:
            _check_tensor(name, tensor, reward)
    if kind != "td0" and not -reward.ndim <= time_dim < reward.ndim:
        raise MismatchError(
            f"time_dim={time_dim} is not a dimension of reward, whose shape is {list(reward.shape)}. "
            "The default layout is [*batch, time, features]: add a last dimension, or pass time_dim."
        )
    return Operands(
        _factor("gamma", operands[0], reward),
        _factor("c_thresh" if kind == "vtrace" else "lmbda", operands[1], reward),
        _factor("rho_thresh", operands[2], reward),
        *operands[3:],
    )


def _check_tensor(name: str, tensor: Any, reward: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(tensor).__name__}.")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, but it is nested or sparse. Pad it or densify it.")
    if tensor.shape != reward.shape:
        raise MismatchError(
            f"{name} has shape {list(tensor.shape)}, but reward has shape {list(reward.shape)}. "
            "They must be the same: nothing is broadcast. Use unsqueeze or expand on one of them."
        )
    _check_device(name, tensor, reward)
    if name in ("done", "terminated"):
        if tensor.dtype != torch.bool:
            raise MismatchError(f"{name} has dtype {tensor.dtype}, but must be torch.bool. Use .bool().")
    elif tensor.dtype not in _FLOATS:
        raise MismatchError(
            f"{name} has dtype {tensor.dtype}, but must be float32, float64, float16 or bfloat16. "
            "Use .float()."
        )
    elif tensor.dtype != reward.dtype:
        raise MismatchError(
            f"{name} has dtype {tensor.dtype}, but reward has dtype {reward.dtype}. "
            "Cast one of them with .to()."
        )


def _check_device(name: str, tensor: Tensor, reward: Tensor) -> None:
    if tensor.device != reward.device:
        raise MismatchError(
            f"{name} is on {tensor.device}, but reward is on {reward.device}. Move one of them with .to()."
        )


def _factor(name: str, factor: Any, reward: Tensor) -> float | Tensor:
    if isinstance(factor, (float, torch.SymFloat)):
        return factor  # type: ignore[return-value]
    if not isinstance(factor, Tensor):
        if isinstance(factor, (int, Real)):
            return float(factor)
        raise TypeError(f"{name} must be a number or a tensor, but got {type(factor).__name__}.")
    if factor.is_complex():
        raise MismatchError(f"{name} has dtype {factor.dtype}, but must be real.")
    if not factor.is_floating_point():
        factor = factor.float()
    single = factor.numel() == 1
    # As everywhere in torch, one number on the CPU goes with tensors on any device.
    if not (single and factor.is_cpu):
        _check_device(name, factor, reward)
    if single:
        return factor.reshape(())
    sizes = zip(reversed(factor.shape), reversed(reward.shape), strict=False)
    if factor.ndim > reward.ndim or any(size != 1 and size != wanted for size, wanted in sizes):
        raise MismatchError(
            f"{name} has shape {list(factor.shape)}, which does not expand to the shape of reward, "
            f"{list(reward.shape)}. Pass one number, or one for each step."
        )
    return factor.expand(reward.shape)


@_torch.assume_constant_result
def check_discount(estimator: Any) -> None:
    """Warn, once for each value of the estimator's gamma, if this process's n-step buffers have others.

    It is no part of a recording or a compiled graph: it runs while those are made.
    """
    with current().pause() if is_recording() else contextlib.nullcontext():
        # One C call, so that another thread may make a buffer meanwhile.
        theirs = set(DISCOUNTS.data.values())  # type: ignore[attr-defined]
        gamma = estimator.gamma
        if not theirs or gamma.numel() != 1 or gamma.is_meta:
            return
        # Reading gamma makes the host wait for a GPU, so it is read only when something has changed.
        state, before = (gamma, _torch.version(gamma), theirs), estimator._compared
        if before is not None and before[0] is gamma and before[1:] == state[1:]:
            return
        ours, estimator._compared = gamma.item(), state
        tolerance = max(torch.finfo(gamma.dtype).eps, 1e-7)
        if ours == estimator._warned_of or any(math.isclose(ours, g, rel_tol=tolerance) for g in theirs):
            return
        estimator._warned_of = ours
        warnings.warn(
            f"The batch has {estimator.tensor_keys.steps_to_next_obs!r}, and this process's n_step buffers "
            f"sum rewards with gamma={' or '.join(map(str, sorted(theirs)))}, but the next value is "
            f"discounted with gamma={ours:.6g}. Give both the same: loss.make_value_estimator(gamma=...).",
            stacklevel=2,
        )

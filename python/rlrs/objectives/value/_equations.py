"""The estimators in plain torch: the coefficients of ``x[t] = a[t] + b[t] * x[t+1]``, and a scan.

Gradients are taken through these, and a device without kernels of its own runs them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlrs._transfer import beside


class Operands(NamedTuple):
    """The arguments of one estimate. All tensors have one shape, except that a factor may be 0-dimensional.

    The first three are the factors: numbers or tensors. The last four are None where they are not read.
    """

    gamma: Any
    trace: Any  # λ, or V-trace's ceiling on c
    rho_max: Any
    reward: Tensor
    done: Tensor
    terminated: Tensor
    value: Any
    next_value: Any
    log_pi: Any
    log_mu: Any


Scan = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def empty_outputs(kind: str, reward: Tensor) -> list[Tensor]:
    return [reward.new_empty(reward.shape) for _ in range(2 if kind in ("gae", "vtrace") else 1)]


def trace_ends(done: Tensor, dim: int) -> Tensor:
    """``done``, and true at the last step too."""
    steps = done.shape[dim]
    last = torch.arange(steps, device=done.device) == steps - 1
    return done | last.view([steps] + [1] * (done.ndim - 1 - dim % done.ndim))


def log_depth_scan(a: Tensor, b: Tensor, ends: Tensor, dim: int) -> Tensor:
    """``x[t] = a[t] + b[t] * x[t+1]``, or ``a[t]`` at ``ends``, which include the last step.

    Each round doubles the number of steps that ``a`` and ``b`` cover. What lies past an end is selected
    away rather than multiplied by zero, so that a NaN stays in its own episode.
    """
    x, b, reach = a.clone(), torch.where(ends, 0, b), 1
    while reach < a.shape[dim]:
        x = x + b * torch.where(ends, 0, x.roll(-reach, dim))
        b = b * torch.where(ends, 0, b.roll(-reach, dim))
        ends = ends | ends.roll(-reach, dim)
        reach *= 2
    return x


def evaluate(kind: str, dim: int, operands: Operands, scan: Scan = log_depth_scan) -> list[Tensor]:
    """The outputs of estimator ``kind``, accumulated in at least float32."""
    dtype = operands.reward.dtype
    wide = torch.promote_types(dtype, torch.float32)
    cast: list[Any] = [x.to(wide) if isinstance(x, Tensor) and x.dtype != torch.bool else x for x in operands]
    return [x.to(dtype).contiguous() for x in _equations(kind, dim, Operands(*cast), scan)]


def _equations(kind: str, dim: int, operands: Operands, scan: Scan) -> list[Tensor]:
    """With ``V'`` zero where a step terminated, and ``G = r + γ V'``:

    ============  ===============  =====  ===========================================
    kind          a                b      x
    ============  ===============  =====  ===========================================
    reward_to_go  r                γ      the return
    gae           G - V            γ λ    the advantage
    td_lambda     G - b V'         γ λ    the return; ``b`` is 0 where the trace ends
    vtrace        ρ (G - V)        γ c    the value target less ``V``
    ============  ===============  =====  ===========================================
    """
    gamma, trace, rho_max, reward, done, terminated, value, next_value, log_pi, log_mu = operands
    if kind == "reward_to_go":
        ends = trace_ends(done, dim)
        return [scan(reward, gamma * torch.ones_like(reward), ends, dim)]

    next_value = torch.where(terminated, 0, next_value)
    returns = reward + gamma * next_value
    if kind == "td0":
        return [returns if value is None else returns - value]

    ends = trace_ends(done, dim)
    if kind == "vtrace":
        ratio = (log_pi - log_mu).exp()
        rho, c = ratio.clamp(max=beside(rho_max, ratio)), ratio.clamp(max=beside(trace, ratio))
        target = value + scan(rho * (returns - value), gamma * c, ends, dim)
        later = torch.where(ends | terminated, next_value, target.roll(-1, dim))
        return [rho * (reward + gamma * later - value), target]

    decay = gamma * trace * (~ends).to(reward.dtype)
    if kind == "gae":
        advantage = scan(returns - value, decay, ends, dim)
        return [advantage, advantage + value]

    returns = scan(returns - decay * next_value, decay, ends, dim)
    return [returns if value is None else returns - value]

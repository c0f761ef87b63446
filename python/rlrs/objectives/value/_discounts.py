"""Comparing an estimator's gamma with that of the buffers that sum rewards over several steps."""

from __future__ import annotations

import contextlib
import math
import warnings
from typing import Any

import torch

from rlrs import _torch
from rlrs._capture._recorder import current, is_recording
from rlrs.data.replay_buffers._episodes import DISCOUNTS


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

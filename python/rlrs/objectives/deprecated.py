"""The earlier variant of the REDQ loss."""

from __future__ import annotations

import dataclasses

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch

from rlrs.objectives._batch import assemble
from rlrs.objectives._encoders import encoding_once
from rlrs.objectives._off_policy import TransitionKeys
from rlrs.objectives.redq import REDQLoss

__all__ = ["REDQLoss_deprecated"]


class REDQLoss_deprecated(REDQLoss):
    """``REDQLoss``, with its arguments and its actor and critic losses, but:

    - ``"loss_alpha"`` and ``"entropy"`` use the actions drawn at ``s`` alone;
    - α takes no gradient once ``log_alpha`` is outside its bounds;
    - ``"td_error"`` is the absolute error;
    - the only outputs are the three losses, ``"alpha"`` and ``"entropy"``, whatever the reduction.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        action: NestedKey = "action"
        value: NestedKey = "state_value"
        log_prob: NestedKey = "action_log_prob"
        state_action_value: NestedKey = "state_action_value"

    _log_prob_field = "log_prob"
    _extra_outputs = ()

    @dispatch
    @encoding_once
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        alpha = self.alpha
        q = self._q(tensordict)
        loss_actor, _, log_prob = self._actor_terms(tensordict, alpha)
        with torch.no_grad():
            next_value, _ = self._next_value(tensordict, alpha, self._draw_subset())
            target = self._bootstrap(tensordict, next_value)
        loss_alpha = -self._bounded_log_alpha().exp() * (log_prob + self.target_entropy)

        outputs = {
            "loss_actor": self._average(loss_actor, tensordict, stacked=True),
            "loss_qvalue": self._average(self._distances(q, target), tensordict, stacked=True),
            "loss_alpha": self._average(loss_alpha, tensordict),
            "alpha": alpha,
            "entropy": -log_prob.mean(),
        }
        self._write_priority(tensordict, (q.detach() - target).abs().amax(0))
        return assemble(outputs, torch.Size())

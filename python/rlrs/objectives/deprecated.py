"""The earlier variant of the REDQ loss."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch

from rlrs.objectives import functional as F
from rlrs.objectives import max_entropy
from rlrs.objectives.batches import TransitionKeys, as_list, recorded
from rlrs.objectives.critics import evaluate_each, evaluate_subset, frozen, share_encoders
from rlrs.objectives.policies import sample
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

    @functools.wraps(REDQLoss.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        action_key, q_key = self.tensor_keys.action, self.tensor_keys.state_action_value
        actor, alpha = self.actor_network, self.alpha

        with self.frozen_borrowed("qvalue_network"):
            varying = [*as_list(action_key), *actor.out_keys]
            critics, actors_critics = share_encoders(self.qvalue_network, tensordict, varying)
            q = evaluate_each(critics, q_key, recorded(tensordict, actor, action_key))

        acted, log_prob = sample(actor, tensordict, action_key)
        max_entropy.count_action(self, acted, log_prob)
        with frozen(self.qvalue_network):
            actors_q = evaluate_each(actors_critics, q_key, tensordict, acted)
        loss_actor = -F.soft_value(actors_q, log_prob, alpha, stacked=True)  # α log π - Q

        with torch.no_grad():
            subset = torch.randperm(self.num_qvalue_nets)[: self.sub_sample_len]
            acted, next_log_prob = sample(self.target_actor_network, tensordict, action_key, at_next=True)
            next_q = evaluate_subset(
                self.target_qvalue_network, subset, q_key, tensordict, acted, at_next=True
            )
            next_value = F.soft_value(next_q.amin(0), next_log_prob, alpha)  # Q - α log π
            target = self.bootstrapped_target(tensordict, next_value)  # r + γ V(s')
        loss_qvalue = F.td_loss(q, target, self.loss_function, stacked=True)

        trained_alpha = max_entropy.bounded_log_alpha(self).exp()
        loss_alpha = F.temperature_loss(trained_alpha, log_prob, self.target_entropy)

        terms = {
            "loss_actor": self.reduce_rows(loss_actor, tensordict, stacked=True),
            "loss_qvalue": self.reduce_rows(loss_qvalue, tensordict, stacked=True),
            "loss_alpha": self.reduce_rows(loss_alpha, tensordict),
            "alpha": alpha,
            "entropy": -log_prob.detach().mean(),
        }
        self.write_priority(tensordict, (q.detach() - target).abs().amax(0))
        return self.make_outputs(terms)

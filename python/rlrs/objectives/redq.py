"""Randomized ensembled double Q-learning (Chen et al., 2021)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import functional as F
from rlrs.objectives import max_entropy
from rlrs.objectives.batches import TransitionKeys, as_list, declare_transitions, recorded
from rlrs.objectives.common import TD_ESTIMATORS, LossModule, ValueEstimators, require_defaults
from rlrs.objectives.critics import evaluate_each, evaluate_subset, frozen, share_encoders
from rlrs.objectives.policies import actor_keys, require_stochastic, sample

__all__ = ["REDQLoss"]


class REDQLoss(LossModule):
    """REDQ. With ``ã ~ π(·|s)``, ``a' ~ π(·|s')`` and a random subset ``M`` of the critics::

        loss_qvalue = mean_i distance(Q_i(s, a), r + γ * (min_{j∈M} Q_target_j(s', a') - α * log π(a'|s')))
        loss_actor  = mean_i α * log π(ã|s) - Q_i(s, ã)
        loss_alpha  = -α * (log π + target_entropy), over both ã and a'

    Also returns ``"alpha"``, ``"entropy"``, ``"state_action_value_actor"``, ``"action_log_prob_actor"``,
    ``"next.state_value"`` and ``"target_value"``, and writes the critics' largest squared error to the
    batch's ``"td_error"``. With ``reduction="none"`` each loss keeps the leading dimension of its mean.

    Args:
        actor_network: a probabilistic actor.
        qvalue_network: a list of critics, or one to replicate with new weights.
        num_qvalue_nets: the number of critics.
        sub_sample_len: the size of ``M``, at most one less than the number of critics.
        alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy: see ``SACLoss``.
        action_spec: gives the ``"auto"`` target entropy; by default the actor's spec.
        delay_qvalue: keep target critics.
        separate_losses: parameters shared with the actor are trained by the actor's loss alone.
        loss_function, reduction, use_prioritized_weights, scalar_output_mode, deactivate_vmap: see
            ``LossModule``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        action: NestedKey = "action"
        value: NestedKey = "state_value"
        sample_log_prob: NestedKey = "action_log_prob"
        state_action_value: NestedKey = "state_action_value"

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = TD_ESTIMATORS
    target_entropy = max_entropy.target_entropy
    delay_actor: bool = False

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        num_qvalue_nets: int = 10,
        sub_sample_len: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float = 0.1,
        max_alpha: float = 10.0,
        action_spec: Any = None,
        fixed_alpha: bool = False,
        target_entropy: str | float = "auto",
        delay_qvalue: bool = True,
        gSDE: bool = False,
        gamma: float | None = None,
        priority_key: NestedKey | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        self.refuse_moved_arguments(gamma, priority_key=priority_key)
        require_defaults(type(self).__name__, gSDE=(gSDE, False))
        require_stochastic(actor_network)
        super().__init__(loss_function, reduction, use_prioritized_weights, scalar_output_mode)
        self.num_qvalue_nets, self.delay_qvalue = num_qvalue_nets, delay_qvalue
        self.sub_sample_len = max(1, min(sub_sample_len, num_qvalue_nets - 1))

        self.register_network("actor_network", actor_network, target=self.delay_actor)
        self.register_network(
            "qvalue_network", qvalue_network, num_qvalue_nets, target=delay_qvalue, borrow=separate_losses
        )
        max_entropy.register_temperature(
            self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        outputs = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
        outputs += ["state_action_value_actor", "action_log_prob_actor", "next.state_value", "target_value"]
        self.out_keys = outputs
        self.set_keys(**actor_keys(self))

    def keys_changed(self) -> None:
        declare_transitions(self)
        max_entropy.infer_target_entropy(self)

    @property
    def alpha(self) -> Tensor:
        """α within its bounds, as a constant."""
        return max_entropy.bounded_log_alpha(self).detach().exp()

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        action_key, q_key = self.tensor_keys.action, self.tensor_keys.state_action_value
        actor, alpha = self.actor_network, self.alpha
        subset = torch.randperm(self.num_qvalue_nets)[: self.sub_sample_len]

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
            acted, next_log_prob = sample(self.target_actor_network, tensordict, action_key, at_next=True)
            next_q = evaluate_subset(
                self.target_qvalue_network, subset, q_key, tensordict, acted, at_next=True
            )
            next_value = F.soft_value(next_q.amin(0), next_log_prob, alpha)  # Q - α log π
            target = self.bootstrapped_target(tensordict, next_value)  # r + γ V(s')
        loss_qvalue = F.td_loss(q, target, self.loss_function, stacked=True)

        # The gradient passes through the bounds, so that α can come back from one.
        log_alpha = max_entropy.bounded_log_alpha(self).detach() + (self.log_alpha - self.log_alpha.detach())
        log_probs = torch.stack([log_prob.detach(), next_log_prob])
        loss_alpha = F.temperature_loss(log_alpha.exp(), log_probs, self.target_entropy)

        terms = {
            "loss_actor": self.reduce_rows(loss_actor, tensordict, stacked=True),
            "loss_qvalue": self.reduce_rows(loss_qvalue, tensordict, stacked=True),
            "loss_alpha": self.reduce_rows(loss_alpha, tensordict, stacked=True),
            "state_action_value_actor": actors_q.detach(),
            "action_log_prob_actor": log_prob.detach(),
            "next.state_value": next_value,
            "target_value": target,
        }
        self.write_priority(tensordict, (q.detach() - target).square().amax(0))
        return self.make_outputs(terms, alpha=alpha, entropy=-log_probs.mean())

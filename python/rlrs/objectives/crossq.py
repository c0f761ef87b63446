"""CrossQ (Bhatt et al., 2024): soft actor-critic with batch normalization in place of target networks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import batches, max_entropy
from rlrs.objectives import functional as F
from rlrs.objectives.batches import TransitionKeys, declare_transitions, recorded, select
from rlrs.objectives.common import TD_ESTIMATORS, LossModule, ValueEstimators
from rlrs.objectives.critics import evaluate_each, frozen
from rlrs.objectives.policies import require_stochastic, sample
from rlrs.objectives.utils import counting_only

__all__ = ["CrossQLoss"]


class CrossQLoss(LossModule):
    """CrossQ. With ``ã ~ π(·|s)`` and ``a' ~ π(·|s')``::

        loss_qvalue = Σ_i distance(Q_i(s, a), r + γ * (min_j Q_j(s', a') - α * log π(a'|s')))
        loss_actor  = α * log π(ã|s) - min_i Q_i(s, ã)
        loss_alpha  = -log α * (log π(ã|s) + target_entropy)

    A critic values ``(s, a)`` and ``(s', a')`` in one batch, so that its ``BatchRenorm1d`` treats both
    alike. For the actor's loss it is in evaluation mode. Masked rows enter no ``BatchRenorm1d``'s statistics.
    There are no targets, and so there is no updater.

    Also returns ``"alpha"``, ``"entropy"``, and each row's ``"log_prob"`` and ``"td_error"``, the critics'
    largest absolute error, which it writes to the batch too.

    Args:
        actor_network, qvalue_network, num_qvalue_nets, action_spec: see ``SACLoss``.
        alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, separate_losses: see ``SACLoss``.
        loss_function, reduction, use_prioritized_weights, scalar_output_mode, deactivate_vmap: see
            ``LossModule``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        action: NestedKey = "action"
        state_action_value: NestedKey = "state_action_value"
        log_prob: NestedKey = "_log_prob"

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = TD_ESTIMATORS
    target_entropy = max_entropy.target_entropy
    _alpha = property(max_entropy.alpha)

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Any = None,
        fixed_alpha: bool = False,
        target_entropy: str | float = "auto",
        priority_key: NestedKey | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        self.refuse_moved_arguments(None, priority_key=priority_key)
        require_stochastic(actor_network)
        super().__init__(loss_function, reduction, use_prioritized_weights, scalar_output_mode)
        self.num_qvalue_nets = num_qvalue_nets

        self.register_network("actor_network", actor_network)
        self.register_network("qvalue_network", qvalue_network, num_qvalue_nets, borrow=separate_losses)
        self.qvalue_network.train()  # Copies of a critic in evaluation mode would never normalize.
        batches.require_no_memory(self.qvalue_network, "CrossQLoss, for its critics,")
        max_entropy.register_temperature(
            self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
        self.keys_changed()

    def keys_changed(self) -> None:
        declare_transitions(self)
        max_entropy.infer_target_entropy(self)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        loss_qvalue, critics = self.qvalue_loss(tensordict)
        loss_actor, actor = self.actor_loss(tensordict)
        losses = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue}
        losses["loss_alpha"] = self.alpha_loss(actor["log_prob"], tensordict)
        self.write_priority(tensordict, critics["td_error"])
        entropy = -actor["log_prob"].mean()
        return self.make_outputs(losses | actor | critics, tensordict, alpha=self._alpha, entropy=entropy)

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss, and ``{"td_error": ...}``."""
        keys, actor, critics = self.tensor_keys, self.actor_network, self.qvalue_network
        batches.require_rows(tensordict)
        now = select(critics.in_keys, recorded(tensordict, actor, keys.action))
        real = self._real_rows(tensordict)
        with torch.no_grad(), counting_only(real, actor):
            acted, log_prob = sample(actor, tensordict, keys.action, at_next=True)
        both: Any = [now, select(critics.in_keys, tensordict, acted, at_next=True).detach()]
        real = None if real is None else torch.cat([real, real])
        with self.frozen_borrowed("qvalue_network"), counting_only(real, critics):
            q, next_q = evaluate_each(critics, keys.state_action_value, torch.cat(both)).chunk(2, 1)
        with torch.no_grad():
            next_value = F.soft_value(next_q.amin(0), log_prob, self._alpha)  # Q - α log π
            target = self.bootstrapped_target(tensordict, next_value)  # r + γ V(s')
        loss = F.td_loss(q, target, self.loss_function, stacked=True).sum(0)
        return self.reduce_rows(loss, tensordict), {"td_error": (q.detach() - target).abs().amax(0)}

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss, and ``{"log_prob": ...}`` for ``alpha_loss``."""
        keys, critics = self.tensor_keys, self.qvalue_network
        with counting_only(self._real_rows(tensordict), self.actor_network):
            acted, log_prob = sample(self.actor_network, tensordict, keys.action)
        max_entropy.count_action(self, acted, log_prob)
        modes = [(layer, layer.training) for layer in critics.modules()]
        try:
            critics.eval()
            with frozen(critics):
                q = evaluate_each(critics, keys.state_action_value, tensordict, acted).min(0).values
        finally:
            for layer, was_training in modes:
                if layer.training != was_training:
                    layer.train(was_training)
        loss = -F.soft_value(q, log_prob, self._alpha)  # α log π - Q
        return self.reduce_rows(loss, tensordict), {"log_prob": log_prob.detach()}

    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """The temperature's loss, reduced with the mask and weights of ``tensordict`` if that is given."""
        return self.reduce_rows(F.temperature_loss(self.log_alpha, log_prob, self.target_entropy), tensordict)

    def _real_rows(self, batch: TensorDictBase) -> Tensor | None:
        """The batch's mask, if any. It may have an entry for each agent, where the reward has."""
        reward = batches.lookup(batch, batches.next_key(self.tensor_keys.reward))
        return self.row_mask(batch, batch.batch_size if reward is None else reward.shape[:-1])

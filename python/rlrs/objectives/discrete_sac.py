"""Soft actor-critic for discrete actions (Christodoulou, 2019)."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import functional as F
from rlrs.objectives import max_entropy
from rlrs.objectives.batches import (
    TransitionKeys,
    declare_transitions,
    lookup,
    next_key,
    per_row,
    read,
    recorded,
)
from rlrs.objectives.common import TD_ESTIMATORS, LossModule, ValueEstimators
from rlrs.objectives.discrete import action_values, policy_encoding, probabilities
from rlrs.objectives.policies import distribution, require_stochastic

__all__ = ["DiscreteSACLoss"]


class DiscreteSACLoss(LossModule):
    """Soft actor-critic whose expectations are sums over the actions. With ``H(s)`` the policy's entropy::

        V(s')       = Σ_a π(a|s') * min_j Q_target_j(s', a) + α * H(s')
        loss_qvalue = Σ_i distance(Q_i(s, a), r + γ * V(s'))
        loss_actor  = -Σ_a π(a|s) * min_i Q_i(s, a) - α * H(s)
        loss_alpha  = -log α * (target_entropy - H(s))

    Also returns ``"alpha"`` and ``"entropy"``, and writes the critics' largest absolute error to the batch's
    ``"td_error"``. Actions that the actor's distribution masks take no part in the sums.

    Args:
        actor_network: a probabilistic actor with a categorical distribution.
        qvalue_network: a list of critics that write ``"action_value"``, ``[*batch, actions]``, or one to
            replicate with new weights.
        action_space: ``"one_hot"``, ``"categorical"`` or an action spec. By default that of the actor's
            spec, or else one-hot.
        num_actions: the number of actions, which the ``"auto"`` target entropy needs.
        target_entropy: a number, or ``"auto"`` for ``target_entropy_weight * log(num_actions)``.
        skip_done_states: never show the actor the observation that follows the end of an episode. Its value
            is then 0, after a truncation too.
        num_qvalue_nets, alpha_init, min_alpha, max_alpha, fixed_alpha, delay_qvalue, separate_losses: see
            ``SACLoss``.
        loss_function, reduction, use_prioritized_weights, scalar_output_mode, deactivate_vmap: see
            ``LossModule``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        action: NestedKey = "action"
        value: NestedKey = "state_value"
        action_value: NestedKey = "action_value"
        log_prob: NestedKey = "log_prob"

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = TD_ESTIMATORS
    _alpha = property(max_entropy.alpha)

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        action_space: Any = None,
        num_actions: int | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy_weight: float = 0.98,
        target_entropy: str | float = "auto",
        delay_qvalue: bool = True,
        priority_key: NestedKey | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: str | bool = "auto",
        scalar_output_mode: str | None = None,
    ) -> None:
        self.refuse_moved_arguments(None, priority_key=priority_key)
        require_stochastic(actor_network)
        if target_entropy == "auto":
            if num_actions is None or num_actions < 1:
                raise ValueError(
                    f'target_entropy="auto" needs the number of actions, got num_actions={num_actions}.'
                )
            target_entropy = target_entropy_weight * math.log(num_actions)
        super().__init__(loss_function, reduction, use_prioritized_weights, scalar_output_mode)
        self.num_qvalue_nets, self.delay_qvalue = num_qvalue_nets, delay_qvalue
        self.action_space, self.skip_done_states = (
            policy_encoding(action_space, actor_network),
            skip_done_states,
        )

        self.register_network("actor_network", actor_network)
        self.register_network(
            "qvalue_network", qvalue_network, num_qvalue_nets, target=delay_qvalue, borrow=separate_losses
        )
        max_entropy.register_temperature(self, alpha_init, min_alpha, max_alpha, fixed_alpha, "auto", None)
        self.register_coefficient("target_entropy", target_entropy)  # type: ignore[arg-type]
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
        self.keys_changed()

    def keys_changed(self) -> None:
        declare_transitions(self)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        loss_qvalue, critics = self.qvalue_loss(tensordict)
        loss_actor, actor = self.actor_loss(tensordict)
        losses = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue}
        losses["loss_alpha"] = self.reduce_rows(self.alpha_loss(actor["log_prob"]), tensordict)
        self.write_priority(tensordict, critics["td_error"])
        return self.make_outputs(losses, tensordict, alpha=self._alpha, entropy=-actor["log_prob"].mean())

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss, and ``{"td_error": ...}``."""
        keys = self.tensor_keys
        with torch.no_grad():
            if self.skip_done_states:
                next_value = self._next_value_where_not_done(tensordict)
            else:
                next_value, _ = self._soft_value(self.target_qvalue_network, tensordict, at_next=True)
            target = self.bootstrapped_target(tensordict, next_value)  # r + γ V(s')
        stored = recorded(tensordict, self.actor_network, keys.action)
        with self.frozen_borrowed("qvalue_network"):
            values = action_values(self.qvalue_network, keys.action_value, stored)
        q = F.chosen_value(values, read(stored, keys.action), self.action_space, keys.action, stacked=True)
        loss = F.td_loss(q, target, self.loss_function, stacked=True).sum(0)
        return self.reduce_rows(loss, tensordict), {"td_error": (q.detach() - target).abs().amax(0)}

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss, and ``-H(s)`` as ``{"log_prob": ...}`` for ``alpha_loss``."""
        value, log_prob = self._soft_value(self.qvalue_network, tensordict)
        return self.reduce_rows(-value, tensordict), {"log_prob": log_prob.detach()}

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """The temperature's loss for each row."""
        return self._alpha_loss(log_prob)

    def _alpha_loss(self, log_prob: Tensor) -> Tensor:
        """The name by which programs written for TorchRL call and override it."""
        return F.temperature_loss(self.log_alpha, log_prob, self.target_entropy)

    def _soft_value(
        self, critics: Any, batch: TensorDictBase, at_next: bool = False
    ) -> tuple[Tensor, Tensor]:
        """``Σ_a π(a|s) * min_i Q_i(s, a) + α * H(s)``, in which ``Q`` is a constant, and ``-H(s)``."""
        dist, acted = distribution(self.actor_network, batch, at_next=at_next)
        probs, log_probs = probabilities(dist)
        with torch.no_grad():
            q = action_values(critics, self.tensor_keys.action_value, batch, acted, at_next=at_next).amin(0)
        log_prob = (probs * log_probs).sum(-1)
        return F.soft_value(F.expected_value(probs, q), log_prob, self._alpha), log_prob

    def _next_value_where_not_done(self, batch: TensorDictBase) -> Tensor:
        """``V(s')``, or 0 after the end of an episode. The actor sees ``s`` there, so shapes are fixed."""
        key, shown = self.tensor_keys.done, batch.copy()
        done = read(batch, next_key(key))
        for name in self.actor_network.in_keys:
            now, following = lookup(batch, name), lookup(batch, next_key(name))
            if isinstance(now, Tensor) and isinstance(following, Tensor):
                shown.set(next_key(name), torch.where(per_row(done, key, now.shape), now, following))
        value, _ = self._soft_value(self.target_qvalue_network, shown, at_next=True)
        return torch.where(per_row(done, key, value.shape), 0.0, value)

"""Implicit Q-learning for discrete actions (Kostrikov et al., 2022)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import functional as F
from rlrs.objectives import policies
from rlrs.objectives.batches import TransitionKeys, declare_transitions, lookup, read, recorded
from rlrs.objectives.common import TD_ESTIMATORS, LossModule, ValueEstimators
from rlrs.objectives.critics import evaluate
from rlrs.objectives.discrete import action_values, policy_encoding

__all__ = ["DiscreteIQLLoss"]

_MAX_WEIGHT = 100.0


class DiscreteIQLLoss(LossModule):
    """IQL whose critics value every action at once. With ``u = min_i Q_target_i(s, a) - V(s)``::

        loss_value  = |expectile - 1[u < 0]| * u²
        loss_qvalue = Σ_i distance(Q_i(s, a), r + γ * V(s'))
        loss_actor  = -min(exp(temperature * u), 100) * log π(a|s)

    Also returns ``"entropy"``, which is ``-log π(a|s)`` of the stored actions, and writes the critics'
    largest squared error to the batch's ``"td_error"``.

    Args:
        actor_network: a probabilistic actor with a categorical distribution.
        qvalue_network: a list of critics that write ``"state_action_value"``, ``[*batch, actions]``, or one
            to replicate with new weights.
        action_space: ``"one_hot"``, ``"categorical"`` or an action spec. By default that of the actor's
            spec, or else one-hot.
        value_network, num_qvalue_nets, temperature, expectile, separate_losses: see ``IQLLoss``.
        loss_function, reduction, use_prioritized_weights, scalar_output_mode: see ``LossModule``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        value: NestedKey = "state_value"
        action: NestedKey = "action"
        log_prob: NestedKey = "_log_prob"
        state_action_value: NestedKey = "state_action_value"

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = TD_ESTIMATORS
    estimator_network_name = "value_network"

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        value_network: nn.Module,
        *,
        action_space: Any = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
        gamma: float | None = None,
        priority_key: NestedKey | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        self.refuse_moved_arguments(gamma, priority_key=priority_key)
        policies.require_stochastic(actor_network)
        if not 0 <= expectile <= 1:
            raise ValueError(f"expectile must be between 0 and 1, got {expectile}.")
        super().__init__(loss_function, reduction, use_prioritized_weights, scalar_output_mode)
        self.num_qvalue_nets, self.temperature, self.expectile = num_qvalue_nets, temperature, expectile
        self.action_space = policy_encoding(action_space, actor_network)

        self.register_network("actor_network", actor_network)
        self.register_network("value_network", value_network, borrow=separate_losses)
        if num_qvalue_nets == 1 and hasattr(qvalue_network, "in_keys"):
            qvalue_network = [qvalue_network]  # type: ignore[list-item]
        self.register_network(
            "qvalue_network", qvalue_network, copies=num_qvalue_nets, target=True, borrow=separate_losses
        )
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_value", "entropy"]
        self.keys_changed()

    def keys_changed(self) -> None:
        declare_transitions(self)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        # One advantage serves two terms. A subclass's own method is given the batch alone.
        is_overridden = self.is_overridden(DiscreteIQLLoss, "value_loss", "actor_loss")
        shared = () if is_overridden else (self._advantage(tensordict),)
        batch = tensordict.copy().exclude(self.tensor_keys.log_prob)
        loss_actor, _ = self.actor_loss(batch, *shared)
        loss_qvalue, critics = self.qvalue_loss(tensordict)
        loss_value, _ = self.value_loss(tensordict, *shared)
        log_prob = lookup(batch, self.tensor_keys.log_prob)
        if log_prob is None:  # A subclass's actor_loss need not write it.
            log_prob = self._log_prob(batch, batch.ndim).detach()
        self.write_priority(tensordict, critics["td_error"].amax(0))
        losses = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "loss_value": loss_value}
        return self.make_outputs(losses, tensordict, entropy=-log_prob.mean())

    def value_loss(
        self, tensordict: TensorDictBase, advantage: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The value network's loss, and an empty dict."""
        advantage = self._advantage(tensordict) if advantage is None else advantage
        return self.reduce_rows(self.loss_value_diff(advantage, self.expectile), tensordict), {}

    @staticmethod
    def loss_value_diff(diff: Tensor, expectile: float = 0.8) -> Tensor:
        """The expectile regression loss of each element of ``diff``."""
        return F.expectile_loss(diff, expectile)

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss, and each critic's ``"td_error"``."""
        keys = self.tensor_keys
        with torch.no_grad():
            next_value = evaluate(self.value_network, keys.value, tensordict, at_next=True)
            target = self.bootstrapped_target(tensordict, next_value)  # r + γ V(s')
        with self.frozen_borrowed("qvalue_network"):
            q = self._q(self.qvalue_network, tensordict)
        loss = F.td_loss(q, target, self.loss_function, stacked=True).sum(0)
        return self.reduce_rows(loss, tensordict), {"td_error": (q.detach() - target).square()}

    def actor_loss(
        self, tensordict: TensorDictBase, advantage: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss, and an empty dict. Writes ``log π(a|s)`` to the batch's ``"_log_prob"``."""
        with torch.no_grad():
            advantage = self._advantage(tensordict) if advantage is None else advantage.detach()
        log_prob = self._log_prob(tensordict, advantage.ndim)
        loss = F.advantage_weighted_loss(log_prob, advantage, self.temperature, _MAX_WEIGHT)
        tensordict.set(self.tensor_keys.log_prob, log_prob.detach())
        return self.reduce_rows(loss, tensordict), {}

    def _q(self, critics: Any, batch: TensorDictBase) -> Tensor:
        """``Q_i(s, a)`` of the stored action, ``[critics, *batch]``."""
        keys = self.tensor_keys
        stored = recorded(batch, self.actor_network, keys.action)
        values = action_values(critics, keys.state_action_value, stored)
        return F.chosen_value(values, read(stored, keys.action), self.action_space, keys.action, stacked=True)

    def _advantage(self, batch: TensorDictBase) -> Tensor:
        """``min_i Q_target_i(s, a) - V(s)``."""
        keys = self.tensor_keys
        with torch.no_grad():
            q = self._q(self.target_qvalue_network, batch).amin(0)
        with self.frozen_borrowed("value_network"):
            value = evaluate(self.value_network, keys.value, recorded(batch, self.actor_network, keys.action))
        F.require_same_shape(value, "The state value", q, "the action value")
        return q - value

    def _log_prob(self, batch: TensorDictBase, ndim: int) -> Tensor:
        dist, _ = policies.distribution(self.actor_network, batch)
        return policies.log_prob(dist, batch, self.tensor_keys.action, ndim)

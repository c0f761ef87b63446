"""Implicit Q-learning (Kostrikov et al., 2022)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import _policy
from rlrs.objectives._batch import evaluate, require_same_shape
from rlrs.objectives._encoders import encoding_once
from rlrs.objectives._off_policy import CriticEnsembleLoss, TransitionKeys
from rlrs.objectives.common import _refuse_moved_arguments

__all__ = ["IQLLoss"]

_MAX_WEIGHT = 100.0


class IQLLoss(CriticEnsembleLoss):
    """IQL. With the advantage ``u = min_i Q_target_i(s, a) - V(s)``::

        loss_value  = |expectile - 1[u < 0]| * u²
        loss_qvalue = Σ_i distance(Q_i(s, a), r + γ * V(s'))
        loss_actor  = -min(exp(temperature * u), 100) * log π(a|s)

    Also returns ``"entropy"``, which is ``-log π(a|s)`` of the stored actions, and writes the critics'
    largest squared error to the batch's ``"td_error"``.

    Args:
        actor_network: a probabilistic actor.
        qvalue_network: a list of critics, or one to replicate with new weights. A lone critic, with
            ``num_qvalue_nets=1``, is trained as it is.
        value_network: the state-value network.
        num_qvalue_nets: the number of critics.
        loss_function: ``"smooth_l1"``, ``"l2"`` or ``"l1"``.
        temperature: the paper's β. Near 0 the actor clones the data; the larger, the greedier it is.
        expectile: the paper's τ, between 0 and 1.
        separate_losses: a shared parameter is trained by the first of the actor, the value network and the
            critics that has it.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: has no effect, as the critics are plain modules.
        scalar_output_mode: with ``reduction="none"``, ``"non_tensor"`` keeps ``"entropy"``.
        use_prioritized_weights: weigh rows by ``"priority_weight"`` where the batch has it.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        value: NestedKey = "state_value"
        action: NestedKey = "action"
        log_prob: NestedKey = "_log_prob"
        state_action_value: NestedKey = "state_action_value"

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        value_network: nn.Module,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
        gamma: float | None = None,
        priority_key: NestedKey | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        _refuse_moved_arguments("IQLLoss", gamma, priority_key=priority_key)
        _policy.require_stochastic(actor_network)
        if not 0 <= expectile <= 1:
            raise ValueError(f"expectile must be between 0 and 1, got {expectile}.")
        super().__init__(loss_function, reduction, use_prioritized_weights, scalar_output_mode)
        self.num_qvalue_nets, self.temperature, self.expectile = num_qvalue_nets, temperature, expectile

        self._add_network("actor_network", actor_network)
        borrowed = list(self.parameters()) if separate_losses else []
        self._add_network("value_network", value_network, borrowed=borrowed)
        borrowed = list(self.parameters()) if separate_losses else []
        if num_qvalue_nets == 1 and hasattr(qvalue_network, "in_keys"):
            qvalue_network = [qvalue_network]  # type: ignore[list-item]
        self._add_network(
            "qvalue_network", qvalue_network, copies=num_qvalue_nets, target=True, borrowed=borrowed
        )
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_value", "entropy"]
        self._keys_changed()

    @dispatch
    @encoding_once
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        advantage = self._advantage(tensordict)
        loss_actor, log_prob = self._actor_loss(tensordict, advantage.detach())
        loss_qvalue, critics = self.qvalue_loss(tensordict)
        loss_value = self._average(self.loss_value_diff(advantage, self.expectile), tensordict)
        self._write_priority(tensordict, critics["td_error"].amax(0))
        losses = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "loss_value": loss_value}
        return self._outputs(tensordict, losses, entropy=-log_prob.mean())

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss, and an empty dict. Writes ``log π(a|s)`` to the batch's ``"_log_prob"``."""
        with torch.no_grad():
            advantage = self._advantage(tensordict)
        loss, log_prob = self._actor_loss(tensordict, advantage)
        tensordict.set(self._tensor_keys.log_prob, log_prob)
        return loss, {}

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The value network's loss, and an empty dict."""
        loss = self.loss_value_diff(self._advantage(tensordict), self.expectile)
        return self._average(loss, tensordict), {}

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss, and each critic's ``"td_error"``."""
        with torch.no_grad():
            next_value = evaluate(self.value_network, self._tensor_keys.value, tensordict, at_next=True)
            target = self._bootstrap(tensordict, next_value)
        q = self._q(tensordict)
        loss = self._average(self._distances(q, target).sum(0), tensordict)
        return loss, {"td_error": (q.detach() - target).square()}

    @staticmethod
    def loss_value_diff(diff: Tensor, expectile: float = 0.8) -> Tensor:
        """The expectile regression loss of each element of ``diff``."""
        return torch.where(diff > 0, expectile, 1 - expectile) * diff.square()

    def _advantage(self, batch: TensorDictBase) -> Tensor:
        with torch.no_grad():
            q = self._target_q(batch).amin(0)
        with self._borrowed_frozen("value_network"):
            value = evaluate(self.value_network, self._tensor_keys.value, self._recorded(batch))
        require_same_shape(value, "The state value", q, "the action value")
        return q - value

    def _actor_loss(self, batch: TensorDictBase, advantage: Tensor) -> tuple[Tensor, Tensor]:
        dist, _ = _policy.distribution(self.actor_network, batch)
        log_prob = _policy.log_prob(dist, batch, self._tensor_keys.action, advantage.ndim)
        require_same_shape(log_prob, "The action's log-probability", advantage, "its value")
        weight = (self.temperature * advantage).exp().clamp_max(_MAX_WEIGHT)
        return self._average(-weight * log_prob, batch), log_prob.detach()

    def _estimated_network(self) -> Any:
        return self.value_network

    def _keys_changed(self) -> None:
        super()._keys_changed()
        read_by_value = self.value_network.in_keys
        self._set_transition_keys([*self.in_keys, *read_by_value], read_by_value)

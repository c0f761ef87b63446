"""Deep Q-learning (Mnih et al., 2015) and double Q-learning (van Hasselt et al., 2016)."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.modules import QValueActor
from rlrs.objectives import functional as F
from rlrs.objectives.batches import TransitionKeys, output, read, run
from rlrs.objectives.common import TD_ESTIMATORS, LossModule, ValueEstimators
from rlrs.objectives.critics import action_encoding, evaluate, split_greedy

__all__ = ["DQNLoss"]


class DQNLoss(LossModule):
    """``loss = distance(Q(s, a), r + γ * Q_target(s', a'))``, where ``a'`` is the greedy action.

    Writes the squared error, ``[*batch, 1]``, to the batch's ``"td_error"``.

    Args:
        value_network: a ``QValueActor``, or a plain module from ``"observation"`` to action values.
        delay_value: keep a target network.
        double_dqn: let the online network choose ``a'``, rather than the target.
        action_space: ``"one_hot"``, ``"categorical"``, ``"mult_one_hot"``, ``"binary"`` or an action spec.
            By default that of ``value_network``.
        loss_function, reduction, use_prioritized_weights: see ``LossModule``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        advantage: NestedKey = "advantage"
        value_target: NestedKey = "value_target"
        value: NestedKey = "chosen_action_value"
        action_value: NestedKey = "action_value"
        action: NestedKey = "action"

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = TD_ESTIMATORS
    estimator_network_name = "value_network"

    def __init__(
        self,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        gamma: float | None = None,
        action_space: Any = None,
        priority_key: NestedKey | None = None,
        reduction: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        self.refuse_moved_arguments(gamma, priority_key=priority_key)
        if double_dqn and not delay_value:
            raise ValueError("double_dqn=True needs a target network: pass delay_value=True.")
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self.delay_value, self.double_dqn = delay_value, double_dqn
        self.action_space = action_encoding(action_space, value_network)
        if isinstance(value_network, nn.Module) and not hasattr(value_network, "in_keys"):
            value_network = QValueActor(value_network, action_space=self.action_space)
        self.register_network("value_network", value_network, target=delay_value)
        self.out_keys = ["loss"]
        self.keys_changed()

    def keys_changed(self) -> None:
        observed = self.value_network.in_keys
        self.declare_inputs([self.tensor_keys.action, *observed], observed)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        q = self._q(self.value_network, tensordict, read(tensordict, keys.action).detach())
        with torch.no_grad():
            if self.double_dqn:
                greedy = output(run(self.value_network, tensordict, at_next=True), keys.action)
                next_q = self._q(self.target_value_network, tensordict, greedy, at_next=True)
            else:
                next_q = self._largest_next_q(self.target_value_network, tensordict)
            target = self.bootstrapped_target(tensordict, next_q)  # r + γ Q(s', a')
        loss = self.reduce_rows(F.td_loss(q, target, self.loss_function), tensordict)
        self.write_priority(tensordict, (q.detach() - target).square().unsqueeze(-1))
        return self.make_outputs({"loss": loss})

    def _q(self, network: Any, batch: TensorDictBase, action: Tensor, at_next: bool = False) -> Tensor:
        """``Q(s, action)``, or ``Q(s', action)`` with ``at_next``."""
        keys, (body, _) = self.tensor_keys, split_greedy(network)
        values = output(run(body, batch, at_next=at_next), keys.action_value)
        return F.chosen_value(values, action, self.action_space, keys.action)

    def _largest_next_q(self, network: Any, batch: TensorDictBase) -> Tensor:
        """``max_a Q(s', a)``. A network that masks actions, or picks in its own way, gives that itself."""
        key, (body, choice) = self.tensor_keys.value, split_greedy(network)
        if choice is None or choice.action_space == "mult_one_hot" or choice.out_keys[-1] != key:
            return evaluate(network, key, batch, at_next=True)
        return output(run(body, batch, at_next=True), choice.action_value_key).amax(-1)

"""Conservative Q-learning for discrete actions (Kumar et al., 2020)."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.modules import QValueActor
from rlrs.objectives import functional as F
from rlrs.objectives.batches import TransitionKeys, lookup, output, read, run
from rlrs.objectives.common import TD_ESTIMATORS, LossModule, ValueEstimators
from rlrs.objectives.critics import evaluate
from rlrs.objectives.discrete import choice_encoding

__all__ = ["DiscreteCQLLoss"]


class DiscreteCQLLoss(LossModule):
    """CQL(H) over deep Q-learning::

        loss_qvalue = distance(Q(s, a), r + γ * max_b Q_target(s', b)) / 2
        loss_cql    = logsumexp_b Q(s, b) - Q(s, a)

    Also returns the means ``"td_error"``, ``"pred_value"`` (over all actions) and ``"target_value"``, and
    writes the squared error, ``[*batch, 1]``, to the batch's ``"td_error"``. Actions that the network masks
    take no part.

    Args:
        value_network, delay_value, action_space: see ``DQNLoss``.
        loss_function, reduction, use_prioritized_weights: see ``LossModule``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        value_target: NestedKey = "value_target"
        value: NestedKey = "chosen_action_value"
        action_value: NestedKey = "action_value"
        action: NestedKey = "action"
        pred_val: NestedKey = "pred_val"

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = TD_ESTIMATORS
    estimator_network_name = "value_network"

    def __init__(
        self,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        gamma: float | None = None,
        action_space: Any = None,
        reduction: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        self.refuse_moved_arguments(gamma)
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self.delay_value, self.action_space = delay_value, choice_encoding(action_space, value_network)
        if isinstance(value_network, nn.Module) and not hasattr(value_network, "in_keys"):
            value_network = QValueActor(value_network, action_space=self.action_space)
        self.register_network("value_network", value_network, target=delay_value)
        self.out_keys = ["loss_qvalue", "loss_cql"]
        self.keys_changed()

    def keys_changed(self) -> None:
        observed = self.value_network.in_keys
        self.declare_inputs([self.tensor_keys.action, *observed], observed)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        batch = tensordict.copy().exclude(keys.pred_val, keys.priority).unlock_()
        loss_qvalue, means = self.value_loss(batch)
        loss_cql, _ = self.cql_loss(batch)
        if (td_error := lookup(batch, keys.priority)) is not None:  # A subclass need not write it.
            self.write_priority(tensordict, td_error)
        return self.make_outputs({"loss_qvalue": loss_qvalue, "loss_cql": loss_cql, **means})

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The Bellman error and the means. Writes ``"td_error"``, and ``Q(s, ·)`` as ``"pred_val"``."""
        keys, values = self.tensor_keys, self._values(tensordict)
        q = self._chosen(values, tensordict)
        with torch.no_grad():
            next_q = evaluate(self.target_value_network, keys.value, tensordict, at_next=True)
            target = self.bootstrapped_target(tensordict, next_q)  # r + γ max Q(s', ·)
            allowed = values > torch.finfo(values.dtype).min
        loss = self.reduce_rows(F.td_loss(q, target, self.loss_function) / 2, tensordict)
        td_error = (q.detach() - target).square().unsqueeze(-1)
        self.write_priority(tensordict, td_error)
        tensordict.set(keys.pred_val, values)
        mean = F.reduce_loss(values.detach(), mask=allowed)
        return loss, {"td_error": td_error.mean(0), "pred_value": mean, "target_value": target.mean()}

    def cql_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The penalty, on the ``"pred_val"`` that ``value_loss`` has left, if any, and an empty dict."""
        values = lookup(tensordict, self.tensor_keys.pred_val)
        values = self._values(tensordict) if values is None else values
        return self.reduce_rows(values.logsumexp(-1) - self._chosen(values, tensordict), tensordict), {}

    def _values(self, batch: TensorDictBase) -> Tensor:
        return output(run(self.value_network, batch), self.tensor_keys.action_value)

    def _chosen(self, values: Tensor, batch: TensorDictBase) -> Tensor:
        key = self.tensor_keys.action
        return F.chosen_value(values, read(batch, key).detach(), self.action_space, key)

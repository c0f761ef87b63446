"""Q-learning of a team's value: VDN (Sunehag et al., 2017) and QMIX (Rashid et al., 2018)."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule, dispatch
from torch import nn

from rlrs.modules import QValueActor
from rlrs.objectives import functional as F
from rlrs.objectives.batches import TransitionKeys, output, read, run
from rlrs.objectives.common import TD_ESTIMATORS, LossModule, ValueEstimators
from rlrs.objectives.critics import action_encoding, evaluate

__all__ = ["QMixerLoss"]


class QMixerLoss(LossModule):
    """DQN on the agents' mixed values. With ``Q(s, a) = mixer(Q_1(o_1, a_1), ..., Q_n(o_n, a_n), s)``::

        loss = distance(Q(s, a), r + γ * Q_target(s', a'))

    where each agent takes its own greedy action in ``a'``. The reward and the end flags are the team's,
    ``[*batch, 1]``. Writes the squared error, ``[*batch, 1]``, to the batch's ``"td_error"``.

    Args:
        local_value_network: writes each agent's ``action_value``, and the largest of them as ``local_value``.
        mixer_network: from ``local_value``, and any state, to ``global_value``. A plain module gets no state.
        delay_value: keep targets of both networks.
        action_space: as in ``DQNLoss``.
        loss_function, use_prioritized_weights: see ``LossModule``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        advantage: NestedKey = "advantage"
        value_target: NestedKey = "value_target"
        local_value: NestedKey = ("agents", "chosen_action_value")
        global_value: NestedKey = "chosen_action_value"
        action_value: NestedKey = ("agents", "action_value")
        action: NestedKey = ("agents", "action")

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = TD_ESTIMATORS
    estimator_value_field = "global_value"

    def __init__(
        self,
        local_value_network: nn.Module,
        mixer_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        gamma: float | None = None,
        action_space: Any = None,
        priority_key: NestedKey | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        self.refuse_moved_arguments(gamma, priority_key=priority_key)
        super().__init__(loss_function, use_prioritized_weights=use_prioritized_weights)
        self.delay_value, keys = delay_value, self.tensor_keys
        self.action_space = action_encoding(action_space, local_value_network)
        if isinstance(local_value_network, nn.Module) and not hasattr(local_value_network, "in_keys"):
            local_value_network = QValueActor(local_value_network, action_space=self.action_space)
        if isinstance(mixer_network, nn.Module) and not hasattr(mixer_network, "in_keys"):
            mixer_network = TensorDictModule(mixer_network, [keys.local_value], [keys.global_value])
        self.register_network("local_value_network", local_value_network, target=delay_value)
        self.register_network("mixer_network", mixer_network, target=delay_value)
        self.out_keys = ["loss"]
        self.keys_changed()

    def keys_changed(self) -> None:
        local = self.local_value_network
        observed = [*local.in_keys, *(key for key in self.mixer_network.in_keys if key not in local.out_keys)]
        self.declare_inputs([self.tensor_keys.action, *observed], observed)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        if keys.local_value not in self.mixer_network.in_keys:
            raise KeyError(
                f"The mixer reads {self.mixer_network.in_keys}, and not local_value, {keys.local_value!r}. "
                "Change its in_keys, or call set_keys(local_value=...)."
            )
        local, action = run(self.local_value_network, tensordict), read(tensordict, keys.action).detach()
        chosen = F.chosen_value(output(local, keys.action_value), action, self.action_space, keys.action)
        local.set(keys.local_value, chosen.unsqueeze(-1))  # Q_i(o_i, a_i)
        q = evaluate(self.mixer_network, keys.global_value, tensordict, local)
        with torch.no_grad():
            greedy = run(self.target_local_value_network, tensordict, at_next=True)  # max Q_i(o_i', ·)
            next_q = evaluate(self.target_mixer_network, keys.global_value, tensordict, greedy, at_next=True)
            target = self.bootstrapped_target(tensordict, next_q)  # r + γ Q(s', a')
        loss = self.reduce_rows(F.td_loss(q, target, self.loss_function), tensordict)
        self.write_priority(tensordict, (q.detach() - target).square().unsqueeze(-1))
        return self.make_outputs({"loss": loss})

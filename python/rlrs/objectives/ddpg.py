"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from __future__ import annotations

import dataclasses

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import functional as F
from rlrs.objectives.batches import TransitionKeys, recorded, run
from rlrs.objectives.common import TD_ESTIMATORS, LossModule, ValueEstimators
from rlrs.objectives.critics import evaluate, frozen

__all__ = ["DDPGLoss"]


class DDPGLoss(LossModule):
    """DDPG::

        loss_value = distance(Q(s, a), r + γ * Q_target(s', μ_target(s')))
        loss_actor = -Q(s, μ(s))

    Also returns ``"pred_value"``, ``"target_value"``, the largest of each as ``"pred_value_max"`` and
    ``"target_value_max"``, and the squared error ``"td_error"``, which it writes to the batch too.

    Args:
        actor_network: a deterministic actor.
        value_network: the critic.
        delay_actor, delay_value: which networks have a target.
        separate_losses: parameters shared with the actor are trained by the actor's loss alone.
        loss_function, reduction, use_prioritized_weights: see ``LossModule``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        state_action_value: NestedKey = "state_action_value"

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = TD_ESTIMATORS
    estimator_value_field = "state_action_value"

    def __init__(
        self,
        actor_network: nn.Module,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_actor: bool = False,
        delay_value: bool = True,
        gamma: float | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        self.refuse_moved_arguments(gamma)
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self.delay_actor, self.delay_value = delay_actor, delay_value
        self.register_network("actor_network", actor_network, target=delay_actor)
        self.register_network("value_network", value_network, target=delay_value, borrow=separate_losses)
        self.out_keys = [
            "loss_actor",
            "loss_value",
            "pred_value",
            "target_value",
            "pred_value_max",
            "target_value_max",
        ]
        self.keys_changed()

    def keys_changed(self) -> None:
        actor, critic = self.actor_network, self.value_network
        state = [key for key in critic.in_keys if key not in actor.out_keys]
        self.declare_inputs([*actor.in_keys, *critic.in_keys], [*actor.in_keys, *state])
        self.in_keys = [*self.in_keys, self.tensor_keys.priority_weight]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        loss_value, critic = self.loss_value(tensordict)
        loss_actor, actor = self.loss_actor(tensordict)
        return self.make_outputs({"loss_actor": loss_actor, "loss_value": loss_value, **critic, **actor})

    def loss_value(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critic's loss, with its ``"td_error"`` and the values behind it."""
        key = self.tensor_keys.state_action_value
        with self.frozen_borrowed("value_network"):
            q = evaluate(self.value_network, key, recorded(tensordict, self.actor_network))
        with torch.no_grad():
            acted = run(self.target_actor_network, tensordict, at_next=True)
            next_q = evaluate(self.target_value_network, key, tensordict, acted, at_next=True)
            target = self.bootstrapped_target(tensordict, next_q)  # r + γ Q(s', a')
        loss = self.reduce_rows(F.td_loss(q, target, self.loss_function), tensordict)
        q = q.detach()
        td_error = (q - target).square()
        self.write_priority(tensordict, td_error)
        return loss, {
            "td_error": td_error,
            "pred_value": q,
            "target_value": target,
            "pred_value_max": q.max(),
            "target_value_max": target.max(),
        }

    def loss_actor(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss, and an empty dict."""
        acted = run(self.actor_network, tensordict)
        with frozen(self.value_network):
            q = evaluate(self.value_network, self.tensor_keys.state_action_value, tensordict, acted)
        return self.reduce_rows(-q, tensordict), {}

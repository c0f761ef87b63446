"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import functional as F
from rlrs.objectives.batches import TransitionKeys, declare_transitions, output, recorded, run
from rlrs.objectives.common import TD_ESTIMATORS, LossModule, ValueEstimators
from rlrs.objectives.critics import evaluate, evaluate_each, frozen
from rlrs.objectives.policies import clip_action, register_bounds

__all__ = ["TD3Loss"]


class TD3Loss(LossModule):
    """TD3. With ``a' = clip(μ_target(s') + clip(noise, ±noise_clip), low, high)``::

        loss_qvalue = Σ_i distance(Q_i(s, a), r + γ * min_j Q_target_j(s', a'))
        loss_actor  = -Q_1(s, μ(s))

    Also returns ``"pred_value"``, ``"state_action_value_actor"``, ``"next_state_value"`` and
    ``"target_value"``, and writes the critics' largest squared error to the batch's ``"td_error"``. To delay
    the actor's updates, call ``value_loss`` and ``actor_loss`` separately.

    Args:
        actor_network: a deterministic actor.
        qvalue_network: a list of critics, or one to replicate with new weights.
        action_spec: a bounded spec that gives ``low`` and ``high``. Give this or ``bounds``.
        bounds: ``(low, high)``.
        num_qvalue_nets: the number of critics.
        policy_noise: the standard deviation of the noise, in the action's own units: a number, or a tensor
            with one for each action.
        noise_clip: the largest size of the noise, likewise.
        delay_actor, delay_qvalue: which networks have a target.
        separate_losses: parameters shared with the actor are trained by the actor's loss alone.
        loss_function, reduction, use_prioritized_weights, deactivate_vmap: see ``LossModule``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        action: NestedKey = "action"
        state_action_value: NestedKey = "state_action_value"

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = TD_ESTIMATORS
    estimator_value_field = "state_action_value"

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        action_spec: Any = None,
        bounds: tuple[Any, Any] | None = None,
        num_qvalue_nets: int = 2,
        policy_noise: float | Tensor = 0.2,
        noise_clip: float | Tensor = 0.5,
        loss_function: str = "smooth_l1",
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        gamma: float | None = None,
        priority_key: NestedKey | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        self.refuse_moved_arguments(gamma, priority_key=priority_key)
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self.num_qvalue_nets, self.delay_actor, self.delay_qvalue = num_qvalue_nets, delay_actor, delay_qvalue

        self.register_network("actor_network", actor_network, target=delay_actor)
        self.register_network(
            "qvalue_network", qvalue_network, num_qvalue_nets, target=delay_qvalue, borrow=separate_losses
        )
        register_bounds(self, action_spec, bounds)
        self.policy_noise, self.noise_clip = policy_noise, noise_clip
        self.out_keys = [
            "loss_actor",
            "loss_qvalue",
            "pred_value",
            "state_action_value_actor",
            "next_state_value",
            "target_value",
        ]
        self.keys_changed()

    def __setattr__(self, name: str, value: Any) -> None:
        is_noise = name in ("policy_noise", "noise_clip")
        if is_noise and hasattr(self, name) and not hasattr(type(self), name):
            delattr(self, name)
        if is_noise and type(value) is Tensor and not hasattr(self, name):
            # It moves with the loss, and like a number is no part of the state_dict.
            self.register_buffer(name, value.to(self.parameter_device()), persistent=False)
        else:
            super().__setattr__(name, value)

    def keys_changed(self) -> None:
        declare_transitions(self)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        loss_qvalue, critics = self.qvalue_loss(tensordict)
        loss_actor, actor = self.actor_loss(tensordict)
        self.write_priority(tensordict, critics.pop("td_error").amax(0))
        return self.make_outputs({"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, **actor, **critics})

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss, with each critic's ``"td_error"`` and the values behind it."""
        action_key, q_key = self.tensor_keys.action, self.tensor_keys.state_action_value
        with torch.no_grad():
            acted = run(self.target_actor_network, tensordict, at_next=True)
            action = output(acted, action_key)
            limit: Any = self.noise_clip
            noise = (torch.randn_like(action) * self.policy_noise).clamp(-limit, limit)
            acted.set(action_key, clip_action(self, action + noise))
            next_q = evaluate_each(self.target_qvalue_network, q_key, tensordict, acted, at_next=True).amin(0)
            target = self.bootstrapped_target(tensordict, next_q)  # r + γ Q(s', a')
        with self.frozen_borrowed("qvalue_network"):
            q = evaluate_each(
                self.qvalue_network, q_key, recorded(tensordict, self.actor_network, action_key)
            )
        loss = self.reduce_rows(F.td_loss(q, target, self.loss_function, stacked=True).sum(0), tensordict)
        q = q.detach()
        error = (q - target).square()
        return loss, {"td_error": error, "next_state_value": next_q, "pred_value": q, "target_value": target}

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Another name of ``value_loss``."""
        return self.value_loss(tensordict)

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss, and every critic's value of its action as ``"state_action_value_actor"``."""
        key = self.tensor_keys.state_action_value
        acted = run(self.actor_network, tensordict)
        first, *others = self.qvalue_network
        with frozen(first):
            q = evaluate(first, key, tensordict, acted)
        with torch.no_grad():
            every_q = torch.stack([q, *[evaluate(critic, key, tensordict, acted) for critic in others]])
        return self.reduce_rows(-q, tensordict), {"state_action_value_actor": every_q}

"""TD3 with behaviour cloning, for offline data (Fujimoto and Gu, 2021)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import functional as F
from rlrs.objectives.batches import TransitionKeys, declare_transitions, output, read, recorded, run
from rlrs.objectives.common import TD_ESTIMATORS, LossModule, ValueEstimators
from rlrs.objectives.critics import evaluate, evaluate_each, frozen
from rlrs.objectives.policies import clip_action, register_bounds

__all__ = ["TD3BCLoss"]

# Keeps λ finite for a critic that starts at zero.
_LEAST_SCALE = 1e-8


class TD3BCLoss(LossModule):
    """TD3+BC. With ``a' = clip(μ_target(s') + clip(noise, ±noise_clip), low, high)``::

        loss_qvalue = Σ_i distance(Q_i(s, a), r + γ * min_j Q_target_j(s', a'))
        lmbd        = alpha / mean |Q_1(s, μ(s))|
        bc_loss     = mean (μ(s) - a)²
        loss_actor  = -lmbd * Q_1(s, μ(s)) + bc_loss

    The two means are over the rows that are not masked, unweighted. Also returns them, ``"pred_value"``,
    ``"state_action_value_actor"``, ``"next_state_value"`` and ``"target_value"``, and writes the critics'
    largest squared error to the batch's ``"td_error"``. To delay the actor's updates, call ``qvalue_loss``
    and ``actor_loss`` separately.

    Args:
        alpha: the weight of the value against the cloning. At 0 the actor only clones the data.
        actor_network, qvalue_network, action_spec, bounds, num_qvalue_nets: see ``TD3Loss``.
        policy_noise, noise_clip, delay_actor, delay_qvalue, separate_losses: see ``TD3Loss``.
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
        alpha: float = 2.5,
        loss_function: str = "smooth_l1",
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        priority_key: NestedKey | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        self.refuse_moved_arguments(None, priority_key=priority_key)
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self.num_qvalue_nets, self.delay_actor, self.delay_qvalue = num_qvalue_nets, delay_actor, delay_qvalue

        self.register_network("actor_network", actor_network, target=delay_actor)
        self.register_network(
            "qvalue_network", qvalue_network, num_qvalue_nets, target=delay_qvalue, borrow=separate_losses
        )
        register_bounds(self, action_spec, bounds)
        self.register_coefficient("alpha", alpha)
        for name, size in (("policy_noise", policy_noise), ("noise_clip", noise_clip)):
            self.register_buffer(name, torch.as_tensor(size).to(self.max_action, copy=True), persistent=False)
        self.out_keys = [
            "loss_actor",
            "loss_qvalue",
            "bc_loss",
            "lmbd",
            "pred_value",
            "state_action_value_actor",
            "next_state_value",
            "target_value",
        ]
        self.keys_changed()

    def keys_changed(self) -> None:
        declare_transitions(self)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        loss_qvalue, critics = self.qvalue_loss(tensordict)
        loss_actor, actor = self.actor_loss(tensordict)
        self.write_priority(tensordict, critics.pop("td_error").amax(0))
        return self.make_outputs({"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, **actor, **critics})

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss, with each critic's ``"td_error"`` and the values behind it."""
        action_key, q_key = self.tensor_keys.action, self.tensor_keys.state_action_value
        with torch.no_grad():
            acted = run(self.target_actor_network, tensordict, at_next=True)
            action = output(acted, action_key)
            noise = (torch.randn_like(action) * self.policy_noise).clamp(-self.noise_clip, self.noise_clip)
            acted.set(action_key, clip_action(self, action + noise))
            next_q = evaluate_each(self.target_qvalue_network, q_key, tensordict, acted, at_next=True).amin(0)
            target = self.bootstrapped_target(tensordict, next_q)  # r + γ Q(s', a')
        with self.frozen_borrowed("qvalue_network"):
            stored = recorded(tensordict, self.actor_network, action_key)
            q = evaluate_each(self.qvalue_network, q_key, stored)
        loss = self.reduce_rows(F.td_loss(q, target, self.loss_function, stacked=True).sum(0), tensordict)
        q = q.detach()
        error = (q - target).square()
        return loss, {"td_error": error, "next_state_value": next_q, "pred_value": q, "target_value": target}

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss, with ``"bc_loss"``, ``"lmbd"`` and ``"state_action_value_actor"``."""
        keys, critic = self.tensor_keys, self.qvalue_network[0]
        acted = run(self.actor_network, tensordict)
        with frozen(critic):
            q = evaluate(critic, keys.state_action_value, tensordict, acted)
        scale = F.reduce_loss(q.detach().abs(), mask=self.row_mask(tensordict, q.shape))
        lmbd = self.alpha / scale.clamp_min(_LEAST_SCALE)
        action, stored = output(acted, keys.action), read(tensordict, keys.action).detach()
        F.require_same_shape(stored, keys.action, action, "the actor's action")
        bc_loss = F.reduce_loss((action - stored).square(), mask=self.row_mask(tensordict, action.shape))
        loss = self.reduce_rows(bc_loss - lmbd * q, tensordict)
        return loss, {"state_action_value_actor": q.detach(), "bc_loss": bc_loss.detach(), "lmbd": lmbd}

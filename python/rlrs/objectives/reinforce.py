"""REINFORCE with a learned baseline (Williams, 1992)."""

from __future__ import annotations

from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import functional as F
from rlrs.objectives import on_policy, policies
from rlrs.objectives.common import LossModule, ValueEstimators

__all__ = ["ReinforceLoss"]


class ReinforceLoss(LossModule):
    """REINFORCE::

        loss_actor = -log π(a|s) * advantage
        loss_value = distance(V(s), value_target)

    A batch without an advantage gets one from the value estimator, GAE by default.

    Args:
        actor_network, actor: a probabilistic actor.
        critic_network, critic: the state-value network.
        delay_value: estimate advantages with a target critic's value of the next state.
        separate_losses, clip_value: see ``PPOLoss``.
        loss_critic_type, reduction, functional: see ``LossModule``.
    """

    _AcceptedKeys: Any = on_policy.OnPolicyKeys
    default_value_estimator = ValueEstimators.GAE
    estimator_network_name = "critic_network"

    def __init__(
        self,
        actor_network: nn.Module | None = None,
        critic_network: nn.Module | None = None,
        *,
        delay_value: bool = False,
        loss_critic_type: str = "smooth_l1",
        gamma: float | None = None,
        advantage_key: NestedKey | None = None,
        value_target_key: NestedKey | None = None,
        separate_losses: bool = False,
        functional: bool = True,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        reduction: str | None = None,
        clip_value: float | None = None,
    ) -> None:
        self.refuse_moved_arguments(gamma, advantage_key=advantage_key, value_target_key=value_target_key)
        critic = critic_network if critic is None else critic
        if critic is None:
            raise TypeError("ReinforceLoss needs a critic_network.")
        actor = actor_network if actor is None else actor
        super().__init__(loss_critic_type=loss_critic_type, reduction=reduction)
        on_policy.register_networks(self, actor, critic, separate_losses, delay_value=delay_value)
        self.register_coefficient("clip_value", clip_value or None)
        self.out_keys = ["loss_actor", "loss_value"]

    def keys_changed(self) -> None:
        on_policy.declare_inputs(self)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch, advantage = on_policy.with_advantage(self, tensordict)
        dist, acted = policies.distribution(self.actor_network, batch)
        log_prob = on_policy.log_prob(self, dist, batch, advantage)
        terms: dict[str, Any] = {"loss_actor": F.policy_gradient_loss(log_prob, advantage)}
        terms["loss_value"], terms["value_clip_fraction"] = self.loss_critic(batch, acted)
        return on_policy.reduce_terms(self, terms, batch)

    def loss_critic(
        self, tensordict: TensorDictBase, acted: TensorDictBase | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The critic's loss for each row, and the share of rows clipped. See ``PPOLoss.loss_critic``."""
        value, target, old_value = on_policy.critic_values(self, tensordict, acted)
        return F.state_value_loss(value, target, self.loss_critic_type, old_value, self.clip_value)

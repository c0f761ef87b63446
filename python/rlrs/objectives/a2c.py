"""Advantage actor-critic (Mnih et al., 2016)."""

from __future__ import annotations

from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import functional as F
from rlrs.objectives import on_policy, policies
from rlrs.objectives.common import LossModule, ValueEstimators, require_defaults

__all__ = ["A2CLoss"]


class A2CLoss(LossModule):
    """A2C::

        loss_objective = -log π(a|s) * advantage
        loss_critic    = critic_coeff * distance(V(s), value_target)
        loss_entropy   = -entropy_coeff * entropy

    Also returns ``"entropy"``. A batch without an advantage gets one from the estimator, GAE by default.

    Args:
        actor_network, actor: a probabilistic actor.
        critic_network, critic: the state-value network.
        entropy_bonus: return the entropy and its loss, unless ``entropy_coeff`` is 0.
        critic_coeff: ``None`` for no critic loss.
        samples_mc_entropy, entropy_coeff, separate_losses, clip_value: see ``PPOLoss``.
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
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float | None = None,
        critic_coeff: float | None = 1.0,
        loss_critic_type: str = "smooth_l1",
        advantage_norm: Any = None,
        gamma: float | None = None,
        separate_losses: bool = False,
        advantage_key: NestedKey | None = None,
        value_target_key: NestedKey | None = None,
        functional: bool = True,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        reduction: str | None = None,
        clip_value: float | None = None,
    ) -> None:
        self.refuse_moved_arguments(gamma, advantage_key=advantage_key, value_target_key=value_target_key)
        require_defaults("A2CLoss", advantage_norm=(advantage_norm, None))
        critic = critic_network if critic is None else critic
        if critic is None:
            raise TypeError("A2CLoss needs a critic_network.")
        actor = actor_network if actor is None else actor
        super().__init__(loss_critic_type=loss_critic_type, reduction=reduction)
        on_policy.register_networks(self, actor, critic, separate_losses)
        self.register_coefficient("clip_value", clip_value or None)
        self.entropy_bonus = bool(entropy_bonus and entropy_coeff != 0)
        on_policy.register_entropy_bonus(self, entropy_coeff, samples_mc_entropy)
        self.register_coefficient("critic_coeff", critic_coeff)
        self.out_keys = [
            "loss_objective",
            *([] if critic_coeff is None else ["loss_critic"]),
            *(["entropy", "loss_entropy"] if self.entropy_bonus else []),
        ]

    def keys_changed(self) -> None:
        on_policy.declare_inputs(self)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch, advantage = on_policy.with_advantage(self, tensordict)
        dist, acted = policies.distribution(self.actor_network, batch)
        log_prob = on_policy.log_prob(self, dist, batch, advantage)
        terms: dict[str, Any] = {"loss_objective": F.policy_gradient_loss(log_prob, advantage)}
        if self.entropy_bonus:
            bonus, logged = on_policy.entropy_bonus(self, dist, advantage)
            terms.update({**logged, "loss_entropy": -bonus})
        if self.critic_coeff is not None:
            terms["loss_critic"], terms["value_clip_fraction"] = self.loss_critic(batch, acted)
        return on_policy.reduce_terms(self, terms, batch)

    def loss_critic(
        self, tensordict: TensorDictBase, acted: TensorDictBase | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The critic's loss for each row, and the share of rows clipped. See ``PPOLoss.loss_critic``."""
        value, target, old_value = on_policy.critic_values(self, tensordict, acted)
        loss, clip_fraction = F.state_value_loss(
            value, target, self.loss_critic_type, old_value, self.clip_value
        )
        return loss if self.critic_coeff is None else self.critic_coeff * loss, clip_fraction

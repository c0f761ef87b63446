"""Advantage actor-critic (Mnih et al., 2016)."""

from __future__ import annotations

from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs._arguments import require_defaults
from rlrs.objectives import _policy
from rlrs.objectives._encoders import encoding_once
from rlrs.objectives._on_policy import OnPolicyLoss
from rlrs.objectives.common import _refuse_moved_arguments

__all__ = ["A2CLoss"]


class A2CLoss(OnPolicyLoss):
    """A2C::

        loss_objective = -log π(a|s) * advantage
        loss_critic    = critic_coeff * distance(V(s), value_target)
        loss_entropy   = -entropy_coeff * entropy

    Also returns ``"entropy"``. A batch without an advantage gets one from the estimator, GAE by default.

    Args:
        actor_network, actor: a probabilistic actor.
        critic_network, critic: the state-value network.
        entropy_bonus: return the entropy and its loss, unless ``entropy_coeff`` is 0.
        samples_mc_entropy: the draws that estimate an entropy which has no formula.
        entropy_coeff: 0.01 by default.
        critic_coeff: ``None`` for no critic loss.
        loss_critic_type: ``"smooth_l1"``, ``"l2"`` or ``"l1"``.
        separate_losses: parameters shared with the actor are trained by the actor's losses alone.
        functional: has no effect, as the networks are plain modules.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        clip_value: how far a value may move from the stored one; adds ``"value_clip_fraction"``.
    """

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
        _refuse_moved_arguments(
            "A2CLoss", gamma, advantage_key=advantage_key, value_target_key=value_target_key
        )
        require_defaults("A2CLoss", advantage_norm=(advantage_norm, None))
        critic = critic_network if critic is None else critic
        if critic is None:
            raise TypeError("A2CLoss needs a critic_network.")
        super().__init__(
            actor_network if actor is None else actor,
            critic,
            loss_critic_type=loss_critic_type,
            separate_losses=separate_losses,
            reduction=reduction,
            clip_value=clip_value,
        )
        self.entropy_bonus = bool(entropy_bonus and entropy_coeff != 0)
        self._add_entropy_bonus(entropy_coeff, samples_mc_entropy)
        self._add_coefficient("critic_coeff", critic_coeff)
        self.out_keys = [
            "loss_objective",
            *([] if critic_coeff is None else ["loss_critic"]),
            *(["entropy", "loss_entropy"] if self.entropy_bonus else []),
        ]

    @dispatch
    @encoding_once
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch, advantage = self._with_advantage(tensordict)
        dist, acted = _policy.distribution(self.actor_network, batch)
        terms = {"loss_objective": -self._log_prob(dist, batch, advantage) * advantage}
        if self.entropy_bonus:
            terms.update(self._entropy_terms(dist, advantage))
        if self.critic_coeff is not None:
            terms["loss_critic"], clip_fraction = self.loss_critic(batch, acted)
            if clip_fraction is not None:
                terms["value_clip_fraction"] = clip_fraction
        return self._outputs(batch, terms)

    def loss_critic(
        self, tensordict: TensorDictBase, acted: TensorDictBase | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The critic's loss for each row, and the share of rows clipped.

        ``acted`` holds the actor's outputs, for a critic that reads its features.
        """
        loss, clip_fraction, _, _ = self._fit_critic(tensordict, acted)
        return loss if self.critic_coeff is None else self.critic_coeff * loss, clip_fraction

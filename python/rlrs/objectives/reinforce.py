"""REINFORCE with a learned baseline (Williams, 1992)."""

from __future__ import annotations

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import _policy
from rlrs.objectives._encoders import encoding_once
from rlrs.objectives._on_policy import OnPolicyLoss
from rlrs.objectives.common import _refuse_moved_arguments

__all__ = ["ReinforceLoss"]


class ReinforceLoss(OnPolicyLoss):
    """REINFORCE::

        loss_actor = -log π(a|s) * advantage
        loss_value = distance(V(s), value_target)

    A batch without an advantage gets one from the value estimator, GAE by default.

    Args:
        actor_network, actor: a probabilistic actor.
        critic_network, critic: the state-value network.
        delay_value: estimate advantages with a target critic's value of the next state.
        loss_critic_type: ``"smooth_l1"``, ``"l2"`` or ``"l1"``.
        separate_losses: parameters shared with the actor are trained by the actor's loss alone.
        functional: has no effect, as the networks are plain modules.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        clip_value: how far a value may move from the stored one; adds ``"value_clip_fraction"``.
    """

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
        _refuse_moved_arguments(
            "ReinforceLoss", gamma, advantage_key=advantage_key, value_target_key=value_target_key
        )
        critic = critic_network if critic is None else critic
        if critic is None:
            raise TypeError("ReinforceLoss needs a critic_network.")
        super().__init__(
            actor_network if actor is None else actor,
            critic,
            loss_critic_type=loss_critic_type,
            separate_losses=separate_losses,
            reduction=reduction,
            clip_value=clip_value,
            delay_value=delay_value,
        )
        self.out_keys = ["loss_actor", "loss_value"]

    @dispatch
    @encoding_once
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch, advantage = self._with_advantage(tensordict)
        dist, acted = _policy.distribution(self.actor_network, batch)
        terms = {"loss_actor": -self._log_prob(dist, batch, advantage) * advantage}
        terms["loss_value"], clip_fraction = self.loss_critic(batch, acted)
        if clip_fraction is not None:
            terms["value_clip_fraction"] = clip_fraction
        return self._outputs(batch, terms)

    def loss_critic(
        self, tensordict: TensorDictBase, acted: TensorDictBase | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The critic's loss for each row, and the share of rows clipped.

        ``acted`` holds the actor's outputs, for a critic that reads its features.
        """
        return self._fit_critic(tensordict, acted)[:2]

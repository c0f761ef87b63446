"""Proximal policy optimization (Schulman et al., 2017)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import functional as F
from rlrs.objectives import on_policy, policies
from rlrs.objectives.batches import lookup, per_row
from rlrs.objectives.common import LossModule, ValueEstimators, require_defaults

__all__ = ["ClipPPOLoss", "PPOLoss"]


class PPOLoss(LossModule):
    """The unclipped surrogate objective. With ``ratio = π(a|s) / π_old(a|s)``::

        loss_objective = -ratio * advantage
        loss_critic    = critic_coeff * distance(V(s), value_target)
        loss_entropy   = -entropy_coeff * entropy

    Also returns ``"entropy"``, ``"kl_approx"`` and ``"explained_variance"``. A batch without an advantage
    gets one from the value estimator, GAE by default.

    Args:
        actor_network, actor: a probabilistic actor.
        critic_network, critic: the state-value network, or ``None`` for no critic loss.
        entropy_bonus: return the entropy and its loss.
        samples_mc_entropy: the draws that estimate an entropy which has no formula.
        entropy_coeff: 0.01 by default. For several heads, it may map each ``"<head>_entropy"`` to a number.
        log_explained_variance: return ``"explained_variance"``.
        critic_coeff: 1 by default.
        normalize_advantage: give each batch's advantages a mean of 0 and a standard deviation of 1.
        normalize_advantage_exclude_dims: dimensions that keep statistics of their own, such as agents.
        separate_losses: parameters shared with the actor are trained by the actor's losses alone.
        clip_value: how far a value may move from the stored one; adds ``"value_clip_fraction"``.
        delay_actor: measure the ratio against a target actor, and weigh each row by ``π_target / π_old``.
        max_importance_ratio: scale down the rows whose ``π / π_old`` exceeds this.
        device: where the coefficients are kept; by default with the networks.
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
        entropy_coeff: float | Mapping[NestedKey, float] | None = None,
        log_explained_variance: bool = True,
        critic_coeff: float | None = None,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: Sequence[int] = (),
        advantage_norm: Any = None,
        gamma: float | None = None,
        separate_losses: bool = False,
        advantage_key: NestedKey | None = None,
        value_target_key: NestedKey | None = None,
        value_key: NestedKey | None = None,
        functional: bool = True,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        reduction: str | None = None,
        clip_value: float | None = None,
        delay_actor: bool = False,
        max_importance_ratio: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.refuse_moved_arguments(
            gamma, advantage_key=advantage_key, value_target_key=value_target_key, value_key=value_key
        )
        require_defaults(type(self).__name__, advantage_norm=(advantage_norm, None))
        critic = critic_network if critic is None else critic
        if critic is None and critic_coeff:
            raise TypeError(f"critic_coeff={critic_coeff} needs a critic_network.")
        if max_importance_ratio is not None and not max_importance_ratio > 0:
            raise ValueError(f"max_importance_ratio must be positive, got {max_importance_ratio}.")
        actor = actor_network if actor is None else actor
        super().__init__(loss_critic_type=loss_critic_type, reduction=reduction)
        on_policy.register_networks(self, actor, critic, separate_losses, delay_actor=delay_actor)
        self.register_coefficient("clip_value", clip_value or None, device)
        self.entropy_bonus, self.log_explained_variance = entropy_bonus, log_explained_variance
        self.normalize_advantage = normalize_advantage
        self.normalize_advantage_exclude_dims = tuple(normalize_advantage_exclude_dims)
        on_policy.register_entropy_bonus(self, entropy_coeff, samples_mc_entropy, device)
        if critic is not None and critic_coeff is None:
            critic_coeff = 1.0
        self.register_coefficient("critic_coeff", critic_coeff or None, device)
        self.register_coefficient("max_importance_ratio", max_importance_ratio, device)
        self.out_keys = [
            "loss_objective",
            *(["entropy", "loss_entropy"] if entropy_bonus else []),
            *(["loss_critic"] if critic_coeff else []),
            *(["value_clip_fraction"] if critic_coeff and clip_value else []),
        ]

    def keys_changed(self) -> None:
        on_policy.declare_inputs(self)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch, advantage = on_policy.with_advantage(self, tensordict)
        if self.normalize_advantage and advantage.numel() > 1:
            advantage = self._normalized(advantage, batch)

        dist, acted = policies.distribution(self.actor_network, batch)
        log_ratio, log_weight = self._log_ratio(dist, batch, advantage)
        terms = self.surrogate_terms(log_ratio, log_weight, advantage)
        terms["kl_approx"] = -log_ratio.detach().mean()
        if self.entropy_bonus:
            bonus, logged = on_policy.entropy_bonus(self, dist, advantage)
            terms.update({**logged, "loss_entropy": -bonus})
        if self.critic_coeff is not None:
            critic = self.loss_critic(batch, acted)
            terms["loss_critic"], terms["value_clip_fraction"], terms["explained_variance"] = critic
        return on_policy.reduce_terms(self, terms, batch)

    def surrogate_terms(
        self, log_ratio: Tensor, log_weight: Tensor | None, advantage: Tensor
    ) -> dict[str, Any]:
        """``"loss_objective"`` for each row, and what to log. A row's ``log_weight`` is a constant."""
        if log_weight is not None:
            log_ratio = log_ratio + log_weight
        return {"loss_objective": F.policy_gradient_loss(log_ratio.exp(), advantage)}

    def loss_critic(
        self, tensordict: TensorDictBase, acted: TensorDictBase | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The critic's loss for each row, the share of rows clipped, and the explained variance.

        ``acted`` holds the actor's outputs, for a critic that reads its features.
        """
        value, target, old_value = on_policy.critic_values(self, tensordict, acted)
        loss, clip_fraction = F.state_value_loss(
            value, target, self.loss_critic_type, old_value, self.clip_value
        )
        explained = F.explained_variance(value.detach(), target) if self.log_explained_variance else None
        if self.critic_coeff is not None:
            loss = self.critic_coeff * loss
        return loss, clip_fraction, explained

    def _log_ratio(self, dist: Any, batch: TensorDictBase, advantage: Tensor) -> tuple[Tensor, Tensor | None]:
        """``log(π / π_old)``, and the logarithm of each row's constant weight if rows have one."""
        log_prob = on_policy.log_prob(self, dist, batch, advantage)
        old = on_policy.old_log_prob(self, batch, advantage)
        log_weight = None
        if self.delay_actor:
            with torch.no_grad():
                target_dist, _ = policies.distribution(self.target_actor_network, batch)
                proximal = on_policy.log_prob(self, target_dist, batch, advantage)
            old, log_weight = proximal, proximal - old
        log_ratio = log_prob - old
        if self.max_importance_ratio is not None:
            room = self.max_importance_ratio.log() - log_ratio.detach()
            log_weight = room.clamp_max(0) if log_weight is None else torch.minimum(log_weight, room)
        return log_ratio, log_weight

    def _normalized(self, advantage: Tensor, batch: TensorDictBase) -> Tensor:
        ndim, excluded = advantage.ndim, self.normalize_advantage_exclude_dims
        if not all(-ndim <= dim < ndim for dim in excluded):
            raise ValueError(
                f"normalize_advantage_exclude_dims={excluded} does not fit "
                f"an advantage of shape {list(advantage.shape)}."
            )
        dims = [dim for dim in range(ndim) if dim not in excluded and dim - ndim not in excluded]
        valid = lookup(batch, "shifted_valid")
        if valid is not None:
            valid = per_row(valid, "shifted_valid", advantage.shape).expand_as(advantage)
        return F.normalized_advantage(advantage, dims, valid)


class ClipPPOLoss(PPOLoss):
    """The clipped surrogate objective::

        loss_objective = -min(ratio * advantage, clip(ratio, 1 - ε, 1 + ε) * advantage)

    Returns what ``PPOLoss`` does, and ``"clip_fraction"``, ``"max_ratio"``, ``"mean_ratio"`` and ``"ESS"``,
    the effective sample size as a share of the batch.

    Args:
        clip_epsilon: ``ε``, or ``(low, high)`` for ``clip(ratio, 1 - low, 1 + high)``. To schedule it, assign
            to ``loss.clip_epsilon``, or to ``loss.clip_epsilon_low`` and ``loss.clip_epsilon_high``.
        clip_value: as in ``PPOLoss``; ``True`` means ``clip_epsilon``.
        **kwargs: the other arguments of ``PPOLoss``.
    """

    def __init__(
        self,
        actor_network: nn.Module | None = None,
        critic_network: nn.Module | None = None,
        *,
        clip_epsilon: float | tuple[float, float] = 0.2,
        clip_value: bool | float | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(clip_epsilon, (tuple, list)):
            if len(clip_epsilon) != 2 or clip_value is True:
                raise ValueError(
                    f"clip_epsilon={clip_epsilon} must be (low, high), and clip_value then a number or None."
                )
            epsilons = dict(zip(("clip_epsilon_low", "clip_epsilon_high"), clip_epsilon, strict=True))
        else:
            epsilons = {"clip_epsilon": clip_epsilon}
            clip_value = clip_epsilon if clip_value is True else clip_value
        if not all(epsilon >= 0 for epsilon in epsilons.values()):
            raise ValueError(f"clip_epsilon must not be negative, got {clip_epsilon}.")
        super().__init__(actor_network, critic_network, clip_value=clip_value, **kwargs)
        self._has_two_epsilons = len(epsilons) == 2
        for name, epsilon in epsilons.items():
            self.register_coefficient(name, epsilon, kwargs.get("device"))
        objective, *others = self.out_keys
        self.out_keys = [objective, "clip_fraction", *others, "ESS", "kl_approx", "max_ratio", "mean_ratio"]

    def surrogate_terms(
        self, log_ratio: Tensor, log_weight: Tensor | None, advantage: Tensor
    ) -> dict[str, Any]:
        if self._has_two_epsilons:
            low, high = self.clip_epsilon_low, self.clip_epsilon_high
        else:
            low = high = self.clip_epsilon
        lower, upper = 1 - low, 1 + high
        if log_weight is not None:
            # A row's weight scales its ratio and its bounds alike.
            weight, log_ratio = log_weight.exp(), log_ratio + log_weight
            lower, upper = lower * weight, upper * weight
        ratio = log_ratio.exp()
        loss, clipped = F.clipped_surrogate_loss(ratio, advantage, lower, upper)  # -min(ρ A, clip(ρ) A)
        ratio = ratio.detach()
        return {
            "loss_objective": loss,
            "clip_fraction": clipped.mean(dtype=ratio.dtype),
            "ESS": F.effective_sample_size(log_ratio.detach().squeeze(-1)),
            "max_ratio": ratio.max(),
            "mean_ratio": ratio.mean(),
        }

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("clip_epsilon") and not hasattr(self, name):
            kept = [key for key, _ in self.named_buffers(recurse=False) if key.startswith("clip_epsilon")]
            raise AttributeError(f"Setting {name} would have no effect: this loss clips with {kept}.")
        if name == "clip_value" and value is True:
            if self._has_two_epsilons:
                raise ValueError("clip_value=True needs a single clip_epsilon. Assign a number.")
            value = self.clip_epsilon.clone()
        super().__setattr__(name, value)

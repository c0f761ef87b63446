"""What the losses that learn from a replay buffer share: targets, priorities and importance weights."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from rlrs.objectives._batch import (
    assemble,
    constant,
    evaluate_each,
    lookup,
    next_key,
    per_row,
    read,
    require_same_shape,
)
from rlrs.objectives._distance import checked_distance, distance_loss
from rlrs.objectives._estimator_choice import ValueEstimators
from rlrs.objectives.common import LossModule


@dataclasses.dataclass
class TransitionKeys:
    reward: NestedKey = "reward"
    done: NestedKey = "done"
    terminated: NestedKey = "terminated"
    priority: NestedKey = "td_error"
    priority_weight: NestedKey = "priority_weight"


class OffPolicyLoss(LossModule):
    """A loss that regresses action values on bootstrapped targets."""

    default_value_estimator = ValueEstimators.TD0
    _estimator_choices = (ValueEstimators.TD0, ValueEstimators.TD1, ValueEstimators.TDLambda)

    def __init__(
        self,
        loss_function: str,
        reduction: str | None,
        use_prioritized_weights: str | bool,
        scalar_output_mode: str | None = None,
    ) -> None:
        super().__init__()
        if use_prioritized_weights not in ("auto", True, False):
            raise ValueError(
                f"use_prioritized_weights must be 'auto', True or False, got {use_prioritized_weights!r}."
            )
        if scalar_output_mode not in (None, "exclude", "non_tensor"):
            raise ValueError(
                f"scalar_output_mode must be None, 'exclude' or 'non_tensor', got {scalar_output_mode!r}."
            )
        self._set_reduction(reduction)
        self.loss_function = checked_distance(loss_function)
        self.use_prioritized_weights = use_prioritized_weights
        self.scalar_output_mode = scalar_output_mode

    def _recorded(self, batch: TensorDictBase) -> TensorDictBase:
        """``batch``, with the action and all else that the actor wrote while acting as constants."""
        actor = self.actor_network
        written = [key for key in actor.out_keys if key not in actor.in_keys]
        action = getattr(self._tensor_keys, "action", "action")
        return constant(batch, [*written, *(action if isinstance(action, list) else [action])])

    def _bootstrap(self, batch: TensorDictBase, next_value: Tensor) -> Tensor:
        """The estimator's target; by default ``r + γ ** steps * next_value``, or ``r`` at a termination."""
        key = next_key(self._tensor_keys.reward)
        reward = read(batch, key)
        next_value = next_value.unsqueeze(-1)
        require_same_shape(reward, key, next_value, "the next value")
        return self.value_estimator.value_estimate(batch, next_value=next_value).squeeze(-1)

    def _distance(self, value: Tensor, target: Tensor) -> Tensor:
        require_same_shape(value, "The predicted value", target, "its target")
        return distance_loss(value, target, self.loss_function)

    def _distances(self, values: Tensor, target: Tensor) -> Tensor:
        """The distance of each critic's ``values``, ``[critics, *batch]``, to one ``target``."""
        if values.shape[1:] != target.shape:
            require_same_shape(values[0], "The predicted value", target, "its target")
        return distance_loss(values, target.expand_as(values), self.loss_function)

    def _average(
        self,
        loss: Tensor,
        batch: TensorDictBase | None,
        *,
        stacked: bool = False,
        reduction: str | None = None,
    ) -> Tensor:
        """Reduce per-row losses, with the batch's mask and weights. ``stacked`` ones are ``[n, *batch]``."""
        if batch is None:
            return self._reduce(loss, None, None, reduction)
        shape = loss.shape[1:] if stacked else loss.shape
        key = self._tensor_keys.priority_weight
        weights = lookup(batch, key) if self.use_prioritized_weights else None
        if weights is not None:
            weights = per_row(weights.detach(), key, shape)
        return self._reduce(loss, self._row_mask(batch, shape), weights, reduction)

    def _write_priority(self, batch: TensorDictBase, td_error: Tensor) -> None:
        batch.set(self._tensor_keys.priority, td_error, inplace=batch.is_locked)

    def _outputs(self, batch: TensorDictBase, losses: dict[str, Any], **scalars: Tensor) -> TensorDictBase:
        """Unreduced losses have the batch's size, so ``scalars`` can join them only as non-tensor data."""
        if self.reduction != "none":
            return assemble({**losses, **scalars}, torch.Size())
        return self._with_unreduced(assemble(losses, batch.batch_size), scalars)

    def _with_unreduced(self, outputs: TensorDictBase, scalars: dict[str, Tensor]) -> TensorDictBase:
        if self.scalar_output_mode == "non_tensor":
            for name, value in scalars.items():
                outputs.set_non_tensor(name, value)
        return outputs


class CriticEnsembleLoss(OffPolicyLoss):
    """An off-policy loss with an ``actor_network`` and an ensemble of critics, ``qvalue_network``.

    Each method gives ``[critics, *batch]``. ``acted`` is what the actor wrote: its action, and any features
    that a critic reads.
    """

    def _q(self, batch: TensorDictBase) -> Tensor:
        """``Q(s, a)`` of the stored action, to train the critics."""
        key = self._tensor_keys.state_action_value
        with self._borrowed_frozen("qvalue_network"):
            return evaluate_each(self.qvalue_network, key, self._recorded(batch))

    def _frozen_q(self, batch: TensorDictBase, acted: TensorDictBase) -> Tensor:
        """``Q(s, a)``, to train the actor: the gradient reaches ``a`` and no critic."""
        with self._frozen("qvalue_network"):
            return evaluate_each(self.qvalue_network, self._tensor_keys.state_action_value, batch, acted)

    def _target_q(
        self, batch: TensorDictBase, acted: TensorDictBase | None = None, *, at_next: bool = False
    ) -> Tensor:
        """The target critics' ``Q(s, a)``, or ``Q(s', a)`` with ``at_next``."""
        key = self._tensor_keys.state_action_value
        return evaluate_each(self.target_qvalue_network, key, batch, acted, at_next=at_next)

    def _keys_changed(self) -> None:
        observed = self.actor_network.in_keys
        critic = self.qvalue_network.in_keys
        state = [key for key in critic if key != self._tensor_keys.action]
        state = [key for key in state if key not in self.actor_network.out_keys]
        self._set_transition_keys([self._tensor_keys.action, *observed, *critic], [*observed, *state])
        self._prepare_value_estimator()

"""What the policy-gradient losses share: advantages, the critic's regression and the entropy bonus."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution
from torch import Tensor, nn

from rlrs.objectives import _policy
from rlrs.objectives._batch import assemble, lookup, output, read, require_same_shape, run
from rlrs.objectives._distance import checked_distance, distance_loss
from rlrs.objectives._estimator_choice import ValueEstimators
from rlrs.objectives.common import LossModule


class OnPolicyLoss(LossModule):
    """A loss that weighs ``log π(a|s)`` by an advantage, and fits ``critic_network`` to the value target."""

    @dataclasses.dataclass
    class _AcceptedKeys:
        advantage: NestedKey = "advantage"
        value_target: NestedKey = "value_target"
        value: NestedKey = "state_value"
        sample_log_prob: NestedKey | list[NestedKey] = "action_log_prob"
        action: NestedKey | list[NestedKey] = "action"
        reward: NestedKey = "reward"
        done: NestedKey = "done"
        terminated: NestedKey = "terminated"

    default_value_estimator = ValueEstimators.GAE

    def __init__(
        self,
        actor: nn.Module | None,
        critic: nn.Module | None,
        *,
        loss_critic_type: str,
        separate_losses: bool,
        reduction: str | None,
        clip_value: float | Tensor | None,
        delay_actor: bool = False,
        delay_value: bool = False,
        device: Any = None,
    ) -> None:
        _policy.require_stochastic(actor)
        assert actor is not None
        super().__init__()
        self._set_reduction(reduction)
        self.loss_critic_type = checked_distance(loss_critic_type)
        self.separate_losses, self.delay_actor, self.delay_value = separate_losses, delay_actor, delay_value
        self._add_network("actor_network", actor, target=delay_actor)
        if critic is None:
            self.critic_network = self.critic_network_params = self.target_critic_network_params = None
        else:
            borrowed = list(self.parameters()) if separate_losses else []
            self._add_network("critic_network", critic, target=delay_value, borrowed=borrowed)
        self._add_coefficient("clip_value", clip_value or None, device)
        self.set_keys(**_policy.actor_keys(actor, "sample_log_prob"))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "entropy_coeff" and name in self._buffers:
            value = self._keep_head_coefficients(value)
        elif name == "clip_value" and (value is False or (self._buffers.get(name) is None and value == 0)):
            value = None
        super().__setattr__(name, value)

    def _keep_head_coefficients(self, coefficient: Any) -> Any:
        """Keep a mapping from heads to entropy coefficients. Return what ``entropy_coeff`` is to hold."""
        is_mapping = isinstance(coefficient, Mapping)
        self._head_coefficients = {k: float(v) for k, v in coefficient.items()} if is_mapping else None
        return 0.0 if is_mapping else coefficient

    def _with_advantage(self, batch: TensorDictBase) -> tuple[TensorDictBase, Tensor]:
        """The batch and its advantage. If it has none, the estimator fills a copy of it."""
        key = self._tensor_keys.advantage
        advantage = lookup(batch, key)
        if advantage is not None:
            return batch, advantage.detach()
        if self.critic_network is None and self.value_estimator.value_network is None:
            read(batch, key)
        batch = batch.copy()
        with torch.no_grad():
            if self.delay_value:
                self.value_estimator(
                    batch, params=self.critic_network_params, target_params=self.target_critic_network_params
                )
            else:
                self.value_estimator(batch)
        batch.set(self._tensor_keys.value_target, read(batch, self._tensor_keys.value_target).detach())
        return batch, read(batch, key).detach()

    def _log_prob(self, dist: Any, batch: TensorDictBase, advantage: Tensor) -> Tensor:
        """``log π(a|s)`` of the stored action, in the shape of ``advantage``."""
        keys = self._tensor_keys
        log_prob = _policy.log_prob(dist, batch, keys.action, advantage.ndim - 1)
        return self._like_advantage(log_prob, f"the log-probability of {keys.action!r}", advantage)

    def _like_advantage(self, values: Tensor, name: str, advantage: Tensor) -> Tensor:
        if values.shape == advantage.shape:
            return values
        if advantage.shape != (*values.shape, 1):
            raise ValueError(
                f"{self._tensor_keys.advantage!r} has shape {list(advantage.shape)}, but {name} has shape "
                f"{list(values.shape)}. Expected an advantage of shape {[*values.shape, 1]}: "
                "a loss does not broadcast one over the other."
            )
        return values.unsqueeze(-1)

    def _fit_critic(
        self, batch: TensorDictBase, acted: TensorDictBase | None
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Per-row ``distance(V(s), target)``, the share of rows that were clipped, ``V(s)`` and the target.

        With ``clip_value``, a row's loss is at least that of a value kept within it of the stored one.
        """
        keys = self._tensor_keys
        if self.critic_network is None:
            raise RuntimeError(f"This {type(self).__name__} has no critic_network, and so no critic loss.")
        target = read(batch, keys.value_target).detach()
        if self.separate_losses and acted is not None:
            acted = acted.detach()
        with self._borrowed_frozen("critic_network"):
            value = output(run(self.critic_network, batch, acted), keys.value)
        require_same_shape(target, repr(keys.value_target), value, "the critic's output")
        loss = distance_loss(value, target, self.loss_critic_type)
        if self.clip_value is None:
            return loss, None, value, target
        old_value = read(batch, keys.value).detach()
        require_same_shape(old_value, repr(keys.value), value, "the critic's output")
        change = value - old_value
        allowed = change.clamp(-self.clip_value, self.clip_value)
        loss = torch.maximum(loss, distance_loss(old_value + allowed, target, self.loss_critic_type))
        return loss, (allowed != change).to(value.dtype).mean(), value, target

    def _add_entropy_bonus(
        self, coefficient: float | Tensor | Mapping[NestedKey, float] | None, samples: int, device: Any = None
    ) -> None:
        if samples < 1:
            raise ValueError(f"samples_mc_entropy must be at least 1, got {samples}.")
        self.samples_mc_entropy = samples
        number = self._keep_head_coefficients(0.01 if coefficient is None else coefficient)
        self._add_coefficient("entropy_coeff", number, device)

    def _entropy_terms(self, dist: Any, advantage: Tensor) -> dict[str, Any]:
        """``"entropy"`` and the per-row ``"loss_entropy"``; for several heads, ``"composite_entropy"``."""
        if not isinstance(dist, CompositeDistribution):
            if self._head_coefficients is not None:
                raise ValueError("entropy_coeff is a mapping, but the actor has one head. Pass a number.")
            entropy = _policy.entropy(dist, self.samples_mc_entropy)
            entropy = self._like_advantage(entropy, "the entropy", advantage)
            return {"entropy": entropy.detach().mean(), "loss_entropy": -self.entropy_coeff * entropy}
        heads = {}
        for name, head in dist.dists.items():
            key = f"{name}_entropy" if isinstance(name, str) else (*name[:-1], f"{name[-1]}_entropy")
            entropy = _policy.sum_features(_policy.entropy(head, self.samples_mc_entropy), advantage.ndim - 1)
            heads[key] = self._like_advantage(entropy, f"the entropy of {name!r}", advantage)
        entropy = _policy.total(list(heads.values()), advantage.ndim)
        if self._head_coefficients is None:
            bonus = self.entropy_coeff * entropy
        else:
            if unknown := [key for key in heads if key not in self._head_coefficients]:
                raise KeyError(f"entropy_coeff has no entry for {unknown}.")
            bonus = sum(self._head_coefficients[key] * value for key, value in heads.items())
        by_head = TensorDict(heads, batch_size=advantage.shape).detach()
        return {"composite_entropy": by_head, "entropy": entropy.detach().mean(), "loss_entropy": -bonus}

    def _outputs(self, batch: TensorDictBase, terms: dict[str, Any]) -> TensorDictBase:
        """The terms, with each per-row ``"loss_*"`` reduced."""
        shape, mask = None, None
        for name, loss in list(terms.items()):
            if name.startswith("loss_"):
                if shape is None or loss.shape != shape:
                    shape, mask = loss.shape, self._row_mask(batch, loss.shape)
                loss = self._reduce(loss, mask)
                terms[name] = loss.squeeze(-1) if loss.ndim else loss
        return assemble(terms, torch.Size())

    def _estimated_network(self) -> Any:
        return self.critic_network

    def _keys_changed(self) -> None:
        keys = self._tensor_keys
        observed = [*self.actor_network.in_keys]
        if self.critic_network is not None:
            observed += self.critic_network.in_keys
        recorded = [keys.action, keys.sample_log_prob, keys.advantage, keys.value_target, keys.value]
        self._set_transition_keys([*recorded, *observed], observed)
        self._prepare_value_estimator()

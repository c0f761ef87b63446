"""Soft actor-critic (Haarnoja et al., 2018)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import batches, max_entropy
from rlrs.objectives import functional as F
from rlrs.objectives.batches import TransitionKeys, declare_transitions, next_key, read, recorded
from rlrs.objectives.common import TD_ESTIMATORS, LossModule, ValueEstimators
from rlrs.objectives.critics import evaluate, evaluate_each, frozen
from rlrs.objectives.policies import actor_keys, require_stochastic, sample

__all__ = ["SACLoss"]


class SACLoss(LossModule):
    """Soft actor-critic. With ``ã ~ π(·|s)`` and ``a' ~ π(·|s')``::

        loss_qvalue = Σ_i distance(Q_i(s, a), r + γ * (min_j Q_target_j(s', a') - α * log π(a'|s')))
        loss_actor  = α * log π(ã|s) - min_i Q_i(s, ã)
        loss_alpha  = -log α * (log π(ã|s) + target_entropy)

    Also returns ``"alpha"`` and ``"entropy"``, and writes the critics' largest absolute error to the batch's
    ``"td_error"``. With ``value_network`` it is the first version of the paper: the critics bootstrap from
    ``V_target(s')``, each on its own share of the batch, ``"td_error"`` is squared, and::

        loss_value  = distance(V(s), min_i Q_target_i(s, ã) - α * log π(ã|s))

    Args:
        actor_network: a probabilistic actor.
        qvalue_network: a list of critics, or one to replicate with new weights.
        value_network: the state-value network of the first version.
        num_qvalue_nets: the number of critics.
        alpha_init, min_alpha, max_alpha: the first value of α, and its bounds.
        action_spec: gives the ``"auto"`` target entropy; by default the actor's spec.
        fixed_alpha: do not train α.
        target_entropy: a number, or ``"auto"`` for minus the number of action dimensions.
        delay_actor, delay_qvalue, delay_value: which networks have a target. Only the first version reads
            the actor's and the value network's.
        separate_losses: parameters shared with the actor are trained by the actor's loss alone.
        skip_done_states: never show the actor the observation that follows the end of an episode.
        loss_function, reduction, use_prioritized_weights, scalar_output_mode, deactivate_vmap: see
            ``LossModule``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        action: NestedKey = "action"
        value: NestedKey = "state_value"
        state_action_value: NestedKey = "state_action_value"
        log_prob: NestedKey = "action_log_prob"

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = TD_ESTIMATORS
    target_entropy = max_entropy.target_entropy
    _alpha = property(max_entropy.alpha)

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        value_network: nn.Module | None = None,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Any = None,
        fixed_alpha: bool = False,
        target_entropy: str | float = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        delay_value: bool = True,
        gamma: float | None = None,
        priority_key: NestedKey | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: str | bool = "auto",
        scalar_output_mode: str | None = None,
    ) -> None:
        self.refuse_moved_arguments(gamma, priority_key=priority_key)
        require_stochastic(actor_network)
        super().__init__(loss_function, reduction, use_prioritized_weights, scalar_output_mode)
        self.num_qvalue_nets, self.skip_done_states = num_qvalue_nets, skip_done_states
        self.delay_actor, self.delay_qvalue, self.delay_value = delay_actor, delay_qvalue, delay_value
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]

        self.register_network("actor_network", actor_network, target=delay_actor)
        if value_network is None:
            self.value_network = self.value_network_params = self.target_value_network_params = None
        else:
            self.register_network("value_network", value_network, target=delay_value, borrow=separate_losses)
            self.out_keys = [*self.out_keys, "loss_value"]
        self.register_network(
            "qvalue_network", qvalue_network, num_qvalue_nets, target=delay_qvalue, borrow=separate_losses
        )
        if skip_done_states:
            batches.require_no_memory(actor_network, "skip_done_states=True")
        max_entropy.register_temperature(
            self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        self.set_keys(**actor_keys(self))

    def keys_changed(self) -> None:
        declare_transitions(self)
        max_entropy.infer_target_entropy(self)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        # A program may step an optimizer for each in this order, and the actor needs the critics unchanged.
        losses: dict[str, Any] = dict.fromkeys(("loss_actor", "loss_qvalue", "loss_alpha"))
        losses["loss_qvalue"], critics = self.qvalue_loss(tensordict)
        if self.value_network is not None:
            losses["loss_value"], _ = self.value_loss(tensordict)
        losses["loss_actor"], actor = self.actor_loss(tensordict)
        losses["loss_alpha"] = self.reduce_rows(self.alpha_loss(actor["log_prob"]), tensordict)
        self.write_priority(tensordict, critics["td_error"])
        return self.make_outputs(losses, tensordict, alpha=self._alpha, entropy=-actor["log_prob"].mean())

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss, in the version in use, and ``{"td_error": ...}``."""
        version = self.qvalue_v2_loss if self.value_network is None else self.qvalue_v1_loss
        return version(tensordict)

    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss without a value network."""
        action_key, q_key = self.tensor_keys.action, self.tensor_keys.state_action_value
        actor = self.actor_network
        with torch.no_grad():
            if self.skip_done_states:
                acted, log_prob = self._sample_where_not_done(tensordict)
            else:
                acted, log_prob = sample(actor, tensordict, action_key, at_next=True)
            next_q = evaluate_each(self.target_qvalue_network, q_key, tensordict, acted, at_next=True).amin(0)
            next_value = F.soft_value(next_q, log_prob, self._alpha)  # Q - α log π
            target = self.bootstrapped_target(tensordict, next_value)  # r + γ V(s')
        with self.frozen_borrowed("qvalue_network"):
            q = evaluate_each(self.qvalue_network, q_key, recorded(tensordict, actor, action_key))
        loss = F.td_loss(q, target, self.loss_function, stacked=True).sum(0)
        return self.reduce_rows(loss, tensordict), {"td_error": (q.detach() - target).abs().amax(0)}

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss, and ``{"log_prob": ...}`` for ``alpha_loss``."""
        keys = self.tensor_keys
        acted, log_prob = sample(self.actor_network, tensordict, keys.action)
        max_entropy.count_action(self, acted, log_prob)
        with frozen(self.qvalue_network):
            q = evaluate_each(self.qvalue_network, keys.state_action_value, tensordict, acted).min(0).values
        loss = -F.soft_value(q, log_prob, self._alpha)  # α log π - Q
        return self.reduce_rows(loss, tensordict), {"log_prob": log_prob.detach()}

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """The temperature's loss for each row."""
        return self._alpha_loss(log_prob)

    def _alpha_loss(self, log_prob: Tensor) -> Tensor:
        """The name by which programs written for TorchRL call and override it."""
        return F.temperature_loss(self.log_alpha, log_prob, self.target_entropy)

    def qvalue_v1_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss with a value network."""
        keys, critics = self.tensor_keys, self.qvalue_network
        batches.require_rows(tensordict)
        if tensordict.shape[0] % len(critics):
            raise ValueError(
                f"A batch of {tensordict.shape[0]} rows cannot be split evenly among {len(critics)} critics."
            )
        with torch.no_grad():
            actor, value_network = self.target_actor_network, self.target_value_network
            reads_features = any(key in actor.out_keys for key in value_network.in_keys)
            features = batches.run(actor, tensordict, at_next=True) if reads_features else None
            next_value = evaluate(value_network, keys.value, tensordict, features, at_next=True)
            target = self.bootstrapped_target(tensordict, next_value)  # r + γ V(s')
        shares = recorded(tensordict, self.actor_network, keys.action).chunk(len(critics))
        with self.frozen_borrowed("qvalue_network"):
            q = torch.cat([evaluate(c, keys.state_action_value, shares[i]) for i, c in enumerate(critics)])
        loss = F.td_loss(q, target, self.loss_function)
        return self.reduce_rows(loss, tensordict), {"td_error": (q.detach() - target).square()}

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The value network's loss."""
        if self.value_network is None:
            raise RuntimeError("This SACLoss has no value_network, and so no value loss.")
        keys = self.tensor_keys
        with self.frozen_borrowed("value_network"):
            stored = recorded(tensordict, self.actor_network, keys.action)
            value = evaluate(self.value_network, keys.value, stored)
        with torch.no_grad():
            acted, log_prob = sample(self.target_actor_network, tensordict, keys.action)
            q = evaluate_each(self.target_qvalue_network, keys.state_action_value, tensordict, acted).amin(0)
            target = F.soft_value(q, log_prob, self._alpha)  # Q - α log π
        return self.reduce_rows(F.td_loss(value, target, self.loss_function), tensordict), {}

    def _sample_where_not_done(self, batch: TensorDictBase) -> tuple[TensorDictBase, Tensor]:
        """``a' ~ π(·|s')``, with a zero action and log-probability after the end of an episode."""
        keys, actor = self.tensor_keys, self.actor_network
        done = read(batch, next_key(keys.done))

        def unless_done(value: Tensor, otherwise: Tensor | float = 0.0) -> Tensor:
            return torch.where(batches.per_row(done, keys.done, value.shape), otherwise, value)

        own = [key[0] for key in actor.out_keys if isinstance(key, tuple)]
        # A group that the actor fills and then reads whole, as that of its heads' parameters, is no input.
        inputs = [k for k in actor.in_keys if k not in own or batches.lookup(batch, next_key(k)) is not None]
        following = batches.select(inputs, batch, at_next=True)
        # The actor sees s in place of such an s', which keeps every shape fixed.
        shown = following.named_apply(lambda key, s: unless_done(s, read(batch, key)), nested_keys=True)
        acted, log_prob = sample(actor, shown, keys.action)
        acted.update(following)
        for key in batches.as_list(keys.action):
            action = acted.get(key)
            is_group = not isinstance(action, Tensor)
            acted.set(key, action.apply(unless_done) if is_group else unless_done(action))
        return acted, unless_done(log_prob)

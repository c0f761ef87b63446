"""Soft actor-critic (Haarnoja et al., 2018)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import _policy
from rlrs.objectives._batch import evaluate, lookup, next_key, per_row, read, require_rows, run, select
from rlrs.objectives._encoders import encoding_once
from rlrs.objectives._max_entropy import MaxEntropyLoss
from rlrs.objectives._off_policy import TransitionKeys
from rlrs.objectives.common import _refuse_moved_arguments

__all__ = ["SACLoss"]


class SACLoss(MaxEntropyLoss):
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
        loss_function: ``"smooth_l1"``, ``"l2"`` or ``"l1"``.
        alpha_init, min_alpha, max_alpha: the first value of α, and its bounds.
        action_spec: gives the ``"auto"`` target entropy; by default the actor's spec.
        fixed_alpha: do not train α.
        target_entropy: a number, or ``"auto"`` for minus the number of action dimensions.
        delay_actor, delay_qvalue, delay_value: which networks have a target. Only the first version reads
            the actor's and the value network's.
        separate_losses: parameters shared with the actor are trained by the actor's loss alone.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        skip_done_states: never show the actor the observation that follows the end of an episode.
        deactivate_vmap: has no effect, as the critics are plain modules.
        use_prioritized_weights: weigh rows by ``"priority_weight"`` where the batch has it.
        scalar_output_mode: with ``reduction="none"``, ``"non_tensor"`` keeps ``"alpha"`` and ``"entropy"``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        action: NestedKey = "action"
        value: NestedKey = "state_value"
        state_action_value: NestedKey = "state_action_value"
        log_prob: NestedKey = "action_log_prob"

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
        _refuse_moved_arguments("SACLoss", gamma, priority_key=priority_key)
        _policy.require_stochastic(actor_network)
        super().__init__(loss_function, reduction, use_prioritized_weights, scalar_output_mode)
        self.num_qvalue_nets, self.skip_done_states = num_qvalue_nets, skip_done_states
        self.delay_actor, self.delay_qvalue, self.delay_value = delay_actor, delay_qvalue, delay_value
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]

        self._add_network("actor_network", actor_network, target=delay_actor)
        borrowed = list(self.parameters()) if separate_losses else []
        if value_network is None:
            self.value_network = self.value_network_params = self.target_value_network_params = None
        else:
            self._add_network("value_network", value_network, target=delay_value, borrowed=borrowed)
            borrowed = list(self.parameters()) if separate_losses else []
            self.out_keys = [*self.out_keys, "loss_value"]
        self._add_network(
            "qvalue_network", qvalue_network, copies=num_qvalue_nets, target=delay_qvalue, borrowed=borrowed
        )
        self._add_temperature(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec)
        self.set_keys(**_policy.actor_keys(actor_network, "log_prob"))

    @dispatch
    @encoding_once
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        losses = {}
        if self.value_network is None:
            losses["loss_qvalue"], critics = self.qvalue_v2_loss(tensordict)
        else:
            losses["loss_qvalue"], critics = self.qvalue_v1_loss(tensordict)
            losses["loss_value"], _ = self.value_loss(tensordict)
        losses["loss_actor"], actor = self.actor_loss(tensordict)
        losses["loss_alpha"] = self._average(self._alpha_loss(actor["log_prob"]), tensordict)
        self._write_priority(tensordict, critics["td_error"])
        return self._outputs(tensordict, losses, alpha=self._alpha, entropy=-actor["log_prob"].mean())

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss, and ``{"log_prob": ...}`` for ``alpha_loss``."""
        acted, log_prob = self._sample(self.actor_network, tensordict)
        q = self._frozen_q(tensordict, acted).min(0).values
        loss = -self._soft_value(q, self._alpha, log_prob)
        return self._average(loss, tensordict), {"log_prob": log_prob.detach()}

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """The temperature's loss for each row."""
        return self._alpha_loss(log_prob)

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss, in the version in use, and ``{"td_error": ...}``."""
        version = self.qvalue_v2_loss if self.value_network is None else self.qvalue_v1_loss
        return version(tensordict)

    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss without a value network."""
        with torch.no_grad():
            if self.skip_done_states:
                acted, log_prob = self._sample_where_not_done(tensordict)
            else:
                acted, log_prob = self._sample(self.actor_network, tensordict, at_next=True)
            next_q = self._target_q(tensordict, acted, at_next=True).amin(0)
            target = self._bootstrap(tensordict, self._soft_value(next_q, self._alpha, log_prob))
        q = self._q(tensordict)
        loss = self._average(self._distances(q, target).sum(0), tensordict)
        return loss, {"td_error": (q.detach() - target).abs().amax(0)}

    def qvalue_v1_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss with a value network."""
        keys, critics = self._tensor_keys, self.qvalue_network
        require_rows(tensordict)
        if tensordict.shape[0] % len(critics):
            raise ValueError(
                f"A batch of {tensordict.shape[0]} rows cannot be split evenly among {len(critics)} critics."
            )
        with torch.no_grad():
            features = self._features(self.target_actor_network, tensordict)
            next_value = evaluate(self.target_value_network, keys.value, tensordict, features, at_next=True)
            target = self._bootstrap(tensordict, next_value)
        shares = self._recorded(tensordict).chunk(len(critics))
        with self._borrowed_frozen("qvalue_network"):
            q = torch.cat([evaluate(c, keys.state_action_value, shares[i]) for i, c in enumerate(critics)])
        loss = self._average(self._distance(q, target), tensordict)
        return loss, {"td_error": (q.detach() - target).square()}

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The value network's loss."""
        if self.value_network is None:
            raise RuntimeError("This SACLoss has no value_network, and so no value loss.")
        with self._borrowed_frozen("value_network"):
            value = evaluate(self.value_network, self._tensor_keys.value, self._recorded(tensordict))
        with torch.no_grad():
            acted, log_prob = self._sample(self.target_actor_network, tensordict)
            target = self._soft_value(self._target_q(tensordict, acted).amin(0), self._alpha, log_prob)
        return self._average(self._distance(value, target), tensordict), {}

    def _features(self, actor: Any, batch: TensorDictBase) -> TensorDictBase | None:
        """What the actor writes at ``s'``, if the value network reads any of it."""
        value_network: Any = self.value_network
        if any(key in actor.out_keys for key in value_network.in_keys):
            return run(actor, batch, at_next=True)
        return None

    def _sample_where_not_done(self, batch: TensorDictBase) -> tuple[TensorDictBase, Tensor]:
        """``a' ~ π(·|s')``, with a zero action and log-probability after the end of an episode."""
        keys, actor = self._tensor_keys, self.actor_network
        done = read(batch, next_key(keys.done))

        def unless_done(value: Tensor, otherwise: Tensor | float = 0.0) -> Tensor:
            return torch.where(per_row(done, keys.done, value.shape), otherwise, value)

        own = [key[0] for key in actor.out_keys if isinstance(key, tuple)]
        # A group that the actor fills and then reads whole, as that of its heads' parameters, is no input.
        inputs = [k for k in actor.in_keys if k not in own or lookup(batch, next_key(k)) is not None]
        following = select(inputs, batch, at_next=True)
        # The actor sees s in place of such an s', which keeps every shape fixed.
        shown = following.named_apply(lambda key, s: unless_done(s, read(batch, key)), nested_keys=True)
        acted, log_prob = self._sample(actor, shown)
        acted.update(following)
        for key in keys.action if isinstance(keys.action, list) else [keys.action]:
            action = acted.get(key)
            is_group = not isinstance(action, Tensor)
            acted.set(key, action.apply(unless_done) if is_group else unless_done(action))
        return acted, unless_done(log_prob)

    def _keys_changed(self) -> None:
        super()._keys_changed()
        if self.value_network is not None:
            read_by_value = self.value_network.in_keys
            self._set_transition_keys([*self.in_keys, *read_by_value], read_by_value)

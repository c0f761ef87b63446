"""Randomized ensembled double Q-learning (Chen et al., 2021)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs._arguments import require_defaults
from rlrs._capture import is_recording
from rlrs.objectives import _policy
from rlrs.objectives._batch import assemble, evaluate_each
from rlrs.objectives._encoders import encoding_once
from rlrs.objectives._max_entropy import MaxEntropyLoss
from rlrs.objectives._off_policy import TransitionKeys
from rlrs.objectives.common import _refuse_moved_arguments

__all__ = ["REDQLoss"]


class REDQLoss(MaxEntropyLoss):
    """REDQ. With ``ã ~ π(·|s)``, ``a' ~ π(·|s')`` and a random subset ``M`` of the critics::

        loss_qvalue = mean_i distance(Q_i(s, a), r + γ * (min_{j∈M} Q_target_j(s', a') - α * log π(a'|s')))
        loss_actor  = mean_i α * log π(ã|s) - Q_i(s, ã)
        loss_alpha  = -α * (log π + target_entropy), over both ã and a'

    Also returns ``"alpha"``, ``"entropy"``, ``"state_action_value_actor"``, ``"action_log_prob_actor"``,
    ``"next.state_value"`` and ``"target_value"``, and writes the critics' largest squared error to the
    batch's ``"td_error"``. With ``reduction="none"`` each loss keeps the leading dimension of its mean.

    Args:
        actor_network: a probabilistic actor.
        qvalue_network: a list of critics, or one to replicate with new weights.
        num_qvalue_nets: the number of critics.
        sub_sample_len: the size of ``M``, at most one less than the number of critics.
        loss_function: ``"smooth_l1"``, ``"l2"`` or ``"l1"``.
        alpha_init, min_alpha, max_alpha: the first value of α, and its bounds.
        action_spec: gives the ``"auto"`` target entropy; by default the actor's spec.
        fixed_alpha: do not train α.
        target_entropy: a number, or ``"auto"`` for minus the number of action dimensions.
        delay_qvalue: keep target critics.
        separate_losses: parameters shared with the actor are trained by the actor's loss alone.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: has no effect, as the critics are plain modules.
        scalar_output_mode: with ``reduction="none"``, ``"non_tensor"`` keeps ``"alpha"`` and ``"entropy"``.
        use_prioritized_weights: weigh rows by ``"priority_weight"`` where the batch has it.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        action: NestedKey = "action"
        value: NestedKey = "state_value"
        sample_log_prob: NestedKey = "action_log_prob"
        state_action_value: NestedKey = "state_action_value"

    delay_actor: bool = False
    _log_prob_field: ClassVar[str] = "sample_log_prob"
    _extra_outputs: ClassVar[tuple[str, ...]] = (
        "state_action_value_actor",
        "action_log_prob_actor",
        "next.state_value",
        "target_value",
    )

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        num_qvalue_nets: int = 10,
        sub_sample_len: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float = 0.1,
        max_alpha: float = 10.0,
        action_spec: Any = None,
        fixed_alpha: bool = False,
        target_entropy: str | float = "auto",
        delay_qvalue: bool = True,
        gSDE: bool = False,
        gamma: float | None = None,
        priority_key: NestedKey | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        _refuse_moved_arguments(type(self).__name__, gamma, priority_key=priority_key)
        require_defaults(type(self).__name__, gSDE=(gSDE, False))
        _policy.require_stochastic(actor_network)
        super().__init__(loss_function, reduction, use_prioritized_weights, scalar_output_mode)
        self.num_qvalue_nets, self.delay_qvalue = num_qvalue_nets, delay_qvalue
        self.sub_sample_len = max(1, min(sub_sample_len, num_qvalue_nets - 1))
        self._critics_are_alike = hasattr(qvalue_network, "in_keys")

        self._add_network("actor_network", actor_network, target=self.delay_actor)
        borrowed = list(self.parameters()) if separate_losses else []
        self._add_network(
            "qvalue_network", qvalue_network, copies=num_qvalue_nets, target=delay_qvalue, borrowed=borrowed
        )
        self._add_temperature(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec)
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy", *self._extra_outputs]
        self.set_keys(**_policy.actor_keys(actor_network, self._log_prob_field))

    @property
    def alpha(self) -> Tensor:
        """α within its bounds, as a constant."""
        return self._bounded_log_alpha().detach().exp()

    @dispatch
    @encoding_once
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        alpha, subset = self.alpha, self._draw_subset()
        q = self._q(tensordict)
        loss_actor, q_actor, log_prob = self._actor_terms(tensordict, alpha)
        with torch.no_grad():
            next_value, next_log_prob = self._next_value(tensordict, alpha, subset)
            target = self._bootstrap(tensordict, next_value)
        loss_qvalue = self._distances(q, target)

        # The gradient passes through the bounds, so that α can come back from one.
        log_probs = torch.stack([log_prob, next_log_prob])
        log_alpha = self._bounded_log_alpha().detach() + (self.log_alpha - self.log_alpha.detach())
        loss_alpha = -log_alpha.exp() * (log_probs + self.target_entropy)

        outputs = {
            "loss_actor": self._average(loss_actor, tensordict, stacked=True),
            "loss_qvalue": self._average(loss_qvalue, tensordict, stacked=True),
            "loss_alpha": self._average(loss_alpha, tensordict, stacked=True),
            "state_action_value_actor": q_actor,
            "action_log_prob_actor": log_prob,
            "next.state_value": next_value,
            "target_value": target,
        }
        self._write_priority(tensordict, (q.detach() - target).square().amax(0))
        scalars = {"alpha": alpha, "entropy": -log_probs.mean()}
        if self.reduction == "none":
            return self._with_unreduced(assemble(outputs, torch.Size()), scalars)
        return assemble({**outputs, **scalars}, torch.Size())

    def _actor_terms(self, batch: TensorDictBase, alpha: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The actor's loss under each critic, with ``Q(s, ã)`` and ``log π(ã|s)`` as constants."""
        acted, log_prob = self._sample(self.actor_network, batch)
        q = self._frozen_q(batch, acted)
        return -self._soft_value(q, alpha, log_prob, stacked=True), q.detach(), log_prob.detach()

    def _draw_subset(self) -> Tensor:
        return torch.randperm(self.num_qvalue_nets)[: self.sub_sample_len]

    def _next_value(self, batch: TensorDictBase, alpha: Tensor, subset: Tensor) -> tuple[Tensor, Tensor]:
        """``min_{j∈M} Q_target_j(s', a') - α * log π(a'|s')``, and that log-probability."""
        acted, log_prob = self._sample(self.target_actor_network, batch, at_next=True)
        critics, key = self.target_qvalue_network, self._tensor_keys.state_action_value
        if not (torch.compiler.is_compiling() or is_recording()):
            q = evaluate_each([critics[i] for i in subset.tolist()], key, batch, acted, at_next=True)
        elif self._critics_are_alike:
            # A graph cannot choose modules by a tensor's value, but it can choose their weights.
            chosen = _chosen(critics, subset.to(log_prob.device))
            q = evaluate_each(chosen, key, batch, acted, at_next=True)
        else:
            q = self._target_q(batch, acted, at_next=True)[subset]
        return self._soft_value(q.amin(0), alpha, log_prob), log_prob


class _WithWeights:
    def __init__(self, network: Any, weights: dict[str, Tensor]) -> None:
        self.network, self.weights, self.in_keys = network, weights, network.in_keys

    def __call__(self, inputs: TensorDictBase) -> TensorDictBase:
        return torch.func.functional_call(self.network, self.weights, (inputs,))


def _chosen(critics: nn.ModuleList, subset: Tensor) -> list[Any]:
    """The first critic, run with the weights of each critic of ``subset``."""
    states = [dict([*critic.named_parameters(), *critic.named_buffers()]) for critic in critics]
    chosen = []
    for index in subset:
        weights = states[0]
        # Selections fuse into one pass that writes one critic's weights. A stack would copy them all.
        for i, state in enumerate(states[1:], 1):
            wanted = index == i
            weights = {name: torch.where(wanted, state[name], held) for name, held in weights.items()}
        chosen.append(_WithWeights(critics[0], weights))
    return chosen

"""Conservative Q-learning for continuous actions (Kumar et al., 2020)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import batches, max_entropy, policies
from rlrs.objectives import functional as F
from rlrs.objectives.batches import TransitionKeys, declare_transitions, output, read, recorded
from rlrs.objectives.common import TD_ESTIMATORS, LossModule, ValueEstimators
from rlrs.objectives.critics import evaluate, evaluate_each, frozen, split_encoder

__all__ = ["CQLLoss"]

# The policy at some states, and the entries that the actor read and wrote for it.
_Policy = tuple[Any, TensorDictBase]
_MAX_ALPHA_PRIME = 1e6


class CQLLoss(LossModule):
    """CQL(H) over soft actor-critic, with two critics. With ``ã ~ π(·|s)`` and ``a' ~ π(·|s')``::

        loss_qvalue   = Σ_i distance(Q_i(s, a), r + γ * min_j Q_target_j(s', a'))
        loss_cql      = Σ_i min_q_weight * (T * logsumexp_k((Q_i(s, a_k) - log p(a_k)) / T) - Q_i(s, a))
        loss_actor    = α * log π(ã|s) - min_i Q_i(s, ã)
        loss_actor_bc = α * log π(ã|s) - log π(a|s)
        loss_alpha    = -log α * (log π(ã|s) + target_entropy)

    The ``a_k`` are ``num_random`` draws each from the uniform distribution on the actions, from ``π(·|s)``
    and from ``π(·|s')``, and ``p`` is the density of the one that drew it. Train the actor on ``loss_actor``
    or, to warm up, on ``loss_actor_bc``. Also returns ``"alpha"`` and ``"entropy"``, and writes the critics'
    largest squared error to the batch's ``"td_error"``. Parameters that a critic shares with the actor are
    trained by the actor's losses alone.

    Args:
        actor_network: a probabilistic actor.
        qvalue_network: a list of two critics, or one to replicate with new weights.
        alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy: see ``SACLoss``.
        action_spec: gives the ``"auto"`` target entropy and the bounds of the uniform actions; by default
            the actor's spec. Without bounds there, they are those of its distribution, or else -1 and 1.
        delay_actor, delay_qvalue: which networks have a target. No term reads the actor's.
        temperature: ``T``.
        min_q_weight: the weight of the penalty.
        max_q_backup: bootstrap from the best of ``num_random`` next actions.
        deterministic_backup: leave ``-α * log π(a'|s')`` out of the target.
        num_random: the draws from each of the three distributions.
        with_lagrange: scale the penalty by a trained ``α'``, and return its ``"loss_alpha_prime"``.
        lagrange_thresh: the penalty that ``α'`` steers each critic to.
        loss_function, reduction, use_prioritized_weights, scalar_output_mode, deactivate_vmap: see
            ``LossModule``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        action: NestedKey = "action"
        value: NestedKey = "state_value"
        state_action_value: NestedKey = "state_action_value"
        log_prob: NestedKey = "_log_prob"
        pred_q1: NestedKey = "pred_q1"
        pred_q2: NestedKey = "pred_q2"
        cql_q1_loss: NestedKey = "cql_q1_loss"
        cql_q2_loss: NestedKey = "cql_q2_loss"

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = TD_ESTIMATORS
    target_entropy = max_entropy.target_entropy
    _alpha = property(max_entropy.alpha)

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Any = None,
        fixed_alpha: bool = False,
        target_entropy: str | float = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        gamma: float | None = None,
        temperature: float = 1.0,
        min_q_weight: float = 1.0,
        max_q_backup: bool = False,
        deterministic_backup: bool = True,
        num_random: int = 10,
        with_lagrange: bool = False,
        lagrange_thresh: float = 0.0,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        self.refuse_moved_arguments(gamma)
        policies.require_stochastic(actor_network)
        if not (temperature > 0 and num_random > 0):
            raise ValueError(f"temperature and num_random must be positive, got {temperature}, {num_random}.")
        super().__init__(loss_function, reduction, use_prioritized_weights, scalar_output_mode)
        self.num_qvalue_nets, self.delay_actor, self.delay_qvalue = 2, delay_actor, delay_qvalue
        self.temperature, self.min_q_weight, self.num_random = temperature, min_q_weight, num_random
        self.max_q_backup, self.deterministic_backup = max_q_backup, deterministic_backup
        self.with_lagrange, self.target_action_gap = with_lagrange, lagrange_thresh

        self.register_network("actor_network", actor_network, target=delay_actor)
        self.register_network("qvalue_network", qvalue_network, copies=2, target=delay_qvalue, borrow=True)
        batches.require_no_memory(self.qvalue_network, "CQLLoss")
        if getattr(actor_network, "return_composite", True):
            batches.require_no_memory(actor_network, "CQLLoss with return_composite=True")
        max_entropy.register_temperature(
            self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        outputs = ["loss_actor", "loss_actor_bc", "loss_qvalue", "loss_cql", "loss_alpha", "alpha", "entropy"]
        if with_lagrange:
            self.log_alpha_prime = nn.Parameter(torch.zeros((), device=self.parameter_device()))
            outputs.append("loss_alpha_prime")
        self.out_keys = outputs
        self.keys_changed()

    def keys_changed(self) -> None:
        key, spec = self.tensor_keys.action, max_entropy.action_spec(self)
        declare_transitions(self)
        max_entropy.infer_target_entropy(self)
        bounds = policies.enclosing_bounds(spec.get(key, None) if hasattr(spec, "keys") else spec)
        for name, bound in zip(("_low", "_high"), bounds or (None, None), strict=True):
            moved = None if bound is None else bound.to(self.parameter_device())
            self.register_buffer(name, moved, persistent=False)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch = tensordict.copy()
        # A program may step an optimizer for each in this order, and the actor needs the critics unchanged.
        losses: dict[str, Any] = dict.fromkeys(
            ("loss_actor", "loss_actor_bc", "loss_qvalue", "loss_cql", "loss_alpha")
        )
        # The actor runs once at s and once at s'. A subclass's own method is given the batch alone.
        methods = "qvalue_loss", "q_loss", "cql_loss", "actor_bc_loss", "actor_loss"
        shares = not self.is_overridden(CQLLoss, *methods)
        now = [self._policy(batch)] if shares else []
        following = [self._policy(batch, at_next=True)] if shares else []
        losses["loss_qvalue"], critics = self.qvalue_loss(batch, *following)
        losses["loss_cql"], _ = self.cql_loss(batch, *now, *following)
        if self.with_lagrange:
            losses["loss_alpha_prime"], _ = self.alpha_prime_loss(batch)
        losses["loss_actor_bc"], _ = self.actor_bc_loss(batch, *now)
        losses["loss_actor"], actor = self.actor_loss(batch, *now)
        losses["loss_alpha"], _ = self.alpha_loss(actor, batch)
        self.write_priority(tensordict, critics["td_error"].amax(0))
        entropy = -actor[self.tensor_keys.log_prob].mean()
        return self.make_outputs(losses, tensordict, alpha=self._alpha, entropy=entropy)

    def q_loss(
        self, tensordict: TensorDictBase, next_policy: _Policy | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """``loss_qvalue``, and each critic's ``"td_error"``. Writes the values that ``cql_loss`` reads."""
        keys, targets = self.tensor_keys, self.target_qvalue_network
        q_key = keys.state_action_value
        with torch.no_grad():
            next_policy = next_policy or self._policy(tensordict, at_next=True)
            if self.max_q_backup:
                acted = next_policy[1]
                actions, _ = self._draw_many(acted)
                next_q = self._q_of_many(targets, tensordict, acted, [actions], at_next=True).amax(-1).amin(0)
            else:
                acted, log_prob = self._draw(next_policy)
                next_q = evaluate_each(targets, q_key, tensordict, acted, at_next=True).amin(0)
                if not self.deterministic_backup:
                    next_q = F.soft_value(next_q, log_prob, self._alpha)  # Q - α log π
            target = self.bootstrapped_target(tensordict, next_q)  # r + γ Q(s', a')
        with self.frozen_borrowed("qvalue_network"):
            stored = recorded(tensordict, self.actor_network, keys.action)
            q1, q2 = (evaluate(critic, q_key, stored) for critic in self.qvalue_network)
        tensordict.set(keys.pred_q1, q1.unsqueeze(-1)).set(keys.pred_q2, q2.unsqueeze(-1))
        loss = F.td_loss(q1, target, self.loss_function) + F.td_loss(q2, target, self.loss_function)
        td_error = (torch.stack([q1, q2]).detach() - target).square()
        return self.reduce_rows(loss, tensordict), {"td_error": td_error}

    def qvalue_loss(self, tensordict: TensorDictBase, *args: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """Another name of ``q_loss``."""
        return self.q_loss(tensordict, *args)

    def cql_loss(
        self, tensordict: TensorDictBase, policy: _Policy | None = None, next_policy: _Policy | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """``loss_cql``, after ``q_loss`` on this batch. Writes what ``alpha_prime_loss`` reads."""
        keys = self.tensor_keys
        q = torch.stack([read(tensordict, keys.pred_q1), read(tensordict, keys.pred_q2)]).squeeze(-1)
        with torch.no_grad():
            dist, acted = policy or self._policy(tensordict)
            _, acted_next = next_policy or self._policy(tensordict, at_next=True)
            uniform, uniform_log_prob = self._draw_uniform(dist, tensordict, q)
            actions, log_prob = self._draw_many(acted)
            next_actions, next_log_prob = self._draw_many(acted_next)
            log_density = torch.cat([uniform_log_prob, next_log_prob, log_prob], -1)
        with self.frozen_borrowed("qvalue_network"):
            sampled_q = self._q_of_many(
                self.qvalue_network, tensordict, acted, [uniform, next_actions, actions]
            )
        penalties = self.min_q_weight * F.conservative_penalty(q, sampled_q, log_density, self.temperature)
        tensordict.set(keys.cql_q1_loss, penalties[0]).set(keys.cql_q2_loss, penalties[1])
        loss = penalties.sum(0)
        if self.with_lagrange:
            loss = self._alpha_prime.detach() * (loss - 2 * self.target_action_gap)
        return self.reduce_rows(loss, tensordict), {}

    def alpha_prime_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """``loss_alpha_prime``, after ``cql_loss`` on this batch."""
        keys = self.tensor_keys
        penalty = (read(tensordict, keys.cql_q1_loss) + read(tensordict, keys.cql_q2_loss)).detach() / 2
        loss = -self._alpha_prime * (penalty - self.target_action_gap)
        reduction = "none" if self.reduction == "none" else "mean"
        return self.reduce_rows(loss, tensordict, reduction=reduction), {}

    def actor_bc_loss(
        self, tensordict: TensorDictBase, policy: _Policy | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """``loss_actor_bc``, and the mean ``log π(a|s)`` as ``"bc_log_prob"``."""
        policy = policy or self._policy(tensordict)
        _, log_prob = self._draw(policy)
        likelihood = policies.log_prob(policy[0], tensordict, self.tensor_keys.action, tensordict.ndim)
        loss = -F.soft_value(likelihood, log_prob, self._alpha)  # α log π(ã|s) - log π(a|s)
        return self.reduce_rows(loss, tensordict), {"bc_log_prob": likelihood.detach().mean()}

    def actor_loss(
        self, tensordict: TensorDictBase, policy: _Policy | None = None
    ) -> tuple[Tensor, dict[NestedKey, Tensor]]:
        """``loss_actor``, and the dict that ``alpha_loss`` takes."""
        keys = self.tensor_keys
        acted, log_prob = self._draw(policy or self._policy(tensordict))
        max_entropy.count_action(self, acted, log_prob)
        with frozen(self.qvalue_network):
            q = evaluate_each(self.qvalue_network, keys.state_action_value, tensordict, acted).min(0).values
        loss = -F.soft_value(q, log_prob, self._alpha)  # α log π - Q
        return self.reduce_rows(loss, tensordict), {keys.log_prob: log_prob.detach()}

    def alpha_loss(
        self, tensordict: Any, mask_tensordict: TensorDictBase | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """``loss_alpha`` from the dict of ``actor_loss``, masked and weighed by ``mask_tensordict``."""
        if mask_tensordict is None and isinstance(tensordict, TensorDictBase):
            mask_tensordict = tensordict
        loss = F.temperature_loss(self.log_alpha, tensordict[self.tensor_keys.log_prob], self.target_entropy)
        return self.reduce_rows(loss, mask_tensordict), {}

    @property
    def _alpha_prime(self) -> Tensor:
        return self.log_alpha_prime.exp().clamp_max(_MAX_ALPHA_PRIME)

    def _policy(self, batch: TensorDictBase, at_next: bool = False) -> _Policy:
        if not at_next:
            return policies.distribution(self.actor_network, batch, explore=True)
        batches.require_rows(batch)
        with torch.no_grad():
            return policies.distribution(self.actor_network, batch, at_next=True, explore=True)

    def _draw(self, policy: _Policy) -> tuple[TensorDictBase, Tensor]:
        acted = policy[1].copy()
        return acted, policies.rsample(policy[0], acted, self.tensor_keys.action)

    def _draw_uniform(self, dist: Any, batch: TensorDictBase, like: Tensor) -> tuple[Tensor, Tensor]:
        """``_draw_many`` for the uniform distribution between the bounds of the spec, or else of ``dist``."""
        size = read(batch, self.tensor_keys.action).shape[-1]
        noise = like.new_empty(*batch.shape[:-1], batch.shape[-1] * self.num_random, size)
        bounds = []
        for name, default in (("low", -1.0), ("high", 1.0)):
            bound: Any = getattr(self, f"_{name}", None)
            if bound is None:
                bound = getattr(dist, name, default)
                if isinstance(bound, Tensor) and bound.ndim > 1 and bound.shape[-2] > 1:
                    bound = bound.repeat_interleave(self.num_random, -2)
            bounds.append(bound.to(noise) if isinstance(bound, Tensor) else noise.new_full((), bound))
        low, high = bounds
        actions = torch.addcmul((high + low) / 2, noise.uniform_(-1, 1), (high - low) / 2)
        # An action whose bounds are equal is no choice, and adds nothing to the volume.
        log_densities = -torch.where(high > low, high - low, 1.0).log()
        return actions, log_densities.expand_as(actions).sum(-1).reshape(*batch.shape, self.num_random)

    def _draw_many(self, acted: TensorDictBase) -> tuple[Tensor, Tensor]:
        """``num_random`` actions for each state, as repeated rows; and ``log π``, ``[*batch, draws]``."""
        actor, rows = self.actor_network, self._repeated(acted)
        rebuild = actor.get_dist if getattr(actor, "return_composite", True) else actor.build_dist_from_params
        log_prob = policies.rsample(rebuild(rows), rows, self.tensor_keys.action)
        if log_prob.shape != rows.shape:
            raise ValueError(
                f"The log-probability of {list(rows.shape)} actions has shape {list(log_prob.shape)}. "
                "It must be one number for each action, as from TanhNormal or an Independent distribution."
            )
        return rows.get(self.tensor_keys.action), log_prob.reshape(*acted.shape, self.num_random)

    def _repeated(self, rows: TensorDictBase) -> TensorDictBase:
        """Each row ``num_random`` times over, along the last batch dimension."""
        dim, times = rows.ndim - 1, self.num_random
        entries = {key: value.repeat_interleave(times, dim) for key, value in rows.items(True, True)}
        return TensorDict(entries, batch_size=(*rows.shape[:-1], rows.shape[-1] * times))

    def _q_of_many(
        self, critics: Any, batch: TensorDictBase, acted: Any, proposals: list[Tensor], at_next: bool = False
    ) -> Tensor:
        """``[critics, *batch, draws]``: the values of the actions of each of ``proposals`` in turn."""
        keys, values = self.tensor_keys, []
        for critic in critics:
            states = batches.select(
                [key for key in critic.in_keys if key != keys.action], batch, acted, at_next=at_next
            )
            encoder, head = split_encoder(critic, [keys.action])
            features = encoder(states.apply(lambda value: value.detach() if value.requires_grad else value))
            # Rows of its own for each, because the head may work in place.
            outputs = [head(self._repeated(features).set(keys.action, actions)) for actions in proposals]
            parts = [output(each, keys.state_action_value) for each in outputs]
            values.append(torch.cat([part.reshape(*batch.shape, self.num_random) for part in parts], -1))
        return torch.stack(values)

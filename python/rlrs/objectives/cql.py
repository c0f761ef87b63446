"""Conservative Q-learning for continuous actions (Kumar et al., 2020)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.modules._bounds import enclosing_bounds
from rlrs.objectives import _encoders, _policy
from rlrs.objectives._batch import output, read, require_rows, require_same_shape, select
from rlrs.objectives._encoders import encoding_once
from rlrs.objectives._max_entropy import MaxEntropyLoss
from rlrs.objectives._off_policy import TransitionKeys
from rlrs.objectives.common import _refuse_moved_arguments

__all__ = ["CQLLoss"]

# The policy at some states, and the entries that the actor read and wrote for it.
_Policy = tuple[Any, TensorDictBase]
_MAX_ALPHA_PRIME = 1e6


class CQLLoss(MaxEntropyLoss):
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
        loss_function: ``"smooth_l1"``, ``"l2"`` or ``"l1"``.
        alpha_init, min_alpha, max_alpha: the first value of α, and its bounds.
        action_spec: gives the ``"auto"`` target entropy and the bounds of the uniform actions; by default
            the actor's spec. Without bounds there, they are those of its distribution, or else -1 and 1.
        fixed_alpha: do not train α.
        target_entropy: a number, or ``"auto"`` for minus the number of action dimensions.
        delay_actor, delay_qvalue: which networks have a target. No term reads the actor's.
        temperature: ``T``.
        min_q_weight: the weight of the penalty.
        max_q_backup: bootstrap from the best of ``num_random`` next actions.
        deterministic_backup: leave ``-α * log π(a'|s')`` out of the target.
        num_random: the draws from each of the three distributions.
        with_lagrange: scale the penalty by a trained ``α'``, and return its ``"loss_alpha_prime"``.
        lagrange_thresh: the penalty that ``α'`` steers each critic to.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: has no effect, as the critics are plain modules.
        scalar_output_mode: with ``reduction="none"``, ``"non_tensor"`` keeps ``"alpha"`` and ``"entropy"``.
        use_prioritized_weights: weigh rows by ``"priority_weight"`` where the batch has it.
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
        _refuse_moved_arguments("CQLLoss", gamma)
        _policy.require_stochastic(actor_network)
        if not (temperature > 0 and num_random > 0):
            raise ValueError(f"temperature and num_random must be positive, got {temperature}, {num_random}.")
        super().__init__(loss_function, reduction, use_prioritized_weights, scalar_output_mode)
        self.num_qvalue_nets, self.delay_actor, self.delay_qvalue = 2, delay_actor, delay_qvalue
        self.temperature, self.min_q_weight, self.num_random = temperature, min_q_weight, num_random
        self.max_q_backup, self.deterministic_backup = max_q_backup, deterministic_backup
        self.with_lagrange, self.target_action_gap = with_lagrange, lagrange_thresh

        self._add_network("actor_network", actor_network, target=delay_actor)
        borrowed = list(self.parameters())
        self._add_network("qvalue_network", qvalue_network, copies=2, target=delay_qvalue, borrowed=borrowed)
        self._add_temperature(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec)
        outputs = ["loss_actor", "loss_actor_bc", "loss_qvalue", "loss_cql", "loss_alpha", "alpha", "entropy"]
        if with_lagrange:
            self.log_alpha_prime = nn.Parameter(torch.zeros((), device=self._device()))
            outputs.append("loss_alpha_prime")
        self.out_keys = outputs
        self._keys_changed()

    @dispatch
    @encoding_once
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        policy, next_policy = (
            self._distribution(self.actor_network, tensordict),
            self._next_policy(tensordict),
        )
        losses = {}
        losses["loss_qvalue"], q, td_error = self._bellman_loss(tensordict, next_policy)
        losses["loss_cql"], penalties = self._penalty_loss(tensordict, q, policy, next_policy)
        if self.with_lagrange:
            losses["loss_alpha_prime"] = self._lagrange_loss(tensordict, penalties)
        losses["loss_actor_bc"], _ = self._cloning_loss(tensordict, policy)
        losses["loss_actor"], log_prob = self._actor_loss(tensordict, policy)
        losses["loss_alpha"] = self._average(self._alpha_loss(log_prob), tensordict)
        self._write_priority(tensordict, td_error.amax(0))
        return self._outputs(tensordict, losses, alpha=self._alpha, entropy=-log_prob.mean())

    def _bellman_loss(self, batch: TensorDictBase, next_policy: _Policy) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():
            if self.max_q_backup:
                actions, _ = self._draw_many(next_policy)
                critics = self.target_qvalue_network
                values = [self._q_of_many(c, batch, next_policy, [actions], at_next=True) for c in critics]
                next_q = torch.stack(values).amax(-1).amin(0)
            else:
                acted, log_prob = self._draw(next_policy)
                next_q = self._target_q(batch, acted, at_next=True).amin(0)
                if not self.deterministic_backup:
                    next_q = self._soft_value(next_q, self._alpha, log_prob)
            target = self._bootstrap(batch, next_q)
        q = self._q(batch)
        return self._average(self._distances(q, target).sum(0), batch), q, (q.detach() - target).square()

    def _penalty_loss(
        self, batch: TensorDictBase, q: Tensor, policy: _Policy, next_policy: _Policy
    ) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            stored = read(batch, self._tensor_keys.action)
            uniform = q.new_empty(*batch.shape[:-1], batch.shape[-1] * self.num_random, stored.shape[-1])
            low, high = self._bounds(policy[0], uniform)
            uniform = torch.addcmul((high + low) / 2, uniform.uniform_(-1, 1), (high - low) / 2)
            actions, log_prob = self._draw_many(policy)
            next_actions, next_log_prob = self._draw_many(next_policy)
            # An action whose bounds are equal is no choice, and adds nothing to the volume.
            widths = torch.where(high > low, high - low, 1.0).expand_as(uniform)
            uniform_log_prob = -widths.log().sum(-1).reshape(log_prob.shape)
            log_density = torch.cat([uniform_log_prob, next_log_prob, log_prob], -1)
        proposals = [uniform, next_actions, actions]
        with self._borrowed_frozen("qvalue_network"):
            values = torch.stack([self._q_of_many(c, batch, policy, proposals) for c in self.qvalue_network])
        soft_maximum = self.temperature * ((values - log_density) / self.temperature).logsumexp(-1)
        require_same_shape(q, "The predicted value", soft_maximum, "its soft maximum")
        penalties = self.min_q_weight * (soft_maximum - q)
        loss = penalties.sum(0)
        if self.with_lagrange:
            loss = self._alpha_prime.detach() * (loss - 2 * self.target_action_gap)
        return self._average(loss, batch), penalties

    def _lagrange_loss(self, batch: TensorDictBase, penalties: Tensor) -> Tensor:
        loss = -self._alpha_prime * (penalties.detach().mean(0) - self.target_action_gap)
        return self._average(loss, batch, reduction="none" if self.reduction == "none" else "mean")

    def _actor_loss(self, batch: TensorDictBase, policy: _Policy) -> tuple[Tensor, Tensor]:
        acted, log_prob = self._draw(policy)
        q = self._frozen_q(batch, acted).min(0).values
        return self._average(-self._soft_value(q, self._alpha, log_prob), batch), log_prob.detach()

    def _cloning_loss(self, batch: TensorDictBase, policy: _Policy) -> tuple[Tensor, Tensor]:
        _, log_prob = self._draw(policy)
        likelihood = _policy.log_prob(policy[0], batch, self._tensor_keys.action, batch.ndim)
        return self._average(-self._soft_value(likelihood, self._alpha, log_prob), batch), likelihood.detach()

    def q_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """``loss_qvalue``, and each critic's ``"td_error"``. Writes the values that ``cql_loss`` reads."""
        loss, q, td_error = self._bellman_loss(tensordict, self._next_policy(tensordict))
        tensordict.set(self._tensor_keys.pred_q1, q[0].unsqueeze(-1))
        tensordict.set(self._tensor_keys.pred_q2, q[1].unsqueeze(-1))
        return loss, {"td_error": td_error}

    qvalue_loss = q_loss

    def cql_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """``loss_cql``, after ``q_loss`` on this batch. Writes what ``alpha_prime_loss`` reads."""
        keys = self._tensor_keys
        q = torch.stack([read(tensordict, keys.pred_q1), read(tensordict, keys.pred_q2)]).squeeze(-1)
        with torch.no_grad():
            policy = self._distribution(self.actor_network, tensordict)
        loss, penalties = self._penalty_loss(tensordict, q, policy, self._next_policy(tensordict))
        tensordict.set(keys.cql_q1_loss, penalties[0])
        tensordict.set(keys.cql_q2_loss, penalties[1])
        return loss, {}

    def alpha_prime_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """``loss_alpha_prime``, after ``cql_loss`` on this batch."""
        keys = self._tensor_keys
        penalties = torch.stack([read(tensordict, keys.cql_q1_loss), read(tensordict, keys.cql_q2_loss)])
        return self._lagrange_loss(tensordict, penalties), {}

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[NestedKey, Tensor]]:
        """``loss_actor``, and the dict that ``alpha_loss`` takes."""
        loss, log_prob = self._actor_loss(tensordict, self._distribution(self.actor_network, tensordict))
        return loss, {self._tensor_keys.log_prob: log_prob}

    def actor_bc_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """``loss_actor_bc``, and the mean ``log π(a|s)`` as ``"bc_log_prob"``."""
        loss, likelihood = self._cloning_loss(tensordict, self._distribution(self.actor_network, tensordict))
        return loss, {"bc_log_prob": likelihood.mean()}

    def alpha_loss(
        self, tensordict: Any, mask_tensordict: TensorDictBase | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """``loss_alpha`` from the dict of ``actor_loss``, masked and weighed by ``mask_tensordict``."""
        if mask_tensordict is None and isinstance(tensordict, TensorDictBase):
            mask_tensordict = tensordict
        return self._average(self._alpha_loss(tensordict[self._tensor_keys.log_prob]), mask_tensordict), {}

    @property
    def _alpha_prime(self) -> Tensor:
        return self.log_alpha_prime.exp().clamp_max(_MAX_ALPHA_PRIME)

    def _keys_changed(self) -> None:
        super()._keys_changed()
        spec = self._spec()
        if hasattr(spec, "keys"):
            spec = spec.get(self._tensor_keys.action, None)
        for name, bound in zip(("_low", "_high"), enclosing_bounds(spec) or (None, None), strict=True):
            self.register_buffer(name, None if bound is None else bound.to(self._device()), persistent=False)

    def _bounds(self, dist: Any, actions: Tensor) -> tuple[Tensor, Tensor]:
        """``low`` and ``high`` for ``actions``, which has ``num_random`` rows for each state."""
        bounds = []
        for name, default in (("low", -1.0), ("high", 1.0)):
            bound: Any = self._buffers.get(f"_{name}")
            if bound is None:
                bound = getattr(dist, name, default)
                if isinstance(bound, Tensor) and bound.ndim > 1 and bound.shape[-2] > 1:
                    bound = bound.repeat_interleave(self.num_random, -2)
            bounds.append(bound.to(actions) if isinstance(bound, Tensor) else actions.new_full((), bound))
        return bounds[0], bounds[1]

    def _next_policy(self, batch: TensorDictBase) -> _Policy:
        require_rows(batch)
        with torch.no_grad():
            return self._distribution(self.actor_network, batch, at_next=True)

    def _draw(self, policy: _Policy) -> tuple[TensorDictBase, Tensor]:
        acted = policy[1].copy()
        return acted, self._rsample(policy[0], acted)

    def _draw_many(self, policy: _Policy) -> tuple[Tensor, Tensor]:
        """``num_random`` actions for each state, as repeated rows; and ``log π``, ``[*batch, draws]``."""
        actor, acted = self.actor_network, self._repeated(policy[1])
        rebuild = actor.get_dist if getattr(actor, "return_composite", True) else actor.build_dist_from_params
        log_prob = _policy.rsample(rebuild(acted), acted, self._tensor_keys.action)
        if log_prob.shape != acted.shape:
            raise ValueError(
                f"The log-probability of {list(acted.shape)} actions has shape {list(log_prob.shape)}. "
                "It must be one number for each action, as from TanhNormal or an Independent distribution."
            )
        return acted.get(self._tensor_keys.action), log_prob.reshape(*policy[1].shape, self.num_random)

    def _repeated(self, rows: TensorDictBase) -> TensorDictBase:
        """Each row ``num_random`` times over, along the last batch dimension."""
        dim, times = rows.ndim - 1, self.num_random
        entries = {key: value.repeat_interleave(times, dim) for key, value in rows.items(True, True)}
        return TensorDict(entries, batch_size=(*rows.shape[:-1], rows.shape[-1] * times))

    def _q_of_many(
        self,
        critic: Any,
        batch: TensorDictBase,
        policy: _Policy,
        proposals: list[Tensor],
        at_next: bool = False,
    ) -> Tensor:
        """``[*batch, draws]``: the critic's values of the actions of each of ``proposals`` in turn."""
        keys = self._tensor_keys
        state_keys = [key for key in critic.in_keys if key != keys.action]
        states = select(state_keys, batch, policy[1], at_next=at_next)
        # Features that the actor wrote are constants here.
        states = states.apply(lambda value: value.detach() if value.requires_grad else value)
        features, head = _encoders.encode(critic, states, keys.action)
        values = []
        for actions in proposals:
            # Rows of its own for each, because the head may work in place.
            outputs = self._repeated(features).set(keys.action, actions)
            for stage in head:
                outputs = _encoders.call(stage, outputs)
            values.append(output(outputs, keys.state_action_value).reshape(*batch.shape, self.num_random))
        return torch.cat(values, -1)

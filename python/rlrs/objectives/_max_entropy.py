"""What the maximum-entropy losses share: a sampling actor, and the temperature α with its target entropy."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import CompositeDistribution
from torch import Tensor, nn

from rlrs.modules._exploration_mode import ExplorationType, set_exploration_type
from rlrs.objectives import _policy
from rlrs.objectives._batch import read, require_same_shape
from rlrs.objectives._off_policy import CriticEnsembleLoss


class MaxEntropyLoss(CriticEnsembleLoss):
    """A loss that values a policy at ``Q(s, a) - α * log π(a|s)``."""

    # The size of an action according to its spec, if that gave the target entropy.
    _inferred_size: int | None = None
    _target_entropy: Any

    def _add_temperature(
        self,
        alpha_init: float,
        min_alpha: float | None,
        max_alpha: float | None,
        fixed_alpha: bool,
        target_entropy: str | float,
        action_spec: Any,
    ) -> None:
        if not alpha_init > 0:
            raise ValueError(f"alpha_init must be positive, got {alpha_init}.")
        if not 0 <= (min_alpha or 0) <= (math.inf if max_alpha is None else max_alpha) or max_alpha == 0:
            raise ValueError(f"Expected 0 <= min_alpha <= max_alpha > 0, got {min_alpha} and {max_alpha}.")
        self.fixed_alpha = fixed_alpha
        self._add_coefficient("alpha_init", alpha_init)
        self._add_coefficient("min_log_alpha", math.log(min_alpha) if min_alpha else None)
        self._add_coefficient("max_log_alpha", math.log(max_alpha) if max_alpha else None)
        if fixed_alpha:
            self._add_coefficient("log_alpha", math.log(alpha_init))
        else:
            self.log_alpha = nn.Parameter(torch.tensor(math.log(alpha_init), device=self._device()))
        self._infers_target_entropy = isinstance(target_entropy, str) and target_entropy == "auto"
        self._action_spec = action_spec
        given: Any = None if self._infers_target_entropy else target_entropy
        self._add_coefficient("_target_entropy", given)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "target_entropy" or "_target_entropy" not in self._buffers:
            super().__setattr__(name, value)
            return
        self._infers_target_entropy = isinstance(value, str) and value == "auto"
        if self._infers_target_entropy:
            self._keys_changed()
        else:
            self._target_entropy = float(value)

    def _spec(self) -> Any:
        return getattr(self.actor_network, "spec", None) if self._action_spec is None else self._action_spec

    def _keys_changed(self) -> None:
        super()._keys_changed()
        if self._infers_target_entropy:
            size = _action_size(self._spec(), self._tensor_keys.action, _event_dims(self.actor_network))
            self._add_coefficient("_target_entropy", None if size is None else -size)
            self._inferred_size = size

    @property
    def target_entropy(self) -> Tensor:
        """The entropy that α steers the policy to; with ``"auto"``, minus the number of action dimensions."""
        if self._target_entropy is None:
            raise RuntimeError(
                f"Cannot infer the target entropy: no spec gives the shape of {self._tensor_keys.action!r}. "
                "Pass action_spec or a number as target_entropy, or give the actor a spec."
            )
        return self._target_entropy

    def _bounded_log_alpha(self) -> Tensor:
        if self.min_log_alpha is None and self.max_log_alpha is None:
            return self.log_alpha
        return self.log_alpha.clamp(self.min_log_alpha, self.max_log_alpha)

    @property
    def _alpha(self) -> Tensor:
        """α as a constant. An optimizer step that took ``log_alpha`` out of its bounds is undone here."""
        log_alpha = self.log_alpha.detach()
        if self.min_log_alpha is not None or self.max_log_alpha is not None:
            self.log_alpha.data.clamp_(self.min_log_alpha, self.max_log_alpha)
            return log_alpha.clamp(self.min_log_alpha, self.max_log_alpha).exp()
        return log_alpha.exp()

    def _alpha_loss(self, log_prob: Tensor) -> Tensor:
        return -self.log_alpha * (log_prob.detach() + self.target_entropy)

    def _distribution(
        self, actor: nn.Module, batch: TensorDictBase, *, at_next: bool = False
    ) -> tuple[Any, TensorDictBase]:
        # These losses are expectations over the policy, so its own stochastic layers sample too.
        with set_exploration_type(ExplorationType.RANDOM):
            return _policy.distribution(actor, batch, at_next=at_next)

    def _sample(
        self, actor: nn.Module, batch: TensorDictBase, *, at_next: bool = False
    ) -> tuple[TensorDictBase, Tensor]:
        """``a ~ π(·|s)``, reparameterized: what the actor wrote, ``a`` included, and ``log π(a|s)``."""
        dist, acted = self._distribution(actor, batch, at_next=at_next)
        return acted, self._rsample(dist, acted)

    def _rsample(self, dist: Any, into: TensorDictBase) -> Tensor:
        """Write a draw to ``into``, and return its log-probability."""
        key = self._tensor_keys.action
        log_prob = _policy.rsample(dist, into, key)
        if self._infers_target_entropy and self._inferred_size is not None and log_prob.numel():
            # A bare spec does not say which of its dimensions count environments. A draw does.
            keys = list(dist.dists) if isinstance(dist, CompositeDistribution) else [key]
            size = sum([read(into, each).numel() for each in keys]) // log_prob.numel()
            if size != self._inferred_size:
                self._target_entropy.fill_(-size)
        return log_prob

    @staticmethod
    def _soft_value(q: Tensor, alpha: Tensor, log_prob: Tensor, *, stacked: bool = False) -> Tensor:
        """``q - α * log π``. A ``stacked`` ``q`` is ``[critics, *batch]``."""
        if q.shape[int(stacked) :] != log_prob.shape:
            require_same_shape(log_prob, "The action's log-probability", q[0] if stacked else q, "its value")
        return q - alpha * log_prob


def _event_dims(actor: nn.Module) -> int | None:
    """Over how many dimensions of an action the actor's log-probability sums, if that is known unrun."""
    for module in actor.modules():
        if getattr(getattr(module, "distribution_class", None), "__name__", None) == "TanhNormal":
            options: Any = module.distribution_kwargs
            dims = options.get("event_dims", None)
            return 1 if dims is None else int(dims)
    return None


def _action_size(spec: Any, key: NestedKey | list[NestedKey], event_dims: int | None) -> int | None:
    """How many numbers one action has, not counting the dimensions of the composite spec that holds it."""

    def count(shape: torch.Size) -> int:
        return math.prod(shape if event_dims is None else shape[::-1][:event_dims])

    if spec is None:
        return None
    if not hasattr(spec, "keys"):
        return count(spec.shape)
    size = 0
    leaves = [(leaf,) if isinstance(leaf, str) else leaf for leaf in spec.keys(True, True)]
    for entry in key if isinstance(key, list) else [key]:
        path = (entry,) if isinstance(entry, str) else entry
        parts = [spec[leaf] for leaf in leaves if leaf[: len(path)] == path]
        if not parts or any(part is None for part in parts):
            return None
        holder = spec[path[:-1]] if len(path) > 1 else spec
        size += sum(count(part.shape[len(holder.shape) :]) for part in parts)
    return size

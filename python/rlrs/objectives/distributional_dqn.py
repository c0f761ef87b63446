"""Categorical deep Q-learning, or C51 (Bellemare et al., 2017), with double Q-learning as in Rainbow."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.objectives import functional as F
from rlrs.objectives.batches import TransitionKeys, output, read, run
from rlrs.objectives.common import LossModule, ValueEstimators
from rlrs.objectives.discrete import choice_encoding

__all__ = ["DistributionalDQNLoss"]


class DistributionalDQNLoss(LossModule):
    """C51. ``p(s, a)`` is a distribution over the returns ``z``, and ``a'`` the online network's choice::

        m    = p_target(s', a'), moved from z to r + γ * z, and projected back onto z
        loss = -Σ_k m_k * log p_k(s, a)

    Writes that cross-entropy, ``[*batch, 1]``, to the batch's ``"td_error"``.

    Args:
        value_network: a ``DistributionalQValueActor``, or a sequence that ends in one or in its module. Its
            ``support`` is ``z``, which must rise in even steps.
        gamma: the discount.
        delay_value: keep a target network.
        reduction, use_prioritized_weights: see ``LossModule``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        action_value: NestedKey = "action_value"
        action: NestedKey = "action"
        steps_to_next_obs: NestedKey = "steps_to_next_obs"

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = (ValueEstimators.TD0,)

    def __init__(
        self,
        value_network: nn.Module,
        *,
        gamma: float,
        delay_value: bool = True,
        priority_key: NestedKey | None = None,
        reduction: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        self.refuse_moved_arguments(None, priority_key=priority_key)
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self._support_name = _find_support(value_network)
        self.gamma, self.delay_value = float(gamma), delay_value
        self.action_space = choice_encoding(None, value_network)
        self.register_network("value_network", value_network, target=delay_value)
        self.out_keys = ["loss"]
        self.keys_changed()

    def keys_changed(self) -> None:
        observed = self.value_network.in_keys
        self.declare_inputs([self.tensor_keys.action, *observed], observed)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        key, z = self.tensor_keys.action, self.value_network.get_buffer(self._support_name)
        log_p = self._log_p(run(self.value_network, tensordict), read(tensordict, key).detach())
        with torch.no_grad():
            greedy = output(run(self.value_network, tensordict, at_next=True), key)
            next_p = self._log_p(run(self.target_value_network, tensordict, at_next=True), greedy).exp()
            # r + γ z is linear in z, so its two ends give the rest.
            low, high = (
                self.bootstrapped_target(tensordict, z[i].expand(next_p.shape[:-1])) for i in (0, -1)
            )
            moved = torch.lerp(
                low.unsqueeze(-1), high.unsqueeze(-1), ((z - z[0]) / (z[-1] - z[0])).to(low.dtype)
            )
            m = F.categorical_projection(next_p, moved, z)
        loss = -(m * log_p).sum(-1)
        outputs = self.make_outputs({"loss": self.reduce_rows(loss, tensordict)})
        self.write_priority(tensordict, loss.detach().unsqueeze(-1))
        return outputs

    def _log_p(self, outputs: TensorDictBase, action: Tensor) -> Tensor:
        """``log p(s, action)``, ``[*batch, atoms]``, from what a network wrote."""
        keys = self.tensor_keys
        by_atom = output(outputs, keys.action_value).movedim(-2, 0)
        return F.chosen_value(by_atom, action, self.action_space, keys.action, stacked=True).movedim(0, -1)


def _find_support(network: Any) -> str:
    """The name of the network's buffer of returns."""
    for name, z in network.named_buffers() if isinstance(network, nn.Module) else ():
        if name.rpartition(".")[2] == "support":
            gaps = z.diff()
            if not (len(gaps) and (gaps > 0).all() and gaps.max() - gaps.min() <= 0.01 * gaps.max()):
                raise ValueError(
                    f"The support must rise in even steps, as torch.linspace does, but it is {z}."
                )
            return name
    raise TypeError(
        f"value_network needs a support, which this {type(network).__name__} lacks. "
        "Wrap it as DistributionalQValueActor(network, support, spec=...)."
    )

"""Deep Q-learning (Mnih et al., 2015) and double Q-learning (van Hasselt et al., 2016)."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn

from rlrs.modules import QValueActor, QValueModule, _direct
from rlrs.objectives._batch import assemble, evaluate, output, read, require_same_shape, run
from rlrs.objectives._off_policy import OffPolicyLoss, TransitionKeys
from rlrs.objectives.common import _refuse_moved_arguments

__all__ = ["DQNLoss"]


class DQNLoss(OffPolicyLoss):
    """``loss = distance(Q(s, a), r + γ * Q_target(s', a'))``, where ``a'`` is the greedy action.

    Writes the squared error, ``[*batch, 1]``, to the batch's ``"td_error"``.

    Args:
        value_network: a ``QValueActor``, or a plain module from ``"observation"`` to action values.
        loss_function: ``"l2"``, ``"l1"`` or ``"smooth_l1"``.
        delay_value: keep a target network.
        double_dqn: let the online network choose ``a'``, rather than the target.
        action_space: ``"one_hot"``, ``"categorical"``, ``"mult_one_hot"``, ``"binary"`` or an action spec.
            By default that of ``value_network``.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        use_prioritized_weights: weigh rows by ``"priority_weight"`` where the batch has it.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        advantage: NestedKey = "advantage"
        value_target: NestedKey = "value_target"
        value: NestedKey = "chosen_action_value"
        action_value: NestedKey = "action_value"
        action: NestedKey = "action"

    def __init__(
        self,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        gamma: float | None = None,
        action_space: Any = None,
        priority_key: NestedKey | None = None,
        reduction: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        _refuse_moved_arguments("DQNLoss", gamma, priority_key=priority_key)
        if double_dqn and not delay_value:
            raise ValueError("double_dqn=True needs a target network: pass delay_value=True.")
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self.delay_value, self.double_dqn = delay_value, double_dqn
        self.action_space = _action_space(action_space, value_network)
        if isinstance(value_network, nn.Module) and not hasattr(value_network, "in_keys"):
            value_network = QValueActor(value_network, action_space=self.action_space)
        self._add_network("value_network", value_network, target=delay_value)
        self.out_keys = ["loss"]
        self._keys_changed()

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self._tensor_keys
        q = self._q(run(_split(self.value_network)[0], tensordict), read(tensordict, keys.action).detach())

        with torch.no_grad():
            if self.double_dqn:
                greedy = output(run(self.value_network, tensordict, at_next=True), keys.action)
                target_values = run(_split(self.target_value_network)[0], tensordict, at_next=True)
                next_q = self._q(target_values, greedy)
            else:
                next_q = self._largest_q(self.target_value_network, tensordict)
            target = self._bootstrap(tensordict, next_q)

        loss = self._average(self._distance(q, target), tensordict)
        self._write_priority(tensordict, (q.detach() - target).square().unsqueeze(-1))
        return assemble({"loss": loss}, torch.Size())

    def _q(self, outputs: TensorDictBase, action: Tensor) -> Tensor:
        """The value of ``action`` among the action values in ``outputs``."""
        keys = self._tensor_keys
        values = output(outputs, keys.action_value)
        if self.action_space != "categorical":
            require_same_shape(action, f"The {self.action_space} {keys.action!r}", values, keys.action_value)
            return (values * action).sum(-1)
        index = action if action.ndim == values.ndim else action.unsqueeze(-1)
        if index.shape != (*values.shape[:-1], 1):
            raise ValueError(
                f"{keys.action!r} has shape {list(action.shape)}, but categorical actions for these values "
                f"have shape {list(values.shape[:-1])}. For one-hot actions, pass action_space='one_hot'."
            )
        return values.gather(-1, index.long()).squeeze(-1)

    def _largest_q(self, network: Any, batch: TensorDictBase) -> Tensor:
        """``max_a Q(s', a)``."""
        key, (body, choice) = self._tensor_keys.value, _split(network)
        if choice is None or choice.action_space == "mult_one_hot" or choice.out_keys[-1] != key:
            return evaluate(network, key, batch, at_next=True)
        return output(run(body, batch, at_next=True), choice.action_value_key).amax(-1)

    def _estimated_network(self) -> Any:
        return self.value_network

    def _keys_changed(self) -> None:
        observed = self.value_network.in_keys
        self._set_transition_keys([self._tensor_keys.action, *observed], observed)
        self._prepare_value_estimator()


def _split(network: Any) -> tuple[Any, QValueModule | None]:
    """The part of ``network`` that writes the action values, and the rest if it only picks the largest."""
    *body, choice = _direct.members(network)
    only_picks = type(choice) is QValueModule and choice.action_mask_key is None
    if len(body) == 1 and only_picks and _direct.is_unhooked(choice):
        return body[0], choice
    return network, None


# By a spec's class name or the name of an encoding, in lower case and without separators.
_ACTION_SPACES = {
    "onehot": "one_hot",
    "multonehot": "mult_one_hot",
    "multionehot": "mult_one_hot",
    "binary": "binary",
    "categorical": "categorical",
}


def _action_space(given: Any, network: Any) -> str:
    if given is not None:
        candidates = [given]
    else:
        modules = network.modules() if isinstance(network, nn.Module) else ()
        candidates = [getattr(module, name, None) for module in modules for name in ("action_space", "spec")]
    for space in candidates:
        if hasattr(space, "keys"):
            leaves = [(key if isinstance(key, str) else key[-1], key) for key in space.keys(True, True)]
            space = next((space[key] for name, key in leaves if name == "action"), None)
        name = space if isinstance(space, str) else type(space).__name__
        encoding = _ACTION_SPACES.get(name.lower().replace("-", "").replace("_", ""))
        if encoding is not None:
            return encoding
    raise ValueError(
        f"Cannot tell how actions are encoded from action_space={given!r} and the value network. "
        f"Pass a discrete spec or one of {sorted(set(_ACTION_SPACES.values()))} as action_space."
    )

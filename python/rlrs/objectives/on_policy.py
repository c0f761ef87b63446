"""What a policy-gradient loss reads: advantages, log-probabilities, entropies and state values.

The loss has an ``actor_network``, a ``critic_network`` and ``OnPolicyKeys``. Each tensor here has the shape
of the advantage, ``[*batch, 1]``.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution
from torch import Tensor

from rlrs.modules._actors import ValueOnSharedTrunk
from rlrs.objectives import policies
from rlrs.objectives.batches import as_list, lookup, output, read, run
from rlrs.objectives.functional import require_same_shape

__all__ = [
    "OnPolicyKeys",
    "critic_values",
    "declare_inputs",
    "entropy_bonus",
    "log_prob",
    "old_log_prob",
    "reduce_terms",
    "register_entropy_bonus",
    "register_networks",
    "with_advantage",
]


@dataclasses.dataclass
class OnPolicyKeys:
    """The keys of a policy-gradient loss: its ``_AcceptedKeys``, or their base."""

    advantage: NestedKey = "advantage"
    value_target: NestedKey = "value_target"
    value: NestedKey = "state_value"
    sample_log_prob: NestedKey | list[NestedKey] = "action_log_prob"
    action: NestedKey | list[NestedKey] = "action"
    reward: NestedKey = "reward"
    done: NestedKey = "done"
    terminated: NestedKey = "terminated"


def register_networks(
    loss: Any, actor: Any, critic: Any, separate: bool, delay_actor: bool = False, delay_value: bool = False
) -> None:
    """Give ``loss`` its ``actor_network``, with the keys of that, and its ``critic_network`` or None."""
    policies.require_stochastic(actor)
    loss.separate_losses, loss.delay_actor, loss.delay_value = separate, delay_actor, delay_value
    loss.register_network("actor_network", actor, target=delay_actor)
    if critic is None:
        loss.critic_network = loss.critic_network_params = loss.target_critic_network_params = None
    else:
        loss.register_network("critic_network", critic, target=delay_value, borrow=separate)
    loss.set_keys(**policies.actor_keys(loss))


def declare_inputs(loss: Any) -> None:
    """``loss.declare_inputs`` with what the functions here read."""
    keys, observed = loss.tensor_keys, [*loss.actor_network.in_keys]
    if loss.critic_network is not None:
        observed += loss.critic_network.in_keys
    stored = [keys.action, keys.sample_log_prob, keys.advantage, keys.value_target, keys.value]
    loss.declare_inputs([*stored, *observed], observed)


def register_entropy_bonus(loss: Any, coefficient: Any, samples: int, device: Any = None) -> None:
    """Give ``loss`` its ``samples_mc_entropy``, and its ``entropy_coeff``: a number, or one for each head."""
    if samples < 1:
        raise ValueError(f"samples_mc_entropy must be at least 1, got {samples}.")
    loss.samples_mc_entropy, loss._head_coefficients = samples, None
    by_head = isinstance(coefficient, Mapping)
    number = 0.01 if coefficient is None or by_head else coefficient
    loss.register_coefficient("entropy_coeff", number, device)
    if by_head:
        loss.entropy_coeff = coefficient


def with_advantage(loss: Any, batch: TensorDictBase) -> tuple[TensorDictBase, Tensor]:
    """The batch and its advantage, as a constant. If it has none, the loss's estimator fills a copy of it."""
    keys = loss.tensor_keys
    advantage = lookup(batch, keys.advantage)
    if advantage is not None:
        return batch, advantage.detach()
    if loss.critic_network is None and loss.value_estimator.value_network is None:
        read(batch, keys.advantage)
    batch = batch.copy()
    with torch.no_grad():
        if loss.delay_value:
            online, target = loss.critic_network_params, loss.target_critic_network_params
            loss.value_estimator(batch, params=online, target_params=target)
        else:
            loss.value_estimator(batch)
    batch.set(keys.value_target, read(batch, keys.value_target).detach())
    return batch, read(batch, keys.advantage).detach()


def _like_advantage(loss: Any, values: Tensor, name: str, advantage: Tensor) -> Tensor:
    if values.shape == advantage.shape:
        return values
    if advantage.shape != (*values.shape, 1):
        raise ValueError(
            f"{loss.tensor_keys.advantage!r} has shape {list(advantage.shape)}, but {name} has shape "
            f"{list(values.shape)}. Expected an advantage of shape {[*values.shape, 1]}: "
            "a loss does not broadcast one over the other."
        )
    return values.unsqueeze(-1)


def log_prob(loss: Any, dist: Any, batch: TensorDictBase, advantage: Tensor) -> Tensor:
    """``log π(a|s)`` of the stored action under ``dist``."""
    key = loss.tensor_keys.action
    found = policies.log_prob(dist, batch, key, advantage.ndim - 1)
    return _like_advantage(loss, found, f"the log-probability of {key!r}", advantage)


def old_log_prob(loss: Any, batch: TensorDictBase, advantage: Tensor) -> Tensor:
    """``log π_old(a|s)``, as it was stored. One with a graph may have been overwritten, and is refused."""
    key, heads = loss.tensor_keys.sample_log_prob, []
    for head in as_list(key):
        heads.append(read(batch, head))
        if heads[-1].requires_grad:
            raise RuntimeError(
                f"{head!r} requires a gradient. Collect under torch.no_grad(), or detach the batch."
            )
    found = policies.total(heads, advantage.ndim - 1) if isinstance(key, list) else heads[0]
    return _like_advantage(loss, found, repr(key), advantage)


def entropy_bonus(loss: Any, dist: Any, advantage: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """``entropy_coeff * entropy``; and to log, ``"entropy"`` and any ``"composite_entropy"``."""
    samples, by_head = loss.samples_mc_entropy, loss._head_coefficients
    if not isinstance(dist, CompositeDistribution):
        if by_head is not None:
            raise ValueError("entropy_coeff is a mapping, but the actor has one head. Pass a number.")
        entropy = _like_advantage(loss, policies.entropy(dist, samples), "the entropy", advantage)
        logged: dict[str, Any] = {"entropy": entropy.detach().mean()}
        return loss.entropy_coeff * entropy, logged
    heads = {}
    for name, head in dist.dists.items():
        key = f"{name}_entropy" if isinstance(name, str) else (*name[:-1], f"{name[-1]}_entropy")
        entropy = policies.total([policies.entropy(head, samples)], advantage.ndim - 1)
        heads[key] = _like_advantage(loss, entropy, f"the entropy of {name!r}", advantage)
    entropy = policies.total(list(heads.values()), advantage.ndim)
    composite = TensorDict(heads, batch_size=advantage.shape).detach()
    logged = {"composite_entropy": composite, "entropy": entropy.detach().mean()}
    if by_head is None:
        return loss.entropy_coeff * entropy, logged
    if unknown := [key for key in heads if key not in by_head]:
        raise KeyError(f"entropy_coeff has no entry for {unknown}.")
    return policies.total([by_head[key] * value for key, value in heads.items()], advantage.ndim), logged


def critic_values(
    loss: Any, batch: TensorDictBase, acted: TensorDictBase | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """``V(s)``, and as constants its target and, if the loss has a ``clip_value``, the stored value.

    ``acted`` is what the actor wrote for this batch. The critic may read it, and takes from it the features
    of a trunk that an ``ActorValueOperator`` declares as shared.
    """
    keys, critic = loss.tensor_keys, loss.critic_network
    if critic is None:
        raise RuntimeError(f"This {type(loss).__name__} has no critic_network, and so no critic loss.")
    target = read(batch, keys.value_target).detach()
    if acted is not None:
        if isinstance(critic, ValueOnSharedTrunk):
            critic = critic.after(loss.actor_network, acted, batch)
        acted = acted.detach() if loss.separate_losses else acted
    with loss.frozen_borrowed("critic_network"):
        value = output(run(critic, batch, acted), keys.value)
    require_same_shape(target, repr(keys.value_target), value, "the critic's output")
    if loss.clip_value is None:
        return value, target, None
    old_value = read(batch, keys.value).detach()
    require_same_shape(old_value, repr(keys.value), value, "the critic's output")
    return value, target, old_value


def reduce_terms(loss: Any, terms: dict[str, Any], batch: TensorDictBase) -> TensorDictBase:
    """The outputs of the loss: ``terms`` but those that are None, with each ``"loss_*"`` reduced."""
    outputs = {name: term for name, term in terms.items() if term is not None}
    for name, term in list(outputs.items()):
        if name.startswith("loss_"):
            term = loss.reduce_rows(term, batch)
            outputs[name] = term.squeeze(-1) if term.ndim else term
    return loss.make_outputs(outputs)

"""Actions, log-probabilities and entropies of a stochastic actor, whether it has one head or several."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import CompositeDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent

from rlrs.modules import _direct
from rlrs.modules._bounds import enclosing_bounds, fitted, has_bounds, repeated_dims
from rlrs.modules._exploration_mode import ExplorationType, set_exploration_type
from rlrs.objectives.batches import apply, lookup, read

__all__ = [
    "actor_keys",
    "clip_action",
    "distribution",
    "enclosing_bounds",
    "entropy",
    "log_prob",
    "register_bounds",
    "require_stochastic",
    "rsample",
    "sample",
]


def require_stochastic(actor: object) -> None:
    """Refuse an actor that gives no distribution."""
    if not hasattr(actor, "get_dist"):
        raise TypeError(
            f"actor_network must have get_dist, which {type(actor).__name__} lacks. "
            "Use a ProbabilisticActor or a ProbabilisticTensorDictSequential."
        )


def actor_keys(loss: Any) -> dict[str, Any]:
    """The arguments of ``set_keys`` for where a loss's actor writes actions and log-probabilities."""
    keys, log_prob_field = {}, "log_prob" if hasattr(loss.tensor_keys, "log_prob") else "sample_log_prob"
    for field, attribute in (("action", "dist_sample_keys"), (log_prob_field, "log_prob_keys")):
        found = getattr(loss.actor_network, attribute, None)
        if found:
            keys[field] = found[0] if len(found) == 1 else list(found)
    return keys


def distribution(
    actor: Any, batch: TensorDictBase, *, at_next: bool = False, explore: bool = False
) -> tuple[Any, TensorDictBase]:
    """``π(·|s)``, or ``π(·|s')`` with ``at_next``, and the entries that the actor read and wrote for it.

    With ``explore`` the actor's own stochastic layers sample too, as an expectation over the policy needs.
    """
    if not explore:
        return apply(_direct.get_dist, actor, batch, None, at_next)
    with set_exploration_type(ExplorationType.RANDOM):
        return apply(_direct.get_dist, actor, batch, None, at_next)


def sample(
    actor: Any, batch: TensorDictBase, key: NestedKey, *, at_next: bool = False
) -> tuple[TensorDictBase, Tensor]:
    """``a ~ π(·|s)``, reparameterized: what the actor wrote, with ``a`` under ``key``, and ``log π(a|s)``."""
    dist, acted = distribution(actor, batch, at_next=at_next, explore=True)
    return acted, rsample(dist, acted, key)


def _draw(dist: Any, shape: tuple[int, ...], reparameterized: bool) -> tuple[Tensor, Tensor]:
    if not reparameterized:
        action = dist.sample(shape)
    elif hasattr(type(dist), "rsample_and_log_prob"):
        # A squashed distribution scores its own draw without inverting the squashing.
        return dist.rsample_and_log_prob(shape)
    else:
        action = dist.rsample(shape)
    return action, dist.log_prob(action)


def total(terms: list[Tensor], ndim: int) -> Tensor:
    """The sum over heads, and over what follows the first ``ndim`` dimensions of each."""
    first, *others = [term.flatten(ndim).sum(-1) if term.ndim > ndim else term for term in terms]
    return sum(others, first)


def _within(key: NestedKey | list[NestedKey], head: NestedKey) -> NestedKey:
    """Where the action ``key`` holds a head. A head that is not named as a part of it is an entry of it."""
    if isinstance(key, list):
        return head
    group, path = ((each,) if isinstance(each, str) else each for each in (key, head))
    return head if path[: len(group)] == group else (*group, *path)


def rsample(dist: Any, into: TensorDictBase, key: NestedKey) -> Tensor:
    """Write a reparameterized draw to ``into[key]``, and return its log-probability."""
    if not isinstance(dist, CompositeDistribution):
        action, log_prob = _draw(dist, (), True)
        into.set(key, action)
        return log_prob
    log_probs = [rsample(head, into, name) for name, head in dist.dists.items()]
    if key not in list(dist.dists):
        for name in dist.dists:
            into.set(_within(key, name), into.get(name))
    return total(log_probs, into.ndim)


def log_prob(dist: Any, batch: TensorDictBase, key: NestedKey, ndim: int) -> Tensor:
    """``log π(a|s)`` of the stored action. Several heads are summed down to ``ndim`` dimensions."""
    if isinstance(dist, CompositeDistribution):
        terms = []
        for name, head in dist.dists.items():
            nested = lookup(batch, name) is None and key not in list(dist.dists)
            terms.append(log_prob(head, batch, _within(key, name) if nested else name, ndim))
        return total(terms, ndim)
    action = read(batch, key).detach()
    expected = dist.batch_shape + dist.event_shape
    # One-hot and squashed distributions differ in how much of an action's shape they declare.
    if action.shape[: len(expected)] != expected:
        raise ValueError(
            f"{key!r} has shape {list(action.shape)}, but the actor's actions have shape {list(expected)}."
        )
    result = dist.log_prob(action)
    if result.ndim > len(dist.batch_shape) and result.shape != action.shape[: result.ndim]:
        raise ValueError(
            f"{key!r} of shape {list(action.shape)} broadcasts over the actor's distribution, "
            f"whose actions have shape {list(expected)}."
        )
    return result


def _has_closed_form_entropy(dist: Any) -> bool:
    if isinstance(dist, Independent):
        return _has_closed_form_entropy(dist.base_dist)
    return type(dist).entropy is not Distribution.entropy


def entropy(dist: Any, samples: int) -> Tensor:
    """Of one head: exact if its class has a formula, else ``-mean(log π)`` over ``samples`` draws."""
    if _has_closed_form_entropy(dist):
        return dist.entropy()
    return -_draw(dist, (samples,), dist.has_rsample)[1].mean(0)


def register_bounds(loss: Any, spec: Any, bounds: tuple[Any, Any] | None) -> None:
    """Give ``loss`` its ``min_action`` and ``max_action``, from either a spec or ``(low, high)``."""
    if (spec is None) == (bounds is None):
        raise ValueError(f"Give exactly one of action_spec and bounds, got {spec} and {bounds}.")
    if bounds is None:
        batch_dims = 0
        while hasattr(spec, "keys"):
            names = list(spec.keys())
            if "action" not in names and len(names) != 1:
                raise ValueError(f"action_spec has the entries {names}. Pass the action's own spec.")
            batch_dims, spec = len(spec.shape), spec["action" if "action" in names else names[0]]
        if not has_bounds(spec):
            raise ValueError(f"action_spec must be a Bounded spec, got {type(spec).__name__}.")
        space, first = spec.space, (0,) * batch_dims
        alike = all((bound == bound[first]).all() for bound in (space.low, space.high))
        bounds = (space.low[first], space.high[first]) if alike else (space.low, space.high)
    low, high = (torch.as_tensor(bound, dtype=torch.get_default_dtype()).clone() for bound in bounds)
    if not (low <= high).all():
        raise ValueError(f"The action's low bound {low} must not exceed its high bound {high}.")
    loss._repeats = repeated_dims(low, high)
    loss.register_buffer("min_action", low.to(loss.parameter_device()))
    loss.register_buffer("max_action", high.to(loss.parameter_device()))


def clip_action(loss: Any, action: Tensor) -> Tensor:
    """``action`` within the loss's bounds. Those that several environments repeat fit a batch of any size."""
    repeats = getattr(loss, "_repeats", 0)
    return action.clamp(fitted(loss.min_action, repeats, action), fitted(loss.max_action, repeats, action))

"""The temperature α of a maximum-entropy loss, and the entropy that it steers the policy to.

Both are kept on the loss, which has an ``actor_network`` and the key ``action``.
"""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from rlrs.objectives.batches import as_list, read

__all__ = [
    "action_spec",
    "alpha",
    "bounded_log_alpha",
    "count_action",
    "infer_target_entropy",
    "register_temperature",
    "target_entropy",
]


def register_temperature(
    loss: Any,
    alpha_init: float,
    min_alpha: float | None,
    max_alpha: float | None,
    fixed_alpha: bool,
    target_entropy: str | float,
    action_spec: Any,
) -> None:
    """Give ``loss`` its ``log_alpha``, the bounds of that, and a target entropy. See ``SACLoss``."""
    if not alpha_init > 0:
        raise ValueError(f"alpha_init must be positive, got {alpha_init}.")
    if not 0 <= (min_alpha or 0) <= (math.inf if max_alpha is None else max_alpha) or max_alpha == 0:
        raise ValueError(f"Expected 0 <= min_alpha <= max_alpha > 0, got {min_alpha} and {max_alpha}.")
    loss.fixed_alpha = fixed_alpha
    loss.register_coefficient("alpha_init", alpha_init)
    loss.register_coefficient("min_log_alpha", math.log(min_alpha) if min_alpha else None)
    loss.register_coefficient("max_log_alpha", math.log(max_alpha) if max_alpha else None)
    if fixed_alpha:
        loss.register_coefficient("log_alpha", math.log(alpha_init))
    else:
        loss.log_alpha = nn.Parameter(torch.tensor(math.log(alpha_init), device=loss.parameter_device()))
    loss._infers_target_entropy = isinstance(target_entropy, str) and target_entropy == "auto"
    loss._action_spec = action_spec
    loss.register_coefficient("_target_entropy", None if loss._infers_target_entropy else target_entropy)


def bounded_log_alpha(loss: Any) -> Tensor:
    """``log α`` within its bounds. Outside them it has no gradient."""
    if loss.min_log_alpha is None and loss.max_log_alpha is None:
        return loss.log_alpha
    return loss.log_alpha.clamp(loss.min_log_alpha, loss.max_log_alpha)


def alpha(loss: Any) -> Tensor:
    """α as a constant. An optimizer step that took ``log_alpha`` out of its bounds is undone here."""
    if loss.min_log_alpha is not None or loss.max_log_alpha is not None:
        loss.log_alpha.data.clamp_(loss.min_log_alpha, loss.max_log_alpha)
        return loss.log_alpha.detach().clamp(loss.min_log_alpha, loss.max_log_alpha).exp()
    return loss.log_alpha.detach().exp()


def _get_target_entropy(loss: Any) -> Tensor:
    """The entropy that α steers the policy to; with ``"auto"``, minus the number of action dimensions."""
    if loss._target_entropy is None:
        raise RuntimeError(
            f"Cannot infer the target entropy: no spec gives the shape of {loss.tensor_keys.action!r}. "
            "Pass action_spec or a number as target_entropy, or give the actor a spec."
        )
    return loss._target_entropy


def _set_target_entropy(loss: Any, value: Any) -> None:
    loss._infers_target_entropy = isinstance(value, str) and value == "auto"
    if loss._infers_target_entropy:
        infer_target_entropy(loss)
    else:
        loss._target_entropy = float(value)


#: A property for the loss's class, which takes a number or ``"auto"``.
target_entropy: Any = property(_get_target_entropy, _set_target_entropy)


def action_spec(loss: Any) -> Any:
    """The spec that the loss was given, or else its actor's, or None."""
    return getattr(loss.actor_network, "spec", None) if loss._action_spec is None else loss._action_spec


def infer_target_entropy(loss: Any) -> None:
    """Set an ``"auto"`` target entropy from the spec. Call it when the keys have changed."""
    if loss._infers_target_entropy:
        size = _action_size(action_spec(loss), loss.tensor_keys.action, _event_dims(loss.actor_network))
        loss.register_coefficient("_target_entropy", None if size is None else -size)
        loss._inferred_size = size


def count_action(loss: Any, acted: TensorDictBase, log_prob: Tensor) -> None:
    """Correct an ``"auto"`` target entropy by a draw: a bare spec does not say what counts environments."""
    inferred = getattr(loss, "_inferred_size", None) if loss._infers_target_entropy else None
    if inferred is not None and log_prob.numel():
        actions: list[Any] = [read(acted, key) for key in as_list(loss.tensor_keys.action)]
        parts = [part for a in actions for part in ([a] if isinstance(a, Tensor) else a.values(True, True))]
        size = sum([part.numel() for part in parts]) // log_prob.numel()
        if size != inferred:
            loss._target_entropy.fill_(-size)


def _event_dims(actor: nn.Module) -> int | None:
    """Over how many dimensions of an action the actor's log-probability sums, if that is known unrun."""
    for module in actor.modules():
        kind = getattr(module, "distribution_class", None)
        # As TanhNormal has, in any library.
        if isinstance(kind, type) and "event_dims" in inspect.signature(kind).parameters:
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
    for entry in as_list(key):
        path = (entry,) if isinstance(entry, str) else entry
        parts = [spec[leaf] for leaf in leaves if leaf[: len(path)] == path]
        if not parts or any(part is None for part in parts):
            return None
        holder = spec[path[:-1]] if len(path) > 1 else spec
        size += sum(count(part.shape[len(holder.shape) :]) for part in parts)
    return size

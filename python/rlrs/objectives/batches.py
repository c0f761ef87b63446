"""Reading a batch and running networks on it, with errors that name the entry at fault."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from rlrs import _tensordict
from rlrs.modules import _direct
from rlrs.modules._recurrent import INIT
from rlrs.objectives._memory import Memory

__all__ = [
    "TransitionKeys",
    "as_list",
    "declare_transitions",
    "lookup",
    "next_key",
    "output",
    "per_row",
    "read",
    "recorded",
    "require_no_memory",
    "require_rows",
    "run",
    "select",
]


@dataclasses.dataclass
class TransitionKeys:
    """The keys of every loss that learns from a replay buffer: a base for its ``_AcceptedKeys``."""

    reward: NestedKey = "reward"
    done: NestedKey = "done"
    terminated: NestedKey = "terminated"
    priority: NestedKey = "td_error"
    priority_weight: NestedKey = "priority_weight"


def as_list(key: NestedKey | list[NestedKey]) -> list[NestedKey]:
    """The keys in a field of ``tensor_keys``, which has several for an actor with several heads."""
    return key if isinstance(key, list) else [key]


def declare_transitions(loss: Any) -> None:
    """``declare_inputs`` for a loss's ``actor_network``, ``qvalue_network`` and any ``value_network``."""
    action, actor, critic = loss.tensor_keys.action, loss.actor_network, loss.qvalue_network
    state = [key for key in critic.in_keys if key != action and key not in actor.out_keys]
    loss.declare_inputs([action, *actor.in_keys, *critic.in_keys], [*actor.in_keys, *state])
    if (value := getattr(loss, "value_network", None)) is not None:
        loss.declare_inputs([*loss.in_keys, *value.in_keys], value.in_keys)


def next_key(key: NestedKey) -> tuple[str, ...]:
    """Where a batch holds ``key`` of the next step."""
    return ("next", key) if isinstance(key, str) else ("next", *key)


def _missing(keys: Iterable[NestedKey], batch: TensorDictBase) -> KeyError:
    present = sorted(batch.keys(True, True), key=str)
    return KeyError(
        f"The batch has no entry {', '.join(map(repr, keys))}; it has {present}. "
        "Add the entry, or point the loss at another with set_keys or the network's in_keys."
    )


def lookup(data: TensorDictBase, key: NestedKey) -> Any:
    """``data.get(key, None)``, in a fraction of the time where ``data`` is an ordinary TensorDict."""
    if type(data) is TensorDict:
        if type(key) is str:
            return _tensordict.entries(data).get(key)
        if len(key) == 2 and type(key[0]) is str:
            inner = _tensordict.entries(data).get(key[0])
            return None if inner is None else lookup(inner, key[1])
    return data.get(key, None)


def read(batch: TensorDictBase, key: NestedKey) -> Tensor:
    """``batch[key]``, which must exist."""
    value = lookup(batch, key)
    if value is None:
        raise _missing([key], batch)
    return value


def recorded(batch: TensorDictBase, actor: Any, action: Any = "action") -> TensorDictBase:
    """``batch``, or a shallow copy, in which ``action`` and all else that ``actor`` wrote has no graph."""
    result = batch
    for key in [*(key for key in actor.out_keys if key not in actor.in_keys), *as_list(action)]:
        value = lookup(batch, key)
        if getattr(value, "requires_grad", False):
            result = (batch.copy() if result is batch else result).set(key, value.detach())
    return result


def require_rows(batch: TensorDictBase) -> None:
    """Refuse a batch without a batch dimension, for a loss that splits or repeats its rows."""
    if not batch.ndim:
        raise ValueError(
            "This loss needs a batch of rows, but the TensorDict's batch_size is []. Give it its batch_size."
        )


def require_no_memory(network: Any, reader: str) -> None:
    """Refuse a recurrent network, for a ``reader`` that would show it rows out of their sequences."""
    if INIT in network.in_keys and any(hasattr(part, "recurrent_mode") for part in network.modules()):
        raise NotImplementedError(
            f"{reader} shows a network rows out of their sequences, so it cannot take a recurrent one."
        )


def per_row(values: Tensor, key: NestedKey, shape: torch.Size) -> Tensor:
    """A weight or mask for each row, with trailing dimensions of size one to line up with ``shape``."""
    if values.shape == shape:
        return values
    rows = values.shape
    while rows and rows[-1] == 1 and rows != shape[: len(rows)]:
        rows = rows[:-1]
    if rows != shape[: len(rows)]:
        raise ValueError(
            f"{key!r} has shape {list(values.shape)}, but the loss has shape {list(shape)}. "
            "It needs one value for each row."
        )
    return values.reshape(*rows, *[1] * (len(shape) - len(rows)))


def gather(
    keys: Iterable[NestedKey], batch: TensorDictBase, given: TensorDictBase | None, at_next: bool
) -> tuple[TensorDictBase, list[NestedKey]]:
    """``select``, and the keys that are absent."""
    flat, nested, absent = {}, [], []
    for key in keys:
        value = None if given is None else lookup(given, key)
        if value is None:
            stored_key = next_key(key) if at_next else key
            value = lookup(batch, stored_key)
            if value is None:
                absent.append(stored_key)
                continue
        if not isinstance(value, Tensor):
            value = value.copy()
        if isinstance(key, str):
            flat[key] = value
        else:
            nested.append((key, value))
    inputs = _tensordict.make(flat, batch.batch_size, batch.device)
    for key, value in nested:
        inputs.set(key, value)
    return inputs, absent


def select(
    keys: Iterable[NestedKey],
    batch: TensorDictBase,
    given: TensorDictBase | None = None,
    *,
    at_next: bool = False,
) -> TensorDictBase:
    """A new TensorDict of ``keys`` alone, found as by ``run``. What is written to it stays there."""
    inputs, absent = gather(keys, batch, given, at_next)
    if absent:
        raise _missing(absent, batch)
    return inputs


def apply(
    call: Callable[[Any, TensorDictBase], Any],
    network: Any,
    batch: TensorDictBase,
    given: TensorDictBase | None,
    at_next: bool,
) -> tuple[Any, TensorDictBase]:
    """``call(network, inputs)`` and those inputs, which ``gather`` finds."""
    inputs, absent = gather(network.in_keys, batch, given, at_next)
    if INIT not in network.in_keys:
        return _attempt(call, network, batch, absent, inputs), inputs
    memory = Memory(network, batch)

    def attempt(lacking: list[NestedKey]) -> Callable[[TensorDictBase], Any]:
        states = [*memory.computed, *map(next_key, memory.computed)]
        return functools.partial(
            _attempt, call, network, batch, [key for key in lacking if key not in states]
        )

    if not at_next:
        return memory.at_steps(attempt(absent), inputs), inputs
    history = None
    if memory.computed:
        history, unknown = gather(network.in_keys, batch, None, False)
        memory.remember(attempt(unknown), history)
    return memory.at_next(attempt(absent), inputs, history), inputs


def _attempt(
    call: Callable[..., Any], network: Any, batch: TensorDictBase, absent: list[NestedKey], inputs: Any
) -> Any:
    if not absent:
        return call(network, inputs)
    # A module may take None for an input, as a recurrent one does for its first state.
    try:
        return call(network, inputs)
    except Exception as error:
        raise _missing(absent, batch) from error


def run(
    network: Any, batch: TensorDictBase, given: TensorDictBase | None = None, *, at_next: bool = False
) -> TensorDictBase:
    """What ``network`` reads and writes, in a new TensorDict. It sees its ``in_keys`` and nothing else.

    They come from ``given`` where it has them, else from ``batch``, or from its ``"next"`` with ``at_next``.
    A recurrent network meets each next observation with the state that it has itself after that step. Over
    the steps themselves it writes its outputs, but no state.
    """
    return apply(_direct.call, network, batch, given, at_next)[0]


def output(outputs: TensorDictBase, key: NestedKey) -> Tensor:
    """The entry ``key`` of what a network wrote."""
    value = lookup(outputs, key)
    if value is None:
        raise KeyError(
            f"The network did not write {key!r}; it left {sorted(outputs.keys(True, True), key=str)}. "
            "Change its out_keys, or tell the loss which to read with set_keys."
        )
    return value

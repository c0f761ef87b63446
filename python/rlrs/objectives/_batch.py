"""Reading a batch and running networks on it, with errors that name the entry at fault."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from rlrs.objectives import _encoders


def next_key(key: NestedKey) -> tuple[str, ...]:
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
            return data._tensordict.get(key)
        if len(key) == 2 and type(key[0]) is str:
            inner = data._tensordict.get(key[0])
            return None if inner is None else lookup(inner, key[1])
    return data.get(key, None)


def read(batch: TensorDictBase, key: NestedKey) -> Tensor:
    """``batch[key]``, which must exist."""
    value = lookup(batch, key)
    if value is None:
        raise _missing([key], batch)
    return value


def constant(batch: TensorDictBase, keys: Iterable[NestedKey]) -> TensorDictBase:
    """``batch``, or a shallow copy of it, in which no entry under ``keys`` has a graph."""
    result = batch
    for key in keys:
        value = lookup(batch, key)
        if getattr(value, "requires_grad", False):
            result = (batch.copy() if result is batch else result).set(key, value.detach())
    return result


def require_same_shape(first: Tensor, first_name: object, second: Tensor, second_name: object) -> None:
    """Refuse two tensors that would broadcast, or fail, in elementwise arithmetic."""
    if first.shape != second.shape:
        raise ValueError(
            f"{first_name} has shape {list(first.shape)}, but {second_name} has shape {list(second.shape)}. "
            "They must be equal: a loss does not broadcast one over the other."
        )


def require_rows(batch: TensorDictBase) -> None:
    """Refuse a batch without a batch dimension, for a loss that splits or repeats its rows."""
    if not batch.ndim:
        raise ValueError(
            "This loss needs a batch of rows, but the TensorDict's batch_size is []. Give it its batch_size."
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


def assemble(entries: dict[str, Any], batch_size: torch.Size, device: Any = None) -> TensorDictBase:
    """A TensorDict of entries that are known to fit, without the cost of checking each."""
    return TensorDict._new_unsafe(entries, batch_size, device, nested=False)


def gather(
    keys: Iterable[NestedKey], batch: TensorDictBase, given: TensorDictBase | None, at_next: bool
) -> tuple[TensorDictBase, list[NestedKey]]:
    """A new TensorDict of ``keys`` alone, and those that are absent. What is written to it stays there.

    Entries come from ``given`` where it has them, else from ``batch``, or its ``"next"`` with ``at_next``.
    """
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
    inputs = assemble(flat, batch.batch_size, batch.device)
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
    """``gather`` for keys that must all exist."""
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
    if not absent:
        return call(network, inputs), inputs
    # A module may take None for an input, as a recurrent one does for its first state.
    try:
        return call(network, inputs), inputs
    except Exception as error:
        raise _missing(absent, batch) from error


def run(
    network: Any, batch: TensorDictBase, given: TensorDictBase | None = None, *, at_next: bool = False
) -> TensorDictBase:
    """The outputs of ``network``; see ``gather`` for where its inputs come from."""
    return apply(_encoders.call, network, batch, given, at_next)[0]


def output(outputs: TensorDictBase, key: NestedKey) -> Tensor:
    """The entry ``key`` of what a network wrote."""
    value = lookup(outputs, key)
    if value is None:
        raise KeyError(
            f"The network did not write {key!r}; it left {sorted(outputs.keys(True, True), key=str)}. "
            "Change its out_keys, or tell the loss which to read with set_keys."
        )
    return value


def evaluate(
    network: nn.Module,
    key: NestedKey,
    batch: TensorDictBase,
    given: TensorDictBase | None = None,
    *,
    at_next: bool = False,
) -> Tensor:
    """The value that ``network`` writes under ``key``, as ``[*batch]`` rather than ``[*batch, 1]``."""
    return output(run(network, batch, given, at_next=at_next), key).squeeze(-1)


def evaluate_each(
    networks: Iterable[nn.Module],
    key: NestedKey,
    batch: TensorDictBase,
    given: TensorDictBase | None = None,
    *,
    at_next: bool = False,
) -> Tensor:
    """``evaluate`` for each of ``networks``: ``[networks, *batch]``."""
    values = [output(run(network, batch, given, at_next=at_next), key) for network in networks]
    return torch.stack(values).squeeze(-1)

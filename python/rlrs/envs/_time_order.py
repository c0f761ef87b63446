"""Telling which stored steps follow each other.

A step starts from the ``next`` observation of the step before. An entry that keeps to this in most of a batch
is a witness: where none of them does, the two steps are not consecutive, whatever their ids and flags say.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlrs.data.replay_buffers._transforms import DRAWN
from rlrs.envs._frames import Key, path

# Of a larger entry, such as an image, about this many evenly spaced numbers are compared.
_COMPARED = 1024
# If steps have entries of these names, only they count: others may be derived anew for each batch.
_OBSERVED = {"observation", "observations", "observation_vector", "obs", "pixels", "state"}
_COMPUTED = {"reward", "state_value", "state_action_value"}


def _by_step(steps: TensorDictBase, value: Tensor) -> Tensor:
    return value.reshape(*steps.batch_size, math.prod(value.shape[steps.ndim :]))


def flag(steps: TensorDictBase, key: Key) -> Tensor | None:
    """Whether the entry is set at each step, or None if there is no such entry."""
    value = steps.get(key, None)
    return _by_step(steps, value).bool().any(-1) if isinstance(value, Tensor) else None


def twins(steps: TensorDictBase) -> Iterator[Tensor]:
    """Each entry that is also under "next": its own values and those, ``[2, *batch, features]``."""
    if "next" not in steps or "steps_to_next_obs" in steps:
        return
    keys = list(steps["next"].keys(True, True))
    for key in [key for key in keys if _OBSERVED.intersection(path(key))] or keys:
        own = after = None
        with contextlib.suppress(RuntimeError):  # A lazy stack's rows may differ in shape.
            own, after = steps.get(key, None), steps.get(("next", key), None)
        if not all(isinstance(each, Tensor) and not each.is_nested for each in (own, after)):
            continue
        pair: Any = own, after
        same = len({(each.shape, each.dtype, each.device) for each in pair}) == 1
        if same and pair[0].dtype != torch.bool and _COMPUTED.isdisjoint(path(key)):
            stride = math.prod(pair[0].shape[steps.ndim :]) // _COMPARED | 1
            yield torch.stack([_by_step(steps, each.detach())[..., ::stride] for each in pair])


def _equal(one: Tensor, other: Tensor) -> Tensor:
    return (torch.isclose(one, other, equal_nan=True) if one.is_floating_point() else one == other).all(-1)


def _mostly(yes: Tensor, no: Tensor) -> bool:
    return int(yes.sum()) >= max(2 * int(no.sum()), 1)


def testimony(pairs: Iterator[Tensor], links: Tensor) -> tuple[Tensor, bool]:
    """Where the witnesses deny that step ``t + 1`` follows step ``t``; and whether the values show an order.

    ``links`` is ``[*batch, time - 1]``, and true where nothing else denies it.
    """
    denied, has_witness, quiet = torch.ones_like(links), False, []
    for own, after in pairs:
        own, after, following = own[..., :-1, :], after[..., :-1, :], own[..., 1:, :]
        agrees = _equal(after, following).to(links.device)
        quiet.append(not (links & ~agrees).any())
        if _mostly(links & agrees & ~_equal(own, after).to(links.device), links & ~agrees):
            denied, has_witness = denied & ~agrees, True
    return denied & has_witness, has_witness or (bool(quiet) and all(quiet))


def _as_a_buffer_orders(steps: TensorDictBase, links: Tensor) -> bool:
    """Whether a buffer gave these steps as slices, whole rows or a range of slots; or they are from none."""
    index = steps.get("index", None)
    if not isinstance(index, Tensor) or index.shape != steps.batch_size:
        return True
    if ("collector", "mask") in steps or ("collector", "slice_end") in steps:
        return True
    strides, last = index.diff()[links], flag(steps, ("next", "truncated"))
    are_slices = last is not None and bool(last[..., -1].all())
    regular = (strides >= 0) & (are_slices | (strides == strides.median()))
    return _mostly(regular, ~regular)


def steps_before(steps: TensorDictBase, done: Tensor | None, owner: str, remedy: str) -> Tensor:
    """How many consecutive steps of its episode come before each step, along the last batch dimension.

    Raises if the steps are in no order, as uniformly drawn ones are.
    """
    now = torch.arange(steps.shape[-1], device=None if done is None else done.device)
    links = now.new_ones(steps.batch_size, dtype=torch.bool)[..., 1:]
    first, real = flag(steps, "is_init"), flag(steps, ("collector", "mask"))
    if done is not None:
        links = links & ~done[..., :-1]
    if first is not None:
        links = links & ~first[..., 1:].to(now.device)
    if real is not None:
        links = links & real[..., :-1].to(now.device)
    ids = steps.get(("collector", "traj_ids"), steps.get("episode", None))
    same = links
    if isinstance(ids, Tensor) and not ids.is_floating_point():
        same = links & ~_by_step(steps, ids).diff(dim=-2).bool().any(-1).to(now.device)
    rows, runs = DRAWN.get() or (None, None)
    are_slices = runs is not None and steps.shape == (rows,)
    if runs is not None and are_slices:
        links, same = links.clone(), same.clone()
        ends = now.new_tensor(runs[:-1]).cumsum(0) - 1
        links[ends] = same[ends] = False
    denied, ordered = testimony(twins(steps), links)
    if (runs is None and steps.numel() == rows) or (
        not (ordered or are_slices)
        and links.any()
        and (2 * same.sum() < links.sum() or not _as_a_buffer_orders(steps, links))
    ):
        raise ValueError(
            f"{owner} needs consecutive steps, but nothing shows that these rows follow each other. {remedy} "
            "draw slices, with a SliceSampler."
        )
    starts = torch.nn.functional.pad(~same | denied, (1, 0))[..., : len(now)]
    return now - (now * starts).cummax(-1).values

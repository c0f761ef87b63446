"""From the slots that the ledger has drawn to a batch, with its stacks, returns and the flags of slices."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlrs.data.replay_buffers._backend import Options, Slicing
from rlrs.data.replay_buffers._device.casts import is_real, name_of
from rlrs.data.replay_buffers._device.form import Values
from rlrs.data.replay_buffers._device.shelf import Body
from rlrs.data.replay_buffers._device.trees import Path, insert, shown

#: What a batch is made from beside its slots, by name. It goes to the device with them.
Guide = dict[str, Tensor]


def _most_frames(options: Options) -> int:
    return max((frames for _, frames in options.frame_stack), default=1)


def step_guide(options: Options, around: np.ndarray, lengths: np.ndarray) -> Guide:
    """``around`` has each row's earlier frames, the row, and the rest of its window."""
    around, frames = around.reshape(len(lengths), -1), _most_frames(options)
    guide = {"last": around[:, -1]}
    if options.frame_stack:
        guide["frames"] = around[:, :frames]
        guide["later_frames"] = np.take_along_axis(around, lengths[:, None] + np.arange(frames - 1), 1)
    if options.n_step:
        steps = np.arange(options.n_step[0])
        guide |= {"window": around[:, frames - 1 :], "past_end": steps >= lengths[:, None]}
        guide |= {"lengths": lengths, "discounts": options.n_step[1] ** steps}
    return {name: torch.from_numpy(each.copy()) for name, each in guide.items()}


def slice_guide(slices: Slicing, lengths: list[int], rows: int, starts: Tensor | None) -> Guide:
    """``starts`` is where slices that go across episodes meet the start of one, or their own."""
    real, is_padded = np.array(lengths)[:, None], slices.pad or slices.batch_time
    steps = np.arange(rows // len(lengths) if is_padded else real.max())
    mask = steps < real
    flags = {"is_first": mask & (steps == 0), "is_last": steps == real - 1, "is_real": mask}
    guide = {
        name: torch.from_numpy(each.ravel() if is_padded else each[mask]) for name, each in flags.items()
    }
    return guide if starts is None else guide | {"is_first": starts.flatten()}


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(*values.shape, *[1] * (like.ndim - values.ndim))


def _transitions(body: Body, options: Options, slots: Tensor, guide: Guide) -> Values:
    fields, stacks, leaves = body.form.fields, dict(options.frame_stack), {}

    def take(path: Path, where: Tensor) -> Tensor:
        return body.columns.take(path, where.reshape(-1)).view(*where.shape, *fields[path].shape)

    for path, field in fields.items():
        is_next = len(path) > 1 and path[0] == "next"
        own = path[is_next:]
        frames = next((stacks[own[:end]] for end in range(len(own), 0, -1) if own[:end] in stacks), 0)
        if frames and fields.get(own) != field:
            raise ValueError(f"frame_stack needs {shown(path)} to have the dtype and shape of {shown(own)}.")
        if frames and is_next:
            earlier = take(own, guide["later_frames"][:, _most_frames(options) - frames :])
            leaves[path] = torch.cat([earlier, take(path, guide["last"][:, None])], 1)
        elif frames:
            leaves[path] = take(path, guide["frames"][:, -frames:])
        elif options.n_step and is_next and "reward" in path:
            if not is_real(field.dtype):
                raise ValueError(f"n_step cannot add up rewards of type {name_of(field.dtype)}.")
            rewards = take(path, guide["window"]).double()
            terms = rewards * _by_row(guide["discounts"][None], rewards)
            total = terms.masked_fill_(_by_row(guide["past_end"], terms), 0).sum(1)
            leaves[path] = total.to(field.dtype if field.dtype.is_floating_point else torch.float32)
        else:
            leaves[path] = take(path, guide["last"] if is_next else slots)
    return leaves


def _mark(leaves: Values, slices: Slicing, own_keys: bool, guide: Guide) -> Values:
    """Raises the stored flags where slices start and end, and returns those that rows do not have."""
    first, last, added = guide["is_first"], guide["is_last"], {}

    def flag(path: Path, flags: Tensor, shape: tuple[int, ...] | None) -> None:
        if (stored := leaves.get(path)) is not None:
            stored.masked_fill_(_by_row(flags, stored), 1)
        elif shape is not None:
            added[path] = flags.view(-1, *[1] * len(shape)).repeat(1, *shape)

    if own_keys and slices.truncated_key is not None:
        done, terminated = ((*slices.truncated_key[:-1], name) for name in ("done", "terminated"))
        shape = tuple(leaves[done].shape[1:]) if done in leaves else (1,)
        flag(done, last, shape)
        flag(slices.truncated_key, last, shape)
        if terminated not in leaves and terminated not in added:
            added[terminated] = last.new_zeros(len(last), *shape)
    if slices.init_key is not None:
        flag(slices.init_key, first, (1,) if slices.across else None)
    if own_keys and slices.slice_end_key is not None:
        added[slices.slice_end_key] = last[:, None]
    if own_keys and slices.mask_key is not None:
        added[slices.mask_key] = guide["is_real"]
    return added


def make_batch(body: Body, options: Options, index: Tensor, guide: Guide) -> Any:
    shape, added = tuple(index.shape), {}
    slots = index if len(shape) == 1 else index.view(-1)
    if "last" in guide:
        leaves = _transitions(body, options, slots, guide)
    else:
        leaves = {path: body.columns.take(path, slots) for path in body.form.fields}
    if "lengths" in guide:
        reward = body.form.fields.get(("next", "reward"))
        each = (1,) if reward is None else reward.shape
        added["steps_to_next_obs",] = guide["lengths"].view(-1, *[1] * len(each)).repeat(1, *each)
    if options.slices is not None and "is_last" in guide:
        added |= _mark(leaves, options.slices, options.own_keys, guide)
    if len(shape) > 1:
        leaves, added = (
            {path: x.unflatten(0, shape) for path, x in some.items()} for some in (leaves, added)
        )
    batch = body.form.build(leaves, shape, index.device)
    for path, values in added.items():
        is_needed = path == ("steps_to_next_obs",) or (options.slices and path == options.slices.init_key)
        if not insert(batch, path, values) and is_needed:
            raise ValueError(
                f"n_step and across_episodes add {shown(path)}, so rows must be TensorDicts or dicts."
            )
    return batch

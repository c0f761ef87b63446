"""Samplers of slices: consecutive steps of one episode, found by following the links between rows."""

from __future__ import annotations

import dataclasses
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rlrs._arguments import positive, require_defaults
from rlrs.data.replay_buffers._backend import Links, Options, Slicing
from rlrs.data.replay_buffers._indexing import Key, as_key, as_path
from rlrs.data.replay_buffers.samplers._base import EngineSampler
from rlrs.data.replay_buffers.samplers._rows import PrioritizedSampler, SamplerWithoutReplacement

_MASK_KEY = ("collector", "mask")
#: What the engine takes for a span of True.
_ANY_SPAN = 2**63 - 1


def _optional_key(key: Key | None) -> Key | None:
    return None if key is None else as_key(key)


def _overhang(given: Any, slice_len: int | None) -> bool | int:
    given = given.item() if isinstance(given, (np.generic, torch.Tensor)) else given
    if isinstance(given, bool):
        return given
    try:
        steps = int(given) if isinstance(given, float) and given.is_integer() else operator.index(given)
    except TypeError:
        raise TypeError(f"span is a bool, a number of steps or a pair of those, but got {given!r}.") from None
    if not 0 <= steps < (slice_len or _ANY_SPAN):
        raise ValueError(f"span must be from 0 to one less than a slice's steps, but got {steps}.")
    return steps


def _span(span: Any, slice_len: int | None) -> list[bool | int]:
    """How far a slice may hang over an episode's start, and over its end."""
    is_pair = isinstance(span, (list, tuple)) or getattr(span, "ndim", 0) == 1
    if is_pair and len(span) != 2:
        raise ValueError(f"span is one value or a pair, (left, right), but got {span!r}.")
    return [_overhang(side, slice_len) for side in (span if is_pair else (span, span))]


class SliceSampler(EngineSampler):
    """Draws slices with replacement, every stored one with the same probability.

    Args:
        num_slices: the slices in a batch. Give this or ``slice_len``.
        slice_len: the steps in a slice. The batch size counts steps.
        end_key: the flag that ends an episode. By default it is any of ``("next", "done")``, ``("next",
            "terminated")`` and ``("next", "truncated")``.
        end_keys: several such flags, of which the rows need not have all.
        traj_key: the id that tells one writer's episodes apart. By default ``("collector", "traj_ids")``
            or ``"episode"``, if the rows have one.
        truncated_key: in a flat batch, set at each slice's last step, as is the ``"done"`` beside it.
        init_key: set at each slice's first step, if the rows have it.
        strict_length: never draw an episode that is shorter than a slice. With False, it is one short slice.
        pad_output: repeat a short slice's last step, and flag the real ones at ``("collector", "mask")``.
        output_layout: ``"flat"``, or ``"batch_time"`` for ``[slices, time]``, which always pads.
        slice_end_key: in a ``"batch_time"`` batch, set at each slice's last real step.
        time_dim_name: the name of the time dimension of a ``"batch_time"`` batch.
        span: a slice may hang over the start or the end of its episode, and is then cut short: by at most
            this many steps, or with True by all but one. A pair gives the two sides.
        across_episodes: a slice goes on through its environment's resets. ``init_key`` is set at each, and is
            added if the rows lack it.
    """

    _kind = "SliceSampler"

    def __init__(
        self,
        *,
        num_slices: int | None = None,
        slice_len: int | None = None,
        end_key: Key | None = None,
        end_keys: Sequence[Key] | None = None,
        traj_key: Key | None = None,
        step_key: Key = "step_count",
        fragmented: bool = False,
        ends: torch.Tensor | None = None,
        trajectories: torch.Tensor | None = None,
        cache_values: bool = False,
        truncated_key: Key | None = ("next", "truncated"),
        init_key: Key | None = "is_init",
        strict_length: bool = True,
        pad_output: bool = False,
        output_layout: str = "flat",
        slice_end_key: Key | None = ("collector", "slice_end"),
        time_dim_name: str | None = "time",
        compile: bool | dict[str, Any] = False,
        span: bool | int | tuple[bool | int, bool | int] = False,
        use_gpu: bool | torch.device = False,
        across_episodes: bool = False,
    ) -> None:
        require_defaults(
            type(self).__name__,
            step_key=(step_key, "step_count"),
            fragmented=(fragmented, False),
            ends=(ends, None),
            trajectories=(trajectories, None),
            compile=(compile, False),
            use_gpu=(use_gpu, False),
        )
        if (num_slices is None) == (slice_len is None):
            raise TypeError(
                f"Give exactly one of num_slices and slice_len, but got {num_slices} and {slice_len}."
            )
        if end_key is not None and end_keys is not None:
            raise ValueError("Give end_key or end_keys, not both.")
        if end_keys is not None and (isinstance(end_keys, str) or "next" in end_keys):
            raise TypeError(f"end_keys is a list of keys, but got {end_keys!r}. For one key, give end_key.")
        slice_len = None if slice_len is None else positive("slice_len", slice_len)
        sides = _span(span, slice_len)
        if pad_output and strict_length and not any(sides):
            raise ValueError("pad_output needs strict_length=False or a span: otherwise no slice is short.")
        if across_episodes and init_key is None:
            raise ValueError("across_episodes needs an init_key, at which to flag each episode's first step.")
        if output_layout not in ("flat", "batch_time"):
            raise ValueError(f"output_layout must be 'flat' or 'batch_time', but got {output_layout!r}.")
        self._slicing: dict[str, Any] = {
            "num_slices": None if num_slices is None else positive("num_slices", num_slices),
            "slice_len": slice_len,
            "end_key": _optional_key(end_key),
            "end_keys": None if end_keys is None else [as_key(key) for key in end_keys],
            "traj_key": _optional_key(traj_key),
            "truncated_key": _optional_key(truncated_key),
            "init_key": _optional_key(init_key),
            "strict_length": bool(strict_length),
            "pad_output": bool(pad_output),
            "output_layout": output_layout,
            "slice_end_key": _optional_key(slice_end_key),
            "time_dim_name": time_dim_name,
            **({"span": sides} if any(sides) else {}),
            **({"across_episodes": True} if across_episodes else {}),
        }

    @property
    def num_slices(self) -> int | None:
        return self._slicing["num_slices"]

    @property
    def slice_len(self) -> int | None:
        return self._slicing["slice_len"]

    @property
    def traj_key(self) -> Key | None:
        """The key that was given. None stands for whichever of the default ones the rows have."""
        return self._slicing["traj_key"]

    @property
    def span(self) -> tuple[bool | int, bool | int]:
        return tuple(self._slicing.get("span", (False, False)))

    @property
    def across_episodes(self) -> bool:
        return "across_episodes" in self._slicing

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | self._slicing

    def _options(self, options: Options) -> Options:
        given, timed = self._slicing, self._slicing["output_layout"] == "batch_time"
        path = lambda name: None if given[name] is None else as_path(given[name])  # noqa: E731
        options, is_short = super()._options(options), not given["strict_length"] or any(self.span)
        # The end flags of episodes, and those that an n-step window brings, look like the ends of slices.
        has_other_ends = self.across_episodes or (options.priorities and (options.n_step or [1])[0] > 1)
        marks_ends = timed or (is_short and not given["pad_output"] and has_other_ends)
        left, right = (_ANY_SPAN if side is True else int(side) for side in self.span)
        slices = Slicing(
            self.num_slices,
            self.slice_len,
            strict=given["strict_length"],
            pad=given["pad_output"],
            batch_time=timed,
            time_name=given["time_dim_name"],
            truncated_key=None if timed else path("truncated_key"),
            init_key=path("init_key"),
            slice_end_key=path("slice_end_key") if marks_ends else None,
            mask_key=_MASK_KEY if given["pad_output"] or (timed and is_short) else None,
            span=(left, right),
            across=self.across_episodes,
        )
        return dataclasses.replace(options, slices=slices, links=Links(**self._links()))

    def _links(self) -> dict[str, Any]:
        traj_key, end_key, end_keys = (self._slicing[name] for name in ("traj_key", "end_key", "end_keys"))
        chosen = {"id_keys": [traj_key], "end_keys": end_keys or [end_key], "required": [traj_key, end_key]}
        paths = {
            name: tuple(as_path(key) for key in keys if key is not None) for name, keys in chosen.items()
        }
        links: dict[str, Any] = {name: keys for name, keys in paths.items() if keys}
        if self.across_episodes:
            links |= {"across": True, "init_key": as_path(self._slicing["init_key"])}
        return links


class SliceSamplerWithoutReplacement(SliceSampler, SamplerWithoutReplacement):
    """Draws one random slice of each stored episode an epoch.

    With ``across_episodes`` it is one that starts in the episode.
    It takes the arguments of ``SliceSampler`` and of ``SamplerWithoutReplacement``.
    """

    _kind = "SliceSamplerWithoutReplacement"

    def __init__(self, *, drop_last: bool = False, shuffle: bool = True, **kwargs: Any) -> None:
        SliceSampler.__init__(self, **kwargs)
        SamplerWithoutReplacement.__init__(self, drop_last, shuffle)


class PrioritizedSliceSampler(SliceSampler, PrioritizedSampler):
    """Draws slices by the priority of their first step, whose weight all their steps carry.

    It takes the arguments of ``PrioritizedSampler`` and of ``SliceSampler``.
    """

    _kind = "PrioritizedSliceSampler"

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        reduction: str = "max",
        *,
        max_priority_within_buffer: bool = True,
        **kwargs: Any,
    ) -> None:
        SliceSampler.__init__(self, **kwargs)
        PrioritizedSampler.__init__(
            self, max_capacity, alpha, beta, eps, dtype, reduction, max_priority_within_buffer
        )
        if self.span[0]:
            warnings.warn(
                "A prioritized slice is drawn by its first step, so it cannot hang over an episode's start. "
                f"The left span is ignored: give span=(False, {self.span[1]}).",
                stacklevel=2,
            )
            self._slicing["span"][0] = False

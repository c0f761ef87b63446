"""Transforms of images, and stacks of frames."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlrs._arguments import require_defaults
from rlrs.data.replay_buffers import SliceSampler
from rlrs.data.tensor_specs import Bounded
from rlrs.envs._frames import Key, path, sibling, to_tensor, widen
from rlrs.envs._time_order import flag, steps_before
from rlrs.envs._transform import Compose
from rlrs.envs.transforms._arrays import ValueTransform, reset_mask, spec_between, unbounded_like
from rlrs.envs.transforms._keys import ExcludeTransform

_INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "nearest-exact")
LONGEST_SIDE = 2**14
_MOST_FRAMES = 2**16


def _check_image(owner: Any, image: Tensor) -> None:
    if image.ndim < 3:
        raise ValueError(
            f"{type(owner).__name__} needs at least 3 dimensions, but got shape {list(image.shape)}."
        )


def _in_torch(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Any], Any]:
    """Lets a method that is written for tensors take an array, and then return one."""

    @functools.wraps(method)
    def either(self: Any, value: Any) -> Any:
        if type(value) is np.ndarray:
            return method(self, to_tensor(value)).numpy(force=True)
        return method(self, value)

    return either


class ToTensorImage(ValueTransform, arrays=True):
    """Turns ``[..., height, width, channels]`` bytes into ``[..., channels, height, width]`` from 0 to 1.

    Args:
        from_int: Whether to divide by 255; by default, if the input is not floating.
        unsqueeze: Give a single image a leading dimension.
        dtype: The result's; by default, torch's default.
        in_keys: By default, "pixels".
        out_keys: Where the results go.
        shape_tolerant: Move the last dimension only if it has size 3.
    """

    def __init__(
        self,
        from_int: bool | None = None,
        unsqueeze: bool = False,
        dtype: torch.dtype | None = None,
        *,
        in_keys: Any = None,
        out_keys: Any = None,
        shape_tolerant: bool = False,
    ) -> None:
        super().__init__("pixels" if in_keys is None else in_keys, out_keys)
        self.from_int, self.unsqueeze, self.shape_tolerant = from_int, unsqueeze, shape_tolerant
        self.dtype = torch.get_default_dtype() if dtype is None else dtype

    @_in_torch
    def _apply_transform(self, image: Tensor) -> Tensor:
        _check_image(self, image)
        if not self.shape_tolerant or image.shape[-1] == 3:
            # Reordered while they are bytes, the channels are contiguous for all that follows.
            image = image.movedim(-1, -3).contiguous()
        if self.from_int or (self.from_int is None and not image.is_floating_point()):
            image = image / 255
        image = image.to(self.dtype)
        return image[None] if self.unsqueeze and image.ndim == 3 else image


class GrayScale(ValueTransform, arrays=True):
    """Turns ``[..., 3, height, width]`` into its luma, ``[..., 1, height, width]``; by default "pixels"."""

    def __init__(self, in_keys: Any = None, out_keys: Any = None) -> None:
        super().__init__("pixels" if in_keys is None else in_keys, out_keys)

    @_in_torch
    def _apply_transform(self, image: Tensor) -> Tensor:
        if image.ndim < 3 or image.shape[-3] != 3:
            raise ValueError(
                f"GrayScale needs the shape [..., 3, height, width], but got {list(image.shape)}. "
                "Put ToTensorImage before it."
            )
        red, green, blue = image.split(1, -3)
        return (0.2989 * red).add_(0.587 * green).add_(0.114 * blue).to(image.dtype)


class Resize(ValueTransform, arrays=True):
    """Resizes the last two dimensions to ``[w, h]``, with antialiasing.

    Args:
        w: The size of the second-last dimension, or both sizes. Each is at most 16,384.
        h: The size of the last; by default, ``w``.
        interpolation: "bilinear", "bicubic", "nearest" or "nearest-exact".
        in_keys: By default, "pixels".
        out_keys: Where the results go.
    """

    def __init__(
        self,
        w: Any,
        h: int | None = None,
        interpolation: Any = "bilinear",
        in_keys: Any = None,
        out_keys: Any = None,
    ) -> None:
        super().__init__("pixels" if in_keys is None else in_keys, out_keys)
        self.w, self.h = map(int, w if isinstance(w, (list, tuple)) else (w, w if h is None else h))
        if min(self.w, self.h) < 1:
            raise ValueError(f"Resize needs sizes of at least 1, but got {self.w} and {self.h}.")
        if max(self.w, self.h) > LONGEST_SIDE:
            raise ValueError(f"Resize takes sizes of at most {LONGEST_SIDE}, but got {self.w} and {self.h}.")
        self.interpolation = getattr(interpolation, "value", interpolation)
        if self.interpolation not in _INTERPOLATIONS:
            raise ValueError(f"interpolation must be one of {_INTERPOLATIONS}, but got {interpolation!r}.")

    @_in_torch
    def _apply_transform(self, image: Tensor) -> Tensor:
        _check_image(self, image)
        if image.shape[-2:] == (self.w, self.h):
            return image
        flat = image.reshape(-1, *image.shape[-3:])
        flat = torch.nn.functional.interpolate(
            flat if flat.dtype in (torch.float32, torch.float64) else flat.float(),
            (self.w, self.h),
            mode=self.interpolation,
            antialias=self.interpolation.startswith("bi"),
        )
        if not image.is_floating_point():
            flat = flat.round_().clamp_(torch.iinfo(image.dtype).min, torch.iinfo(image.dtype).max)
        return flat.to(image.dtype).reshape(*image.shape[:-2], self.w, self.h)

    def _transform_spec(self, spec: Any) -> Any:
        like = self._apply_transform(spec.zero())
        if not isinstance(spec, Bounded) or self.interpolation == "bicubic":
            return unbounded_like(like)
        # Rounding can take a weighted mean just past its terms.
        margin = 1e-5 * (spec.high.max() - spec.low.min()) if like.is_floating_point() else 0
        low, high = spec.low.min() - margin, spec.high.max() + margin
        return spec_between(low.expand_as(like), high.expand_as(like))


def _group_reset_mask(tensordict: Any, parent: Any, key: Key, shape: torch.Size) -> Tensor | None:
    """Which leading indices of the entry ``key`` a reset concerns, or None for all.

    Without a ``"_reset"`` at the root, each group has its own, which can tell its agents apart.
    """
    if isinstance(tensordict, TensorDictBase) and "_reset" not in tensordict:
        for depth in range(2, len(path(key)) + 1):
            flags = tensordict.get(sibling(key[:depth], "_reset"), None)
            if flags is not None and shape[: flags.ndim - 1] == flags.shape[:-1]:
                return flags.any(-1)
    return reset_mask(tensordict, parent)


class _SliceForEachRow(SliceSampler):
    """Its batch size counts slices."""

    def _options(self, options: Any) -> Any:
        size = options.batch_size and options.batch_size * self._slicing["slice_len"]
        return super()._options(dataclasses.replace(options, batch_size=size))

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        return super().can_sample(storage, batch_size * self._slicing["slice_len"])

    def sample(self, storage: Any, batch_size: int) -> Any:
        return super().sample(storage, batch_size * self._slicing["slice_len"])


def _last_of_each_slice(stack: CatFrames, steps: TensorDictBase) -> TensorDictBase:
    return stack(steps.reshape(-1, stack.N))[:, -1]


class CatFrames(ValueTransform, arrays=True):
    """Concatenates an entry's last ``N`` values along ``dim``, oldest first.

    On stored data, time is the dimension of that name or else the last, and a stack stops at
    ``("next", done_key)`` and wherever else two steps are not consecutive. Rows in no order are refused:
    for those, give the buffer ``frame_stack``.

    Args:
        N: How many, up to 65,536.
        dim: A dimension, from the end.
        in_keys: By default, "pixels".
        out_keys: Where the results go.
        padding: What comes before an episode: "same", its first value; or "constant".
        padding_value: The constant.
        done_key: The flag that ends an episode in stored data; by default, "done".
        as_inverse: Not implemented, nor are ``reset_key``, ``future`` and ``mask_key``.
    """

    def __init__(
        self,
        N: int,
        dim: int,
        in_keys: Any = None,
        out_keys: Any = None,
        padding: str = "same",
        padding_value: float = 0,
        as_inverse: bool = False,
        reset_key: Key | None = None,
        done_key: Key | None = None,
        future: bool = False,
        mask_key: Key | None = None,
    ) -> None:
        require_defaults(
            "CatFrames",
            as_inverse=(as_inverse, False),
            reset_key=(reset_key, None),
            future=(future, False),
            mask_key=(mask_key, None),
        )
        if N < 1 or dim >= 0:
            raise ValueError(
                f"CatFrames needs N of at least 1 and a negative dim, but got N={N} and dim={dim}."
            )
        if N > _MOST_FRAMES:
            raise ValueError(f"CatFrames stacks at most {_MOST_FRAMES} values, but got N={N}.")
        if padding not in ("same", "constant"):
            raise ValueError(f'padding must be "same" or "constant", but got {padding!r}.')
        super().__init__("pixels" if in_keys is None else in_keys, out_keys)
        self.N, self.dim, self.padding, self.padding_value = N, dim, padding, padding_value
        self.done_key = "done" if done_key is None else done_key
        self._history: dict[Key, list[Tensor]] = {}
        # An entry that a reset lacks, such as a reward, starts again at these environments' next step.
        self._due: dict[Key, Tensor] = {}

    def clone(self) -> Any:
        twin = super().clone()
        twin.__dict__.update(_history={}, _due={})
        return twin

    def make_rb_transform_and_sampler(
        self, batch_size: int, **sampler_kwargs: Any
    ) -> tuple[Compose, SliceSampler]:
        """A buffer's transform and sampler, with which it stores single frames and gives stacks.

        A row is the last of a slice of ``N``, so an episode's first ``N - 1`` steps are never drawn. A
        buffer's ``frame_stack`` draws those too.

        Args:
            batch_size: Unused: the buffer's applies.
            **sampler_kwargs: Those of ``SliceSampler``. Slices must be whole.
        """
        if sampler_kwargs.get("traj_key") == ("collector", "traj_ids"):  # The default, which rows may lack.
            del sampler_kwargs["traj_key"]
        unmarked: dict[str, Any] = {"truncated_key": None, "init_key": None}  # A row keeps its own flags.
        sampler = _SliceForEachRow(slice_len=self.N, **unmarked | sampler_kwargs)
        if any(sampler.span) or not sampler_kwargs.get("strict_length", True):
            raise ValueError(
                f"A stack needs a whole slice, but got {sampler_kwargs}. Give the buffer frame_stack instead."
            )
        ins, outs = (
            [*keys, *[("next", *path(key)) for key in keys]] for keys in (self.in_keys, self.out_keys)
        )
        stack = CatFrames(
            self.N, self.dim, ins, outs, self.padding, self.padding_value, done_key=self.done_key
        )
        return Compose(
            functools.partial(_last_of_each_slice, stack), ExcludeTransform(*outs, inverse=True)
        ), sampler

    def _started(self, frame: Tensor) -> list[Tensor]:
        pad = frame if self.padding == "same" else torch.full_like(frame, self.padding_value)
        return [*[pad] * (self.N - 1), frame]

    def _push(self, data: Any, restart: bool, given: Any = None) -> Any:
        """Add a step to the stacks; or, with ``restart``, a reset whose input was ``given``."""
        for key, target in zip(self.in_keys, self.out_keys, strict=True):
            value = data.get(key, None)
            past = self._history.get(key)
            mask = _group_reset_mask(given, self.parent, key, past[0].shape) if restart and past else None
            if value is None:
                if not (restart or self.missing_tolerance):
                    raise self._missing_key_error(key, data)
                if mask is None:
                    self._history.pop(key, None)
                    self._due.pop(key, None)
                else:
                    self._due[key] = mask | self._due.get(key, False)
                continue
            frame = self._tensor(key, value).clone()
            if past and past[0].device != frame.device:  # The environment has been moved.
                past = [each.to(frame.device) for each in past]
            if past is None or (restart and mask is None):
                frames = self._started(frame)
            else:
                frames = past if restart else [*past[1:], frame]
                mask = mask if restart else self._due.pop(key, None)
                if mask is not None:
                    where, pairs = (
                        widen(mask, frame.ndim).to(frame.device),
                        zip(self._started(frame), frames, strict=True),
                    )
                    frames = [torch.where(where, new, old) for new, old in pairs]
            self._history[key] = frames
            joined = torch.cat(frames, self.dim)
            data[target] = joined.numpy() if type(value) is np.ndarray else joined
        return data

    def _call(self, next_tensordict: Any) -> Any:
        return self._push(next_tensordict, False)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._push(tensordict_reset, True, tensordict)

    def _apply_transform(self, obs: Any) -> Any:
        return torch.cat([obs] * self.N, self.dim)

    def _transform_spec(self, spec: Any) -> Any:
        stacked = super()._transform_spec(spec)
        if self.padding == "same" or not isinstance(stacked, Bounded):
            return stacked
        low, high = stacked.space
        return spec_between(low.clamp(max=self.padding_value), high.clamp(min=self.padding_value))

    def _past(self, values: Tensor, age: Tensor, lags: int) -> list[Tensor]:
        """``values`` from ``lags - 1`` steps ago to now. ``age`` counts the episode's earlier steps."""
        time = age.ndim - 1
        now, frames = torch.arange(age.shape[-1], device=age.device), []
        for lag in reversed(range(lags)):
            frame = values.take_along_dim(widen(now - age.clamp(max=lag), values.ndim), time)
            if self.padding == "constant":
                frame = frame.masked_fill(widen(age < lag, values.ndim), self.padding_value)
            frames.append(frame)
        return frames

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not tensordict.ndim:
            raise ValueError("CatFrames needs a time dimension in stored data, but the batch size is empty.")
        last = tensordict.ndim - 1
        time = tensordict.names.index("time") if "time" in tensordict.names else last
        if time == last:
            return tensordict.update(self._stacks(tensordict))
        stacks = self._stacks(tensordict.transpose(time, last))
        return tensordict.update({key: stack.transpose(time, last) for key, stack in stacks.items()})

    def _stacks(self, tensordict: TensorDictBase) -> dict[Key, Tensor]:
        """The result for each of ``out_keys``, of steps whose last batch dimension is time."""
        for key in (("next", *path(self.done_key)), *self.in_keys):
            if key not in tensordict:
                raise self._missing_key_error(key, tensordict)
        remedy = f"To stack drawn rows, give the buffer frame_stack={{key: {self.N}}} instead; or"
        done = flag(tensordict, ("next", *path(self.done_key)))
        age = steps_before(tensordict, done, "CatFrames", remedy)
        stacks = {}
        for key, target in zip(self.in_keys, self.out_keys, strict=True):
            # A next observation continues its step's own history.
            earlier = tensordict.get(key[1:], None) if path(key)[0] == "next" else None
            if earlier is None:
                frames = self._past(tensordict[key], age, self.N)
            else:
                frames = [*self._past(earlier, age, self.N - 1), tensordict[key]]
            stacks[target] = torch.cat(frames, self.dim)
        return stacks

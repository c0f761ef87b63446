"""Normalization, by fixed statistics or by running ones."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlrs._arguments import require_defaults
from rlrs._torch import buffers_of, version
from rlrs._transfer import beside
from rlrs.envs._frames import Key, path, to_array, widen
from rlrs.envs._shared_memory import Block, Layout
from rlrs.envs._specs import leaf_specs
from rlrs.envs._transform import Compose, Transform
from rlrs.envs.transforms._arrays import ValueTransform, reset_mask, unbounded_like
from rlrs.envs.transforms._values import affine, as_floats

# A feature whose standard deviation is below this counts as constant.
_ROUNDING = 1e-6


class ObservationNorm(ValueTransform, arrays=True):
    """``obs * scale + loc``; with ``standard_normal``, ``(obs - loc) / scale``.

    Args:
        loc: A number or tensor. Leave out both it and ``scale`` to measure them with ``init_stats``.
        scale: Likewise.
        in_keys: The outputs to normalize; ``out_keys``, ``in_keys_inv`` and ``out_keys_inv`` are as in
            ``Transform``. Inputs get the other of the two formulas.
        standard_normal: Which formula.
        eps: The least scale.
    """

    loc: Tensor
    scale: Tensor
    standard_normal: Tensor

    def __init__(
        self,
        loc: Any = None,
        scale: Any = None,
        in_keys: Any = None,
        out_keys: Any = None,
        in_keys_inv: Any = None,
        out_keys_inv: Any = None,
        standard_normal: bool = False,
        eps: float | None = None,
    ) -> None:
        if in_keys is None:
            raise RuntimeError("ObservationNorm needs in_keys.")
        if (loc is None) != (scale is None):
            raise ValueError("Pass both loc and scale, or neither and then call init_stats.")
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.eps = 1e-6 if eps is None else eps
        if not (scale is None or isinstance(scale, Tensor)):
            scale = as_floats(scale).clamp_min(self.eps)
        self.register_buffer("standard_normal", torch.as_tensor(standard_normal))
        self.register_buffer("loc", nn.UninitializedBuffer() if loc is None else as_floats(loc))
        self.register_buffer("scale", nn.UninitializedBuffer() if scale is None else as_floats(scale))

    @property
    def initialized(self) -> bool:
        """Whether ``loc`` and ``scale`` are known."""
        return not isinstance(self.loc, nn.UninitializedBuffer)

    def init_stats(
        self,
        num_iter: int,
        reduce_dim: int | tuple[int, ...] = 0,
        cat_dim: int | None = None,
        key: Key | None = None,
        keep_dims: tuple[int, ...] | None = None,
    ) -> None:
        """Set ``loc`` and ``scale`` so that random rollouts have mean 0 and standard deviation 1.

        A feature that stays constant is only centred.

        Args:
            num_iter: The least number of steps to measure.
            reduce_dim: The dimensions of a rollout's entry to reduce over.
            cat_dim: The one of them to join rollouts along; needed if there are several.
            key: The entry to measure; needed if there are several ``in_keys``.
            keep_dims: Reduced dimensions to keep, with size 1.
        """
        dims = (reduce_dim,) if isinstance(reduce_dim, int) else tuple(reduce_dim)
        cat_dim = dims[0] if cat_dim is None and len(dims) == 1 else cat_dim
        if cat_dim is None:
            raise ValueError(f"cat_dim must be one of reduce_dim, {dims}, but got None.")
        if num_iter < 1:
            raise ValueError(f"num_iter must be at least 1, but got {num_iter}.")
        if self.initialized:
            raise RuntimeError("This ObservationNorm has its loc and scale already.")
        if key is None and len(self.in_keys) != 1:
            raise RuntimeError(f"Pass key=, to say which of {self.in_keys} to measure.")
        if self.parent is None:
            raise RuntimeError(
                "init_stats needs an environment. Put the transform in a TransformedEnv first."
            )
        parts, frames = [], 0
        while frames < num_iter:
            steps = self.parent.rollout(num_iter)
            parts.append(steps[self.in_keys[0] if key is None else key])
            frames += steps.numel()
        ndim = parts[0].ndim
        if not all(-ndim <= dim < ndim for dim in (*dims, cat_dim, *(keep_dims or ()))):
            raise ValueError(
                f"A rollout's entry has {ndim} dimensions, but got reduce_dim={reduce_dim}, "
                f"cat_dim={cat_dim} and keep_dims={keep_dims}."
            )
        dims, kept = tuple({dim % ndim for dim in dims}), {dim % ndim for dim in keep_dims or ()}
        if cat_dim % ndim not in dims:
            raise ValueError(f"cat_dim must be one of reduce_dim, {reduce_dim}, but got {cat_dim}.")
        if not kept <= set(dims):
            raise ValueError(f"keep_dims must be among reduce_dim, {reduce_dim}, but got {keep_dims}.")
        data, dropped = as_floats(torch.cat(parts, cat_dim)), tuple(set(dims) - kept)
        loc, scale = data.mean(dims, True).squeeze(dropped), data.std(dims, keepdim=True).squeeze(dropped)
        precision = torch.finfo(torch.promote_types(data.dtype, torch.float32)).eps
        noise = (precision * loc.abs()).clamp_min(min(self.eps, _ROUNDING))
        scale = torch.where(scale <= noise, scale.clamp_min(1), scale).clamp_min(self.eps)
        if not self.standard_normal:
            scale = 1 / scale
            loc = -loc * scale
        if not (loc.isfinite().all() and scale.isfinite().all()):
            raise RuntimeError("The measured statistics are not finite. Check the observations and num_iter.")
        self._materialize(loc=loc, scale=scale)

    def _materialize(self, **values: Tensor) -> None:
        for name, value in values.items():
            # In place, so that clones, which share the buffers, have them too.
            buffer = getattr(self, name)
            buffer.materialize(value.shape, dtype=value.dtype)
            buffer.copy_(value)
        self._specs_changed()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars or not self.initialized)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        given = {name: state_dict.get(prefix + name) for name in ("loc", "scale")}
        if not self.initialized:
            if any(value is None or isinstance(value, nn.UninitializedBuffer) for value in given.values()):
                return
            self._materialize(**given)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._specs_changed()

    def _affine(self, value: Any, inverse: bool) -> Any:
        buffers = buffers_of(self)
        if isinstance(buffers["loc"], nn.UninitializedBuffer):
            raise RuntimeError("This ObservationNorm has no loc and scale. Pass them, or call init_stats.")
        flag = buffers["standard_normal"]
        standardizes = bool(flag) if flag.is_cpu else self._read_once(flag)
        return affine(value, buffers["loc"], buffers["scale"], standardizes != inverse)

    @functools.cached_property
    def _last_read(self) -> list[Any]:
        return [None, None, False]

    def _read_once(self, flag: Tensor) -> bool:
        """A flag on a device, which is waited for only if it has been replaced or written."""
        last = self._last_read
        if last[0] is not flag or last[1] != version(flag):
            last[:] = flag, version(flag), bool(flag)
        return last[2]

    def _apply_transform(self, obs: Any) -> Any:
        return self._affine(obs, False)

    def _inv_apply_transform(self, state: Any) -> Any:
        return self._affine(state, True)

    def _transform_spec(self, spec: Any) -> Any:
        return super()._transform_spec(spec) if self.initialized else unbounded_like(as_floats(spec.zero()))


def _on_host(sums: Any) -> np.ndarray:
    return sums if type(sums) is np.ndarray else to_array(sums)


def _names_of_sums(key: Key) -> list[str]:
    return [f"{'-<.>-'.join(path(key))}_{name}" for name in ("count", "sum", "ssq")]


class VecNorm(ValueTransform, arrays=True):
    """Standardizes entries by their running mean and variance, over all of a batch's environments.

    Copies made by an ``EnvCreator`` share their statistics, in any process.

    Args:
        in_keys: The entries; by default "observation" and "reward". Absent ones are passed over.
        out_keys: Where they go.
        shared_td: Not implemented, nor is ``lock``: use an ``EnvCreator``.
        decay: What past steps' weights are multiplied by at each step.
        eps: The least variance. A feature that has been constant is only centred.
        shapes: For each key, the trailing shape that has its own statistics; by default, one environment's.
        new_api: True is not implemented.
    """

    def __init__(
        self,
        in_keys: Any = None,
        out_keys: Any = None,
        shared_td: Any = None,
        lock: Any = None,
        decay: float = 0.9999,
        eps: float = 1e-4,
        shapes: list[Any] | None = None,
        new_api: bool | None = None,
    ) -> None:
        require_defaults(
            "VecNorm", shared_td=(shared_td, None), lock=(lock, None), new_api=(new_api or None, None)
        )
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be from 0 to 1, but got {decay}.")
        super().__init__(["observation", "reward"] if in_keys is None else in_keys, out_keys)
        self.decay, self.eps, self.shapes, self.frozen = decay, eps, shapes, False
        # For each key, the decayed sums of 1, x and x ** 2, stacked, in float64: an array, or a tensor on the
        # device whose values last changed them.
        self._sums: dict[Key, Any] = {}
        self._block: Block | None = None

    def freeze(self) -> VecNorm:
        """Stop updating the statistics."""
        self.frozen = True
        return self

    def unfreeze(self) -> VecNorm:
        self.frozen = False
        return self

    def frozen_copy(self) -> VecNorm:
        """A frozen transform that follows this one's statistics, for evaluation."""
        return self.clone().freeze()

    def clone(self) -> Any:
        twin = super().clone()
        twin.__dict__["_block"] = self._block
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_block": None}

    def _sums_anywhere(self, key: Key, shape: tuple[int, ...]) -> Any:
        if key not in self._sums:
            shape = shape if self.shapes is None else tuple(self.shapes[self.in_keys.index(key)])
            self._sums[key] = np.zeros((3, *shape))
        return self._sums[key]

    def _sums_of(self, key: Key, shape: tuple[int, ...]) -> np.ndarray:
        """The sums on the host, where they then stay."""
        sums = self._sums_anywhere(key, shape)
        if type(sums) is not np.ndarray:
            sums = self._sums[key] = to_array(sums)
        return sums

    def _share(self) -> tuple[Block, Layout]:
        """Move the statistics to shared memory, for other copies to ``_attach`` to."""
        env = self.parent
        for key, spec in leaf_specs(env, "observation", "reward").items():
            if key in self.in_keys:
                self._sums_of(key, tuple(spec.shape[env.ndim :]))
        before = {key: _on_host(sums) for key, sums in self._sums.items()}
        layout = Layout.of(before)
        block = Block.shared(layout.size)
        self._attach(block, layout)
        for key, sums in before.items():
            self._sums[key][...] = sums
        return block, layout

    def _attach(self, block: Block, layout: Layout) -> None:
        self._block = block
        self._sums.update(layout.view(block.lease()))

    def _locked(self) -> Any:
        return contextlib.nullcontext() if self._block is None else self._block.locked()

    def _moments(self, sums: np.ndarray, live: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """``live`` sums include the value at hand, so a constant feature is zero at any scale."""
        if not sums.flat[0]:
            return np.zeros(sums.shape[1:]), np.ones(sums.shape[1:])
        mean, square = sums[1:] / sums[0]
        variance = square - mean * mean
        least: Any = self.eps
        if not live:
            least = np.where(variance <= _ROUNDING**2 * (1 + square), max(self.eps, 1), self.eps)
        return np.asarray(mean), np.asarray(np.sqrt(np.maximum(variance, least)))

    def _device_moments(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """``_moments``, with no branch that the host would have to wait for."""
        is_empty = sums[0] == 0
        mean, square = sums[1:] / sums[0].masked_fill(is_empty, 1)
        variance = square - mean * mean
        bounded = variance.clamp_min(self.eps)
        if self.frozen:
            is_constant = variance <= _ROUNDING**2 * (1 + square)
            bounded = torch.where(is_constant, bounded.clamp_min(1), bounded)
        return mean, bounded.sqrt().masked_fill(is_empty, 1)

    def _normalize_on_device(self, key: Key, value: Tensor, ndim: int, mask: Tensor | None) -> Tensor:
        """Only statistics that other processes share are brought to the host."""
        sums = self._sums_anywhere(key, tuple(value.shape[ndim:]))
        if not self.frozen:
            terms = value.detach().double()
            terms = torch.stack([torch.ones_like(terms), terms, terms * terms])
            terms = terms if mask is None else terms.masked_fill(~widen(mask, value.ndim), 0)
            added = terms.reshape(3, -1, *sums.shape[1:]).sum(1)
            if self._block is None:
                sums = beside(torch.as_tensor(sums), value)
                sums = self._sums[key] = torch.where(added[0] > 0, sums * self.decay + added, sums)
            elif (brought := to_array(added)).flat[0]:
                with self._locked():
                    sums[...] = sums * self.decay + brought
        with self._locked():
            sums = beside(torch.as_tensor(sums), value)
        mean, deviation = self._device_moments(sums)
        value = as_floats(value)
        return (value - mean.to(value.dtype)) / deviation.to(value.dtype)

    def _normalize(self, data: Any, mask: Tensor | None = None) -> Any:
        ndim = self.parent.ndim if isinstance(data, dict) else data.ndim
        for key, target in zip(self.in_keys, self.out_keys, strict=True):
            value = data.get(key, None)
            if value is None:
                continue
            # MPS has no float64.
            if type(value) is not np.ndarray and self._tensor(key, value).device.type not in ("cpu", "mps"):
                data[target] = self._normalize_on_device(key, value, ndim, mask)
                continue
            array = value if type(value) is np.ndarray else to_array(value)
            shape = array.shape[ndim:]
            sums = _on_host(self._sums_anywhere(key, shape)) if self.frozen else self._sums_of(key, shape)
            counted = array if mask is None else array[to_array(mask)]
            rows = counted.reshape(-1, *sums.shape[1:]).astype(float)
            with self._locked():
                if not self.frozen:
                    sums *= self.decay
                    sums[0] += len(rows)
                    sums[1] += rows.sum(0)
                    sums[2] += (rows * rows).sum(0)
                mean, deviation = self._moments(sums, live=not self.frozen)
            if type(value) is np.ndarray:
                dtype = value.dtype if value.dtype.kind == "f" else np.float32
                loc, scale = mean.astype(dtype), deviation.astype(dtype)
                data[target] = np.asarray((value.astype(dtype) - loc) / scale)
            else:
                value = as_floats(value)
                centred = value - torch.from_numpy(mean).to(value)
                data[target] = centred / torch.from_numpy(deviation).to(value)
        return data

    def _call(self, next_tensordict: Any) -> Any:
        return self._normalize(next_tensordict)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._normalize(tensordict_reset, reset_mask(tensordict, self.parent))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._normalize(tensordict)

    def _transform_spec(self, spec: Any) -> Any:
        return unbounded_like(as_floats(spec.zero()))

    def _statistic(self, index: int) -> TensorDict:
        with self._locked():
            found = {key: self._moments(_on_host(sums))[index] for key, sums in self._sums.items()}
        return TensorDict({key: as_floats(value) for key, value in found.items()})

    @property
    def loc(self) -> TensorDict:
        """The means, by key."""
        return self._statistic(0)

    @property
    def scale(self) -> TensorDict:
        """The standard deviations, by key."""
        return self._statistic(1)

    def to_observation_norm(self) -> Transform:
        """Fixed normalization by the present statistics."""
        loc, scale = self.loc, self.scale
        parts = [
            ObservationNorm(loc[key], scale[key], [key], [target], standard_normal=True)
            for key, target in zip(self.in_keys, self.out_keys, strict=True)
            if key in self._sums
        ]
        return parts[0] if len(parts) == 1 else Compose(*parts)

    def get_extra_state(self) -> dict[Key, Tensor]:
        with self._locked():
            return {key: torch.tensor(_on_host(sums)) for key, sums in self._sums.items()}

    def _named_sums(self) -> dict[str, Tensor]:
        """The sums themselves, under TorchRL's names."""
        return {
            name: torch.from_numpy(self._sums_of(key, ())[row, ...])
            for key in self._sums
            for row, name in enumerate(_names_of_sums(key))
        }

    def set_extra_state(self, state: dict[Key, Tensor]) -> None:
        """Take what ``get_extra_state`` gave, or the sums under TorchRL's names."""
        state = dict(state)
        for key in self.in_keys:
            if state.keys() >= set(names := _names_of_sums(key)):
                state[key] = torch.stack(torch.broadcast_tensors(*[state.pop(name) for name in names]))
        with self._locked():
            for key, sums in state.items():
                self._sums_of(key, tuple(sums.shape[1:]))[...] = to_array(sums)

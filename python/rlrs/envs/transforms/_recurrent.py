"""Transforms for recurrent policies: their state in an environment, and their sequences in a buffer."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlrs._arguments import positive
from rlrs.data.replay_buffers._slice_priority import keep_slice_origin
from rlrs.data.replay_buffers._transforms import DRAWN
from rlrs.data.tensor_specs import Composite
from rlrs.envs._frames import Key, as_keys, moved, path, to_array, widen
from rlrs.envs._policies import device_of
from rlrs.envs._specs import leaf_specs
from rlrs.envs._transform import Transform
from rlrs.envs.transforms._arrays import reset_mask
from rlrs.envs.transforms._episodes import InitTracker
from rlrs.modules._recurrent import INIT, time_dim
from rlrs.modules._recurrent_mode import require_mode_followed, set_recurrent_mode
from rlrs.modules._recurrent_primers import primers_of

__all__ = ["BurnInTransform", "RandomCropTensorDict", "TensorDictPrimer"]


def _by_key(values: Mapping[Any, Any], prefix: tuple[str, ...] = ()) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    for name, value in values.items():
        key = (*prefix, *path(name))
        found |= _by_key(value, key) if isinstance(value, Mapping) else {unravel_key(key): value}
    return found


class TensorDictPrimer(Transform, arrays=True):
    """Adds entries to an environment, such as a policy's state, which each reset fills anew.

    A step keeps them as they are, unless the policy has written others under ``"next"``.

    Args:
        primers: Their specs by key, or a ``Composite``. They may be keyword arguments instead.
        random: Draw them from their specs.
        default_value: What fills them otherwise, by default 0: a number, a function that returns a tensor,
            or a dict of those with each key.
        reset_key: The environment's flag that resets them. It need not be given.
        expand_specs: In a batch of environments, True if the specs are those of one, and False if they have
            the batch's dimensions already. A ``Composite`` of the batch's shape needs neither.
        single_default_value: ``default_value`` is one function, ``default_value(reset=mask)``, which returns
            a TensorDict of all the entries, for the environments that start again.
        call_before_env_reset: Fill them first, so that the environment's own reset can read them.

    >>> from rlrs.data import Unbounded
    >>> from rlrs.envs import GymEnv
    >>> GymEnv("Pendulum-v1").append_transform(TensorDictPrimer(memory=Unbounded(2))).reset()["memory"]
    tensor([0., 0.])
    """

    def __init__(
        self,
        primers: Mapping[Key, Any] | Composite | None = None,
        random: bool | None = None,
        default_value: Any = None,
        reset_key: Key | None = None,
        expand_specs: bool | None = None,
        single_default_value: bool = False,
        call_before_env_reset: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        device = kwargs.pop("device", None)
        if primers is not None and kwargs:
            raise RuntimeError(
                f"Give the specs as primers or as keywords, but got both, with {list(kwargs)}."
            )
        if not isinstance(primers, Composite):
            specs = dict(kwargs if primers is None else primers)
            shape = specs.pop("shape", specs.pop("batch_size", None))
            primers = Composite(specs, shape=shape, device=device)
        if random and default_value is not None and (callable(default_value) or default_value != 0):
            raise ValueError("Give random=True or a default_value, not both.")
        keys = primers.keys(True, True)
        if isinstance(default_value, Mapping):
            default_value = _by_key(default_value)
            if set(default_value) != set(keys):
                raise ValueError(
                    f"default_value has the keys {list(default_value)}, but the specs have {keys}."
                )
        elif not (single_default_value and callable(default_value)):
            default_value = dict.fromkeys(keys, 0.0 if default_value is None else default_value)
        self.primers, self.random, self.expand_specs = primers, random, expand_specs
        self.default_value: Any = default_value
        self.reset_key = None if reset_key is None else unravel_key(reset_key)
        self.single_default_value, self.call_before_env_reset = single_default_value, call_before_env_reset

    @functools.cached_property
    def _specs(self) -> Composite:
        """The specs with the environment's batch size, on its device."""
        env, specs = self.parent, self.primers.clone()
        if env is None:
            return specs
        if specs.shape[: env.ndim] != env.batch_size:
            if self.expand_specs is None:
                raise RuntimeError(
                    f"The primers have the shape {list(specs.shape)}, but the environment has the batch size "
                    f"{list(env.batch_size)}. Pass expand_specs=True if they describe one environment, or "
                    "False if each has the batch's dimensions."
                )
            if self.expand_specs:
                specs = specs.expand(*env.batch_size, *specs.shape)
            else:
                specs.shape = env.batch_size
        if self.reset_key is not None:
            group = () if "_reset" in env.reset_keys else path(self.reset_key)[:-1]
            inside = all(path(key)[: len(group)] == group for key in specs.keys(True, True))
            if self.reset_key not in env.reset_keys or not inside:
                raise ValueError(
                    f"reset_key={self.reset_key!r} must be the one of {env.reset_keys} whose group holds "
                    f"{specs.keys(True, True)}: an entry is reset with its group."
                )
        return specs.to(env.device)

    @functools.cached_property
    def _leaves(self) -> dict[Key, Any]:
        return dict(self._specs.items(True, True))

    def _value(self, key: Key, spec: Any, leading: torch.Size) -> Tensor:
        if self.random:
            return spec.rand(leading)
        default, shape = self.default_value[key], leading + spec.shape
        if not callable(default) and not isinstance(default, Tensor):
            return torch.full(shape, default, dtype=spec.dtype, device=spec.device)
        value = torch.as_tensor(default() if callable(default) else default).to(spec.device, spec.dtype)
        if value.shape != shape[len(shape) - value.ndim :]:
            raise ValueError(
                f"The default of {key!r} has shape {list(value.shape)}, but its spec has {list(spec.shape)}."
            )
        return value.expand(shape).clone()

    def _all_at_once(self, given: Any, size: torch.Size) -> dict[Key, Tensor]:
        mask = reset_mask(given, self.parent)
        if mask is None or mask.all():
            made = self.default_value(reset=torch.ones(size, dtype=torch.bool))
            return {key: made[key] for key in self._leaves}
        values = self._specs.zero(size[: len(size) - self.parent.ndim])
        if mask.any():
            values[mask] = self.default_value(reset=mask).select(*self._leaves)
        return dict(values.items(True, True))

    def _fill(self, given: Any, data: Any) -> Any:
        if isinstance(data, dict):
            size = torch.Size()
            return data | {key: to_array(self._value(key, spec, size)) for key, spec in self._leaves.items()}
        if callable(self.default_value):
            values = self._all_at_once(given, data.batch_size)
        else:
            known = self._specs.ndim if self.parent is None else self.parent.ndim
            leading = data.batch_size[: max(data.ndim - known, 0)]
            values = {key: self._value(key, spec, leading) for key, spec in self._leaves.items()}
        for key, value in values.items():
            data.set(key, value)
        return data

    def _reset_env_preprocess(self, tensordict: Any) -> Any:
        if not self.call_before_env_reset:
            return tensordict
        if tensordict is None:
            tensordict = TensorDict(batch_size=self.parent.batch_size, device=self.parent.device)
        return self._fill(tensordict, tensordict)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        if self.call_before_env_reset:
            return self._step(tensordict, tensordict_reset)
        return self._fill(tensordict, tensordict_reset)

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        for key in self._leaves:
            if next_tensordict.get(key, None) is None:
                value = tensordict.get(key, None)
                if value is None:
                    raise self._missing_key_error(key, tensordict)
                next_tensordict[key] = value
        return next_tensordict

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Fill the entries, as a reset does."""
        return self._fill(None, tensordict)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for key, spec in self._leaves.items():
            observation_spec[key] = spec.clone()
        return observation_spec

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        input_spec = input_spec.clone()
        for key, spec in self._leaves.items():
            kind = "action" if key in input_spec["full_action_spec"] else "state"
            input_spec[f"full_{kind}_spec"][key] = spec.clone()
        return input_spec

    def _named_keys(self) -> list[Key]:
        return list(self._leaves)

    def _primed_keys(self) -> list[Key]:
        known = leaf_specs(self.parent, "observation", "action")
        return [key for key in self._leaves if key not in known]

    def _has_array_hooks(self) -> bool:
        # On frames, what the policy wrote under "next" is put in only after the transforms have run.
        parts = [] if self.container is None else self.container.transform._leaf_transforms()
        named = [
            key for part in parts if not isinstance(part, TensorDictPrimer) for key in part._named_keys()
        ]
        if self.call_before_env_reset or callable(self.default_value) or self._leaves.keys() & named:
            return False
        return super()._has_array_hooks() and not self._leaves.keys() & self.parent.action_keys

    def extra_repr(self) -> str:
        return f"keys={self.primers.keys(True, True)}"


def needs_transforms(policy: Any) -> bool:
    """Whether ``policy`` reads "is_init", or has a part that offers a primer."""
    return isinstance(policy, nn.Module) and (
        INIT in getattr(policy, "in_keys", ())
        or any(hasattr(part, "make_tensordict_primer") for part in policy.modules())
    )


def with_policy_transforms(env: Any, policy: Any) -> Any:
    """``env`` with the ``InitTracker`` and the primers that ``policy`` needs, where it lacks them."""
    if not needs_transforms(policy):
        return env
    known, primers = leaf_specs(env, "observation", "state"), list(primers_of(policy, strict=False))
    missing = [InitTracker()] if all(path(key)[-1] != INIT for key in known) else []
    for primer in primers:
        if not (
            isinstance(primer, TensorDictPrimer) and known.keys() >= set(primer.primers.keys(True, True))
        ):
            missing.append(primer)
    for transform in missing:
        env = env.append_transform(transform)
    return env


class _SequenceTransform(Transform):
    """Cuts sequences of stored steps, so it has no meaning in an environment."""

    def _call(self, next_tensordict: Any) -> Any:
        raise RuntimeError(
            f"{type(self).__name__} works on a replay buffer's batches, not in an environment."
        )

    def _as_slices(self, batch: TensorDictBase) -> TensorDictBase:
        """A flat batch that a slice sampler has just drawn, as ``[slices, time]``; any other as it is."""
        rows, runs = DRAWN.get() or (None, None)
        if batch.shape != (rows,) or runs is None:
            return batch
        if len(set(runs)) > 1:
            raise ValueError(
                f"{type(self).__name__} needs slices of one length, but got {sorted(set(runs))}. Give the "
                'sampler output_layout="batch_time", which pads them.'
            )
        return batch.reshape(len(runs), runs[0])


class BurnInTransform(_SequenceTransform):
    """Spends each sequence's first steps on bringing its stored state up to date, as R2D2 does.

    It returns the other steps, with the new state at the first of them. It takes ``[slices, time]``, or as a
    buffer's transform a flat batch of slices, and ``update_slice_priority`` takes what it returns.

    Args:
        modules: Those that lead from a step to the state, in order. They run in recurrent mode.
        burn_in: How many steps.
        out_keys: The states to replace; by default, all that the modules write under ``"next"``.
    """

    def __init__(self, modules: Any, burn_in: int, out_keys: Iterable[Key] | None = None) -> None:
        networks: list[Any] = (
            list(modules) if isinstance(modules, (list, tuple, nn.ModuleList)) else [modules]
        )
        for network in networks:
            if not isinstance(network, TensorDictModuleBase):
                raise ValueError(
                    f"BurnInTransform takes TensorDict modules, but got {type(network).__name__}."
                )
        if out_keys is None:
            out_keys = [key for each in networks for key in each.out_keys if path(key)[0] == "next"]
        states = [unravel_key(key[1:]) if path(key)[0] == "next" else key for key in as_keys(out_keys)]
        if not states:
            raise ValueError('These modules write no state under "next", so there is nothing to burn in.')
        in_keys = [key for each in networks for key in each.in_keys]
        super().__init__(list(dict.fromkeys(in_keys)), list(dict.fromkeys(states)))
        # No submodules: a buffer would put them in evaluation mode, and in its checkpoints.
        self._networks: tuple[Any, ...] = tuple(networks)
        self.burn_in = burn_in and positive("burn_in", burn_in)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self.burn_in:
            return tensordict
        batch = self._as_slices(tensordict)
        time = time_dim(batch)
        if batch.ndim < 2 or batch.shape[time] <= self.burn_in:
            raise ValueError(
                f"BurnInTransform needs [slices, time] with more than {self.burn_in} steps, but the batch "
                f'size is {list(batch.shape)}. Give the SliceSampler output_layout="batch_time".'
            )
        before = (slice(None),) * time
        early, kept = batch[(*before, slice(self.burn_in))], batch[(*before, slice(self.burn_in, None))]
        with torch.no_grad(), set_recurrent_mode(True):
            for network in self._networks:
                require_mode_followed(network.modules())
                device = device_of(network)
                early = network(early if device is None else moved(early, device))
        first, flags = (*before, 0), kept.get(INIT, None)
        for key in self.out_keys:
            state = early["next", key][(*before, -1)]
            stored = kept.get(key, None)
            if stored is None:
                shape = (*state.shape[:time], kept.shape[time], *state.shape[time:])
                stored = state.new_zeros(shape, device=kept.device)
            stored, state = stored.clone(), state.to(stored.device)
            if flags is not None:  # An episode that starts just there remembers nothing of the one before.
                state = torch.where(widen(flags[first].bool(), state.ndim), stored[first], state)
            stored[first] = state
            kept.set(key, stored)
        return keep_slice_origin(batch, kept)

    def extra_repr(self) -> str:
        return f"burn_in={self.burn_in}, out_keys={self.out_keys}"


class RandomCropTensorDict(_SequenceTransform):
    """Keeps a window of each sequence, at a random place of its own.

    Args:
        sub_seq_len: The steps in a window.
        sample_dim: The batch dimension that is time.
        mask_key: An entry that is false on the padding at a sequence's end, which no window then reaches.

    >>> RandomCropTensorDict(3)(TensorDict(step=torch.arange(10).expand(2, 10), batch_size=[2, 10])).shape
    torch.Size([2, 3])
    """

    def __init__(self, sub_seq_len: int, sample_dim: int = -1, mask_key: Key | None = None) -> None:
        super().__init__()
        self.sub_seq_len = positive("sub_seq_len", sub_seq_len)
        self.sample_dim, self.mask_key = sample_dim, mask_key

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch, length = self._as_slices(tensordict), self.sub_seq_len
        if not -batch.ndim <= self.sample_dim < batch.ndim:
            raise RuntimeError(
                f"The batch size is {list(batch.shape)}, which has no dimension {self.sample_dim}."
            )
        dim = self.sample_dim % batch.ndim
        mask = None if self.mask_key is None else batch.get(self.mask_key, None)
        if mask is None:
            shortest = batch.shape[dim]
            steps = torch.full(
                (*batch.shape[:dim], 1, *batch.shape[dim + 1 :]), shortest, device=batch.device
            )
        elif mask.numel() != batch.numel():
            raise ValueError(
                f"{self.mask_key!r} has shape {list(mask.shape)}, but the batch has {list(batch.shape)}."
            )
        else:
            steps = mask.reshape(batch.shape).bool().sum(dim, keepdim=True)
            shortest = int(steps.min())
        if shortest < length:
            raise RuntimeError(f"A sequence has only {shortest} steps, fewer than sub_seq_len={length}.")
        first = torch.randint(2**62, steps.shape, device=steps.device) % (steps - length + 1)
        offsets = torch.arange(length, device=first.device).view(length, *[1] * (batch.ndim - 1 - dim))
        return keep_slice_origin(batch, batch.gather(dim, first + offsets))

"""What the estimator modules share: their keys, their options and their calls of the value network."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import composite_lp_aggregate, dispatch, set_skip_existing
from tensordict.utils import NestedKey, expand_right, unravel_key
from torch import Tensor

from rlrs._arguments import require_defaults
from rlrs._transfer import beside
from rlrs.modules._base import ScheduledModule
from rlrs.modules._recurrent import INIT
from rlrs.modules._recurrent_mode import set_recurrent_mode
from rlrs.objectives._memory import Memory, memory_of
from rlrs.objectives.batches import lookup

from ._checks import check_discount
from ._equations import trace_ends
from ._networks import held_out, network_inputs, shifted_values


def entry(tensordict: TensorDictBase, key: NestedKey) -> Any:
    """``tensordict[key]``, with an error that says how to rename the key."""
    value = lookup(tensordict, key)
    if value is None:
        raise KeyError(
            f"The value estimator needs the entry {key!r}, but the batch has only "
            f"{sorted(tensordict.keys(True, True), key=str)}. Add it, or name another with set_keys."
        )
    return value


def promoted(*tensors: Tensor) -> list[Tensor]:
    """The tensors in their common dtype: under autocast a network's values are narrower than the rewards."""
    dtype = tensors[0].dtype
    for tensor in tensors[1:]:
        if tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]


def standardized(values: Tensor, min_std: float, valid: Tensor | None = None) -> Tensor:
    """``values`` with mean 0 and standard deviation 1, taken over the ``valid`` ones. One alone gives 0."""
    if valid is None:
        centred = values - values.mean()
        return centred / values.std().clamp_min(min_std) if values.numel() > 1 else centred
    count = valid.sum()
    centred = torch.where(valid, values - torch.where(valid, values, 0).sum() / count.clamp_min(1), 0)
    return centred / (centred.square().sum() / (count - 1).clamp_min(1)).clamp_min(min_std**2).sqrt()


class ValueEstimatorBase(ScheduledModule):
    """Base of the estimators: a module that writes ``advantage`` and ``value_target`` into a batch.

    Args:
        value_network: writes the value key from its ``in_keys``. It is no submodule, and gets no gradient.
            With None, the batch must hold the value key, at its root and under ``next``.
        shifted: run the network once, on consecutive steps, instead of on the steps and on their ``next``.
        differentiable: let gradients flow from the outputs to the rewards and the network's inputs.
        skip_existing: whether values that the batch already holds are kept. None follows
            ``tensordict.nn.set_skip_existing``.
        device: where the estimator's constants are made.
        value_chunk_size, num_chunks: run the network on chunks of this size, or on this many, cut along the
            batch dimension ``value_chunk_dim``. ``num_chunk`` is another name of ``num_chunks``.
        deactivate_vmap, shifted_budget: no effect. The network never runs under ``vmap``, and ``shifted``
            always makes room for every final observation.
    """

    @dataclasses.dataclass
    class _AcceptedKeys:
        advantage: NestedKey = "advantage"
        value_target: NestedKey = "value_target"
        value: NestedKey = "state_value"
        reward: NestedKey = "reward"
        done: NestedKey = "done"
        terminated: NestedKey = "terminated"
        steps_to_next_obs: NestedKey = "steps_to_next_obs"
        sample_log_prob: NestedKey = dataclasses.field(
            default_factory=lambda: (
                "sample_log_prob" if composite_lp_aggregate(nowarn=True) else "action_log_prob"
            )
        )

    default_keys: Any = _AcceptedKeys
    value_network: Any
    gamma: Tensor
    time_dim: int | None = None
    # What ``check_discount`` last compared, and the gamma that it last warned of.
    _compared: Any = None
    _warned_of: float | None = None

    def __init__(
        self,
        *,
        value_network: Any,
        shifted: bool = False,
        differentiable: bool = False,
        skip_existing: bool | None = None,
        advantage_key: NestedKey | None = None,
        value_target_key: NestedKey | None = None,
        value_key: NestedKey | None = None,
        device: torch.device | str | None = None,
        deactivate_vmap: bool = False,
        value_chunk_size: int | None = None,
        num_chunks: int | None = None,
        num_chunk: int | None = None,
        value_chunk_dim: int = 0,
        shifted_budget: int = 1,
        group_key: NestedKey | None = None,
    ) -> None:
        super().__init__()
        require_defaults(type(self).__name__, group_key=(group_key, None))
        moved = {"advantage": advantage_key, "value_target": value_target_key, "value": value_key}
        for name, key in moved.items():
            if key is not None:
                raise NotImplementedError(f"{name}_key is not accepted here. Call set_keys({name}={key!r}).")
        if not isinstance(shifted, bool):
            raise ValueError(f"shifted must be True or False, but got {shifted!r}.")
        chunking = {"value_chunk_size": value_chunk_size, "num_chunks": num_chunks, "num_chunk": num_chunk}
        for name, count in {**chunking, "shifted_budget": shifted_budget}.items():
            if count is not None and (not isinstance(count, int) or count < 1):
                raise ValueError(f"{name} must be a positive integer, but got {count!r}.")
        if sum(count is not None for count in chunking.values()) > 1:
            raise ValueError(f"Give only one of {', '.join(chunking)}.")
        # Past nn.Module's __setattr__: the network belongs to its loss, and so do its parameters.
        self.__dict__["value_network"] = value_network
        self.shifted = shifted
        self.differentiable = differentiable
        self.skip_existing = skip_existing
        self.value_chunk_size = value_chunk_size
        self.num_chunks = num_chunks or num_chunk
        self.value_chunk_dim = value_chunk_dim
        self.tensor_keys = self.default_keys()
        self._device = device

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Spell out ``**options`` in the subclass's signature, for ``help`` and for configuration tools."""
        super().__init_subclass__(**kwargs)
        init = cls.__dict__.get("__init__")
        if init is None:
            return
        own = dict(inspect.signature(init).parameters)
        if "options" in own and own.pop("options").kind is inspect.Parameter.VAR_KEYWORD:
            shared = inspect.signature(ValueEstimatorBase.__init__).parameters
            init.__signature__ = inspect.Signature(
                [*own.values(), *(p for p in shared.values() if p.name not in own)]
            )

    def set_keys(self, **kwargs: NestedKey) -> None:
        """Rename entries, as in ``set_keys(reward=("agents", "reward"))``; ``tensor_keys`` lists them."""
        accepted = [field.name for field in dataclasses.fields(self.tensor_keys)]
        for name, key in kwargs.items():
            if name not in accepted:
                raise KeyError(f"{name} is not a key of {type(self).__name__}. Its keys are {accepted}.")
            if not isinstance(key, (str, tuple, list)):
                raise ValueError(f"The key {name} must be a string or a tuple of strings, but got {key!r}.")
            kwargs[name] = [unravel_key(part) for part in key] if isinstance(key, list) else unravel_key(key)
        written = getattr(self.value_network, "out_keys", None)
        if "value" in kwargs and written is not None and kwargs["value"] not in written:
            raise KeyError(
                f"The value key {kwargs['value']!r} is not among the network's out_keys, {written}."
            )
        self.tensor_keys = dataclasses.replace(self.tensor_keys, **kwargs)

    @property
    def in_keys(self) -> list[NestedKey]:
        return self._in_keys()

    def _in_keys(self) -> list[NestedKey]:
        """A method, because ``torch.compile`` cannot follow a property through ``super()``."""
        keys = self.tensor_keys
        read = list(getattr(self.value_network, "in_keys", [keys.value]))
        return read + [unravel_key(("next", key)) for key in (keys.reward, keys.done, keys.terminated, *read)]

    @property
    def out_keys(self) -> list[NestedKey]:
        return [self.tensor_keys.advantage, self.tensor_keys.value_target]

    advantage_key = property(lambda self: self.tensor_keys.advantage)
    value_target_key = property(lambda self: self.tensor_keys.value_target)
    value_key = property(lambda self: self.tensor_keys.value)
    reward_key = property(lambda self: self.tensor_keys.reward)
    done_key = property(lambda self: self.tensor_keys.done)
    terminated_key = property(lambda self: self.tensor_keys.terminated)
    steps_to_next_obs_key = property(lambda self: self.tensor_keys.steps_to_next_obs)
    sample_log_prob_key = property(lambda self: self.tensor_keys.sample_log_prob)

    @dispatch
    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
    ) -> TensorDictBase:
        """Write the advantage, the value target and the network's values into ``tensordict``, and return it.

        ``params`` replace the network's parameters, and ``target_params`` do so for the next values.
        """
        dim = self._time_dim(tensordict, time_dim)
        with torch.set_grad_enabled(self.differentiable):
            value, next_value = self._values(tensordict, params, target_params, dim)
            advantage, target = self._estimate(tensordict, value, next_value, dim)
        tensordict.set(self.tensor_keys.advantage, advantage)
        tensordict.set(self.tensor_keys.value_target, target)
        return tensordict

    def value_estimate(self, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Tensor:
        """The value target alone."""
        raise NotImplementedError(f"{type(self).__name__} does not define value_estimate.")

    def _estimate(
        self, tensordict: TensorDictBase, value: Tensor, next_value: Tensor, dim: int
    ) -> tuple[Tensor, Tensor]:
        """The advantage and the value target."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward.")

    def _add_constant(self, name: str, value: float | Tensor) -> None:
        constant = torch.as_tensor(value, device=self._device)
        self.register_buffer(name, constant if constant.is_floating_point() else constant.float())

    def _constant(self, name: str, reward: Tensor) -> Tensor:
        constant = getattr(self, name)
        # One number on the CPU is passed to any device's kernel by value, which costs no transfer.
        return constant if constant.is_cpu and constant.ndim == 0 else beside(constant, reward)

    def _discount(self, tensordict: TensorDictBase, reward: Tensor) -> Tensor:
        gamma = self._constant("gamma", reward)
        steps = lookup(tensordict, self.tensor_keys.steps_to_next_obs)
        if steps is None:
            return gamma
        check_discount(self)
        if steps.numel() == reward.numel():
            return gamma ** steps.reshape(reward.shape)
        return gamma ** expand_right(steps, reward.shape)

    def _flags(self, tensordict: TensorDictBase) -> tuple[Tensor, Tensor]:
        """``done`` and ``terminated``."""
        done = entry(tensordict, ("next", self.tensor_keys.done))
        terminated = lookup(tensordict, ("next", self.tensor_keys.terminated))
        return done, done if terminated is None else terminated

    def _time_dim(self, tensordict: TensorDictBase, time_dim: int | None) -> int:
        """The call's ``time_dim``, else the module's, else the dimension named "time", else the last."""
        rank = tensordict.batch_dims
        if time_dim is None:
            time_dim = self.time_dim
        if time_dim is None:
            names = tensordict.names
            time_dim = names.index("time") if "time" in names else -1
        if not -rank <= time_dim < rank:
            raise RuntimeError(
                f"{type(self).__name__} needs time along batch dimension {time_dim}, but the batch size is "
                f"{list(tensordict.batch_size)}. Set the TensorDict's batch_size, or pass time_dim."
            )
        return time_dim % rank

    @set_recurrent_mode(True)
    def _values(
        self, tensordict: TensorDictBase, params: Any, target_params: Any, dim: int
    ) -> tuple[Tensor, Tensor]:
        """The values of the steps and of their ``next`` entries, which are also written to the batch."""
        key = self.tensor_keys.value
        if self.value_network is None:
            return entry(tensordict, key), entry(tensordict, ("next", key))
        if self.shifted and target_params is not None and target_params is not params:
            raise ValueError("shifted=True runs the network once, so it cannot use separate target_params.")
        if params is not None:
            params = params.detach()
        now, following = network_inputs(
            tensordict, entry(tensordict, "next"), self.value_network.in_keys, key
        )
        memory = memory_of(self.value_network, tensordict, dim)
        next_params = params if target_params is None else target_params
        if memory is not None and (memory.computed or not self.shifted):
            value, next_value, history = self._recurrent_values(
                memory, now, following, params, next_params, dim
            )
            memory.store_if_lacking(history)
            if self.shifted:
                apart = trace_ends(self._apart(tensordict, dim) | memory.ends(), dim)
                next_value = torch.where(expand_right(apart, value.shape), next_value, value.roll(-1, dim))
        elif self.shifted:
            if following.get(key, None) is None and key not in self.value_network.in_keys:
                now = now.exclude(key)
            apart = self._apart(tensordict, dim)
            value, next_value = shifted_values(
                lambda data: self._run(data, params), now, following, apart, dim
            )
        else:
            value, next_value = self._run(now, params), self._run(following, next_params)
        if self.shifted:
            tensordict.set("shifted_valid", torch.ones_like(apart))
        tensordict.set(key, value)
        tensordict.set(("next", key), next_value)
        return value, next_value.detach()

    def _recurrent_values(
        self, memory: Memory, now: Any, following: Any, params: Any, next_params: Any, dim: int
    ) -> tuple[Tensor, Tensor, TensorDictBase]:
        """The values, the next values, and the steps with the states that ``params`` gave."""
        if self.shifted:  # The batch need not have every input under "next".
            following = now.copy().exclude(self.tensor_keys.value).update(following)
        if memory.computed and self._chunks(now)[0].shape[dim] < now.shape[dim]:
            raise ValueError(
                "Chunks along time would cut a recurrent network's memory. Give the batch as [rows, time], "
                "and cut the rows with value_chunk_dim."
            )
        states = [("next", key) for key in memory.computed]
        history = target_history = now.copy()
        value = memory.remember(lambda data: self._run(data, params, states), history)
        if next_params is not params and states:
            target_history = now.copy()
            memory.remember(lambda data: self._run(data, next_params, states), target_history)
        next_value = memory.at_next(lambda data: self._run(data, next_params), following, target_history)
        return value, next_value, history

    def _next_values(self, tensordict: TensorDictBase, params: Any, time_dim: int | None) -> Tensor:
        """The network's values of the ``next`` entry alone."""
        network, following = self.value_network, entry(tensordict, "next").copy()
        if INIT not in getattr(network, "in_keys", ()):
            with set_recurrent_mode(True):
                return entry(self._call(following, params), self.tensor_keys.value)
        dim = self._time_dim(tensordict, time_dim)
        memory, now = Memory(network, tensordict, dim), tensordict.select(*network.in_keys, strict=False)
        return self._recurrent_values(memory, now, following, params, params, dim)[1]

    def _apart(self, tensordict: TensorDictBase, dim: int) -> Tensor:
        """The steps whose next value counts, and is not the value of the following step."""
        done, terminated = self._trace_flags(tensordict, dim)
        masks = [done & ~terminated]
        steps = tensordict.get(self.tensor_keys.steps_to_next_obs, None)
        if steps is not None:
            masks.append(steps != 1)
        rank = tensordict.batch_dims
        return torch.cat([mask.unsqueeze(-1).flatten(rank) for mask in masks], -1).any(-1)

    def _trace_flags(self, tensordict: TensorDictBase, dim: int) -> tuple[Tensor, Tensor]:
        """``done`` and ``terminated`` as the recurrence is to see them: no trace runs on into padding."""
        done, terminated = self._flags(tensordict)
        if not isinstance(self.tensor_keys.done, str):
            # An agent's trace also ends where the whole environment's episode, or a slice, does.
            whole = lookup(tensordict, ("next", "done"))
            if whole is not None and whole.ndim < done.ndim and whole.numel() == tensordict.numel():
                done = done | expand_right(whole.bool().reshape(tensordict.batch_size), done.shape)
        real = tensordict.get(("collector", "mask"), None)
        if real is None:
            return done, terminated
        if real.numel() == tensordict.numel():
            real = real.reshape(tensordict.batch_size)
        return done | expand_right(~real.bool().roll(-1, dim), done.shape), terminated

    def _chunks(self, inputs: TensorDictBase) -> Sequence[TensorDictBase]:
        dim = self.value_chunk_dim
        if self.value_chunk_size is not None:
            return inputs.split(self.value_chunk_size, dim)
        if self.num_chunks is not None:
            return inputs.split(max(1, -(-inputs.shape[dim] // self.num_chunks)), dim)
        return [inputs]

    def _run(self, inputs: TensorDictBase, params: Any, kept: Sequence[NestedKey] = ()) -> Tensor:
        """The network's values, under the module's ``skip_existing`` and chunking.

        Its outputs at the keys ``kept`` are left in ``inputs``.
        """
        if self.skip_existing is None:
            outputs = [self._call(chunk, params) for chunk in self._chunks(inputs)]
        else:
            with set_skip_existing(self.skip_existing):
                outputs = [self._call(chunk, params) for chunk in self._chunks(inputs)]

        def joined(key: NestedKey) -> Tensor:
            parts = [entry(each, key) for each in outputs]
            return parts[0] if len(parts) == 1 else torch.cat(parts, self.value_chunk_dim % inputs.batch_dims)

        for key in kept:
            inputs.set(key, joined(key))
        return joined(self.tensor_keys.value)

    def _call(self, inputs: TensorDictBase, params: Any) -> TensorDictBase:
        network = self.value_network
        if params is None:
            with held_out(network, inputs):
                return network(inputs)
        with params.to_module(network, preserve_module_state=False):
            return network(inputs)

"""What every batch of environments does, wherever its members are."""

from __future__ import annotations

import abc
import functools
import operator
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs._arguments import positive, require_defaults
from rlrs._transfer import CPU
from rlrs.data.tensor_specs import MultiOneHot, OneHot
from rlrs.data.tensor_specs._base import stack as stack_specs
from rlrs.envs._casts import cast, holds_indices, shaped
from rlrs.envs._frames import Frame, Key, is_host, moved, stack
from rlrs.envs._masks import Path, stack_masks
from rlrs.envs._members import Description
from rlrs.envs._shared_memory import Block, Layout
from rlrs.envs._specs import leaf_specs
from rlrs.envs._steppable import ArrayEnv
from rlrs.envs.common import MOST_ENVIRONMENTS, EnvBase
from rlrs.envs.env_creator import one_each

# A method's arguments, for each of the members that it is called on.
Calls = dict[int, tuple[Any, ...]]


def _unshared_observations(outputs: list[Any]) -> set[Key]:
    """The keys, in an output spec, of the observations that only some of the members have."""
    each = [set(spec.select("full_observation_spec").keys(True)) for spec in outputs]
    return set.union(*each) - set.intersection(*each)


def _attribute(name: str, sent: bool, env: Any) -> tuple[str, Any]:
    if not hasattr(env, name):
        return "missing", None
    value = getattr(env, name)
    if callable(value):
        return "method", None
    try:
        return "value", cloudpickle.dumps(value) if sent else value
    except Exception as error:
        return "unsendable", repr(error)


def _fitted(key: Key, value: np.ndarray, column: np.ndarray, spec: Any, batch: Any) -> np.ndarray:
    """An input of another shape or dtype than its column, read as a single environment would read it."""
    if isinstance(spec, OneHot) and column.shape[:-1] == batch and holds_indices(key, value, batch, spec.n):
        return value[..., None] == np.arange(spec.n)
    value = shaped(key, value, column.shape)
    if isinstance(spec, (OneHot, MultiOneHot)):
        parts = np.split(value, np.cumsum(getattr(spec, "nvec", ()), dtype=int)[:-1], -1)
        return np.concatenate([part.argmax(-1)[..., None] == np.arange(part.shape[-1]) for part in parts], -1)
    return cast(key, value, column.dtype)


class Batch(ArrayEnv, EnvBase, arrays=True):
    """The arguments and the logic of both batches. A subclass only says how a member's method is called."""

    _MOST_WORKERS = MOST_ENVIRONMENTS
    # Whether the simulators have action masks. None until they have been reset, and asked.
    _has_masks: bool | None = None
    # Whether the members are in other processes.
    _is_remote = False
    # Whether ``close`` has ended the members, and not a failure.
    _may_restart = False

    def __init__(
        self,
        num_workers: int,
        create_env_fn: Any,
        *,
        create_env_kwargs: Any = None,
        pin_memory: bool = False,
        share_individual_td: bool | None = None,
        shared_memory: bool = True,
        memmap: bool = False,
        policy_proof: Any = None,
        device: Any = None,
        allow_step_when_done: bool = False,
        num_threads: int | None = None,
        num_sub_threads: int = 1,
        serial_for_single: bool = False,
        non_blocking: bool = False,
        mp_start_method: str | None = None,
        use_buffers: bool | None = None,
        metadata_from_workers: bool = False,
        consolidate: bool = True,
        daemon: bool = False,
        shutdown_timeout: float = 10.0,
    ) -> None:
        require_defaults(
            type(self).__name__,
            pin_memory=(pin_memory, False),
            share_individual_td=(share_individual_td, None),
            shared_memory=(shared_memory, True),
            memmap=(memmap, False),
            policy_proof=(policy_proof, None),
            allow_step_when_done=(allow_step_when_done, False),
            non_blocking=(non_blocking, False),
            consolidate=(consolidate, True),
        )
        num_workers = positive("num_workers", num_workers, self._MOST_WORKERS)
        super().__init__()
        self.num_workers = num_workers
        self._makers = one_each("create_env_fn", create_env_fn, num_workers)
        self._maker_kwargs = one_each("create_env_kwargs", create_env_kwargs, num_workers)
        self._options: dict[str, Any] = {
            "num_sub_threads": num_sub_threads,
            "mp_start_method": mp_start_method,
            "use_buffers": use_buffers,
            "daemon": daemon,
            "shutdown_timeout": shutdown_timeout,
        }
        if num_threads is not None:
            torch.set_num_threads(num_threads)
        self._open(device)

    def _open(self, device: Any) -> None:
        self.is_closed = self._may_restart = False
        try:
            self._start()
            self._adopt(self._on_all("describe"), device, self._options["use_buffers"])
        except BaseException:
            self._stop(0.0)
            raise

    def start(self) -> None:
        """Make new environments, if the batch has been closed. It starts by itself when it is made."""
        if self.is_closed:
            self._open(self.device)

    def _restart_if_closed(self) -> None:
        if self._may_restart:
            warnings.warn(
                f"This {type(self).__name__} was closed, so it makes new environments, without the seeds and "
                "statistics of the old.",
                stacklevel=1,
            )
            self.start()

    @property
    def _single_task(self) -> bool:
        """Whether all the environments are made alike."""
        return all(each is made[0] for made in (self._makers, self._maker_kwargs) for each in made)

    def __getitem__(self, index: Any) -> Batch:
        """A batch of some of these same environments. Closing it leaves them running."""
        indices = np.arange(self.num_workers)[index.cpu().numpy() if torch.is_tensor(index) else index]
        indices = indices.ravel().tolist()
        if not indices or len(set(indices)) < len(indices):
            raise IndexError(f"Choose at least one environment, and none twice, but got {indices}.")
        return _Selection(self, indices)

    @abc.abstractmethod
    def _start(self) -> None: ...

    @abc.abstractmethod
    def _stop(self, grace: float) -> None: ...

    def _attach(self, layout: Layout) -> Block:
        """Give each member its row of a new block. Only a batch that uses buffers needs it, or ``_tick``."""
        raise NotImplementedError

    @abc.abstractmethod
    def _on(self, method: str, calls: Calls) -> list[Any]: ...

    def _tick(self) -> None:
        raise NotImplementedError

    def _on_all(self, method: str, *args: Any) -> list[Any]:
        return self._on(method, dict.fromkeys(range(self.num_workers), args))

    def _each(self, function: Callable[[Any], Any]) -> list[Any]:
        """``function(env)`` for each environment, in its own process."""
        return self._on_all("apply", function)

    def _check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError(f"This {type(self).__name__} is closed. Call start(), or make a new one.")

    def _adopt(self, described: list[Description], device: Any, use_buffers: bool | None) -> None:
        first = described[0]
        self.batch_size = (self.num_workers, *first.output_spec.shape)
        devices = {each.device for each in described}
        # The one device that the members are on, if they are.
        self._common_device = first.device if len(devices) == 1 else None
        if len(devices) > 1 and device is None and not all(map(is_host, devices)):
            raise ValueError(
                f"The environments are on {sorted(map(str, devices))}. Pass device=, for where the batch is."
            )
        common = device if len(devices) > 1 else None
        self.input_spec = stack_specs([each.input_spec.to(common) for each in described])
        outputs = [each.output_spec.to(common) for each in described]
        unshared = _unshared_observations(outputs)
        self.output_spec = stack_specs([spec.exclude(*unshared) for spec in outputs])
        self._allow_done_after_reset = any(each.allows_done_after_reset for each in described)
        self._primed = first.primed_keys
        has_layout = not unshared and all(each.has_layout for each in described)
        if use_buffers and not has_layout:
            raise ValueError("use_buffers=True needs specs that describe every entry as an array on the CPU.")
        self._columns: Frame = {}
        if has_layout and use_buffers is not False:
            layout = Layout.of({key: spec.zero().numpy() for key, spec in leaf_specs(self).items()})
            self._use_columns(layout.view(self._attach(layout).lease()))
        self.device = first.device if device is None else device

    def _use_columns(self, columns: Frame) -> None:
        inputs = leaf_specs(self, "action", "state").items()
        self._inputs = [(key, columns[key], spec) for key, spec in inputs]
        self._outputs = [item for item in columns.items() if item[0] not in self.action_keys]
        self._columns = columns

    def _fits_arrays(self) -> bool:
        return bool(self._columns)

    def _latest_masks(self) -> dict[Path, Any] | None:
        if self._has_masks is False:
            return {}
        each = self._each(operator.methodcaller("_latest_masks"))
        if any(masks is None for masks in each):
            return None
        self._has_masks = self._has_masks or any(each)
        return stack_masks(each)

    def _primed_keys(self) -> list[Key]:
        return self._primed

    def _ask_simulators(self, function: Callable[[Any], Any]) -> Any:
        return self._each(operator.methodcaller("_ask_simulators", function))

    def _step_arrays(self, now: Frame) -> Frame:
        for key, column, spec in self._inputs:
            value = now.get(key)
            if value is not None:
                fits = value.shape == column.shape and value.dtype == column.dtype
                column[...] = value if fits else _fitted(key, value, column, spec, self.batch_size)
        running = now.get("_step")
        if running is None:
            self._tick()
        else:
            self._on("step_some", {i: (part,) for i, part in self._selected(running)})
        return {key: column.copy() for key, column in self._outputs}

    def _selected(self, mask: np.ndarray) -> Iterable[tuple[int, np.ndarray]]:
        return ((i, mask[i, ...]) for i in range(self.num_workers) if mask[i].any())

    def _reset_arrays(self, mask: np.ndarray | None, **kwargs: Any) -> Frame:
        self._restart_if_closed()
        if mask is None:
            self._on_all("reset", None, kwargs)
        else:
            self._on("reset", {i: (None if part.all() else part, kwargs) for i, part in self._selected(mask)})
        return {key: column.copy() for key, column in self._outputs if key not in self.reward_keys}

    def _stacked(self, method: str, calls: Calls) -> TensorDictBase:
        parts = self._on(method, calls)
        if self.device is None:
            return stack(parts, 0)
        if len({part.device for part in parts}) > 1:
            parts = [moved(part, self.device) for part in parts]
        return moved(stack(parts, 0), self.device)

    def _parts(self, tensordict: TensorDictBase) -> list[TensorDictBase]:
        """Each member's input. For members on the host or in workers, all of them leave a device together."""
        if not is_host(self.device) and (self._is_remote or is_host(self._common_device)):
            tensordict = moved(tensordict, CPU)
        return [part.clone() for part in tensordict]

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._columns:
            return super()._step(tensordict)
        return self._stacked(
            "step_tensordict", {i: (part,) for i, part in enumerate(self._parts(tensordict))}
        )

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        if self._columns:
            return super()._reset(tensordict, **kwargs)
        self._restart_if_closed()
        parts = [None] * self.num_workers if tensordict is None else self._parts(tensordict)
        return self._stacked("reset_tensordict", {i: (part, kwargs) for i, part in enumerate(parts)})

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed the first environment with ``seed``, and each other with what the one before returns."""
        self._restart_if_closed()
        for index in range(self.num_workers):
            (seed,) = self._on("apply", {index: (operator.methodcaller("set_seed", seed, static_seed),)})
        return seed

    def _set_seed(self, seed: int | None) -> None:
        self.set_seed(seed)

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """Each environment's, under "worker0" and so on."""
        destination = OrderedDict() if destination is None else destination
        for index, state in enumerate(self._each(operator.methodcaller("state_dict"))):
            if state:
                destination[f"{prefix}worker{index}"] = state
        return destination

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        states = {index: state_dict.get(f"{prefix}worker{index}") for index in range(self.num_workers)}
        if not any(states.values()):  # The state of a single environment goes to all.
            own = {
                key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
            }
            states = dict.fromkeys(states, own)
        load = functools.partial(operator.methodcaller, "load_state_dict")
        self._on("apply", {index: (load(state),) for index, state in states.items() if state})

    def __getattr__(self, name: str) -> Any:
        """A list of the environments' attributes; for a method, a function that calls it on each."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in ("set_info_dict_reader", "auto_register_info_dict"):
                raise AttributeError(
                    f"The specs of a batch are fixed. Call {name} where each environment is made."
                ) from None
            if name.startswith("_") or "_columns" not in self.__dict__ or self.is_closed:
                raise
            sent = self._is_remote
            found = self._each(functools.partial(_attribute, name, sent))
            if any(kind == "missing" for kind, _ in found):
                raise
        if found[0][0] == "method":
            return lambda *args, **kwargs: self._each(operator.methodcaller(name, *args, **kwargs))
        for kind, reason in found:
            if kind == "unsendable":
                raise AttributeError(f"{name!r} cannot be pickled, so it stays in its worker: {reason}.")
        return [cloudpickle.loads(value) if sent else value for _, value in found]

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            self._stop(self._options["shutdown_timeout"])
            self._may_restart = True

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts environments of its own.
        make = functools.partial(
            type(self), create_env_kwargs=self._maker_kwargs, device=self.device, **self._options
        )
        return make, (self.num_workers, self._makers)


class _Selection(Batch):
    """Some of a batch's members. Whole TensorDicts pass, since their rows of its arrays are not adjacent."""

    def __init__(self, whole: Batch, indices: list[int]) -> None:
        self.__dict__.update(_whole=whole, _indices=indices, _is_remote=whole._is_remote)
        makers, kwargs = ([each[i] for i in indices] for each in (whole._makers, whole._maker_kwargs))
        super().__init__(
            len(indices), makers, create_env_kwargs=kwargs, device=whole.device, use_buffers=False
        )

    def _start(self) -> None:
        self._whole._check_open()

    def _stop(self, grace: float) -> None:
        self.is_closed = True

    def _on(self, method: str, calls: Calls) -> list[Any]:
        self._check_open()
        return self._whole._on(method, {self._indices[index]: args for index, args in calls.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._whole, self._indices)

"""One environment of a batch. It is the same object whether it is in a worker or in this process."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs.data.tensor_specs import Composite
from rlrs.envs._casts import cast, wrong_shape
from rlrs.envs._frames import Frame, any_flag_set, is_host, leaves, moved, to_frame, to_tensordict
from rlrs.envs._shared_memory import Block, Layout
from rlrs.envs._specs import home_of, leaf_specs
from rlrs.envs._steppable import fits_numpy
from rlrs.envs.env_creator import make_env


class Description(NamedTuple):
    input_spec: Composite
    output_spec: Composite
    device: torch.device | None
    allows_done_after_reset: bool
    # Whether the specs describe every value as an array, which can then be kept in a common buffer.
    has_layout: bool
    primed_keys: list[Any]


class Member:
    """Reads its actions from its row of the batch's arrays, and writes its outputs there."""

    def __init__(self, maker: Any, kwargs: dict[str, Any] | None) -> None:
        self.env: Any = make_env(maker, kwargs)
        self._last: TensorDictBase | None = None

    def describe(self) -> Description:
        env = self.env
        has_layout = (
            bool(env.observation_keys and env.action_keys)
            and env.reset_keys == ["_reset"]
            and all(map(fits_numpy, leaf_specs(env).values()))
            and not any(
                isinstance(group, Composite) and group.shape != env.batch_size
                for group in env.specs.values(True)
            )
        )
        return Description(
            env._lasting_input_spec(),
            env.output_spec,
            env.device,
            env._allow_done_after_reset,
            has_layout,
            env._primed_keys(),
        )

    def attach(self, block: Block, layout: Layout, index: int) -> None:
        env = self.env
        self._row = {key: column[index, ...] for key, column in layout.view(block.lease()).items()}
        self._inputs = {key: self._row[key] for key in (*env.action_keys, *env.state_keys)}
        self._has_arrays = env._has_arrays()

    def _write(self, frame: Frame) -> None:
        row = self._row
        for key, value in frame.items():
            cell = row[key]
            cell[...] = value if value.dtype == cell.dtype else cast(key, value, cell.dtype)

    def _write_tensordict(self, tensordict: TensorDictBase, needed: list[Any]) -> None:
        unknown = [key for key in leaves(tensordict) if key not in self._row]
        if unknown:
            warnings.warn(
                f"{unknown} have no specs, so a batch of environments drops them. Add their specs, or pass "
                "use_buffers=False.",
                stacklevel=1,
            )
        frame = to_frame(tensordict, self._row)
        for key in needed:
            if key not in frame:
                raise KeyError(
                    f"The specs have {key!r}, but {type(self.env).__name__} did not return it. For entries "
                    "that only some steps have, pass use_buffers=False."
                )
        for key, value in frame.items():
            if value.shape != self._row[key].shape:
                raise ValueError(wrong_shape(key, value.shape, self._row[key].shape))
        self._write(frame)

    def _tensordict(self) -> TensorDictBase:
        env = self.env
        frame = {key: value.copy() for key, value in self._row.items() if key not in env.reward_keys}
        return to_tensordict(frame, env.batch_size, env.device)

    def tick(self) -> None:
        """Take one step."""
        env = self.env
        if self._has_arrays:
            self._write(env._step_arrays(self._inputs))
        else:
            after = env.step(self._tensordict()).get("next")
            self._write_tensordict(after, env.observation_keys + env.reward_keys)

    def step_some(self, running: np.ndarray) -> None:
        """Take one step of a member that is a batch itself, and has ended in some of its environments."""
        self._inputs["_step"] = self._row["_step"] = running
        try:
            self.tick()
        finally:
            del self._inputs["_step"], self._row["_step"]

    def reset(self, mask: np.ndarray | None, kwargs: dict[str, Any]) -> None:
        env = self.env
        if self._has_arrays:
            self._write(env._reset_arrays(mask, **kwargs))
            return
        for key in env._absent_at_reset():
            self._row[key][... if mask is None else mask] = 0
        if mask is None:
            self._write_tensordict(env.reset(**kwargs), [])
        else:
            given = self._tensordict().set("_reset", torch.from_numpy(mask)[..., None])
            self._write_tensordict(env.reset(given, select_reset_only=True, **kwargs), [])

    def _at_home(self, tensordict: TensorDictBase) -> TensorDictBase:
        home = home_of(self.env)
        return tensordict if is_host(home) and is_host(tensordict.device) else moved(tensordict, home)

    def step_tensordict(self, tensordict: TensorDictBase) -> TensorDictBase | None:
        running = tensordict.get("_step", None)
        if running is None or running.any():
            self._last = self.env.step(self._at_home(tensordict)).get("next")
        return self._last

    def reset_tensordict(self, tensordict: TensorDictBase | None, kwargs: dict[str, Any]) -> TensorDictBase:
        env = self.env
        mask = None if tensordict is None else any_flag_set(tensordict, env.reset_keys)
        if self._last is None and hasattr(self, "_row"):  # It may have been running through its row.
            self._last = self._tensordict()
        if mask is None or mask.any() or self._last is None:
            self._last = env._reset_as_part(
                None if tensordict is None else self._at_home(tensordict), **kwargs
            )
        return self._last.exclude(*env.reward_keys)

    def apply(self, function: Callable[[Any], Any]) -> Any:
        return function(self.env)

    def close(self) -> None:
        self.env.close()

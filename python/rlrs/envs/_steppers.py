"""The two loops that run a policy in an environment: one on arrays, one on TensorDicts.

They give the same steps. Both reset an ended episode just before the step that follows it, so a run that
stops at an episode's end leaves the environment there.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rlrs.envs._captured_policy import CapturedPolicy, other_entries
from rlrs.envs._casts import cast
from rlrs.envs._frames import (
    FALSE,
    Frame,
    Key,
    choose,
    is_dense,
    leaves,
    path,
    stack,
    to_array,
    to_tensor,
    with_own_tensors,
)
from rlrs.envs._groups import blank, flatten, unflatten, write
from rlrs.envs._limits import check_batch_fits
from rlrs.envs._policies import Policy, RandomActions, with_initial_state

if TYPE_CHECKING:
    from rlrs.envs.common import EnvBase

__all__: list[str] = []

# Gives the memory for one entry of a batch, from its key, shape and dtype.
Allocator = Callable[[Key, tuple[int, ...], np.dtype], np.ndarray]

# A rollout that may stop early is allocated in pieces of this many steps.
_PIECE = 1024
# An entry of this many bytes is quicker to copy while it is in the cache than with its whole column later.
_COPIED_AT_ONCE = 4096
_SHAPE = operator.attrgetter("shape")


def allocate_fresh(key: Key, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.empty(shape, dtype)


def _as_tensors(entries: dict[Key, Any]) -> dict[Key, Any]:
    return {key: to_tensor(value) if type(value) is np.ndarray else value for key, value in entries.items()}


class ArrayStepper:
    """Steps an environment that has arrays, writing each value straight into its column of the batch."""

    def __init__(self, env: EnvBase, start: TensorDictBase) -> None:
        self._env: Any = env
        self._actions, self._rewards = env.action_keys, env.reward_keys
        known = env._leaf_specs("observation", "state", "done")
        self._states = set(env.state_keys)
        found = flatten(start)
        self._now: Frame = {key: to_array(value) for key, value in found.items() if key in known}
        # Whatever else the root holds, such as the policy's earlier outputs. A replay leaves arrays.
        self._carried = {key: value for key, value in found.items() if key not in known}
        for key in self._actions:
            self._carried.pop(key, None)
        # The keys of a step's other entries, if the last step's were all carried under their own keys.
        self._carried_as_is: Any = None

    def is_stale(self) -> bool:
        """Whether the environment has been given other specs or transforms since the start."""
        return self._env.action_keys is not self._actions

    @property
    def current(self) -> TensorDictBase:
        tensors = {key: to_tensor(value) for key, value in self._now.items()}
        return unflatten({**_as_tensors(self._carried), **tensors}, self._env.batch_size, self._env.device)

    def _act(self, policy: Policy, now: Frame) -> dict[Key, Any]:
        """Put the policy's actions in ``now``; return the step's entries that are not in frames."""
        others = policy.replay(self._carried, now) if type(policy) is CapturedPolicy else None
        replayed = others is not None
        if others is None:
            others = self._call(policy, now)
        for key in self._actions:
            action = others.get(key)
            if type(action) is np.ndarray:
                now[key] = others.pop(key)
                continue
            if not isinstance(action, torch.Tensor):
                raise KeyError(f"The policy wrote no tensor at {key!r}. It wrote {list(others)}.")
            try:
                now[key] = action.numpy()
                del others[key]
            except (RuntimeError, TypeError):  # It has a gradient, or a dtype that NumPy lacks.
                now[key] = to_array(action)
        if others:
            self._carry(others, now)
            if not replayed:  # The policy may change them in place at a later step.
                return {key: with_own_tensors(value) for key, value in others.items()}
        return others

    def _call(self, policy: Policy, now: Frame) -> dict[Key, Any]:
        observed = {}
        for key, value in now.items():
            if not value.flags.writeable:
                value = now[key] = value.copy()  # What the policy writes in place is part of the step.
            observed[key] = torch.from_numpy(value)
        step = self._env.batch_size, self._env.device, _as_tensors(self._carried), observed
        return policy.other_entries(*step) if type(policy) is CapturedPolicy else other_entries(policy, *step)

    def _carry(self, others: dict[Key, Any], now: Frame) -> None:
        if others.keys() == self._carried_as_is:
            self._carried = others
            return
        carried = self._carried = {}
        state = {}
        for key, value in others.items():
            if type(key) is tuple and key[0] == "next":
                state[key[1] if len(key) == 2 else key[1:]] = value
            elif key not in now:
                carried[key] = value
            elif key in self._states:
                now[key] = value if type(value) is np.ndarray else to_array(value)
        carried.update(state)
        self._carried_as_is = others.keys() if not state and len(carried) == len(others) else None

    def _columns(
        self, frame: Frame, prefix: tuple[str, ...], steps: int, allocate: Allocator, batch: Frame
    ) -> list[tuple[Key, np.ndarray, np.dtype]]:
        """Add a column to ``batch`` for each entry of ``frame``. Return views that have time first."""
        size = self._env.batch_size
        ndim, views = len(size), []
        for key, value in frame.items():
            if value.shape[:ndim] != size:
                raise RuntimeError(
                    f"{key!r} has shape {list(value.shape)}, but the batch size is {list(size)}."
                )
            name = (*prefix, *path(key)) if prefix else key
            column = batch[name] = allocate(name, (*size, steps, *value.shape[ndim:]), value.dtype)
            if value.dtype == bool:
                column[...] = False  # So that FALSE need not be written.
            if ndim:
                column = column.transpose(ndim, *range(ndim), *range(ndim + 1, column.ndim))
            views.append((key, column, value.dtype))
        return views

    def run(
        self, policy: Policy, steps: int, *, stop_at_done: bool = False, allocate: Allocator = allocate_fresh
    ) -> TensorDictBase:
        """The next ``steps`` steps, with time as the last batch dimension."""
        if not stop_at_done or steps <= _PIECE:
            return self._run(policy, steps, stop_at_done, allocate)
        pieces = []
        for start in range(0, steps, _PIECE):
            pieces.append(self._run(policy, min(_PIECE, steps - start), True, allocate))
            if self._now["done"].any():
                break
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)

    def _run(self, policy: Policy, steps: int, stop_at_done: bool, allocate: Allocator) -> TensorDictBase:
        env, now = self._env, self._now
        step, used_up = env._step_arrays, [*self._actions, *self._rewards]
        random = None
        if isinstance(policy, RandomActions):
            keys = [*now, *self._carried]
            if not any(masks.exist(keys) for masks in (policy.masks, env._action_masks()) if masks):
                random = policy.items(steps)
        if type(policy) is CapturedPolicy:
            policy.begin()
        batch: Frame = {}
        others = []
        ended = 1 in now["done"].tobytes()
        # Root entries that no policy sees repeat the previous step's "next", except in these steps.
        starts: list[tuple[int, Frame]] = []
        try:
            for t in range(steps):
                if ended:
                    now = env._reset_ended(now)
                if random is None:
                    others.append(self._act(policy, now))
                else:
                    now.update(next(random))
                after = step(now)
                if not t:
                    check_batch_fits(steps, sum(each.nbytes for each in (*now.values(), *after.values())))
                    roots = self._columns(now, (), steps, allocate, batch)
                    nexts = self._columns(after, ("next",), steps, allocate, batch)
                    repeats = set() if random is None else after.keys() - used_up
                    repeats = {key for key in repeats if after[key].nbytes < _COPIED_AT_ONCE}
                    shifted = [each for each in roots if each[0] in repeats]
                    roots = [each for each in roots if each[0] not in repeats]
                if shifted and (ended or not t):
                    starts.append((t, now.copy()))
                for key, column, dtype in roots:
                    if (value := now[key]) is not FALSE:
                        column[t] = value if value.dtype is dtype else cast(key, value, dtype)
                for key, column, dtype in nexts:
                    if (value := after[key]) is not FALSE:
                        column[t] = value if value.dtype is dtype else cast(key, value, dtype)
                now.update(after)
                for key in used_up:
                    del now[key]
                ended = (value := now["done"]) is not FALSE and 1 in value.tobytes()
                if ended and stop_at_done:
                    break
        finally:
            self._now = {key: value for key, value in now.items() if key not in used_up}
        following = {key: column for key, column, _ in nexts}
        for key, column, dtype in shifted:
            value = following[key][:t]
            column[1 : t + 1] = value if value.dtype == dtype else cast(key, value, dtype)
            for start, frame in starts:
                value = frame[key]
                column[start] = value if value.dtype is dtype else cast(key, value, dtype)
        if random is not None and isinstance(policy, RandomActions):
            self._carry({**self._carried, **policy.zeros}, now)
            others = [{**self._carried, **policy.zeros}] * (t + 1)
        return self._finish(batch, others, t + 1, steps)

    def _finish(self, batch: Frame, others: list[dict[Key, Any]], taken: int, steps: int) -> TensorDictBase:
        size = self._env.batch_size
        if taken < steps:
            index = (*[slice(None)] * len(size), slice(taken))
            batch = {key: column[index].copy() for key, column in batch.items()}
        tensors: dict[Key, Any] = {key: torch.from_numpy(column) for key, column in batch.items()}
        ragged: dict[Key, list[Any]] = {}
        for key in {key: None for row in others for key in row}:
            if key in tensors and path(key)[0] == "next":
                continue  # What the environment returned has precedence.
            values: list[Any] = [row.get(key) for row in others]
            if set(map(type, values)) == {np.ndarray} and len(set(map(_SHAPE, values))) == 1:
                column = np.array(values)
                tensors[key] = torch.from_numpy(np.moveaxis(column, 0, len(size)).copy() if size else column)
                continue
            values = [to_tensor(each) if type(each) is np.ndarray else each for each in values]
            if any(value is None for value in values):
                # Where the policy wrote nothing, the step holds the environment's value, if there is one.
                absent = (
                    tensors[key].unbind(len(size))
                    if key in tensors
                    else [blank(next(value for value in values if value is not None))] * taken
                )
                values = [absent[t] if value is None else value for t, value in enumerate(values)]
            if len(set(map(_SHAPE, values))) == 1:
                tensors[key] = torch.stack(values, len(size))
            else:
                ragged[key] = values
                tensors.pop(key, None)
        whole = unflatten(tensors, torch.Size((*size, taken)), self._env.device, stacked=True)
        if not ragged:
            return whole
        rows = enumerate(whole.unbind(-1))
        return stack(
            [write(row, {key: each[t] for key, each in ragged.items()}) for t, row in rows], len(size)
        )


class TensorDictStepper:
    """Steps any environment through its public methods."""

    def __init__(self, env: EnvBase, start: TensorDictBase) -> None:
        self._env = env
        # An environment may hand out its own state and go on changing it, so all that it returns is cloned.
        self.current = start.clone()
        self._first, self._actions = True, env.action_keys

    is_stale = ArrayStepper.is_stale

    def _step(self, policy: Policy, now: TensorDictBase) -> TensorDictBase:
        now = policy(now)
        if self._first and type(now) is TensorDict:
            found = flatten(now)
            write(now, with_initial_state(found, found))
        self._first = False
        step = self._env.step(now)
        step.set("next", step.get("next").clone())
        self.current = self._env.step_mdp(step)
        return with_own_tensors(step)  # The policy may change its inputs, or its last outputs, in place.

    def run(
        self,
        policy: Policy,
        steps: int,
        *,
        stop_at_done: bool = False,
        allocate: Allocator = allocate_fresh,
        callback: Callable[[Any, TensorDictBase], Any] | None = None,
    ) -> TensorDictBase:
        """The next ``steps`` steps, with time as the last batch dimension."""
        env, rows = self._env, []
        ended = env.any_done(self.current)
        for t in range(steps):
            rows.append(self._step(policy, env.maybe_reset(self.current).clone() if ended else self.current))
            if not (t or stop_at_done):
                check_batch_fits(
                    steps,
                    sum(each.nbytes for each in leaves(rows[0]).values() if is_dense(each) and each.is_cpu),
                )
            ended = env.any_done(self.current)
            if ended and stop_at_done:
                break
            if callback is not None and t < steps - 1:
                callback(env, self.current if stop_at_done else rows[-1])
        return stack(rows, rows[0].ndim)

    def run_until_all_done(
        self, policy: Policy, steps: int, callback: Callable[[Any, TensorDictBase], Any] | None
    ) -> TensorDictBase:
        """Steps until every environment has ended. One that ends early repeats its last step."""
        env = self._env
        rows: list[TensorDictBase] = []
        running = torch.ones(self.current.batch_size, dtype=torch.bool, device=self.current.device)
        for t in range(steps):
            row = self._step(policy, self.current).exclude("_step")
            rows.append(row if running.all() else choose(running, row, rows[-1]))
            running = running & ~env._episode_ends(self.current).to(running.device)
            if not running.any():
                break
            if not running.all():
                self.current.set("_step", running)
            if callback is not None and t < steps - 1:
                callback(env, self.current)
        return stack(rows, rows[0].ndim)


def make_stepper(env: EnvBase, start: TensorDictBase) -> ArrayStepper | TensorDictStepper:
    if env._has_arrays() and type(start) is TensorDict:
        return ArrayStepper(env, start)
    return TensorDictStepper(env, start)

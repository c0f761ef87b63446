"""The loop that runs a policy in an environment, for rollouts and collectors alike.

``Stepper`` has the loop, and takes each step through the environment's public methods. ``ArrayStepper`` takes
the same steps on frames, and ``DeviceStepper`` with the fewest waits for a device. An ended episode is reset
just before the step that follows it, so a run that stops at an episode's end leaves the environment there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from rlrs.envs._captured_policy import CapturedPolicy, other_entries
from rlrs.envs._columns import Allocator, Columns, allocate_fresh, check_batch_fits
from rlrs.envs._frames import (
    Frame,
    Key,
    choose,
    is_dense,
    is_host,
    leaves,
    path,
    sibling,
    stack,
    to_array,
    to_tensor,
    with_own_tensors,
)
from rlrs.envs._groups import blank, describes_group, flatten, unflatten, write
from rlrs.envs._overrides import overrides
from rlrs.envs._policies import Policy, RandomActions
from rlrs.envs._policy_state import check_primed, forgotten, state_in
from rlrs.envs._specs import home_of, leaf_specs
from rlrs.envs._steppable import ENDED_AT_RESET, Steppable, episode_ends
from rlrs.modules._recurrent_mode import set_recurrent_mode


def _initial_state(step: dict[Key, Any]) -> dict[Key, Any]:
    """Zeros for the state that a policy wrote under ``"next"`` and did not find at the root."""
    state = state_in(step)
    return {key: torch.zeros_like(each) for key, each in state.items() if is_dense(each) and key not in step}


def _host_bytes(step: TensorDictBase) -> int:
    if isinstance(step, LazyStackedTensorDict):  # Its entries may be ragged.
        return sum(map(_host_bytes, step.tensordicts))
    return sum(each.nbytes for each in leaves(step).values() if is_dense(each) and each.is_cpu)


class Stepper:
    """Runs ``env`` from ``start``, what a reset returned. Each run goes on where the last one stopped."""

    def __init__(self, env: Steppable, start: TensorDictBase) -> None:
        self._env: Any = env
        self._actions = env.action_keys
        self._start_from(start)

    @set_recurrent_mode(False)
    def run(
        self,
        policy: Policy,
        steps: int,
        *,
        stop_at_done: bool = False,
        allocate: Allocator = allocate_fresh,
        callback: Callable[[Any, TensorDictBase], Any] | None = None,
    ) -> TensorDictBase:
        """The next ``steps`` steps, with time as the last batch dimension. Frames take no ``callback``."""
        batch, ended = self._begin(policy, steps, stop_at_done, allocate)
        for t in range(steps):
            if ended:
                self._restart()
            ended = self._step(policy, batch, t)
            if ended and stop_at_done:
                break
            if callback is not None and t < steps - 1:
                callback(self._env, self.current if stop_at_done else batch[-1])
        return self._finish(policy, batch, t + 1)

    def is_stale(self) -> bool:
        """Whether the environment has been given other specs or transforms since the start."""
        return self._env.action_keys is not self._actions

    @property
    def current(self) -> TensorDictBase:
        """The input of the following step."""
        return self._now

    def _start_from(self, start: TensorDictBase) -> None:
        # An environment may hand out its own state and go on changing it, so all that it returns is cloned.
        self._now, self._is_first = start.clone(), True

    def _begin(self, policy: Policy, steps: int, stop_at_done: bool, allocate: Allocator) -> tuple[Any, bool]:
        """What gathers the steps, and whether an episode has ended before the first."""
        self._must_fit = 0 if stop_at_done else steps
        self._env_resets = not stop_at_done and overrides(self._env, Steppable, "step_and_maybe_reset")
        return [], self._has_ended()

    def _has_ended(self) -> bool:
        return self._env.any_done(self._now)

    def _restart(self) -> None:
        """Reset the environments whose episodes have ended."""
        self._now = self._env.maybe_reset(self._now).clone()

    def _take(self, policy: Policy) -> TensorDictBase:
        now = policy(self._now)
        if self._is_first and type(now) is TensorDict:
            write(now, _initial_state(flatten(now)))
        self._is_first = False
        if self._env_resets:
            step, following = self._env.step_and_maybe_reset(now)
            self._now = following.clone()
        else:
            step = self._env.step(now)
            step.set("next", step.get("next").clone())
            self._now = self._env.step_mdp(step)
        return with_own_tensors(step)  # The policy may change its inputs, or its last outputs, in place.

    def _step(self, policy: Policy, batch: Any, t: int) -> bool:
        """Add step ``t`` to ``batch``, and say whether it ends an episode."""
        batch.append(self._take(policy))
        if not t and self._must_fit:
            check_batch_fits(self._must_fit, _host_bytes(batch[0]))
        return self._has_ended()

    def _finish(self, policy: Policy, batch: Any, taken: int) -> TensorDictBase:
        return stack(batch, batch[0].ndim)


class AllDoneStepper(Stepper):
    """Ends when every environment has. One that ends early repeats its last step."""

    def _begin(self, policy: Policy, steps: int, stop_at_done: bool, allocate: Allocator) -> tuple[Any, bool]:
        self._running = torch.ones(self._now.batch_size, dtype=torch.bool, device=home_of(self._env))
        return super()._begin(policy, steps, stop_at_done, allocate)[0], False

    def _step(self, policy: Policy, batch: Any, t: int) -> bool:
        row, running = self._take(policy).exclude("_step"), self._running
        batch.append(row if running.all() else choose(running, row, batch[-1]))
        running = self._running = running & ~episode_ends(self._env, self._now).to(running.device)
        if not running.all():
            self._now.set("_step", running)
        return not running.any()


class DeviceStepper(Stepper):
    """Reads one number from the device at each step; or none, if the environment ``resets_by_mask``."""

    #: What it does without calling them.
    REPLACED = ("any_done", "maybe_reset", "reset", "step_and_maybe_reset")

    def _start_from(self, start: TensorDictBase) -> None:
        super()._start_from(start)
        # Whether a reset is due, if that is known; and whether one has returned an episode that had ended.
        self._is_due: bool | None = None if self._env._allow_done_after_reset else False
        self._spoiled: torch.Tensor | None = None

    def _begin(self, policy: Policy, steps: int, stop_at_done: bool, allocate: Allocator) -> tuple[Any, bool]:
        self._always_resets = not stop_at_done and self._env.resets_by_mask
        return super()._begin(policy, steps, stop_at_done, allocate)

    def _has_ended(self) -> bool:
        if self._is_due is None:
            self._is_due = self._always_resets or self._read(episode_ends(self._env, self._now).any())
        return self._is_due

    def _read(self, flag: torch.Tensor) -> bool:
        spoiled, self._spoiled = self._spoiled, None
        code = int(flag if spoiled is None else flag + 2 * spoiled)
        if code > 1:
            raise RuntimeError(ENDED_AT_RESET)
        return bool(code)

    def _restart(self) -> None:
        env = self._env
        marked = env._with_reset_flags(self._now)
        self._now = env._start_episodes(marked, False, {"select_reset_only": True}, checks=False).clone()
        if not env._allow_done_after_reset:
            ended = episode_ends(env, self._now).any()
            self._spoiled = ended if self._spoiled is None else self._spoiled | ended

    def _take(self, policy: Policy) -> TensorDictBase:
        self._is_due = None
        return super()._take(policy)

    def _finish(self, policy: Policy, batch: Any, taken: int) -> TensorDictBase:
        if self._spoiled is not None:
            self._read(self._spoiled)
        return super()._finish(policy, batch, taken)


def _as_tensors(entries: dict[Key, Any]) -> dict[Key, Any]:
    return {key: to_tensor(value) if type(value) is np.ndarray else value for key, value in entries.items()}


class ArrayStepper(Stepper):
    """Steps an environment that has arrays, writing each value straight into its column of the batch."""

    def _start_from(self, start: TensorDictBase) -> None:
        env, found = self._env, flatten(start)
        known = leaf_specs(env, "observation", "state", "done")
        self._states, self._used_up = set(env.state_keys), [*self._actions, *env.reward_keys]
        self._step_arrays = env._step_arrays
        self._now = {key: to_array(value) for key, value in found.items() if key in known}
        # Whatever else the root holds, such as the policy's earlier outputs. A replay leaves arrays.
        self._carried = {key: value for key, value in found.items() if key not in known}
        for key in self._actions:
            self._carried.pop(key, None)
        # The keys of a step's other entries, if the last step's were all carried under their own keys.
        self._carried_as_is: Any = None
        self._remembered, self._primed = env._policy_state(), set(env._primed_keys())
        # What the policy has just written for the following step, at primed keys.
        self._passed_on: Frame = {}

    @property
    def current(self) -> TensorDictBase:
        tensors = {key: to_tensor(value) for key, value in self._now.items()}
        return unflatten({**_as_tensors(self._carried), **tensors}, self._env.batch_size, self._env.device)

    def _begin(self, policy: Policy, steps: int, stop_at_done: bool, allocate: Allocator) -> tuple[Any, bool]:
        self._random = None
        if type(policy) is CapturedPolicy:
            policy.begin()
        elif isinstance(policy, RandomActions):
            keys = [*self._now, *self._carried]
            if not any(masks.exist(keys) for masks in (policy.masks, self._env._action_masks()) if masks):
                self._random = policy.items(steps)
        used_up = None if self._random is None else self._used_up
        batch = Columns(self._env.batch_size, steps, stop_at_done, allocate, used_up)
        return batch, 1 in self._now["done"].tobytes()

    def _restart(self) -> None:
        if self._remembered:
            ended = self._now["done"].reshape(*self._env.batch_size, -1).any(-1)
            self._carried = {
                key: forgotten(value, ended) if key in self._remembered else value
                for key, value in self._carried.items()
            }
        self._now = self._env._reset_ended(self._now)

    def _step(self, policy: Policy, batch: Columns, t: int) -> bool:
        now = self._now
        if self._random is None:
            batch.others.append(self._act(policy, now))
        else:
            now |= next(self._random)
        after = self._step_arrays(now)
        if self._passed_on:
            after, self._passed_on = after | self._passed_on, {}
        ended = batch.write(t, now, after)
        now |= after
        for key in self._used_up:
            del now[key]
        return ended

    def _finish(self, policy: Any, batch: Columns, taken: int) -> TensorDictBase:
        if self._random is not None:
            self._carry({**self._carried, **policy.zeros}, {**self._now})
            batch.others = [{**self._carried, **policy.zeros}] * taken
        return batch.finish(taken, self._env.device)

    def _act(self, policy: Policy, now: Frame) -> dict[Key, Any]:
        """Put the policy's actions in ``now``; return the step's entries that are not in frames."""
        others = policy.replay(self._carried, now) if type(policy) is CapturedPolicy else None
        replayed = others is not None
        if others is None:
            others = self._call(policy, now)
        for key in self._actions:
            action = others.pop(key, None)
            if type(action) is np.ndarray:
                now[key] = action
                continue
            if not isinstance(action, torch.Tensor):
                raise KeyError(f"The policy wrote no tensor at {key!r}. It wrote {list(others)}.")
            try:
                now[key] = action.numpy()
            except (RuntimeError, TypeError):  # It has a gradient, or a dtype that NumPy lacks.
                now[key], others[key] = to_array(action), action
        if not others:
            return others
        if others.keys() == self._carried_as_is:
            self._carried = others
        else:
            self._carry(others, now)
        # A policy that has run may change them in place at a later step.
        return others if replayed else {key: with_own_tensors(value) for key, value in others.items()}

    def _call(self, policy: Policy, now: Frame) -> dict[Key, Any]:
        observed = {}
        for key, value in now.items():
            if not value.flags.writeable:
                value = now[key] = value.copy()  # What the policy writes in place is part of the step.
            observed[key] = torch.from_numpy(value)
        step = self._env.batch_size, self._env.device, _as_tensors(self._carried), observed
        return policy.other_entries(*step) if type(policy) is CapturedPolicy else other_entries(policy, *step)

    def _carry(self, others: dict[Key, Any], now: Frame) -> None:
        carried = self._carried = {}
        state = {}
        for key, value in others.items():
            if type(key) is tuple and key[0] == "next":
                state[key[1] if len(key) == 2 else key[1:]] = value
            elif key not in now:
                carried[key] = value
            elif key in self._states:
                now[key] = value if type(value) is np.ndarray else to_array(value)
        for key, value in state.items():
            if key in self._primed:
                self._passed_on[key] = value if type(value) is np.ndarray else to_array(value).copy()
                check_primed(key, value, now[key])
            elif key not in now:
                carried[key] = value
                if key not in others:  # The first step has no state yet, and must hold what the others do.
                    others[key] = np.zeros_like(value) if type(value) is np.ndarray else blank(value)
                if not describes_group(key):
                    self._remembered.add(key)
        self._carried_as_is = others.keys() if not state and len(carried) == len(others) else None


def make_stepper(env: Steppable, start: TensorDictBase) -> Stepper:
    """The quickest stepper that ``env`` allows."""
    # In frames, a primed state would lose its graph.
    if (
        env._has_arrays()
        and type(start) is TensorDict
        and not (torch.is_grad_enabled() and env._primed_keys())
    ):
        return ArrayStepper(env, start)
    is_plain = is_host(home_of(env)) or any(
        overrides(env, Steppable, name) for name in DeviceStepper.REPLACED
    )
    return (Stepper if is_plain else DeviceStepper)(env, start)


def truncate_last_step(steps: TensorDictBase, done_keys: list[Key]) -> None:
    keys = [key for key in done_keys if path(key)[-1] == "truncated"]
    if not keys:
        raise RuntimeError(
            'set_truncated=True needs a "truncated" entry in the done spec. Call env.add_truncated_keys().'
        )
    last = (*[slice(None)] * (steps.ndim - 1), -1)
    for key in keys:
        for name in ("truncated", "done"):
            full = ("next", *path(sibling(key, name)))
            flags = steps.get(full).clone()
            flags[last].fill_(True)
            steps.set(full, flags)

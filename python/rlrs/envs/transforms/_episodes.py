"""Transforms that keep count within an episode."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs._arguments import require_defaults
from rlrs.data.tensor_specs import Bounded, Composite, Unbounded
from rlrs.envs._frames import Key, as_keys, path, sibling, to_array, to_tensor, widen
from rlrs.envs._policies import RandomActions
from rlrs.envs._specs import leaf_specs
from rlrs.envs._time_order import flag, steps_before
from rlrs.envs._transform import Transform
from rlrs.envs.transforms._arrays import unbounded_like

_NOOP_TRIALS = 10
_MOST_NOOPS = 2**20


def _zeros_like(value: Any, dtype: str) -> Any:
    """Zeros of the kind and shape of ``value``. ``dtype`` is a name that NumPy and torch share."""
    if isinstance(value, np.ndarray):
        return np.zeros(value.shape, dtype)
    return torch.zeros_like(value, dtype=getattr(torch, dtype))


def _entry_for(data: Any, value: np.ndarray) -> Any:
    """``value`` as the kind of entry that ``data`` holds."""
    return value if isinstance(data, dict) else to_tensor(value)


class _EpisodeTransform(Transform):
    """Follows an environment's episodes, so it has no meaning on stored data."""

    def _entry(self, data: Any, key: Key) -> Any:
        value = data.get(key, None)
        if value is None:
            raise self._missing_key_error(key, data)
        return value

    def _env(self) -> Any:
        if self.parent is None:
            raise RuntimeError(f"{type(self).__name__} works only inside a TransformedEnv.")
        return self.parent

    @functools.cached_property
    def _done_keys(self) -> list[Key]:
        """The "done" key of each group that ends on its own: the root's, if it has one."""
        keys = self._env().reset_keys
        return [sibling(key, "done") for key in keys if len(path(key)) == len(path(keys[0]))]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError(f"{type(self).__name__} works only inside a TransformedEnv.")


class StepCounter(_EpisodeTransform, arrays=True):
    """Counts an episode's steps, and truncates it after ``max_steps``.

    Args:
        max_steps: The longest episode, or None for no limit.
        truncated_key: The flag to set at the limit.
        step_count_key: Where the count goes.
        update_done: Set ``"done"`` at the limit too, which ends the episode.
    """

    def __init__(
        self,
        max_steps: int | None = None,
        truncated_key: str = "truncated",
        step_count_key: str = "step_count",
        update_done: bool = True,
    ) -> None:
        if max_steps is not None and max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, or None, but got {max_steps}.")
        if not (isinstance(truncated_key, str) and isinstance(step_count_key, str)):
            raise ValueError('truncated_key and step_count_key must be strings: they are put beside "done".')
        super().__init__()
        self.max_steps, self.update_done = max_steps, update_done
        self.truncated_key, self.step_count_key = truncated_key, step_count_key

    @functools.cached_property
    def _counters(self) -> list[tuple[Key, Key, Key, list[Key]]]:
        """Each count's key, its "done" and "truncated" keys, and the other flags that its limit sets."""
        names = (self.truncated_key, "done") if self.update_done else (self.truncated_key,)
        counters = []
        for done in self._done_keys:
            group, truncated = path(done)[:-1], sibling(done, self.truncated_key)
            inside = [key for key in self.parent.done_keys if path(key)[: len(group)] == group]
            flags = [key for key in inside if path(key)[-1] in names and key != truncated]
            counters.append((sibling(done, self.step_count_key), done, truncated, flags))
        return counters

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        for count, done, truncated, _ in self._counters:
            tensordict_reset[count] = _zeros_like(tensordict_reset[done], "int64")
            if self.max_steps is not None and tensordict_reset.get(truncated, None) is None:
                tensordict_reset[truncated] = _zeros_like(tensordict_reset[done], "bool")
        return tensordict_reset

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        for key, _, truncated, flags in self._counters:
            before, limit = self._entry(tensordict, key), self.max_steps
            # Python counts, and sees that most steps are below the limit, sooner than array operations do.
            if type(before) is np.ndarray and before.shape == (1,):
                largest = before.item() + 1
                count = next_tensordict[key] = np.array((largest,), np.int64)
            else:
                count = next_tensordict[key] = before + 1
                largest = max(count.ravel().tolist()) if type(count) is np.ndarray else limit
            already = next_tensordict.get(truncated, None)
            if limit is None or (already is not None and largest < limit):
                continue
            over = count >= limit
            next_tensordict[truncated] = over if already is None else over | already
            for name in flags:
                value = next_tensordict[name]
                next_tensordict[name] = value | widen(over, value.ndim)
        return next_tensordict

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for count, done, _, _ in self._counters:
            like = self.parent.full_done_spec[done]
            observation_spec[count] = Bounded(0, 2**63 - 1, like.shape, like.device, torch.int64)
        return observation_spec

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return self.transform_observation_spec(state_spec)

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        for _, done, truncated, _ in self._counters if self.max_steps is not None else ():
            done_spec[truncated] = done_spec[done].clone()
        return done_spec

    def extra_repr(self) -> str:
        return f"max_steps={self.max_steps}"


class InitTracker(_EpisodeTransform, arrays=True):
    """Adds a flag, ``init_key``, that is true on an episode's first step."""

    def __init__(self, init_key: str = "is_init") -> None:
        if not isinstance(init_key, str):
            raise ValueError('init_key must be a string: it is put beside "done".')
        super().__init__()
        self.init_key = init_key

    def _call(self, next_tensordict: Any) -> Any:
        for done in self._done_keys:
            next_tensordict[sibling(done, self.init_key)] = _zeros_like(next_tensordict[done], "bool")
        return next_tensordict

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        for done in self._done_keys:
            tensordict_reset[sibling(done, self.init_key)] = ~_zeros_like(tensordict_reset[done], "bool")
        return tensordict_reset

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for done in self._done_keys:
            observation_spec[sibling(done, self.init_key)] = self.parent.full_done_spec[done].clone()
        return observation_spec


class RewardSum(_EpisodeTransform, arrays=True):
    """Adds the episode's return so far.

    Args:
        in_keys: The rewards; by default, all.
        out_keys: Where the sums go; by default "episode_reward" for "reward", and so on.
        reset_keys: For each reward, the environment's reset key of a group that holds it. They are only
            checked, since a sum starts again wherever the environment does.
        reward_spec: Not implemented.
    """

    _reset_keys: Any = ()

    def __init__(
        self, in_keys: Any = None, out_keys: Any = None, reset_keys: Any = None, *, reward_spec: bool = False
    ) -> None:
        require_defaults("RewardSum", reward_spec=(reward_spec, False))
        super().__init__(in_keys, [] if out_keys is None else out_keys)
        self._reset_keys = as_keys(reset_keys)

    @functools.cached_property
    def _pairs(self) -> list[tuple[Key, Key]]:
        rewards = self.in_keys or (["reward"] if self.parent is None else self.parent.reward_keys)
        sums = self.out_keys or [sibling(key, f"episode_{path(key)[-1]}") for key in rewards]
        if len(sums) != len(rewards):
            raise ValueError(f"RewardSum needs one output key for each of {rewards}, but got {sums}.")
        return list(zip(rewards, sums, strict=True))

    @functools.cached_property
    def _zeros(self) -> dict[Key, torch.Tensor]:
        specs = leaf_specs(self._env(), "observation", "reward")
        for reward, _ in self._pairs:
            if reward not in specs:
                raise self._missing_key_error(reward, specs)
        self._check_reset_keys([reward for reward, _ in self._pairs])
        return {total: specs[reward].zero() for reward, total in self._pairs}

    def _check_reset_keys(self, rewards: list[Key]) -> None:
        given, known = self._reset_keys, self.parent.reset_keys
        fits = len(given) == len(rewards) and all(
            key in known and path(reward)[: len(path(key)) - 1] == path(key)[:-1]
            for key, reward in zip(given, rewards, strict=True)
        )
        if given and not fits:
            raise ValueError(
                f"RewardSum needs, for each of {rewards}, one of the reset keys {known} whose group holds "
                f"it, but got reset_keys={given}. Leave them out to follow the environment's."
            )

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        for total, zeros in self._zeros.items():
            if isinstance(tensordict_reset, dict):
                tensordict_reset[total] = zeros.numpy().copy()
            else:
                leading = tensordict_reset.batch_size[: tensordict_reset.ndim - self.parent.ndim]
                tensordict_reset[total] = zeros.new_zeros(leading + zeros.shape)
        return tensordict_reset

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        for reward, total in self._pairs:
            before = tensordict.get(total, None)
            if before is None:
                self._check_returns(total)
            next_tensordict[total] = self._entry(next_tensordict, reward) + (0 if before is None else before)
        return next_tensordict

    def _check_returns(self, total: Key) -> None:
        """A step without a reset starts from zero, but a sum that never comes back would do so always."""
        if self.container is not None and total not in self.container.full_observation_spec:
            raise KeyError(
                f"RewardSum reads {total!r} back at each step, but a later transform removes it. "
                "Keep it, with create_copy=True or del_keys=False, or choose its name with out_keys."
            )

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The running sum over the dimension named "time", which starts again with each episode."""
        if "time" not in tensordict.names:
            raise ValueError(
                f'RewardSum needs a dimension named "time", but the names are {tensordict.names}.'
            )
        time, last = tensordict.names.index("time"), tensordict.ndim - 1
        steps = tensordict.transpose(time, last)
        remedy = "Sum the rewards in the environment; or"
        age = steps_before(steps, flag(steps, ("next", "done")), "RewardSum", remedy)
        for reward, total in self._pairs:
            sums, lag = steps[reward].clone(), 1
            sums = sums if sums.is_floating_point() else sums.long()
            # Each round doubles the number of steps that a sum covers.
            while lag < age.shape[-1]:
                reaches = widen(age >= lag, sums.ndim).to(sums.device)
                sums, lag = torch.where(reaches, sums + sums.roll(lag, last), sums), 2 * lag
            tensordict[total] = sums.transpose(time, last)
        return tensordict

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return observation_spec.update({total: unbounded_like(zeros) for total, zeros in self._zeros.items()})

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return self.transform_observation_spec(state_spec)


class NoopResetEnv(_EpisodeTransform, arrays=True):
    """Takes random actions after each reset, so that episodes start in different states.

    Args:
        noops: How many.
        random: Draw the number from 0 to ``noops - 1`` instead.
    """

    def __init__(self, noops: int = 30, random: bool = True) -> None:
        if not int(random) <= noops <= _MOST_NOOPS:
            raise ValueError(
                f"noops must be at least {int(random)} and at most {_MOST_NOOPS}, but got {noops}."
            )
        super().__init__()
        self.noops, self.random = noops, random

    def _resets_by_mask(self) -> bool:
        return False

    def _wander(self, now: Any, steps: int) -> Any:
        """Where ``steps`` random actions lead, or None if the episode ends first."""
        env = self.parent
        if not isinstance(now, dict):
            for _ in range(steps):
                now = env.step_mdp(env.rand_step(now))
                if env.any_done(now):
                    return None
            return now
        for action in RandomActions(env.rand_action, env.full_action_spec).items(steps):
            allowed = {key: to_array(value) for key, value in env._action_masks().draw(None).items()}
            now = now | env._step_arrays(now | dict(action) | allowed)
            if now["done"].any():
                return None
        return {key: value for key, value in now.items() if key not in env.reward_keys}

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        env = self._env()
        if env.numel() > 1:
            raise ValueError(
                "NoopResetEnv steps a whole batch. Apply it to each environment, inside the batch."
            )
        steps = int(torch.randint(self.noops, (1,))) if self.random else self.noops
        for _ in range(_NOOP_TRIALS):
            now = self._wander(tensordict_reset, steps)
            if now is not None:
                return now
            tensordict_reset = env._reset_arrays(None) if isinstance(tensordict_reset, dict) else env.reset()
        raise RuntimeError(
            f"{_NOOP_TRIALS} episodes in a row ended within {steps} random steps. Lower noops."
        )


def _lives(attribute: str, env: Any) -> Any:
    if env.batch_size:
        raise NotImplementedError("EndOfLifeTransform cannot see into a vector environment. Use SerialEnv.")
    lives = operator.attrgetter(attribute)(env)
    return lives() if callable(lives) else lives


class EndOfLifeTransform(_EpisodeTransform, arrays=True):
    """Adds the number of lives, and a flag that is true when one is lost or the episode ends.

    Args:
        eol_key: Where the flag goes. A loss can use it in place of ``"done"`` and ``"terminated"``.
        lives_key: Where the number goes.
        done_key: The flag that ends an episode.
        eol_attribute: The environment's attribute or method that gives the number.
    """

    def __init__(
        self,
        eol_key: Key = "end-of-life",
        lives_key: Key = "lives",
        done_key: Key = "done",
        eol_attribute: str = "unwrapped.ale.lives",
    ) -> None:
        super().__init__(done_key, [eol_key, lives_key])
        (self.done_key,), (self.eol_key, self.lives_key) = self.in_keys, self.out_keys
        self.eol_attribute = eol_attribute

    def _lives(self) -> np.ndarray:
        return np.array(self._env()._ask_simulators(functools.partial(_lives, self.eol_attribute)), np.int64)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        tensordict_reset[self.lives_key] = _entry_for(tensordict_reset, self._lives())
        tensordict_reset[self.eol_key] = _zeros_like(tensordict_reset[self.done_key], "bool")
        return tensordict_reset

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        lives, before = self._lives(), self._entry(tensordict, self.lives_key)
        done = next_tensordict[self.done_key]
        lost = np.asarray((before if isinstance(before, np.ndarray) else to_array(before)) > lives)
        next_tensordict[self.lives_key] = _entry_for(next_tensordict, lives)
        next_tensordict[self.eol_key] = _entry_for(next_tensordict, widen(lost, done.ndim))
        next_tensordict[self.eol_key] = next_tensordict[self.eol_key] | done
        return next_tensordict

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        env = self._env()
        return state_spec.set(self.lives_key, Unbounded(env.batch_size, env.device, torch.int64))

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        observation_spec[self.eol_key] = self._env().full_done_spec[self.done_key].clone()
        return self.transform_state_spec(observation_spec)

    def register_keys(self, loss_or_advantage: Any) -> None:
        """Make a loss or an estimator stop bootstrapping where a life is lost."""
        loss_or_advantage.set_keys(done=self.eol_key, terminated=self.eol_key)

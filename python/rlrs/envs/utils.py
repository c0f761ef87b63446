"""``step_mdp``, ``check_env_specs``, groups of agents and the exploration mode."""

from __future__ import annotations

import functools
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from rlrs._tensordict import entries, make_like, top_level
from rlrs.envs._agent_groups import MarlGroupMapType, check_marl_grouping
from rlrs.envs._casts import wrong_shape
from rlrs.envs._frames import Key, as_keys, is_dense, is_group, path
from rlrs.envs._specs import home_of, leaf_specs
from rlrs.modules._exploration_mode import ExplorationType, exploration_type, set_exploration_type

__all__ = [
    "ExplorationType",
    "MarlGroupMapType",
    "check_env_specs",
    "check_marl_grouping",
    "exploration_type",
    "set_exploration_type",
    "step_mdp",
]

# Keys as nested dicts, with True at each key's end.
_Tree = dict[str, Any]
_NOTHING: _Tree = {}


@functools.lru_cache(maxsize=256)
def _trees(*keys: Key) -> tuple[_Tree, _Tree]:
    """What to leave out of ``"next"``, and what to leave out of the root."""
    tree: _Tree = {}
    for key in sorted(map(path, as_keys(list(keys))), key=len, reverse=True):
        level = tree
        for name in key[:-1]:
            level = level.setdefault(name, {})
        level[key[-1]] = True
    return tree, {**tree, "next": True}


def _keys_in(tree: _Tree) -> list[tuple[str, ...]]:
    return [(name, *rest) for name, sub in tree.items() for rest in ([()] if sub is True else _keys_in(sub))]


def _merge(source: dict[str, Any], into: dict[str, Any], dropped: _Tree) -> None:
    for name, value in source.items():
        rule = dropped.get(name, _NOTHING)
        if rule is True:
            continue
        if type(value) is torch.Tensor or not (type(value) is TensorDict or is_group(value)):
            into[name] = value
            continue
        group: Any = into.get(name)
        if type(value) is not TensorDict or not (group is None or type(group) is TensorDict):
            value = value.exclude(*_keys_in(rule)).copy()
            into[name] = group.update(value) if is_group(group) else value
            continue
        inner = {} if group is None else entries(group)
        _merge(entries(value), inner, rule)
        if inner and group is None:
            into[name] = make_like(value, inner)


def step_mdp(
    tensordict: TensorDictBase,
    next_tensordict: TensorDictBase | None = None,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
    reward_keys: Key | list[Key] = "reward",
    done_keys: Key | list[Key] = "done",
    action_keys: Key | list[Key] = "action",
) -> TensorDictBase:
    """The input of the following step: the entries under ``"next"``, moved to the root. No tensor is copied.

    Args:
        tensordict: A step.
        next_tensordict: If given, it is updated with the result and returned.
        keep_other: Keep the root's entries that ``"next"`` does not replace.
        exclude_reward: Leave out ``reward_keys``.
        exclude_done: Leave out ``done_keys``.
        exclude_action: Leave out ``action_keys``.
        reward_keys: A key or a list of keys; likewise ``done_keys`` and ``action_keys``.

    >>> step = TensorDict(observation=0, action=1, next=TensorDict(observation=2, reward=3.0))
    >>> step_mdp(step).to_dict()
    {'observation': tensor(2)}
    """
    options = keep_other, exclude_reward, exclude_done, exclude_action, reward_keys, done_keys, action_keys
    if type(tensordict) is LazyStackedTensorDict:
        parts = [step_mdp(part, None, *options) for part in tensordict.tensordicts]
        out = LazyStackedTensorDict.lazy_stack(parts, tensordict.stack_dim)
        return out if next_tensordict is None else next_tensordict.update(out)

    root = top_level(tensordict)
    after = root.get("next")
    if after is None:
        raise KeyError(f'step_mdp needs a "next" entry, but the keys are {list(tensordict.keys())}.')
    actions = action_keys if isinstance(action_keys, list) else [action_keys]
    dropped = list(actions) if exclude_action else []
    if exclude_reward:
        dropped += reward_keys if isinstance(reward_keys, list) else [reward_keys]
    if exclude_done:
        dropped += done_keys if isinstance(done_keys, list) else [done_keys]
    from_next, from_root = _trees(*dropped)

    if type(after) is LazyStackedTensorDict:
        # Ragged entries have no common tensor, so the result is a lazy stack too.
        parts = list(tensordict.unbind(after.stack_dim))
        lazy = LazyStackedTensorDict.lazy_stack(parts, after.stack_dim)
        return step_mdp(lazy, next_tensordict, *options)

    into: dict[str, Any] = {}
    if keep_other:
        _merge(root, into, from_root)
    elif not exclude_action:
        into = _take(root, _trees(*actions)[0])
    _merge(top_level(after), into, from_next)
    out = make_like(after, into)
    return out if next_tensordict is None else next_tensordict.update(out)


def _take(source: dict[str, Any], wanted: _Tree) -> dict[str, Any]:
    taken = {}
    for name, rule in wanted.items():
        value = source.get(name)
        if value is None:
            continue
        if rule is True:
            taken[name] = value.copy() if type(value) is TensorDict else value
        else:
            taken[name] = make_like(value, _take(top_level(value), rule))
    return taken


def check_env_specs(
    env: Any,
    return_contiguous: bool | None = None,
    check_dtype: bool = True,
    seed: int | None = None,
    tensordict: TensorDictBase | None = None,
    break_when_any_done: bool | str | None = None,
) -> None:
    """Take three random steps, and raise ``AssertionError`` where they disagree with the specs.

    Args:
        env: The environment. It is reset.
        return_contiguous: As in ``rollout``.
        check_dtype: Compare dtypes as well as keys, shapes and bounds.
        seed: Seeds the environment and the actions. torch's generators are restored afterwards.
        tensordict: The input of the reset.
        break_when_any_done: As in ``rollout``; "both" checks both ways.
    """
    home = home_of(env)
    gpus = [home.index] if home.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus, enabled=seed is not None):
        if seed is not None:
            for generator in (torch.default_generator, *(torch.cuda.default_generators[at] for at in gpus)):
                generator.manual_seed(seed)
            env.set_seed(seed)
        for stop in (True, False) if break_when_any_done == "both" else (break_when_any_done is not False,):
            steps = env.rollout(
                3,
                return_contiguous=bool(return_contiguous),
                tensordict=None if tensordict is None else tensordict.copy(),
                break_when_any_done=stop,
            )
            for step in steps.unbind(-1):
                _check_step(env, step, check_dtype)


def _check_step(env: Any, step: TensorDictBase, check_dtype: bool) -> None:
    specs = leaf_specs(env, "state", "action", "observation", "done")
    outputs = leaf_specs(env, "observation", "reward", "done")
    specs.update({("next", *path(key)): spec for key, spec in outputs.items()})
    found = set(step.keys(True, True))
    optional = {("next", *path(key)) for key in env.state_keys}
    missing = [key for key in specs if key not in found and step.get(key, None) is None]
    extra = [key for key in found if key not in specs and key not in optional]
    if missing or extra:
        raise AssertionError(
            f"The keys of a step and of the specs differ. Only in the specs: {missing}. "
            f"Only in the step: {sorted(extra, key=path)}."
        )
    leading = step.batch_size[: step.ndim - env.ndim]
    for key, spec in specs.items():
        value = step.get(key)
        if spec is None or not is_dense(value):
            continue
        if value.shape != leading + spec.shape:
            raise AssertionError(wrong_shape(key, value.shape, leading + spec.shape))
        if check_dtype and value.dtype != spec.dtype:
            raise AssertionError(f"{key!r} has dtype {value.dtype}, but its spec says {spec.dtype}.")
        if not spec._at_step(step, value.shape).is_in(value.to(spec.dtype)):
            raise AssertionError(f"{key!r} is {value}, which is outside its spec, {spec}.")

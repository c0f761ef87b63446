"""The state that a policy keeps to itself, which no batch holds.

A policy may take the absence of such state to mean that it is being trained on whole sequences.
"""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase

from rlrs.envs._batch import Batch
from rlrs.envs._frames import path
from rlrs.envs.transforms import TensorDictPrimer, TransformedEnv

Paths = set[tuple[str, ...]]


def _primed(env: Any) -> Paths:
    if isinstance(env, Batch):
        return set().union(*env._each(_primed))
    if not isinstance(env, TransformedEnv):
        return set()
    primers = [each for each in env.transform._leaf_transforms() if isinstance(each, TensorDictPrimer)]
    return {path(key) for each in primers for key in each.primers.keys(True, True)} | _primed(env.base_env)


def private_state(env: Any) -> Paths:
    """The entries of steps that a primer adds under a name that starts with an underscore."""
    private = {key for key in map(path, env.observation_keys) if any(name.startswith("_") for name in key)}
    return {(*above, *key) for key in private and private & _primed(env) for above in ((), ("next",))}


def without(batch: TensorDictBase, keys: Paths) -> TensorDictBase:
    """Also without the groups that held nothing else, since a batch in shared memory has no empty ones."""
    batch = batch.exclude(*keys)
    for group in sorted({key[:end] for key in keys for end in range(1, len(key))}, key=len, reverse=True):
        if (members := batch.get(group, None)) is not None and members.is_empty():
            del batch[group]
    return batch

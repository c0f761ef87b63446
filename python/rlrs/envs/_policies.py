"""Whatever a user passes as a policy, made into a function that writes actions into a TensorDict."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn

from rlrs._transfer import to_device
from rlrs.data.tensor_specs import Composite
from rlrs.data.tensor_specs._base import as_device
from rlrs.envs._captured_policy import CapturedPolicy, Policy, has_only_known_modules
from rlrs.envs._frames import Key, as_keys, is_dense, leaves, moved, path, to_array
from rlrs.envs._groups import blank, describes_group, flatten, write
from rlrs.envs._masks import ActionMasks
from rlrs.envs._overrides import overrides
from rlrs.envs._specs import home_of
from rlrs.envs._steppable import Steppable
from rlrs.modules import RandomPolicy, _direct, set_recurrent_mode
from rlrs.modules._recurrent import INIT, require_own_states

_DRAWS_AT_ONCE = 256


class RandomActions:
    """Draws actions from a spec.

    Args:
        draw: Writes one step's actions into a TensorDict.
        spec: What ``draw`` draws from, so that many steps can be drawn at once.
        like: The outputs of the policy that this one stands in for. Actions take their dtypes, and the
            others are written as zeros.
        masks: Masks to obey that ``draw`` does not know.
    """

    def __init__(
        self,
        draw: Policy,
        spec: Composite,
        like: dict[Key, Any] | None = None,
        masks: ActionMasks | None = None,
    ) -> None:
        self._draw, self._specs, self.masks = draw, dict(spec.items(True, True)), masks
        like = like or {}
        self._dtypes = {key: like[key].dtype for key in self._specs if is_dense(like.get(key))}
        self.zeros = {key: blank(value) for key, value in like.items() if key not in self._specs}

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        tensordict = self._draw(tensordict)
        if self.masks is not None:
            write(tensordict, self.masks.draw(tensordict))
        for key, dtype in self._dtypes.items():
            tensordict.set(key, tensordict.get(key).to(dtype))
        return write(tensordict, self.zeros)

    def items(self, steps: int) -> Iterator[Iterable[tuple[Key, np.ndarray]]]:
        """Each step's actions, as the items of a frame, whatever masks say. No Python runs between two."""
        counts = (min(_DRAWS_AT_ONCE, steps - start) for start in range(0, steps, _DRAWS_AT_ONCE))
        return itertools.chain.from_iterable(map(self._items, counts))

    def _items(self, count: int) -> Iterator[Iterable[tuple[Key, np.ndarray]]]:
        columns = []
        for key, spec in self._specs.items():
            values = to_array(spec.rand((count,)).to(self._dtypes.get(key, spec.dtype)))
            columns.append([(key, values[index, ...]) for index in range(count)])
        return zip(*columns, strict=True) if columns else itertools.repeat((), count)


def stand_in(
    act: Policy, module: Any, env: Steppable, now: TensorDictBase, observed: set[Key]
) -> RandomActions:
    """Random actions whose steps have the entries of ``act``'s, which calls the user's ``module``.

    ``act`` is tried on ``now``. The keys in ``observed`` keep the environment's values, whatever it writes.
    """
    with set_recurrent_mode(False):
        written = written_by(act, now.clone())
    given = observed.difference(env.action_keys) | {("next", *path(key)) for key in env._primed_keys()}
    outputs = {key: value for key, value in written.items() if key not in given}
    named = {
        action: mask
        for part in (module.modules() if isinstance(module, nn.Module) else [module])
        for mask in as_keys(getattr(part, "action_mask_key", None))
        for action in as_keys(list(getattr(part, "out_keys", env.action_keys)))
    }
    compute = (lambda step: act(step.clone())) if written.keys() & named.values() else None
    masks = ActionMasks(env, named, compute) if named else None
    return RandomActions(env.rand_action, env.full_action_spec, outputs, masks)


def _random_actions(policy: RandomPolicy | None, env: Steppable) -> RandomActions | None:
    """What ``policy`` does, if it draws just the environment's actions."""
    if policy is None or (spec := policy.action_spec) is None:
        return RandomActions(env.rand_action, env.full_action_spec)
    if not isinstance(spec, Composite):
        spec = Composite({policy.action_key: spec})
    ours, theirs = (
        {key: leaf.shape for key, leaf in each.items(True, True)} for each in (spec, env.full_action_spec)
    )
    return RandomActions(policy, spec, masks=env._action_masks()) if ours == theirs else None


def _parameters(policy: Any) -> list[inspect.Parameter]:
    try:
        found = inspect.signature(getattr(policy, "forward", policy)).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _reads_tensordicts(policy: Any) -> bool:
    if isinstance(policy, TensorDictModuleBase) or hasattr(policy, "out_keys"):
        return True
    parameters = _parameters(policy)
    return (
        not parameters
        or parameters[0].name in ("td", "tensordict")
        or "TensorDict" in str(parameters[0].annotation)
    )


def as_tensordict_policy(policy: Any, env: Steppable, trusted: bool | None = False) -> Any:
    """``policy`` itself if it reads TensorDicts; otherwise a module that hands it the observations."""
    if not callable(policy):
        raise TypeError(f"A policy must be callable, but got {type(policy).__name__}.")
    if trusted or _reads_tensordicts(policy):
        return policy
    observations = env.observation_spec.keys()
    names = [each.name for each in _parameters(policy) if each.default is each.empty]
    named = names and all(name in observations for name in names)
    return TensorDictModule(policy, in_keys=names if named else observations, out_keys=env.action_keys)


def _updating(policy: Any) -> Policy:
    def call(tensordict: TensorDictBase) -> TensorDictBase:
        out = _direct.call(policy, tensordict)
        if out is tensordict:
            return out
        if not (isinstance(out, dict) or is_tensor_collection(out)):
            raise TypeError(
                f"The policy was given a TensorDict and returned {type(out).__name__}. Return the "
                "TensorDict, or wrap the policy in a TensorDictModule."
            )
        return tensordict.update(out)

    return call


def written_by(policy: Policy, tensordict: TensorDictBase) -> dict[Key, Any]:
    """The entries that ``policy`` adds to ``tensordict`` or replaces in it, as ``flatten`` gives them.

    It is called on a copy.
    """
    before = leaves(tensordict)
    after = flatten(policy(tensordict.copy()))
    return {key: value for key, value in after.items() if value is not before.get(key)}


def _isolated(policy: Policy, device: torch.device | None, home: torch.device) -> Policy:
    """Runs ``policy`` on ``device``, and brings copies of its outputs ``home``."""

    def call(tensordict: TensorDictBase) -> TensorDictBase:
        inputs = tensordict if device is None else moved(tensordict, device)
        outputs = written_by(policy, inputs)
        values = {key: value for key, value in outputs.items() if not describes_group(key)}
        for key, value in to_device(values, home).items():
            outputs[key] = value.clone() if value is values[key] and is_dense(value) else value
        return write(tensordict, outputs)

    return call


def _captured(policy: Any, module: Any, env: Steppable, insists: bool) -> CapturedPolicy:
    """The environment keeps the last policy that was captured for it, so short rollouts share recordings."""
    last = env._derived_value("captured_policy", dict)
    options = insists, None if module is policy else (module.in_keys, module.out_keys)
    if last.get("policy") is not policy or last["options"] != options:
        last.update(policy=policy, options=options, made=CapturedPolicy(_updating(module), module, insists))
    return last["made"]


def replaying(actions: Iterable[Any], key: Key) -> Policy:
    """A policy that takes ``actions`` in order."""
    remaining = iter(actions)

    def policy(tensordict: TensorDictBase) -> TensorDictBase:
        action = next(remaining, None)
        if action is None:
            raise ValueError("The actions ran out before max_steps.")
        return tensordict.set(key, action if isinstance(action, str) else torch.as_tensor(action))

    return policy


def _stages(module: Any) -> Iterator[Any]:
    """The modules that a call of ``module`` is certain to run."""
    if not isinstance(module, TensorDictSequential):
        return iter([module])
    return itertools.chain.from_iterable(map(_stages, module.module.children()))


def prepare(
    policy: Any,
    env: Steppable,
    *,
    trusted: bool | None = False,
    device: Any = None,
    copy_outputs: bool = False,
    capture: bool | None = False,
) -> Policy:
    """The function to call at each step. It returns the TensorDict that it was given.

    Args:
        policy: None, for random actions, or a callable.
        env: The environment that it will act in.
        trusted: The policy takes and returns a TensorDict, whatever its signature suggests.
        device: Where the policy wants its inputs.
        copy_outputs: The policy reuses the memory of its outputs, as a CUDA graph does.
        capture: Whether to replay its steps. None does so if it is made of modules that are known to be safe.
    """
    if not (capture is None or isinstance(capture, bool)):
        raise TypeError(f"capture_policy must be True, False or None, but got {capture!r}.")
    is_random = isinstance(policy, RandomPolicy) and not overrides(policy, RandomPolicy, "__call__")
    if (policy is None or is_random) and (random := _random_actions(policy, env)) is not None:
        return random
    module = as_tensordict_policy(policy, env, trusted)
    if isinstance(module, TensorDictSequential) and INIT in module.in_keys:
        require_own_states(_stages(module))
    captures = capture or (capture is None and has_only_known_modules(module))
    call = _captured(policy, module, env, bool(capture)) if captures else _updating(module)
    device, home = None if device is None else as_device(device), home_of(env)
    return _isolated(call, device, home) if copy_outputs or device not in (None, home) else call


def device_of(policy: Any) -> torch.device | None:
    parameter = next(policy.parameters(), None) if isinstance(policy, nn.Module) else None
    return None if parameter is None else parameter.device


def is_trained(policy: Any) -> bool:
    return isinstance(policy, nn.Module) and any(parameter.requires_grad for parameter in policy.parameters())

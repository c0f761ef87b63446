"""Deterministic policies, value functions, and the two on a shared trunk."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
    dispatch,
)
from torch import Tensor

from rlrs._transfer import beside
from rlrs.data.tensor_specs import Composite, TensorSpec
from rlrs.modules._base import HasSpec, SafeModule, SafeSequential, required
from rlrs.modules._bounds import fitted, repeated_dims
from rlrs.modules._probabilistic import ProbabilisticSequential
from rlrs.modules.distributions import Delta


class Actor(SafeModule):
    """A deterministic policy.

    Args:
        module: Maps the inputs to the outputs.
        in_keys: By default ``["observation"]``.
        out_keys: By default ``["action"]``.
        spec: The spec of the action, or a Composite of the outputs' specs.
        safe: Whether to project the outputs onto ``spec``.
        **kwargs: Further arguments of ``TensorDictModule``.

    >>> Actor(torch.nn.Linear(3, 2))(observation=torch.zeros(3)).shape
    torch.Size([2])
    """

    def __init__(
        self,
        module: Callable[..., Any],
        in_keys: Sequence[NestedKey] | None = None,
        out_keys: Sequence[NestedKey] | None = None,
        *,
        spec: TensorSpec | None = None,
        safe: bool = False,
        **kwargs: Any,
    ) -> None:
        in_keys = ["observation"] if in_keys is None else in_keys
        super().__init__(module, in_keys, ["action"] if out_keys is None else out_keys, **kwargs)
        if spec is not None and not isinstance(spec, Composite) and len(self.out_keys) > 1:
            if "action" not in self.out_keys:
                raise ValueError(f"Which of {self.out_keys} does spec describe? Pass a Composite.")
            spec = Composite(action=spec)
        self._set_spec(spec, safe)

    def get_dist(self, tensordict: TensorDictBase) -> Delta:
        """The distribution that puts all its mass on the action."""
        return Delta(self(tensordict).get(self.out_keys[0]))


class ValueOperator(TensorDictModule):
    """A value function.

    Args:
        module: Maps the inputs to the value.
        in_keys: By default ``["observation"]``.
        out_keys: By default ``["state_action_value"]`` if ``"action"`` is an input, else ``["state_value"]``.

    >>> from rlrs.modules import MLP
    >>> ValueOperator(MLP(5, 1), in_keys=["observation", "action"]).out_keys
    ['state_action_value']
    """

    def __init__(
        self,
        module: Callable[..., Any],
        in_keys: Sequence[NestedKey] | None = None,
        out_keys: Sequence[NestedKey] | None = None,
    ) -> None:
        in_keys = ["observation"] if in_keys is None else in_keys
        if out_keys is None:
            reads_action = "action" in in_keys or ("action",) in in_keys
            out_keys = ["state_action_value" if reads_action else "state_value"]
        super().__init__(module, in_keys, out_keys)


class ValueOnSharedTrunk(SafeSequential):
    """The value operator of an ``ActorValueOperator`` that declares its trunk as shared."""

    def after(self, actor: Any, acted: TensorDictBase, batch: TensorDictBase) -> TensorDictModuleBase:
        """What is left once ``actor`` has made ``acted`` of ``batch``: the head, if it ran the trunk."""
        trunk, head = self.module
        stages: Any = list(actor.module.children()) if isinstance(actor, TensorDictSequential) else [None]
        if stages[0] is not trunk:
            return self
        overwritten = [key for stage in stages[1:] for key in getattr(stage, "out_keys", ())]
        for key in trunk.out_keys:
            features = acted.get(key, None)
            if key in overwritten or features is None or features is batch.get(key, None):
                return self
        return head


class ActorValueOperator(SafeSequential):
    """A policy and a value function on one trunk. Calling it runs the trunk once, and then both heads.

    Args:
        common_operator: The trunk.
        policy_operator: The head that writes the action.
        value_operator: The head that writes the value.
        share_trunk: Have PPO, A2C and REINFORCE run the trunk once for the policy operator and the value
            operator. Their terms then have one graph: add them up, and call ``backward`` once.
    """

    share_trunk = False

    def __init__(
        self,
        common_operator: TensorDictModuleBase,
        policy_operator: TensorDictModuleBase,
        value_operator: TensorDictModuleBase,
        *,
        share_trunk: bool = False,
    ) -> None:
        super().__init__(common_operator, policy_operator, value_operator)
        self.share_trunk = share_trunk

    def get_policy_operator(self) -> TensorDictModuleBase:
        """The trunk and the policy head, sharing their parameters with this module."""
        trunk, policy, _ = self.module
        if isinstance(policy, ProbabilisticTensorDictSequential):
            return ProbabilisticSequential(trunk, *policy.module)
        return SafeSequential(trunk, policy)

    def get_value_operator(self) -> TensorDictModuleBase:
        """The trunk and the value head, sharing their parameters with this module."""
        return (ValueOnSharedTrunk if self.share_trunk else SafeSequential)(self.module[0], self.module[2])

    def get_policy_head(self) -> TensorDictModuleBase:
        return self.module[1]

    def get_value_head(self) -> TensorDictModuleBase:
        return self.module[2]


def _bound(name: str, given: Any, spec: TensorSpec | None, default: float) -> Tensor:
    if spec is None:
        return torch.as_tensor(default if given is None else given).clone()
    bound = getattr(spec.space, name, None)
    if bound is None:
        raise TypeError(f"TanhModule needs a spec with bounds, but got a {type(spec).__name__}.")
    if given is not None and not (torch.as_tensor(given, device=bound.device) == bound).all():
        raise ValueError(f"TanhModule got {name}={given}, but its spec has {name}={bound}. Pass one of them.")
    return bound.clone()


class TanhModule(HasSpec, TensorDictModuleBase):
    """Squashes each input into an interval: ``low + (high - low) * (tanh(x) + 1) / 2``.

    Args:
        in_keys: The inputs.
        out_keys: One for each input; by default the same keys.
        spec: Gives the bounds: one spec for all the outputs, or a Composite.
        low: Or the lower bound; by default -1.
        high: The upper bound; by default 1.
        clamp: Whether to keep the output just inside the bounds.

    >>> TanhModule(["action"], low=0.0, high=4.0)(action=torch.zeros(1))
    tensor([2.])
    """

    # By output, the leading dimensions of its bounds that only repeat, as those of several environments do.
    _repeats: Mapping[str, int] = {}

    def __init__(
        self,
        in_keys: Sequence[NestedKey],
        out_keys: Sequence[NestedKey] | None = None,
        *,
        spec: TensorSpec | None = None,
        low: Any = None,
        high: Any = None,
        clamp: bool = False,
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = in_keys, in_keys if out_keys is None else out_keys
        if len(self.in_keys) != len(self.out_keys):
            raise ValueError(f"TanhModule needs one output for each input, but got {in_keys} and {out_keys}.")
        self.clamp = clamp
        self._set_spec(spec if isinstance(spec, Composite) else Composite(dict.fromkeys(self.out_keys, spec)))
        self._names = [key if isinstance(key, str) else "_".join(key) for key in self.out_keys]
        for key, name in zip(self.out_keys, self._names, strict=True):
            lower, upper = _bound("low", low, self.spec[key], -1.0), _bound("high", high, self.spec[key], 1.0)
            if not ((lower <= upper) & (upper - lower).isfinite()).all():
                raise ValueError(
                    f"TanhModule needs finite bounds with low <= high, but got {lower}, {upper}."
                )
            self.register_buffer(f"{name}_low", lower)
            self.register_buffer(f"{name}_high", upper)
            self._repeats = {**self._repeats, name: repeated_dims(lower, upper)}

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs = [required(tensordict, key, self) for key in self.in_keys]
        for x, key, name in zip(inputs, self.out_keys, self._names, strict=True):
            low, high = beside(getattr(self, f"{name}_low"), x), beside(getattr(self, f"{name}_high"), x)
            y = x.tanh()
            if repeats := self._repeats.get(name):
                low, high = fitted(low, repeats, x), fitted(high, repeats, x)
            if self.clamp:
                limit = 1 - torch.finfo(y.dtype).resolution
                y = y.clamp(-limit, limit)
            tensordict.set(key, torch.addcmul(low, high - low, y + 1, value=0.5))
        return tensordict

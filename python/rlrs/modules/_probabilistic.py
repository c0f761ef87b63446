"""Stochastic policies.

These are tensordict's probabilistic modules, with a short path for the usual case: one action, from one
distribution, written into a plain TensorDict. Anything else goes to tensordict's own code.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModuleBase,
    skip_existing,
)
from torch import Tensor
from torch.distributions import Distribution

from rlrs import _tensordict, _torch
from rlrs.data.tensor_specs import TensorSpec
from rlrs.modules._base import HasSpec, SafeSequential, _project_outputs
from rlrs.modules._bounds import without_repeats
from rlrs.modules._exploration_mode import ExplorationType, exploration_type, set_exploration_type
from rlrs.modules.distributions import TanhDelta, TanhNormal, check_bounds_on_device

Keys: TypeAlias = NestedKey | Sequence[NestedKey]


def _is_plain_call(tensordict: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return type(tensordict) is TensorDict and not args and not kwargs and not skip_existing()


def _positional(tensordict: Any) -> tuple[Any, ...]:
    return () if tensordict is None else (tensordict,)


def _may_score_its_draw(kind: Any, options: Mapping[str, Any]) -> bool:
    """Whether tensordict may record the log-probability of a draw, rather than of the action made of it."""
    if kind is CompositeDistribution and "distribution_map" in options:
        return any(_may_score_its_draw(head, {}) for head in options["distribution_map"].values())
    methods = ("rsample_and_log_prob", "sample_and_log_prob")
    return not isinstance(kind, type) or any(hasattr(kind, method) for method in methods)


def _moved(options: Any, fn: Callable[[Tensor], Tensor]) -> Any:
    """A distribution's arguments, with their constant tensors on the device that ``fn`` moves tensors to."""
    if type(options) is dict:
        return {name: _moved(value, fn) for name, value in options.items()}
    if type(options) is not Tensor or options.requires_grad or options.is_meta:
        return options
    device = fn(options.new_empty(0)).device
    # As with specs, what was sent to "meta" could not be brought back.
    return options if device.type == "meta" else options.to(device)


class ProbabilisticHead(HasSpec, ProbabilisticTensorDictModule):
    """Builds a distribution from its parameters, and writes the action that the exploration mode asks for.

    The log-probability is that of the action as it is written, rounded and projected, which is all that a
    loss will have to score.
    """

    distribution_kwargs: Any

    def __init__(
        self,
        in_keys: Keys | Mapping[str, NestedKey],
        out_keys: Keys | None = None,
        spec: TensorSpec | None = None,
        safe: bool = False,
        **kwargs: Any,
    ) -> None:
        options = kwargs.get("distribution_kwargs")
        if type(options) is dict and any(getattr(options.get(b), "ndim", 0) > 1 for b in ("low", "high")):
            bounds = {name: without_repeats(options[name]) for name in ("low", "high") if name in options}
            kwargs["distribution_kwargs"] = options | bounds
        super().__init__(in_keys, out_keys, **kwargs)
        self._set_spec(spec, safe)
        kind = self.distribution_class
        self._is_simple = (
            isinstance(kind, type)
            and issubclass(kind, Distribution)
            and not issubclass(kind, CompositeDistribution)
            and len(self.dist_sample_keys) == 1
            and self.num_samples is None
            and kwargs.get("generator") is None
        )
        self._has_deterministic_sample = hasattr(kind, "deterministic_sample")
        self._action_key = self.dist_sample_keys[0]
        self._check_bounds(self.distribution_kwargs)

    def _check_bounds(self, options: Any) -> None:
        kind = self.distribution_class
        takes_both = type(options) is dict and not {"low", "high"} & set(self.dist_keys)
        if takes_both and isinstance(kind, type) and issubclass(kind, (TanhNormal, TanhDelta)):
            check_bounds_on_device(kind, options.get("low", -1.0), options.get("high", 1.0))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        options = self.distribution_kwargs
        moved = _moved(options, fn)
        # Whoever shares the dict with this module keeps it, unless a tensor in it has moved.
        if type(options) is dict and any(
            a is not b for a, b in zip(*map(_torch.tree_leaves, (options, moved)), strict=True)
        ):
            self._check_bounds(moved)
            self.distribution_kwargs = moved
        return super()._apply(fn, recurse)

    def forward(self, tensordict: Any = None, *args: Any, **kwargs: Any) -> Any:
        mode = exploration_type() or self.default_interaction_type
        random = mode is ExplorationType.RANDOM
        if not (
            self._is_simple
            and (random or (mode is ExplorationType.DETERMINISTIC and self._has_deterministic_sample))
            and _is_plain_call(tensordict, args, kwargs)
        ):
            outputs = super().forward(*_positional(tensordict), *args, **kwargs)
            return self._scored_again(outputs, random) if self.return_log_prob else outputs
        dist = self.get_dist(tensordict)
        if not random:
            action = dist.deterministic_sample
        else:
            action = dist.rsample() if dist.has_rsample else dist.sample()
        tensordict.set(self._action_key, action)
        if self.return_log_prob:
            if self.safe:
                action = _project_outputs(self, None, tensordict).get(self._action_key)
            tensordict.set(self.log_prob_key, dist.log_prob(action))
        return tensordict

    def _scored_again(self, outputs: Any, random: bool) -> Any:
        """tensordict's outputs, with the log-probability of the action that they hold."""
        differs = self.safe or (
            random and _may_score_its_draw(self.distribution_class, self.distribution_kwargs)
        )
        if not (differs and isinstance(outputs, TensorDictBase)) or skip_existing():
            return outputs
        if any(outputs.get(key, None) is None for key in self.in_keys):
            return outputs
        if self.safe:
            _project_outputs(self, None, outputs)
        return super().forward(outputs, _requires_sample=False)


class ProbabilisticSequential(ProbabilisticTensorDictSequential, SafeSequential):
    """Modules that compute a distribution's parameters, and then the module that samples it."""

    def _is_simple(self) -> bool:
        return not (
            self.return_composite
            or _tensordict.selects_outputs(self)
            or self.inplace is not None
            or not self._requires_sample
        )

    def _run_body(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, Any]:
        *body, head = self.module
        if exploration_type() is None and head.default_interaction_type is not None:
            with set_exploration_type(head.default_interaction_type):
                return self._run_body(tensordict)
        for module in body:
            tensordict = module(tensordict)
        return tensordict, head

    def get_dist(self, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Distribution:
        """The distribution of actions. Its parameters are written into ``tensordict``."""
        if not (self._is_simple() and _is_plain_call(tensordict, args, kwargs)):
            return super().get_dist(tensordict, *args, **kwargs)
        tensordict, head = self._run_body(tensordict)
        return head.get_dist(tensordict)

    def forward(self, tensordict: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_simple() and _is_plain_call(tensordict, args, kwargs)):
            return super().forward(*_positional(tensordict), *args, **kwargs)
        tensordict, head = self._run_body(tensordict)
        return head(tensordict)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and isinstance(self.module[index][-1], ProbabilisticTensorDictModule):
            return ProbabilisticSequential(*self.module[index])
        return SafeSequential.__getitem__(self, index)


class ProbabilisticActor(ProbabilisticSequential):
    """A policy that draws its action from a distribution, as the exploration mode says.

    Args:
        module: A TensorDict module that writes the distribution's parameters.
        in_keys: Their keys, which are also the distribution's argument names; or a dict from argument
            names to keys.
        out_keys: Where the action goes; by default ``["action"]``.
        spec: The spec of the action.
        **kwargs: ``safe=True`` projects the action onto ``spec``. The rest go to tensordict's
            ``ProbabilisticTensorDictModule``: ``distribution_class``, ``distribution_kwargs``,
            ``default_interaction_type`` (the mode where none is set; by default deterministic),
            ``return_log_prob`` (writes ``"action_log_prob"``), ``log_prob_key`` and others.

    >>> import torch
    >>> from tensordict.nn import TensorDictModule
    >>> from rlrs.modules import MLP, NormalParamExtractor, TanhNormal
    >>> net = torch.nn.Sequential(MLP(3, 4), NormalParamExtractor())
    >>> actor = ProbabilisticActor(TensorDictModule(net, ["observation"], ["loc", "scale"]),
    ...                            ["loc", "scale"], distribution_class=TanhNormal)
    >>> actor(TensorDict(observation=torch.zeros(3)))["action"].shape
    torch.Size([2])
    """

    def __init__(
        self,
        module: TensorDictModuleBase,
        in_keys: Keys | Mapping[str, NestedKey],
        out_keys: Keys | None = None,
        *,
        spec: TensorSpec | None = None,
        **kwargs: Any,
    ) -> None:
        if out_keys is None and kwargs.get("distribution_class") is not CompositeDistribution:
            out_keys = ["action"]
        super().__init__(module, ProbabilisticHead(in_keys, out_keys, spec, **kwargs))

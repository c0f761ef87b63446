"""Greedy policies over action values."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential, dispatch
from torch import Tensor

from rlrs import _torch, data
from rlrs._arguments import require_defaults
from rlrs._transfer import beside
from rlrs.data.tensor_specs import Composite, TensorSpec
from rlrs.data.tensor_specs._choices import as_mask
from rlrs.modules._base import HasSpec, SafeSequential, required

# The encodings by the class of a spec, subclasses first. A MultiCategorical has none that fits.
ENCODINGS = {
    "MultiOneHot": "mult_one_hot",
    "OneHot": "one_hot",
    "MultiCategorical": None,
    "Binary": "binary",
    "Categorical": "categorical",
}


def encoding_of(space: Any) -> str | None:
    """The encoding that a name or a discrete spec stands for."""
    if isinstance(space, str):
        names = {name.lower(): each for name, each in ENCODINGS.items()} | {"multonehot": "mult_one_hot"}
        return names.get(space.lower().replace("-", "").replace("_", ""))
    # Whoever has one of TorchRL's specs has imported it.
    libraries = data, sys.modules.get("torchrl.data", data)
    for name, encoding in ENCODINGS.items():
        if any(isinstance(space, getattr(library, name)) for library in libraries):
            return encoding
    return None


def _action_space(name: str | None, spec: TensorSpec | None) -> str:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"action_space is a name, but got {type(name).__name__}. Pass a spec as spec=.")
    found = {encoding_of(space) for space in (name, spec) if space is not None}
    if len(found) != 1 or found & {None, "binary"}:
        raise ValueError(
            'Expected action_space "categorical", "one_hot" or "mult_one_hot", or a spec of such actions, or '
            f"both in agreement, but got action_space={name!r} and spec={spec!r}."
        )
    return str(found.pop())


def _one_hot_at(index: Tensor, values: Tensor) -> Tensor:
    return torch.zeros_like(values, dtype=torch.int64).scatter(-1, index, 1)


class QValueModule(HasSpec, TensorDictModuleBase):
    """Picks the action of the largest value; the first, where several are equal.

    Args:
        action_space: "categorical" (an index), "one_hot" or "mult_one_hot". By default, that of ``spec``.
        action_value_key: Where the values are, ``[*batch, actions]``; by default ``"action_value"``.
        action_mask_key: Where a bool mask is, whose false entries forbid actions.
        out_keys: The keys of the action, the (masked) values, and the chosen value, ``[*batch, 1]``; by
            default ``["action", action_value_key, "chosen_action_value"]``.
        var_nums: For "mult_one_hot", the length of each vector; by default that of ``spec``.
        spec: The spec of the action, or a Composite that holds it.
        safe: Whether to project the action onto ``spec``.
        strict_shape: Where the action lacks the spec's shape: True raises, "auto" reshapes, False goes on.

    >>> QValueModule("categorical")(action_value=torch.tensor([1.0, 3.0, 2.0]))[0]
    tensor(1)
    """

    _written: tuple[str, ...] = ("chosen_action_value",)  # After the action and the values.

    def __init__(
        self,
        action_space: str | None = None,
        action_value_key: NestedKey | None = None,
        action_mask_key: NestedKey | None = None,
        out_keys: Sequence[NestedKey] | None = None,
        var_nums: int | Sequence[int] | None = None,
        spec: TensorSpec | None = None,
        safe: bool = False,
        strict_shape: bool | Literal["auto"] | None = True,
    ) -> None:
        super().__init__()
        self.action_value_key = value_key = unravel_key(action_value_key or "action_value")
        self.action_mask_key = action_mask_key
        self.in_keys = [value_key] if action_mask_key is None else [value_key, action_mask_key]
        defaults = ["action", value_key, *self._written]
        self.out_keys = defaults if out_keys is None else out_keys
        if len(self.out_keys) != len(defaults) or self.out_keys[1] != value_key:
            raise ValueError(f"out_keys must be like {defaults}, with that second key, but got {out_keys}.")
        self._write_keys, action_key = tuple(self.out_keys), self.out_keys[0]
        self._set_spec(spec, safe)
        action_spec = self.spec[action_key]
        self.action_space = _action_space(action_space, action_spec)
        self.var_nums = getattr(action_spec, "nvec", None) if var_nums is None else var_nums
        if self.action_space == "mult_one_hot" and self.var_nums is None:
            raise ValueError('action_space "mult_one_hot" needs var_nums, or a MultiOneHot spec.')
        self.strict_shape = strict_shape
        self._action_shape = None
        if action_spec is not None and strict_shape is not False:
            # An index has no dimension of its own, unless one of size 1: the rest are environments'.
            has_own_dim = self.action_space != "categorical" or action_spec.shape[-1:] == (1,)
            batch_dims = action_spec.ndim - has_own_dim
            if isinstance(spec, Composite):
                declared = (spec if isinstance(action_key, str) else spec[action_key[:-1]]).ndim
                # Composite(action=env.action_spec) does not declare the environments' dimensions.
                batch_dims = declared if strict_shape == "auto" else max(declared, batch_dims)
            self._action_shape = tuple(action_spec.shape[batch_dims:])

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        action_key, value_key, chosen_key = self._write_keys
        values = required(tensordict, value_key, self)
        if self.action_mask_key is not None:
            mask = required(tensordict, self.action_mask_key, self)
            values = torch.where(as_mask(mask), values, torch.finfo(values.dtype).min)
            tensordict.set(value_key, values)
        action, chosen = self._greedy(values)
        tensordict.set(action_key, action)
        tensordict.set(chosen_key, chosen)
        return tensordict

    def _greedy(self, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.action_space == "mult_one_hot":
            parts = values.split(self.var_nums, -1)
            action = torch.cat([_one_hot_at(part.argmax(-1, keepdim=True), part) for part in parts], -1)
            chosen = (action * values).sum(-1, keepdim=True)
        else:
            chosen, index = values.max(-1, keepdim=True)
            action = index.squeeze(-1) if self.action_space == "categorical" else _one_hot_at(index, values)
        if self._action_shape is not None and action.shape[values.ndim - 1 :] != self._action_shape:
            action = self._reshaped(action, (*values.shape[:-1], *self._action_shape))
        return action, chosen

    def _reshaped(self, action: Tensor, shape: tuple[int, ...]) -> Tensor:
        if self.strict_shape != "auto":
            raise RuntimeError(
                f"The action has shape {list(action.shape)}, but its spec asks for {list(shape)}. Check the "
                'number of action values; pass a batched spec in a Composite; or use strict_shape="auto".'
            )
        return action.reshape(shape)


def _writing(key: NestedKey, module: Callable[..., Any], in_keys: Sequence[NestedKey] | None) -> Any:
    if not isinstance(module, TensorDictModuleBase):
        return TensorDictModule(module, ["observation"] if in_keys is None else in_keys, [key])
    if key not in module.out_keys:
        raise KeyError(f"The module must write {key!r}, but it writes {module.out_keys}.")
    return module


class QValueActor(SafeSequential):
    """A network of action values, followed by ``QValueModule``.

    Args:
        module: The network, or a TensorDict module that writes ``action_value_key``.
        in_keys: The inputs of a bare network; by default ``["observation"]``.
        action_key: By default ``"action"``.
        chosen_action_value_key: By default ``"chosen_action_value"``.
        spec, safe, action_space, action_value_key, action_mask_key, strict_shape: As in ``QValueModule``.

    >>> QValueActor(torch.nn.Linear(3, 2), spec=data.OneHot(2)).out_keys
    ['action', 'action_value', 'chosen_action_value']
    """

    def __init__(
        self,
        module: Callable[..., Any],
        *,
        in_keys: Sequence[NestedKey] | None = None,
        spec: TensorSpec | None = None,
        safe: bool = False,
        action_space: str | None = None,
        action_value_key: NestedKey | None = None,
        action_key: NestedKey | None = None,
        chosen_action_value_key: NestedKey | None = None,
        action_mask_key: NestedKey | None = None,
        strict_shape: bool | Literal["auto"] | None = True,
    ) -> None:
        value_key = unravel_key(action_value_key or "action_value")
        module = _writing(value_key, module, in_keys)
        greedy = QValueModule(
            action_space,
            value_key,
            action_mask_key,
            [action_key or "action", value_key, chosen_action_value_key or "chosen_action_value"],
            spec=spec,
            safe=safe,
            strict_shape=strict_shape,
        )
        super().__init__(module, greedy)
        self.action_space, self.action_value_key = greedy.action_space, value_key


class DistributionalDQNnet(TensorDictModuleBase):
    """Turns each input, ``[*batch, atoms, actions]``, into log-probabilities over the atoms."""

    def __init__(
        self,
        *,
        in_keys: Sequence[NestedKey] | None = None,
        out_keys: Sequence[NestedKey] | None = None,
        DQNet: None = None,
    ) -> None:
        require_defaults("DistributionalDQNnet", DQNet=(DQNet, None))
        super().__init__()
        self.in_keys = ["action_value"] if in_keys is None else in_keys
        self.out_keys = self.in_keys if out_keys is None else out_keys

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for source, key in zip(self.in_keys, self.out_keys, strict=True):
            logits = required(tensordict, source, self)
            if logits.ndim < tensordict.ndim + 2:
                raise ValueError(
                    f"{source!r} must be [*batch, atoms, actions], but has shape {list(logits.shape)} in a "
                    f"batch of {list(tensordict.batch_size)}. Give an MLP out_features=(atoms, actions)."
                )
            tensordict.set(key, logits.log_softmax(-2))
        return tensordict


class DistributionalQValueModule(QValueModule):
    """Picks the action of the largest expected return, from log-probabilities ``[*batch, atoms, actions]``.

    Args:
        support: The return that each atom stands for, ``[atoms]``.
        action_mask_key: Where a bool mask is, ``[*batch, actions]``, whose false entries forbid actions.
        out_keys: The keys of the action and of the log-probabilities, which stay as they are.
        action_space, action_value_key, var_nums, spec, safe: As in ``QValueModule``.

    >>> log_probs = torch.tensor([[0.9, 0.2], [0.1, 0.8]]).log()
    >>> DistributionalQValueModule("categorical", torch.tensor([0.0, 1.0]))(action_value=log_probs)[0]
    tensor(1)
    """

    _written = ()

    def __init__(
        self,
        action_space: str | None,
        support: Tensor,
        action_value_key: NestedKey | None = None,
        action_mask_key: NestedKey | None = None,
        out_keys: Sequence[NestedKey] | None = None,
        var_nums: int | Sequence[int] | None = None,
        spec: TensorSpec | None = None,
        safe: bool = False,
    ) -> None:
        super().__init__(
            action_space, action_value_key, action_mask_key, out_keys, var_nums, spec, safe, False
        )
        support = torch.as_tensor(support)
        if support.ndim != 1:
            raise ValueError(f"support has one return for each atom, but got shape {list(support.shape)}.")
        self.register_buffer("support", support if support.is_floating_point() else support.float())

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        action_key, value_key = self._write_keys
        log_probs = required(tensordict, value_key, self).detach()
        if log_probs.shape[-2:-1] != self.support.shape:
            raise RuntimeError(
                f"{value_key!r} must be [*batch, atoms, actions], with the {len(self.support)} atoms of the "
                f"support, but has shape {list(log_probs.shape)}."
            )
        # Reading the answer would break a compiled graph, or make the host wait for a GPU.
        if log_probs.is_cpu and not torch.compiler.is_compiling() and not _torch.is_all_true(log_probs <= 0):
            raise ValueError(
                f"{value_key!r} must hold log-probabilities, but has entries that are positive or NaN. Apply "
                "log_softmax(-2) first, as DistributionalQValueActor does with make_log_softmax=True."
            )
        values = (log_probs.exp() * beside(self.support, log_probs).unsqueeze(-1)).sum(-2)
        if self.action_mask_key is not None:
            mask = as_mask(required(tensordict, self.action_mask_key, self))
            mask = mask.all(-2) if mask.ndim == log_probs.ndim else mask
            values = torch.where(mask, values, torch.finfo(values.dtype).min)
        return tensordict.set(action_key, self._greedy(values)[0])


class DistributionalQValueActor(QValueActor):
    """A network of logits, ``[*batch, atoms, actions]``, followed by ``DistributionalQValueModule``.

    Args:
        module: The network, or a TensorDict module that writes ``action_value_key``.
        in_keys: The inputs of a bare network; by default ``["observation"]``.
        make_log_softmax: Whether to normalize its output over the atoms. Otherwise it must do so itself.
        support, spec, safe, var_nums, action_space, action_value_key, action_mask_key: As in that module.

    >>> from rlrs.modules import MLP
    >>> actor = DistributionalQValueActor(MLP(3, (5, 2)), torch.linspace(-1, 1, 5), spec=data.OneHot(2))
    >>> actor.out_keys
    ['action', 'action_value']
    """

    def __init__(
        self,
        module: Callable[..., Any],
        support: Tensor,
        in_keys: Sequence[NestedKey] | None = None,
        spec: TensorSpec | None = None,
        safe: bool = False,
        var_nums: int | Sequence[int] | None = None,
        action_space: str | None = None,
        action_value_key: NestedKey = "action_value",
        action_mask_key: NestedKey | None = None,
        make_log_softmax: bool = True,
    ) -> None:
        key = unravel_key(action_value_key)
        stages = [_writing(key, module, in_keys)]
        if make_log_softmax and not isinstance(module, DistributionalDQNnet):
            stages.append(DistributionalDQNnet(in_keys=[key]))
        greedy = DistributionalQValueModule(
            action_space, support, key, action_mask_key, None, var_nums, spec, safe
        )
        TensorDictSequential.__init__(self, *stages, greedy)
        self.action_space, self.action_value_key = greedy.action_space, key
        self.make_log_softmax = make_log_softmax
        self.register_buffer("support", greedy.support)

"""``LossModule``, the base of every loss."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, ClassVar

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor, nn

from rlrs.modules._exploration_mode import ExplorationType, set_exploration_type
from rlrs.objectives._batch import lookup, next_key, per_row
from rlrs.objectives._estimator_choice import (
    ValueEstimators,
    as_choice,
    default_value_kwargs,
    estimator_class,
)
from rlrs.objectives._network_owner import NetworkOwner

__all__ = ["LossModule"]

# Padding written by a collector or sampler, and steps that a shifted estimator could not value.
_MASK_KEYS = (("collector", "mask"), "shifted_valid")
_ESTIMATOR_KEYS = ("advantage", "value_target", "reward", "done", "terminated", "sample_log_prob")

# The first per-thread mode changes how tensordict reads the mode, which would recompile every loss.
with set_exploration_type(None, thread_local=True):
    pass


def _in_loss_mode(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(self: LossModule, *args: Any, **kwargs: Any) -> Any:
        eager = not torch.compiler.is_compiling()
        if eager and self._awaits_updater:
            self._warn_of_missing_updater()
        # For this thread alone, so that a collector in another goes on exploring.
        with set_exploration_type(self.deterministic_sampling_mode, thread_local=eager):
            return method(self, *args, **kwargs)

    # The compiler limits how often one code object is compiled, so each method gets its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=method.__name__)  # type: ignore[attr-defined]
    wrapper._in_loss_mode = wrapper  # type: ignore[attr-defined]
    return wrapper


class LossModule(NetworkOwner):
    """The base of every loss: a module from a batch to a TensorDict whose ``"loss*"`` entries are minimized.

    In a subclass, ``forward`` and every public method with ``loss`` in its name run in the exploration mode
    ``deterministic_sampling_mode``, and the caller's mode holds again afterwards. A subclass registers its
    networks with ``convert_to_functional``, and declares the keys that ``set_keys`` may change in a nested
    dataclass named ``_AcceptedKeys``.

    Attributes:
        deterministic_sampling_mode: the mode in which the networks run.
        loss_mask_key: a boolean entry that is false on rows to leave out. ``"auto"`` takes
            ``("collector", "mask")`` and ``"shifted_valid"`` where the batch has them; ``None`` takes none.
    """

    @dataclasses.dataclass
    class _AcceptedKeys:
        pass

    default_keys: ClassVar[Any] = _AcceptedKeys
    default_value_estimator: ValueEstimators | None = None
    deterministic_sampling_mode: ExplorationType = ExplorationType.DETERMINISTIC
    loss_mask_key: NestedKey | None = "auto"
    reduction: str = "mean"

    _estimator_choices: ClassVar[tuple[ValueEstimators, ...]] = tuple(ValueEstimators)
    # The field of ``tensor_keys`` that the estimator knows as ``value``.
    _estimator_value_field: ClassVar[str] = "value"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_AcceptedKeys" in vars(cls) and "default_keys" not in vars(cls):
            cls.default_keys = cls._AcceptedKeys
        for name in dir(cls):
            if name == "forward" or ("loss" in name and not name.startswith("_")):
                method = inspect.getattr_static(cls, name)
                if inspect.isfunction(method) and getattr(method, "_in_loss_mode", None) is not method:
                    setattr(cls, name, _in_loss_mode(method))

    def __init__(self) -> None:
        super().__init__()
        self._tensor_keys: Any = self._AcceptedKeys()
        self._value_estimator: Any = None
        self.value_type: Any = self.default_value_estimator

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def __setattr__(self, name: str, value: Any) -> None:
        modules = self.__dict__.get("_modules", {})
        replaced, estimator = modules.get(name), modules.get("_value_estimator")
        if isinstance(value, Real) and self.__dict__.get("_buffers", {}).get(name, False) is None:
            self._add_coefficient(name, float(value))
            return
        if name == "gamma" and isinstance(value, Real) and hasattr(estimator, "gamma"):
            estimator.gamma = value
        if name == "value_estimator" and isinstance(value, nn.Module):
            # torch would keep it as a submodule, hidden behind the property.
            LossModule.make_value_estimator(self, value)
            return
        super().__setattr__(name, value)
        if replaced is not None and estimator is not None and isinstance(value, nn.Module):
            if getattr(estimator, "value_network", None) is replaced:
                estimator.__dict__["value_network"] = value
            if getattr(estimator, "actor_network", None) is replaced:
                estimator.actor_network = value

    def _add_coefficient(self, name: str, value: float | Tensor | None, device: Any = None) -> None:
        if value is None:
            self.register_buffer(name, None)
            return
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (is_number or (isinstance(value, Tensor) and value.numel() == 1)):
            raise ValueError(f"{name} must be a number or a tensor of one element, got {value!r}.")
        self.register_buffer(name, torch.tensor(float(value), device=device or self._device()))

    def _warn_of_missing_updater(self) -> None:
        self._awaits_updater = False
        warnings.warn(
            f"This {type(self).__name__} has target networks and no updater, so they stay as they are "
            "unless you change them. Make a SoftUpdate or HardUpdate, and call its step after each update.",
            stacklevel=3,
        )

    @property
    def tensor_keys(self) -> Any:
        """The keys that the loss reads and writes."""
        return self._tensor_keys

    def set_keys(self, **kwargs: NestedKey | list[NestedKey] | None) -> None:
        """Change fields of ``tensor_keys``, here and in the value estimator. ``None`` restores a default."""
        defaults = self._AcceptedKeys()
        accepted = [field.name for field in dataclasses.fields(defaults)]
        keys = {}
        for name, key in kwargs.items():
            if name not in accepted:
                raise ValueError(f"{type(self).__name__} has no key named {name!r}. Its keys are {accepted}.")
            if key is None:
                keys[name] = getattr(defaults, name)
            else:
                keys[name] = [unravel_key(k) for k in key] if isinstance(key, list) else unravel_key(key)
        for name, key in keys.items():
            setattr(self._tensor_keys, name, key)
        self._forward_value_estimator_keys(**kwargs)
        self._keys_changed()

    def _keys_changed(self) -> None:
        """Derive again whatever depends on ``tensor_keys``."""

    def _forward_value_estimator_keys(self, **kwargs: Any) -> None:
        if self._value_estimator is None:
            return
        fields = {name: name for name in _ESTIMATOR_KEYS} | {"value": self._estimator_value_field}
        keys = {name: getattr(self._tensor_keys, field, None) for name, field in fields.items()}
        self._value_estimator.set_keys(**{name: key for name, key in keys.items() if key is not None})

    def _set_transition_keys(self, current: Iterable[Any], following: Iterable[NestedKey]) -> None:
        """Set ``in_keys``: these of the current step, and these with the reward and flags of the next."""
        keys = self._tensor_keys
        flat = [key for entry in current for key in (entry if isinstance(entry, list) else [entry])]
        after = [next_key(key) for key in (keys.reward, keys.done, keys.terminated, *following)]
        self.in_keys = list(dict.fromkeys(unravel_key(key) for key in flat + after))

    @property
    def value_estimator(self) -> Any:
        """The estimator of the targets; ``default_value_estimator`` until another is made or assigned."""
        if self._value_estimator is None:
            self.make_value_estimator(self.default_value_estimator)
        return self._value_estimator

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> LossModule:
        """Choose how targets are estimated, as in ``loss.make_value_estimator(gamma=0.9)``.

        Args:
            value_type: a member of ``ValueEstimators`` or its name, an estimator class, or an estimator.
                By default ``default_value_estimator``.
            **hyperparams: the estimator's arguments, over those of ``default_value_kwargs``.
        """
        if value_type is None:
            value_type = self.default_value_estimator
        if isinstance(value_type, nn.Module):
            if hyperparams:
                raise TypeError(f"Got an estimator that is already built, and settings {list(hyperparams)}.")
            estimator, value_type = value_type, type(value_type)
        else:
            if isinstance(value_type, type):
                cls, settings = value_type, {}
            else:
                value_type = as_choice(value_type)
                if value_type not in self._estimator_choices:
                    raise NotImplementedError(
                        f"{type(self).__name__} cannot use {value_type}. "
                        f"Choose one of {', '.join(map(str, self._estimator_choices))}."
                    )
                cls, settings = estimator_class(value_type), default_value_kwargs(value_type)
                if isinstance(self.__dict__.get("gamma"), Real):
                    settings["gamma"] = self.gamma
            settings |= {"value_network": self._estimated_network(), "device": self._device()}
            if value_type is ValueEstimators.VTrace:
                settings["actor_network"] = getattr(self, "actor_network", None)
            estimator = cls(**(settings | hyperparams))
        self._value_estimator, self.value_type = estimator, value_type
        self._forward_value_estimator_keys()
        return self

    def _estimated_network(self) -> Any:
        """The network that the estimator values states with, when it is called by itself."""
        return None

    def _prepare_value_estimator(self) -> None:
        """Build the default estimator now, as a first call that is compiled cannot."""
        network = self._estimated_network()
        key = getattr(self._tensor_keys, self._estimator_value_field)
        if self._value_estimator is None and (network is None or key in network.out_keys):
            self.make_value_estimator()

    def _set_reduction(self, reduction: str | None) -> None:
        if reduction not in (None, "mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
        self.reduction = reduction or "mean"

    def _row_mask(self, batch: TensorDictBase, shape: torch.Size) -> Tensor | None:
        if self.loss_mask_key is None:
            return None
        mask = None
        for key in _MASK_KEYS if self.loss_mask_key == "auto" else (self.loss_mask_key,):
            entry = lookup(batch, key)
            if entry is not None:
                entry = per_row(entry, key, shape).bool()
                mask = entry if mask is None else mask & entry
        return mask

    def _reduce(
        self, loss: Tensor, mask: Tensor | None, weights: Tensor | None = None, reduction: str | None = None
    ) -> Tensor:
        """``sum(w * loss) / sum(w)`` over the rows that the mask keeps; or the sum, or the terms."""
        reduction = reduction or self.reduction
        if mask is not None:
            loss = torch.where(mask, loss, 0.0)
            weights = mask.to(loss.dtype) if weights is None else weights * mask
        if weights is not None:
            loss = loss * weights
        if reduction == "none":
            return loss
        if reduction == "sum":
            return loss.sum()
        if weights is None:
            return loss.mean()
        return loss.sum() / weights.expand_as(loss).sum().clamp_min(torch.finfo(loss.dtype).tiny)


def _refuse_moved_arguments(owner: str, gamma: float | None, **keys: NestedKey | None) -> None:
    """Refuse the constructor arguments whose job belongs to a method."""
    if gamma is not None:
        raise TypeError(f"{owner} takes no gamma. Call loss.make_value_estimator(gamma={gamma}) instead.")
    for name, key in keys.items():
        if key is not None:
            raise TypeError(
                f"{owner} takes no {name}. Call loss.set_keys({name.removesuffix('_key')}={key!r}) instead."
            )

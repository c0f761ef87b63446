"""``LossModule``, the base of every loss."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from numbers import Real
from typing import Any, ClassVar

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor, nn

from rlrs import _tensordict, _torch
from rlrs._arguments import require_defaults
from rlrs.modules._exploration_mode import ExplorationType, set_exploration_type
from rlrs.modules._recurrent_mode import set_recurrent_mode
from rlrs.objectives._network_owner import NetworkOwner
from rlrs.objectives.batches import as_list, lookup, next_key, per_row, read
from rlrs.objectives.functional import checked_distance, reduce_loss, require_same_shape
from rlrs.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace

__all__ = ["TD_ESTIMATORS", "LossModule", "ValueEstimators", "require_defaults"]


class ValueEstimators(Enum):
    """The choices of ``LossModule.make_value_estimator``."""

    TD0 = "td0"
    TD1 = "td1"
    TDLambda = "tdlambda"
    GAE = "gae"
    VTrace = "vtrace"


def _as_choice(value_type: object) -> ValueEstimators:
    """The member that a member, its name in any case, or another library's member of that name stands for."""
    name = value_type.name if isinstance(value_type, Enum) else value_type
    for choice in ValueEstimators:
        if isinstance(name, str) and name.lower() == choice.value:
            return choice
    raise ValueError(
        f"Unknown value estimator {value_type!r}. Give an estimator, its class, or one of "
        f"{', '.join(str(choice) for choice in ValueEstimators)}."
    )


def default_value_kwargs(value_type: ValueEstimators | str) -> dict[str, Any]:
    """The settings that ``make_value_estimator`` starts from.

    >>> default_value_kwargs(ValueEstimators.GAE)
    {'gamma': 0.99, 'lmbda': 0.95, 'differentiable': True}
    """
    if _as_choice(value_type) in (ValueEstimators.TDLambda, ValueEstimators.GAE):
        return {"gamma": 0.99, "lmbda": 0.95, "differentiable": True}
    return {"gamma": 0.99, "differentiable": True}


_ESTIMATORS = {
    "td0": TD0Estimator,
    "td1": TD1Estimator,
    "tdlambda": TDLambdaEstimator,
    "gae": GAE,
    "vtrace": VTrace,
}
#: The estimators that need only the value of the next state, which an off-policy loss computes itself.
TD_ESTIMATORS = (ValueEstimators.TD0, ValueEstimators.TD1, ValueEstimators.TDLambda)

# Padding written by a collector or sampler, and steps that a shifted estimator could not value.
_MASK_KEYS = (("collector", "mask"), "shifted_valid")
_ESTIMATOR_KEYS = (
    *("advantage", "value_target", "reward", "done", "terminated"),
    *("sample_log_prob", "steps_to_next_obs"),
)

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
        with (
            set_exploration_type(self.deterministic_sampling_mode, thread_local=eager),
            set_recurrent_mode(True),
        ):
            return method(self, *args, **kwargs)

    # The compiler limits how often one code object is compiled, so each method gets its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=method.__name__)  # type: ignore[attr-defined]
    wrapper._in_loss_mode = wrapper  # type: ignore[attr-defined]
    return wrapper


class LossModule(NetworkOwner):
    """The base of every loss: a module from a batch to a TensorDict whose ``"loss*"`` entries are minimized.

    In a subclass, ``forward`` and every public method with ``loss`` in its name run in the exploration mode
    ``deterministic_sampling_mode`` and in recurrent mode, and the caller's modes hold again afterwards. A
    subclass registers its networks with ``register_network``, and declares the keys that ``set_keys`` may
    change in a nested dataclass named ``_AcceptedKeys``.

    Args:
        loss_function, loss_critic_type: the distance from a value to its target: ``"smooth_l1"``, ``"l2"``
            or ``"l1"``. A loss passes on those of these arguments that it has, to be checked and kept.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        use_prioritized_weights: weigh rows by ``"priority_weight"`` where the batch has it.
        scalar_output_mode: with ``reduction="none"``, ``"non_tensor"`` keeps ``"alpha"`` and ``"entropy"``.

    A loss's ``functional`` and ``deactivate_vmap`` have no effect, as its networks are plain modules.

    Attributes:
        value_estimator_choices: those that ``make_value_estimator`` takes by name.
        estimator_network_name: the network that the estimator runs, when it is given no values.
        estimator_value_field: the field of ``tensor_keys`` that the estimator knows as ``value``.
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
    use_prioritized_weights: str | bool = False
    scalar_output_mode: str | None = None

    value_estimator_choices: ClassVar[tuple[ValueEstimators, ...]] = tuple(ValueEstimators)
    estimator_network_name: ClassVar[str | None] = None
    estimator_value_field: ClassVar[str] = "value"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_AcceptedKeys" in vars(cls) and "default_keys" not in vars(cls):
            cls.default_keys = cls._AcceptedKeys
        for name in dir(cls):
            if name == "forward" or ("loss" in name and not name.startswith("_")):
                method = inspect.getattr_static(cls, name)
                if inspect.isfunction(method) and getattr(method, "_in_loss_mode", None) is not method:
                    setattr(cls, name, _in_loss_mode(method))

    def __init__(
        self,
        loss_function: Any = ...,
        reduction: Any = ...,
        use_prioritized_weights: Any = ...,
        scalar_output_mode: Any = ...,
        loss_critic_type: Any = ...,
    ) -> None:
        super().__init__()
        for name, value in (("loss_function", loss_function), ("loss_critic_type", loss_critic_type)):
            if value is not ...:
                setattr(self, name, checked_distance(value))
        for name, value, choices in (
            ("reduction", "mean" if reduction is None else reduction, ["mean", "sum", "none"]),
            ("use_prioritized_weights", use_prioritized_weights, ["auto", True, False]),
            ("scalar_output_mode", scalar_output_mode, [None, "exclude", "non_tensor"]),
        ):
            if value in choices:
                setattr(self, name, value)
            elif value is not ...:
                raise ValueError(f"{name} must be one of {choices}, got {value!r}.")
        self._tensor_keys: Any = self._AcceptedKeys()
        self._value_estimator: Any = None
        self.value_type: Any = self.default_value_estimator

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def __setattr__(self, name: str, value: Any) -> None:
        if "_borrowed" not in self.__dict__:  # A subclass may set attributes before it calls __init__.
            super().__setattr__(name, value)
            return
        modules: Any = _torch.children_of(self)
        replaced, estimator = modules.get(name), modules.get("_value_estimator")
        is_off = _torch.buffers_of(self).get(name, False) is None
        # Assigning a coefficient is like building the loss with it.
        if name == "entropy_coeff" and "_head_coefficients" in self.__dict__:
            by_head = isinstance(value, Mapping)
            self._head_coefficients = {key: float(each) for key, each in value.items()} if by_head else None
            value = 0.0 if by_head else value
        if name == "clip_value" and name in _torch.buffers_of(self):
            value = None if value is False or (is_off and value == 0) else value
        if is_off and isinstance(value, Real):
            self.register_coefficient(name, float(value))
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

    def refuse_moved_arguments(self, gamma: float | None, **keys: NestedKey | None) -> None:
        """Refuse the constructor arguments whose job belongs to a method."""
        start = f"{type(self).__name__} takes no"
        if gamma is not None:
            raise TypeError(f"{start} gamma. Call loss.make_value_estimator(gamma={gamma}) instead.")
        for name, key in keys.items():
            if key is not None:
                raise TypeError(
                    f"{start} {name}. Call loss.set_keys({name.removesuffix('_key')}={key!r}) instead."
                )

    def register_coefficient(self, name: str, value: float | Tensor | None, device: Any = None) -> None:
        """Keep a number, or None, as a buffer. Assigning another needs no new recording or compilation."""
        if value is None:
            self.register_buffer(name, None)
            return
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (is_number or (isinstance(value, Tensor) and value.numel() == 1)):
            raise ValueError(f"{name} must be a number or a tensor of one element, got {value!r}.")
        number = torch.tensor(float(value), device="cpu")
        self.register_buffer(name, number.to(device or self.parameter_device(), non_blocking=True))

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
        self.keys_changed()

    def keys_changed(self) -> None:
        """Called by ``set_keys``. Override it to derive again whatever depends on ``tensor_keys``."""

    def _forward_value_estimator_keys(self, **kwargs: Any) -> None:
        if self._value_estimator is None:
            return
        fields = {name: name for name in _ESTIMATOR_KEYS} | {"value": self.estimator_value_field}
        keys = {name: getattr(self._tensor_keys, field, None) for name, field in fields.items()}
        self._value_estimator.set_keys(**{name: key for name, key in keys.items() if key is not None})

    def declare_inputs(self, current: Iterable[Any], following: Iterable[NestedKey]) -> None:
        """Set ``in_keys``: these of the current step, and these with the reward and flags of the next.

        It also builds the default estimator, which a first call cannot do if it is compiled.
        """
        keys, network = self._tensor_keys, self._estimated_network()
        flat = [key for entry in current for key in as_list(entry)]
        after = [next_key(key) for key in (keys.reward, keys.done, keys.terminated, *following)]
        self.in_keys = list(dict.fromkeys(unravel_key(key) for key in flat + after))
        fits = network is None or getattr(keys, self.estimator_value_field) in network.out_keys
        if self._value_estimator is None and fits:
            self.make_value_estimator()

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
                value_type = _as_choice(value_type)
                if value_type not in self.value_estimator_choices:
                    raise NotImplementedError(
                        f"{type(self).__name__} cannot use {value_type}. "
                        f"Choose one of {', '.join(map(str, self.value_estimator_choices))}."
                    )
                cls, settings = _ESTIMATORS[value_type.value], default_value_kwargs(value_type)
                if isinstance(self.__dict__.get("gamma"), Real):
                    settings["gamma"] = self.gamma
            settings |= {"value_network": self._estimated_network(), "device": self.parameter_device()}
            if value_type is ValueEstimators.VTrace:
                settings["actor_network"] = getattr(self, "actor_network", None)
            estimator = cls(**(settings | hyperparams))
        self._value_estimator, self.value_type = estimator, value_type
        self._forward_value_estimator_keys()
        return self

    def _estimated_network(self) -> Any:
        return self.estimator_network_name and getattr(self, self.estimator_network_name)

    def is_overridden(self, cls: type, *names: str) -> bool:
        """Whether any of these methods is not that of ``cls``, and so may lack its optional arguments."""
        return any(
            name in self.__dict__ or getattr(type(self), name) is not getattr(cls, name) for name in names
        )

    def bootstrapped_target(self, batch: TensorDictBase, next_value: Tensor) -> Tensor:
        """The estimator's target; by default ``r + γ ** steps * next_value``, or ``r`` at a termination.

        Both it and ``next_value`` are ``[*batch]``.
        """
        key, next_value = next_key(self._tensor_keys.reward), next_value.unsqueeze(-1)
        require_same_shape(read(batch, key), key, next_value, "the next value")
        return self.value_estimator.value_estimate(batch, next_value=next_value).squeeze(-1)

    def reduce_rows(
        self,
        loss: Tensor,
        batch: TensorDictBase | None,
        *,
        stacked: bool = False,
        reduction: str | None = None,
    ) -> Tensor:
        """Reduce a loss for each row, with the mask of ``batch`` and, if the loss takes them, its weights.

        A ``stacked`` loss is ``[n, *batch]``. ``reduction`` is by default the loss's own.
        """
        shape, weights = loss.shape[1:] if stacked else loss.shape, None
        if batch is not None and self.use_prioritized_weights:
            key = self._tensor_keys.priority_weight
            weights = lookup(batch, key)
            weights = None if weights is None else per_row(weights.detach(), key, shape)
        return reduce_loss(loss, reduction or self.reduction, self.row_mask(batch, shape), weights)

    def row_mask(self, batch: TensorDictBase | None, shape: torch.Size) -> Tensor | None:
        """True on the rows of ``batch`` that count, lined up with ``shape``. None if it has no mask."""
        mask = None
        if batch is not None and self.loss_mask_key is not None:
            for key in _MASK_KEYS if self.loss_mask_key == "auto" else (self.loss_mask_key,):
                entry = lookup(batch, key)
                if entry is not None:
                    entry = per_row(entry, key, shape).bool()
                    mask = entry if mask is None else mask & entry
        return mask

    def write_priority(self, batch: TensorDictBase, td_error: Tensor) -> None:
        """Put ``td_error`` in the batch, where a buffer's ``update_tensordict_priority`` finds it."""
        batch.set(self._tensor_keys.priority, td_error, inplace=batch.is_locked)

    def make_outputs(
        self, terms: dict[str, Any], batch: TensorDictBase | None = None, **scalars: Tensor
    ) -> TensorDictBase:
        """What ``forward`` returns: ``terms`` and ``scalars``.

        With ``reduction="none"`` it has the size of ``batch``, if that is given, and ``scalars`` join only as
        non-tensor data, if ``scalar_output_mode`` asks for that.
        """
        if self.reduction != "none":
            return _tensordict.make({**terms, **scalars}, torch.Size())
        outputs = _tensordict.make(dict(terms), torch.Size() if batch is None else batch.batch_size)
        if self.scalar_output_mode == "non_tensor":
            for name, value in scalars.items():
                outputs.set_non_tensor(name, value)
        return outputs

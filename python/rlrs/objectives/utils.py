"""What a training script needs beside its loss: updaters of the target networks, and one optimizer."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from rlrs import _torch
from rlrs._capture import call_at_each_replay
from rlrs.modules._layers import counting_only
from rlrs.objectives._networks import Frozen, frozen
from rlrs.objectives.common import LossModule, ValueEstimators, default_value_kwargs
from rlrs.objectives.functional import distance_loss

__all__ = [
    "HardUpdate",
    "SoftUpdate",
    "TargetNetUpdater",
    "ValueEstimators",
    "counting_only",
    "default_value_kwargs",
    "distance_loss",
    "group_optimizers",
    "hold_out_net",
]


def _move_buffer(holder: Any, online: Any, name: Any, share: float) -> None:
    targets, sources = (x if type(x) is dict else _torch.buffers_of(x) for x in (holder, online))
    target, source = targets.get(name), sources.get(name)
    if source is None or is_lazy(source) or (target is not None and is_lazy(target)):
        return
    if target is None or target.shape != source.shape:
        setattr(holder, name, source.clone())
    elif share == 1 or not target.is_floating_point():
        target.copy_(source)
    else:
        # An infinity, as in a mask or a first minimum, has no average.
        average = target.lerp(source.to(target.dtype), share)
        target.copy_(torch.where(average.isnan(), source, average))


class TargetNetUpdater:
    """What the updaters share. Making one sets the targets equal to the online networks."""

    def __init__(self, loss_module: LossModule) -> None:
        if not isinstance(loss_module, LossModule):
            raise TypeError(
                f"{type(self).__name__} needs an rlrs.objectives.LossModule, "
                f"got {type(loss_module).__module__}.{type(loss_module).__name__}."
            )
        if not loss_module._target_names():
            raise RuntimeError(
                f"This {type(loss_module).__name__} has no target network to update. Build it with "
                "delay_value, delay_qvalue or delay_actor set to True, or use no updater."
            )
        self.loss_module = loss_module
        loss_module._awaits_updater = False
        loss_module._refresh()
        self.init_()

    def init_(self) -> None:
        """Set every target parameter and buffer to its online value."""
        self._move(1)

    def _move(self, share: float) -> None:
        """Move the targets this share of the way to the online networks."""
        targets, online, buffers = self.loss_module._current_twins()
        with torch.no_grad():
            if targets and share == 1:
                _torch.foreach_copy_(targets, online)
            elif targets:
                _torch.foreach_lerp_(targets, online, share)
            for pair in buffers:
                _move_buffer(*pair, share)

    def step(self) -> None:
        """Call once after each optimizer step."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The updater's own state. The targets are in the loss's ``state_dict``."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what ``state_dict`` gave."""


class SoftUpdate(TargetNetUpdater):
    """Polyak averaging: ``target = eps * target + (1 - eps) * online``.

    Give either ``eps`` or ``tau``, which is ``1 - eps``. Floating-point buffers, such as batch-norm
    statistics, are averaged as the parameters are; other buffers are copied.
    """

    def __init__(
        self, loss_module: LossModule, *, eps: float | None = None, tau: float | None = None
    ) -> None:
        if eps is None and tau is not None:
            eps = 1 - tau
        elif eps is None or tau is not None:
            raise ValueError(f"Give exactly one of eps and tau, got eps={eps} and tau={tau}.")
        if not 0 <= eps <= 1:
            raise ValueError(f"eps and tau must be between 0 and 1, got eps={eps}, that is tau={1 - eps}.")
        if eps < 0.5:
            warnings.warn(
                f"eps={eps} replaces most of the target at every step. eps is the share that is kept, "
                "and tau the share that is replaced.",
                stacklevel=2,
            )
        super().__init__(loss_module)
        self.eps = eps

    def step(self) -> None:
        self._move(1 - self.eps)


class HardUpdate(TargetNetUpdater):
    """Copies parameters and buffers to the targets on every ``value_network_update_interval``-th ``step``."""

    def __init__(self, loss_module: LossModule, *, value_network_update_interval: float = 1000) -> None:
        if not value_network_update_interval >= 0:
            raise ValueError(
                f"value_network_update_interval is a number of steps, got {value_network_update_interval}."
            )
        super().__init__(loss_module)
        self.value_network_update_interval = value_network_update_interval
        self.counter = 0

    def step(self) -> None:
        call_at_each_replay(self._count)

    def _count(self) -> None:
        self.counter += 1
        if self.counter < self.value_network_update_interval:
            return
        self.counter = 0
        self._move(1)

    def state_dict(self) -> dict[str, Any]:
        return {"counter": self.counter}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.counter = state_dict["counter"]


class hold_out_net(contextlib.ContextDecorator):
    """A context, or a decorator, in which gradients pass through ``network`` but reach no parameter of it.

    Afterwards each parameter is as trainable as it was.
    """

    def __init__(self, network: torch.nn.Module) -> None:
        self.network, self._entered = network, list[Frozen]()

    def __enter__(self) -> None:
        self._entered.append(frozen(self.network))
        self._entered[-1].__enter__()

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().__exit__(*exception)


def group_optimizers(*optimizers: Optimizer | None) -> Optimizer:
    """One optimizer with the parameter groups and state of all of these, which must be of one class.

    Each group keeps its own settings, such as its learning rate. ``None`` is skipped.
    """
    present = [optimizer for optimizer in optimizers if optimizer is not None]
    classes: list[Any] = list(dict.fromkeys(type(optimizer) for optimizer in present))
    if len(classes) != 1:
        raise ValueError(
            f"group_optimizers needs optimizers of one class, got {[cls.__name__ for cls in classes]}."
        )
    grouped = classes[0]([group for optimizer in present for group in optimizer.param_groups])
    for optimizer in present:
        grouped.state.update(optimizer.state)
    return grouped

"""The steps of Adam, AdamW, RMSprop and SGD, as equations whose hyperparameters are tensors.

torch's own steps turn the step count and the learning rate into Python numbers, which a recording would
freeze. So a recorded call runs torch's step unrecorded, and its replays run these.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, RMSprop

from rlrs import _torch
from rlrs._capture._recorder import Recorder
from rlrs._capture._state import State

Group = dict[str, Any]
# For each parameter: itself, its gradient, and its state in the order of the rule's keys.
Members = Sequence[Sequence[Tensor]]
# Beside an eps this large, the root of a subnormal float32 is lost in rounding.
_HIDES_SUBNORMALS = 1e-10


def _numbers(lr: Tensor | None, schedule: Tensor) -> list[Tensor]:
    """The learning rate, which may be a tensor of the user's, and the rest of a ``Schedule``."""
    return [schedule[0] if lr is None else lr.reshape(()), *schedule[1:]]


def _flushed(moment: Tensor) -> Tensor:
    """With zeros for subnormal numbers.

    The moments of a unit that gets no gradient decay to those and stay there, and an Intel core takes many
    times as long over each.
    """
    return torch.where(moment.abs() < torch.finfo(moment.dtype).tiny, 0.0, moment)


def adam(rate: Tensor | None, schedule: Tensor, members: Members, **form: bool) -> None:
    lr, weight_decay, eps, rest1, beta2, rest2, log_beta1, log_beta2 = _numbers(rate, schedule)
    scales = []
    for _, _, step, *_ in members:
        step.add_(1)
        # 1 - βᵗ = -expm1(t log β), which keeps its digits where β is close to 1.
        scales.append((lr / (step * log_beta1).expm1(), (-(step * log_beta2).expm1()).rsqrt()))
    for (parameter, grad, _, mean, square, *largest), (size, scale) in zip(members, scales, strict=True):
        grad = -grad if form["maximize"] else grad
        if form["decays"] and form["decoupled"]:
            parameter.mul_(1 - lr * weight_decay)
        elif form["decays"]:
            grad = grad.addcmul(parameter, weight_decay)
        moments = mean.addcmul(grad - mean, rest1), (square * beta2).addcmul(grad * rest2, grad)
        flushes = form["flushes"] and parameter.dtype is torch.float32 and not parameter.is_cuda
        for old, new in zip((mean, square), moments, strict=True):
            old.copy_(_flushed(new) if flushes else new)
        if form["amsgrad"]:
            square = largest[0].copy_(torch.maximum(largest[0], square))
        parameter.addcmul_(mean / (square.sqrt() * scale + eps), size)


def rmsprop(rate: Tensor | None, schedule: Tensor, members: Members, **form: bool) -> None:
    lr, weight_decay, eps, alpha, rest, momentum = _numbers(rate, schedule)
    for parameter, grad, step, square, *others in members:
        step.add_(1)
        grad = -grad if form["maximize"] else grad
        grad = grad.addcmul(parameter, weight_decay) if form["decays"] else grad
        square.copy_((square * alpha).addcmul(grad * rest, grad))
        if form["centered"]:
            mean = others[0].addcmul_(grad - others[0], rest)
            square = square - mean * mean
        direction = grad / (square.sqrt() + eps)
        if form["glides"]:
            direction = others[-1].mul_(momentum).add_(direction)
        parameter.addcmul_(direction, -lr)


def sgd(rate: Tensor | None, schedule: Tensor, members: Members, **form: bool) -> None:
    """With ``stores``, the gradient is left as the direction of the step, as torch's ``foreach`` form can."""
    lr, weight_decay, momentum, rest = _numbers(rate, schedule)
    for parameter, grad, *velocity in members:
        direction = -grad if form["maximize"] else grad
        direction = direction.addcmul(parameter, weight_decay) if form["decays"] else direction
        if velocity:
            velocity[0].mul_(momentum).addcmul_(direction, rest)
            direction = direction.addcmul(velocity[0], momentum) if form["nesterov"] else velocity[0]
        parameter.addcmul_(grad.copy_(direction) if form["stores"] else direction, -lr)


class Settings(NamedTuple):
    """A group's hyperparameters: those that may change at every step, and those that choose the equations."""

    numbers: list[float]
    options: dict[str, bool]
    keys: list[str]


def _log(value: float) -> float:
    return math.log(value) if value else -math.inf


def _adam_settings(group: Group) -> Settings:
    beta1, beta2 = group["betas"]
    flushes = bool(group["eps"] >= _HIDES_SUBNORMALS)
    return Settings(
        [group["eps"], 1 - beta1, beta2, 1 - beta2, _log(beta1), _log(beta2)],
        {"decoupled": group["decoupled_weight_decay"], "amsgrad": group["amsgrad"], "flushes": flushes},
        ["step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]],
    )


def _rmsprop_settings(group: Group) -> Settings:
    centered, glides = group["centered"], group["momentum"] > 0
    return Settings(
        [group["eps"], group["alpha"], 1 - group["alpha"], group["momentum"]],
        {"centered": centered, "glides": glides},
        ["step", "square_avg", *["grad_avg"] * centered, *["momentum_buffer"] * glides],
    )


def _sgd_settings(group: Group) -> Settings:
    keys = ["momentum_buffer"] * (group["momentum"] != 0)
    return Settings([group["momentum"], 1 - group["dampening"]], {"nesterov": group["nesterov"]}, keys)


class Rule(NamedTuple):
    kind: Any
    equations: Callable[..., None]
    settings_of: Callable[[Group], Settings]
    #: The group's entries that its numbers come from, beside those that all optimizers have.
    scheduled: tuple[str, ...]


_RULES = [
    Rule(Adam, adam, _adam_settings, ("betas", "eps")),
    Rule(RMSprop, rmsprop, _rmsprop_settings, ("alpha", "momentum", "eps")),
    Rule(SGD, sgd, _sgd_settings, ("momentum", "dampening")),
]
#: By the id of the code of ``step``.
STEPS = {id(inspect.unwrap(rule.kind.step).__code__): rule for rule in _RULES}


class Schedule:
    """A group's changing hyperparameters, copied into a tensor before each replay."""

    def __init__(self, group: Group, rule: Rule, dtype: torch.dtype) -> None:
        self._group, self._settings_of = group, rule.settings_of
        self._names = ("lr", "weight_decay", "maximize", *rule.scheduled)
        self._seen: list[Any] | None = None
        self.tensor = torch.zeros(2 + len(self._settings_of(group).numbers), dtype=dtype, device="cpu")
        self._array = self.tensor.numpy()

    def values(self) -> list[Any]:
        # A learning rate that is a tensor is an input of the recording.
        group = self._group
        return [id(each) if isinstance(each := group[name], Tensor) else each for name in self._names]

    def refresh(self) -> tuple[dict[str, bool], list[str], int | None]:
        """Brings the tensor up to date, and returns all else that the recording depends on."""
        values = self.values()
        if values != self._seen:
            group = self._group
            numbers, options, keys = self._settings_of(group)
            lr_id = values[0] if isinstance(group["lr"], Tensor) else None
            self._array[:] = [0 if lr_id else group["lr"], group["weight_decay"], *numbers]
            options |= {"maximize": group["maximize"], "decays": group["weight_decay"] != 0}
            self._seen, self._form = values, (options, keys, lr_id)
        return self._form


class Steps:
    """Replaces optimizers' steps in one recording.

    Args:
        recorder: The call's.
        state: The call's, or None if it is only compared with an earlier recording.
        schedules: By the id of their group. With ``state`` they are added; without, they are given.
    """

    def __init__(self, recorder: Recorder, state: State | None, schedules: dict[int, Schedule]) -> None:
        self._recorder, self._state, self._schedules = recorder, state, schedules
        self._frame: FrameType | None = None
        self._groups: list[tuple[Group, list[list[Any]], list[int]]] = []
        #: Each schedule, with its values when its step was taken.
        self.taken: list[tuple[Schedule, list[Any]]] = []
        #: An optimizer had no state for some parameter yet.
        self.was_first = False
        #: The ids of the optimizers' parameters, trained or not, and of their state's tensors.
        self.parameters: set[int] = set()
        self.moments: set[int] = set()

    def _is_usual(self, optimizer: Any, kind: Any) -> bool:
        if self._state is None:
            return all(id(group) in self._schedules for group in optimizer.param_groups)
        # torch.compile wraps this method in each class.
        ours, usual = (inspect.unwrap(_torch.state_initializer(each)) for each in (type(optimizer), kind))
        if id(optimizer) not in self._state.known or ours is not usual:
            return False
        for group in optimizer.param_groups:
            others = [value for name, value in group.items() if name not in ("params", "lr")]
            others += group.get("betas", ())
            dtypes = {parameter.dtype for parameter in group["params"]}
            if any(isinstance(value, Tensor) for value in others) or group["differentiable"]:
                return False
            if not (dtypes <= {torch.float32} or dtypes == {torch.float64}):
                return False
        return all(getattr(optimizer, name, None) is None for name in ("grad_scale", "found_inf"))

    def begin(self, frame: FrameType) -> None:
        recorder, state, rule = self._recorder, self._state, STEPS[id(frame.f_code)]
        optimizer = frame.f_locals["self"]
        if recorder.paused or recorder.refusal or frame.f_locals["closure"] is not None:
            return
        with recorder.pause():
            if not self._is_usual(optimizer, rule.kind):
                return
            if state is not None:
                self._guard(state, optimizer, rule)
            self._groups = []
            for group in optimizer.param_groups:
                keys = self._schedules[id(group)].refresh()[1]
                trained = [parameter for parameter in group["params"] if parameter.grad is not None]
                members = [[p, p.grad, *map(optimizer.state.get(p, {}).get, keys)] for p in trained]
                self.parameters.update(map(id, group["params"]))
                self.moments.update(id(each) for member in members for each in member[2:])
                self._groups.append((group, members, [_torch.version(p.grad) for p in trained]))
        self._frame = frame
        recorder.paused += 1

    def _guard(self, state: State, optimizer: Any, rule: Rule) -> None:
        state.label = f"the state of its {type(optimizer).__name__}"
        for name in ("param_groups", "state"):
            state.use(state.attribute(optimizer, name))
        state.label = f"the options of its {type(optimizer).__name__}"
        for group in optimizer.param_groups:
            if id(group) not in self._schedules:
                dtype = group["params"][0].dtype if group["params"] else torch.float32
                schedule = self._schedules[id(group)] = Schedule(group, rule, dtype)
                state.guard("call", schedule.refresh, None, schedule.refresh())
                state.know(schedule.tensor)
                state.know(group["lr"])

    def end(self, frame: FrameType) -> None:
        if frame is not self._frame:
            return
        equations = STEPS[id(frame.f_code)].equations
        for group, members, versions in self._groups:
            schedule = self._schedules[id(group)]
            options, _, lr_id = schedule.refresh()
            self.taken.append((schedule, schedule.values()))
            if any(tensor is None for member in members for tensor in member):
                self.was_first = True
            elif members:
                stores = versions != [_torch.version(member[1]) for member in members]
                options = options | ({"stores": stores} if equations is sgd else {})
                written = [each for member in members for i, each in enumerate(member) if i != 1 or stores]
                arguments = [group["lr"] if lr_id else None, schedule.tensor, members]
                self._recorder.add(equations, arguments, options, written=written)
        self._frame, self._groups = None, []
        self._recorder.paused -= 1

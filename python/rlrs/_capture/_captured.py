"""``rlrs.capture``: at each call, choosing between a replay, a recording and the function itself."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import sys
import threading
import types
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from rlrs import _torch
from rlrs._capture._arguments import Arguments
from rlrs._capture._observation import Observation, modes
from rlrs._capture._recording import Recording
from rlrs._capture._trace import CaptureError, Rerun, Stale, Unreplayable
from rlrs._core import layouts

#: The kinds of arguments that one function is recorded for, and the states that each kind is recorded in.
MOST_SIGNATURES, MOST_VARIANTS = 32, 8
# Recording is slower than running eagerly, so it has to be earned. A kind of arguments starts with this much
# credit. A recording costs one, or more if the one before was never replayed; this many replays earn one.
_CREDIT, _WASTED, _REPLAYS = 32, 4, 16
# The first calls may set things up. A function that changes Python's state in this many in a row always will.
_UNSETTLED = 4

# torch's own record of which modes are active is not per thread. It is never waited for.
_recording = threading.Lock()


def _unlock_in_child() -> None:
    global _recording
    _recording = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)


class CaptureWarning(UserWarning):
    """A captured function cannot be replayed, and runs eagerly."""

    __module__ = "rlrs"


class Report(str):
    """Text, with its main figures as attributes."""

    calls: int
    replays: int
    #: How many have been made, those that were dropped since included.
    recordings: int
    #: The operators that replays call in torch, and how often in one replay of each recording.
    in_torch: dict[str, int]
    #: Why calls ran eagerly.
    refusals: list[str]


@dataclasses.dataclass
class _Signature:
    """The calls with one kind of arguments, from one thread."""

    recordings: list[Recording] = dataclasses.field(default_factory=list)
    has_run: bool = False
    credit: float = _CREDIT
    #: The last recording has not been replayed.
    is_wasting: bool = False
    #: The variables that the last calls changed.
    changed: tuple[str, ...] = ()
    #: Why calls run eagerly, and the number of the call that tries again.
    refusal: str | None = None
    retry: float = 0


class Captured:
    """A function that ``capture`` has wrapped.

    Args:
        function: What a call does.
        on_refusal: "warn", "raise" or "ignore".
        admits: Asked before each recording. If it says no, the call runs eagerly.
        name: For messages; by default the function's.
        copies: Give each result memory of its own, as ``shortcut`` needs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        on_refusal: str,
        admits: Callable[[], bool] | None = None,
        name: str | None = None,
        copies: bool = False,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._on_refusal, self._admits = function, on_refusal, admits
        self._name = name or getattr(function, "__qualname__", type(function).__name__)
        self._copies = copies
        self._signatures: dict[Any, _Signature] = {}
        self._calls = self._replays = self._recorded = 0
        self._refusals: dict[str, None] = {}
        # The recording that the last call replayed, if it did.
        self._replayed: Recording | None = None

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A copy starts without recordings."""
        is_global = getattr(sys.modules.get(self.__module__), self._name, None) is self
        if is_global and self.__module__ != "__main__":
            return self._name
        return Captured, (self._function, self._on_refusal, self._admits, self._name, self._copies)

    def report(self) -> Report:
        """The recordings, their operations, which of those run in torch, and where the time goes."""
        recordings = [each for signature in list(self._signatures.values()) for each in signature.recordings]
        made = f"{self._recorded} recordings made, {len(recordings)} kept"
        lines = [f"{self._name}: {self._calls:,} calls, {self._replays:,} replays; {made}"]
        lines += [f"recording {number}: {each.describe()}" for number, each in enumerate(recordings, 1)]
        refusals = list(self._refusals)
        text = Report("\n  ".join(lines + [f"ran eagerly: {reason}" for reason in refusals]))
        in_torch: Counter[str] = sum((each.runner.in_torch for each in recordings if each.runner), Counter())
        text.calls, text.replays, text.recordings = self._calls, self._replays, self._recorded
        text.in_torch, text.refusals = dict(in_torch), refusals
        return text

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self._function(*args, **kwargs)
        self._replayed = None
        if _torch.is_observed():
            if _torch.MISSING:
                self._refuse(f"torch {torch.__version__} lacks {_torch.MISSING[0]}, which recording needs")
            return self._function(*args, **kwargs)
        self._calls += 1
        try:
            arguments = Arguments(args, kwargs)
            signature = self._signature(arguments)
        except Unreplayable as reason:
            self._refuse(str(reason))
            return self._function(*args, **kwargs)
        obstacle = None
        for recording in signature.recordings:
            if (found := recording.obstacle(arguments.tensors)) is not None:
                obstacle = obstacle or found
                continue
            if self._calls >= recording.due:
                return self._observe(signature, recording, arguments, args, kwargs)
            try:
                if recording.runner is None:
                    recording.prepare(self._copies)
                result = recording.replay(arguments.tensors, arguments.containers)
            except Stale:
                obstacle = obstacle or "the layout of its tensors, or which of them share memory"
                continue
            except Rerun:
                break
            except Unreplayable as reason:
                signature.recordings.remove(recording)
                self._give_up(signature, str(reason), retries=False)
                break
            self._replays += 1
            self._replayed, signature.is_wasting, signature.changed = recording, False, ()
            if signature.credit < _CREDIT:
                signature.credit += 1 / _REPLAYS
            if obstacle is not None:
                signature.recordings.remove(recording)
                signature.recordings.insert(0, recording)
            return result
        else:
            if signature.refusal is not None and self._calls < signature.retry:
                self._refuse(signature.refusal)
            elif signature.credit < 1 and signature.refusal is None:
                self._give_up(signature, f"{obstacle or 'its state'} keeps changing between calls")
            elif self._admits is not None and not self._admits():
                self._give_up(signature, "it is not known to be free of Python state")
            else:
                return self._observe(signature, None, arguments, args, kwargs)
        return self._function(*args, **kwargs)

    def shortcut(self) -> Shortcut | None:
        """A quicker way to make more calls like the last, if that was a replay and can be made on arrays."""
        recording = self._replayed
        return Shortcut(self, recording) if recording is not None and recording.takes_arrays else None

    def _signature(self, arguments: Arguments) -> _Signature:
        layout = layouts(arguments.tensors)
        if layout is None:
            raise Unreplayable("it is given a tensor that is not dense, or is on a device that has no replay")
        key = threading.get_ident(), modes(), layout, *arguments.key
        signature = self._signatures.get(key)
        if signature is None:
            if len(self._signatures) >= MOST_SIGNATURES:
                # Those of calls that only raised.
                self._signatures = {key: each for key, each in list(self._signatures.items()) if each.has_run}
            if len(self._signatures) >= MOST_SIGNATURES:
                raise Unreplayable(
                    f"it has been called with more than {MOST_SIGNATURES} kinds of arguments. Each shape, "
                    "dtype, set of keys and constant is a kind: pass a number that changes as a tensor"
                )
            signature = self._signatures[key] = _Signature()
        return signature

    def _observe(
        self, signature: _Signature, earlier: Recording | None, arguments: Arguments, args: Any, kwargs: Any
    ) -> Any:
        """Runs the function, and makes a recording of it; or compares it with an ``earlier`` one."""
        lock = _recording
        if not lock.acquire(blocking=False):
            return self._function(*args, **kwargs)
        try:
            observation = Observation(arguments, earlier.observation if earlier else None)
            result = observation.run(self._function, args, kwargs)
        finally:
            lock.release()
        signature.has_run = True
        if earlier is not None:
            signature.recordings.remove(earlier)
        try:
            behaviour = observation.conclude(result)
            if behaviour is None:
                self._note_change(signature, str(observation.changed_state))
            elif earlier is None:
                signature.recordings.insert(0, Recording(observation, behaviour))
                del signature.recordings[MOST_VARIANTS:]
                signature.credit = max(signature.credit - (_WASTED if signature.is_wasting else 1), 0)
                signature.is_wasting, signature.refusal, signature.changed = True, None, ()
                self._recorded += 1
            elif behaviour.inputs_moved(earlier.behaviour):
                signature.credit -= 1
            elif (difference := earlier.behaviour.difference(behaviour)) is not None:
                raise Unreplayable(f"two calls differed {difference}, through something that is out of sight")
            else:
                earlier.due = 2 * self._calls
                signature.recordings.insert(0, earlier)
        except Unreplayable as reason:
            # Where a recording turned out wrong, no later one can be trusted either.
            if earlier is not None:
                signature.recordings.clear()
            self._give_up(signature, str(reason), retries=earlier is None, depth=5)
        return result

    def _note_change(self, signature: _Signature, variable: str) -> None:
        signature.changed += (variable,)
        if signature.changed.count(variable) > 1 or len(signature.changed) >= _UNSETTLED:
            raise Unreplayable(f"it changes {variable}, which a replay would not")

    def _give_up(self, signature: _Signature, reason: str, *, retries: bool = True, depth: int = 4) -> None:
        signature.has_run = True
        signature.refusal, signature.retry = reason, 2 * self._calls + 8 if retries else math.inf
        self._refuse(reason, depth - 1)

    def _refuse(self, reason: str, depth: int = 2) -> None:
        """``depth`` counts the frames of this class, this one included."""
        is_new = reason not in self._refusals
        self._refusals[reason] = None
        if self._on_refusal == "raise":
            raise CaptureError(f"{self._name} cannot be replayed: {reason}.") from None
        if is_new and self._on_refusal == "warn":
            warnings.warn(f"{self._name} runs eagerly: {reason}.", CaptureWarning, stacklevel=depth + 1)


class Shortcut:
    """Replays one recording, which returns a flat dict, on arguments that are tensors or NumPy arrays."""

    def __init__(self, captured: Captured, recording: Recording) -> None:
        self._captured, self._recording = captured, recording
        self._rest = recording.values([]) + recording.runner.extras
        self._run, self._draws = recording.runner.program.run, recording.runner.draws
        self._places = list(recording.behaviour.returned.parts.items())  # type: ignore[union-attr]
        self._threads, self._uses = 1, 0

    def is_current(self) -> bool:
        """Whether the recording still stands for a call, and is not due to be compared with one."""
        captured, recording, uses = self._captured, self._recording, self._uses
        captured._calls += uses
        captured._replays += uses
        recording.replays += uses
        self._threads, self._uses = torch.get_num_threads(), 0
        is_due = captured._calls + 1 >= recording.due
        return not is_due and recording.suits_thread() and recording.obstacle([]) is None

    def __call__(self, values: list[Any]) -> dict[Any, Any] | None:
        """The result, as arrays; or None, with nothing done, if an ordinary call must be made instead."""
        values += self._rest
        if self._run(0, values, self._draws, self._threads, False, True) is not None:
            return None
        self._uses += 1
        result = {}
        for key, place in self._places:
            result[key] = values[place]
        return result


def capture(function: Callable[..., Any] | None = None, /, *, strict: bool = False) -> Any:
    """Makes a function of tensors faster, by recording its operations and replaying them without Python.

    Each call has the effect of one eager call, to within rounding: on parameters, gradients, optimizers and
    arguments alike. A replay runs in Rust on the CPU, and as a CUDA graph on a GPU.

    Args:
        function: It takes tensors, TensorDicts, containers of them and constants. Without it, a decorator.
        strict: Where the function cannot be replayed, raise ``CaptureError``. Otherwise it runs eagerly,
            with one ``CaptureWarning``.

    Returns:
        A function with the same arguments, and a method ``report()``.

    >>> import torch
    >>> weight = torch.ones(3, requires_grad=True)
    >>> optimizer = torch.optim.SGD([weight], lr=0.25)
    >>> @capture
    ... def update(target):
    ...     optimizer.zero_grad()
    ...     (weight - target).square().sum().backward()
    ...     optimizer.step()
    >>> for _ in range(50):
    ...     update(torch.arange(3.0))
    >>> weight.detach().round()
    tensor([0., 1., 2.])
    """
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, but got {strict!r}.")
    if function is None:
        return functools.partial(capture, strict=strict)
    if not callable(function):
        raise TypeError(f"capture takes a function, but got {type(function).__name__}.")
    return Captured(function, "raise" if strict else "warn")

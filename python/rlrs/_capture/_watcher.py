"""Following Python, line by line, through a call that is being recorded."""

from __future__ import annotations

import importlib.util
import operator
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rlrs._capture._bytecode import Chain, chains_by_line
from rlrs._capture._inspection import UNKNOWN, Author, author
from rlrs._capture._optimizers import STEPS, Steps
from rlrs._capture._recorder import Recorder
from rlrs._capture._state import State
from rlrs._capture._trace import Unreplayable

_MODULE_GETATTR = nn.Module.__getattr__.__code__
# Built-in methods and functions that take a tensor's values, or a generator's, past the dispatcher.
_LEAKS = {
    "numpy": "it hands a tensor to NumPy",
    "tolist": "it reads a tensor's values in Python, as .tolist() and print do",
    "apply_": "it reads a tensor's values in Python",
    "map_": "it reads a tensor's values in Python",
    "_to_dlpack": "it hands a tensor's memory to other code",
    "_to_dlpack_versioned": "it hands a tensor's memory to other code",
}
_GETTERS = (operator.attrgetter, operator.itemgetter)
_SEEDING = {"manual_seed", "seed", "set_state", "get_state", "set_offset"}
_ENTROPY = {"urandom", "getrandom"}


class Label:
    """A chain and its line, as text only if a message needs it."""

    __slots__ = ("chain", "file", "line")

    def __init__(self, chain: Any, frame: FrameType) -> None:
        self.chain, self.file, self.line = chain, frame.f_code.co_filename, frame.f_lineno

    def __str__(self) -> str:
        return f"`{self.chain}` ({self.file}:{self.line})"


class Watcher:
    """Python's trace function, which tells ``state`` what each line reads, and its profile function."""

    def __init__(self, recorder: Recorder, state: State | None, steps: Steps) -> None:
        self._recorder, self._state, self._steps = recorder, state, steps
        # The frame whose line reads attributes by name from objects that the bytecode does not show.
        self._reflecting: FrameType | None = None

    def profile(self, frame: FrameType, event: str, called: Any) -> None:
        recorder = self._recorder
        if event == "c_call":
            name = called.__name__
            if recorder.paused:
                return
            if name in _LEAKS and (name[0] == "_" or isinstance(called.__self__, Tensor)):
                recorder.refuse(_LEAKS[name])
            elif name == "data_ptr" and author(frame.f_code.co_filename) is Author.USER:
                recorder.refuse(_LEAKS["_to_dlpack"])
            elif name in _SEEDING and isinstance(called.__self__, torch.Generator):
                recorder.refuse("it reads or sets a generator's state")
            elif name in _ENTROPY:
                recorder.refuse("it draws random numbers outside torch")
        elif id(frame.f_code) in STEPS:
            if event == "call":
                self._steps.begin(frame)
            elif event == "return":
                self._steps.end(frame)

    def _refuse(self, error: Exception) -> None:
        """Looking at any object can raise, and a trace function's error would land in the user's code."""
        is_ours = isinstance(error, Unreplayable)
        self._recorder.refuse(str(error) if is_ours else f"what it reads cannot be followed ({error!r})")

    def trace(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any] | None:
        state, code = self._state, frame.f_code
        if state is None or self._recorder.paused or self._recorder.refusal:
            return None
        reader = author(code.co_filename)
        if reader is Author.CAPTURE:
            return None
        state.reader = reader
        try:
            state.enter(code, lambda name: Label(name, frame))
            if code is _MODULE_GETATTR:
                module, name = frame.f_locals["self"], frame.f_locals["name"]
                state.label = Label(f"{type(module).__name__}.{name}", frame)
                state.use(state.attribute(module, name))
                return None
        except Exception as error:
            self._refuse(error)
        chains = chains_by_line(code, code.co_filename)

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            if frame is self._reflecting:
                self._reflecting = None
            found = chains.get(frame.f_lineno) if event == "line" else None
            if found and not (self._recorder.paused or self._recorder.refusal):
                state.reader, variables = reader, frame.f_locals
                self._recorder.paused += 1
                try:
                    values = [_follow(state, chain, frame, variables) for chain in found]
                    if reader is Author.USER:
                        if self._reflecting is None and any(map(_hides_holder, found, values)):
                            self._reflecting = frame
                        for value in values if self._reflecting is not None else ():
                            state.reflect(value, ())
                except Exception as error:
                    self._refuse(error)
                finally:
                    self._recorder.paused -= 1
            return on_line

        return on_line


def _hides_holder(chain: Chain, value: Any) -> bool:
    """Whether attributes are read by name from what a call returns, or by one of ``operator``'s getters."""
    if any(value is getter or type(value) is getter for getter in _GETTERS):
        return True
    return chain.is_reflected and (value is UNKNOWN or type(value) in (FunctionType, MethodType))


def _follow(state: State, chain: Chain, frame: FrameType, variables: Any) -> Any:
    """Guards what ``chain`` reads, and returns its value."""
    value, name = UNKNOWN, chain.variable
    if name is not None and not (chain.is_global or chain.is_imported):
        value = variables.get(name, UNKNOWN)
        if type(value) is Tensor and id(value) not in state.known:
            return value
    state.label = Label(chain, frame)
    if name is not None and chain.is_imported:
        if state.reader is not Author.USER:
            return UNKNOWN
        module = importlib.util.resolve_name(name, frame.f_globals.get("__package__"))
        value = state.variable(sys.modules, module)
    if name is not None and chain.is_global:
        if name == "globals":
            for constant in frame.f_code.co_consts:
                if type(constant) is str and constant in frame.f_globals:
                    state.use(state.variable(frame.f_globals, constant))
        value = state.variable(frame.f_globals, name)
    reflected, is_lost = chain.is_reflected, name is None or (value is UNKNOWN and not chain.is_global)
    for key, is_item, is_method in chain.steps:
        if value is UNKNOWN:
            if is_lost:
                state.read_anywhere(key, is_item, is_method)
            continue
        if key == "__dict__" and not is_item:
            reflected = True
            break
        is_lost = not isinstance(value, Tensor)
        value = state.item(value, key) if is_item else state.attribute(value, key)
    state.use(value, passed=True)
    if reflected:
        state.reflect(value, (*frame.f_code.co_consts, *variables.values()))
    for key in getattr(value, "__match_args__", ()) if chain.is_pattern else ():
        state.read_anywhere(key, False, False)
    return value

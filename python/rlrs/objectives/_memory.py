"""Running a recurrent network on stored steps, so that it gives what it would have given step by step.

A network counts as recurrent if it reads ``"is_init"``. Over the steps themselves it runs in recurrent mode.
A next observation belongs to no such sequence: it is one step on from the state that follows its own step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor

from rlrs.modules._recurrent import INIT, RecurrentModule, require_own_states, time_dim
from rlrs.modules._recurrent_mode import keeping_states, require_mode_followed, set_recurrent_mode
from rlrs.objectives._row_order import Rows, widen


class Memory:
    """The recurrent parts of ``network``, for ``batch``, which has time along ``dim``."""

    def __init__(self, network: Any, batch: TensorDictBase, dim: int | None = None) -> None:
        self._batch, self._dim = batch, time_dim(batch) if dim is None else dim
        parts = list(network.modules()) if hasattr(network, "modules") else []
        ours = [part for part in parts if isinstance(part, RecurrentModule)]
        for part in ours:
            part.require_state_under_next()
        #: The keys of the states that can be computed anew for each step.
        self.computed = [key for part in ours for key, _ in part.state_keys]
        require_own_states(ours)
        require_mode_followed(parts)
        with set_recurrent_mode(False):  # Another library's modules may have a mode of their own switched on.
            self._only_sequences = any(getattr(part, "recurrent_mode", None) is True for part in parts)
        following = [unravel_key(("next", key)) for key in self.computed]
        self._reads_states = any(key in following for part in parts for key in getattr(part, "in_keys", ()))
        self._hidden = [key for key in following if key not in getattr(network, "out_keys", following)]
        written = [*getattr(network, "out_keys", ()), *following]
        self._states = [key for key in network.in_keys if unravel_key(("next", key)) in written]
        self._actions = [key for key in network.in_keys if key == "action" or key[-1] == "action"]
        observed = [key for key in (*network.in_keys, "step_count") if key not in (INIT, *self._states)]
        # "is_init", also set wherever else a sequence has to start again from the stored state.
        self._rows, self._starts = Rows(batch, self._dim), batch.get(INIT, None)
        if self._starts is not None and self._dim >= 0 and (self.computed or self._only_sequences):
            breaks = self._rows.breaks(self._states, observed) if batch.numel() else None
            if breaks is not None:
                self._starts = self._starts.bool() | widen(breaks, self._starts)

    def ends(self) -> Tensor:
        """The steps that come just before a start, in the shape of the batch."""
        return self._rows.any(self._starts).roll(-1, self._dim)

    def as_sequences(self, inputs: TensorDictBase) -> TensorDictBase:
        """Mark in ``inputs`` where sequences start, and which dimension is time."""
        if (starts := self._starts) is not None:
            own = inputs.get(INIT, None)
            inputs.set(INIT, starts if own is None or own is starts else starts.bool() | own.bool())
        if self._dim != time_dim(inputs):
            inputs.names = ["time" if dim == self._dim else None for dim in range(inputs.ndim)]
        return inputs

    def remember(self, run: Callable[[TensorDictBase], Any], inputs: TensorDictBase) -> Any:
        """``run`` on the steps, as sequences, with the state after each left under ``inputs["next"]``."""
        if self._hidden:
            raise ValueError(
                f"The network's out_keys leave out {self._hidden}, the state that a next observation meets. "
                "Add that to the keys that it selects."
            )
        with set_recurrent_mode(True), keeping_states("all"):
            return run(self.as_sequences(inputs))

    def at_steps(self, run: Callable[[TensorDictBase], Any], inputs: TensorDictBase) -> Any:
        """``run`` on the steps. Actions other than the batch's were never taken, so they enter no memory."""
        taken = {key: self._batch.get(key, None) for key in self._actions if self.computed}
        taken = {key: each for key, each in taken.items() if each is not None and each is not inputs.get(key)}
        if not taken:
            with keeping_states("all" if self._reads_states else "none"):
                return run(self.as_sequences(inputs))
        history = inputs.copy().update({key: each.detach() for key, each in taken.items()})
        self.remember(run, history)
        for key in self.computed:
            inputs.set(key, self._before(key, history))
        return self._one_step(run, inputs)

    def _before(self, key: NestedKey, history: TensorDictBase) -> Tensor:
        """The state that each step met in ``remember``."""
        dim, starts = self._dim, self._rows.any(history[INIT])
        is_first = torch.arange(starts.shape[dim], device=starts.device) == 0
        starts, before = starts | widen(is_first, starts[(0,) * dim]), history["next", key].roll(1, dim)
        return torch.where(widen(starts, before), history.get(key, 0), before)

    def store_if_lacking(self, history: TensorDictBase) -> None:
        """Give the batch the states from ``remember`` where it has none, or nothing but a primer's zeros.

        A network that did not run in the collector then has its memory in any minibatch of these steps.
        """
        for key in self.computed if self._rows.steps is None else ():
            own, after = self._batch.get(key, None), self._batch.get(("next", key), None)
            found = self._before(key, history).detach(), history["next", key].detach()
            if own is not None and after is not None:
                is_stored = own.any() | after.any()
                found = (
                    torch.where(is_stored, own, found[0].to(own)),
                    torch.where(is_stored, after, found[1].to(after)),
                )
            elif own is not None or after is not None:
                continue
            self._batch.set(key, found[0]).set(("next", key), found[1])

    def _one_step(self, run: Callable[[TensorDictBase], Any], inputs: TensorDictBase) -> Any:
        if self.computed:
            inputs.set(INIT, torch.zeros_like(self._batch.get(INIT)))
        with set_recurrent_mode(False):
            return run(inputs)

    def at_next(
        self, run: Callable[[TensorDictBase], Any], inputs: TensorDictBase, history: TensorDictBase | None
    ) -> Any:
        """``run`` on the next observations. For ``computed`` states, ``history`` is from ``remember``."""
        for key in self.computed if history is not None else ():
            inputs.set(key, self._before_next(key, history))
        has_states = bool(self._states) and all(inputs.get(key, None) is not None for key in self._states)
        if self._only_sequences or not (has_states or self.computed):
            # With no state to step from, they are a sequence too, which starts where that of the steps does.
            with set_recurrent_mode(True):
                return run(self.as_sequences(inputs))
        return self._one_step(run, inputs)

    def _before_next(self, key: NestedKey, history: Any) -> Tensor:
        """The state that each next observation meets, which for n-step rows is that after a later step."""
        rows, after = self._rows, history["next", key]
        if rows.steps is None:
            return after
        stored = self._batch.get(("next", key), None)
        if stored is None:
            raise KeyError(
                "These rows look several steps ahead, past the end of their sequence, so the batch needs "
                f"the stored state {('next', key)!r}. Run this network in the collector's policy."
            )
        place, is_inside = rows.ahead(rows.any(history[INIT]), rows.steps - 1)
        return torch.where(widen(is_inside, after), rows.at(after, place), stored)


def memory_of(network: Any, batch: TensorDictBase, dim: int) -> Memory | None:
    """None if ``network`` is not recurrent."""
    return Memory(network, batch, dim) if INIT in getattr(network, "in_keys", ()) else None


def as_sequences(network: Any, batch: TensorDictBase, inputs: TensorDictBase, dim: int) -> TensorDictBase:
    """``inputs``, which are taken from ``batch``, with what ``network`` needs if it is recurrent."""
    memory = memory_of(network, batch, dim)
    return inputs if memory is None else memory.as_sequences(inputs)

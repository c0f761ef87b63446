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

from rlrs.modules._recurrent import INIT, RecurrentModule, time_dim
from rlrs.modules._recurrent_mode import keeping_states, require_mode_followed, set_recurrent_mode

_STEPS = "steps_to_next_obs"


def _widen(flags: Tensor, like: Tensor) -> Tensor:
    return flags.reshape((*flags.shape, *[1] * (like.ndim - flags.ndim)))


def _differ(batch: TensorDictBase, one: Any, other: Any, dim: int) -> Tensor | None:
    """Whether ``one`` at each step is not ``other`` at the step before. None if they cannot be compared."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor) and one.shape == other.shape):
        return None
    return (one != other.roll(1, dim)).reshape(*batch.shape, -1).any(-1)


def _any_jump(batch: TensorDictBase, keys: list[NestedKey], dim: int) -> Tensor | None:
    """Whether each step has, at any of ``keys``, something else than the step before had under "next"."""
    jumps = [_differ(batch, batch.get(key, None), batch.get(("next", key), None), dim) for key in keys]
    found = [each for each in jumps if each is not None]
    return torch.stack(found).any(0) if found else None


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
        if len(set(self.computed)) < len(self.computed):
            raise ValueError(
                f"The network's recurrent modules have their states at {self.computed}, and so overwrite "
                "each other's. Give each keys of its own."
            )
        require_mode_followed(parts)
        with set_recurrent_mode(False):  # Another library's modules may have a mode of their own switched on.
            self._only_sequences = any(getattr(part, "recurrent_mode", None) is True for part in parts)
        written = [*getattr(network, "out_keys", ()), *(unravel_key(("next", key)) for key in self.computed)]
        self._states = [key for key in network.in_keys if unravel_key(("next", key)) in written]
        self._actions = [key for key in network.in_keys if key == "action" or key[-1] == "action"]
        self._observed = [key for key in (*network.in_keys, "step_count") if key not in (INIT, *self._states)]

    def _breaks(self) -> Tensor | None:
        """The steps that do not follow the one before them, as in shuffled rows or flattened environments.

        Either a state or an observation may have been changed since it was stored, so it takes both.
        """
        batch, dim = self._batch, self._dim
        ids = batch.get(("collector", "traj_ids"), None)
        breaks = _differ(batch, ids, ids, dim)
        states = None if batch.get(_STEPS, None) is not None else _any_jump(batch, self._states, dim)
        observed = None if states is None else _any_jump(batch, self._observed, dim)
        if states is None or observed is None:
            return breaks
        return states & observed if breaks is None else breaks | (states & observed)

    def starts(self) -> Tensor | None:
        """``"is_init"``, also set wherever else a sequence has to start again from the stored state."""
        flags = self._batch.get(INIT, None)
        if flags is None or self._dim < 0 or not (self.computed or self._only_sequences):
            return flags
        breaks = self._breaks()
        return flags if breaks is None else flags.bool() | _widen(breaks, flags)

    def ends(self) -> Tensor:
        """The steps that come just before a start, in the shape of the batch."""
        return self._per_step(self.starts()).roll(-1, self._dim)

    def as_sequences(self, inputs: TensorDictBase) -> TensorDictBase:
        """Mark in ``inputs`` where sequences start, and which dimension is time."""
        if (starts := self.starts()) is not None:
            own = inputs.get(INIT, None)
            inputs.set(INIT, starts if own is None or own is starts else starts.bool() | own.bool())
        if self._dim != time_dim(inputs):
            inputs.names = ["time" if dim == self._dim else None for dim in range(inputs.ndim)]
        return inputs

    def remember(self, run: Callable[[TensorDictBase], Any], inputs: TensorDictBase) -> Any:
        """``run`` on the steps, as sequences, with the state after each left under ``inputs["next"]``."""
        with set_recurrent_mode(True), keeping_states():
            return run(self.as_sequences(inputs))

    def at_steps(self, run: Callable[[TensorDictBase], Any], inputs: TensorDictBase) -> Any:
        """``run`` on the steps. Actions other than the batch's were never taken, so they enter no memory."""
        taken = {key: self._batch.get(key, None) for key in self._actions if self.computed}
        taken = {key: each for key, each in taken.items() if each is not None and each is not inputs.get(key)}
        if not taken:
            return run(self.as_sequences(inputs))
        history = inputs.copy().update({key: each.detach() for key, each in taken.items()})
        self.remember(run, history)
        dim, starts = self._dim, self._per_step(history[INIT])
        is_first = torch.arange(starts.shape[dim], device=starts.device) == 0
        starts = starts | _widen(is_first, starts[(0,) * dim])
        for key in self.computed:
            before = history["next", key].roll(1, dim)
            inputs.set(key, torch.where(_widen(starts, before), history.get(key, 0), before))
        return self._one_step(run, inputs)

    def _per_step(self, flags: Any) -> Tensor:
        return flags.reshape(*self._batch.shape, -1).any(-1)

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
        batch, dim, after = self._batch, self._dim, history["next", key]
        steps = batch.get(_STEPS, None)
        if steps is None:
            return after
        stored = batch.get(("next", key), None)
        if stored is None:
            raise KeyError(
                "These rows look several steps ahead, past the end of their sequence, so the batch needs "
                f"the stored state {('next', key)!r}. Run this network in the collector's policy."
            )
        length = batch.shape[dim]
        now = torch.arange(length, device=after.device).view(length, *[1] * (batch.ndim - 1 - dim))
        later = now + steps.reshape(*batch.shape, -1)[..., 0].long() - 1
        index = later.clamp(0, length - 1)
        run = self._per_step(history[INIT]).cumsum(dim)
        is_inside = (later < length) & (run.gather(dim, index) == run)
        found = after.gather(dim, _widen(index, after).expand(after.shape))
        return torch.where(_widen(is_inside, after), found, stored)


def memory_of(network: Any, batch: TensorDictBase, dim: int) -> Memory | None:
    """None if ``network`` is not recurrent."""
    return Memory(network, batch, dim) if INIT in getattr(network, "in_keys", ()) else None


def as_sequences(network: Any, batch: TensorDictBase, inputs: TensorDictBase, dim: int) -> TensorDictBase:
    """``inputs``, which are taken from ``batch``, with what ``network`` needs if it is recurrent."""
    memory = memory_of(network, batch, dim)
    return inputs if memory is None else memory.as_sequences(inputs)

"""Finding the rows of a batch that do not follow the row before them, for a recurrent network.

The witness is the stored state: what a step left under ``"next"`` is what its successor started from. Equal
observations prove nothing, since in a memory task most are equal. A needless break costs only the gradient
across it, while a missed one gives a row another's memory, so in doubt there is a break.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from rlrs.modules._recurrent import INIT, is_traced

STEPS = "steps_to_next_obs"
# A state that the same weights have computed again may differ by rounding.
_ROUNDING = 1e-5


def widen(flags: Tensor, like: Tensor) -> Tensor:
    return flags.reshape((*flags.shape, *[1] * (like.ndim - flags.ndim)))


class Rows:
    """The rows of ``batch``, which has time along ``dim``. Flags and counts have the batch's shape."""

    def __init__(self, batch: TensorDictBase, dim: int) -> None:
        self._batch, self._dim = batch, dim
        steps = batch.get(STEPS, None)
        #: How far ahead each row's "next" lies. None stands for one step.
        self.steps = None if steps is None else steps.reshape(*batch.shape, -1)[..., 0].long()

    def any(self, flags: Tensor) -> Tensor:
        """Whether each row has any of ``flags`` set."""
        return flags.reshape(*self._batch.shape, -1).bool().any(-1)

    def ahead(self, starts: Tensor, steps: Tensor | int) -> tuple[Tensor, Tensor]:
        """The place ``steps`` after each row, and whether it is in the batch with no start on the way."""
        dim, length = self._dim, starts.shape[self._dim]
        now = torch.arange(length, device=starts.device).view(length, *[1] * (starts.ndim - 1 - dim))
        later, run = (now + steps).expand(starts.shape), starts.cumsum(dim)
        place = later.clamp(0, length - 1)
        return place, (later < length) & (run.gather(dim, place) == run)

    def at(self, values: Tensor, place: Tensor) -> Tensor:
        return values.gather(self._dim, widen(place, values).expand(values.shape))

    def _twins(self, keys: Iterable[NestedKey]) -> list[tuple[Tensor, Tensor]]:
        """Each entry that is also under "next": its own values, and those."""
        pairs = [(self._batch.get(key, None), self._batch.get(("next", key), None)) for key in keys]
        return [
            (own.detach(), after.detach())
            for own, after in pairs
            if isinstance(own, Tensor) and isinstance(after, Tensor) and own.shape == after.shape
        ]

    def _differ(self, one: Tensor, other: Tensor) -> Tensor:
        if one.is_floating_point() and other.is_floating_point() and one.numel():
            return (one - other).abs().reshape(*self._batch.shape, -1).amax(-1) > _ROUNDING
        return self.any(one != other)

    def breaks(self, state_keys: list[NestedKey], observed_keys: list[NestedKey]) -> Tensor | None:
        """The rows that do not follow the one before. None stands for no row."""
        batch, dim = self._batch, self._dim
        ids, states = batch.get(("collector", "traj_ids"), None), self._twins(state_keys)
        new_id = self._differ(ids, ids.roll(1, dim)) if isinstance(ids, Tensor) else None
        firsts, real = self.any(batch.get(INIT)), batch.get(("collector", "mask"), None)
        starts = firsts if real is None else firsts | ~self.any(real)
        place, checked = self.ahead(starts, 1)
        is_tail = None
        if self.steps is not None:
            # The windows at an episode's end all stop at one step, so there neighbours have the same "next".
            is_tail = checked & (self.steps.roll(-1, dim) == self.steps - 1)
            place, checked = self.ahead(starts, self.steps)
            checked = checked | is_tail

        def expected(own: Tensor, after: Tensor) -> Tensor:
            """What each row has under "next", if the rows are in order."""
            if is_tail is None:
                return own.roll(-1, dim)
            return torch.where(widen(is_tail, own), after.roll(-1, dim), self.at(own, place))

        def either(flags: Iterable[Tensor]) -> Tensor:
            return checked & functools.reduce(torch.logical_or, flags, torch.zeros_like(checked))

        def is_usual(flags: Tensor) -> Tensor:
            return 2 * (checked & flags).sum() >= checked.sum()

        if not states and new_id is not None:  # Where most ids change, the rows are shuffled.
            return new_id | (checked.any() & is_usual(new_id.roll(-1, dim)))
        states = [(expected(own, after), after) for own, after in states]
        jumps = either(self._differ(*pair) for pair in states)
        if states and jumps.is_cpu and not is_traced(jumps) and checked.any() and not jumps.any():
            return new_id

        observed = self._twins(observed_keys)
        denied = either(self._differ(expected(own, after), after) for own, after in observed)
        if not states:  # Observations that seldom fit have been changed, as by an augmentation.
            return (denied & ~is_usual(denied)).roll(1, dim)
        denied = denied if new_id is None else denied | (checked & new_id.roll(-1, dim))
        # Zeros say nothing: a call in recurrent mode leaves them under "next", as do random frames.
        is_known = either(self.any(one) & self.any(other) for one, other in states)
        ends = jumps & (denied | is_known)
        # If most states do not fit, the rows are shuffled; unless the observations keep changing just as
        # "next" foretells. Then it is the states that were written over.
        foretold = either(self._differ(*pair) for pair in observed) & ~denied
        done = batch.get(("next", "done"), None)
        sudden = firsts if done is None else firsts & ~self.any(done).roll(1, dim)
        is_in_order = (
            foretold.sum() > 4 * (denied.sum() + sudden.narrow(dim, 1, sudden.shape[dim] - 1).sum()) + 3
        )
        shuffled = jumps if self.steps is None else torch.ones_like(jumps)
        ends = torch.where(is_usual(ends), torch.where(is_in_order, jumps & denied, shuffled), ends)
        return ends.roll(1, dim) if new_id is None else ends.roll(1, dim) | new_id

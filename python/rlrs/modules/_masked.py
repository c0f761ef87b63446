"""Categorical distributions over the actions that are allowed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, distributions

from rlrs import _torch
from rlrs._arguments import require_defaults
from rlrs._transfer import beside


def _logarithm(probs: Tensor) -> Tensor:
    """With no gradient at 0, where it would be NaN."""
    is_zero = probs == 0
    return probs.masked_fill(is_zero, 1).log().masked_fill(is_zero, -math.inf)


class MaskedCategorical(distributions.Categorical):
    """A categorical distribution in which some actions are forbidden. Give ``mask`` or ``indices``.

    A row may allow nothing, as padding or the last state of a game does. Its ``probs`` are then uniform, so
    that a loss stays finite, but ``sample`` and ``mode`` raise, unless ``neg_inf`` is finite.

    Args:
        logits: Unnormalized log-probabilities, ``[*batch, n]``.
        probs: Or probabilities.
        mask: False or 0 where an action is forbidden. It broadcasts to ``[*batch, n]``.
        indices: The allowed actions, ``[*batch, k]``. ``logits`` and ``probs`` are then those of these ``k``.
        neg_inf: The logit of a forbidden action.
        padding_value: An entry of ``indices`` that stands for no action.
        use_cross_entropy: Has no effect.
        padding_side: Kept as an attribute.

    >>> MaskedCategorical(torch.tensor([0.0, 9.0, 0.0]), mask=torch.tensor([True, False, True])).probs
    tensor([0.5000, 0.0000, 0.5000])
    """

    def __init__(
        self,
        logits: Tensor | None = None,
        probs: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        indices: Tensor | None = None,
        neg_inf: float = -math.inf,
        padding_value: int | None = None,
        use_cross_entropy: bool = True,
        padding_side: str = "left",
    ) -> None:
        name, given = type(self).__name__, logits if probs is None else probs
        if given is None or (logits is None) == (probs is None):
            raise ValueError(f"{name} takes exactly one of logits and probs.")
        logits = given if probs is None else _logarithm(probs)
        self.num_samples, self.neg_inf, self.indices = logits.shape[-1], neg_inf, None
        self.padding_value, self.padding_side = padding_value or 0, padding_side
        if indices is not None and mask is None:
            indices = beside(indices, logits).long().expand(*logits.shape[:-1], -1)
            mask = (
                torch.ones_like(indices, dtype=torch.bool)
                if padding_value is None
                else indices != padding_value
            )
            self.indices = indices * mask
            logits = logits.gather(-1, self.indices)
        elif mask is None or indices is not None:
            raise ValueError(f"{name} takes exactly one of mask and indices.")
        elif mask.is_floating_point() or mask.shape[-1:] != logits.shape[-1:] or mask.ndim > logits.ndim > 1:
            raise ValueError(
                f"{name} needs a mask of bools or integers that broadcasts to the logits' shape, "
                f"{list(logits.shape)}, but got {mask.dtype} of shape {list(mask.shape)}."
            )
        self._allowed = beside(mask, logits).bool()
        self._has_choice = self._allowed.any(-1, keepdim=True)
        logits = logits.masked_fill(~self._allowed, neg_inf).masked_fill(~self._has_choice, 0)
        # On a GPU torch's checks are a wait, so there only ``sample`` and ``mode`` check.
        super().__init__(logits=logits, validate_args=None if logits.is_cpu else False)

    @property
    def mask(self) -> Tensor:
        if self.indices is not None:
            raise ValueError(f"This {type(self).__name__} was given indices, and so has no mask.")
        return self._allowed

    def _check_before_acting(self) -> None:
        if torch.compiler.is_compiling() or self.logits.is_meta:
            return
        is_valid = self.logits == self.logits
        if not _torch.is_all_true(is_valid & self._has_choice if self.neg_inf == -math.inf else is_valid):
            raise ValueError(
                f"{type(self).__name__} cannot choose: a row allows no action, or has a logit that is NaN."
            )

    def _action(self, position: Tensor) -> Tensor:
        if self.indices is None:
            return position
        return self.indices.expand(*position.shape, -1).gather(-1, position.unsqueeze(-1)).squeeze(-1)

    def sample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        self._check_before_acting()
        return self._action(super().sample(torch.Size(sample_shape or ())))

    @property
    def mode(self) -> Tensor:
        self._check_before_acting()
        return self._action(self.logits.argmax(-1))

    @property
    def deterministic_sample(self) -> Tensor:
        return self.mode

    def log_prob(self, value: Tensor) -> Tensor:
        if self.indices is None:
            return super().log_prob(value)
        is_listed = (self.indices == value.unsqueeze(-1)) & self._allowed
        found = super().log_prob(is_listed.long().argmax(-1))
        return found.masked_fill(~is_listed.any(-1) & self._has_choice.squeeze(-1), self.neg_inf)

    def entropy(self) -> Tensor:
        """That of the choice among the allowed actions, even if ``neg_inf`` leaves the others a chance."""
        logits, probs = self.logits, self.probs
        if self.neg_inf != -math.inf:
            logits = logits.masked_fill(~self._allowed & self._has_choice, -math.inf).log_softmax(-1)
            probs = logits.exp()
        return -(probs * logits.masked_fill(probs == 0, 0)).sum(-1)


class MaskedOneHotCategorical(MaskedCategorical):
    """``MaskedCategorical``, whose samples are one-hot int64 vectors.

    ``grad_method`` is not implemented: ``rsample`` always passes the gradient straight to the probabilities.

    >>> MaskedOneHotCategorical(torch.tensor([1.0, 9.0, 0.0]), mask=torch.tensor([True, False, True])).mode
    tensor([1, 0, 0])
    """

    def __init__(
        self,
        logits: Tensor | None = None,
        probs: Tensor | None = None,
        mask: Tensor | None = None,
        indices: Tensor | None = None,
        neg_inf: float = -math.inf,
        padding_value: int | None = None,
        grad_method: None = None,
    ) -> None:
        if grad_method is not None:
            require_defaults("MaskedOneHotCategorical", grad_method=(grad_method, None))
        super().__init__(
            logits, probs, mask=mask, indices=indices, neg_inf=neg_inf, padding_value=padding_value
        )

    def _action(self, position: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(super()._action(position), self.num_samples)

    def rsample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """A sample, as floats, with the gradient of the probabilities."""
        probs = self.probs
        if self.indices is not None:
            probs = probs.new_zeros(*self.batch_shape, self.num_samples).scatter_add(-1, self.indices, probs)
        return self.sample(sample_shape) + (probs - probs.detach())

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape[-1:] != (self.num_samples,):
            raise ValueError(
                f"MaskedOneHotCategorical expects one-hot vectors of length {self.num_samples}, but got "
                f"shape {list(value.shape)}. For indices, use MaskedCategorical."
            )
        return super().log_prob((value.long() if value.dtype == torch.bool else value).argmax(-1))

"""The log-probabilities of generated tokens, taken step by step so that no step's logits are kept."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rlrs.modules.llm._scores import log_policy_of, log_prob_of


class ChosenTokens:
    """A forward hook that sees a step's raw logits, and a stopping criterion that then sees its token.

    That pairs them only if each token comes from one call of the model, which is not so with an assistant or
    with guidance.
    """

    def __init__(self, prompt_width: int, temperature: float, keeps_last: bool) -> None:
        # How many places the next call has logits at. More would be an assistant's guesses.
        self._places = 1 if keeps_last else prompt_width
        self._width, self._temperature = prompt_width, temperature
        self._calls, self._in_step = 0, True
        self._logits: Any = None
        self._picked: list[Tensor] = []

    def watch(self, model: Any, inputs: Any, output: Any) -> None:
        self._calls += 1
        self._logits = getattr(output, "logits", None) if self._in_step else None

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        logits, self._logits = self._logits, None
        step = len(self._picked) + 1
        self._in_step &= logits is not None and self._calls == step == input_ids.shape[1] - self._width
        self._in_step = self._in_step and logits.shape[1] == self._places
        if self._in_step:
            self._places = 1
            log_policy = log_policy_of(logits[:, -1].to(input_ids.device), self._temperature)
            self._picked.append(log_prob_of(log_policy, input_ids[:, -1]))
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def log_probs(self, steps: int) -> Tensor | None:
        """``[rows, steps]``, or None if logits and tokens could not be paired."""
        return torch.stack(self._picked[:steps], 1) if self._in_step and len(self._picked) >= steps else None

"""Stopping criteria that watch a generation: where each row ended, and how likely its tokens were."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlrs.modules.llm._scores import log_policy_of, log_prob_of


class StopRecorder:
    """Stopping criteria that remember each row's length when they stopped it.

    ``generate`` pads a stopped row, and padding may look just like an end token.
    """

    def __init__(self, criteria: Sequence[Any]) -> None:
        self.criteria = criteria
        self.stops: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        stopped = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        for criterion in self.criteria:
            stopped = stopped | criterion(input_ids, scores, **kwargs)
        self.stops.append(torch.where(stopped, input_ids.shape[1], torch.iinfo(torch.int64).max))
        return stopped


def record_stops(options: dict[str, Any], strings: Any, tokenizer: Any) -> StopRecorder | None:
    """Replace any criteria and stop strings in the ``options`` of ``generate`` by one recorder."""
    criteria = list(options.get("stopping_criteria") or ())
    if not (criteria or strings):
        return None
    from transformers import StoppingCriteriaList, StopStringCriteria

    if strings:
        if tokenizer is None:
            raise ValueError("stop_strings needs a tokenizer. Pass tokenizer=.")
        criteria.append(StopStringCriteria(tokenizer, strings))
    recorder = StopRecorder(criteria)
    options.update(stop_strings=None, stopping_criteria=StoppingCriteriaList([recorder]))
    return recorder


class ChosenTokens:
    """A forward hook that sees a step's raw logits, and a stopping criterion that then sees its token.

    So no step's logits are kept. That pairs them only if each token comes from one call of the model, which
    is not so with an assistant or with guidance.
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

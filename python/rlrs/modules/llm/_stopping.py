"""Where stopping criteria and stop strings ended each generated row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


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

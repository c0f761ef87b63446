"""What a language model's logits say of a response, token by token."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from rlrs.modules.llm._rows import Padded, read


class Scores(NamedTuple):
    """For each response token, with zeros at padding. Those that were not asked for are None."""

    log_probs: Any
    logits: Any = None
    entropy: Any = None


class Exchange(NamedTuple):
    """Prompts padded on the left and responses padded on the right.

    ``layout`` marks where the response tokens lay in their TensorDict, if per-token entries follow them.
    """

    prompt: Padded
    response: Padded
    layout: Tensor | None = None

    def per_token(self, tensordict: TensorDictBase, key: NestedKey) -> Tensor:
        """An entry with a value for each response token, lined up with ``response``."""
        values, present = read(tensordict, key)
        mask = present & (present.cumsum(-1) <= self.response.lengths[:, None])
        if self.layout is not None and self.layout.shape == present.shape:
            mask = present & self.layout
        if not torch.equal(mask.sum(-1), self.response.lengths):
            raise ValueError(
                f"{key!r} has {mask.sum(-1).tolist()} values, but the responses have "
                f"{self.response.lengths.tolist()} tokens."
            )
        return Padded(values, mask).moved(self.response.mask).values


def log_policy_of(logits: Tensor, temperature: float) -> Tensor:
    """``log π = log softmax(logits / temperature)``, ``[..., vocabulary]``, in float32."""
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def log_prob_of(log_policy: Tensor, tokens: Tensor) -> Tensor:
    """``log π(token)``, of the shape of ``tokens``."""
    return log_policy.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)


def entropy_of(log_policy: Tensor) -> Tensor:
    """``-Σ π log π``, over the vocabulary."""
    # The clamp keeps a forbidden token's 0 * -inf from becoming NaN.
    return -(log_policy.exp() * log_policy.clamp(min=torch.finfo(log_policy.dtype).min)).sum(-1)

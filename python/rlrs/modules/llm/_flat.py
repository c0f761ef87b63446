"""A language model that reads ``text`` or ``tokens``, and writes ``tokens_response`` and ``log_probs``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlrs.modules.llm._causal_lm import CausalLM
from rlrs.modules.llm._rows import (
    Padded,
    dense,
    forget_table_mask,
    has,
    home_of,
    is_dense,
    objects,
    read,
    read_rows,
    with_samples,
)
from rlrs.modules.llm._scores import Exchange

TOKENS, MASK, TEXT = "tokens_response", "attention_mask_response", "text_response"


class FlatCausalLM(CausalLM):
    """The module that ``from_hf_transformers`` returns."""

    response_log_prob_key = "log_probs"

    def __init__(self, model: Any, tokenizer: Any, keys: tuple[NestedKey, ...], **options: Any) -> None:
        super().__init__(model, tokenizer, **options)
        self.from_text = options["from_text"]
        self.text_key, self.token_key, self.attention_mask_key = keys
        in_keys = [self.text_key] if self.from_text else [self.token_key, self.attention_mask_key]
        out_keys = [self.token_key, self.attention_mask_key, TOKENS, MASK] if self.from_text else []
        if self.generate:
            out_keys += [TEXT] if self.from_text else [TOKENS, MASK]
        else:
            in_keys += [TEXT] if self.from_text else [TOKENS, MASK]
        self.in_keys = in_keys
        self.out_keys = out_keys + ["log_probs"] * self.return_log_probs + ["logits"] * self.return_logits

    def _read_prompt(self, tensordict: TensorDictBase) -> Padded:
        if self.from_text:
            return self._prompt(self._encode(read_rows(tensordict, self.text_key))[0]).to(home_of(tensordict))
        if not has(tensordict, self.token_key) and has(tensordict, self.text_key):
            raise KeyError(
                f"The batch has {self.text_key!r} and no {self.token_key!r}. For text, pass from_text=True "
                "and a tokenizer."
            )
        return self._prompt(read(tensordict, self.token_key, self.attention_mask_key, self._infer_mask))

    def exchange(self, tensordict: TensorDictBase) -> Exchange:
        prompt = self._read_prompt(tensordict)
        texts = read_rows(tensordict, TEXT) if self.from_text and has(tensordict, TEXT) else None
        if texts is None or has(tensordict, TOKENS):
            given = read(tensordict, TOKENS, MASK, self._infer_response_mask)
            response = self._checked(given, "right")
            # Decoding and encoding again may not give back the tokens that were drawn.
            if texts is None or texts == self._decode(response, special_tokens=False):
                return Exchange(prompt.to(response.mask.device), response, given.mask)
        encoded = Padded.of(self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
        return Exchange(prompt, self._checked(encoded, "right").to(prompt.mask.device))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        layout = None
        if self.generate:
            prompt, samples = self._read_prompt(tensordict), self._setting("num_return_sequences") or 1
            response, scores = self._respond(prompt, samples)
            if samples > 1:
                tensordict, prompt = with_samples(tensordict, samples), prompt.repeated(samples)
        else:
            prompt, response, layout = self.exchange(tensordict)
            scores = self.score(prompt, response)

        written: dict[NestedKey, Tensor] = {}
        if self.from_text:
            written |= {self.token_key: prompt.values, self.attention_mask_key: prompt.mask}
        if layout is None:
            written |= {TOKENS: response.values, MASK: response.mask}
        for key, value in written.items():
            forget_table_mask(tensordict, key)
            tensordict.set(key, dense(value, tensordict.batch_size))
        if self.generate and self.from_text:
            tensordict.set(TEXT, objects(self._decode(response, special_tokens=False), tensordict.batch_size))
        for key, value in (("log_probs", scores.log_probs), ("logits", scores.logits)):
            if key in self.out_keys_source:
                forget_table_mask(tensordict, key)
                placed = value if layout is None else Padded(value, response.mask).moved(layout).values
                _set_like_response(tensordict, key, placed)
        return tensordict


def _set_like_response(tensordict: TensorDictBase, key: str, values: Tensor) -> None:
    """Write ``[rows, length, ...]``, cut to each row's length where the responses are ragged."""
    if is_dense(tensordict, TOKENS):
        tensordict.set(key, dense(values, tensordict.batch_size))
    elif isinstance(tensordict, LazyStackedTensorDict):
        parts = dense(values, tensordict.batch_size).unbind(tensordict.stack_dim)
        for row, part in zip(tensordict.tensordicts, parts, strict=True):
            part = part.reshape(-1, *values.shape[1:])
            _set_like_response(row, key, part[:, : read(row, TOKENS).mask.shape[1]])
    elif tensordict.ndim == 1:
        rows = [value[: len(row)] for value, row in zip(values, read_rows(tensordict, TOKENS), strict=True)]
        tensordict.set(key, torch.nested.as_nested_tensor(rows, layout=torch.jagged))
    else:
        tensordict.set(key, dense(values, tensordict.batch_size))


def from_hf_transformers(
    model: Any,
    *,
    generate: bool = True,
    return_log_probs: bool = True,
    tokenizer: Any = None,
    from_text: bool = False,
    device: torch.device | str | None = None,
    text_key: NestedKey = "text",
    token_key: NestedKey = "tokens",
    attention_mask_key: NestedKey = "attention_mask",
    kwargs: Mapping[str, Any] | None = None,
    tokenizer_kwargs: Mapping[str, Any] | None = None,
) -> TensorDictModuleBase:
    """A TensorDict module that generates responses with a causal language model, or scores given ones.

    Generating, it writes ``tokens_response``, padded on the right, its bool ``attention_mask_response``, and
    ``log_probs``: ``log softmax(logits / temperature)`` at each response token, in float32, and 0 at padding.
    From text it also writes ``text_response``, without special tokens, and the prompt's tokens and mask.

    Scoring, it reads ``tokens_response`` or ``text_response``, and writes ``log_probs`` with gradients, laid
    out like the response.

    Args:
        model: A ``transformers`` causal language model, or the name of one.
        generate: Whether to generate or to score.
        return_log_probs: Whether generation writes ``log_probs``.
        tokenizer: Needed for text. It is not changed, and needs no pad token.
        from_text: Whether prompts are strings or lists of chat messages, rather than padded or ragged tokens.
        device: Where the model takes its inputs; by default, where its parameters are.
        text_key: The key of the prompt's text.
        token_key: The key of its tokens.
        attention_mask_key: The key of its mask, which is false or 0 at padding.
        kwargs: Arguments of the model's ``generate`` or forward call. A scorer takes a generator's as they
            are, and uses their temperature. ``output_logits=True`` writes the response's ``logits``.
            ``num_return_sequences`` adds a last batch dimension, in a new TensorDict.
        tokenizer_kwargs: Arguments of the tokenizer, for prompts.
    """
    return FlatCausalLM(
        model,
        tokenizer,
        (text_key, token_key, attention_mask_key),
        generate=generate,
        from_text=from_text,
        return_log_probs=return_log_probs,
        device=device,
        kwargs=kwargs,
        tokenizer_kwargs=tokenizer_kwargs,
    )

"""A language model under TorchRL's nested keys, such as ``("text", "prompt")``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, lazy_stack

from rlrs._arguments import require_defaults
from rlrs.modules.llm._causal_lm import CausalLM
from rlrs.modules.llm._rows import (
    Padded,
    arrange,
    dense,
    forget_table_mask,
    has,
    home_of,
    objects,
    path,
    read,
    read_rows,
    with_samples,
)
from rlrs.modules.llm._scores import Exchange

_ALIASES = {"max_tokens": "max_new_tokens", "n": "num_return_sequences", "stop_sequences": "stop_strings"}

# The outputs by key: sequences, or a text for each row.
_Outputs = dict[tuple[str, ...], Any]


class TransformersWrapper(CausalLM):
    """A causal language model that generates responses, or scores sequences, under TorchRL's keys.

    Generating, it reads ``("text", "prompt")`` or ``("tokens", "prompt")``. It writes ``prompt``,
    ``response`` and ``full`` under ``"tokens"`` and, from text, ``"text"``; ``("log_probs", "response")``;
    and, under ``"masks"``, ``all_attention_mask`` and ``all_assistant_mask``, which mark the real and the
    response tokens of ``full``.

    Scoring, it reads ``("text", "full")`` or ``("tokens", "full")``, and writes ``("log_probs", "full")``
    with gradients; and ``("log_probs", "response")`` if there is an ``all_assistant_mask``.

    Args:
        model: A ``transformers`` causal language model, or the name of one.
        tokenizer: Or its name. Needed for text. It is not changed, and needs no pad token.
        input_mode: "text", for strings or lists of chat messages, or "tokens". "history" is not implemented.
        input_key: Where the input is, if elsewhere.
        attention_mask_key: The mask of padded input tokens.
        generate: Whether to generate or to score.
        generate_kwargs: Arguments of the model's ``generate``. A scorer uses their temperature.
        tokenizer_kwargs: Arguments of the tokenizer.
        pad_output: Whether to write padded tensors, rather than lazy stacks of each row's own length.
        inplace: True writes into the input; False or "empty" return a new TensorDict of the outputs alone.
            By default True; with ``num_samples``, a new TensorDict of the inputs and outputs.
        device: Where the model takes its inputs; by default, where its parameters are.
        num_samples: The number of responses to each prompt, along a new last batch dimension. It turns
            ``do_sample`` on, unless that is given.
        chat_template: A template to use instead of the tokenizer's.
        return_log_probs: Whether generation writes log-probabilities; by default it does.
        text_key: The group of the texts; likewise ``tokens_key``, ``masks_key`` and ``log_probs_key``.

    The other arguments are accepted at their defaults only.
    """

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        input_mode: str = "history",
        input_key: NestedKey | None = None,
        attention_mask_key: NestedKey = "attention_mask",
        generate: bool = True,
        generate_kwargs: Mapping[str, Any] | None = None,
        tokenizer_kwargs: Mapping[str, Any] | None = None,
        pad_output: bool = False,
        pad_model_input: bool | None = None,
        inplace: Literal[True, False, "empty"] | None = None,
        device: torch.device | str | None = None,
        layout: torch.layout | None = None,
        num_samples: int | None = None,
        chat_template_name: str | None = None,
        chat_template: str | None = None,
        return_log_probs: bool | None = None,
        history_key: NestedKey = "history",
        text_key: NestedKey = "text",
        tokens_key: NestedKey = "tokens",
        masks_key: NestedKey = "masks",
        log_probs_key: NestedKey = "log_probs",
        batching: bool | None = None,
        min_batch_size: int | None = None,
        max_batch_size: int | None = None,
        batching_timeout: float = 10.0,
        prefer_tokens: bool = False,
    ) -> None:
        if input_mode not in ("text", "tokens"):
            raise NotImplementedError(
                f"TransformersWrapper does not implement input_mode={input_mode!r}. Pass "
                'input_mode="text", which takes chat messages too, or "tokens".'
            )
        require_defaults(
            "TransformersWrapper",
            pad_model_input=(None if pad_model_input else pad_model_input, None),
            layout=(layout, None),
            chat_template_name=(chat_template_name, None),
            history_key=(history_key, "history"),
            batching=(batching or None, None),
            min_batch_size=(min_batch_size, None),
            max_batch_size=(max_batch_size, None),
            batching_timeout=(batching_timeout, 10.0),
            prefer_tokens=(prefer_tokens, False),
        )
        kwargs = {_ALIASES.get(name, name): value for name, value in (generate_kwargs or {}).items()}
        sequences = kwargs.pop("num_return_sequences", 1)
        if sequences > 1 and num_samples not in (None, sequences):
            raise ValueError(f"num_samples is {num_samples}, but num_return_sequences is {sequences}.")
        num_samples = sequences if sequences > 1 else num_samples
        if num_samples is not None:
            if num_samples < 1 or inplace or not generate:
                raise ValueError(
                    "num_samples must be positive, and needs generate=True and a new TensorDict, but got "
                    f"num_samples={num_samples}, generate={generate} and inplace={inplace!r}."
                )
            if "num_beams" not in kwargs:
                kwargs.setdefault("do_sample", True)
        super().__init__(
            model,
            tokenizer,
            generate=generate,
            from_text=input_mode == "text",
            return_log_probs=return_log_probs is not False,
            device=device,
            kwargs=kwargs,
            tokenizer_kwargs=tokenizer_kwargs,
            chat_template=chat_template,
        )
        if self.return_logits and not generate:
            raise NotImplementedError(
                "A scoring TransformersWrapper keeps no logits. Use from_hf_transformers."
            )
        self.input_mode, self.pad_output, self.num_samples = input_mode, pad_output, num_samples
        self.inplace, self.attention_mask_key = inplace, attention_mask_key
        self._text, self._tokens, self._masks = path(text_key), path(tokens_key), path(masks_key)
        self._log_probs = path(log_probs_key)
        self.response_log_prob_key = (*self._log_probs, "response")
        group = self._text if input_mode == "text" else self._tokens
        self.input_key = input_key or (*group, "prompt" if generate else "full")
        self.in_keys = [self.input_key]
        self.out_keys = (
            [text_key] * (input_mode == "text")
            + [masks_key, tokens_key]
            + [log_probs_key] * self.return_log_probs
        )

    def _generated(self, tensordict: TensorDictBase) -> _Outputs:
        samples, strings = self.num_samples or 1, None
        if self.input_mode == "text":
            given, strings = self._encode(read_rows(tensordict, self.input_key))
            given = given.to(home_of(tensordict))
        else:
            mask_key = self.attention_mask_key
            if not (has(tensordict, mask_key) or has(tensordict, (*self._tokens, "full"))):
                mask_key = (*self._masks, "all_attention_mask")
            given = read(tensordict, self.input_key, mask_key, self._infer_mask)
        prompt = self._prompt(given)
        response, scores = self._respond(prompt, samples)
        prompt = prompt.repeated(samples)
        full = prompt.followed_by(response)
        answered = torch.cat([torch.zeros_like(prompt.mask), response.mask], 1)
        out: _Outputs = {
            (*self._tokens, "prompt"): prompt if strings else given.repeated(samples),
            (*self._tokens, "response"): response,
            (*self._tokens, "full"): full,
            (*self._masks, "all_attention_mask"): Padded(full.mask, full.mask),
            (*self._masks, "all_assistant_mask"): Padded(answered, full.mask),
        }
        if self.return_log_probs:
            out[(*self._log_probs, "response")] = Padded(scores.log_probs, response.mask)
        if self.return_logits:
            out[(*self._tokens, "logits")] = Padded(scores.logits, response.mask)
        if strings:
            asked = read_rows(tensordict, self.input_key)
            answers = self._decode(response, special_tokens=True)
            out[(*self._text, "prompt")] = [asked[i // samples] for i in range(len(answers))]
            out[(*self._text, "response")] = answers
            out[(*self._text, "full")] = [strings[i // samples] + text for i, text in enumerate(answers)]
        return out

    def _read_full(self, tensordict: TensorDictBase, key: NestedKey) -> Padded:
        own = (*self._masks, "all_attention_mask")
        mask_key = own if has(tensordict, own) else self.attention_mask_key
        return read(tensordict, key, mask_key, self._infer_mask)

    def _read_answered(self, tensordict: TensorDictBase, full: Padded) -> torch.Tensor:
        key = (*self._masks, "all_assistant_mask")
        answered = read(tensordict, key).values
        if answered.shape != full.mask.shape:
            raise ValueError(
                f"{key!r} has length {answered.shape[1]}, but the tokens have {full.mask.shape[1]}."
            )
        return answered.bool() & full.mask

    def _spell(self, tokens: Padded, texts: list[Any]) -> bool:
        start = self.tokenizer.bos_token or ""
        pairs = zip(self._decode(tokens, special_tokens=True), texts, strict=True)
        return all(isinstance(text, str) and decoded in (text, start + text) for decoded, text in pairs)

    def _scored(self, tensordict: TensorDictBase) -> _Outputs:
        out: _Outputs = {}
        full_key, encoded = (*self._tokens, "full"), False
        if self.input_mode == "tokens":
            full = self._read_full(tensordict, self.input_key)
        else:
            texts = out[(*self._text, "full")] = read_rows(tensordict, self.input_key)
            # Decoding and encoding again may not give back the tokens that were drawn.
            stored = self._read_full(tensordict, full_key) if has(tensordict, full_key) else None
            if stored is not None and self._spell(stored, texts):
                full = stored
            else:
                full, encoded = self._prompt(self._encode(texts, to_answer=False)[0]), True
                full = full.to(home_of(tensordict))
        log_probs = self._score_whole(full).moved(full.mask)
        out[full_key], out[(*self._log_probs, "full")] = full, log_probs
        out[(*self._masks, "all_attention_mask")] = Padded(full.mask, full.mask)
        if not encoded and has(tensordict, (*self._masks, "all_assistant_mask")):
            answered = self._read_answered(tensordict, full)
            out[(*self._masks, "all_assistant_mask")] = Padded(answered, full.mask)
            out[(*self._log_probs, "response")] = Padded(log_probs.values, answered).padded("right")
        return out

    def exchange(self, tensordict: TensorDictBase) -> Exchange:
        full = self._read_full(tensordict, (*self._tokens, "full"))
        answered = self._read_answered(tensordict, full)
        response, asked = Padded(full.values, answered), full.mask & ~answered
        if (asked & (answered.cumsum(-1) > 0)).any():
            raise ValueError("all_assistant_mask must mark one response, at the end of each sequence.")
        return Exchange(self._prompt(Padded(full.values, asked)), self._checked(response, "right"))

    def _write(self, tensordict: TensorDictBase, outputs: _Outputs) -> None:
        shape = tensordict.batch_size
        ragged: dict[tuple[str, ...], dict[str, Any]] = {}
        for key, value in outputs.items():
            forget_table_mask(tensordict, key)
            if not isinstance(value, Padded):
                tensordict.set(key, objects(value, shape))
            elif self.pad_output:
                tensordict.set(key, dense(value.values, shape))
            else:
                ragged.setdefault(key[:-1], {})[key[-1]] = value.rows()
        for group, columns in ragged.items():
            rows = [TensorDict() for _ in range(shape.numel())]
            if has(tensordict, group):
                rows = [row.copy() for row in _flat_rows(tensordict.get(group))]
            for name, column in columns.items():
                for row, value in zip(rows, column, strict=True):
                    row.set(name, value)
            tensordict.set(group, arrange(rows, shape, lazy_stack))

    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        tensordict_out: TensorDictBase | None = None,
        logits_only: bool = False,
    ) -> TensorDictBase:
        require_defaults("TransformersWrapper", logits_only=(logits_only, False))
        outputs = self._generated(tensordict) if self.generate else self._scored(tensordict)
        if tensordict_out is None:
            samples = () if self.num_samples is None else (self.num_samples,)
            if self.inplace in (False, "empty"):
                tensordict_out = TensorDict(
                    batch_size=tensordict.batch_size + samples, device=tensordict.device
                )
            else:
                tensordict_out = with_samples(tensordict, *samples) if samples else tensordict
        self._write(tensordict_out, outputs)
        return tensordict_out


def _flat_rows(group: TensorDictBase) -> list[TensorDictBase]:
    return [row for part in group.unbind(0) for row in _flat_rows(part)] if group.ndim else [group]

"""Generation and scoring with a causal language model, on flat batches of tokens."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlrs._arguments import require_defaults
from rlrs._transfer import CPU
from rlrs.modules.llm._rows import MOST_ROWS, Padded, is_chat, span
from rlrs.modules.llm._scores import Exchange, Scores, entropy_of, log_policy_of, log_prob_of
from rlrs.modules.llm._stopping import ChosenTokens, record_stops

# Sequences are scored a few rows at a time, so that about this many logits exist at once.
_LOGITS_AT_ONCE = 2**25
# Arguments of ``generate`` that are not fields of a generation config.
_GENERATE_ONLY = {
    "assistant_model",
    "generation_config",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
    "tokenizer",
}
_OUR_PADDING = {
    "padding": True,
    "padding_side": "left",
    "return_tensors": "pt",
    "return_attention_mask": True,
}


def _through_first(ends: Tensor) -> Tensor:
    """True up to each row's first true entry, that one included."""
    return ends.cumsum(-1) - ends.long() == 0


class CausalLM(TensorDictModuleBase):
    """The base of the language-model policies. A loss calls ``exchange`` on a batch, and then ``score``."""

    # Where generation writes the log-probability of each response token.
    response_log_prob_key: NestedKey

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        generate: bool,
        from_text: bool,
        return_log_probs: bool,
        device: Any,
        kwargs: Mapping[str, Any] | None,
        tokenizer_kwargs: Mapping[str, Any] | None,
        chat_template: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(model, str) or isinstance(tokenizer, str):
            model, tokenizer = _load(model, tokenizer)
        if from_text and tokenizer is None:
            raise ValueError("Text needs a tokenizer. Pass tokenizer=, or give the module tokens.")
        if not (generate or return_log_probs):
            raise ValueError("With generate=False the module only scores, so return_log_probs must be True.")
        self.model, self.tokenizer, self.chat_template = model, tokenizer, chat_template
        if not hasattr(self._core, "generate") or self._core.config.is_encoder_decoder:
            raise TypeError(f"Expected a causal language model, but got {type(model).__name__}.")
        self.generate, self.return_log_probs = generate, return_log_probs
        self._device = None if device is None else torch.device(device)
        self.generate_kwargs = dict(kwargs or {})
        self.generate_kwargs.pop("return_dict_in_generate", None)
        self.return_logits = bool(self.generate_kwargs.pop("output_logits", False))
        self.tokenizer_kwargs = dict(tokenizer_kwargs or {})
        padding = {name: (self.tokenizer_kwargs.pop(name, ours), ours) for name, ours in _OUR_PADDING.items()}
        require_defaults("tokenizer_kwargs", **padding)
        self._accepted = frozenset(inspect.signature(self._core.forward).parameters)

    @property
    def _core(self) -> Any:
        """The model inside any wrapper of DistributedDataParallel, torch.compile or PEFT."""
        model = getattr(self.model, "module", self.model)
        model = getattr(model, "_orig_mod", model)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    def _setting(self, name: str) -> Any:
        """The value that ``generate`` will use."""
        if name in self.generate_kwargs:
            return self.generate_kwargs[name]
        value = getattr(self.generate_kwargs.get("generation_config"), name, None)
        return getattr(self._core.generation_config, name, None) if value is None else value

    @property
    def temperature(self) -> float:
        """What logits are divided by. Modules with the same kwargs agree on it."""
        samples = self.generate_kwargs.get("do_sample", "temperature" in self.generate_kwargs or None)
        if samples is None:
            samples = self._setting("do_sample")
        return float(self._setting("temperature") or 1.0) if samples else 1.0

    @property
    def _end_tokens(self) -> list[int]:
        ends = self._setting("eos_token_id")
        return [] if ends is None else torch.as_tensor(ends).reshape(-1).tolist()

    @property
    def _own_pad_token(self) -> int | None:
        pad = self._setting("pad_token_id")
        return getattr(self.tokenizer, "pad_token_id", None) if pad is None else pad

    @property
    def _pad_token(self) -> int:
        pad = self._own_pad_token
        return [*self._end_tokens, 0][0] if pad is None else pad

    def _is_end(self, tokens: Tensor) -> Tensor:
        return torch.isin(tokens, torch.tensor(self._end_tokens, dtype=tokens.dtype, device=tokens.device))

    def _infer_mask(self, tokens: Tensor) -> Tensor:
        """All but the pad tokens at either edge. Of a last run of end tokens, the first counts."""
        pad = self._own_pad_token
        if pad is None:
            return torch.ones_like(tokens, dtype=torch.bool)
        real = tokens != pad
        unfinished = real.flip(-1).cumsum(-1).flip(-1) > 0
        return (real.cumsum(-1) > 0) & (
            _through_first(~unfinished) if pad in self._end_tokens else unfinished
        )

    def _infer_response_mask(self, tokens: Tensor) -> Tensor:
        mask = _through_first(self._is_end(tokens))
        return mask if self._pad_token in self._end_tokens else mask & self._infer_mask(tokens)

    def _render(self, text: Any, *, to_answer: bool) -> str:
        if isinstance(text, str):
            return text
        if not is_chat(text):
            raise TypeError(
                f"Expected a string, or a list of messages with role and content, but got {text!r}."
            )
        if not (self.chat_template or self.tokenizer.chat_template):
            raise ValueError("Got chat messages, but the tokenizer has no chat template. Pass plain text.")
        return self.tokenizer.apply_chat_template(
            list(text), chat_template=self.chat_template, tokenize=False, add_generation_prompt=to_answer
        )

    def _encode(self, texts: Sequence[Any], *, to_answer: bool = True) -> tuple[Padded, list[str]]:
        """The tokens of texts or chats, and the strings that they were made from."""
        if not texts:
            raise ValueError("The batch is empty.")
        strings, rows = [self._render(text, to_answer=to_answer) for text in texts], []
        for i, (text, string) in enumerate(zip(texts, strings, strict=True)):
            if not string:
                raise ValueError(f"The prompt of row {i} is empty. A model needs a token to start from.")
            # A chat template writes its own special tokens.
            options = {"add_special_tokens": isinstance(text, str), "verbose": False, **self.tokenizer_kwargs}
            rows.append(self.tokenizer(string, **options)["input_ids"])
        return Padded.of(rows), strings

    def _decode(self, tokens: Padded, *, special_tokens: bool) -> list[str]:
        options = {"skip_special_tokens": not special_tokens, "clean_up_tokenization_spaces": False}
        return [self.tokenizer.decode(row.tolist(), **options) for row in tokens.to(CPU).rows()]

    def _checked(self, tokens: Padded, side: Any) -> Padded:
        if tokens.values.is_floating_point() or tokens.values.dtype == torch.bool:
            raise TypeError(f"Tokens must be integers, but got {tokens.values.dtype}.")
        tokens = Padded(tokens.values.long(), tokens.mask).padded(side, self._pad_token)
        size = self._core.config.get_text_config().vocab_size
        strange = tokens.values[tokens.mask & ((tokens.values < 0) | (tokens.values >= size))]
        if len(strange):
            raise ValueError(
                f"The token {int(strange[0])} is outside the model's vocabulary of {size}. "
                "If it is padding, mark it in an attention mask."
            )
        return tokens

    def _prompt(self, tokens: Padded) -> Padded:
        empty = (tokens.lengths == 0).nonzero()
        if len(empty):
            raise ValueError(
                f"The prompt of row {int(empty[0])} is empty. A model needs a token to start from."
            )
        return self._checked(tokens, "left")

    def _require_room(self, prompt: Padded, response_lengths: Tensor | int) -> None:
        context = getattr(self._core.config.get_text_config(), "max_position_embeddings", None)
        totals = prompt.lengths + response_lengths
        if context is not None and totals.max() > context:
            row = int(totals.argmax())
            length = int(prompt.lengths[row])
            raise ValueError(
                f"Row {row} has a prompt of {length} tokens and a response of up to "
                f"{int(totals[row]) - length}, but the model's context is {context}. Shorten one of them, "
                'as with max_new_tokens or tokenizer_kwargs={"truncation": True, "max_length": ...}.'
            )

    def _warn_of_dropout(self) -> None:
        if self.model.training and any(
            isinstance(layer, nn.Dropout) and layer.training and layer.p > 0 for layer in self.model.modules()
        ):
            warnings.warn(
                "The model is in training mode and has dropout, so a response will not get the same "
                "log-probabilities twice. Call model.eval(); gradients still flow.",
                stacklevel=2,
            )

    def _on_model_device(self, tokens: Padded) -> Padded:
        return tokens.to(self._device or self._core.device)

    @torch.no_grad()
    def _respond(self, prompt: Padded, samples: int) -> tuple[Padded, Scores]:
        """``samples`` responses to each prompt, one after another."""
        self._warn_of_dropout()
        if samples * len(prompt.values) > MOST_ROWS:
            raise ValueError(
                f"{samples} responses to each of {len(prompt.values)} prompts are more than the {MOST_ROWS} "
                "that can be generated at once. Ask for fewer at a time."
            )
        width, home = prompt.values.shape[1], prompt.values.device
        remaining = max(1, (self.generate_kwargs.get("max_length") or 0) - width)
        self._require_room(prompt, self._setting("max_new_tokens") or remaining)
        wants_scores = self.return_log_probs or self.return_logits
        beams = (self._setting("num_beams") or 1) > 1
        options = {**self.generate_kwargs, "pad_token_id": self._pad_token, "num_return_sequences": samples}
        recorder = record_stops(options, self._setting("stop_strings"), self.tokenizer)
        if beams and recorder is not None:
            raise NotImplementedError(
                "Beam search with stop_strings or stopping_criteria is not implemented."
            )
        inputs = self._on_model_device(prompt)
        chosen = ChosenTokens(width, self.temperature, "logits_to_keep" in self._accepted)
        # A beam search reorders its rows, and with a chosen cache `generate` may compile the model.
        watches = wants_scores and not (beams or self._setting("cache_implementation"))
        if watches:
            options["stopping_criteria"] = [*(options.get("stopping_criteria") or ()), chosen]
        with self._core.register_forward_hook(chosen.watch) if watches else contextlib.nullcontext():
            out = getattr(self.model, "module", self.model).generate(
                input_ids=inputs.values,
                attention_mask=inputs.mask.long(),
                return_dict_in_generate=True,
                output_logits=self.return_logits and watches,
                **options,
            )
        tokens = out.sequences[:, width:]
        mask = _through_first(self._is_end(tokens))
        if recorder is not None:
            mask &= span(torch.stack(recorder.stops).amin(0) - width, tokens.shape[1])
        response = Padded(tokens.masked_fill(~mask, self._pad_token), mask).to(home)
        if not wants_scores:
            return response, Scores(None)
        log_probs, logits = chosen.log_probs(tokens.shape[1]), None
        if log_probs is None:
            del out
            return response, self.score(prompt.repeated(samples), response)
        if self.return_logits:
            logits = torch.stack(out.logits, 1).masked_fill_(~mask[..., None], 0).to(home)
        return response, Scores(log_probs.masked_fill(~mask, 0).to(home), logits)

    def _last_logits(self, tokens: Padded, count: int) -> Tensor:
        """The logits that predict the last ``count`` tokens. The model computes no others, if it can."""
        fields = self._core.generation_config.to_dict().keys() | _GENERATE_ONLY
        options = {name: value for name, value in self.generate_kwargs.items() if name not in fields}
        values, mask = tokens.values[:, :-1], tokens.mask[:, :-1].long()
        ours = {
            "position_ids": (mask.cumsum(-1) - 1).clamp(min=0),
            "logits_to_keep": count,
            "use_cache": False,
        }
        options.update({name: value for name, value in ours.items() if name in self._accepted})
        logits = self.model(input_ids=values, attention_mask=mask, **options).logits
        return logits if logits.shape[1] == count else logits[:, -count:]

    def score(
        self, prompt: Padded, response: Padded, *, temperature: float | None = None, entropy: bool = False
    ) -> Scores:
        """``(log_probs, logits, entropy)`` of each token of an ``Exchange``'s responses, with gradients."""
        self._warn_of_dropout()
        self._require_room(prompt, response.lengths)
        home, count = response.values.device, response.values.shape[1]
        if not count:
            raise ValueError("Every response is empty, so there is nothing to score.")
        prompt, response = self._on_model_device(prompt), self._on_model_device(response)
        full = prompt.followed_by(response)

        def score(values: Tensor, mask: Tensor) -> Scores:
            logits, padding = self._last_logits(Padded(values, mask), count), ~mask[:, -count:]
            log_policy = log_policy_of(logits, temperature or self.temperature)
            return Scores(
                log_prob_of(log_policy, values[:, -count:]).masked_fill(padding, 0).to(home),
                logits.float().masked_fill(padding[..., None], 0).to(home) if self.return_logits else None,
                entropy_of(log_policy).masked_fill(padding, 0).to(home) if entropy else None,
            )

        if torch.is_grad_enabled() or self.return_logits:
            return score(*full)
        columns = zip(*(score(*chunk) for chunk in self._chunks(full, count)), strict=True)
        return Scores(*(None if column[0] is None else torch.cat(column) for column in columns))

    def _chunks(self, tokens: Padded, scored: int) -> Iterator[tuple[Tensor, ...]]:
        """The values and mask of a few rows at a time, if each has logits at ``scored`` places."""
        rows = max(1, _LOGITS_AT_ONCE // (scored * self._core.config.get_text_config().vocab_size))
        return zip(*(part.split(rows) for part in tokens), strict=True)

    def _score_whole(self, tokens: Padded) -> Padded:
        """The log-probability of every token after those before it; 0 for a sequence's first.

        The logits are computed again in the backward pass, rather than kept.
        """

        def score(values: Tensor, mask: Tensor) -> Tensor:
            log_policy = log_policy_of(self._last_logits(Padded(values, mask), width - 1), self.temperature)
            log_probs = log_prob_of(log_policy, values[:, 1:]).masked_fill(~mask[:, :-1], 0)
            return nn.functional.pad(log_probs, (1, 0))

        self._warn_of_dropout()
        tokens = self._prompt(tokens)
        self._require_room(tokens, 0)
        width = tokens.values.shape[1]
        if width == 1:
            return Padded(torch.zeros_like(tokens.values, dtype=torch.float32), tokens.mask)
        chunks = self._chunks(self._on_model_device(tokens), width)
        log_probs = torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])
        return Padded(log_probs.to(tokens.mask.device), tokens.mask)

    def exchange(self, tensordict: TensorDictBase) -> Exchange:
        """The prompts and responses that a TensorDict holds."""
        raise NotImplementedError


def _load(model: Any, tokenizer: Any) -> tuple[Any, Any]:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise ImportError("Loading a model by name needs: pip install 'rlrs[transformers]'") from error
    tokenizer = model if tokenizer is None else tokenizer
    return (
        AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str) else model,
        AutoTokenizer.from_pretrained(tokenizer) if isinstance(tokenizer, str) else tokenizer,
    )

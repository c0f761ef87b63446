"""``LLMEnv``."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

from rlrs.data.tensor_specs import Composite
from rlrs.envs.common import EnvBase
from rlrs.envs.llm._prompts import Record, records
from rlrs.modules.llm._rows import (
    MOST_ROWS,
    Padded,
    dense,
    has,
    is_chat,
    objects,
    path,
    read,
    read_rows,
    span,
)

_RESPONSE_MASK, _ASSISTANT_MASK = "attention_mask_response", ("masks", "all_assistant_mask")


class LLMEnv(EnvBase):
    """Episodes of one step: a reset draws prompts, and a step appends the responses and rewards them.

    The default keys are those of ``from_hf_transformers``. For ``TransformersWrapper``, pass
    ``str_key=("text", "prompt")`` and ``action_key=("text", "response")``, or the like for tokens.

    Args:
        dataloader: Any iterable of prompts, or of batches of them. It starts again when it runs out. A prompt
            is a string, a list of chat messages or a sequence of tokens; or a dict that holds one under the
            prompt's key, ``"prompt"`` or ``"input_ids"``, beside other fields.
        reward_fn: Called as ``reward_fn(prompt, response, **fields)`` for each row; returns a number. Tokens
            come without their padding.
        batch_size: The number of prompts at a time; by default a DataLoader's, or else a single one.
        repeats: The number of consecutive rows that get each prompt. The environment has
            ``batch_size * repeats`` rows, at most 2**20.
        from_text: Whether prompts and responses are text, rather than tokens.
        str_key: The key of a text prompt.
        token_key: The key of a prompt's tokens, which are padded on the left.
        attention_key: The key of their mask.
        action_key: The key of the response; by default ``"text_response"`` or ``"tokens_response"``.
        device: Where tensors are put.

    >>> env = LLMEnv([{"text": "2+2=", "answer": "4"}], lambda prompt, response, answer: response == answer)
    >>> step = env.step(env.reset().set("text_response", "4"))
    >>> step["next", "text"], step["next", "reward"]
    ('2+2=4', tensor([1.]))
    """

    dataloader: Iterable[Any]
    reward_fn: Callable[..., Any]

    def __init__(
        self,
        dataloader: Iterable[Any],
        reward_fn: Callable[..., Any],
        *,
        batch_size: int | None = None,
        repeats: int = 1,
        from_text: bool = True,
        str_key: NestedKey = "text",
        token_key: NestedKey = "tokens",
        attention_key: NestedKey = "attention_mask",
        action_key: NestedKey | None = None,
        device: Any = None,
    ) -> None:
        if isinstance(dataloader, str):
            raise TypeError(
                f"Expected an iterable of prompts, but got the string {dataloader!r}. Put it in a list."
            )
        if batch_size is None:
            batch_size = getattr(dataloader, "batch_size", None)
        prompts = 1 if batch_size is None else int(math.prod(np.ravel(batch_size).tolist()))
        if prompts < 1 or repeats < 1:
            raise ValueError(f"batch_size and repeats must be positive, but got {batch_size} and {repeats}.")
        if prompts * repeats > MOST_ROWS:
            raise ValueError(f"batch_size * repeats can be at most {MOST_ROWS}, but got {prompts * repeats}.")
        single = batch_size is None and repeats == 1
        super().__init__(device=device, batch_size=() if single else (prompts * repeats,))
        # Not submodules, so that a reward model stays out of the environment's parameters and modes.
        self.__dict__.update(dataloader=dataloader, reward_fn=reward_fn)
        self.repeats, self.from_text, self.attention_key = repeats, from_text, attention_key
        self.prompt_key = str_key if from_text else token_key
        self._source: Iterator[Record] | None = None
        self._drawn: list[Record] = []
        # No spec describes a text, or a sequence of any length.
        observed = [str_key] if from_text else [token_key, attention_key]
        action_key = action_key or ("text_response" if from_text else "tokens_response")
        self.observation_spec = Composite(dict.fromkeys(observed), shape=self.batch_size)
        self.action_spec = Composite({action_key: None}, shape=self.batch_size)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_source": None}

    def _prompt(self, prompt: Any, fields: dict[str, Any]) -> Record:
        if (isinstance(prompt, str) or is_chat(prompt)) != self.from_text:
            raise TypeError(f"With from_text={self.from_text}, this cannot be a prompt: {prompt!r}.")
        if not self.from_text:
            prompt = torch.as_tensor(prompt)
            mask = fields.pop("attention_mask", None)
            prompt = prompt if mask is None else prompt[torch.as_tensor(mask).bool()]
        if not len(prompt):
            raise ValueError("The dataloader gave an empty prompt. A model needs a token to start from.")
        return prompt, fields

    def _observe(self, rows: list[Any]) -> TensorDict:
        out = TensorDict(batch_size=self.batch_size, device=self.device)
        if self.from_text:
            return out.set(self.prompt_key, objects(rows, self.batch_size))
        tokens, mask = Padded.of(rows).padded("left")
        out.set(self.prompt_key, dense(tokens, self.batch_size))
        return out.set(self.attention_key, dense(mask, self.batch_size))

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        if kwargs:
            raise TypeError(f"LLMEnv.reset takes no keyword arguments, but got {list(kwargs)}.")
        if tensordict is not None and not tensordict.get("_reset", torch.tensor(True)).all():
            raise ValueError('All the rows of an LLMEnv start together, but "_reset" marks only some.')
        if self._source is None:
            self._source = records(self.dataloader, path(self.prompt_key))
        wanted = self.numel() // self.repeats
        drawn = [self._prompt(*record) for record in itertools.islice(self._source, wanted)]
        if len(drawn) < wanted:
            raise RuntimeError(
                f"The dataloader ran out: it gave {len(drawn)} of {wanted} prompts. Pass something that can "
                "be iterated again, such as a list or a DataLoader."
            )
        self._drawn = [record for record in drawn for _ in range(self.repeats)]
        return self._observe([prompt for prompt, _ in self._drawn])

    def _responses(self, tensordict: TensorDictBase) -> list[Any]:
        if self.from_text:
            texts = read_rows(tensordict, self.action_key)
            if not all(isinstance(text, str) for text in texts):
                raise TypeError(f"{self.action_key!r} must hold a string for each row, but got {texts}.")
            return texts
        tokens, mask = read(tensordict, self.action_key, _RESPONSE_MASK)
        if has(tensordict, _ASSISTANT_MASK):
            mask = mask & span(read(tensordict, _ASSISTANT_MASK).values.sum(-1), mask.shape[1])
        return list(Padded(tokens, mask).rows())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._drawn:
            raise RuntimeError("The environment has no prompts yet. Call reset first.")
        rewards = []
        joined: list[Any] = []
        for (prompt, fields), response in zip(self._drawn, self._responses(tensordict), strict=True):
            reward = self.reward_fn(prompt, response, **fields)
            if not hasattr(reward, "__float__") or not math.isfinite(reward):
                raise ValueError(
                    f"reward_fn must return a finite number, but gave {reward!r} for {response!r}."
                )
            rewards.append(float(reward))
            if is_chat(prompt):
                joined.append([*prompt, {"role": "assistant", "content": response}])
            else:
                joined.append(
                    prompt + response if self.from_text else torch.cat([prompt.to(response), response])
                )
        out = self._observe(joined).set("reward", torch.tensor(rewards).reshape(*self.batch_size, 1))
        return out.set("terminated", torch.ones(*self.batch_size, 1, dtype=torch.bool))

    def step_mdp(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        """What follows a step. None of a policy's outputs is carried on to the next prompt."""
        return next_tensordict.get("next").exclude("reward")

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Write a response of four random letters, or of four tokens below 26."""
        out = TensorDict(batch_size=self.batch_size, device=self.device) if tensordict is None else tensordict
        drawn = torch.randint(26, (self.numel(), 4))
        if not self.from_text:
            return out.set(self.action_key, dense(drawn, self.batch_size))
        words = ["".join(string.ascii_lowercase[i] for i in row) for row in drawn.tolist()]
        return out.set(self.action_key, objects(words, self.batch_size))

    def _set_seed(self, seed: int | None) -> None:
        """The order of the prompts belongs to the dataloader, and nothing else is random."""

"""The real models of the language-model tests, each loaded once in a process. Tests must not change them."""

import functools

import pytest
import torch
from tensordict import NonTensorStack, TensorDict

GPT2, CHAT = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Hi", "One, two, three,"]
# Full stop, comma and " the" end a response, so that responses differ in length.
SAMPLING = {"max_new_tokens": 6, "do_sample": True, "temperature": 0.7, "eos_token_id": [13, 11, 262]}


def load(name, dtype=torch.float32):
    return _load(name, dtype)


@functools.cache
def _load(name, dtype):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def texts(prompts=PROMPTS, key="text"):
    return TensorDict(batch_size=[len(prompts)]).set(key, NonTensorStack(*prompts))


@torch.no_grad()
def plain_log_probs(model, prompt, response, temperature=1.0):
    """The definition, on one unpadded sequence."""
    logits = model(torch.cat([prompt, response])[None]).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)[torch.arange(len(response)), response]


def small_gpt2(seed=0):
    """A random model of 32 tokens that a test may train."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=32,
        n_positions=32,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.2,
    )
    return transformers.GPT2LMHeadModel(config).eval()

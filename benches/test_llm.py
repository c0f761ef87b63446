"""Generation through rlrs, against the model's own ``generate`` with the same outputs."""

import pytest
import torch
from tensordict import NonTensorStack, TensorDict

from rlrs.modules.llm import TransformersWrapper, from_hf_transformers

transformers = pytest.importorskip("transformers")

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The capital of France is", "Hi", "Once upon a time, in a land far away,", "One, two, three,"] * 2
OPTIONS = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": True, "temperature": 0.7}


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL)


@pytest.mark.parametrize("interface", ["from_hf_transformers", "TransformersWrapper"])
def test_generate(race, model, interface):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    if interface == "TransformersWrapper":
        policy = TransformersWrapper(model, tokenizer=tokenizer, input_mode="text", generate_kwargs=OPTIONS)
    else:
        policy = from_hf_transformers(model, tokenizer=tokenizer, from_text=True, kwargs=OPTIONS)

    def ours():
        return policy(TensorDict(batch_size=[len(PROMPTS)]).set(policy.in_keys[0], NonTensorStack(*PROMPTS)))

    def bare():
        inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
        out = model.generate(
            **inputs,
            **OPTIONS,
            pad_token_id=tokenizer.pad_token_id,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = out.sequences[:, inputs["input_ids"].shape[1] :]
        log_policy = (torch.stack(out.logits, 1) / OPTIONS["temperature"]).log_softmax(-1)
        return tokens, log_policy.gather(-1, tokens[..., None]), tokenizer.batch_decode(tokens)

    label = f"{interface}: distilgpt2, 8 prompts, 16 tokens, with log-probs and text"
    race(label, {"rlrs": ours, "generate": bare}, targets={"generate": round(1 / 1.05, 3)}, rounds=7)

"""Generation keeps the chosen tokens' log-probabilities, and no step's logits."""

import gc

import pytest
import torch
from tensordict import TensorDict

from rlrs.modules.llm import _causal_lm, from_hf_transformers
from tests.modules.llm.models import plain_log_probs, small_gpt2

PROMPTS = torch.tensor([[3, 4, 3, 4, 3], [5, 6, 7, 8, 9], [9, 9, 2, 1, 7]])


def test_the_logits_of_earlier_steps_are_freed():
    alive = []

    def count(input_ids, scores, **kwargs):
        if input_ids.shape[1] in (7, 20):
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
            alive.append(sum(each.shape[:1] == (3,) and each.shape[-1] == 32 for each in tensors))
        return torch.zeros(3, dtype=torch.bool)

    options = {"max_new_tokens": 16, "min_new_tokens": 16, "stopping_criteria": [count]}
    from_hf_transformers(small_gpt2(), kwargs=options)(TensorDict(tokens=PROMPTS, batch_size=3))
    assert 0 < alive[1] <= alive[0]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (3, {"repetition_penalty": 2.0, "min_new_tokens": 3, "top_k": 4}),
        (3, {"output_logits": True}),
        (3, {"num_beams": 2}),
        (3, {"cache_implementation": "static"}),
        (3, {"guidance_scale": 2.0}),
        (1, {"prompt_lookup_num_tokens": 2}),
    ],
)
def test_log_probs_are_the_models_own_however_tokens_are_chosen(rows, options, monkeypatch):
    monkeypatch.setattr(_causal_lm, "_LOGITS_AT_ONCE", 1)
    model, sampling = small_gpt2(), {"max_new_tokens": 8, "do_sample": True, "temperature": 0.7}
    policy = from_hf_transformers(model, kwargs=sampling | options)
    for row in policy(TensorDict(tokens=PROMPTS[:rows], batch_size=rows)):
        mask = row["attention_mask_response"]
        expected = plain_log_probs(model, row["tokens"], row["tokens_response"][mask], 0.7)
        torch.testing.assert_close(row["log_probs"][mask], expected, atol=1e-4, rtol=0)
    assert not model._forward_hooks


def test_too_many_responses_are_refused_at_once():
    policy = from_hf_transformers(small_gpt2(), kwargs={"do_sample": True, "num_return_sequences": 10**12})
    with pytest.raises(ValueError, match="fewer at a time"):
        policy(TensorDict(tokens=PROMPTS, batch_size=3))

import copy
import inspect

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from rlrs.modules.llm import TransformersWrapper, _causal_lm
from tests.modules.llm.models import CHAT, GPT2, PROMPTS, SAMPLING, load, plain_log_probs, small_gpt2, texts

CLOSE = {"atol": 1e-4, "rtol": 0}
PROMPT = ("text", "prompt")


def wrapper(input_mode="text", name=GPT2, **kwargs):
    model, tokenizer = load(name)
    return TransformersWrapper(model, tokenizer=tokenizer, input_mode=input_mode, **kwargs)


@pytest.mark.parametrize("pad_output", [True, False])
@pytest.mark.parametrize("input_mode", ["text", "tokens"])
def test_generation_writes_what_torchrl_writes(input_mode, pad_output):
    reference = pytest.importorskip("torchrl.modules.llm").TransformersWrapper
    assert list(inspect.signature(TransformersWrapper.__init__).parameters) == list(
        inspect.signature(reference.__init__).parameters
    )
    model, tokenizer = load(GPT2)
    tokenizer = copy.deepcopy(tokenizer)
    batch = texts(key=PROMPT)
    if input_mode == "tokens":
        tokenizer.pad_token = tokenizer.eos_token
        padded = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")["input_ids"]
        batch = TensorDict({("tokens", "prompt"): padded}, [3])
    options = {"input_mode": input_mode, "pad_output": pad_output, "generate_kwargs": {"max_tokens": 3}}
    ours, theirs = (
        kind(model, tokenizer=tokenizer, **options)(batch.clone())
        for kind in (TransformersWrapper, reference)
    )
    for mine, expected in zip(ours.unbind(0), theirs.unbind(0), strict=True):
        for name in ("prompt", "response", "full"):
            assert torch.equal(mine["tokens", name], expected["tokens", name])
            if input_mode == "text":
                assert mine["text", name] == expected["text", name]
        assert torch.equal(mine["masks", "all_attention_mask"], expected["masks", "all_attention_mask"])
        # TorchRL puts 0 in place of the first token's log-probability.
        log_probs = mine["log_probs", "response"]
        torch.testing.assert_close(log_probs[1:], expected["log_probs", "response"][1:], **CLOSE)
        assert log_probs[0] < 0


@pytest.mark.parametrize("pad_output", [True, False])
@pytest.mark.parametrize("input_mode", ["text", "tokens"])
def test_samples_are_scored_as_they_were_drawn(input_mode, pad_output):
    options = {"generate_kwargs": SAMPLING, "pad_output": pad_output}
    batch = wrapper(num_samples=2, **options)(texts(PROMPTS[:2], PROMPT).set("answer", torch.arange(2)))
    assert batch["answer"].tolist() == [[0, 0], [1, 1]]
    assert batch[0, 1][PROMPT] == PROMPTS[0]
    assert batch[1, 0]["text", "response"] != batch[1, 1]["text", "response"]
    scored = wrapper(input_mode, generate=False, inplace=False, **options)(batch)
    for index in ((0, 0), (0, 1), (1, 0), (1, 1)):
        key = ("log_probs", "response")
        torch.testing.assert_close(scored[index][key], batch[index][key], **CLOSE)


def test_whole_sequences_are_scored_in_chunks_that_keep_no_logits(monkeypatch):
    monkeypatch.setattr(_causal_lm, "_LOGITS_AT_ONCE", 300)
    model, rows = small_gpt2(), [torch.tensor([3, 4, 5, 6]), torch.tensor([7]), torch.tensor([8, 9])]
    scorer = TransformersWrapper(model, input_mode="tokens", generate=False)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape[-1:]) or x, lambda x: x):
        batch = scorer(lazy_stack([TensorDict({("tokens", "full"): row}) for row in rows]))
    assert (32,) not in kept
    for scored, row in zip(batch.unbind(0), rows, strict=True):
        expected = torch.cat([torch.zeros(1), plain_log_probs(model, row[:1], row[1:])])
        torch.testing.assert_close(scored["log_probs", "full"], expected, **CLOSE)
    batch[0]["log_probs", "full"].sum().backward()
    plain = -3 * model(rows[0][None], labels=rows[0][None]).loss
    torch.testing.assert_close(model.lm_head.weight.grad, torch.autograd.grad(plain, model.lm_head.weight)[0])


def test_one_chat_goes_through_the_template():
    chat, tokenizer = [{"role": "user", "content": "Hi"}], load(CHAT)[1]
    row = wrapper(name=CHAT, generate_kwargs={"max_new_tokens": 1})(TensorDict({PROMPT: chat}))
    rendered = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert (
        row["text", "full"] == rendered + row["text", "response"] == tokenizer.decode(row["tokens", "full"])
    )
    assert list(row[PROMPT]) == chat


def test_a_template_and_keys_of_ones_own():
    policy = wrapper(
        chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}",
        generate_kwargs={"max_new_tokens": 1},
        input_key="chat",
        text_key=("out", "words"),
        return_log_probs=False,
        inplace=False,
    )
    row = policy(TensorDict(chat=[{"role": "user", "content": "Hi"}]))
    assert row["out", "words", "full"].startswith("user: Hi")
    assert set(row.keys()) == {"out", "tokens", "masks"}


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"input_mode": "history"}, NotImplementedError, "input_mode"),
        ({"batching": True}, NotImplementedError, "batching"),
        ({"pad_model_input": False}, NotImplementedError, "pad_model_input"),
        ({"num_samples": 2, "inplace": True}, ValueError, "inplace=True"),
        ({"num_samples": 2, "generate_kwargs": {"n": 3}}, ValueError, "is 3"),
        ({"generate": False, "return_log_probs": False}, ValueError, "return_log_probs"),
    ],
)
def test_bad_arguments_are_named(options, error, match):
    with pytest.raises(error, match=match):
        TransformersWrapper(small_gpt2(), **{"input_mode": "tokens", **options})

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack
from torch.nn.utils.rnn import pad_sequence

from rlrs.modules.llm import from_hf_transformers
from tests.modules.llm.models import CHAT, GPT2, PROMPTS, SAMPLING, load, plain_log_probs, small_gpt2, texts

CLOSE = {"atol": 1e-4, "rtol": 0}


def text_module(name=GPT2, dtype=torch.float32, generate=True, **kwargs):
    model, tokenizer = load(name, dtype)
    return from_hf_transformers(model, tokenizer=tokenizer, from_text=True, generate=generate, kwargs=kwargs)


def unpadded(batch, key="tokens_response", mask="attention_mask_response"):
    return [row[key][row[mask]] for row in batch.reshape(-1)]


@pytest.fixture(scope="module")
def sampled():
    torch.manual_seed(0)
    batch = text_module(**SAMPLING)(texts())
    assert not batch["attention_mask_response"].all()
    return batch


def test_each_prompt_gives_what_it_gives_alone_and_the_tokenizer_is_unchanged():
    model, tokenizer = load(GPT2)
    batch = text_module(max_new_tokens=4)(texts())
    for prompt, tokens, text in zip(PROMPTS, unpadded(batch), batch["text_response"], strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        alone = model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
        assert (tokens.tolist(), text) == (alone.tolist(), tokenizer.decode(alone))
    assert (tokenizer.pad_token, tokenizer.padding_side) == (None, "right")
    assert model.generation_config.pad_token_id is None


def test_log_probs_follow_the_definition_and_are_zero_at_padding(sampled):
    rows = zip(unpadded(sampled, "tokens", "attention_mask"), unpadded(sampled), strict=True)
    expected = [plain_log_probs(load(GPT2)[0], prompt, response, 0.7) for prompt, response in rows]
    torch.testing.assert_close(sampled["log_probs"], pad_sequence(expected, batch_first=True), **CLOSE)


def test_scoring_gives_the_generation_log_probs_with_gradients_in_any_batch(sampled):
    scorer = text_module(generate=False, **SAMPLING)
    for index in (slice(None), torch.tensor([2, 1]), 1):
        scored = scorer(sampled[index].exclude("log_probs"))["log_probs"]
        torch.testing.assert_close(scored, sampled["log_probs"][index], **CLOSE)
    assert torch.autograd.grad(scored.sum(), scorer.model.transformer.ln_f.weight)[0].any()


def test_an_edited_text_response_is_scored_rather_than_the_old_tokens(sampled):
    model, tokenizer = load(GPT2)
    batch = sampled.clone().set("text_response", NonTensorStack(" Paris", "", " four, five"))
    batch = text_module(generate=False)(batch)
    assert batch["attention_mask_response"].sum(-1).tolist() == [1, 0, 3]
    prompt, response = (torch.tensor(tokenizer(text)["input_ids"]) for text in (PROMPTS[2], " four, five"))
    torch.testing.assert_close(batch["log_probs"][2], plain_log_probs(model, prompt, response), **CLOSE)


def test_the_model_computes_no_logits_for_the_prompt(sampled):
    lengths = []
    with load(GPT2)[0].lm_head.register_forward_hook(lambda _, __, out: lengths.append(out.shape[1])):
        text_module(max_new_tokens=1)(texts())
        text_module(generate=False)(sampled.clone())
    assert lengths == [1, sampled["tokens_response"].shape[1]]


def test_a_stop_string_ends_a_response_with_no_end_token_counted():
    batch = text_module(max_new_tokens=4, stop_strings=["four"])(texts(["One, two, three,", "Hi"]))
    assert batch["text_response"][0] == " four"
    assert batch["attention_mask_response"].sum(-1).tolist() == [1, 4]


def test_a_chat_in_bfloat16_ends_at_its_first_end_token_which_is_also_the_pad_token():
    model, tokenizer = load(CHAT, torch.bfloat16)
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    system = {"role": "system", "content": "Be brief."}
    chats = [
        [system, {"role": "user", "content": text}] for text in ("Say only: yes", "Tell me a long story")
    ]
    inputs = tokenizer.apply_chat_template(
        chats[0], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    width = inputs["input_ids"].shape[1]

    def end_the_first_row(tokens, scores):
        scores = scores.clone()
        scores[0, tokenizer.eos_token_id] += 1e4 * (tokens[0, -1] != inputs["input_ids"][0, -1])
        return scores

    options = {"max_new_tokens": 4, "logits_processor": [end_the_first_row]}
    batch = text_module(CHAT, torch.bfloat16, **options)(texts([NonTensorData(chat) for chat in chats]))
    assert unpadded(batch, "tokens", "attention_mask")[0].tolist() == inputs["input_ids"][0].tolist()
    assert unpadded(batch)[0].tolist() == model.generate(**inputs, **options)[0, width:].tolist()
    assert batch["attention_mask_response"].tolist() == [[True, True, False, False], [True] * 4]
    assert batch["log_probs"].dtype == torch.float32
    assert (batch["log_probs"][0] < 0).tolist() == [True, True, False, False]
    assert "<|im_end|>" not in batch["text_response"][0]


def test_a_model_with_rotary_positions_scores_what_it_sampled():
    options = {"max_new_tokens": 3, "do_sample": True, "temperature": 1.3}
    batch = text_module(CHAT, **options)(texts())
    scored = text_module(CHAT, generate=False, **options)(batch[1:].clone())
    torch.testing.assert_close(scored["log_probs"], batch["log_probs"][1:], **CLOSE)


def in_layout(layout, rows, key, mask_key):
    """A batch of 1-D tensors, in one of the forms that the module reads."""
    if layout == "lazy":
        return lazy_stack([TensorDict({key: row}) for row in rows])
    if layout == "jagged":
        return TensorDict({key: torch.nested.nested_tensor(rows, layout=torch.jagged)}, [len(rows)])
    values = pad_sequence(rows, batch_first=True, padding_value=-100, padding_side=layout)
    return TensorDict({key: values, mask_key: (values != -100).long()}, [len(rows)])


SEQUENCES = st.lists(st.integers(0, 31), min_size=1, max_size=6).map(torch.tensor)


@pytest.mark.parametrize("layout", ["left", "right", "jagged", "lazy"])
@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.lists(st.tuples(SEQUENCES, SEQUENCES), min_size=1, max_size=4))
def test_every_layout_is_scored_like_each_row_alone(layout, pairs):
    model, (prompts, responses) = small_gpt2(), map(list, zip(*pairs, strict=True))
    batch = in_layout(layout, prompts, "tokens", "attention_mask")
    batch.update(in_layout(layout, responses, "tokens_response", "attention_mask_response"))
    scored = from_hf_transformers(model, generate=False)(batch)
    for row, prompt, response in zip(scored.unbind(0), prompts, responses, strict=True):
        real = row["tokens_response"] != -100
        torch.testing.assert_close(row["log_probs"][real], plain_log_probs(model, prompt, response), **CLOSE)
        assert not row["log_probs"][~real].any()


@pytest.mark.parametrize("layout", ["left", "right", "jagged", "lazy"])
def test_every_layout_generates_like_each_row_alone(layout):
    model, prompts = small_gpt2(), [torch.tensor([3, 4, 5]), torch.tensor([0]), torch.tensor([7, 9])]
    policy = from_hf_transformers(model, kwargs={"max_new_tokens": 5})
    batch = policy(in_layout(layout, prompts, "tokens", "attention_mask"))
    for row, prompt in zip(batch.unbind(0), prompts, strict=True):
        alone = model.generate(prompt[None], attention_mask=torch.ones(1, len(prompt)), max_new_tokens=5)
        assert (
            row["tokens_response"][row["attention_mask_response"]].tolist()
            == alone[0, len(prompt) :].tolist()
        )


@pytest.mark.parametrize("shape", [(), (1,), (2, 2)])
def test_any_batch_shape_and_keys(shape):
    model, tokenizer = load(GPT2)
    keys = {"text_key": ("in", "text"), "token_key": "ids", "attention_mask_key": "real"}
    options = {"max_new_tokens": 2, "output_logits": True}
    policy = from_hf_transformers(model, tokenizer=tokenizer, from_text=True, kwargs=options, **keys)
    rows = [TensorDict({("in", "text"): text}) for text in [*PROMPTS, "Hi"][: torch.Size(shape).numel()]]
    batch = policy(torch.stack(rows).reshape(shape) if shape else rows[0])
    assert set(batch.keys()) == {"in", *policy.out_keys}
    assert batch["logits"].shape == (*shape, 2, 50257)
    assert torch.equal(batch["logits"].argmax(-1), batch["tokens_response"])
    if shape == (2, 2):
        assert batch[0, 1]["text_response"] == batch[1, 1]["text_response"] != batch[1, 0]["text_response"]


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "repetition_penalty": 2.0}])
def test_several_sequences_add_a_dimension_and_keep_the_models_log_probs(options):
    model, prompts = small_gpt2(), torch.tensor([[3, 4], [5, 6]])
    policy = from_hf_transformers(model, kwargs={"max_new_tokens": 4, "num_return_sequences": 3, **options})
    batch = policy(TensorDict(tokens=prompts, batch_size=[2]))
    assert batch.shape == (2, 3)
    for row, response in zip(batch.reshape(-1), unpadded(batch), strict=True):
        expected = plain_log_probs(model, row["tokens"], response)
        torch.testing.assert_close(row["log_probs"][: len(response)], expected, **CLOSE)


def test_without_masks_padding_is_found_from_the_pad_and_end_tokens():
    model = small_gpt2()
    batch = TensorDict(tokens=torch.tensor([0, 0, 4, 5]), tokens_response=torch.tensor([7, 0, 0, 0]))
    scored = from_hf_transformers(model, generate=False, kwargs={"pad_token_id": 0})(batch)["log_probs"]
    expected = plain_log_probs(model, torch.tensor([4, 5]), torch.tensor([7, 0]))
    torch.testing.assert_close(scored, torch.cat([expected, torch.zeros(2)]), **CLOSE)


def test_dropout_is_warned_of():
    policy = from_hf_transformers(small_gpt2().train(), return_log_probs=False, kwargs={"max_new_tokens": 1})
    with pytest.warns(UserWarning, match="model.eval"):
        assert "log_probs" not in policy(TensorDict(tokens=torch.tensor([1])))


def on_tokens(batch_size=(), **entries):
    return from_hf_transformers(small_gpt2(), kwargs={"max_new_tokens": 4})(TensorDict(entries, batch_size))


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: text_module()(texts(["Hi", " a" * 1030])), ValueError, "Row 1 .* 1030 tokens.* 1024"),
        (lambda: on_tokens(tokens=torch.ones(30).long()), ValueError, "30 tokens.* up to 4.* 32"),
        (lambda: text_module()(texts(["Hi", ""])), ValueError, "row 1 is empty"),
        (lambda: on_tokens(tokens=torch.ones(0).long()), ValueError, "row 0 is empty"),
        (lambda: on_tokens([0], tokens=torch.ones(0, 2).long()), ValueError, "batch is empty"),
        (lambda: from_hf_transformers(small_gpt2(), from_text=True), ValueError, "needs a tokenizer"),
        (lambda: on_tokens(text="Hi"), KeyError, "from_text=True"),
        (lambda: on_tokens(tokens="Hi"), TypeError, "Expected tokens"),
        (lambda: on_tokens(tokens=torch.ones(2)), TypeError, "integers"),
        (lambda: on_tokens(tokens=torch.tensor([99])), ValueError, "99 is outside"),
        (lambda: on_tokens(tokens=torch.ones(2, 3).long()), ValueError, "batch size"),
        (
            lambda: on_tokens(tokens=torch.ones(2).long(), attention_mask=torch.ones(3)),
            ValueError,
            "length 3",
        ),
        (lambda: text_module()(TensorDict(text=[{"role": "user", "content": "Hi"}])), ValueError, "template"),
        (lambda: from_hf_transformers(torch.nn.Linear(1, 1)), TypeError, "causal"),
        (
            lambda: from_hf_transformers(small_gpt2(), tokenizer_kwargs={"padding_side": "right"}),
            NotImplementedError,
            "padding_side",
        ),
    ],
)
def test_bad_input_is_named(call, error, match):
    with pytest.raises(error, match=match):
        call()

import math
import pickle

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torch.utils.data import DataLoader

from rlrs.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from rlrs.envs import StepCounter
from rlrs.envs.llm import LLMEnv
from rlrs.modules.llm import TransformersWrapper, from_hf_transformers
from rlrs.objectives.llm import GRPOLoss
from tests.modules.llm.models import GPT2, PROMPTS, SAMPLING, load, small_gpt2

RECORDS = [{"text": f"{i}+1=", "answer": i + 1} for i in range(3)]
CHATS = [[{"role": "user", "content": word}] for word in "abc"]
TOKENS = [[5, 6, 7], [8], [9, 10]]


def length(prompt, response):
    return len(response)


def drawn(env, steps):
    """What the reward function is asked over some random steps."""
    seen = []
    env.reward_fn = lambda prompt, response, **fields: seen.append((prompt, fields)) or 0
    env.rollout(steps, break_when_any_done=False)
    return seen


@pytest.mark.parametrize(
    "source",
    [
        lambda items: items,
        lambda items: iter(items * 2),
        lambda items: [items[:2], items[2:]],
        lambda items: DataLoader(items, batch_size=2),
        lambda items: DataLoader(items, batch_size=2, collate_fn=list),
    ],
)
@pytest.mark.parametrize("items", [PROMPTS, RECORDS, CHATS, [{"prompt": chat} for chat in CHATS]])
def test_prompts_come_in_order_from_any_source_and_start_again(source, items):
    expected = [
        (item.get("text") or item["prompt"], {"answer": item["answer"]} if "answer" in item else {})
        if isinstance(item, dict)
        else (item, {})
        for item in items
    ]
    assert drawn(LLMEnv(source(items), length, batch_size=2), 3) == expected * 2


def test_padded_batches_of_tokens_lose_their_padding():
    batch = {"input_ids": torch.tensor([[0, 4], [5, 6]]), "attention_mask": torch.tensor([[0, 1], [1, 1]])}
    for source in ([batch], [[4], [5, 6]]):
        seen = drawn(LLMEnv(source, length, from_text=False), 2)
        assert [(prompt.tolist(), fields) for prompt, fields in seen] == [([4], {}), ([5, 6], {})]


def test_a_step_appends_rewards_and_ends():
    env = LLMEnv(DataLoader(RECORDS, batch_size=2), lambda _, text, answer: text == str(answer), repeats=2)
    step = env.step(env.reset().set("text_response", NonTensorStack("1", "2", "2", "")))
    assert list(step["text"]) == ["0+1=", "0+1=", "1+1=", "1+1="]
    assert list(step["next", "text"]) == ["0+1=1", "0+1=2", "1+1=2", "1+1="]
    assert step["next", "reward"].tolist() == [[1], [0], [1], [0]]
    assert step["next", "done"].all()
    assert pickle.loads(pickle.dumps(LLMEnv(PROMPTS, length))).reset()["text"] == PROMPTS[0]


def test_a_chat_gains_an_assistant_message():
    env = LLMEnv(CHATS, length)
    step = env.step(env.reset().set("text_response", "hello"))
    assert list(step["next", "text"]) == [*CHATS[0], {"role": "assistant", "content": "hello"}]


@pytest.mark.parametrize("from_text", [True, False])
def test_specs_agree_with_steps(from_text):
    env = LLMEnv(PROMPTS if from_text else TOKENS, length, batch_size=2, from_text=from_text)
    env.check_env_specs(break_when_any_done="both")
    assert env.rollout(5).shape == (2, 1)


@pytest.mark.parametrize("nested", [False, True])
def test_a_rollout_with_a_real_model(nested):
    model, tokenizer = load(GPT2)
    if nested:
        prompt, response = ("text", "prompt"), ("text", "response")
        policy = TransformersWrapper(model, tokenizer=tokenizer, input_mode="text", generate_kwargs=SAMPLING)
    else:
        prompt, response = "text", "text_response"
        policy = from_hf_transformers(model, tokenizer=tokenizer, from_text=True, kwargs=SAMPLING)
    env = LLMEnv(PROMPTS, length, batch_size=2, str_key=prompt, action_key=response)
    steps = env.rollout(2, policy, break_when_any_done=False)
    assert steps.shape == (2, 2)
    for env_index, time in ((0, 0), (1, 0), (0, 1), (1, 1)):
        step = steps[env_index, time]
        assert step[prompt] == PROMPTS[(2 * time + env_index) % 3]
        assert step["next"][prompt] == step[prompt] + step[response]
        assert step["next", "reward"] == len(step[response])


def token_policy(kind):
    options = {"max_new_tokens": 6, "do_sample": True, "eos_token_id": list(range(8))}
    if kind == "flat":
        return from_hf_transformers(small_gpt2(), kwargs=options), {}
    policy = TransformersWrapper(
        small_gpt2(), input_mode="tokens", generate_kwargs=options, pad_output=kind == "padded"
    )
    return policy, {"token_key": ("tokens", "prompt"), "action_key": ("tokens", "response")}


@pytest.mark.parametrize("kind", ["flat", "padded", "ragged"])
def test_tokens_are_appended_without_padding(kind):
    policy, keys = token_policy(kind)
    env = LLMEnv(TOKENS, length, batch_size=2, from_text=False, **keys)
    steps = env.rollout(3, policy, break_when_any_done=False)
    assert len(steps["next", "reward"].unique()) > 1
    for time in range(3):
        for i in range(2):
            step, prompt = steps[i, time], TOKENS[(2 * time + i) % 3]
            response = step[env.action_key][: int(step["next", "reward"])].tolist()
            assert step["next"][env.prompt_key][step["next", "attention_mask"]].tolist() == prompt + response
            assert min(response[:-1], default=8) >= 8
            assert response[-1] < 8 or len(response) == 6


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: LLMEnv(iter(["a"]), length, batch_size=2).reset(), RuntimeError, "1 of 2"),
        (lambda: LLMEnv([], length).reset(), RuntimeError, "ran out"),
        (lambda: LLMEnv("abc", length), TypeError, "in a list"),
        (lambda: LLMEnv([""], length).reset(), ValueError, "empty prompt"),
        (lambda: LLMEnv([{"query": "a"}], length).reset(), KeyError, "query"),
        (lambda: LLMEnv(TOKENS, length).reset(), TypeError, "from_text=True"),
        (lambda: LLMEnv(["a"], lambda *_: math.nan).rollout(1), ValueError, "finite number"),
        (lambda: LLMEnv(["a"], lambda *_: None).rollout(1), ValueError, "None"),
        (lambda: LLMEnv(["a"], length).rollout(1, lambda td: td), KeyError, "text_response"),
    ],
)
def test_bad_input_is_named(call, error, match):
    with pytest.raises(error, match=match):
        call()


def make_token_env(**keys):
    return LLMEnv(TOKENS, length, batch_size=2, from_text=False, **keys)


def check_collected(batch, policy, action_key):
    """Each step holds its own response's reward, and the log-probabilities that scoring gives."""
    rows = batch.reshape(-1)
    assert all(1 <= row["next", "reward"] <= len(row[action_key]) for row in rows.unbind(0))
    rows["advantage"] = torch.ones(len(rows))
    assert GRPOLoss(policy, kl_to_inference_coeff=1.0)(rows)["kl_to_inference"] < 1e-8


@pytest.mark.parametrize("kind", ["flat", "padded", "ragged"])
@pytest.mark.parametrize("transformed", [False, True])
def test_a_collector_gathers_responses_of_different_lengths(kind, transformed):
    policy, keys = token_policy(kind)
    env = make_token_env(**keys)
    collector = Collector(
        env.append_transform(StepCounter()) if transformed else env,
        policy,
        frames_per_batch=6,
        total_frames=12,
    )
    batches = list(collector)
    collector.shutdown()
    assert [batch.shape for batch in batches] == [(2, 3)] * 2
    assert len(torch.cat([batch["collector", "traj_ids"] for batch in batches]).unique()) == 12
    for batch in batches:
        check_collected(batch, policy, env.action_key)


@pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])
def test_collectors_in_other_processes(kind):
    policy, _ = token_policy("flat")
    collector = kind([make_token_env] * 2, policy, frames_per_batch=12, total_frames=12)
    try:
        (batch,) = collector
    finally:
        collector.shutdown()
    assert batch.numel() == 12
    check_collected(batch, policy, "tokens_response")


def test_a_collector_gathers_text():
    model, tokenizer = load(GPT2)
    policy = from_hf_transformers(model, tokenizer=tokenizer, from_text=True, kwargs={"max_new_tokens": 2})
    collector = Collector(LLMEnv(PROMPTS, length), policy, frames_per_batch=3, total_frames=3)
    (batch,) = collector
    collector.shutdown()
    assert sorted(step["text"] for step in batch.unbind(0)) == sorted(PROMPTS)
    assert all(step["next", "text"] == step["text"] + step["text_response"] for step in batch.unbind(0))


@pytest.mark.parametrize(
    "source",
    [
        [{"text": {"prompt": "a"}, "n": 1}, {"text": {"prompt": "b"}, "n": 2}],
        [{"text": {"prompt": ["a", "b"]}, "n": [1, 2]}],
        [TensorDict({("text", "prompt"): text, "n": n}) for text, n in (("a", 1), ("b", 2))],
        [{"text": np.array(["a", "b"]), "n": np.array([1, 2])}],
    ],
)
def test_prompts_are_found_in_nested_records_and_arrays(source):
    env = LLMEnv(source, lambda prompt, response, n: n, batch_size=2, str_key=("text", "prompt"))
    step = env.step(env.rand_action(env.reset()))
    assert list(step["text", "prompt"]) == ["a", "b"]
    assert step["next", "reward"].tolist() == [[1], [2]]


def test_a_batch_with_a_lone_string_is_not_split_into_letters():
    env = LLMEnv([{"text": ["a", "b"], "answer": "no"}], lambda prompt, response, answer: 0, batch_size=2)
    with pytest.raises(TypeError, match="list of values under each key, but got 'no'"):
        env.reset()

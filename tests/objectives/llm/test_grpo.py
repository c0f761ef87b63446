import math
import statistics

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from rlrs.modules.llm import TransformersWrapper, from_hf_transformers
from rlrs.objectives.llm import GRPOLoss, group_relative_advantage
from tests.modules.llm.models import GPT2, PROMPTS, SAMPLING, load, plain_log_probs, small_gpt2, texts

OPTIONS = {
    "max_new_tokens": 6,
    "do_sample": True,
    "top_k": 0,
    "temperature": 0.8,
    "eos_token_id": [0, 1, 2, 3],
}
TOKENS = [torch.tensor(row) for row in ([5, 6, 7], [8], [5, 6, 7], [8], [8], [5, 6, 7])]
REWARDS = [1.0, 0.0, 3.0, 2.0, 7.0, -1.0]


def generated(model):
    """Ragged rows of prompts, responses, their log-probabilities and rewards."""
    torch.manual_seed(0)
    batch = from_hf_transformers(model, kwargs=OPTIONS)(
        lazy_stack([TensorDict(tokens=row) for row in TOKENS])
    )
    rows = []
    for row, reward in zip(batch.unbind(0), REWARDS, strict=True):
        real = row["attention_mask_response"]
        ragged = {key: row[key][real] for key in ("tokens_response", "log_probs")}
        rows.append(
            TensorDict({"tokens": row["tokens"], ("next", "reward"): torch.tensor([reward]), **ragged})
        )
    assert len({len(row["log_probs"]) for row in rows}) > 1
    return rows


def padded(rows, left, right):
    """The rows with a replay buffer's masks, and with rubbish for padding."""
    batch = TensorDict(
        {("next", "reward"): torch.stack([row["next", "reward"] for row in rows])}, [len(rows)]
    )
    for key, rubbish in (("tokens", -7), ("tokens_response", 9), ("log_probs", math.nan)):
        width = max(len(row[key]) for row in rows) + right
        sides = [(left, width - len(row[key])) for row in rows]
        pairs = list(zip(rows, sides, strict=True))
        batch[key] = torch.stack(
            [torch.nn.functional.pad(row[key], pad, value=rubbish) for row, pad in pairs]
        )
        batch["masks", key] = torch.stack(
            [torch.nn.functional.pad(torch.ones(len(row[key]), dtype=torch.bool), pad) for row, pad in pairs]
        )
    return batch


def by_the_equation(model, reference, rows, aggregation):
    terms = []
    for row, reward in zip(rows, REWARDS, strict=True):
        prompt, response = row["tokens"], row["tokens_response"]
        group = [r for r, other in zip(REWARDS, TOKENS, strict=True) if other.tolist() == prompt.tolist()]
        advantage = (reward - statistics.mean(group)) / statistics.stdev(group)
        new, ref = (plain_log_probs(m, prompt, response, 0.8).tolist() for m in (model, reference))
        logits = model(torch.cat([prompt, response])[None]).logits[0, len(prompt) - 1 : -1] / 0.8
        entropies, tokens = torch.distributions.Categorical(logits=logits).entropy().tolist(), []
        for now, old, anchor, entropy in zip(new, row["log_probs"].tolist(), ref, entropies, strict=True):
            ratio = math.exp(now - old)
            tokens.append(
                {
                    "loss_objective": -min(ratio * advantage, min(max(ratio, 0.8), 1.3) * advantage),
                    "loss_entropy": -0.01 * entropy,
                    "loss_kl_to_ref": 0.5 * (math.exp(anchor - now) - (anchor - now) - 1),
                    "kl_to_ref": math.exp(anchor - now) - (anchor - now) - 1,
                    "entropy": entropy,
                    "clip_fraction": float(not 0.8 <= ratio <= 1.3),
                    "kl_approx": old - now,
                    "ratio": ratio,
                    "square": ratio**2,
                }
            )
        terms.append(tokens)
    means = {}
    for key in terms[0][0]:
        if aggregation == "prompt_mean" and key.startswith("loss"):
            means[key] = statistics.mean(statistics.mean(token[key] for token in row) for row in terms)
        else:
            means[key] = statistics.mean(token[key] for row in terms for token in row)
    means["ESS"] = means.pop("ratio") ** 2 / means.pop("square")
    return means


@pytest.mark.parametrize("aggregation", ["token_mean", "prompt_mean"])
@pytest.mark.parametrize(
    "batch_of", [lazy_stack, lambda rows: padded(rows, 0, 0), lambda rows: padded(rows, 2, 3)]
)
def test_losses_and_metrics_follow_the_equation_whatever_the_padding(aggregation, batch_of):
    rows, model, reference = generated(small_gpt2(0)), small_gpt2(1), small_gpt2(2)
    loss = GRPOLoss(
        from_hf_transformers(model, generate=False, kwargs=OPTIONS),
        clip_epsilon=(0.2, 0.3),
        aggregation=aggregation,
        kl_to_ref_coeff=0.5,
        reference_network=from_hf_transformers(reference),
    )
    out = loss(batch_of(rows))
    expected = by_the_equation(model, reference, rows, aggregation)
    assert {key: value.item() for key, value in out.items()} == pytest.approx(expected, abs=1e-4)
    assert 0 < out["clip_fraction"] < 1
    sum(value for key, value in out.items() if key.startswith("loss")).backward()
    assert all(p.grad.isfinite().all() for p in loss.parameters())
    assert all(p.grad is None for p in reference.parameters())


@pytest.mark.parametrize("nested", [None, "padded", "ragged"])
def test_the_first_updates_ratio_is_one_on_a_real_model(nested):
    model, tokenizer = load(GPT2)
    torch.manual_seed(0)
    if nested:
        options = {"generate_kwargs": SAMPLING, "pad_output": nested == "padded", "num_samples": 2}
        policy = TransformersWrapper(model, tokenizer=tokenizer, input_mode="text", **options)
        batch = policy(texts(PROMPTS[:2], ("text", "prompt")))
    else:
        options = {**SAMPLING, "num_return_sequences": 2}
        policy = from_hf_transformers(model, tokenizer=tokenizer, from_text=True, kwargs=options)
        batch = policy(texts(PROMPTS[:2]))
    batch["next", "reward"] = torch.tensor([[0.0, 1.0], [5.0, 3.0]])
    with torch.no_grad():
        terms = GRPOLoss(policy, aggregation="none", entropy_bonus=False)(batch)["loss_objective"]
    advantage = torch.tensor([[-1, 1], [1, -1]]).unsqueeze(-1) / math.sqrt(2)
    assert terms[..., 0].all()
    torch.testing.assert_close(terms, torch.where(terms != 0, -advantage, 0), atol=1e-4, rtol=0)


def test_stored_advantages_and_reference_log_probs_are_used():
    model = small_gpt2()
    rows = [
        row.set("ref", row["log_probs"] - 1).set("advantage", torch.tensor(2.0)) for row in generated(model)
    ]
    loss = GRPOLoss(
        from_hf_transformers(model, kwargs=OPTIONS), kl_to_ref_coeff=1.0, kl_to_inference_coeff=1.0
    )
    loss.set_keys(ref_log_probs="ref")
    out = loss(lazy_stack(rows)).detach()
    assert out["loss_objective"] == pytest.approx(-2, abs=1e-4)
    assert out["kl_to_ref"] == pytest.approx(math.exp(-1), abs=1e-4)
    assert out["kl_to_inference"] == pytest.approx(0, abs=1e-6)


def test_training_raises_the_reward():
    model = small_gpt2()
    policy = from_hf_transformers(model, kwargs={**OPTIONS, "max_new_tokens": 2})
    loss, optimizer = GRPOLoss(policy), torch.optim.Adam(model.parameters(), 0.02)
    rewards = []
    for _ in range(25):
        batch = policy(TensorDict(tokens=torch.full((32, 1), 5), batch_size=[32]))
        batch["next", "reward"] = (batch["tokens_response"][:, :1] > 27).float()
        rewards.append(batch["next", "reward"].mean())
        optimizer.zero_grad()
        loss(batch)["loss_objective"].backward()
        optimizer.step()
    assert rewards[0] < 0.4 < 0.9 < rewards[-1]


def test_equal_rewards_and_lone_responses_have_no_advantage():
    reward, group = torch.tensor([0.1, 1e4 + 0.1, 0.1, 0.1, 4, 2]), torch.tensor([9, -1, 9, 9, 5, 5])
    expected = torch.tensor([0, 0, 0, 0, 1, -1]) / math.sqrt(2)
    torch.testing.assert_close(group_relative_advantage(reward, group), expected, atol=1e-7, rtol=0)
    with pytest.raises(ValueError, match=r"\[6, 1\]"):
        group_relative_advantage(reward[:, None])


@pytest.mark.parametrize(
    ("options", "change", "error", "match"),
    [
        ({}, lambda batch: batch[:2], ValueError, "no two of its rows share a prompt"),
        ({}, lambda batch: batch.exclude("log_probs"), KeyError, "log_probs"),
        ({}, lambda batch: batch.exclude("next"), KeyError, "reward"),
        ({}, lambda batch: batch.set("advantage", torch.ones(6, 2)), ValueError, "advantage"),
        ({}, lambda batch: batch.set("log_probs", torch.ones(6, 1)), ValueError, "log_probs"),
        ({"kl_to_ref_coeff": 0.1}, lambda batch: batch, KeyError, "ref_log_probs"),
        ({"clip_epsilon": 1.5}, None, ValueError, "clip_epsilon"),
        ({"kl_mask_threshold": 0.1}, None, NotImplementedError, "kl_mask_threshold"),
        ({"ref_log_prob_padding_side": "right"}, None, NotImplementedError, "ref_log_prob_padding_side"),
    ],
)
def test_bad_input_is_named(options, change, error, match):
    model = small_gpt2()
    with pytest.raises(error, match=match):
        GRPOLoss(from_hf_transformers(model), **options)(change(lazy_stack(generated(model))))


def test_clip_epsilon_can_be_scheduled():
    policy = from_hf_transformers(small_gpt2(), kwargs=OPTIONS)
    batch = policy(TensorDict(tokens=torch.tensor([[5, 6], [7, 8]]), advantage=torch.ones(2), batch_size=[2]))
    batch["log_probs"] -= math.log(1.1)
    loss = GRPOLoss(policy)
    assert loss(batch)["loss_objective"].item() == pytest.approx(-1.1, abs=1e-4)
    loss.clip_epsilon = 0.05
    assert loss(batch)["loss_objective"].item() == pytest.approx(-1.05, abs=1e-4)
    loss.clip_epsilon = (0.3, 0.02)
    with pytest.raises(ValueError, match="clip_epsilon"):
        loss.clip_epsilon = -0.1
    assert loss(batch)["loss_objective"].item() == pytest.approx(-1.02, abs=1e-4)


def test_a_label_that_is_nan_is_a_group_by_itself():
    group = torch.tensor([torch.nan, 1.0, torch.inf, torch.nan, 1.0])
    found = group_relative_advantage(torch.tensor([3.0, 0.0, 9.0, 5.0, 2.0]), group=group)
    torch.testing.assert_close(found, torch.tensor([0.0, -(0.5**0.5), 0.0, 0.0, 0.5**0.5]), atol=1e-3, rtol=0)

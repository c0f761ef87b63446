"""The language-model policies and GRPO, on a tiny random model."""

import contextlib
import copy

import pytest
import torch
from tensordict import NonTensorStack, TensorDict

from rlrs.modules.llm import TransformersWrapper, from_hf_transformers
from rlrs.objectives.llm import GRPOLoss, group_relative_advantage
from tests.devices.device import CPU, DEVICE, assert_on, syncs
from tests.devices.twins import assert_same, gradients
from tests.modules.llm.models import small_gpt2

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")

PROMPTS = ["w3 w4 w5", "w3 w4 w5", "w9", "w9"]
ANSWERS = ["w7 w8", "w6", "w2 w2 w11", "w12"]
GREEDY = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": [0, 7, 21]}
# Where the model is, and where the batch is.
PLACES = {"device": (DEVICE, DEVICE), "batch_on_host": (DEVICE, CPU), "model_on_host": (CPU, DEVICE)}
places = pytest.mark.parametrize(("model_on", "batch_on"), PLACES.values(), ids=PLACES)


@pytest.fixture(scope="module")
def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(32)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0")


@pytest.fixture(scope="module")
def models():
    model = small_gpt2()
    return {CPU: model, DEVICE: copy.deepcopy(model).to(DEVICE)}


def texts(device, key="text", labelled=True):
    batch = TensorDict({"number": torch.arange(4, device=device)}, [4], device=device if labelled else None)
    return batch.set(key, NonTensorStack(*PROMPTS))


def exchanges(device):
    prompt = torch.tensor([[3, 4, 5], [3, 4, 5], [0, 0, 9], [0, 0, 9]])
    response = torch.tensor([[7, 8, 0], [6, 0, 0], [2, 2, 11], [12, 0, 0]])
    entries = {"tokens": prompt, "attention_mask": prompt > 0, "log_probs": -3.0 - response / 10}
    entries |= {"tokens_response": response, "attention_mask_response": response > 0}
    entries["next"] = {"reward": torch.tensor([[1.0], [0.0], [0.5], [2.0]])}
    return TensorDict(entries, [4]).to(device)


@places
@pytest.mark.parametrize("labelled", [True, False], ids=["labelled", "unlabelled"])
def test_from_text_generates_and_scores(models, tokenizer, model_on, batch_on, labelled):
    def run(model, batch):
        options = {"tokenizer": tokenizer, "from_text": True, "kwargs": GREEDY}
        scorer = from_hf_transformers(model, generate=False, **options)
        generated = from_hf_transformers(model, **options)(batch.copy())
        edited = scorer(batch.copy().set("text_response", NonTensorStack(*ANSWERS)))
        return [generated, scorer(generated.exclude("log_probs")), edited]

    expected, found = run(models[CPU], texts(CPU)), run(models[model_on], texts(batch_on, labelled=labelled))
    assert_same(found, expected, batch_on)
    assert found[0]["text_response"] == expected[0]["text_response"]


@places
def test_sampled_tokens_get_the_scores_that_the_cpu_gives_them(models, model_on, batch_on):
    kwargs = GREEDY | {
        "do_sample": True,
        "temperature": 0.7,
        "num_return_sequences": 2,
        "output_logits": True,
    }
    prompts = exchanges(batch_on).select("tokens", "attention_mask")
    found = from_hf_transformers(models[model_on], kwargs=kwargs)(prompts)
    scorer = from_hf_transformers(models[CPU], generate=False, kwargs=kwargs)
    assert_same(found, scorer(found.exclude("log_probs", "logits").to(CPU)), batch_on)


@places
@pytest.mark.parametrize("pad_output", [True, False], ids=["padded", "ragged"])
def test_the_wrapper_generates_and_scores(models, tokenizer, model_on, batch_on, pad_output):
    def run(model, device):
        options = {"tokenizer": tokenizer, "generate_kwargs": GREEDY, "pad_output": pad_output}
        generated = TransformersWrapper(model, input_mode="text", **options)(
            texts(device, ("text", "prompt"))
        )
        results = [
            generated,
            TransformersWrapper(model, input_mode="tokens", **options)(
                generated.select("tokens", "masks").clone()
            ),
        ]
        for mode, batch in (("tokens", generated), ("text", generated), ("text", generated.select("text"))):
            results.append(
                TransformersWrapper(model, input_mode=mode, generate=False, **options)(batch.clone())
            )
        return [result[row] for result in results for row in range(4)]

    assert_same(run(models[model_on], batch_on), run(models[CPU], CPU), batch_on)


@places
@pytest.mark.parametrize("aggregation", ["token_mean", "prompt_mean", "none"])
def test_grpo_gives_the_cpus_losses_and_gradients(models, model_on, batch_on, aggregation):
    def run(model_on, batch_on):
        actor, reference = (from_hf_transformers(each) for each in (small_gpt2(1), models[model_on]))
        weights = {"kl_to_ref_coeff": 0.1, "kl_to_inference_coeff": 0.2, "reference_network": reference}
        loss = GRPOLoss(actor, clip_epsilon=(0.1, 0.3), aggregation=aggregation, **weights).to(model_on)
        actor.model.tie_weights()  # The simulated device unties them in a move.
        outputs = loss(exchanges(batch_on))
        sum(each.sum() for key, each in outputs.items() if key.startswith("loss")).backward()
        return outputs, gradients(loss)

    found, expected = run(model_on, batch_on), run(CPU, CPU)
    assert_same(found[0], expected[0], batch_on)
    assert_same(found[1], expected[1], model_on)


@pytest.mark.parametrize("nested", [False, True], ids=["flat", "nested"])
def test_grpo_learns_from_text_on_the_device(models, tokenizer, nested):
    def run(device):
        if nested:
            actor = TransformersWrapper(
                models[device], tokenizer=tokenizer, input_mode="text", generate_kwargs=GREEDY
            )
        else:
            actor = from_hf_transformers(models[device], tokenizer=tokenizer, from_text=True, kwargs=GREEDY)
        batch = actor(texts(device, ("text", "prompt") if nested else "text"))
        return GRPOLoss(actor)(batch.set(("next", "reward"), exchanges(device)["next", "reward"]))

    assert_same(run(DEVICE), run(CPU))


@pytest.mark.parametrize("aggregation", ["token_mean", "prompt_mean"])
def test_grpo_does_not_wait_once_the_model_has_run(models, aggregation):
    model, batch = small_gpt2(1).to(DEVICE), exchanges(DEVICE)
    options = {"reference_network": from_hf_transformers(models[DEVICE]), "kl_to_ref_coeff": 0.1}
    loss = GRPOLoss(from_hf_transformers(model), aggregation=aggregation, **options)
    optimizer, counted = torch.optim.Adam(loss.parameters(), fused=True), []
    with contextlib.ExitStack() as stack:
        model.register_forward_hook(lambda *_: counted.append(stack.enter_context(syncs())))
        outputs = loss(batch)
        sum(each for key, each in outputs.items() if key.startswith("loss")).backward()
        torch.nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
        optimizer.step()
    assert counted == [[]]
    assert_on([loss, outputs])


def test_a_token_outside_the_vocabulary_is_refused_before_the_device_sees_it(models):
    batch = exchanges(DEVICE)
    with pytest.raises(ValueError, match="outside the model's vocabulary"):
        from_hf_transformers(models[DEVICE], generate=False)(batch.set("tokens", batch["tokens"] + 30))


@pytest.mark.parametrize("group", [None, torch.tensor([[7, -1, 7], [-1, 3, 7]])], ids=["rows", "labels"])
def test_group_relative_advantage(group):
    reward = torch.tensor([[0.0, 1.0, 3.0], [5.0, 5.0, 5.0]])
    given = [None if each is None else each.to(DEVICE) for each in (reward, group)]
    with syncs() as waits:
        found = group_relative_advantage(*given)
    assert waits == []
    assert_same(found, group_relative_advantage(reward, group))

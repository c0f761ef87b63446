import csv
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from rlrs.data import LazyStackStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from rlrs.modules.llm import TransformersWrapper, from_hf_transformers
from rlrs.objectives.llm import GRPOLoss
from tests.modules.llm.models import GPT2, PROMPTS, SAMPLING, load, texts

LAYOUTS = [
    {},
    {"layout": "jagged"},
    {"layout": "padded", "padding_side": "right"},
    {"layout": "padded", "padding_side": "left", "padding_value": 1},
]


def without_padding(row):
    answered = row["attention_mask_response"]
    return TensorDict(
        text=row["text"],
        text_response=row["text_response"],
        tokens=row["tokens"][row["attention_mask"]],
        tokens_response=row["tokens_response"][answered],
        log_probs=row["log_probs"][answered],
    )


@pytest.fixture(scope="module", params=["ragged", "padded", "nested"])
def stored(request):
    """A table of responses from two batches, and a scorer for it."""
    model, tokenizer = load(GPT2)
    torch.manual_seed(0)
    table = TensorDictReplayBuffer(
        storage=LazyStackStorage(8), sampler=SamplerWithoutReplacement(), batch_size=4
    )
    if request.param == "nested":
        options = {"tokenizer": tokenizer, "input_mode": "text", "generate_kwargs": SAMPLING}
        policy, scorer = (TransformersWrapper(model, generate=flag, **options) for flag in (True, False))
    else:
        options = {"tokenizer": tokenizer, "kwargs": SAMPLING}
        policy = from_hf_transformers(model, from_text=True, **options)
        scorer = from_hf_transformers(model, from_text=request.param == "padded", generate=False, **options)
    for prompts in (PROMPTS[:2], PROMPTS[1:]):
        batch = policy(texts(prompts, policy.in_keys[0]))
        if request.param == "ragged":
            batch = lazy_stack([without_padding(row) for row in batch.unbind(0)])
        table.extend(batch.set("advantage", torch.ones(2)))
    return table, scorer


@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_the_ratio_is_one_after_a_trip_through_the_table(stored, layout):
    table, scorer = stored
    loss, batch = GRPOLoss(scorer, aggregation="none", entropy_bonus=False), table.sample(**layout)
    for rows in (batch, scorer(batch.clone())):
        ratio = -loss(rows)["loss_objective"]
        assert ratio[:, 0].all()
        torch.testing.assert_close(ratio, (ratio != 0).float(), atol=1e-4, rtol=0)


def test_the_example_runs_and_writes_its_curve(tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("matplotlib")
    script = Path(__file__).parents[3] / "examples" / "grpo.py"
    options = ["--steps", "3", "--prompts", "1", "--group", "2", "--tokens", "2", "--out", tmp_path]
    subprocess.run([sys.executable, script, *options], check=True)
    with open(tmp_path / "grpo.csv") as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["1", "2", "3"]
    assert (tmp_path / "grpo.png").read_bytes().startswith(b"\x89PNG")

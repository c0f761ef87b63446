"""The loss of examples/own_loss.py: its equation, and its captured update beside the eager one."""

import math
import runpy
from pathlib import Path

import pytest
import torch

from rlrs.modules import MLP, QValueActor
from tests.capture.twins import CALLS, replayed, snapshot

from .algorithms import OBSERVATION, make_batch, nudge
from .test_copies import private_uses

FILE = Path(__file__).parents[2] / "examples" / "own_loss.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(FILE))


def make(example, **options):
    torch.manual_seed(0)
    network = QValueActor(MLP(OBSERVATION, 3, num_cells=[8]), action_space="categorical")
    return example["MunchausenDQNLoss"](network, **options)


def test_it_is_its_equation(example):
    loss, batch, errors = make(example, tau=0.5, floor=-0.6, loss_function="l2"), make_batch("dqn"), []
    nudge(loss.parameters())

    def values(network, step):
        return network(step.select("observation"))["action_value"].tolist()

    def policy(q):
        return [math.exp(each / 0.5) / sum(math.exp(other / 0.5) for other in q) for each in q]

    for row in batch.unbind(0):
        now, after = (values(loss.target_value_network, step) for step in (row, row["next"]))
        target = row["next", "reward"].item() + 0.9 * max(0.5 * math.log(policy(now)[row["action"]]), -0.6)
        if not row["next", "terminated"]:
            target += 0.99 * sum(
                p * (q - 0.5 * math.log(p)) for p, q in zip(policy(after), after, strict=True)
            )
        errors.append((values(loss.value_network, row)[row["action"]] - target) ** 2)
    assert loss(batch)["loss"].item() == pytest.approx(sum(errors) / len(errors), rel=1e-4)
    assert batch["td_error"].flatten().tolist() == pytest.approx(errors, abs=1e-4)


def test_captured_updates_are_the_eager_ones(example):
    def program(wrap):
        loss = make(example)
        update = wrap(example["make_update"](loss))
        return [*(update(make_batch("dqn", seed=seed)) for seed in range(CALLS)), snapshot(loss)]

    assert replayed(program).in_torch == {}


def test_the_script_trains_on_public_names_alone(example, capsys):
    assert private_uses(FILE.read_text()) == []
    example["main"](frames=200)
    assert "100 calls" in capsys.readouterr().out

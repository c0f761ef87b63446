"""Rewards, observations, losses and weights that are not finite."""

import json
import logging
import math
import sys
from pathlib import Path

import pytest
import torch

import rlrs
from rlrs.cli import main
from tests.cli.commands import command, one_line, quick
from tests.recipes.short import metrics
from tests.recipes.spoiled import Spoiled

pytestmark = pytest.mark.usefixtures("_no_curve")
RUN = Path("run")


def spoiled(algorithm, actions=None, capture=False, **options):
    env = f"tests.recipes.spoiled:Spoiled{actions or ('Index' if algorithm == 'dqn' else 'Number')}-v0"
    options |= {"envs": 1} if algorithm == "ppo" else {}
    words = [*command(algorithm, env, folder=RUN, **options), "--no-progress"]
    return words + ["--no-capture"] * (not capture)


def saved_frames():
    """Those of the checkpoint, which must be finite, like the policy."""
    checkpoint = torch.load(RUN / "checkpoint.pt")
    tensors = [*checkpoint["parts"]["loss"].values(), *torch.load(RUN / "policy.pt").values()]
    assert not any(each.isnan().any() for each in tensors if torch.is_tensor(each))
    return checkpoint["rows"][-1]["frames"]


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("algorithm", "spoil", "options"),
    [
        ("sac", "reward nan", {"capture": True}),
        ("td3", "reward nan", {}),
        ("td3", "reward nan", {"actors": 1, "capture": True}),
        ("ddpg", "observation -inf", {}),
        ("dqn", "reward 1e+39", {}),
        ("ppo", "reward inf", {}),
        ("ppo", "observation nan", {"actions": "Index", "actors": 1}),
    ],
)
def test_a_bad_step_stops_the_run_which_can_go_on(algorithm, spoil, options, monkeypatch, capsys):
    monkeypatch.setenv("SPOIL", f"{spoil} 235")
    # The library's own handler holds the stream that it found when it was imported.
    monkeypatch.setattr(logging.getLogger("rlrs"), "handlers", [logging.StreamHandler(sys.stderr)])
    line = one_line(spoiled(algorithm, eval_every=64, **options), 1, capsys)
    assert all(word in line for word in ["Spoiled", *spoil.split(), f"at frame {saved_frames()}."])
    assert not (RUN / "result.json").exists()
    monkeypatch.delenv("SPOIL")
    assert main([*spoiled(algorithm, options.get("actions")), "--resume", "--actors", "0"]) == 0
    assert saved_frames() == 256


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "td3", "ddpg", "ppo"])
def test_a_learner_that_diverges_saves_nothing_of_it(algorithm, capsys):
    env = "CartPole-v1" if algorithm in ("dqn", "ppo") else "Pendulum-v1"
    assert "--lr" in one_line(quick(algorithm, env, lr=1e30, eval_every=32, target=None), 1, capsys)
    assert not (RUN / "checkpoint.pt").exists() or saved_frames() <= 64


def test_a_reward_whose_square_overflows_does_not_freeze_the_optimizer_unseen(monkeypatch, capsys):
    monkeypatch.setenv("SPOIL", "reward 1e38 135")
    assert "diverged" in one_line(spoiled("td3", samples_per_frame=8), 1, capsys)
    assert saved_frames() == 128


@pytest.mark.parametrize(
    ("algorithm", "key"), [("sac", ("next", "reward")), ("td3", "action"), ("dqn", "observation")]
)
def test_a_resumed_run_does_not_learn_from_stored_bad_rows(algorithm, key, monkeypatch):
    warnings = []
    monkeypatch.setattr(rlrs._utils.logger, "warning", lambda text, count: warnings.append(text % count))
    assert main(spoiled(algorithm, frames=96)) == 0
    table = rlrs.open(RUN / "replay")
    rows = table[:]
    rows[key][::8] = math.nan
    table[:] = rows
    assert main([*spoiled(algorithm, frames=160), "--resume"]) == 0
    assert warnings == ["12 of the table's rows hold NaN or infinity, and are not learned from."]
    assert saved_frames() == 160
    assert metrics(RUN)[-1]["updates"] == 13
    assert math.isfinite(metrics(RUN)[-1]["loss"])


@pytest.mark.parametrize(("algorithm", "env"), [("sac", "Pendulum-v1"), ("ppo", "CartPole-v1")])
def test_diverged_files_give_valid_json_and_do_not_resume(algorithm, env, capsys):
    assert main(quick(algorithm, env, frames=32)) == 0
    weights, checkpoint = torch.load(RUN / "policy.pt"), torch.load(RUN / "checkpoint.pt")
    for name, each in [*weights.items(), *checkpoint["parts"]["loss"].items()]:
        if name.endswith("weight"):
            each.fill_(math.nan)
    resume = [*quick(algorithm, env), "--resume"]
    torch.save(checkpoint, RUN / "checkpoint.pt")
    assert "checkpoint.pt' has diverged" in one_line(resume, 2, capsys)
    torch.save(weights, RUN / "policy.pt")
    assert main(["eval", "run", "--json"]) == 0
    out, err = capsys.readouterr()
    assert strict_json(out) == {"mean_return": None, "std_return": None, "returns": [None, None]}
    assert "policy.pt' has diverged" in err


def test_json_is_all_that_is_printed_and_is_valid(monkeypatch, capsys):
    for name in ("eval", "inspect", "verify"):
        assert main([name, "gone", "--json"]) != 0
        assert "gone" in strict_json(capsys.readouterr().out)["error"]
    with monkeypatch.context() as patch:
        patch.setattr("rlrs.recipes._run.Player.play", lambda *arguments: torch.tensor([math.inf, 1.0]))
        assert main(spoiled("dqn", frames=32)) == 0
    assert strict_json((RUN / "result.json").read_text())["mean_return"] is None
    assert torch.load(RUN / "checkpoint.pt")["best"] == -math.inf
    capsys.readouterr()
    monkeypatch.setattr(Spoiled, "close", lambda env: print("Goodbye"))
    assert main(["eval", "run", "--json", "--no-capture"]) == 0
    assert strict_json(capsys.readouterr().out)["returns"] == [10, 10]

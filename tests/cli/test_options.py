"""Options as people type them, and sizes that no machine holds."""

import os
import shlex

import pytest

from rlrs.cli import main
from rlrs.recipes import dqn
from tests.cli.commands import one_line, quick

pytestmark = pytest.mark.usefixtures("_no_curve")


@pytest.mark.parametrize(
    ("name", "value", "spellings"),
    [
        ("frames", 10**6, ["1e6", "1E+06", "1,000,000", "1_000_000", "1000000.0", "1M", "1000k"]),
        ("frames", 2**53 + 1, ["9007199254740993"]),
        ("hidden", (64, 128), ["64,128", "64, 128", "'[64, 128]'", "'(64,128,)'", "'64 128'", "6.4e1 128"]),
        ("hidden", (), ["[]", "None", ""]),
        ("target", None, ["none", "NONE", "null"]),
        ("target", -200, ["-2e2", "-2E2", "−200"]),
        ("logger", "tensorboard", ["TensorBoard"]),
        ("logger", None, ["none"]),
        ("device", "cpu", ["CPU"]),
    ],
)
def test_each_spelling_gives_the_same_setting(name, value, spellings, monkeypatch):
    def note(settings):
        found.append(getattr(settings, name))
        raise KeyboardInterrupt

    found, options = [], [f"--{name} {each}" for each in spellings] + [f"--{name.title()}={spellings[0]}"]
    monkeypatch.setattr(dqn, "train", note)
    for option in options:
        main(shlex.split(f"train DQN CartPole-v1 {option} --seed 1"))
    assert found == [value] * len(options)


@pytest.mark.parametrize(
    "words",
    [
        "dqn --frames 1.5",
        "dqn --frames 100.000",
        "dqn --frames nan",
        "dqn --frames 1e999999999",
        "dqn --gamma 0,99",
        "dqn --hidden 1,024",
        "dqn --hidden 64,x",
        "dqn --hidden 1000000,1000000",
        "dqn --batch-size 2000000000",
        "ppo --frames-per-batch 2000000000 --hidden 4096",
        *[
            f"dqn --{name} 1000000000000000"
            for name in ("capacity", "batch-size", "hidden", "threads", "actors")
        ],
        *[f"dqn --{name} 1e30" for name in ("n-step", "random-frames", "samples-per-frame", "eps-frames")],
        *[f"ppo --{name} 1e15" for name in ("envs", "epochs", "eval-episodes", "final-episodes")],
    ],
)
def test_a_bad_value_gets_one_line_that_names_its_option(words, capsys):
    algorithm, option, *rest = words.split()
    line = one_line(["train", algorithm, "CartPole-v1", option, *rest], 2, capsys)
    assert option[2:] in line.replace("_", "-")
    assert not os.listdir()


def test_a_table_larger_than_the_disk_is_a_mistake(capsys):
    pytest.importorskip("ale_py")
    assert "--capacity" in one_line(["train", "dqn", "ALE/Pong-v5", "--capacity", "2e9"], 2, capsys)


def test_bounds_that_are_never_reached_may_be_huge(capsys):
    assert main(quick("ppo", frames="1e30", eval_steps="1e30", batch_size="1e15", target=1)) == 0
    assert main(["eval", "run", "--episodes", "1e1", "--device", "CPU", "--no-capture"]) == 0
    assert "over 10 episodes" in capsys.readouterr().out
    assert "episodes must be at most" in one_line(["eval", "run", "--episodes", "1e15"], 2, capsys)

"""Options as people type them, and sizes that no machine holds."""

import os
import shlex
from dataclasses import dataclass
from typing import Literal

import pytest

from rlrs.cli import main
from rlrs.recipes import command, dqn, ppo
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
        ("log_info", ("a", "B c"), ["'a,B c'", "a 'B c'", "a --log-info 'B c'", """'["a", "B c"]'"""]),
        ("env_kwargs", '{"G": 1}', ["""'{"G":1}'""", """'{"G":' 1}"""]),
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


def parsed(kind, words):
    def note(settings):
        found.append(settings)
        raise KeyboardInterrupt

    found = []
    assert command(kind, note, shlex.split(words)) == 130
    return found[0]


@pytest.mark.parametrize(
    "words", ["--preset mujoco --lr 0.5 --no-anneal-lr", "--No_Anneal_LR --lr=0.5 --Preset=MuJoCo"]
)
def test_flags_beat_the_preset_wherever_they_stand(words):
    settings = parsed(ppo.Settings, f"Hopper-v4 {words}")
    assert (settings.lr, settings.anneal_lr, settings.frames_per_batch) == (0.5, False, 2048)
    assert settings == ppo.Settings.for_env("Hopper-v4", preset="mujoco", lr=0.5, anneal_lr=False)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("sac --epochs 3", "rlrs train sac has no option --epochs. It is one of rlrs train ppo."),
        ("ppo --capacity=5", "ddpg, dqn, sac, td3"),
        ("ppo --frame 5", "Did you mean --frames?"),
        ("ppo --zzz", "no option --zzz"),
        ("ppo --no-frames", "no option --no-frames"),
        ("ppo --preset nothing", "no --preset nothing"),
        ("ppo --preset", "--preset must be followed by one value"),
        ("ppo --env-kwargs {g:1}", "--env-kwargs"),
        ("ppo --env-kwargs [1]", "--env-kwargs"),
        ("ppo --env-kwargs", "--env-kwargs"),
        ("ppo --frames", "--frames must be followed by one value"),
        ("ppo --seed 1 2", "use --seeds"),
        ("ppo --resume false", "--resume or --no-resume"),
        ("dqn --clip-rewards false", "--clip-rewards or --no-clip-rewards"),
        ("ppo --logger csv", "tensorboard or wandb or none, but got 'csv'"),
        ("ppo Acrobot-v1", "'Acrobot-v1'"),
        ("ppo -seed 1", "'-seed'"),
        ("ppo --seeds 1 2 --seed 0", "not both"),
        ("ppo --seeds 1 2 1", "different seeds"),
        ("ppo --seeds 1 --seeds 1", "different seeds"),
        ("ppo --seeds", "different seeds"),
        ("ppo --seeds 1 -2", "seed must be"),
    ],
)
def test_a_mistaken_option_gets_one_line_with_the_cause(words, cause, capsys):
    algorithm, *rest = words.split()
    assert cause in one_line(["train", algorithm, "CartPole-v1", *rest], 2, capsys)
    assert not os.listdir()


@pytest.mark.parametrize("words", ["train a2c", "plot", "plot run --x days", "eval run --colour", "fit"])
def test_a_mistaken_command_gets_one_line(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert len(capsys.readouterr().err.splitlines()) == 1


@dataclass(frozen=True, kw_only=True)
class Own(ppo.Settings):
    betas: tuple[float, float] = (0.9, 0.999)
    optimizer: Literal["Adam", "SGD"] = "Adam"
    limit: int | None = 3
    preset: str = "small"
    seeds: int = 1
    maybe: bool | None = None


def test_a_recipes_own_settings_are_options_whatever_their_type_or_name(capsys):
    own = parsed(Own, "CartPole-v1 --betas 0.5 0.25 --optimizer sgd --limit none --preset Big --seeds 4")
    assert (own.betas, own.optimizer, own.limit, own.preset, own.seeds) == (
        (0.5, 0.25),
        "SGD",
        None,
        "Big",
        4,
    )
    spellings = ("", "--maybe", "--no-maybe", "--maybe False")
    assert [parsed(Own, f"CartPole-v1 {each}").maybe for each in spellings] == [None, True, False, False]
    capsys.readouterr()
    assert command(Own, print, ["CartPole-v1", "--betas", "0.5"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "--betas" in line


def test_the_help_shows_a_presets_values(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "ppo", "Hopper-v4", "--preset", "mujoco", "-h"])
    text = capsys.readouterr().out
    assert all(word in text for word in ("--seeds", "--preset", "2048"))
